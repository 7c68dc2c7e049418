"""A digest of an image that excludes its metadata, so that a rating or a rotation flag does not change it.

For JPEG and PNG it covers the compressed image data, which needs no decoder and is independent of decoder
versions. For other formats it covers the pixels, decoded at a small size.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash
from PIL import Image

from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.decoding import load_image

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
JPEG_MARKER = re.compile(rb"\xff+([^\xff])")
JPEG_START_OF_SCAN, JPEG_END_OF_IMAGE = 0xDA, b"\xff\xd9"
JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}  # APP0 to APP15, and COM
PNG_IMAGE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
MIN_DECODED_SIDE = 128  # small enough for the preview inside a HEIC or raw file
NO_DIGEST = 0


def compute_image_digest(source: Path | bytes, *, decode: bool = True) -> int:
    """Return a 60-bit digest, or NO_DIGEST if `source` is not a readable image.

    Args:
        source: An image file or its content.
        decode: If False, return NO_DIGEST for the formats that must be decoded.
    """
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        signature = file.read(len(PNG_SIGNATURE))
        if signature.startswith((JPEG_SIGNATURE, PNG_SIGNATURE)):
            digest = xxhash.xxh3_64()
            for part, is_metadata in split_metadata(signature + file.read()):
                if not is_metadata:
                    digest.update(part)
            return digest.intdigest() >> 4 & ~1
    return _digest_pixels(source) if decode else NO_DIGEST


def is_pixel_digest(digest: int) -> bool:
    """Return whether `digest` was computed by decoding, which its lowest bit records."""
    return bool(digest & 1)


def split_metadata(content: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield the consecutive parts of a JPEG or PNG file, each with whether it is metadata."""
    return _split_png(content) if content.startswith(PNG_SIGNATURE) else _split_jpeg(content)


def _split_jpeg(content: bytes) -> Iterator[tuple[bytes, bool]]:
    offset = 2
    yield content[:offset], False
    marker = JPEG_MARKER.match(content, offset)
    while marker and marker[1][0] != JPEG_START_OF_SCAN:
        end = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        yield content[offset:end], marker[1][0] in JPEG_METADATA_MARKERS
        offset = end
        marker = JPEG_MARKER.match(content, offset)
    # Without a scan at this offset the file is irregular, and an end marker may be a thumbnail's.
    end = content.find(JPEG_END_OF_IMAGE, offset) if marker else -1
    if end < 0:
        end = len(content)
    yield content[offset:end], False
    yield content[end:], True  # cameras append previews and videos


def _split_png(content: bytes) -> Iterator[tuple[bytes, bool]]:
    offset = len(PNG_SIGNATURE)
    yield content[:offset], False
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])  # length, type, data and CRC
        yield content[offset:end], content[offset + 4 : offset + 8] not in PNG_IMAGE_CHUNKS
        offset = end


def _digest_pixels(source: Path | bytes) -> int:
    try:
        image = load_image(source, min_side=MIN_DECODED_SIDE)
    except PhotoError:
        return NO_DIGEST
    # The decoder applies the orientation, which is metadata, so take the minimum over all eight.
    orientations = [image, *(image.transpose(method) for method in Image.Transpose)]
    digest = min(xxhash.xxh3_64_intdigest(oriented.tobytes(), oriented.width) for oriented in orientations)
    return digest >> 4 | 1
