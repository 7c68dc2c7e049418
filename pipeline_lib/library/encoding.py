"""Provides the features of image files, from the cache if it has them and otherwise from the encoder.

The cache key is the file's content, so a moved or copied image is a hit and an edited one is a miss.
Each batch is committed when it is encoded, so a rerun resumes after a crash.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pipeline_lib.backbones.image_encoder import ImageEncoder, get_batch_size
from pipeline_lib.library import cluster
from pipeline_lib.photos import escape_undecodable_bytes
from pipeline_lib.photos.file_types import RAW_SUFFIXES, get_suffix
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import Cache
from pipeline_lib.store.digests import FileDigest, compute_file_digests
from pipeline_lib.store.file_identity import get_stat_signature
from pipeline_lib.store.s3 import is_remote, read_object

WINDOW_SIZE = 50_000  # files in memory at once; large, because a cluster reloads its encoders for each window
MAX_CONSECUTIVE_HITS = 256  # ends a window, so that results and progress do not wait for the next cache miss
FILES_PER_JOB = 64
DOWNLOAD_THREADS = 8

log = logging.getLogger(__name__)


@dataclass(slots=True)
class FileEntry:
    """The state of one file during encoding."""

    file: ImageFile
    key: str = ""  # the cache key; empty if the file must not be cached
    stat_signature: str = ""  # of a local file, when its key was computed
    row: bytes = b""  # the serialized features, if they are in memory
    error: str = ""


class EncodingResult(NamedTuple):
    """The features or the error of one file, in types that a cluster can transfer."""

    file_id: int
    row: bytes = b""
    error: str = ""


class FileEncoder:
    """An image encoder with a feature cache.

    Args:
        encoder: The image encoder.
        cache_directory: The directory of the cache, or None to cache nothing.
        require_cache: Whether a full disk raises an error instead of logging a warning.
        read_only: Whether to leave new features out of the cache.

    Attributes:
        encoded_count: The number of images that the encoder has processed.
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        cache_directory: Path | None,
        *,
        require_cache: bool = False,
        read_only: bool = False,
    ) -> None:
        self.encoder = encoder
        self.encoded_count = 0
        self._require_cache = require_cache
        self._feature_cache = Cache(cache_directory, encoder.identity) if cache_directory else None
        self._digest_cache = Cache(cache_directory, "digests") if cache_directory else None
        self._read_only = read_only

    def close(self) -> None:
        for cache in (self._feature_cache, self._digest_cache):
            if cache is not None:
                cache.close()

    def create_entries(self, files: Iterable[ImageFile]) -> Iterator[FileEntry]:
        """Yield each file's entry with its cache key, in order, without encoding anything."""
        # One batch at a time, so that the encoder starts early and finds the files in the page cache.
        batches = batched(files, get_batch_size(), strict=False)
        return chain.from_iterable(map(self._create_entry_batch, batches))

    def encode_entries(self, files: Iterable[ImageFile]) -> Iterator[FileEntry]:
        """Yield each file's entry in order, once it is cached or has failed. Cache hits have no `row`."""
        entries = self.create_entries(files)
        for first in entries:
            yield from self._encode_window(chain([first], islice(entries, WINDOW_SIZE - 1)))

    def load_rows(self, entries: Sequence[FileEntry]) -> list[bytes]:
        """Return each entry's serialized features. For an unreadable image, return b"" and set `error`."""
        unloaded = [entry for entry in entries if not entry.row and not entry.error]
        for entry, row in zip(
            unloaded, self.read_cached_rows([entry.key for entry in unloaded]), strict=True
        ):
            entry.row = row
        missing = [entry for entry in unloaded if not entry.row]  # corrupt or evicted since they were cached
        if missing:
            for batch in encode_files(self.encoder, enumerate(entry.file.path for entry in missing)):
                self._store_results([(missing[result.file_id], result) for result in batch])
        rows = [entry.row for entry in entries]
        for entry in entries:
            entry.row = b""
        return rows

    def read_cached_rows(self, keys: Sequence[str]) -> list[bytes]:
        """Return the serialized features of each key, or b"" if the cache lacks them."""
        if not keys or self._feature_cache is None:
            return [b""] * len(keys)
        return [row or b"" for row in self._feature_cache.get_many(keys)]

    def _encode_window(self, entries: Iterator[FileEntry]) -> Iterator[FileEntry]:
        queue: deque[FileEntry] = deque()  # the entries that are not yet yielded, in order
        pending: dict[int, FileEntry] = {}  # the entries in the encoder, by id
        failed_keys: set[str] = set()
        use_cluster = bool(cluster.get_cluster_address())

        def iterate_misses() -> Iterator[tuple[int, str]]:
            submitted_keys: set[str] = set()
            hit_count = 0
            for entry in entries:
                queue.append(entry)
                if self._is_cache_hit(entry, submitted_keys):
                    hit_count += 1
                    if hit_count == MAX_CONSECUTIVE_HITS and not use_cluster:
                        return
                else:
                    hit_count = 0
                    submitted_keys.add(entry.key)
                    pending[id(entry)] = entry
                    yield id(entry), entry.file.location if use_cluster else entry.file.path

        def pop_finished() -> Iterator[FileEntry]:
            while queue and id(queue[0]) not in pending:
                entry = queue.popleft()
                if entry.error:
                    failed_keys.add(entry.key)
                elif entry.key in failed_keys and not entry.row:  # a duplicate of a file that failed
                    (entry.row,) = self.load_rows([entry])
                yield entry

        encode = partial(encode_files, self.encoder)
        if use_cluster:
            jobs = list(batched(iterate_misses(), FILES_PER_JOB, strict=False))
            batches = cluster.map_batched_jobs(encode, jobs)
        else:
            batches = encode(iterate_misses())
        for batch in batches:
            self._store_results([(pending.pop(result.file_id), result) for result in batch])
            yield from pop_finished()
        yield from pop_finished()

    def _is_cache_hit(self, entry: FileEntry, submitted_keys: set[str]) -> bool:
        """A duplicate of a submitted file is a hit too: it waits for the first copy."""
        if self._feature_cache is None or not entry.key:
            return False
        return entry.key in submitted_keys or entry.key in self._feature_cache

    def _create_entry_batch(self, files: Sequence[ImageFile]) -> list[FileEntry]:
        if self._digest_cache is None:
            return [FileEntry(file) for file in files]
        local_paths = [file.location for file in files if not is_remote(file.location)]
        digests = dict(zip(local_paths, compute_file_digests(local_paths, self._digest_cache), strict=True))
        return [
            _create_local_entry(file, digests[file.location])
            if file.location in digests
            else FileEntry(file, f"{file.location} {file.etag}")
            for file in files
        ]

    def _store_results(self, results: list[tuple[FileEntry, EncodingResult]]) -> None:
        for entry, result in results:
            entry.row, entry.error = result.row, result.error
            if result.error:
                continue
            self.encoded_count += 1
            if entry.stat_signature and entry.stat_signature != get_stat_signature(entry.file.location):
                entry.row = b""
                entry.error = f"{escape_undecodable_bytes(entry.file.path)}: the file changed during the run"
        if self._feature_cache is None or self._read_only:
            return
        if not self._feature_cache.put(
            (entry.key, entry.row) for entry, _ in results if entry.key and entry.row
        ):
            error = self._feature_cache.create_disk_full_error()
            if self._require_cache:
                raise error
            self._read_only = True
            log.warning("features are no longer cached: %s", error)


def encode_files(
    encoder: ImageEncoder, locations: Iterable[tuple[int, str]]
) -> Iterator[list[EncodingResult]]:
    """Encode files, given as pairs of an id and a path or s3:// URL. A cluster's workers run this too."""
    pending_ids: dict[Any, deque[int]] = {}  # by image; the same path can occur more than once

    def iterate_images() -> Iterator[Any]:
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            for batch in batched(locations, DOWNLOAD_THREADS, strict=False):
                sources = [
                    (file_id, pool.submit(read_object, location) if is_remote(location) else location)
                    for file_id, location in batch
                ]
                for file_id, source in sources:
                    image = source if isinstance(source, str) else source.result()
                    pending_ids.setdefault(image, deque()).append(file_id)
                    yield image

    def pop_file_id(image: Any) -> int:
        file_id = pending_ids[image].popleft()
        if not pending_ids[image]:
            del pending_ids[image]
        return file_id

    for batch in encoder.stream(iterate_images()):
        results = [
            EncodingResult(pop_file_id(image), error=escape_undecodable_bytes(str(error)))
            for image, error in batch.failures
        ]
        if batch.features is not None:
            for image, row in zip(batch.photos, batch.features.to_rows(), strict=True):
                results.append(EncodingResult(pop_file_id(image), row))
        yield results


def _create_local_entry(file: ImageFile, digest: FileDigest | None) -> FileEntry:
    if digest is None:
        return FileEntry(file)
    # The same bytes are decoded differently under the suffix of a camera raw file.
    key = f"{digest.sha256} raw" if get_suffix(file.location) in RAW_SUFFIXES else digest.sha256
    return FileEntry(file, key, digest.stat_signature)
