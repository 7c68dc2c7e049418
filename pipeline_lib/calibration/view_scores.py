"""The summary of the ridge head's scores that the calibration features and adaptation share.

Scoring the regions takes a third of calibration's time, and the result is too large to keep for many images.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.methods.scorer import Scores

TOP_REGION_COUNT = 3


class ViewScores(NamedTuple):
    """The scores of N views. A view with fewer than `TOP_REGION_COUNT` regions keeps all of them."""

    total: Tensor  # [N, C]
    top_regions: Tensor  # [N, TOP_REGION_COUNT, C], in descending order
    # The remaining fields are statistics [N, C] over the regions.
    top_3_mean: Tensor  # of at most the top fifth
    top_fifth_mean: Tensor
    mean: Tensor
    std: Tensor

    @staticmethod
    def from_scores(scores: Scores) -> ViewScores:
        regions = scores.regions
        fifth_count = max(1, regions.shape[1] // 5)
        top = select_top_regions(regions, max(TOP_REGION_COUNT, fifth_count))
        return ViewScores(
            total=scores.total,
            top_regions=top[:, :TOP_REGION_COUNT].contiguous(),
            top_3_mean=top[:, : min(3, fifth_count)].mean(1),
            top_fifth_mean=top[:, :fifth_count].mean(1),
            mean=regions.mean(1),
            std=compute_std(regions),
        )


def select_top_regions(regions: Tensor, count: int) -> Tensor:
    """Return each class's `count` highest `regions` [B, R, C] in descending order, or all if R is smaller."""
    count = min(count, regions.shape[1])
    if regions.device.type != "cpu" or torch.compiler.is_exporting():
        return regions.topk(count, dim=1).values
    # NumPy's SIMD sort of all regions is four times as fast as torch's selection of a fifth of them.
    rows = regions.numpy(force=True).swapaxes(1, 2).copy()
    rows.sort()
    return torch.from_numpy(np.flip(rows, 2)[:, :, :count].swapaxes(1, 2).copy())


def compute_std(values: Tensor) -> Tensor:
    """Return `values.std(1)`, about ten times as fast as torch does."""
    return ((values - values.mean(1, keepdim=True)).square().sum(1) / (values.shape[1] - 1)).sqrt()
