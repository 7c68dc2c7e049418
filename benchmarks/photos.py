"""Throughput on large and small images: `python -m benchmarks.photos JPEG_DIRECTORY OUTPUT_DIRECTORY`.

A large image is a mosaic of the small ones at their own size, so it has real detail in every pixel.
"""

import io
import itertools
import time
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

from benchmarks.harness import print_table, time_call
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.view_loading import decode_image
from pipeline_lib.photos.decoding import load_image
from stages.common import run_script
from tests.camera_files import create_camera_jpeg, write_dng

SIZE = (4032, 3024)
SECONDS_PER_ROUND = 1.5


def create_large_images(small: list[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    large, paths = Image.new("RGB", SIZE), itertools.cycle(small)
    for corner in itertools.product(range(0, SIZE[0], 448), range(0, SIZE[1], 336)):
        large.paste(load_image(next(paths)), corner)
    large.save(directory / "JPEG.jpg", quality=90)
    with_preview = create_camera_jpeg(large, large.resize((512, 384)), quality=90)
    (directory / "JPEG with a preview.jpg").write_bytes(with_preview)
    heif = pillow_heif.from_pillow(large)
    for name, thumbnails in (("HEIC", []), ("HEIC with a thumbnail", [320])):
        options = {"quality": 45, "tile_size": 512, "enc_params": {"preset": "ultrafast"}}
        heif.save(directory / f"{name}.heic", thumbnails=thumbnails, **options)
    for name, size in (("raw", (160, 120)), ("raw with a preview", (1616, 1212))):
        preview = io.BytesIO()
        large.resize(size).save(preview, "JPEG", quality=90)
        write_dng(directory / f"{name}.dng", (np.asarray(large) / 255) ** 2.2, preview.getvalue())


def main(
    small_images: Path, output_directory: Path, backbone: str = "ViT-B-16-SigLIP2", rounds: int = 3
) -> None:
    small = sorted(small_images.glob("*.jpg"))
    if not output_directory.exists():
        create_large_images(small, output_directory)
    paths_by_format = {"small JPEG": small} | {
        path.stem: [path] for path in sorted(output_directory.iterdir())
    }
    encoder = ImageEncoder.create(backbone, View(size=None, tiles=1))

    def measure_throughput(paths: list[Path]) -> float:
        end = time.perf_counter() + SECONDS_PER_ROUND
        timed_paths = itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(paths))
        count, seconds = time_call(lambda: sum(map(len, encoder.encode_images(timed_paths))))
        return count / seconds

    def measure_decoding_seconds(paths: list[Path]) -> float:
        start = time.process_time()
        for path in itertools.islice(itertools.cycle(paths), 3):
            decode_image(path, encoder.side)
        return (time.process_time() - start) / 3

    measure_throughput(small)
    rates = np.median(
        [[measure_throughput(paths) for paths in paths_by_format.values()] for _ in range(rounds)], axis=0
    )
    rows = [
        {
            "format": name,
            "MB": paths[0].stat().st_size / 1e6,
            "ms to decode": 1000 * measure_decoding_seconds(paths),
        }
        | {"images/s": float(speed), "time against small": float(rates[0] / speed)}
        for (name, paths), speed in zip(paths_by_format.items(), rates, strict=True)
    ]
    print_table("12 megapixels", rows)


if __name__ == "__main__":
    run_script(main)
