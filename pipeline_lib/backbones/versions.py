"""The versions that determine the encoders' vectors, as hashes for cache keys.

A cache key is one of these hashes followed by the backbone's checksum, the view and the precision.
Increment an algorithm version in the commit that changes its vectors by more than rounding.
tests/test_reference_vectors.py fails if the vectors change and the version does not.
"""

import hashlib
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from pipeline_lib.backbones.features import ROW_FORMAT_VERSION

IMAGE_ALGORITHM_VERSION = 1  # from a file to pixels: decoding, colour conversion, resizing and tiling
TOWER_ALGORITHM_VERSION = 1  # from pixels to features: image towers, int8, token merging and compression
TEXT_ALGORITHM_VERSION = 1  # from a text to its row: tokenization and the text tower

DECODER_LIBRARIES = ("pillow", "pillow-heif", "pillow-jxl-plugin", "rawpy")
TEXT_LIBRARIES = ("torch", "open-clip-torch", "tokenizers", "ftfy")
RUNTIME_LIBRARIES = {
    "int8": ("onnxruntime",),
    "fp32": ("onnxruntime", "torch"),  # on a CPU and on a GPU respectively
    "bf16": ("torch",),
}


def get_image_version_hash(precision: str) -> str:
    """Return the version hash of image features that are computed in `precision`."""
    algorithm_versions = (IMAGE_ALGORITHM_VERSION, TOWER_ALGORITHM_VERSION, ROW_FORMAT_VERSION)
    return _hash_versions(algorithm_versions, DECODER_LIBRARIES + RUNTIME_LIBRARIES[precision])


def get_tower_version_hash() -> str:
    """Return the version hash of image towers that are converted to int8."""
    return _hash_versions((TOWER_ALGORITHM_VERSION,), RUNTIME_LIBRARIES["int8"])


def get_text_version_hash() -> str:
    """Return the version hash of text vectors."""
    return _hash_versions((TEXT_ALGORITHM_VERSION,), TEXT_LIBRARIES)


def _hash_versions(algorithm_versions: tuple[int, ...], libraries: tuple[str, ...]) -> str:
    """Return 12 hex digits, the form by which cache eviction recognizes the version in a file name."""
    library_versions = [(name, _get_minor_version(name)) for name in libraries]
    return hashlib.sha256(repr((algorithm_versions, library_versions)).encode()).hexdigest()[:12]


@cache
def _get_minor_version(library: str) -> str:
    """Return "MAJOR.MINOR", so that neither a patch release nor a build label (+cpu) invalidates a cache."""
    try:
        return ".".join(version(library).split(".")[:2])
    except PackageNotFoundError:
        return ""
