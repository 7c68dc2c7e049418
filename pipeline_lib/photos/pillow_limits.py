"""Applies wordsight's size limits to its own decoding, and to no other use of Pillow in the process.

Pillow's limits are module variables, below the sizes that cameras and editors write. Raising them, even
briefly, would remove the host program's protection in every thread. So the two functions that enforce them
are wrapped on first use, and the wrappers differ only inside `use_wordsight_limits`.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from PIL import Image, PngImagePlugin

from pipeline_lib.photos.pixel_budget import check_pixel_limit

MAX_PNG_TEXT_BYTES = 64 * 2**20  # editors keep whole histories in a PNG's text

_is_decoding = ContextVar("is_decoding", default=False)


@contextmanager
def use_wordsight_limits() -> Iterator[None]:
    """Replace Pillow's limits on pixels and PNG text in the current thread."""
    _wrap_limit_checks()
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


@cache
def _wrap_limit_checks() -> None:
    pillow_check_size = Image._decompression_bomb_check
    pillow_decompress = PngImagePlugin._safe_zlib_decompress

    def check_image_size(size: tuple[int, int], **options: Any) -> None:
        if _is_decoding.get():
            check_pixel_limit(*size)
        else:
            pillow_check_size(size, **options)

    def decompress_chunk(s: bytes) -> bytes:
        if not _is_decoding.get():
            return pillow_decompress(s)
        decompressor = zlib.decompressobj()
        content = decompressor.decompress(s, MAX_PNG_TEXT_BYTES)
        if decompressor.unconsumed_tail:
            raise ValueError(f"its text is larger than the limit of {MAX_PNG_TEXT_BYTES >> 20} MB")
        return content

    Image._decompression_bomb_check = check_image_size
    PngImagePlugin._safe_zlib_decompress = decompress_chunk
