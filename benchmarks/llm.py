"""Kept captions per second: the local backend against a plain batched `generate`.

All contenders use the same model, keywords and sampling settings, in one batch. The local backend uses
int8 where the CPU has VNNI. A caption is kept if it passes cleaning and names a class.
Loading the model is not timed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pipeline_lib.captions.generation import GenerateParams, collect_captions, plan_requests
from pipeline_lib.captions.nouns import NounFilter
from pipeline_lib.llm.chat import LlmParams, Request, Response, Task
from pipeline_lib.llm.local import TOP_K, LocalLlm
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from stages.common import run_script

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLASSES = (
    "airplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,dining table,dog,horse,motorcycle,person,"
    "potted plant,sheep,sofa,train,tv"
)


def generate_with_shared_prefix(llm: LocalLlm, task: Task, requests: Sequence[Request]) -> list[Response]:
    responses: dict[Request, Response] = {}
    llm.complete(task, requests, responses.update)
    return list(responses.values())


def generate_with_transformers(llm: LocalLlm, task: Task, requests: Sequence[Request]) -> list[Response]:
    llm.model.set_attn_implementation("sdpa")
    llm.tokenizer.padding_side = "left"
    inputs = llm.tokenizer.apply_chat_template(
        [task.build_messages(request.text) for request in requests],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to(llm.model.device)
    torch.manual_seed(0)
    output = llm.model.generate(
        **inputs, max_new_tokens=task.max_tokens, do_sample=True, temperature=task.temperature, top_k=TOP_K
    )
    return [
        Response(
            llm.tokenizer.decode(row, skip_special_tokens=True),
            "complete" if llm.end_tokens.intersection(row) else "cut off",
        )
        for row in output[:, inputs["input_ids"].shape[1] :].tolist()
    ]


def measure(model: str = MODEL, per_class: int = 3) -> list[dict[str, Any]]:
    vocabulary = Vocabulary.from_names(CLASSES.split(","))
    noun_filter = NounFilter(vocabulary)
    ((task, requests),) = plan_requests(
        vocabulary, GenerateParams(per_class=per_class, style=["keywords"], temperature=0.9), 0
    )
    llm, baseline = (LocalLlm.load(LlmParams(backend="local", model=model)) for _ in range(2))
    generate_with_shared_prefix(
        llm, replace(task, max_tokens=2), requests[:2]
    )  # reads the weights from disk, and converts them
    generate_with_transformers(baseline, replace(task, examples=(), max_tokens=2), requests[:2])
    contenders: dict[str, Callable[[Sequence[Request]], list[Response]]] = {
        "wordsight": partial(generate_with_shared_prefix, llm, task),
        "plain generate": partial(generate_with_transformers, baseline, task),
        "plain generate, prompt without examples": partial(
            generate_with_transformers, baseline, replace(task, examples=())
        ),
    }
    rows = []
    for name, generate in contenders.items():
        start = time.perf_counter()
        responses = generate(requests)
        seconds = time.perf_counter() - start
        kept = sum(
            reason is None and bool(noun_filter.find_labels(text))
            for text, reason in collect_captions(responses).rows()
        )
        rows.append(
            {
                "work": "kept captions",
                "contender": name,
                "per_second": round(kept / seconds, 2),
                "kept": kept,
                "requests": len(requests),
            }
        )
    return rows


def main(model: str = MODEL, per_class: int = 3) -> None:
    print(*measure(model, per_class), sep="\n")


if __name__ == "__main__":
    run_script(main)
