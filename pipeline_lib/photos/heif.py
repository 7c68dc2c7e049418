"""HEIC files, through libheif. The Pillow plugin is not registered, since that affects the whole process."""

from typing import BinaryIO

from PIL import Image
from pillow_heif import HeifImageFile, get_file_mimetype

from pipeline_lib.photos.isobmff import iterate_boxes

# The boxes that lead to the image properties, and the bytes before each one's children (ISO/IEC 23008-12).
PROPERTY_CONTAINERS = ((b"meta", 4), (b"iprp", 0), (b"ipco", 0))


def open_heif(file: BinaryIO, header: bytes) -> Image.Image | None:
    """Return the image without decoding it, or None unless `file` is a valid HEIF file."""
    if not get_file_mimetype(header).startswith("image/hei"):
        return None
    file.seek(0)
    try:
        return HeifImageFile(file)
    except SyntaxError:
        return None


def read_orientation(image: Image.Image, file: BinaryIO) -> int:
    """Return the Exif orientation that remains to be applied to `image`, which was opened from `file`.

    libheif applies the container's rotation and mirroring, which Exif normally repeats. pillow-heif thus
    resets the Exif orientation, even if it is the only one.
    """
    orientation = image.info.get("original_orientation")
    return orientation if orientation and not _has_container_transform(file) else 1


def _has_container_transform(file: BinaryIO) -> bool:
    start, end = 0, None
    for container_kind, header_size in PROPERTY_CONTAINERS:
        container = next((box for box in iterate_boxes(file, start, end) if box.kind == container_kind), None)
        if container is None:
            return False
        start, end = container.start + header_size, container.end
    for box in iterate_boxes(file, start, end):
        file.seek(box.start)
        if box.kind == b"imir" or (box.kind == b"irot" and int.from_bytes(file.read(1)) % 4 != 0):
            return True
    return False
