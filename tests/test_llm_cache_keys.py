"""Cache keys of real requests, pinned to those of 0.2.0. A changed key repeats a paid request."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline_lib.captions.generation import GenerateParams, plan_requests
from pipeline_lib.captions.plausibility import score_plausibility
from pipeline_lib.llm import client
from pipeline_lib.llm.chat import LlmParams, Response
from pipeline_lib.llm.response_cache import RESPONSE_CACHE_NAME, read_response, write_responses
from pipeline_lib.store.cache import Cache
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

ENDPOINT = {"backend": "openai", "model": "m", "base_url": "http://127.0.0.1:9/v1"}
MODELS = {
    "hub": LlmParams(backend="local", model="HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "directory": LlmParams(backend="local", model="my-model"),
    "endpoint": LlmParams(**ENDPOINT),
    "reasoning": LlmParams(**ENDPOINT, reasoning_tokens=100, reasoning_effort="low"),
}
# The SHA-256 of the sorted, concatenated keys of 21 requests in all three styles.
GENERATION_KEY_DIGESTS = {
    "hub": "118a8b9955646eab5b98de968846fe3f60b8eac8dccae23a2a5fdb5cfaf86637",
    "directory": "dc4c1c6f4173560943a56c5ebc7a77b7276c746636dd58146d79cc157fcc50a1",
    "endpoint": "314b139998691420c8133c38846d583b5ba5644d446878349b07a8294b41439d",
    "reasoning": "08c6837a567e5d21109465d1c282a513000a522e251f82aa5cbf6b2a02b9d2b3",
}
PLAUSIBILITY_KEYS = {
    "hub": "b8e8383131514a8d6343f128f00661440b00ede9d766a513a4b9de30ae07bdd3",
    "directory": "79b3f8552748f8aaa0eed274beaa2b181f8140197ea02574df1e6f3515911018",
    "endpoint": "e41ea22f53ea9d2de4fee28368aa887f90cd14009e7035df511ad8d5ee257903",
    "reasoning": "9849e9cbe32e8874df0ceca728bb1237067c1e555a41176b8eb6cd7aff559209",
}
STORED_RESPONSE = {
    "text": "Likely",
    "end": "cut off",
    "probability": 0.75,
    "prompt_tokens": 7,
    "completion_tokens": 1,
}


@pytest.fixture(autouse=True)
def create_model_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-model").mkdir()
    Path("my-model/model.safetensors").write_text("weights")


@pytest.mark.parametrize("model", MODELS)
def test_generation_keys_are_unchanged(model, tmp_path, monkeypatch):
    def complete(task, requests, save):
        save(dict.fromkeys(requests, Response("A dog runs.")))

    def record_keys(cache, responses):
        keys.extend(responses)
        write_responses(cache, responses)

    keys = []
    monkeypatch.setattr(client, "_open_backend", lambda _: nullcontext(SimpleNamespace(complete=complete)))
    monkeypatch.setattr("pipeline_lib.llm.response_cache.write_responses", record_keys)
    vocabulary = Vocabulary(
        [
            ClassDefinition("dog", "dog"),
            ClassDefinition("Mouse", "mouse", description="the device"),
            ClassDefinition("café", "café"),
        ]
    )
    params = GenerateParams(per_class=9, style=["keywords", "list", "scene"], temperature=0.9)
    client.run_jobs(MODELS[model], plan_requests(vocabulary, params, 0), tmp_path)
    assert len(keys) == 21
    assert hashlib.sha256("".join(sorted(keys)).encode()).hexdigest() == GENERATION_KEY_DIGESTS[model]


@pytest.mark.parametrize("model", MODELS)
def test_stored_plausibility_response_is_found(model, tmp_path, monkeypatch):
    with Cache(tmp_path, "replies") as cache:
        cache.put([(PLAUSIBILITY_KEYS[model], json.dumps(STORED_RESPONSE).encode())])
    monkeypatch.setattr(client, "_open_backend", lambda _: pytest.fail("cache miss"))
    for _ in range(2):  # the first call also records the digest of a model directory
        assert score_plausibility(["A dog flies."], MODELS[model], tmp_path) == [0.75]


def test_stored_response_format_is_unchanged(tmp_path):
    response = Response("Likely", "cut off", 0.75, 7, 1)
    with Cache(tmp_path, RESPONSE_CACHE_NAME) as cache:
        write_responses(cache, {"key": response})
        assert json.loads(cache.get("key")) == STORED_RESPONSE
        assert read_response(cache, "key") == response
