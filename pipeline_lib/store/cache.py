"""A key-value cache in a SQLite file, whose name identifies what computed the values.

SQLite provides lookups in constant memory, crash-safe commits and locking between processes.
Each value has a checksum, so a corrupt one counts as missing and is computed again.
"""

import atexit
import logging
import os
import shutil
import sqlite3
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Self

from platformdirs import user_cache_path
from tqdm import tqdm

from pipeline_lib.store.eviction import CACHE_VERSION, LLM_RESPONSES, evict_entries, has_free_space

type ComputeBatches[T] = Callable[[Sequence[T]], Iterable[list[bytes]]]  # yields the values in item order

PAGE_BYTES = 8192  # twice SQLite's default, which halves the system calls that write an image's features
READ_BATCH_SIZE = 64  # keys per transaction
EVICTION_INTERVAL_BYTES = 100 << 20
# The statements are valid, so the generic SQLITE_ERROR means a corrupt header or schema.
CORRUPTION_CODES = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_TOOBIG,
)
MAX_UNREADABLE_ROWS = 10**7  # consecutive; the rest of a corrupt file is then abandoned
SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, crc INT, value BLOB)"

log = logging.getLogger(__name__)
_temporary_directories: set[str] = set()


def get_cache_directory() -> Path:
    """Return the user's cache directory, or a temporary one if that is not writable."""
    return _ensure_writable_directory(
        Path(os.environ.get("WORDSIGHT_CACHE") or user_cache_path("wordsight")).absolute()
    )


@contextmanager
def use_temporary_cache() -> Iterator[None]:
    """Point `get_cache_directory` at an empty private directory, which is deleted when the block ends."""
    previous_directory = os.environ.get("WORDSIGHT_CACHE")
    with tempfile.TemporaryDirectory(prefix="wordsight-", ignore_cleanup_errors=True) as directory:
        os.environ["WORDSIGHT_CACHE"] = directory
        _temporary_directories.add(directory)
        try:
            yield
        finally:
            _temporary_directories.remove(directory)
            if previous_directory is None:
                del os.environ["WORDSIGHT_CACHE"]
            else:
                os.environ["WORDSIGHT_CACHE"] = previous_directory


def is_cache_temporary() -> bool:
    """Return whether a `use_temporary_cache` block is active."""
    return bool(_temporary_directories)


@cache
def _ensure_writable_directory(preferred: Path) -> Path:
    with suppress(OSError):
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the paths of private images
        tempfile.TemporaryFile(dir=preferred).close()
        return preferred
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    directory = Path(tempfile.gettempdir()) / f"wordsight-{user_id}"
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    if directory.is_symlink() or directory.stat().st_uid != user_id:  # another user could plant results there
        directory = Path(tempfile.mkdtemp(prefix="wordsight-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    log.warning(
        f"cannot write to {preferred}, so caches go to {directory}. Set WORDSIGHT_CACHE to change that"
    )
    return directory


class Cache:
    """One cache file. Several threads and processes may use it at once.

    Args:
        directory: The cache directory.
        name: The kind of value, followed by a hyphen and everything besides the key that determines a value.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory / f"{name}.v{CACHE_VERSION}.sqlite"
        self._holds_llm_responses = name.startswith(LLM_RESPONSES)
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._bytes_since_eviction = EVICTION_INTERVAL_BYTES
        self._execute(lambda _: None)  # creates or repairs the file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. The next access opens it again."""
        if self._db:
            self._db.close()
        self._db = None

    def __contains__(self, key: str) -> bool:
        """Check only the key, so `get` may still find the value corrupt."""
        return self._execute(
            lambda db: bool(db.execute("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchall())
        )

    def get(self, key: str) -> bytes | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(db: sqlite3.Connection) -> list[bytes | None]:
            with db:
                db.execute("BEGIN")  # one lock for all keys
                return [_read_value(db, key) for key in keys]

        return self._execute(read)

    def find_keys(self, prefix: str) -> list[str]:
        """Return the ASCII keys that start with `prefix`, in order."""
        query = "SELECT key FROM entries WHERE key >= ? AND key < ? ORDER BY key"
        return self._execute(lambda db: [key for (key,) in db.execute(query, (prefix, prefix + "\x80"))])

    def put(self, entries: Iterable[tuple[str, bytes]], *, replace: bool = True) -> bool:
        """Store `entries` in one transaction.

        Args:
            entries: Pairs of key and value.
            replace: Whether to overwrite existing valid values.

        Returns:
            False if nothing was stored because the disk is nearly full.
        """
        rows = [(key, _compute_checksum(key, value), value) for key, value in entries]
        if not rows:
            return True
        size = sum(len(value) for *_, value in rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._bytes_since_eviction += size
        if not self._holds_llm_responses and (
            self._bytes_since_eviction >= EVICTION_INTERVAL_BYTES
            or not has_free_space(self.path.parent, size)
        ):
            self._bytes_since_eviction = 0
            evict_entries(self.path.parent)
            if not has_free_space(self.path.parent, size):
                return False

        def write(db: sqlite3.Connection) -> bool:
            with db:
                db.execute("BEGIN IMMEDIATE")
                new = [row for row in rows if replace or _read_value(db, row[0]) is None]
                db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", new)
            return True

        return self._execute(write)

    def create_disk_full_error(self) -> OSError:
        return OSError(
            f"the disk of {self.path.parent} is nearly full: free some space (see `wordsight cache`), "
            "or set WORDSIGHT_CACHE to a directory on another disk"
        )

    def _execute[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Run `operation`. After a database error, repair the file if it is corrupt and retry once."""
        with self._lock:
            try:
                try:
                    return operation(self._db or self._open())
                except (
                    sqlite3.DatabaseError,
                    UnicodeDecodeError,
                ) as error:  # messages can quote corrupt bytes
                    self.close()
                    if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in CORRUPTION_CODES:
                        self._rebuild()
                    return operation(self._open())  # another process may have replaced the file
            except sqlite3.DatabaseError as error:
                raise OSError(f"the cache {self.path} cannot be used: {error}") from None

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(self.path, timeout=600, check_same_thread=False)
        if not self._holds_llm_responses:  # values lost in a power failure can be recomputed
            self._db.execute("PRAGMA synchronous = OFF")
        self._db.execute(f"PRAGMA page_size = {PAGE_BYTES}")  # affects only a new file
        self._db.executescript(SCHEMA)
        with suppress(OSError):
            os.utime(self.path)  # eviction reads this as the time of last use
        return self._db

    def _rebuild(self) -> None:
        """Copy the valid rows to a new file. A corrupt file of paid LLM responses is also kept."""
        log.warning(f"{self.path} is corrupt: recovering its valid entries")
        corrupt_path = self.path.with_name(f"{self.path.name}.damaged-{uuid.uuid4().hex[:8]}")
        with suppress(FileNotFoundError):  # another process has already renamed it
            self.path.rename(corrupt_path)
        with closing(sqlite3.connect(corrupt_path)) as corrupt_db, self._open() as new:
            new.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", _read_valid_rows(corrupt_db))
        self.close()
        if not self._holds_llm_responses:
            corrupt_path.unlink()


def _compute_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


def _read_value(db: sqlite3.Connection, key: str) -> bytes | None:
    query = "SELECT CAST(crc AS INT), CAST(value AS BLOB) FROM entries WHERE key = ?"
    crc, value = db.execute(query, (key,)).fetchone() or (None, None)
    return value if value is not None and crc == _compute_checksum(key, value) else None


def _read_valid_rows(db: sqlite3.Connection) -> Iterator[tuple[str, int, bytes]]:
    """Query each row separately, since a table scan would stop at the first corrupt page."""
    row_id = last_valid_id = 0
    with suppress(sqlite3.DatabaseError):
        db.execute("PRAGMA writable_schema = ON")  # otherwise SQLite reads nothing from a truncated file
    while True:
        # The step grows within a corrupt range, so that the missing end of a file is skipped quickly.
        row_id += 1 + (row_id - last_valid_id) // 16
        if row_id >= last_valid_id + MAX_UNREADABLE_ROWS:
            return
        with suppress(sqlite3.DatabaseError, ValueError):
            query = "SELECT rowid, key, crc, value FROM entries WHERE rowid >= ? LIMIT 1"
            row = db.execute(query, (row_id,)).fetchone()
            if row is None:
                return
            found_id, key, crc, value = row
            if isinstance(key, str) and isinstance(value, bytes) and crc == _compute_checksum(key, value):
                row_id = last_valid_id = max(row_id, found_id)
                yield key, crc, value


def _iterate_values(cache: Cache, keys: Sequence[str]) -> Iterator[bytes | None]:
    for batch in batched(keys, READ_BATCH_SIZE, strict=False):
        yield from cache.get_many(batch)


def get_or_compute[T](
    directory: Path, name: str, keys: Sequence[str], items: Sequence[T], compute: ComputeBatches[T]
) -> Iterator[bytes]:
    """Yield the value of each item, computing only those that are not cached.

    Each batch is committed as it is computed, so an interrupted run resumes.

    Args:
        directory: The cache directory.
        name: The name of the cache. See `Cache`.
        keys: The key of each item.
        items: The inputs of `compute`.
        compute: Takes the missing items, and yields their values in order, in batches.

    Raises:
        OSError: If the disk is nearly full.
    """
    with Cache(directory, name) as cache:
        lookups = zip(keys, items, _iterate_values(cache, keys), strict=True)
        missing = {key: item for key, item, value in lookups if value is None}
        if missing:
            missing_keys = iter(missing)
            with tqdm(total=len(missing), desc="encoding", delay=2, disable=None) as bar:
                for values in compute(list(missing.values())):
                    if not cache.put((next(missing_keys), value) for value in values):
                        raise cache.create_disk_full_error()
                    bar.update(len(values))
        for item, value in zip(items, _iterate_values(cache, keys), strict=True):
            if value is None:  # the file has become corrupt in the meantime
                ((value,),) = compute([item])
            yield value
