"""Selects the bounded sample of a collection that a tagger is adapted to.

The sample is the readable images with the lowest content hashes, in that order. So it does not depend on the
names or the order of the files, and the copies of an image count once.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import batched, islice, tee
from typing import NamedTuple

import numpy as np

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.adaptation import MAX_ADAPTATION_IMAGES
from pipeline_lib.library import cluster
from pipeline_lib.library.encoding import FileEncoder, FileEntry
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import get_cache_directory

HASH_DIGITS = 15  # of the SHA-256, as in an answer's `Fingerprint.file_digest`
FEATURE_BATCH_SIZE = 64
FILES_PER_HASHING_JOB = 1024

# Takes entries and a description of the step, and yields the entries while it shows the progress.
type ProgressTracker = Callable[[Iterable[FileEntry], str], Iterable[FileEntry]]


class ImageSample(NamedTuple):
    """The cache keys and the serialized features of at most `MAX_ADAPTATION_IMAGES` images."""

    keys: list[str]
    rows: list[bytes]

    def iterate_features(self, dim: int) -> Iterator[Features]:
        """Yield the features in batches. `dim` is that of the encoder."""
        for rows in batched(self.rows, FEATURE_BATCH_SIZE, strict=False):
            yield Features.from_rows(rows, dim)


class ImageSampler:
    """Hashes every file, and encodes only the sample. It needs eight bytes of memory per other file.

    Args:
        file_encoder: An encoder with a cache.
        files: The collection. It is iterated once, by the constructor.
        track_progress: Shows the progress of hashing and of encoding.

    Attributes:
        hashes: The distinct content hashes of `files`, in ascending order.
        errors: A message for each file that was found to be unreadable.
    """

    def __init__(
        self,
        file_encoder: FileEncoder,
        files: Iterable[ImageFile],
        track_progress: ProgressTracker = lambda entries, _: entries,
    ) -> None:
        self.file_encoder, self._track_progress = file_encoder, track_progress
        self.errors: list[str] = []
        self._candidates: dict[int, ImageFile] = {}  # by content hash
        hashes = array("q")
        for entry in track_progress(_create_entries(file_encoder, files), "hashed"):
            if not entry.key:
                self.errors.append(f"{entry.file.path}: the file cannot be read")
                continue
            hashes.append(_get_content_hash(entry))
            self._candidates.setdefault(hashes[-1], entry.file)
            if len(self._candidates) > 4 * MAX_ADAPTATION_IMAGES:
                self._prune_candidates()
        self._prune_candidates()
        self.hashes = np.unique(np.array(hashes, np.int64))

    def encode_sample(self) -> ImageSample:
        """Return the sample. An unreadable image is replaced by the one with the next hash."""
        sample = ImageSample([], [])
        candidates = iter(self._candidates.values())
        while files := list(islice(candidates, MAX_ADAPTATION_IMAGES - len(sample.keys))):
            encoded_entries = self._track_progress(self.file_encoder.encode_entries(files), "sampled")
            for entries in batched(encoded_entries, FEATURE_BATCH_SIZE, strict=False):
                for entry, row in zip(entries, self.file_encoder.load_rows(entries), strict=True):
                    if entry.error:
                        self.errors.append(entry.error)
                    else:
                        sample.keys.append(entry.key)
                        sample.rows.append(row)
        return sample

    def _prune_candidates(self) -> None:
        """Keep the lowest hashes in ascending order: the sample, and as many replacements."""
        self._candidates = dict(sorted(self._candidates.items())[: 2 * MAX_ADAPTATION_IMAGES])


def _create_entries(file_encoder: FileEncoder, files: Iterable[ImageFile]) -> Iterator[FileEntry]:
    """Yield each file's entry. A cluster's workers hash the files that exceed the size of a sample."""
    if not cluster.get_cluster_address():
        yield from file_encoder.create_entries(files)
        return
    remaining_files = iter(files)
    yield from file_encoder.create_entries(islice(remaining_files, MAX_ADAPTATION_IMAGES))
    jobs, batches = tee(batched(remaining_files, FILES_PER_HASHING_JOB, strict=False))
    key_batches = cluster.map_jobs(partial(_compute_cache_keys, file_encoder.encoder), jobs)
    for keys, batch in zip(key_batches, batches, strict=True):
        yield from map(FileEntry, batch, keys, strict=True)


def _compute_cache_keys(encoder: ImageEncoder, files: Iterable[ImageFile]) -> list[str]:
    with closing(FileEncoder(encoder, get_cache_directory())) as file_encoder:
        return [entry.key for entry in file_encoder.create_entries(files)]


def _get_content_hash(entry: FileEntry) -> int:
    """A local file's key starts with its SHA-256. An S3 object is identified by its ETag."""
    digest = hashlib.sha256(entry.file.etag.encode()).hexdigest() if entry.file.etag else entry.key
    return int(digest[:HASH_DIGITS], 16)
