"""Parses the boxes of HEIC and JPEG XL containers (ISO/IEC 14496-12)."""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple


class Box(NamedTuple):
    kind: bytes
    start: int  # the offset of its content
    end: int
    is_complete: bool  # False if it is truncated


def iterate_boxes(file: BinaryIO, start: int = 0, end: int | None = None) -> Iterator[Box]:
    """Yield the outermost boxes between the offsets `start` and `end`, by default of the whole file."""
    file_size = file.seek(0, io.SEEK_END)
    offset, end = start, file_size if end is None else min(end, file_size)
    while offset + 8 <= end:
        file.seek(offset)
        header = file.read(16)
        length, header_size = int.from_bytes(header[:4]) or end - offset, 8
        if length == 1:
            length, header_size = int.from_bytes(header[8:]), 16
        yield Box(header[4:8], offset + header_size, offset + length, offset + length <= end)
        offset += max(length, header_size)
