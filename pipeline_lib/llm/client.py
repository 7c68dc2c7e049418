"""The entry point for language model requests: read the cache, then send the misses to a backend."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from tqdm import tqdm

from pipeline_lib.llm.chat import LlmBackend, LlmParams, Request, Response, Task
from pipeline_lib.llm.parsing import parse_response
from pipeline_lib.llm.response_cache import (
    RESPONSE_CACHE_NAME,
    migrate_version_1_cache,
    open_background_writer,
    read_response,
)
from pipeline_lib.store.cache import Cache
from pipeline_lib.store.digests import compute_model_digest

type Job = tuple[Task, Sequence[Request]]
type CacheKeys = dict[Request, str]

log = logging.getLogger(__name__)


def request_completions(
    llm: LlmParams, task: Task, requests: Sequence[Request], cache_directory: Path
) -> list[Response]:
    """Return one response per request. This is `run_jobs` for a single task."""
    return run_jobs(llm, [(task, requests)], cache_directory)


def run_jobs(llm: LlmParams, jobs: Sequence[Job], cache_directory: Path) -> list[Response]:
    """Return one parsed response per request, in the order of `jobs`.

    The model is loaded at most once, and not at all if every response is cached.

    Args:
        llm: The model and its backend. An endpoint's limits apply to all jobs together.
        jobs: Pairs of a task and its requests.
        cache_directory: The directory of the response cache.

    Raises:
        InputError: If the model cannot be loaded, the endpoint fails, or a limit is reached.
    """
    if not any(requests for _, requests in jobs):
        return []
    with Cache(cache_directory, RESPONSE_CACHE_NAME) as cache:
        migrate_version_1_cache(cache, cache_directory)
        model_identity = _identify_model(llm, cache)
        job_keys = [_compute_cache_keys(model_identity, task, requests) for task, requests in jobs]
        _complete_uncached_requests(llm, jobs, job_keys, cache)
        responses = []
        for (task, requests), keys in zip(jobs, job_keys, strict=True):
            for request in requests:
                response = read_response(cache, keys[request])
                assert response is not None
                responses.append(parse_response(task, response))
    return responses


def _complete_uncached_requests(
    llm: LlmParams, jobs: Sequence[Job], job_keys: list[CacheKeys], cache: Cache
) -> None:
    uncached = [[request for request, key in keys.items() if cache.get(key) is None] for keys in job_keys]
    uncached_count = sum(map(len, uncached))
    if not uncached_count:
        return
    total = sum(len(requests) for _, requests in jobs)
    progress = tqdm(total=total, initial=total - uncached_count, desc=llm.model, unit="response")
    with progress, open_background_writer(cache) as write, _open_backend(llm) as backend:

        def save_responses(keys: CacheKeys, responses: dict[Request, Response]) -> None:
            write({keys[request]: response for request, response in responses.items()})
            progress.update(len(responses))

        for (task, _), keys, requests in zip(jobs, job_keys, uncached, strict=True):
            backend.complete(task, requests, partial(save_responses, keys))


def _identify_model(llm: LlmParams, cache: Cache) -> list[object]:
    """Return the part of a cache key that identifies the model."""
    if llm.backend != "local":
        identity: list[object] = [llm.model, str(llm.base_url), llm.reasoning_tokens]
        if llm.reasoning_effort:
            identity.append(llm.reasoning_effort)
        return identity
    model_digest = compute_model_digest(llm.model)
    if model_digest is None:
        return [llm.model]
    # Keys stored by 0.2.0 have no digest, so a directory's first content is keyed by its name alone.
    record_key = _hash_json(["first model digest", llm.model])
    cache.put([(record_key, model_digest.encode())], replace=False)
    return [llm.model] if cache.get(record_key) == model_digest.encode() else [llm.model, model_digest]


def _compute_cache_keys(model_identity: list[object], task: Task, requests: Sequence[Request]) -> CacheKeys:
    # These names and their order are a stored format: any change sends every paid request again.
    task_fields = {
        "system": task.system,
        "question": task.question,
        "examples": task.examples,
        "max_tokens": task.max_tokens,
        "temperature": task.temperature,
        "one_sentence": task.one_sentence,
        "answers": task.answers,
    }
    task_key = _hash_json([model_identity, task_fields])
    return {request: _hash_json([task_key, request.text, request.seed]) for request in requests}


@contextmanager
def _open_backend(llm: LlmParams) -> Iterator[LlmBackend]:
    # Each backend takes seconds to import.
    if llm.backend == "local":
        from pipeline_lib.llm.local import LocalLlm

        yield LocalLlm.load(llm)
    else:
        from pipeline_lib.llm.endpoint import EndpointLlm

        with closing(EndpointLlm(llm)) as endpoint:
            try:
                yield endpoint
            finally:
                log.info(
                    "This run used %d requests and %d tokens.", endpoint.request_count, endpoint.token_count
                )


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
