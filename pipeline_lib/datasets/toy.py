"""A small labelled dataset, composed offline from the sample images of scikit-image.

Each image is a tinted texture with pasted patches. The patches are small, rotated and partly occluded, and
some contain no class, so that methods score differently. The labels are exact by construction.

The files are identical on every machine. Pillow's resampling, drawing and compression vary between versions,
so this module uses only operations that IEEE 754 defines exactly, and stores the images uncompressed.
"""

import colorsys
import csv
import math
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import yaml
from PIL import Image
from pydantic import Field

from pipeline_lib.settings import Settings

TOY_CONFIG = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
IMAGE_SIZE = (384, 288)
OBJECT_COUNTS = (2, 3, 1, 0, 2, 4, 1, 3)  # cycled, so that even a small set has every count
PATCH_SIDE_RANGE = (55, 165)  # the side of a square of the patch's area
MAX_OCCLUSION = 0.3
MAX_PLACEMENT_ATTEMPTS = 50  # after these, the object and its label are omitted


class ToyParams(Settings):
    count: int = Field(ge=1, le=100_000)
    seed: int


def create_toy_dataset(directory: Path, params: ToyParams) -> None:
    """Write `params.count` images to `directory`/images and their labels to `directory`/labels.csv."""
    random = Random(params.seed)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    rows = [["path", *TOY_CONFIG["classes"]]]
    remaining_objects: list[dict[str, Any]] = []  # sampled without replacement, which balances the classes
    for index in range(params.count):
        objects = []
        for _ in range(OBJECT_COUNTS[index % len(OBJECT_COUNTS)]):
            remaining_objects = remaining_objects or random.sample(
                TOY_CONFIG["objects"], len(TOY_CONFIG["objects"])
            )
            objects.append(remaining_objects.pop())
        image, present_classes = _compose_image(objects, random)
        name = f"images/toy_{index:04}.bmp"
        Image.fromarray(image.round().astype(np.uint8)).save(directory / name, dpi=(0, 0))
        rows.append([name, *(int(label in present_classes) for label in TOY_CONFIG["classes"])])
    with (directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


@cache
def _load_source_image(name: str, downscale: int = 1) -> np.ndarray:
    """Return a sample image as [H, W, 3], box-filtered by the factor `downscale`."""
    # Read the file directly, because skimage.data's functions may download, and importing them is slow.
    with Image.open(str(distribution("scikit-image").locate_file(f"skimage/data/{name}"))) as file:
        pixels = np.asarray(file.convert("RGB"))
    height, width = pixels.shape[0] // downscale, pixels.shape[1] // downscale
    squares = pixels[: height * downscale, : width * downscale].reshape(
        height, downscale, width, downscale, 3
    )
    return squares.sum(axis=(1, 3), dtype=np.int64) / downscale**2


def _compose_image(objects: list[dict[str, Any]], random: Random) -> tuple[np.ndarray, set[str]]:
    image = _create_background(random)
    present_classes: set[str] = set()
    object_masks: list[np.ndarray] = []  # each object's mask before occlusion
    top_object = np.full(IMAGE_SIZE[::-1], -1)  # the object on top at each pixel
    for item in random.sample(TOY_CONFIG["clutter"], random.randint(1, 3)) + objects:
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            opacity, colours = _render_patch(item, random)
            mask = opacity > 0.5
            if all(
                ((top_object == i) & ~mask).sum() >= (1 - MAX_OCCLUSION) * other_mask.sum()
                for i, other_mask in enumerate(object_masks)
            ):
                inside = opacity > 0
                image[inside] += opacity[inside, None] * (colours - image[inside])
                if "shows" in item:
                    top_object[mask] = len(object_masks)
                    object_masks.append(mask)
                    present_classes.update(item["shows"])
                break
    return image, present_classes


def _create_background(random: Random) -> np.ndarray:
    texture = _load_source_image(random.choice(TOY_CONFIG["backgrounds"]))
    left = random.randint(0, texture.shape[1] - IMAGE_SIZE[0])
    top = random.randint(0, texture.shape[0] - IMAGE_SIZE[1])
    green = texture[top : top + IMAGE_SIZE[1], left : left + IMAGE_SIZE[0], 1:2]
    dark, light = (
        np.array(colorsys.hls_to_rgb(random.random(), lightness, 0.3)) for lightness in (0.15, 0.8)
    )
    return 255 * dark + green * (light - dark)


def _render_patch(item: dict[str, Any], random: Random) -> tuple[np.ndarray, np.ndarray]:
    """Place `item` at random. Return its opacity [H, W], and its colours [n, 3] where opacity > 0."""
    source_size = _load_source_image(item["file"]).shape[1::-1]
    left, top, right, bottom = np.multiply(item["box"], source_size * 2).tolist()
    scale = random.uniform(*PATCH_SIDE_RANGE) / math.sqrt((right - left) * (bottom - top))
    half_width, half_height = (right - left) * scale / 2, (bottom - top) * scale / 2
    slope = random.uniform(-0.36, 0.36)  # up to 20 degrees; sin and cos differ between systems
    cos = 1 / math.sqrt(1 + slope * slope)
    sin = slope * cos
    half_extents = half_width * cos + half_height * abs(sin), half_width * abs(sin) + half_height * cos
    x, y = (
        np.arange(side) - random.uniform(half_extent, side - half_extent)
        for side, half_extent in zip(IMAGE_SIZE, half_extents, strict=True)
    )
    horizontal = (x * cos + y[:, None] * sin) * random.choice((1, -1))  # mirrored at random
    vertical = y[:, None] * cos - x * sin

    # A rectangle with round corners, whose edge fades over 5 pixels.
    radius = 0.4 * min(half_width, half_height)
    overshoot = [
        np.maximum(np.abs(offset) - half + radius, 0)
        for offset, half in ((horizontal, half_width), (vertical, half_height))
    ]
    opacity = ((radius - np.sqrt(overshoot[0] * overshoot[0] + overshoot[1] * overshoot[1])) / 5).clip(0, 1)
    inside, downscale = opacity > 0, max(1, round(1 / scale))
    columns = (horizontal[inside] / scale + (left + right) / 2) / downscale - 0.5
    rows = (vertical[inside] / scale + (top + bottom) / 2) / downscale - 0.5
    colours = _interpolate_bilinear(_load_source_image(item["file"], downscale), rows, columns)
    return opacity, (colours * random.uniform(0.7, 1.2)).clip(0, 255)


def _interpolate_bilinear(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    top, left = rows.astype(int).clip(0, len(pixels) - 2), columns.astype(int).clip(0, pixels.shape[1] - 2)
    vertical, horizontal = (rows - top).clip(0, 1)[:, None], (columns - left).clip(0, 1)[:, None]
    upper, lower = (
        pixels[row, left] * (1 - horizontal) + pixels[row, left + 1] * horizontal for row in (top, top + 1)
    )
    return upper * (1 - vertical) + lower * vertical
