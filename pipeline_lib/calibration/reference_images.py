"""Synthetic images that show no class, for measuring a method's baseline scores.

Text cannot provide that baseline, because a sentence is far more similar to other sentences than to any
image. The images follow the dead leaves model: shapes of all sizes that occlude each other, as objects do
in natural images. They belong to no dataset.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.store.cache import get_or_compute

IMAGE_COUNT = 32
IMAGE_SIZE = 256  # in pixels
SHAPES_PER_IMAGE = 300


def encode_reference_images(encoder: ImageEncoder, cache: Path) -> Features:
    """Return the features of the reference images, using the cache in the directory `cache`."""
    images = list(generate_reference_images())
    keys = [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
    rows = list(get_or_compute(cache, encoder.identity, keys, images, encoder.encode_rows))
    return Features.from_rows(rows, encoder.dim)


def generate_reference_images() -> Iterator[Image.Image]:
    """Yield the same images on every call."""
    random = np.random.RandomState(0)  # unlike a Generator, it is stable across NumPy versions
    for _ in range(IMAGE_COUNT):
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "grey")
        draw = ImageDraw.Draw(image)
        tint = random.normal(0, 12, 3)
        sizes = np.minimum(8 * (1 + random.pareto(1.2, SHAPES_PER_IMAGE)), IMAGE_SIZE)
        for size in np.sort(sizes)[::-1]:
            centre = random.uniform(0, IMAGE_SIZE, 2)
            corners = centre + random.normal(0, size, (random.randint(3, 6), 2))
            colour = (random.uniform(20, 235) + tint + random.normal(0, 14, 3)).clip(0, 255)
            draw.polygon(corners.flatten().tolist(), tuple(map(int, colour)))
        yield image.filter(ImageFilter.GaussianBlur(random.uniform(0.5, 3)))
