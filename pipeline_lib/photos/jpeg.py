"""JPEG files: decoding at reduced size, embedded previews, and tolerance of a missing end marker."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from pipeline_lib.photos.pixel_budget import reserve_pixel_budget

END_OF_IMAGE, BASELINE_FRAME, START_OF_SCAN = b"\xff\xd9", 0xC0, 0xDA
MARKER, ZEROS = re.compile(rb"\xff[^\0\xff]"), bytes(64)
MIN_PIXELS_FOR_PREVIEW = 3_000_000  # decoding a smaller image takes no longer than checking its preview
CHECKED_HEIGHT_DIVISOR = 16  # the top sixteenth of an image is compared with its preview
MAX_PREVIEW_DIFFERENCE = 8  # of 255, in any of 32 by 2 cells


@contextmanager
def decode_jpeg(
    image: Image.Image, file: BinaryIO, min_side: int | None, min_preview_side: int | None
) -> Iterator[Image.Image]:
    """Yield the opened `image` decoded at 1/8 to full scale, or its preview. See `load_image` for the sizes.

    The pixel budget stays reserved until the block ends.
    """
    if min_side and min_preview_side:
        preview = _find_preview(image, file, min_side, min_preview_side)
        if preview:
            yield preview
            return
    full_size = image.size
    if min_side:
        image.draft(None, (min_side, min_side))
    # Read large blocks, because the thread must reacquire the GIL after each one.
    image.decodermaxblock = 2**22  # type: ignore[attr-defined]
    try:
        if _ends_in_zeros(file):
            raise OSError("image file is truncated")
        # A progressive file's coefficients are all held until its last scan.
        with reserve_pixel_budget(*(full_size if image.info.get("progressive") else image.size)):
            image.load()
            with closing(image):
                yield image
            return
    except OSError:
        with reserve_pixel_budget(*full_size):
            file.seek(0)
            repaired = _repair_end_marker(file.read())
            if repaired is None:
                raise
            if min_side:
                repaired.draft(None, (min_side, min_side))
            with closing(repaired):
                yield repaired


def _find_preview(
    image: Image.Image, file: BinaryIO, min_side: int, min_preview_side: int
) -> Image.Image | None:
    """Return the embedded preview, if it is large enough and the image has not been edited.

    Even at 1/8 scale, the decoder must entropy-decode all the data, and a preview has about 2% as much.
    Some editors leave a stale preview in the file, so any sign of editing rules it out.
    """
    if image.width * image.height < MIN_PIXELS_FOR_PREVIEW or not _is_unedited(image):
        return None
    with suppress(Exception):  # a corrupt preview must not fail the image
        for content in _read_previews(image, file):
            preview = Image.open(io.BytesIO(content), formats=["JPEG"])
            aspect_ratio_change = preview.width * image.height / (preview.height * image.width)
            if (
                min(preview.size) >= min_preview_side
                and abs(aspect_ratio_change - 1) < 0.01
                and preview.width < image.width
            ):
                preview.draft(None, (min_side, min_side))
                file.seek(0)
                return preview if _preview_matches_image(preview, file.read(), image.height) else None
    return None


def _is_unedited(image: Any) -> bool:
    """Detect edits: most editors write JFIF before Exif, and the others change the date or the size."""
    with suppress(Exception):
        exif = image.getexif()
        capture_tags = exif.get_ifd(IFD.Exif)
        return (
            image.applist[0][0] == "APP1"
            and exif[Tag.DateTime] == capture_tags[Tag.DateTimeOriginal]
            and image.size == (capture_tags[Tag.ExifImageWidth], capture_tags[Tag.ExifImageHeight])
        )
    return False


def _read_previews(image: Any, file: BinaryIO) -> Iterator[bytes]:
    """Yield the Exif thumbnail, which is large on phones, then cameras' previews (CIPA DC-007)."""
    tags = image.getexif().get_ifd(IFD.IFD1)
    if start := tags.get(Tag.JpegIFOffset):
        yield image.info["exif"].removeprefix(b"Exif\0\0")[start : start + tags[Tag.JpegIFByteCount]]
    for entry in getattr(image, "mpinfo", {}).get(0xB002, ()):
        if entry["Attribute"]["MPType"].startswith("Large Thumbnail"):
            file.seek(image.info["mpoffset"] + entry["DataOffset"])
            yield file.read(entry["Size"])


def _find_segments(content: bytes) -> dict[int, int]:
    """Return the offset of each marker up to the first scan, excluding markers inside thumbnails."""
    offsets, offset = {}, 2
    while START_OF_SCAN not in offsets:
        match = MARKER.search(content, offset)
        if match is None:
            break
        offset = offsets[match[0][1]] = match.start()
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return offsets


def _ends_in_zeros(file: BinaryIO) -> bool:
    """Detect an interrupted copy, whose trailing zeros would be decoded as if they were data."""
    file.seek(-len(ZEROS), io.SEEK_END)
    if file.read() != ZEROS:
        return False
    file.seek(0)
    content = file.read()
    return content.rfind(END_OF_IMAGE) < _find_segments(content)[START_OF_SCAN]


def _preview_matches_image(preview: Image.Image, content: bytes, height: int) -> bool:
    """Decode the top rows of the image in `content`, and compare them with `preview`."""
    offsets = _find_segments(content)
    offset = offsets[START_OF_SCAN]
    if BASELINE_FRAME not in offsets or content.rfind(END_OF_IMAGE) < offset:  # truncation must be an error
        return False
    # Reducing the height in the frame header makes the decoder stop early.
    row_count, height_offset = height // CHECKED_HEIGHT_DIVISOR, offsets[BASELINE_FRAME] + 5
    data_end = offset + 4 * (len(content) - offset) // CHECKED_HEIGHT_DIVISOR
    top = Image.open(
        io.BytesIO(
            content[:height_offset]
            + row_count.to_bytes(2)
            + content[height_offset + 2 : data_end]
            + END_OF_IMAGE
        )
    )
    top.draft(None, (1, 1))
    cells = top.resize((32, 2), Image.Resampling.BOX)
    expected = preview.resize(
        (32, 2), Image.Resampling.BOX, (0, 0, preview.width, preview.height * row_count / height)
    )
    return bool(np.abs(np.asarray(cells, int) - np.asarray(expected)).max() <= MAX_PREVIEW_DIFFERENCE)


def _repair_end_marker(content: bytes) -> Image.Image | None:
    """Return the image if `content` lacks only its end marker, or None if pixel data is missing.

    The decoder silently fills in missing data. So `content` is decoded with two different endings, and it is
    complete if both give the same pixels.
    """
    if content.endswith(ZEROS):
        content = content.rstrip(b"\0")
    content = content.removesuffix(END_OF_IMAGE[:1])
    noise = b"".join(b"\x55" * 32 + bytes([0xFF, 0xD0 + restart]) for restart in range(8))
    repaired = Image.open(io.BytesIO(content + END_OF_IMAGE), formats=["JPEG"])
    if repaired.info.get("progressive") and not _has_last_scan(content, len(repaired.getbands())):
        return None
    first, second = (
        zlib.crc32(Image.open(io.BytesIO(content + end + END_OF_IMAGE)).tobytes()) for end in (b"", noise)
    )
    return repaired if first == second else None


def _has_last_scan(content: bytes, channels: int) -> bool:
    """Return whether a progressive file's scans reach the last bit of each channel's 64 coefficients."""
    finished_coefficients = 0
    for scan in re.finditer(rb"\xff\xda\0.(.)", content[content.rfind(b"\xff\xc2") :], re.DOTALL):
        count = ord(scan[1])
        first, last, bits = scan.string[scan.end() + 2 * count :][:3].ljust(3, b"\x01")
        if bits % 16 == 0:
            finished_coefficients += count * (last - first + 1)
    return finished_coefficients == 64 * channels
