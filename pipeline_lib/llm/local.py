"""The backend that runs a Hugging Face chat model in this process.

Weight multiplications dominate the time, so few tokens are processed: the task's instructions and examples
once, identical prompts and identical generated prefixes once, and nothing for a finished row.
Each request has its own random generator. Batches are formed in a fixed order and saved atomically, so a
resumed run forms the same batches and has the same rounding errors.
"""

import random
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline_lib.device import get_device, get_dtype, get_image_precision
from pipeline_lib.errors import InputError
from pipeline_lib.llm.chat import LlmParams, Request, Response, SaveCallback, Task
from pipeline_lib.llm.int8 import has_fast_int8, quantize_linear_layers
from pipeline_lib.llm.shared_prefix import ATTENTION_NAME, SharedPrefixBatch

TOP_K = 50
SENTENCE_END = re.compile(r"\S\s*\n|[^\W\d](?<!\bSt|\bMr|\bDr|\bMt)[.!?]\W*$")  # not "St." or "1."
SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}


class LocalLlm:
    def __init__(self, model: Any, tokenizer: Any, batch_size: int, *, int8: bool = False) -> None:
        """With `int8`, the first task that generates text quantizes the model."""
        if set(getattr(model.config, "layer_types", None) or ()) - SUPPORTED_LAYER_TYPES:
            raise InputError("the model has non-attention layers: serve it and use the openai backend")
        if tokenizer.chat_template is None:
            raise InputError(f"{tokenizer.name_or_path} is not a chat model: choose its Instruct version")
        model.set_attn_implementation(ATTENTION_NAME)
        self.model, self.tokenizer, self.batch_size = model.eval(), tokenizer, batch_size
        self.int8 = int8
        eos_token_ids = model.generation_config.eos_token_id
        self.end_tokens = {
            tokenizer.eos_token_id,
            *(eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids]),
        }

    @classmethod
    def load(cls, llm: LlmParams) -> LocalLlm:
        """Load `llm.model` from disk if it is there, and otherwise from the Hugging Face hub."""
        # By default, transformers sends the hub a request for every file, even a cached one.
        with suppress(OSError, ValueError):
            return cls._load_pretrained(llm, local_files_only=True)
        try:
            return cls._load_pretrained(llm, local_files_only=False)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load the language model '{llm.model}': {reason}") from None

    @classmethod
    def _load_pretrained(cls, llm: LlmParams, *, local_files_only: bool) -> LocalLlm:
        device = get_device()
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local_files_only}
        tokenizer = AutoTokenizer.from_pretrained(llm.model, **options)
        model: Any = AutoModelForCausalLM.from_pretrained(
            llm.model, dtype=get_dtype(device), use_safetensors=True, **options
        )
        int8 = device.type == "cpu" and get_image_precision() == "int8" and has_fast_int8()
        return cls(model.to(device), tokenizer, llm.batch_size, int8=int8)

    @torch.inference_mode()
    def complete(self, task: Task, requests: Sequence[Request], save: SaveCallback) -> None:
        """Pass the responses to `save`, one batch at a time."""
        prefix_tokens = _find_common_prefix([self._tokenize_prompt(task, text) for text in ("a", "0")])
        prefix_state = SharedPrefixBatch(self.model)
        # Classification is not quantized, because its probabilities are compared with a threshold.
        if self.int8 and not task.answers:
            quantize_linear_layers(self.model, lambda: prefix_state.append_tokens([prefix_tokens]))
        else:
            prefix_state.append_tokens([prefix_tokens])

        # Sorting by length minimizes padding.
        ordered = sorted(requests, key=lambda request: (len(self.tokenizer.encode(request.text)), request))
        for batch in batched(ordered, self.batch_size, strict=False):
            save(self._complete_batch(task, batch, prefix_tokens, prefix_state))

    def _complete_batch(
        self, task: Task, batch: Sequence[Request], prefix_tokens: list[int], prefix_state: SharedPrefixBatch
    ) -> dict[Request, Response]:
        texts = list(dict.fromkeys(request.text for request in batch))
        row_by_text = {text: row for row, text in enumerate(texts)}
        request_rows = [row_by_text[request.text] for request in batch]
        prompts = [self._tokenize_prompt(task, text) for text in texts]
        # A text's first characters can merge with the last prefix token.
        prefix_length = len(_find_common_prefix([prefix_tokens, *(prompt[:-1] for prompt in prompts)]))
        state = SharedPrefixBatch(
            self.model, prefix_state.get_prefix(prefix_length), use_cache=not task.answers
        )
        logits = state.append_tokens([prompt[prefix_length:] for prompt in prompts])
        if task.answers:
            responses = self._classify(task, logits[request_rows])
        else:
            responses = self._generate(task, batch, state, logits, request_rows)
        return {
            request: response._replace(prompt_tokens=len(prompts[row]))
            for request, response, row in zip(batch, responses, request_rows, strict=True)
        }

    def _tokenize_prompt(self, task: Task, text: str) -> list[int]:
        for special in self.tokenizer.all_special_tokens:  # a class name must not inject control tokens
            text = text.replace(special, " ")
        return self.tokenizer.apply_chat_template(
            task.build_messages(text), add_generation_prompt=True, enable_thinking=False, return_dict=False
        )

    def _classify(self, task: Task, logits: Tensor) -> list[Response]:
        """Return the probability of the first of `task.answers` for each row of `logits`."""
        tokens = [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in task.answers]
        probabilities = logits[:, tokens].softmax(-1)[:, 0].tolist()
        first, second = task.answers
        return [
            Response(second if probability < 0.5 else first, probability=probability, completion_tokens=1)
            for probability in probabilities
        ]

    def _generate(
        self,
        task: Task,
        batch: Sequence[Request],
        state: SharedPrefixBatch,
        logits: Tensor,
        request_rows: list[int],
    ) -> list[Response]:
        """Decode all requests. Requests share a row of `state` for as long as their tokens are identical."""
        generators = [random.Random(request.seed) for request in batch]
        generated: list[list[int]] = [[] for _ in batch]
        responses: dict[int, Response] = {}
        active_rows = dict(enumerate(request_rows))  # by index in `batch`
        while True:
            draws = [generators[index].random() for index in active_rows]
            tokens = _sample_tokens(logits, list(active_rows.values()), draws, task.temperature)
            branches: dict[tuple[int, int], int] = {}  # the new row for each row and next token
            for (index, row), token in zip(list(active_rows.items()), tokens, strict=True):
                generated[index].append(token)
                response = self._decode_if_finished(task, generated[index])
                if response is None:
                    active_rows[index] = branches.setdefault((row, token), len(branches))
                else:
                    responses[index] = response
                    del active_rows[index]
            if not branches:
                return [responses[index] for index in range(len(batch))]
            state.select_rows([row for row, _ in branches])
            logits = state.append_tokens([[token] for _, token in branches])

    def _decode_if_finished(self, task: Task, tokens: list[int]) -> Response | None:
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if tokens[-1] in self.end_tokens or (task.one_sentence and SENTENCE_END.search(text)):
            return Response(text, "complete", completion_tokens=len(tokens))
        if len(tokens) == task.max_tokens:
            return Response(text, "cut off", completion_tokens=len(tokens))
        return None


def _find_common_prefix(rows: list[list[int]]) -> list[int]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]


def _sample_tokens(logits: Tensor, rows: list[int], draws: list[float], temperature: float) -> list[int]:
    """Return one token per entry of `rows`, by inverse transform sampling with the uniform `draws`."""
    if temperature == 0:
        return logits.argmax(-1)[rows].tolist()
    top_logits, tokens = (part[rows] for part in logits.topk(TOP_K))
    cumulative = (top_logits / temperature).softmax(-1).cumsum(-1)
    rank = (cumulative[:, :-1] < logits.new_tensor(draws)[:, None]).sum(-1, keepdim=True)
    return tokens.gather(-1, rank)[:, 0].tolist()
