"""Limits the number of pixels that all threads of this process decode at once."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 300_000_000  # per image; the largest phone cameras give 200 megapixels
MAX_CONCURRENT_PIXELS = (
    64_000_000  # five 12-megapixel images, which take up to about 500 MB while they are decoded
)

# glibc keeps freed blocks of up to 32 MiB for the thread that allocated them, so with Pillow's 16 MiB each
# thread would retain a whole image's memory. Larger blocks return to the system.
BLOCK_SIZE = 64 * 2**20


class PixelBudget:
    """Counts the pixels being decoded. While there are any, Pillow allocates blocks of `BLOCK_SIZE`."""

    def __init__(self) -> None:
        self._queue_lock = threading.Lock()  # without it, small images could starve a large one
        self._condition = threading.Condition()
        self._reserved_pixels = 0
        self._original_block_size = 0

    def reserve(self, pixel_count: int) -> None:
        with self._queue_lock, self._condition:
            self._condition.wait_for(lambda: self._reserved_pixels + pixel_count <= MAX_CONCURRENT_PIXELS)
            if self._reserved_pixels == 0:
                self._original_block_size = Image.core.get_block_size()
                Image.core.set_block_size(max(self._original_block_size, BLOCK_SIZE))
            self._reserved_pixels += pixel_count

    def release(self, pixel_count: int) -> None:
        with self._condition:
            self._reserved_pixels -= pixel_count
            if self._reserved_pixels == 0:
                Image.core.set_block_size(self._original_block_size)
            self._condition.notify()


# By process id, since a forked child lacks the threads that would release its parent's locks and pixels.
_budgets: dict[int, PixelBudget] = {}


def check_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"larger than the limit of {MAX_PIXELS / 1e6:g} megapixels")


def check_size(width: int, height: int) -> None:
    check_pixel_limit(width, height)
    if width * height == 0:
        raise ValueError("it has no pixels")


@contextmanager
def reserve_pixel_budget(width: int, height: int) -> Iterator[None]:
    """Block until the image fits in the budget. An image larger than the budget is decoded alone."""
    check_size(width, height)
    pixel_count = min(width * height, MAX_CONCURRENT_PIXELS)
    budget = _budgets.setdefault(os.getpid(), PixelBudget())
    budget.reserve(pixel_count)
    try:
        yield
    finally:
        budget.release(pixel_count)
