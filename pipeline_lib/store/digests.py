"""The SHA-256 of files and model directories, cached so that an unchanged file is not read again."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.store.file_identity import get_stat_signature, is_signature_reliable

READER_THREADS = 4
SHA256_BYTES = 32


class FileDigest(NamedTuple):
    sha256: str
    stat_signature: str  # taken before the file was read


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file, without using the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_digest_cache() -> Cache:
    """Open the user's cache for `compute_file_digests`."""
    return Cache(get_cache_directory(), "digests")


def compute_file_digests(paths: Sequence[str], cache: Cache) -> list[FileDigest | None]:
    """Return the digest of each absolute path, or None for a file that cannot be read."""
    digests: dict[str, FileDigest | None] = {}
    for path, value in zip(paths, cache.get_many([ascii(path) for path in paths]), strict=True):
        if value:
            cached = FileDigest(value[:SHA256_BYTES].hex(), value[SHA256_BYTES:].decode())
            if cached.stat_signature == get_stat_signature(path):
                digests[path] = cached
    missing = [path for path in paths if path not in digests]
    if missing:
        now_ns = time.time_ns()
        computed = _hash_in_threads(missing)
        digests.update(computed)
        cache.put(
            (ascii(path), bytes.fromhex(digest.sha256) + digest.stat_signature.encode())
            for path, digest in computed.items()
            if digest and is_signature_reliable(digest.stat_signature, now_ns)
        )
    return [digests[path] for path in paths]


def compute_model_digest(model: str) -> str | None:
    """Return the SHA-256 of a local model's files, or None if `model` is not a directory.

    Hidden files and subdirectories are ignored, because model loaders do not read them.
    """
    directory = Path(model).expanduser().absolute()
    if not directory.is_dir():
        return None
    files = sorted(path for path in directory.glob("[!.]*") if path.is_file())
    with open_digest_cache() as cache:
        digests = compute_file_digests([str(path) for path in files], cache)
    entries = {path.name: digest.sha256 for path, digest in zip(files, digests, strict=True) if digest}
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def _hash_in_threads(paths: Sequence[str]) -> dict[str, FileDigest | None]:
    """Give each thread one task, because submitting a task per file would cost more than reading it."""

    def hash_files(task_paths: Sequence[str]) -> dict[str, FileDigest | None]:
        return {path: _compute_file_digest(path) for path in task_paths}

    tasks = [paths[start::READER_THREADS] for start in range(min(READER_THREADS, len(paths)))]
    digests: dict[str, FileDigest | None] = {}
    with ThreadPoolExecutor(READER_THREADS) as pool:
        for task_digests in pool.map(hash_files, tasks):
            digests |= task_digests
    return digests


def _compute_file_digest(path: str) -> FileDigest | None:
    signature = get_stat_signature(path)
    if not signature:
        return None
    try:
        return FileDigest(hash_file(Path(path)), signature)
    except OSError:
        return None
