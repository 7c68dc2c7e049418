"""The endpoint client and the response cache, against scripted and real servers on loopback."""

import math
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from benchmarks.endpoint import create_completion, serve_on_loopback
from pipeline_lib.captions.generation import GenerateParams, generate_captions
from pipeline_lib.captions.plausibility import PLAUSIBILITY_TASK, score_plausibility
from pipeline_lib.errors import InputError
from pipeline_lib.llm import endpoint
from pipeline_lib.llm.chat import LlmParams, Request, Response, Task
from pipeline_lib.llm.client import request_completions
from pipeline_lib.llm.parsing import parse_response
from pipeline_lib.llm.response_cache import RESPONSE_CACHE_NAME, read_response
from pipeline_lib.store.cache import Cache
from pipeline_lib.vocabulary.vocabulary import Vocabulary

TASK = Task("Write.", "{}", (), max_tokens=9)
REQUESTS = [Request("dog", seed) for seed in range(6)]
TEXTS = [f"A dog, number {seed}." for seed in range(6)]


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(endpoint, "INITIAL_BACKOFF", 0.001)


def create_error_response(status, message="", code=None, headers=None):
    return status, {"error": {"message": message, "code": code}}, headers or {}


@contextmanager
def serve_script(*script, **options):
    """Serve `script`, then valid responses (as for None). Yield the params and the request log."""
    steps, received = iter(script), []

    def respond(body, headers):
        received.append((body, headers))
        step = next(steps, None)
        return (step() if callable(step) else step) or create_completion(f"A dog, number {body.get('seed')}.")

    with serve_on_loopback(respond) as url:
        yield (
            LlmParams(**{"backend": "openai", "model": "m", "base_url": url, "concurrency": 1, **options}),
            received,
        )


def request_texts(llm, cache_directory):
    return [response.text for response in request_completions(llm, TASK, REQUESTS, cache_directory)]


@pytest.mark.parametrize(
    "fault",
    [
        create_error_response(429, headers={"Retry-After": "0"}),
        create_error_response(500),
        (502, "<html>Bad gateway</html>", {}),
        (200, "<html>Please sign in</html>", {}),
        (200, '{"choices": [{"mess', {}),
        (200, {"choices": None}, {}),
        (200, "", {}),
        (200, {"choices": [{}]}, {}),
        create_completion("A dog that was", "error"),
        create_completion("A dog that was", None, error={"code": 502}),
        (200, "{", {"Content-Length": "99", "Connection": "close"}),
        lambda: time.sleep(1.2),
    ],
)
def test_transient_errors_are_retried(fault, tmp_path):
    with serve_script(None, fault, timeout=1) as (llm, received):
        assert request_texts(llm, tmp_path) == TEXTS
    assert len(received) >= 7


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (create_error_response(401, "Incorrect key sk-secret"), "key was rejected"),
        (create_error_response(429, code="insufficient_quota"), "quota is exhausted"),
        (create_error_response(404, "no such model"), "no such model"),
        (create_error_response(429, headers={"Retry-After": "3600"}), "HTTP 429"),
    ],
)
def test_permanent_errors_stop_immediately_and_keep_responses(fault, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    with serve_script(None, None, fault, api_key_env="MY_KEY") as (llm, received):
        with pytest.raises(InputError, match=cause) as error:
            request_texts(llm, tmp_path)
        assert len(received) == 3
        assert request_texts(llm, tmp_path) == TEXTS
        assert len(received) == 7
    assert "sk-secret" not in str(error.value)
    assert not any(b"sk-secret" in file.read_bytes() for file in tmp_path.iterdir())


def test_in_flight_response_is_saved_after_permanent_error(tmp_path):
    with serve_script(lambda: time.sleep(0.5), create_error_response(401), concurrency=2) as (llm, received):
        with pytest.raises(InputError):
            request_texts(llm, tmp_path)
        assert request_texts(llm, tmp_path) == TEXTS
    assert len(received) == 7


def test_full_disk_stops_requests(tmp_path, monkeypatch):
    def put(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr(Cache, "put", put)
    with serve_script() as (llm, received), pytest.raises(OSError, match="no space"):
        request_completions(llm, TASK, [Request("dog", seed) for seed in range(200)], tmp_path)
    assert len(received) < 100


def test_retry_count_is_limited(tmp_path):
    with (
        serve_script(*[create_error_response(503)] * 9, retries=2) as (llm, received),
        pytest.raises(InputError, match="503"),
    ):
        request_texts(llm, tmp_path)
    assert len(received) == 3


@pytest.mark.parametrize("limit", [{"max_requests": 4}, {"max_tokens": 40}])
def test_limits_stop_run_and_next_run_resumes(limit, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(
        "pipeline_lib.llm.client.log.info", lambda text, *values: messages.append(text % values)
    )
    with serve_script(**limit) as (llm, received):
        with pytest.raises(InputError, match=next(iter(limit))):
            request_texts(llm, tmp_path)
        assert "4 requests and 40 tokens" in messages[0]
        assert request_texts(llm, tmp_path) == TEXTS
    assert len(received) == 6


def test_unusable_responses_are_counted_and_cached(tmp_path):
    script = (
        create_completion(None),
        create_completion("A dog on the", "length"),
        create_completion("I'm sorry, I can't."),
    )
    params = GenerateParams(per_class=5, style="scene", temperature=1)
    with serve_script(*script, create_error_response(400, code="content_filter")) as (llm, received):
        for _ in range(2):
            captions, usage = generate_captions(Vocabulary.from_names(["dog"]), params, llm, 0, tmp_path)
    assert captions["reason"].to_list() == ["empty", "cut off", "refused", "refused", None]
    assert (len(received), usage["requests"], usage["completion_tokens"]) == (5, 5, 12)


def test_request_limit_applies_across_styles(tmp_path):
    params = GenerateParams(per_class=6, style=["scene", "keywords"], temperature=1)
    with serve_script(max_requests=4) as (llm, received):
        with pytest.raises(InputError, match="max_requests"):
            generate_captions(Vocabulary.from_names(["dog"]), params, llm, 0, tmp_path)
        assert len(received) == 4
        assert generate_captions(Vocabulary.from_names(["dog"]), params, llm, 0, tmp_path)[1]["requests"] == 6
    assert len(received) == 6


def test_rejected_fields_are_omitted(tmp_path):
    script = (
        create_error_response(400, "Unsupported: 'max_tokens'"),
        create_error_response(400, "temperature must be 1"),
    )
    with serve_script(*script, reasoning_tokens=100) as (llm, received):
        assert request_texts(llm, tmp_path) == TEXTS
    assert received[-1][0].keys() == {"model", "messages", "seed", "max_completion_tokens"}
    assert received[-1][0]["max_completion_tokens"] == 109


def test_only_the_named_key_is_sent_and_only_to_its_endpoint(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: foreign\nauthorization: Bearer foreign")
    monkeypatch.setenv("MY_KEY", "mine")
    with serve_script() as (other, other_received):
        redirect = (307, "", {"Location": f"{other.base_url}/chat/completions"})
        with serve_script(redirect, api_key_env="MY_KEY") as (llm, received):
            with pytest.raises(InputError, match="redirects"):
                request_texts(llm, tmp_path)
            assert not other_received
        request_texts(other, tmp_path)
    assert received[0][1]["Authorization"] == "Bearer mine"
    assert not any("foreign" in str(headers) for _, headers in received + other_received)


def test_plausibility_uses_logprobs_or_response_text(tmp_path):
    top = [{"token": "Un", "logprob": math.log(0.6)}, {"token": "Lik", "logprob": math.log(0.2)}]
    with_logprobs = create_completion("Unlikely", logprobs={"content": [{**top[0], "top_logprobs": top}]})
    with serve_script(
        with_logprobs,
        create_completion("Likely."),
        create_completion("It is unlikely"),
        create_completion("Hm"),
    ) as (llm, _):
        assert score_plausibility(list("abcd"), llm, tmp_path) == [pytest.approx(0.25), 1, 0, None]


@pytest.mark.parametrize(
    ("text", "probability"),
    {
        "Not likely.": 0,
        "This isn’t very likely": 0,
        "**Not** likely": 0,
        "Likely not.": 0,
        "Is it likely? No.": 0,
        "Likely or unlikely? Unlikely.": 0,
        "No, unlikely.": 0,
        "It seems likely, but wait.</think>Unlikely": 0,
        "Likely, I guess.</think>Unlikely": 0,
        "Not unlikely": 1,
        "It is not odd, so likely": 1,
        "__Likely__": 1,
        "<think>Likely": None,
        "Likely.": 0.7,
    }.items(),
)
def test_answer_parsing_handles_negation(text, probability):
    assert parse_response(PLAUSIBILITY_TASK, Response(text, probability=0.7)).probability == probability


def create_content_response(content, **fields):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}], **fields}, {}


@pytest.mark.parametrize(
    "irregular_response",
    [
        create_content_response(
            [{"type": "thinking", "thinking": []}, {"type": "text", "text": "A dog "}, "runs."]
        ),
        create_content_response(
            [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "A dog runs."}]
        ),
        create_content_response("A dog runs.\ud83d"),
        create_content_response("A dog runs.", usage={"prompt_tokens": "many"}),
        create_completion("A dog runs.", logprobs={"content": [{"token": "\udc00", "logprob": None}]}),
        create_completion("The user wants a dog.\nI will write one.\n</think>\n\nA dog runs."),
        create_completion("<think>One dog.</think>A dog runs."),
        create_completion("[THINK]One dog.[/THINK]A dog runs."),
    ],
)
def test_irregular_response_is_parsed_and_cached(irregular_response, tmp_path):
    with serve_script(irregular_response) as (llm, received):
        assert request_texts(llm, tmp_path) == request_texts(llm, tmp_path) == ["A dog runs.", *TEXTS[1:]]
    assert len(received) == 6


@pytest.mark.parametrize("empty", [None, "<think>A dog", "Okay, the user wants a dog.\nSo I should"])
def test_empty_responses_stop_run_during_warmup(empty, tmp_path):
    requests = [Request("dog", seed) for seed in range(500)]
    with serve_script(*[create_completion(empty, "length")] * 500, concurrency=200) as (llm, received):
        with pytest.raises(InputError, match="reasoning_tokens"):
            request_completions(llm, TASK, requests, tmp_path)
        assert 8 <= len(received) <= 24


def test_all_workers_start_after_first_usable_response(tmp_path):
    barrier = threading.Barrier(20, timeout=20)

    def wait_for_other_workers():
        barrier.wait()

    with serve_script(None, *[wait_for_other_workers] * 20, concurrency=20, retries=0) as (llm, _):
        assert (
            len(request_completions(llm, TASK, [Request("dog", seed) for seed in range(21)], tmp_path)) == 21
        )


def test_reasoning_effort_is_sent_and_changes_cache_key(tmp_path):
    with serve_script() as (llm, received):
        request_texts(llm, tmp_path)
        request_texts(llm.model_copy(update={"reasoning_effort": "low"}), tmp_path)
    assert [body.get("reasoning_effort") for body, _ in received] == [None] * 6 + ["low"] * 6


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after": "0.25"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT"}, 0),
        ({"retry-after": "soon", "retry-after-ms": ""}, 0),
        ({"retry-after": "nan"}, 0),
    ],
)
def test_parse_retry_after_formats(headers, seconds):
    assert endpoint.parse_retry_after(headers) == seconds


def test_backoff_totals_several_minutes(tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(endpoint, "INITIAL_BACKOFF", 0.5)
    monkeypatch.setattr(
        endpoint.EndpointLlm, "_wait_before_retry", lambda _, seconds, cause: delays.append(seconds)
    )
    with serve_script(
        create_error_response(429, headers={"Retry-After-Ms": "2500"}), *[create_error_response(503)] * 9
    ) as (llm, _):
        assert request_texts(llm, tmp_path) == TEXTS
    assert delays[0] == 2.5 and sum(delays) > 240


KEY = "sk-first/second+third=fourth"


@pytest.mark.parametrize(
    ("key", "echo"),
    [
        (KEY, KEY.replace("/", "\\/")),
        (KEY, KEY.replace("/", "\\\\\\/").replace("+", "\\u002B")),
        (KEY, KEY.replace("/", "%2F").replace("+", "&#43;")),
        (KEY, KEY[:20] + "..."),
        (KEY, "x" * 180 + KEY),
        (KEY.replace("/", "\n"), ""),
        (KEY.replace("/", "\u200b"), ""),
    ],
)
def test_api_key_is_redacted_from_errors(key, echo, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", key)
    with serve_script((401, f'{{"error": "{echo}"}}', {}), api_key_env="MY_KEY") as (llm, _):
        with pytest.raises(InputError, match="api_key_env") as error:
            request_texts(llm, tmp_path)
        assert not any(part in str(error.value) for part in ("first", "second", "third", "fourth"))


CLIENT_SCRIPT = """
import sys
from pathlib import Path
from pipeline_lib.llm.client import request_completions
from pipeline_lib.llm.chat import LlmParams, Request, Task
llm = LlmParams(backend="openai", model="m", base_url=sys.argv[1], concurrency=2)
requests = [Request("dog", seed) for seed in range(6)]
request_completions(llm, Task("Write.", "{}", (), max_tokens=9), requests, Path(sys.argv[2]))
"""


def test_in_flight_responses_are_saved_on_sigterm(tmp_path):
    both_sent = threading.Barrier(3, timeout=120)

    def respond_slowly():
        both_sent.wait()
        time.sleep(1)

    with serve_script(respond_slowly, respond_slowly) as (llm, received):
        with subprocess.Popen([sys.executable, "-c", CLIENT_SCRIPT, str(llm.base_url), tmp_path]) as process:
            both_sent.wait()
            process.terminate()
        assert process.returncode == 128 + signal.SIGTERM
        assert request_texts(llm, tmp_path) == TEXTS
    assert len(received) == 6


WRITER_SCRIPT = """
import itertools, sys
from pathlib import Path
from pipeline_lib.llm.chat import Response
from pipeline_lib.llm.response_cache import RESPONSE_CACHE_NAME, write_responses
from pipeline_lib.store.cache import Cache
cache = Cache(Path(sys.argv[1]), RESPONSE_CACHE_NAME)
for batch in itertools.count():
    write_responses(cache, {f"{batch} {i}": Response(sys.argv[2]) for i in range(10)})
    if batch == 100:
        print(flush=True)
"""


def test_cache_survives_two_writers_that_are_killed(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path, n], stdout=subprocess.PIPE)
        for n in "ab"
    ]
    ready_lines = [writer.stdout.readline() for writer in writers]
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert all(ready_lines)
    with Cache(tmp_path, RESPONSE_CACHE_NAME) as cache:
        for batch in range(300):
            responses = {read_response(cache, f"{batch} {i}") for i in range(10)}
            assert responses in [{Response("a")}, {Response("b")}] or (batch > 100 and responses == {None})


def test_unsupported_cache_version_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "replies.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="version 99"):
        request_completions(LlmParams(backend="local", model="m"), TASK, REQUESTS, tmp_path)


def test_generation_with_transformers_serve(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1"]
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Uvicorn running" in line for line in server.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            llm = LlmParams(
                backend="openai", model=model, base_url=f"http://127.0.0.1:{port}/v1", concurrency=1
            )
            params = GenerateParams(per_class=1, style="keywords", temperature=0)
            captions, usage = generate_captions(
                Vocabulary.from_names(["dog", "pizza"]), params, llm, 0, tmp_path
            )
        finally:
            server.kill()
    assert "dog" in captions["text"][0].lower()
    assert usage["completion_tokens"] > 6
