"""The on-disk cache of responses, which ensures that no request is paid for twice."""

import json
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from pipeline_lib.errors import InputError
from pipeline_lib.llm.chat import Response
from pipeline_lib.store.cache import Cache
from pipeline_lib.store.records import check_version

RESPONSE_CACHE_NAME = "replies"  # a cache of this name is never evicted
# The JSON key of each field of `Response`.
STORED_KEYS = {
    "text": "text",
    "finish_reason": "end",
    "probability": "probability",
    "prompt_tokens": "prompt_tokens",
    "completion_tokens": "completion_tokens",
}


def read_response(cache: Cache, key: str) -> Response | None:
    value = cache.get(key)
    return _deserialize_response(value) if value else None


def write_responses(cache: Cache, responses: dict[str, Response]) -> None:
    """Store `responses` by key. The first one stored is kept, so concurrent runs get the same responses."""
    cache.put(((key, _serialize_response(response)) for key, response in responses.items()), replace=False)


@contextmanager
def open_background_writer(cache: Cache) -> Iterator[Callable[[dict[str, Response]], None]]:
    """Yield a function that queues responses for a writer thread, since each commit waits for the disk."""
    pending: deque[dict[str, Response]] = deque()
    errors: list[Exception] = []

    def write_pending() -> None:
        groups = [pending.popleft() for _ in range(len(pending))]
        try:
            write_responses(cache, {key: response for group in groups for key, response in group.items()})
        except Exception as error:
            errors.append(error)

    def enqueue(responses: dict[str, Response]) -> None:
        pending.append(responses)
        writer.submit(write_pending)
        if errors:
            raise errors[0]

    with ThreadPoolExecutor(1) as writer:
        yield enqueue
    if errors:
        raise errors[0]


def migrate_version_1_cache(cache: Cache, directory: Path) -> None:
    """Copy the responses of replies.sqlite, whose keys are still valid, and rename that file."""
    database_path = directory / "replies.sqlite"
    if not database_path.exists():
        return
    with FileLock(f"{database_path}.lock"):
        if not database_path.exists():  # another process has migrated it
            return
        try:
            with closing(sqlite3.connect(database_path, timeout=120)) as database:
                check_version(
                    database.execute("PRAGMA user_version").fetchone()[0] or 1, database_path, newest=1
                )
                rows = database.execute("SELECT key, reply FROM replies")
                while batch := rows.fetchmany(10_000):
                    write_responses(cache, {key: _deserialize_response(response) for key, response in batch})
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise InputError(
                f"cannot read {database_path}: {error}. Move it elsewhere to request its responses again"
            ) from None
        database_path.replace(directory / "replies.v1.backup")


def _serialize_response(response: Response) -> bytes:
    return json.dumps({key: getattr(response, field) for field, key in STORED_KEYS.items()}).encode()


def _deserialize_response(value: bytes | str) -> Response:
    stored = json.loads(value)
    return Response(**{field: stored[key] for field, key in STORED_KEYS.items() if key in stored})
