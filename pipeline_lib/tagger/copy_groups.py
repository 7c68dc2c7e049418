"""Groups images with near-identical embeddings, such as copies and neighbouring frames, in O(N log N) time.

A random projection tree partitions the images, and distances are computed only within its leaves. A tree
separates some near pairs, so the first image of every group is partitioned again by further trees.
`datasets.duplicates` answers a stricter question: it does not match the frames of a video.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

MAX_COPY_DISTANCE = 0.35  # as a fraction of the RMS distance between images
PROJECTION_DIM = 96  # distances are measured after a random projection
MAX_LEAF_SIZE = 512
TREE_COUNT = 12


def group_copies(pooled: Tensor) -> np.ndarray:
    """Return for each of the global vectors [N, D] the index of the first vector of its group.

    Only a group's first vector attracts others, so the frames of a video do not form one chain.
    """
    projection = torch.randn(pooled.shape[1], PROJECTION_DIM, generator=torch.Generator().manual_seed(0))
    vectors = (pooled - pooled.mean(0)) @ projection
    max_distance = MAX_COPY_DISTANCE * float((2 * vectors.square().sum(1).mean()).sqrt())
    generator = np.random.default_rng(0)
    groups = np.arange(len(vectors))
    for _ in range(TREE_COUNT):
        merged_groups = np.arange(len(vectors))
        for rows in _iter_leaves(vectors, np.unique(groups), generator):
            merged_groups[rows] = rows[_group_exactly(vectors[rows], max_distance)]
        groups = merged_groups[groups]
    return groups


def _iter_leaves(vectors: Tensor, rows: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Partition `rows` into sorted arrays of at most `MAX_LEAF_SIZE` rows with similar `vectors`."""
    if len(rows) <= MAX_LEAF_SIZE:
        yield np.sort(rows)
        return
    # The difference of two vectors is a direction of high variance, so its median separates few near pairs.
    first_row, second_row = generator.choice(rows, 2, replace=False)
    coordinates = vectors[rows] @ (vectors[first_row] - vectors[second_row])
    for half_rows in np.array_split(rows[coordinates.numpy().argsort()], 2):
        yield from _iter_leaves(vectors, half_rows, generator)


def _group_exactly(vectors: Tensor, max_distance: float) -> np.ndarray:
    """Return for each vector the index of the first group representative within `max_distance`."""
    is_near = (torch.cdist(vectors, vectors) <= max_distance).numpy()
    groups = np.arange(len(vectors))
    is_ungrouped = np.ones(len(vectors), bool)
    for row in np.flatnonzero(is_near.sum(1) > 1):
        if is_ungrouped[row]:
            groups[is_near[row] & is_ungrouped] = row
            is_ungrouped &= ~is_near[row]
    return groups
