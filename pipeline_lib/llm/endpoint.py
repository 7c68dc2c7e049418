"""The backend for any OpenAI-compatible chat endpoint.

Worker threads take requests from one queue and save each response as it arrives. After a permanent error
or a termination signal, no new request starts, but in-flight requests are awaited, since they are paid for.
Retries are implemented here: `openai` would also retry an exhausted quota, and its attempts would not count
towards `max_requests`.
"""

import logging
import random
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import openai

from pipeline_lib.errors import InputError
from pipeline_lib.llm.chat import LlmParams, Request, Response, SaveCallback, Task
from pipeline_lib.llm.completion import Completion
from pipeline_lib.llm.parsing import is_empty_response
from pipeline_lib.llm.secrets import read_api_key, redact_api_key

log = logging.getLogger(__name__)

INITIAL_BACKOFF = 0.5  # seconds
MAX_BACKOFF = 60.0
MAX_RETRY_AFTER = 300.0
MAX_RETRIES_BEFORE_FIRST_RESPONSE = 6  # until then, a wrong base_url is more likely than a busy server
# These limit the cost of a misconfigured model, until the first usable response arrives.
WARMUP_WORKER_COUNT = 16
MAX_EMPTY_RESPONSES = 8
OPTIONAL_FIELDS = ("max_tokens", "temperature", "seed", "logprobs")  # some servers reject these


class TransientError(Exception):
    """A failure that a retry may resolve, after at least `retry_after` seconds."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class EndpointLlm:
    def __init__(self, llm: LlmParams) -> None:
        self.llm = llm
        self.request_count = self.token_count = 0
        self._rejected_fields: set[str] = set()
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._warmup_finished = threading.Event()
        self._response_count = 0
        self._has_responded = False
        self._next_warning_time = 0.0
        self._api_key = read_api_key(llm.api_key_env)
        self._client = openai.OpenAI(
            base_url=str(llm.base_url),
            api_key=self._api_key or "none",  # None would send OPENAI_API_KEY to any base_url
            timeout=llm.timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        # The client adds headers from OPENAI_* variables, which may be meant for another endpoint.
        self._headers: dict[str, Any] = dict.fromkeys(self._client.default_headers, openai.omit)
        self._headers |= {"Accept": "application/json", "Content-Type": "application/json"}
        self._headers["Authorization"] = f"Bearer {self._client.api_key}"

    def close(self) -> None:
        self._client.close()

    def complete(self, task: Task, requests: Sequence[Request], save: SaveCallback) -> None:
        queue = deque(requests)

        def run_worker(index: int) -> None:
            try:
                if index >= WARMUP_WORKER_COUNT:
                    self._warmup_finished.wait()
                while request := self._pop_request(queue):
                    if response := self._send_with_retries(task, request):
                        save({request: response})
                        self._check_warmup(task, response)
            except BaseException:
                self._stop_event.set()
                raise
            finally:
                self._warmup_finished.set()

        with _defer_termination_signals(self._stop_event), ThreadPoolExecutor(self.llm.concurrency) as pool:
            try:
                for worker in [pool.submit(run_worker, index) for index in range(self.llm.concurrency)]:
                    worker.result()
            except BaseException:
                self._stop_event.set()
                raise

    def _check_warmup(self, task: Task, response: Response) -> None:
        """End the warm-up at the first usable response, or raise if too many responses are empty."""
        if not is_empty_response(task, response):
            self._warmup_finished.set()
        with self._lock:
            self._response_count += 1
            if self._response_count >= MAX_EMPTY_RESPONSES and not self._warmup_finished.is_set():
                raise self._create_error(
                    f"the first {MAX_EMPTY_RESPONSES} responses of {self.llm.model} are empty. "
                    "A reasoning model needs more reasoning_tokens, or a lower reasoning_effort"
                )

    def _pop_request(self, queue: deque[Request]) -> Request | None:
        with self._lock:
            return queue.popleft() if queue and not self._stop_event.is_set() else None

    def _send_with_retries(self, task: Task, request: Request) -> Response | None:
        """Return the response, or None if the run stopped before the next attempt."""
        failure_count = 0
        while not self._stop_event.is_set():
            try:
                if response := self._send_request(task, request):
                    return response
            except TransientError as error:
                failure_count += 1
                retries = self.llm.retries
                if not self._has_responded:
                    retries = min(retries, MAX_RETRIES_BEFORE_FIRST_RESPONSE)
                if failure_count > retries or error.retry_after > MAX_RETRY_AFTER:
                    raise self._create_error(
                        f"{error} (attempts: {failure_count}). Run again to resume"
                    ) from None
                backoff = min(INITIAL_BACKOFF * 2 ** min(failure_count - 1, 10), MAX_BACKOFF)
                self._wait_before_retry(max(error.retry_after, backoff * random.uniform(1, 1.5)), error)
        return None

    def _wait_before_retry(self, seconds: float, cause: TransientError) -> None:
        if seconds > 3 and time.monotonic() > self._next_warning_time:  # one warning for all workers
            self._next_warning_time = time.monotonic() + seconds
            log.warning("%s. Retrying in %.0f s", self._create_error(str(cause)), seconds)
        self._stop_event.wait(seconds)

    def _send_request(self, task: Task, request: Request) -> Response | None:
        """Send one HTTP request. Return None if it must be sent again without a rejected field."""
        self._count_request()
        body = self._build_request_body(task, request)
        try:
            create = self._client.chat.completions.with_raw_response.create
            completion = Completion.parse(create(**body, extra_headers=self._headers).text)
        except openai.APITimeoutError:
            raise TransientError(f"no response within timeout = {self.llm.timeout:g} s") from None
        except openai.APIConnectionError as error:
            raise TransientError(f"the connection failed: {error.__cause__}") from None
        except ValueError:
            raise TransientError("the response is not a chat completion: check base_url") from None
        except openai.APIStatusError as error:
            self._has_responded = True
            return self._handle_http_error(error, body)
        self._has_responded = True
        response = completion.to_response(task, request)
        with self._lock:
            self.token_count += response.prompt_tokens + response.completion_tokens
        if completion.has_failed():
            raise TransientError("the server aborted its response with an error")
        return response

    def _count_request(self) -> None:
        with self._lock:
            for name, used in (("max_requests", self.request_count), ("max_tokens", self.token_count)):
                limit = getattr(self.llm, name)
                if used >= limit:
                    raise self._create_error(
                        f"reached {name} = {limit}. Run again to resume, or raise the limit"
                    )
            self.request_count += 1

    def _build_request_body(self, task: Task, request: Request) -> dict[str, Any]:
        rejected = self._rejected_fields.copy()
        body: dict[str, Any] = {"temperature": task.temperature, "seed": request.seed}
        if task.answers and "logprobs" not in rejected:
            body |= {"logprobs": True, "top_logprobs": 5}
        limit_field = "max_completion_tokens" if "max_tokens" in rejected else "max_tokens"
        body[limit_field] = task.max_tokens + self.llm.reasoning_tokens
        if self.llm.reasoning_effort:
            body["reasoning_effort"] = self.llm.reasoning_effort
        body = {field: value for field, value in body.items() if field not in rejected}
        return {"model": self.llm.model, "messages": task.build_messages(request.text), **body}

    def _handle_http_error(self, error: openai.APIStatusError, body: dict[str, Any]) -> Response | None:
        """Return a refusal, or None if the server rejected an optional field. Otherwise, raise."""
        status, text = error.status_code, error.response.text
        detail = " ".join(redact_api_key(text, self._api_key).split())[:200]
        if status in (400, 422) and error.code in ("content_filter", "content_policy_violation"):
            return Response("", "refused")
        rejected = {field for field in OPTIONAL_FIELDS if field in body and field in text}
        if status in (400, 403, 422) and rejected:
            self._rejected_fields |= rejected
            return None
        if status in (401, 403):
            raise self._create_error(f"the API key was rejected (HTTP {status}): check api_key_env. {detail}")
        if status == 402 or "insufficient_quota" in (error.code, error.type):
            raise self._create_error(f"the quota is exhausted. {detail}")
        if status in (408, 409, 429) or status >= 500:
            raise TransientError(f"HTTP {status}: {detail}", parse_retry_after(error.response.headers))
        if status < 400:
            raise self._create_error(
                "the server redirects, which is not followed: set base_url to the final URL"
            )
        raise self._create_error(f"HTTP {status}: {detail}")

    def _create_error(self, cause: str) -> InputError:
        return InputError(redact_api_key(f"{self.llm.base_url}: {cause}", self._api_key))


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds. A header gives milliseconds, seconds or a date (RFC 9110, 10.2.3)."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return max(0, float(headers.get(name, "")) * unit)
    retry_date = parsedate_tz(headers.get("retry-after", ""))
    if retry_date is None:
        return 0
    server_date = parsedate_tz(headers.get("date", ""))
    now = mktime_tz(server_date) if server_date else time.time()
    return max(0, mktime_tz(retry_date) - now)


@contextmanager
def _defer_termination_signals(stop_event: threading.Event) -> Iterator[None]:
    """Make SIGTERM and SIGHUP set `stop_event`, and exit only after the block has finished."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        stop_event.set()

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in numbers if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, record_signal)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            raise SystemExit(128 + received[0])
