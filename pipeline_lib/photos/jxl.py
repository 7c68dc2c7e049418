"""JPEG XL files, through the libjxl binding of imagecodecs."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image

from pipeline_lib.photos.colour import convert_to_uint8
from pipeline_lib.photos.isobmff import iterate_boxes

CODESTREAM_SIGNATURE = b"\xff\x0a"
CONTAINER_SIGNATURE = b"\0\0\0\x0cJXL \r\n\x87\n"


def read_size(file: BinaryIO) -> tuple[int, int]:
    """Return the width and height without decoding the pixels."""
    import imagecodecs

    file.seek(0)
    info = imagecodecs.jpegxl_info(file.read(), planar=False)
    height, width, *_ = info["shape"][1:] if info["frames"] > 1 else info["shape"]
    return width, height


def decode_jxl(file: BinaryIO) -> Image.Image:
    """Return the upright first frame, or for a losslessly recompressed JPEG the original JPEG."""
    import imagecodecs

    file.seek(0)
    content = file.read()
    if content.startswith(CONTAINER_SIGNATURE) and any(box.kind == b"jbrd" for box in iterate_boxes(file)):
        return Image.open(io.BytesIO(imagecodecs.jpegxl_decode_jpeg(content)), formats=["JPEG"])
    info = imagecodecs.jpegxl_info(content, planar=False)
    pixels = imagecodecs.jpegxl_decode(content, index=0, planar=False)
    extra_channels = info["extrachannels"]
    if extra_channels:  # keep the first alpha channel, and drop others such as depth
        colour_count = pixels.shape[2] - len(extra_channels)
        channels = list(range(colour_count))
        if imagecodecs.JPEGXL.CHANNEL.ALPHA in extra_channels:
            channels.append(colour_count + extra_channels.index(imagecodecs.JPEGXL.CHANNEL.ALPHA))
        pixels = pixels[..., channels] if len(channels) > 1 else pixels[..., 0]
    image = Image.fromarray(_scale_to_uint8(pixels, info["bitspersample"]))
    image.info["icc_profile"] = info["iccprofile"]
    return image


def _scale_to_uint8(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Floats may exceed the range 0 to 1, and integers may use fewer bits than their type has."""
    if pixels.dtype.kind == "f":
        pixels = pixels.clip(0, 1)
    elif bit_depth != 8 * pixels.itemsize:
        pixels = (pixels / np.float32(2**bit_depth - 1)).clip(0, 1)
    return convert_to_uint8(pixels)
