"""Reads encoded images from their shards."""

from collections.abc import Iterator

import numpy as np
import torch

from pipeline_lib.backbones.features import Features
from pipeline_lib.errors import InputError
from pipeline_lib.store.shards import Shards

GIGABYTE = 2**30
MAX_TRAINING_BYTES = 24 * GIGABYTE  # COCO's training set takes 3 GB with the `fast` recipe


def iter_feature_batches(shards: Shards) -> Iterator[Features]:
    """Yield all images of `shards` in order, in batches that are small enough to score."""
    for shard in shards:
        yield from Features.from_rows(shard["vectors"], shards.dim).batches()


def load_features(shards: Shards, rows: np.ndarray) -> Features:
    """Load the images at the ascending indices `rows` into memory.

    Raises:
        InputError: They need more than `MAX_TRAINING_BYTES`.
    """
    bytes_per_image = next(iter_feature_batches(shards))[:1].nbytes
    total_bytes = len(rows) * bytes_per_image
    if total_bytes > MAX_TRAINING_BYTES:
        raise InputError(
            f"the training images need {total_bytes // GIGABYTE} GB of memory, and the limit is "
            f"{MAX_TRAINING_BYTES // GIGABYTE} GB: set protocol.shots"
        )
    return Features.concat(_iter_selected_rows(shards, rows), len(rows))


def _iter_selected_rows(shards: Shards, rows: np.ndarray) -> Iterator[Features]:
    start = 0
    for batch in iter_feature_batches(shards):
        first, last = np.searchsorted(rows, [start, start + len(batch)])
        yield batch[torch.from_numpy(rows[first:last] - start)]
        start += len(batch)
