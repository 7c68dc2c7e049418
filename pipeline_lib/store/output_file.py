"""Replaces an output file atomically, and first backs up any content that wordsight did not write.

The cache records the SHA-256 of every output. A file with an unrecorded hash may hold a user's corrections,
so losing the cache costs one needless backup and never a correction.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.store.digests import hash_file
from pipeline_lib.store.s3 import fetch_existing_file, write_location

BACKUP_HASH_LENGTH = 8
CACHE_NAME = "outputs"

log = logging.getLogger(__name__)


@contextmanager
def replace_output(location: str) -> Iterator[Path]:
    """Yield a temporary path that replaces `location`, a path or an s3:// URL, if the block succeeds."""
    with write_location(location) as temporary_path:
        yield temporary_path
        with (
            Cache(get_cache_directory(), CACHE_NAME) as output_hashes,
            fetch_existing_file(location) as existing_path,
        ):
            new_hash = hash_file(temporary_path)
            if existing_path and existing_path.stat().st_size > 0:
                existing_hash = hash_file(existing_path)
                if existing_hash != new_hash and existing_hash not in output_hashes:
                    _write_backup(location, existing_path, existing_hash)
            output_hashes.put([(new_hash, b"")])


def is_recorded_output(path: Path) -> bool:
    """Return whether the file has a content that `replace_output` wrote."""
    with Cache(get_cache_directory(), CACHE_NAME) as output_hashes:
        return hash_file(path) in output_hashes


def _write_backup(location: str, existing_path: Path, content_hash: str) -> None:
    """Name the backup by its content, so that it cannot replace another backup."""
    stem, suffix = os.path.splitext(location)  # noqa: PTH122 (Path would alter an s3:// URL)
    backup_location = f"{stem}.backup-{content_hash[:BACKUP_HASH_LENGTH]}{suffix}"
    with write_location(backup_location, permissions_from=existing_path) as temporary_path:
        shutil.copyfile(existing_path, temporary_path)
    log.warning("%s may have been edited: its previous content is in %s", location, backup_location)
