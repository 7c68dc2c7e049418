"""Sampling, cleaning, the local backend and the plausibility filter."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import polars as pl
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3Config

from pipeline_lib.captions import plausibility
from pipeline_lib.captions.generation import STYLES, GenerateParams, collect_captions, plan_requests
from pipeline_lib.captions.sampling import sample_class_groups
from pipeline_lib.llm.chat import LlmParams, Request, Response, Task
from pipeline_lib.llm.client import request_completions
from pipeline_lib.llm.int8 import has_fast_int8, quantize_linear_layers
from pipeline_lib.llm.local import SENTENCE_END, LocalLlm, _sample_tokens
from pipeline_lib.llm.parsing import parse_response
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

NAMES = [f"thing {i}" for i in range(20)]
TASK = Task("Write.", "About: {}", [("cat", "A cat.")], max_tokens=6)
REQUESTS = [Request(text, seed) for seed, text in enumerate(["dog", "dog", "a long, long text", ":", "ox"])]
LOCAL = LlmParams(backend="local", model="tiny")


def plan_style_requests(names, style, seed=0):
    params = GenerateParams(per_class=30, style=style, temperature=1)
    return plan_requests(Vocabulary.from_names(names), params, seed)[0][1]


def test_groups_are_balanced_and_have_one_to_three_classes():
    groups = [group for group, _ in sample_class_groups(Vocabulary.from_names(NAMES), 300, 3, 0)]
    assert Counter(len(set(group)) for group in groups) == {1: 2000, 2: 2000, 3: 2000}
    assert all(480 < count < 720 for count in Counter(i for group in groups for i in group).values())


def test_repeated_style_gets_two_shares_of_distinct_requests():
    params = GenerateParams(per_class=6, style=["scene", "keywords", "scene"], temperature=1)
    jobs = plan_requests(Vocabulary.from_names(["dog", "cat"]), params, 0)
    assert [len(set(requests)) for _, requests in jobs] == [8, 4]


@pytest.mark.parametrize("style", STYLES)
def test_adding_class_preserves_most_requests(style):
    before = set(plan_style_requests(NAMES, style))
    assert len(before & set(plan_style_requests(["new", *reversed(NAMES)], style))) > 0.88 * len(before)
    assert not before & set(plan_style_requests(NAMES, style, seed=1))
    assert {request.text for request in plan_style_requests(["dog"], style)} == {"dog"}


def test_styles_share_the_captions_and_each_keeps_its_own_requests():
    params = GenerateParams(per_class=5, style=["scene", "keywords"], temperature=1)
    (scene, first), (keywords, second) = plan_requests(Vocabulary.from_names(NAMES), params, 0)
    assert scene.question.startswith("Photo with") and "keywords" in keywords.question
    assert (len(first), len(second)) == (3 * len(NAMES), 2 * len(NAMES))
    assert set(first) < set(plan_style_requests(NAMES, "scene")) and set(second) < set(
        plan_style_requests(NAMES, "keywords")
    )


def test_description_is_inserted_into_prompt_verbatim():
    vocabulary = Vocabulary([ClassDefinition("Mouse", "mouse", description="the {0} device")])
    ((task, (request,)),) = plan_requests(
        vocabulary, GenerateParams(per_class=1, style="scene", temperature=1), 0
    )
    assert task.build_messages(request.text)[-1]["content"].endswith("mouse (the {0} device)")


def test_dropped_captions_have_reasons():
    response = 'Sure! Here are some:\n1. "A dog runs home."\n- **a dog runs home**\n'
    response += "2) Dog.\n3 cats sit here.\nA cow in"
    assert collect_captions([Response(response, "cut off"), Response("I hope this helps!")]).rows() == [
        ("A dog runs home.", None),
        ("a dog runs home", "duplicate"),
        ("Dog.", "too short"),
        ("3 cats sit here.", None),
        ("A cow in", "cut off"),
        ("I hope this helps!", "empty"),
    ]


def test_sentence_end_pattern():
    assert all(map(SENTENCE_END.search, ["A cat.", 'In "Paris."', "A cat\n", "A man watches TV."]))
    assert not any(map(SENTENCE_END.search, ["A St.", "1.", "\n", "A cat"]))


def test_zero_captions_import_no_backend(tmp_path):
    script = (
        "import sys, pathlib; from pipeline_lib.captions.generation import *\n"
        "params = GenerateParams(per_class=0, style='scene', temperature=1)\n"
        "llm = LlmParams(backend='local', model='none')\n"
        "vocabulary = Vocabulary.from_names('a')\n"
        "captions, _ = generate_captions(vocabulary, params, llm, 0, pathlib.Path(sys.argv[1]))\n"
        "print(len(captions), {'torch', 'transformers', 'openai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "0 set()\n"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def create_tiny_model(config=LlamaConfig):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(
        config(vocab_size=49152, initializer_range=0.3, eos_token_id=2, **sizes, **heads)
    ).eval()


def complete_requests(llm, task, requests=REQUESTS):
    responses = {}
    llm.complete(task, requests, responses.update)
    return [responses[request] for request in requests]


@pytest.mark.parametrize("config", [LlamaConfig, Qwen3Config])
def test_shared_prefix_matches_stock_transformers(config, tokenizer):
    reference_model, llm = create_tiny_model(config), LocalLlm(create_tiny_model(config), tokenizer, 8)
    llm.end_tokens = set(range(0, 49152, 5))  # so that rows finish at different steps
    generated, classified = (
        complete_requests(llm, TASK),
        complete_requests(llm, replace(TASK, answers=("Yes", "No"))),
    )
    assert len({response.completion_tokens for response in generated}) > 1
    for request, response, classification in zip(REQUESTS, generated, classified, strict=True):
        inputs = tokenizer.apply_chat_template(
            TASK.build_messages(request.text), add_generation_prompt=True, return_tensors="pt"
        )
        output = reference_model.generate(
            **inputs, max_new_tokens=6, eos_token_id=list(llm.end_tokens), pad_token_id=0
        )
        assert response.text == tokenizer.decode(
            output[0, response.prompt_tokens :], skip_special_tokens=True
        )
        logits = reference_model(**inputs).logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])]
        assert classification.probability == pytest.approx(logits.softmax(0)[0].item(), abs=1e-4)


def test_sampled_response_depends_on_seed_and_not_on_batch(tokenizer):
    task = replace(TASK, temperature=1)
    batched_responses = complete_requests(LocalLlm(create_tiny_model(), tokenizer, 8), task)
    assert batched_responses == complete_requests(LocalLlm(create_tiny_model(), tokenizer, 1), task)
    assert batched_responses[0].text != batched_responses[1].text


def test_requests_with_common_prefix_get_independent_responses(tokenizer):
    task, requests = replace(TASK, temperature=0.3), [Request("dog", seed) for seed in range(12)]
    batched_responses = complete_requests(LocalLlm(create_tiny_model(), tokenizer, 12), task, requests)
    assert batched_responses == complete_requests(LocalLlm(create_tiny_model(), tokenizer, 1), task, requests)
    assert len({response.text.split()[0] for response in batched_responses}) < len(
        {response.text for response in batched_responses}
    )


@pytest.mark.skipif(not has_fast_int8(), reason="int8 is used only with VNNI")
def test_int8_handles_outlier_channels_and_is_batch_independent():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 64)), torch.randn(40, 256)
    x[:, :2] *= 300
    model[0].weight.data[:, :2] /= 300
    with torch.inference_mode():
        exact = model(x)
        quantize_linear_layers(model, lambda: model(x[:20]))
        quantized = model(x)
        assert 0 < (quantized - exact).norm() < 0.1 * exact.norm()
        torch.testing.assert_close(model(x[30:31]), quantized[30:31])


def test_sampling_follows_the_softmax():
    logits = torch.full((1, 60), -99.0)
    logits[:, :3] = torch.tensor([0.2, 0.5, 0.3]).log() * 2
    counts = Counter(
        _sample_tokens(logits, [0] * 1000, [(i + 0.5) / 1000 for i in range(1000)], temperature=2)
    )
    assert counts == {0: 200, 1: 500, 2: 300}


def test_interrupted_run_resumes_with_same_responses(tokenizer, tmp_path, monkeypatch):
    llm, task = LocalLlm(create_tiny_model(), tokenizer, 2), replace(TASK, temperature=1)
    expected, generate, batches = complete_requests(llm, task), llm._generate, []

    def interrupt_second_batch(task, batch, *rest):
        batches.append(batch)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return generate(task, batch, *rest)

    monkeypatch.setattr(llm, "_generate", interrupt_second_batch)
    monkeypatch.setattr(LocalLlm, "load", lambda _: llm)
    with pytest.raises(KeyboardInterrupt):
        request_completions(LOCAL, task, REQUESTS, tmp_path)
    assert request_completions(LOCAL, task, REQUESTS, tmp_path) == [
        parse_response(task, response) for response in expected
    ]
    assert [len(batch) for batch in batches] == [2, 2, 2, 1]


def test_responses_are_cached_per_model_directory_content(tmp_path, monkeypatch):
    weights_file = tmp_path / "model/model.safetensors"
    weights_file.parent.mkdir()
    llm = LlmParams(backend="local", model=str(weights_file.parent))
    loaded_contents = []

    def load_model(_):
        content = weights_file.read_text()
        loaded_contents.append(content)
        return SimpleNamespace(
            complete=lambda _, requests, save: save(dict.fromkeys(requests, Response(content)))
        )

    monkeypatch.setattr(LocalLlm, "load", load_model)
    for content in ("first", "second", "first", "second"):
        weights_file.write_text(content)
        assert request_completions(llm, TASK, REQUESTS[:1], tmp_path)[0].text == content
    assert loaded_contents == ["first", "second"]


def test_cached_model_loads_without_network(tokenizer, monkeypatch):
    snapshot_download(tokenizer.name_or_path, allow_patterns=["*.json", "model.safetensors"])
    requested_urls = []
    monkeypatch.setattr(
        httpx2.Client, "send", lambda _, request, **options: requested_urls.append(request.url)
    )
    llm = LocalLlm.load(LlmParams(backend="local", model=tokenizer.name_or_path))
    (response,) = complete_requests(
        llm, Task("Answer.", "{}", (), 12), [Request("What is the capital of France?")]
    )
    assert "Paris" in response.text and not requested_urls


@pytest.mark.parametrize(("enabled", "expected"), [(True, "implausible"), (False, None)])
def test_implausible_captions_are_marked_with_reason(enabled, expected, tmp_path, monkeypatch):
    scores = {"good": 0.9, "bad": 0.1, "unclear": None}
    monkeypatch.setattr(
        plausibility, "score_plausibility", lambda texts, *_: [scores[text] for text in texts]
    )
    captions = pl.DataFrame({"text": [*scores, "bad"], "reason": [None, None, None, "duplicate"]})
    params = plausibility.PlausibilityParams(enabled=enabled, threshold=0.5, llm=LOCAL)
    assert plausibility.mark_implausible_captions(captions, params, tmp_path)["reason"].to_list() == [
        None,
        expected,
        None,
        "duplicate",
    ]
