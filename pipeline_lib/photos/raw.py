"""Camera raw files, through LibRaw."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import Base as Tag

from pipeline_lib.photos.pixel_budget import reserve_pixel_budget

ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # Exif orientations, indexed by LibRaw's `flip`
MAX_THUMBNAIL_SIDE = 320  # of the longer side; thumbnails this small often have black borders
MAX_TIFF_PAGES = 16


def may_be_raw(tiff: Any, header: bytes) -> bool:
    """Return whether a TIFF file may be a raw file, of which Pillow would read only the thumbnail."""
    return tiff.tag_v2.get(Tag.NewSubfileType) == 1 or Tag.DNGVersion in tiff.tag_v2 or header[8:10] == b"CR"


def seek_past_thumbnail(tiff: Image.Image) -> None:
    """Seek to the largest page of a TIFF file that LibRaw cannot read. Raise if that is a thumbnail."""
    widths = []
    with suppress(EOFError, SyntaxError):  # the last page, or one of sensor data
        for page in range(MAX_TIFF_PAGES):
            tiff.seek(page)
            widths.append(tiff.width)
    tiff.seek(widths.index(max(widths)))
    if tiff.tell() == 0 and max(tiff.size) <= MAX_THUMBNAIL_SIDE:
        raise ValueError(f"only its thumbnail of {tiff.width}x{tiff.height} pixels can be read")


@contextmanager
def decode_raw(file: BinaryIO, min_side: int | None) -> Iterator[tuple[Image.Image | None, int]]:
    """Yield the image, or None if `file` is not raw, and the Exif orientation that remains to be applied.

    The embedded preview is used if it is large enough. Otherwise the sensor data is developed, and its pixel
    budget stays reserved until the block ends.
    """
    import rawpy

    with rawpy.RawPy() as raw:
        try:
            if isinstance(file, io.BufferedReader) and str(file.name).isascii():
                raw.open_file(str(file.name))  # reads only the parts that it needs
            else:
                file.seek(0)
                raw.open_buffer(file)
        except rawpy.LibRawError:
            yield None, 1
            return
        sizes, preview = raw.sizes, None
        half_side = min(sizes.width, sizes.height) // 2
        with suppress(rawpy.LibRawError, OSError, ValueError):
            preview = _load_preview(raw.extract_thumb().data, min_side or half_side)
        if preview:
            is_stored_upright = (preview.width < preview.height) != (sizes.width < sizes.height)
            yield preview, 1 if is_stored_upright else ORIENTATIONS[sizes.flip % 8]
            return
        with reserve_pixel_budget(sizes.width, sizes.height):
            try:
                use_half_size = bool(min_side and half_side >= min_side)  # half the size needs no demosaicing
                pixels = raw.postprocess(half_size=use_half_size, use_camera_wb=True, gamma=(2.4, 12.92))
            except rawpy.LibRawError as error:
                raise ValueError(f"a raw file that LibRaw cannot develop ({type(error).__name__})") from None
            raw.close()
            yield Image.fromarray(pixels.squeeze()), 1


def _load_preview(data: Any, min_side: int) -> Image.Image | None:
    image = (
        Image.open(io.BytesIO(data), formats=["JPEG"]) if isinstance(data, bytes) else Image.fromarray(data)
    )
    if min(image.size) < min_side or max(image.size) <= MAX_THUMBNAIL_SIDE:
        return None
    image.draft(None, (min_side, min_side))
    with reserve_pixel_budget(*image.size):
        image.load()
    return image
