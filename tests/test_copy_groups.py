"""The grouping of near-identical images, which keeps them in one cross-fitting fold."""

import numpy as np
import pytest
import torch

from pipeline_lib.tagger.copy_groups import MAX_LEAF_SIZE, group_copies


def create_vectors(count, seed=0):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("original_count", [2, 50, 2 * MAX_LEAF_SIZE])
def test_noisy_copies_are_grouped_with_their_originals(original_count):
    vectors = create_vectors(original_count).repeat(3, 1)
    vectors += 0.05 * create_vectors(len(vectors), seed=1)
    assert group_copies(vectors).tolist() == list(range(original_count)) * 3


def test_group_can_be_larger_than_a_leaf():
    vectors = create_vectors(4 * MAX_LEAF_SIZE)
    vectors[::2] = vectors[0].clone()
    expected = np.arange(len(vectors))
    expected[::2] = 0
    assert group_copies(vectors).tolist() == expected.tolist()


def test_video_is_split_into_runs_of_neighbouring_frames():
    groups = group_copies(create_vectors(3 * MAX_LEAF_SIZE).cumsum(0))
    assert (groups[1:] == groups[:-1]).mean() > 0.9
    assert np.bincount(groups).max() < len(groups) / 3


def test_number_of_compared_pairs_is_linear(monkeypatch):
    pair_counts, cdist = [], torch.cdist

    def count_pairs(first, second):
        pair_counts[-1] += len(first) * len(second)
        return cdist(first, second)

    monkeypatch.setattr(torch, "cdist", count_pairs)
    for count in (MAX_LEAF_SIZE, 4 * MAX_LEAF_SIZE):
        pair_counts.append(0)
        group_copies(create_vectors(count))
    assert 0 < pair_counts[1] <= 4 * pair_counts[0]
