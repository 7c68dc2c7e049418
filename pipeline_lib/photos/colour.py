"""Converts pixels of any bit depth and colour space to 8-bit sRGB, like the backbones' training images."""

import io
import re
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

type Cicp = tuple[int, int]  # the codes of the primaries and of the transfer function, from ITU-T H.273
type ColourSpace = bytes | Cicp | None  # an ICC profile, CICP codes, or None for sRGB

SRGB = ImageCms.createProfile("sRGB")
PQ, HLG = 16, 18  # the HDR transfer functions
MATRICES_TO_SRGB = {  # by code of the primaries: linear BT.2020 and linear Display P3
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
WHITE_NITS = 203  # HDR reference white, from ITU-R BT.2408
KNEE = 0.9  # HDR values above this are compressed into the range up to 1
HEADER_BYTES = 2**16
CICP_IN_HEADER = {"AVIF": rb"colrnclx\0(.)\0(.)", "PNG": rb"\0\0\0\x04cICP(.)(.)"}  # not exposed by Pillow


def convert_to_uint8(array: np.ndarray) -> np.ndarray:
    """Convert uint16, other integers from 0 to 255, or floats from 0 to 1 to uint8."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return (array >> 8).astype(np.uint8)
    max_value = 255 if array.dtype.kind in "iu" else 1
    if array.dtype.kind not in "biuf" or not 0 <= array.min() <= array.max() <= max_value + 1e-3:
        raise ValueError(f"{array.dtype} pixels must be numbers from 0 to {max_value}")
    return (array * np.float32(255 / max_value)).round().astype(np.uint8)


def normalize_mode(image: Image.Image) -> Image.Image:
    """Convert `image` to a mode whose pixels can be averaged: L, LA, RGB, RGBA or CMYK."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips values above 255 to white
        pixels, tags = np.asarray(image), getattr(image, "tag_v2", {})
        if tags.get(Tag.BitsPerSample) == (12,):
            pixels = pixels << 4
        if image.mode == "I" and pixels.max() > 255:
            pixels = pixels.clip(0, 65535).astype(np.uint16)
        pixels = convert_to_uint8(pixels)
        white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0  # Pillow inverts only up to 8 bits
        return Image.fromarray(255 - pixels if white_is_zero else pixels)
    is_grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        mode = "LA" if is_grey else "RGBA"
    elif is_grey:
        mode = "L"
    else:
        mode = "CMYK" if image.mode == "CMYK" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def get_colour_space(image: Image.Image, header: bytes = b"") -> ColourSpace:
    """Return the colour space that `image` declares. `header` is the start of its file."""
    profile = image.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) else b""
    match = re.search(rb"cicp\0{4}(.)(.)", profile, re.DOTALL)
    if not match and image.format in CICP_IN_HEADER:
        match = re.search(CICP_IN_HEADER[image.format], header, re.DOTALL)
    nclx = image.info.get("nclx_profile") or {}
    codes = (nclx.get("color_primaries", 1), nclx.get("transfer_characteristics", 1))
    primaries, transfer_function = map(ord, match.groups()) if match else codes
    if transfer_function in (PQ, HLG) or (primaries in MATRICES_TO_SRGB and not profile):
        return primaries, transfer_function
    return profile or None


def convert_to_srgb(image: Image.Image, colour_space: ColourSpace) -> Image.Image:
    """Convert a result of `normalize_mode` to sRGB. Transparent pixels are composited on white."""
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    if alpha:
        image = image.convert(image.mode[:-1])
    if isinstance(colour_space, tuple):
        image = _convert_from_cicp(image.convert("RGB"), *colour_space)
    elif colour_space:
        transform = _build_transform(colour_space, image.mode)
        if transform:
            image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, is corrupt, or does not match `mode`."""
    try:
        transform = ImageCms.buildTransform(ImageCms.getOpenProfile(io.BytesIO(profile)), SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).mean() > 0.5 else None


def _convert_from_cicp(image: Image.Image, primaries: int, transfer_function: int) -> Image.Image:
    light = _linearize(np.linspace(0, 1, 256), transfer_function).astype(np.float32)[
        np.asarray(image)
    ]  # white is 1
    if transfer_function == HLG:  # the system gamma, applied to luminance (ITU-R BT.2100)
        light *= (light @ np.array([0.2627, 0.6780, 0.0593], np.float32))[..., None] ** 0.2
    if primaries in MATRICES_TO_SRGB:
        light = (light @ np.array(MATRICES_TO_SRGB[primaries], np.float32).T).clip(0)
    if transfer_function in (PQ, HLG):
        light = np.where(light > KNEE, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)), light)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray(convert_to_uint8(signal.clip(0, 1)))


def _linearize(signal: np.ndarray, transfer_function: int) -> np.ndarray:
    if transfer_function == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return nits / WHITE_NITS
    if transfer_function == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright) / 0.265  # white is at a signal of 0.75
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
