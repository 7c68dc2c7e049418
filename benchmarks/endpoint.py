"""Requests per second of the endpoint client, cache included, on a loopback server with fixed latency."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from pydantic import HttpUrl

from pipeline_lib.llm.chat import LlmParams, Request, Task
from pipeline_lib.llm.client import request_completions
from stages.common import run_script

HttpResponse = tuple[int, Any, dict[str, str]]  # status, body (text or JSON), headers


def create_completion(text: str | None, finish_reason: str = "stop", **choice: Any) -> HttpResponse:
    choices = [{"message": {"content": text}, "finish_reason": finish_reason, **choice}]
    return 200, {"choices": choices, "usage": {"prompt_tokens": 7, "completion_tokens": 3}}, {}


@contextmanager
def serve_on_loopback(respond: Callable[[dict[str, Any], Message], HttpResponse]) -> Iterator[str]:
    """Yield the base URL of a server that responds with `respond(body, headers)`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body, headers = respond(request, self.headers)
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            with suppress(ConnectionError):  # the client may have timed out
                self.send_response(status)
                for name, value in {"Content-Length": str(len(content)), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def measure(requests: int = 800, concurrency: int = 16, latency: float = 0.2) -> list[dict[str, Any]]:
    def respond(body: dict[str, Any], headers: Message) -> HttpResponse:
        time.sleep(latency)
        return create_completion("A dog runs along a beach.")

    task = Task("Write a caption.", "{}", (), max_tokens=32)
    with serve_on_loopback(respond) as url, tempfile.TemporaryDirectory() as cache:
        llm = LlmParams(backend="openai", model="any", base_url=HttpUrl(url), concurrency=concurrency)
        request_completions(llm, task, [Request("imports the client")], Path(cache))
        start = time.perf_counter()
        request_completions(llm, task, [Request("dog", seed) for seed in range(requests)], Path(cache))
        rate = requests / (time.perf_counter() - start)
    limit = concurrency / latency
    return [
        {
            "work": "endpoint requests",
            "contender": name,
            "per_second": round(contender_rate, 1),
            "share": round(contender_rate / limit, 3),
        }
        for name, contender_rate in (("wordsight", rate), ("limit of the concurrency", limit))
    ]


def main(requests: int = 800, concurrency: int = 16, latency: float = 0.2) -> None:
    print(*measure(requests, concurrency, latency), sep="\n")


if __name__ == "__main__":
    run_script(main)
