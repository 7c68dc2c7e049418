"""Converts the scores of an image's regions to smooth heat maps."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from pipeline_lib.backbones.regions import get_covered_cells

MAP_SIDE = 56
BLUR_KERNEL_SIZE = 7


def compute_heat_maps(scores: Tensor, boxes: np.ndarray) -> np.ndarray:
    """Return maps [C, MAP_SIDE, MAP_SIDE] from 0 to 1, given region `scores` [R, C] and `boxes` [R, 4]."""
    coverage = torch.from_numpy(get_covered_cells(boxes, MAP_SIDE)).float()
    coverage /= coverage.sum(1, keepdim=True).clamp_min(1)  # a smaller region has more weight per cell
    maps = (scores.T @ coverage / coverage.sum(0)).view(-1, MAP_SIDE, MAP_SIDE)
    maps = avg_pool2d(maps, BLUR_KERNEL_SIZE, 1, BLUR_KERNEL_SIZE // 2, count_include_pad=False).flatten(1)
    maps = (maps - maps.median(1, keepdim=True).values).clamp_min(0)
    return (maps / maps.amax(1, keepdim=True).clamp_min(1e-9)).view(-1, MAP_SIDE, MAP_SIDE).numpy()
