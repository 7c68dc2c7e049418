"""Where an image's time goes on the GPU path: `python -m benchmarks.host_work TAGGER IMAGES`.

TAGGER is a tagger's directory, and IMAGES a directory of thousands of distinct JPEG files. No GPU is needed:
without one, the device work is timed on the CPU.

Serial host work limits any machine, however many cores and GPUs it has. It is measured as the CPU time of
the main thread in `wordsight tag`, with an empty cache, while recorded results replace the encoder and the
calibrators. It therefore excludes the time that the thread takes to launch kernels.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from unittest.mock import patch

import torch
import typer

from benchmarks.encoders import list_jpeg_files
from benchmarks.harness import Row, print_table
from pipeline_lib.backbones import image_encoder
from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.image_encoder import Batch, ImageEncoder
from pipeline_lib.backbones.runtimes import GPU_BATCH_SIZE, GpuRuntime, concat_outputs
from pipeline_lib.backbones.view_loading import ViewGeometry, load_views
from pipeline_lib.cli.tag import run_tag
from pipeline_lib.device import get_device, limit_torch_threads
from pipeline_lib.photos.decoding import ImageSource
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

REPEAT_COUNT = 3
CPU_SAMPLE_SIZE = 8


def time_fastest(function: Callable[[], object], image_count: int, clock: Callable[[], float]) -> float:
    """Return the shortest duration of `function` in milliseconds per image."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations) * 1000 / image_count


def measure_tag_command(tagger_directory: Path, images: Path, features: Features) -> tuple[float, float]:
    """Return the CPU seconds of the main thread and of all other threads, with an empty cache."""
    logits = Tagger.load(tagger_directory).logits(features)
    repeats = torch.arange(GPU_BATCH_SIZE) % len(features)
    features, logits = features[repeats], logits[repeats]

    def replay_features(_: ImageEncoder, sources: Iterable[ImageSource]) -> Iterator[Batch]:
        for batch in batched(sources, GPU_BATCH_SIZE, strict=False):
            yield Batch(list(batch), features[: len(batch)], [])

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.dict(os.environ, WORDSIGHT_CACHE=directory),
        patch.object(ImageEncoder, "stream", replay_features),
        patch.object(Tagger, "logits", lambda _, batch, *__: logits[: len(batch)]),
        patch.object(image_encoder, "SCORING_BATCH_SIZE", GPU_BATCH_SIZE),
    ):
        thread_start, process_start = time.thread_time(), time.process_time()
        with suppress(typer.Exit):
            run_tag(tagger_directory, [str(images)], output=f"{directory}/tags.csv")
        serial_seconds = time.thread_time() - thread_start
        return serial_seconds, time.process_time() - process_start - serial_seconds


def measure_work(tagger_directory: Path, images: Path) -> list[Row]:
    tagger, device = Tagger.load(tagger_directory), get_device()
    encoder, paths = tagger.encoder, list_jpeg_files(images, 2**31)
    sample = paths[: CPU_SAMPLE_SIZE if device.type == "cpu" else GPU_BATCH_SIZE]
    geometry = ViewGeometry(encoder.side, encoder.size, encoder.tiles)
    runtime, views = GpuRuntime(encoder.backbone), load_views(sample, geometry).views.flatten(0, 1)

    def encode_sample() -> Features:
        parts = [part.wait() for part in runtime.submit([views])]
        return Features.from_compressed(encoder.views, *concat_outputs(parts))

    features = encode_sample()
    runs = [measure_tag_command(tagger_directory, images, features) for _ in range(REPEAT_COUNT)]
    serial, background = (seconds * 1000 / len(paths) for seconds in min(runs))
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    decoding = time_fastest(lambda: load_views(sample, geometry), len(sample), time.process_time)
    scoring = time_fastest(lambda: tagger.score(features), len(sample), clock)
    milliseconds = {
        f"{device.type}: transfers, tower and compression": time_fastest(encode_sample, len(sample), clock),
        f"{device.type}: scoring and calibration": scoring,
        "parallel host: decoding and resizing": decoding,
        "parallel host: hashing": background,
        "serial host: listing, cache, tags and CSV": serial,
    }
    return [{"work": name, "ms per image": f"{value:.3f}"} for name, value in milliseconds.items()]


def main(tagger: Path, images: Path) -> None:
    with limit_torch_threads(1):
        print_table("time per image", measure_work(tagger, images))


if __name__ == "__main__":
    run_script(main)
