"""Runs the review app on the loopback address."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from waitress import create_server

from pipeline_lib.errors import InputError
from pipeline_lib.review.server.app import create_app
from pipeline_lib.review.server.security import generate_token
from pipeline_lib.review.server.session import ReviewSession

THREAD_COUNT = 8  # a browser opens six connections
MAX_REQUEST_BYTES = 4 << 20
# The server outlives a failed start by this long, so that the page can fetch the error.
ERROR_DISPLAY_SECONDS = 1.0


@contextmanager
def run_server(session: ReviewSession, port: int = 0) -> Iterator[str]:
    """Serve `session` in the background, and yield its URL with a new token. Port 0 is any free one."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever thumbnails are queued
    token = generate_token()
    try:
        server = create_server(
            create_app(session, token),
            host="127.0.0.1",
            port=port,
            threads=THREAD_COUNT,
            max_request_body_size=MAX_REQUEST_BYTES,
        )
    except OSError as error:
        raise InputError(f"cannot listen on port {port} ({error.strerror}): change or omit --port") from None
    threading.Thread(target=server.run, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.effective_port}/?token={token}"
    finally:
        if session.error:
            time.sleep(ERROR_DISPLAY_SECONDS)
        server.task_dispatcher.shutdown()  # waits for requests in progress
        server.trigger.pull_trigger(lambda: server.asyncore.close_all(server._map))
