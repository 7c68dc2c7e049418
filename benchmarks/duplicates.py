"""The accuracy and speed of duplicate detection: `python -m benchmarks.duplicates DIR...`.

Each directory holds images. Every fifth one gets a resized or re-encoded copy of each kind in `COPIES`.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.fft import idctn

from benchmarks.harness import Row, print_table, run_isolated
from pipeline_lib.datasets.duplicates import find_duplicates, find_modified_copies, group_duplicates
from pipeline_lib.datasets.signatures import CHROMA_SIDE, LUMA_SIDE, Signature, iterate_signatures
from pipeline_lib.photos.decoding import load_image
from pipeline_lib.photos.discovery import find_images
from pipeline_lib.store.cache import use_temporary_cache
from stages.common import run_script

COPY_INTERVAL = 5
Resampling = Image.Resampling


def scale_image(image: Image.Image, factor: float, resampling: Resampling) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), resampling)


# The transform, the file format and the quality of each kind of copy.
COPIES: dict[str, tuple[Callable[[Image.Image], Image.Image], str, int]] = {
    "JPEG 20": (lambda image: image, "JPEG", 20),
    "1/2": (lambda image: scale_image(image, 0.5, Resampling.LANCZOS), "JPEG", 70),
    "1/4": (lambda image: scale_image(image, 0.25, Resampling.BILINEAR), "JPEG", 60),
    "1/2, nearest": (lambda image: scale_image(image, 0.5, Resampling.NEAREST), "JPEG", 70),
    "224×224": (lambda image: image.resize((224, 224)), "JPEG", 85),
    "WebP, 0.7": (lambda image: scale_image(image, 0.7, Resampling.BICUBIC), "WEBP", 50),
    "rotated": (lambda image: image.transpose(Image.Transpose.ROTATE_90), "JPEG", 75),
}


def measure_accuracy(directory: Path) -> Row:
    """Return the recall of each kind of copy in percent, and the duplicates among the originals."""
    paths = list(find_images([directory]))
    images = [load_image(path) for path in paths[::COPY_INTERVAL]]
    originals = list(iterate_signatures(paths))
    row: Row = {"set": directory.name, "images": len(paths), "duplicates": len(find_duplicates(paths))}
    for name, (transform, file_format, quality) in COPIES.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            copies = [Path(temporary_directory, str(index)) for index in range(len(images))]
            for image, copy in zip(images, copies, strict=True):
                transform(image).save(copy, file_format, quality=quality, method=0)
            is_found = find_modified_copies(list(iterate_signatures(copies)), originals)
        row[name] = 100 * float(is_found.mean())
    return row


def create_thumbnails(count: int, generator: np.random.Generator) -> np.ndarray:
    """Return uint8 [count, S, S] with the 1/f spectrum of photographs, and contrasts from 10 to 60 levels."""
    frequencies = np.hypot(*np.indices((LUMA_SIDE, LUMA_SIDE))).clip(1) ** 1.3
    fields = idctn(generator.normal(size=(count, LUMA_SIDE, LUMA_SIDE)) / frequencies, axes=(1, 2))
    fields *= generator.uniform(10, 60, (count, 1, 1)) / fields.std((1, 2), keepdims=True)
    return (128 + fields).clip(0, 255).astype(np.uint8)


def time_search(count: str) -> Row:
    """Time the search among synthetic signatures, of which every tenth is a noisy copy."""
    generator = np.random.default_rng(0)
    chroma = np.full((CHROMA_SIDE, CHROMA_SIDE, 2), 128, np.uint8)
    signatures: list[Signature] = []
    while len(signatures) < int(count):
        originals = create_thumbnails(900, generator)
        copies = (originals[:100] + generator.normal(size=originals[:100].shape)).round().clip(0, 255)
        for luma in [*originals, *copies.astype(np.uint8)]:
            signatures.append(Signature(str(len(signatures)), (256, 192), luma, chroma))
    start = time.process_time()
    duplicates = group_duplicates(signatures)
    return {"input": f"{count} signatures", "found": len(duplicates), "CPU s": time.process_time() - start}


def time_files(count: int = 10_000) -> list[Row]:
    """Time small synthetic files with an empty cache, and again with a full one."""
    rows = []
    with tempfile.TemporaryDirectory() as directory, use_temporary_cache():
        paths = [Path(directory, f"{index}.jpg") for index in range(count)]
        for path, luma in zip(paths, create_thumbnails(count, np.random.default_rng(0)), strict=True):
            Image.fromarray(luma).resize((128, 128)).save(path)
        for state in ("uncached", "cached"):
            start = time.process_time()
            found_count = len(find_duplicates(paths))
            seconds = time.process_time() - start
            rows.append({"input": f"{count} files, {state}", "found": found_count, "CPU s": seconds})
    return rows


def main(directories: list[Path], speed: bool = True) -> None:
    print_table("recall of copies", [measure_accuracy(directory) for directory in directories])
    if speed:
        print_table("speed", time_files() + [run_isolated(time_search, count) for count in (10_000, 100_000)])


if __name__ == "__main__":
    from benchmarks import duplicates  # `run_isolated` imports a function by its module's name

    run_script(duplicates.main)
