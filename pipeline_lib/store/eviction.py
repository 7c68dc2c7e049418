"""Lists the entries of a cache directory, and keeps their size within a limit.

The directory may hold other files, so only names that wordsight generates are listed or removed.
"""

import logging
import math
import os
import re
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.errors import InputError

CACHE_VERSION = 2  # part of each cache file's name
LLM_RESPONSES = "replies"  # they cost money, so they are removed only on explicit request
DEFAULT_LIMIT_GB = 20.0  # about 750,000 images
RESERVED_BYTES = 1 << 30  # left free on a disk, or 5% of the disk if that is less
IN_USE_SINCE = time.time() - 600  # entries used after this time are never evicted

CACHE_NAME = r"(digests|outputs|[a-z]+(?=-.*[0-9a-f]{12}))(-.+)?"  # a kind, then the hashes of its inputs
# Patterns of relative paths, and whether this version still reads such files. Group 1 is the entry's kind.
IS_CURRENT_BY_PATTERN = {
    r"(replies)(\.v\d+)?\.sqlite(-wal|-shm|-journal|\.lock|\.damaged-\w+)?": True,
    r"(thumbnails)-[0-9a-f]{12}-\d+\.v\d+\.sqlite(-journal|\.damaged-\w+)?": False,
    rf"{CACHE_NAME}\.v{CACHE_VERSION}\.sqlite(-journal)?": True,
    rf"{CACHE_NAME}\.v\d+\.sqlite(\.damaged-\w+)?": False,
    r"(towers)/1-[0-9a-f]{8}-[0-9a-f]{16}-.+": False,
    r"(towers)/(([a-z]+-)?[0-9a-f]{12}-.+|tmp\w{8}|\.\w{32}\.partial)": True,
    r"(checkpoints)/\w+-[0-9a-f]{16}\.safetensors": True,
    r"rows-v1-(images|texts|tokens)\d+-.+\.sqlite": False,
    r"(scores|features)-v1-[0-9a-f]{16}\.sqlite": False,
    r"(scores)/\w+-[0-9a-f]{16}\.npy": False,
}
CODE_HASH = re.compile(r"(?<![0-9a-f])[0-9a-f]{12}(?![0-9a-f])")

log = logging.getLogger(__name__)


class CacheEntry(NamedTuple):
    """A cache file, or the directory of a converted encoder."""

    path: Path
    kind: str
    size: int
    used: float  # the Unix time of its last use
    outdated: bool  # another version of wordsight wrote it

    def remove(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


def list_cache_entries(directory: Path) -> list[CacheEntry]:
    """Return the entries of a cache directory, the most recently used first."""
    entries = []
    for pattern in ("*", "towers/*", "checkpoints/*", "scores/*"):
        for path in directory.glob(pattern):
            with suppress(FileNotFoundError):  # another process has just removed it
                if entry := _read_entry(directory, path):
                    entries.append(entry)
    entries.sort(key=lambda entry: -entry.used)
    # Of the names that differ only in their code hash, the one used last belongs to this version.
    seen_names: dict[str, Path] = {}
    for index, entry in enumerate(entries):
        if seen_names.setdefault(CODE_HASH.sub("", entry.path.name), entry.path) != entry.path:
            entries[index] = entry._replace(outdated=True)
    return entries


def _read_entry(directory: Path, path: Path) -> CacheEntry | None:
    """Return None if wordsight did not generate the name of `path`."""
    name = path.relative_to(directory).as_posix()
    for pattern, is_current in IS_CURRENT_BY_PATTERN.items():
        if match := re.fullmatch(pattern, name):
            size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
            kind = match[1].replace("features", "images").replace("tokens", "texts")
            return CacheEntry(path, kind, size, path.stat().st_mtime, outdated=not is_current)
    return None


def get_size_limit() -> float:
    """Return the maximum size of each cache directory, in bytes."""
    text = os.environ.get("WORDSIGHT_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"WORDSIGHT_CACHE_GB is '{text}': give a number of gigabytes, such as 50")


def has_free_space(directory: Path, size: int = 0) -> bool:
    """Return whether the disk keeps its reserve after `size` more bytes are written."""
    disk = shutil.disk_usage(directory)
    return not disk.total or disk.free - size > min(
        RESERVED_BYTES, disk.total // 20
    )  # some mounts report zeros


def evict_entries(directory: Path) -> None:
    """Remove outdated entries, then the least recently used, while the cache or the disk is too full."""
    entries = [entry for entry in list_cache_entries(directory) if entry.kind != LLM_RESPONSES]
    total_size = sum(entry.size for entry in entries)
    size_limit = get_size_limit()
    removed_count = 0
    for entry in sorted(entries, key=lambda entry: (not entry.outdated, entry.used)):
        if entry.used < IN_USE_SINCE and (
            total_size > size_limit or not has_free_space(directory, RESERVED_BYTES // 10)
        ):
            with suppress(OSError):  # Windows does not remove an open file
                entry.remove()
                removed_count += 1
                total_size -= entry.size
    if removed_count:
        log.info(f"removed the {removed_count} least recently used caches from {directory} to free space")
    if total_size > size_limit:
        _warn_once(directory, size_limit)


@cache
def _warn_once(directory: Path, size_limit: float) -> None:
    log.warning(
        f"the caches in use in {directory} exceed the limit of {size_limit / 1e9:g} GB. "
        "`wordsight cache` shows them, and WORDSIGHT_CACHE_GB sets the limit"
    )
