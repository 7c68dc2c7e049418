"""Compressed features approximate the vectors that they were built from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features, compute_row_size, pack_plain_row, unit
from pipeline_lib.backbones.low_rank import quantize_vectors


def make_tower_outputs(count, views, patches, dim=96, object_count=12):
    """Return global and patch vectors. Each patch is a noisy mixture of a few object vectors."""
    torch.manual_seed(0)
    mixed = torch.rand(count, views, patches, object_count) ** 4 @ torch.randn(
        count, views, object_count, dim
    )
    return torch.randn(count, views, dim), unit(mixed) + 0.005 * torch.randn_like(mixed)


@given(st.integers(1, 3), st.sampled_from([1, 5]), st.sampled_from([1, 16, 81]), st.booleans())
def test_all_accessors_return_the_input_regions(count, views, patches, full_rank):
    pooled, grid = make_tower_outputs(count, views, patches)
    features = Features.from_views(pooled, grid, full_rank=full_rank)
    regions = features.regions
    expected = unit(torch.cat([grid.flatten(1, 2), pooled[:, 1:]], 1))
    assert (features.views, features.region_count) == (views, expected.shape[1])
    assert (regions * expected).sum(2).min() > (0.9999 if full_rank else 0.97)
    assert_close(regions.norm(dim=2), torch.ones(regions.shape[:2]), atol=2e-3, rtol=0)
    assert_close(features.pooled, unit(pooled[:, 0]), atol=1e-3, rtol=0)

    queries = torch.randn(4, 96)
    assert_close(features.against(queries), regions @ queries.T, atol=1e-4, rtol=0)
    indices = torch.stack([torch.randperm(features.region_count) for _ in range(count)])
    assert_close(features.gather_regions(indices), regions[torch.arange(count)[:, None], indices])
    single_views = features.flatten_views()
    assert_close(single_views.pooled, unit(pooled).flatten(0, 1), atol=1e-3, rtol=0)
    assert_close(single_views.regions.reshape(count, -1, 96), regions[:, : views * patches])

    rows = features.to_rows()
    assert {len(row) for row in rows} == {compute_row_size(views, patches, 96, full_rank=full_rank)}
    stored = Features.concat((Features.from_rows([row], 96) for row in rows), count)
    assert torch.equal(stored.regions, regions) and torch.equal(stored.pooled, features.pooled)


def test_single_patch_object_survives_compression():
    torch.manual_seed(0)
    grid = unit(torch.randn(196, 60) @ torch.randn(60, 768))
    grid[100] = object_vector = unit(torch.randn(768))
    scores = Features.from_views(object_vector[None, None], grid[None, None]).against(object_vector[None])[
        0, :, 0
    ]
    assert scores.argmax() == 100 and scores[100] > 0.6


def test_compression_is_stable_under_rounding_errors():
    """An exported tagger computes the same steps with other rounding errors."""
    pooled, grid = make_tower_outputs(8, 1, 196, dim=768, object_count=80)
    queries = unit(torch.randn(50, 768))
    first, second = (
        Features.from_views(pooled, grid * (1 + 1e-6 * torch.randn_like(grid))).against(queries)
        for _ in range(2)
    )
    assert (first - second).abs().max() < 0.005 and (first - second).std() < 1e-4


@pytest.mark.parametrize("distinct_count", [1, 2, 20])
def test_few_distinct_patches_are_preserved(distinct_count):
    torch.manual_seed(0)
    grid = unit(torch.randn(distinct_count, 768))[torch.arange(196) % distinct_count]
    regions = Features.from_views(grid[None, :1], grid[None, None]).regions[0]
    assert (regions * grid).sum(1).min() > 0.98


def test_default_row_size_is_under_26_5_kb():
    assert compute_row_size(1, 196, 768) < 26_500


def test_version_1_rows_are_readable():
    pooled, grid = make_tower_outputs(2, 1, 196)
    rows = [
        pack_plain_row(unit(vector[0]), quantize_vectors(patches[0]))
        for vector, patches in zip(pooled, grid, strict=True)
    ]
    assert_close(Features.from_rows(rows, 96).regions, unit(grid[:, 0]), atol=0.005, rtol=0)
