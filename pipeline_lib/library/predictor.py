"""Predicts the probabilities and tags of image files, in order and in constant memory.

`Tagger.score` computes every probability. This module adds only the caches of features and probabilities.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import get_batch_size
from pipeline_lib.calibration.thresholds import TagRule, override_probabilities
from pipeline_lib.library.encoding import FileEncoder, FileEntry
from pipeline_lib.photos import escape_undecodable_bytes
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.tagger.tagger import Tagger

STORED_DTYPE = "<f4"


class Prediction(NamedTuple):
    """The probabilities of one file, or the reason why it has none."""

    path: str
    probabilities: np.ndarray | None  # float32 [classes]; None if there is an error
    error: str = ""


class TaggedImage(NamedTuple):
    """An image with its tags, as the exporters receive it."""

    path: str
    tags: dict[str, float]  # in descending order of probability
    probabilities: np.ndarray  # float32 [classes]

    @property
    def printable_path(self) -> str:
        """The path as valid Unicode."""
        return escape_undecodable_bytes(self.path)


def select_tags(
    path: str, probabilities: np.ndarray, rule: TagRule, answers: Mapping[int, bool]
) -> TaggedImage:
    """Apply `rule`. The user's `answers`, by class index, override both the rule and the probabilities."""
    overridden = override_probabilities(probabilities, answers) if answers else probabilities
    return TaggedImage(path, rule.tags(probabilities, answers), overridden)


class Predictor:
    """A tagger with caches. Use it as a context manager, which closes them.

    Args:
        tagger: The tagger.
        feature_cache: A directory that caches the features instead of the user's cache.
        use_cache: Whether to use the user's cache. It does not affect `feature_cache`.
        sample_cache: A directory with the features of an adaptation's sample. It is read if there is no other
            feature cache, and gains no features.
    """

    def __init__(
        self,
        tagger: Tagger,
        feature_cache: Path | None = None,
        *,
        use_cache: bool = True,
        sample_cache: Path | None = None,
    ) -> None:
        self.tagger = tagger
        user_cache = get_cache_directory() if use_cache else None
        directory = feature_cache or user_cache
        self._file_encoder = FileEncoder(tagger.encoder, directory or sample_cache, read_only=not directory)
        self._score_cache = Cache(user_cache, f"scores-{tagger.identity}") if user_cache else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file_encoder.close()
        if self._score_cache is not None:
            self._score_cache.close()

    @property
    def encoded_count(self) -> int:
        """The number of images that were encoded because the cache lacked them."""
        return self._file_encoder.encoded_count

    def predict_files(self, files: Iterable[ImageFile]) -> Iterator[Prediction]:
        """Yield a prediction for each file, in order. An unreadable file yields an error message."""
        for entries in batched(self._file_encoder.encode_entries(files), get_batch_size(), strict=False):
            for entry, scores in zip(entries, self._load_or_compute_scores(entries), strict=True):
                entry.row = b""
                if scores and not entry.error:
                    yield Prediction(entry.file.path, np.frombuffer(scores, STORED_DTYPE).copy())
                else:
                    yield Prediction(entry.file.path, None, entry.error)

    def _load_or_compute_scores(self, entries: Sequence[FileEntry]) -> list[bytes | None]:
        """Return each entry's serialized probabilities, or None if its image is unreadable."""
        scores: list[bytes | None] = [None] * len(entries)
        if self._score_cache is not None:
            scores = self._score_cache.get_many([entry.key for entry in entries])
        misses = [index for index, cached in enumerate(scores) if cached is None]
        loaded_rows = self._file_encoder.load_rows([entries[index] for index in misses])
        rows = {index: row for index, row in zip(misses, loaded_rows, strict=True) if row}
        if not rows:
            return scores
        probabilities = self.tagger.score(Features.from_rows(list(rows.values()), self.tagger.encoder.dim))
        new_values = []
        for index, values in zip(rows, probabilities.astype(STORED_DTYPE), strict=True):
            scores[index] = values.tobytes()
            if entries[index].key:
                new_values.append((entries[index].key, values.tobytes()))
        if self._score_cache is not None:
            self._score_cache.put(new_values)
        return scores
