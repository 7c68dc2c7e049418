"""Decodes an image to upright 8-bit sRGB. The format is detected from the content."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from pipeline_lib.photos import PhotoError, colour, heif, jpeg, jxl, raw
from pipeline_lib.photos.file_types import RAW_SUFFIXES, get_suffix
from pipeline_lib.photos.isobmff import iterate_boxes
from pipeline_lib.photos.pillow_limits import use_wordsight_limits
from pipeline_lib.photos.pixel_budget import check_size, reserve_pixel_budget

type ImageSource = str | Path | bytes | BinaryIO | Image.Image | np.ndarray

# A subset of Pillow's formats: its EPS reader, for example, would pass the file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")
Transpose = Image.Transpose
TRANSPOSITIONS = {  # by Exif orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def is_single_image(value: object) -> bool:
    """Return whether `value` is one image and not a collection. Bytes, files and arrays are iterable too."""
    if isinstance(value, np.ndarray):
        return value.ndim < 4
    source_types = str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    return isinstance(value, source_types) or hasattr(value, "read")


@use_wordsight_limits()
def load_image(
    source: ImageSource, min_side: int | None = None, min_preview_side: int | None = None
) -> Image.Image:
    """Decode an image to upright 8-bit sRGB, without metadata. This function is thread-safe.

    Args:
        source: A path, bytes, a binary file, a PIL image or an array. A file is read from its start and left
            open. An array is [H, W] or [H, W, 1 to 4], of uint16, integers from 0 to 255 or floats
            from 0 to 1.
        min_side: If given, a large image is downscaled until its shorter side is 1 to 4 times this length.
        min_preview_side: The shortest side at which the preview embedded in a JPEG or HEIC file is used
            instead of the image, which is much slower to decode. The default is `min_side`.

    Raises:
        PhotoError: If `source` cannot be read or decoded.
    """
    try:
        if isinstance(source, np.ndarray):
            return _normalize_image(_convert_array(source), min_side)
        if isinstance(source, Image.Image):
            with reserve_pixel_budget(*source.size):
                orientation = _load_pixels(source)
                return _normalize_image(source, min_side, orientation, colour.get_colour_space(source))
        with _open_source(source) as file:
            return _decode_file(
                file,
                get_suffix(_describe_source(source)) in RAW_SUFFIXES,
                min_side,
                min_preview_side or min_side,
            )
    except UnidentifiedImageError:
        reason = "not an image in a supported format"
    except Exception as error:  # on a corrupt file, decoders raise anything from KeyError to struct.error
        reason = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    raise PhotoError(f"{_describe_source(source)}: {reason}")


def _describe_source(source: ImageSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, np.ndarray):
        return f"array of shape {source.shape}"
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else f"the {type(source).__name__} given"


@contextmanager
def _open_source(source: Any) -> Iterator[BinaryIO]:
    if isinstance(source, str | os.PathLike):
        if not stat.S_ISREG(Path(source).stat().st_mode):  # opening a named pipe would block
            raise ValueError("not a regular file")
        with Path(source).open("rb") as file:
            yield file
    elif isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, io.TextIOBase):
        raise ValueError("it is open as text: open it with the mode 'rb'")
    elif hasattr(source, "read"):
        with suppress(AttributeError, OSError):  # pipes and HTTP responses cannot seek
            source.seek(0)
        yield io.BytesIO(source.read())
    else:
        raise ValueError("an image must be a path, bytes, an open file, a PIL image or a NumPy array")


def _decode_file(
    file: BinaryIO, has_raw_suffix: bool, min_side: int | None, min_preview_side: int | None
) -> Image.Image:
    header = file.read(colour.HEADER_BYTES)
    if header.startswith((jxl.CODESTREAM_SIGNATURE, jxl.CONTAINER_SIGNATURE)):
        with reserve_pixel_budget(*jxl.read_size(file)), closing(jxl.decode_jxl(file)) as image:
            return _normalize_image(image, min_side, _read_orientation(image), colour.get_colour_space(image))
    try:
        image = heif.open_heif(file, header) or Image.open(file, formats=FORMATS)
    except OSError, ValueError:
        if raw_image := _decode_raw(file, min_side):
            return raw_image
        if has_raw_suffix:
            raise ValueError(
                "a raw file that is corrupt, or from a camera that LibRaw does not support"
            ) from None
        raise
    if image.format == "TIFF" and (has_raw_suffix or raw.may_be_raw(image, header)):
        if raw_image := _decode_raw(file, min_side):
            return raw_image
        raw.seek_past_thumbnail(image)
    check_size(*image.size)
    colour_space = colour.get_colour_space(image, header)
    if image.format in ("JPEG", "MPO"):
        orientation = _read_orientation(image)
        with jpeg.decode_jpeg(image, file, min_side, min_preview_side) as loaded:
            return _normalize_image(loaded, min_side, orientation, colour_space)
    # A truncated file must be an error, even if its thumbnail is complete.
    if (
        min_preview_side
        and image.format == "HEIF"
        and all(box.is_complete for box in iterate_boxes(file) if box.kind == b"mdat")
    ):
        image.draft(None, (min_preview_side, min_preview_side))
    with reserve_pixel_budget(*image.size), closing(image):  # free the pixels before their budget
        orientation = _load_pixels(image)
        return _normalize_image(image, min_side, orientation, colour_space)


def _load_pixels(image: Image.Image) -> int:
    """Load `image`, and return the Exif orientation that remains to be applied."""
    file = getattr(image, "fp", None)
    if image.format == "HEIF" and file:
        orientation = heif.read_orientation(image, file)  # first, since loading closes the file
        image.load()
        return orientation
    image.load()  # first, since it rotates a TIFF and finds the Exif at a PNG's end
    return _read_orientation(image)


def _decode_raw(file: BinaryIO, min_side: int | None) -> Image.Image | None:
    """Return None if `file` is not a raw file."""
    with raw.decode_raw(file, min_side) as (image, orientation):
        if image is None:
            return None
        return _normalize_image(image, min_side, orientation, colour.get_colour_space(image))


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and 2 <= array.shape[2] <= 4)):
        raise ValueError("expected [height, width] or [height, width, 1 to 4 channels]")
    check_size(array.shape[1], array.shape[0])
    return Image.fromarray(colour.convert_to_uint8(array))


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # invalid metadata must not fail the image
        return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def _normalize_image(
    image: Image.Image, min_side: int | None, orientation: int = 1, colour_space: colour.ColourSpace = None
) -> Image.Image:
    """Return an upright sRGB copy without metadata. Downscaling comes first, to make the rest cheap."""
    # Box-averaging to no less than twice `min_side` avoids aliasing in a later resize.
    factor = min(image.size) // (2 * min_side) if min_side else 1
    image = colour.convert_to_srgb(colour.normalize_mode(image).reduce(max(1, factor)), colour_space)
    image = image.transpose(TRANSPOSITIONS[orientation]) if orientation in TRANSPOSITIONS else image
    image.info = {}
    return image
