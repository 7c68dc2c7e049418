"""The geometry of an image's views and patches. A box is left, top, right and bottom, from 0 to 1."""

import re
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

RESNET_STRIDE = 32
RESAMPLING_WEIGHT_BITS = 14  # with 8-bit pixels, every weighted sum is exact in float32


def get_view_boxes(tiles: int, overlap: float) -> np.ndarray:
    """Return the whole image's box, then those of tiles² tiles that are `overlap` grid cells wide."""
    whole_image = _get_grid_boxes(1, 1)
    if tiles == 1:
        return whole_image
    return np.concatenate([whole_image, _get_grid_boxes(overlap / tiles, tiles)])


def get_patch_boxes(vision_config: dict[str, Any], size: int) -> np.ndarray:
    """Return the patches' boxes within a view of `size` pixels, given open_clip's `vision_cfg`."""
    match = re.search(r"patch(\d+)", vision_config.get("timm_model_name") or "")
    patch_size = int(match[1]) if match else vision_config.get("patch_size")
    grid_size = size // patch_size if patch_size else (size + 1) // RESNET_STRIDE
    return _get_grid_boxes(1 / grid_size, grid_size)


def get_covered_cells(boxes: np.ndarray, side: int) -> np.ndarray:
    """Return a mask [boxes, side²] of the cells of a square grid whose centres lie in each box."""
    y, x = (np.mgrid[:side, :side].reshape(2, -1) + 0.5) / side
    left, top, right, bottom = boxes.T[:, :, None]
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)


def cut_views(square: Tensor, size: int, tiles: int) -> Tensor:
    """Return the views [V, size, size, 3] of `square` [side, side, 3], in the order of `get_view_boxes`.

    The arithmetic is exact, so an exported graph produces identical bytes.
    """
    if tiles == 1:
        return square[None]
    weights = torch.from_numpy(_get_resampling_weights(len(square), size))
    resized = square.permute(2, 0, 1).float()
    for _ in range(2):  # once per axis
        resized = (resized @ weights / 2**RESAMPLING_WEIGHT_BITS + 0.5).floor().clamp(0, 255).mT
    starts = [round(tile * (len(square) - size) / (tiles - 1)) for tile in range(tiles)]
    crops = [square[y : y + size, x : x + size] for y in starts for x in starts]
    return torch.stack([resized.permute(1, 2, 0).to(torch.uint8), *crops])


def _get_grid_boxes(side: float, grid_size: int) -> np.ndarray:
    """Return squares [grid_size², 4] that are spaced evenly from edge to edge, in row-major order."""
    starts = np.linspace(0, 1 - side, grid_size)
    return np.array([(x, y, x + side, y + side) for y in starts for x in starts]).clip(0, 1)


@cache
def _get_resampling_weights(side: int, size: int) -> np.ndarray:
    """Return the weights [side, size] of Pillow's bicubic filter in fixed point."""
    resized = Image.fromarray(np.eye(side, dtype=np.float32)).resize((size, side), Image.Resampling.BICUBIC)
    return (np.asarray(resized) * 2**RESAMPLING_WEIGHT_BITS).round()
