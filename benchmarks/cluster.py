"""Scaling on Ray: `python -m benchmarks.cluster TAGGER JPEG_DIRECTORY`.

It starts its own cluster on loopback, with one-core nodes, and is itself the driver. TAGGER is a tagger's
directory or a class list. The timings include the start of the workers, but not that of this process.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import typer
from PIL import Image

from benchmarks.harness import Row, print_table
from pipeline_lib.cli.tag import run_tag
from pipeline_lib.errors import InputError
from pipeline_lib.garbage_collection import tune_garbage_collector
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

PROJECTED_IMAGE_COUNT = 100_000_000
LINKS_PER_DIRECTORY = 1000
RAY_ENVIRONMENT = {
    # With ray_bootstrap_config.yaml, these two stop all requests to other hosts. See docs/cluster.md.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray replaces 127.0.0.1 by an outward address
    "RAY_worker_niceness": "0",
}


class Timing(NamedTuple):
    seconds: float
    driver_cpu_seconds: float  # user and system, of all threads


@contextmanager
def start_cluster(directory: Path) -> Iterator[Any]:
    """Yield a cluster of one node, which shares only the converted encoders with the user's cache."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    (directory / "cache").mkdir()
    (directory / "cache/towers").symlink_to(get_cache_directory() / "towers")
    with patch.dict(os.environ, RAY_ENVIRONMENT, WORDSIGHT_CACHE=str(directory / "cache")):
        import ray
        from huggingface_hub.constants import HF_HOME
        from ray.cluster_utils import Cluster

        os.environ.update(HF_HOME=HF_HOME, HOME=str(directory))
        ray_cluster = Cluster()
        try:
            add_node(ray_cluster, include_dashboard=False, no_monitor=True)
            os.environ["WORDSIGHT_RAY"] = ray_cluster.address
            yield ray_cluster
        finally:
            ray.shutdown()
            ray_cluster.shutdown()


def add_node(ray_cluster: Any, **options: object) -> None:
    """Add a node whose workers can use only one CPU, which no other node's workers use."""
    cpu = sorted(os.sched_getaffinity(0))[len(ray_cluster.list_all_nodes())]
    node = ray_cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, **options)
    (raylet,) = node.all_processes["raylet"]
    os.sched_setaffinity(raylet.process.pid, [cpu])  # the workers inherit it


def copy_as_new_images(paths: list[Path], directory: Path) -> Path:
    """Append bytes that decoders ignore, so that the copies are in no cache."""
    directory.mkdir()
    for index, path in enumerate(paths):
        (directory / f"{index:04}.jpg").write_bytes(path.read_bytes() + os.urandom(8))
    return directory


def create_links(path: Path, directory: Path, link_count: int) -> Path:
    """Link a thumbnail many times. Workers encode it once, so they are as fast as a large cluster."""
    for index in range(link_count):
        first_path = directory / f"{index // LINKS_PER_DIRECTORY:04}/0.jpg"
        if index % LINKS_PER_DIRECTORY:
            first_path.with_stem(str(index)).hardlink_to(first_path)
        else:
            first_path.parent.mkdir(parents=True)
            with Image.open(path) as image:
                image.resize((64, 64)).save(first_path)
    return directory


def time_tag_command(tagger_directory: Path, images: Path, output: str) -> Timing:
    start, cpu_start = time.perf_counter(), time.process_time()
    with suppress(typer.Exit):
        run_tag(tagger_directory, [str(images)], output=output)
    return Timing(time.perf_counter() - start, time.process_time() - cpu_start)


def describe_speed(timings: list[Timing], start: Timing, image_count: int) -> list[Row]:
    """`timings` has one entry for each number of workers, and `start` is a run on one image."""
    return [
        {
            "one-core workers": worker_count,
            "seconds": timing.seconds,
            "speed-up": timings[0].seconds / timing.seconds,
            "images/s after start": image_count / (timing.seconds - start.seconds),
            "speed-up after start": (timings[0].seconds - start.seconds) / (timing.seconds - start.seconds),
            "driver CPU seconds": timing.driver_cpu_seconds,
        }
        for worker_count, timing in enumerate(timings, 1)
    ]


def describe_driver(output: str, timing: Timing, link_count: int) -> Row:
    seconds_per_image = timing.driver_cpu_seconds / link_count
    return {
        "output": output,
        "seconds": timing.seconds,
        "driver CPU ms per image": f"{1000 * seconds_per_image:.3f}",
        "projection: driver CPU hours for 100 million": seconds_per_image * PROJECTED_IMAGE_COUNT / 3600,
    }


def main(tagger: Path, images: Path, image_count: int = 192, link_count: int = 30_000) -> None:
    tune_garbage_collector()
    paths = sorted(images.rglob("*.jpg"))[:image_count]
    if not paths or len(os.sched_getaffinity(0)) < 2:
        raise InputError(f"the benchmark needs two CPUs, and .jpg files in {images}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        tagger_directory = directory / "tagger"
        loaded_tagger = Tagger.load(tagger)
        loaded_tagger.probabilities(paths[0])  # converts the encoder if it is not cached
        loaded_tagger.save(tagger_directory)

        def time_new_images(name: str, source_paths: list[Path]) -> Timing:
            copies = copy_as_new_images(source_paths, directory / name)
            timing = time_tag_command(tagger_directory, copies, f"{directory}/{name}-tags/")
            shutil.rmtree(copies)
            return timing

        with start_cluster(directory) as ray_cluster:
            import ray

            ray.init(ray_cluster.address, logging_level=logging.ERROR, log_to_driver=False)
            start = time_new_images("start", paths[:1])
            timings = [time_new_images("one-worker", paths)]
            add_node(ray_cluster)
            timings.append(time_new_images("two-workers", paths))
            title = f"{len(paths)} new images; a run on one image takes {start.seconds:.1f} s"
            print_table(title, describe_speed(timings, start, len(paths)))

            links, rows = create_links(paths[0], directory / "links", link_count), []
            for output in ("tags/", "tags.parquet"):
                timing = time_tag_command(tagger_directory, links, f"{directory}/{output}")
                rows.append(describe_driver(output, timing, link_count))
            print_table(f"The driver, on {link_count:,} links to one image", rows)


if __name__ == "__main__":
    run_script(main)
