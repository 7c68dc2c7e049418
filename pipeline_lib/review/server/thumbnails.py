"""Reduced JPEG copies of images, without metadata. They are cached in memory and never written to disk."""

import io
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.photos.decoding import load_image

SMALL_SIZE, LARGE_SIZE = 360, 1400  # pixels on the longer side; a 320x240 embedded preview covers the first
SMALL_CACHE_SIZE, LARGE_CACHE_SIZE = 4096, 64  # images


class ThumbnailRenderer:
    """Renders the images of one session, whose files the caller has verified to be unchanged."""

    def __init__(self) -> None:
        self.render_small = lru_cache(SMALL_CACHE_SIZE)(self._render_small)
        self.render_large = lru_cache(LARGE_CACHE_SIZE)(self._render_large)

    def render_heat_map(self, path: Path, heat_map: np.ndarray) -> bytes:
        from pipeline_lib.exporters.heat_map import overlay_heat_map  # matplotlib takes a second to import

        pixels = overlay_heat_map(_load_resized(path, LARGE_SIZE // 2), heat_map)
        return _encode_jpeg(Image.fromarray((255 * pixels).round().astype(np.uint8)))

    def _render_small(self, path: Path) -> bytes:
        return _encode_jpeg(_load_resized(path, SMALL_SIZE))

    def _render_large(self, path: Path) -> bytes:
        return _encode_jpeg(_load_resized(path, LARGE_SIZE))


def _load_resized(path: Path, max_side: int) -> Image.Image:
    image = load_image(path, min_side=max_side * 2 // 3)
    image.thumbnail((max_side, max_side))
    return image


def _encode_jpeg(image: Image.Image) -> bytes:
    image.info.clear()
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return stream.getvalue()
