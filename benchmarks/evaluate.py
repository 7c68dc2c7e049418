"""The speed of `wordsight evaluate` on cached images: `python -m benchmarks.evaluate CLASSES LABELS`.

The images of LABELS are repeated as distinct placeholder files, whose features are put in a temporary cache.
"""

import csv
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.harness import Row, print_table, run_command
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.labelled_index import load_tagger_and_labels
from pipeline_lib.photos.files import find_files
from pipeline_lib.store.cache import Cache, get_cache_directory, use_temporary_cache
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

IMAGE_COUNTS = (2500, 5000, 10_000)


def write_cached_set(
    directory: Path, tagger: Tagger, rows: list[bytes], labels: list[list[int]], image_count: int
) -> None:
    """Write `labels.csv` and `image_count` files that repeat the serialized features `rows`."""
    paths = [directory / f"{number}.jpg" for number in range(image_count)]
    directory.mkdir()
    with (directory / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *tagger.classes])
        for number, path in enumerate(paths):
            path.write_text(str(path))
            writer.writerow([path.name, *labels[number % len(labels)]])
    with (
        closing(FileEncoder(tagger.encoder, get_cache_directory())) as file_encoder,
        Cache(get_cache_directory(), tagger.encoder.identity) as cache,
    ):
        entries = list(file_encoder.create_entries(find_files(list(map(str, paths)))))
        cache.put((entry.key, rows[number % len(rows)]) for number, entry in enumerate(entries))


def iter_cached_sets(
    classes: Path, labels: Path, image_counts: Iterable[int]
) -> Iterator[tuple[int, Path, Path]]:
    """Yield each image count, a stored tagger, and the directory of a cached set of that size."""
    tagger, labelled = load_tagger_and_labels(classes, labels, adapt=False)
    rows = labelled.index.read_stored_rows(range(len(labelled.index)))
    with use_temporary_cache():
        tagger_directory = get_cache_directory() / "tagger"
        tagger.save(tagger_directory)
        for image_count in image_counts:
            directory = get_cache_directory() / f"set-{image_count}"
            write_cached_set(directory, tagger, rows, labelled.labels.tolist(), image_count)
            yield image_count, tagger_directory, directory


def measure_command(*arguments: object) -> Row:
    _, usage = run_command(Path(sys.executable).with_name("wordsight"), *arguments)
    return usage


def main(classes: Path, labels: Path) -> None:
    table = []
    for image_count, tagger_directory, directory in iter_cached_sets(classes, labels, IMAGE_COUNTS):
        for cached in ("features", "features and probabilities"):
            usage = measure_command("evaluate", tagger_directory, directory / "labels.csv")
            table.append({"images": image_count, "cached": cached} | usage)
    print_table("evaluate", table)


if __name__ == "__main__":
    run_script(main)
