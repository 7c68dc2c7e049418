"""Time every command and its Python call: `python -m benchmarks.commands SET_DIRECTORY`.

SET_DIRECTORY has `classes.txt` and `labels.csv`, preferably with thousands of images. The first table starts
from an empty cache. The others start from one that holds only the set's image features and class embeddings.
If the user's cache lacks those, they are first computed there, untimed.
"""

import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Annotated

from typer import Option

import wordsight
from benchmarks.harness import Row, print_table, run_command
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.library.index import Index
from pipeline_lib.library.search import search
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.training.corpus import get_text_encoder
from stages.common import run_script

EXECUTABLE = Path(sys.executable).with_name("wordsight")
# None of these is in `starter`, whose embeddings are bundled.
NEW_NAMES = (
    "anvil, banjo, canoe paddle, dumbbell, easel, fire escape, gazebo, hammock, igloo, jukebox, "
    "kettledrum, lathe, metronome, nutcracker, oboe, pagoda, quilt, rickshaw, sundial, trombone"
)


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_command(label: str, *arguments: object) -> Row:
    """Run `wordsight` with `arguments` in a new process."""
    cpu_start = get_cpu_seconds()
    _, usage = run_command(sys.executable, EXECUTABLE, *arguments)
    return {"command": label, **usage, "CPU seconds": get_cpu_seconds() - cpu_start}


def measure_call(label: str, function: Callable[[], object]) -> Row:
    start, cpu_start = time.perf_counter(), get_cpu_seconds()
    function()
    return {
        "call": label,
        "seconds": time.perf_counter() - start,
        "CPU seconds": get_cpu_seconds() - cpu_start,
    }


def reset_cache(source_files: list[Path]) -> None:
    """Leave only the converted image encoder in the benchmark's cache, and copy `source_files` there."""
    directory = get_cache_directory()
    for file in directory.glob("*.sqlite"):
        file.unlink()
    for file in source_files:
        shutil.copy(file, directory)


def benchmark_first_use(image: Path) -> list[Row]:
    Path("new.txt").write_text(NEW_NAMES.replace(", ", "\n"))
    rows = [measure_command("tag starter, with the int8 conversion", "tag", "starter", image)]
    reset_cache([])
    return [
        *rows,
        measure_command("tag starter", "tag", "starter", image),
        measure_command("build, 20 new names", "build", "new.txt", "-o", "new"),
    ]


def benchmark_one_image(image: Path) -> list[Row]:
    return [
        measure_command("--help", "--help"),
        measure_command("cache", "cache"),
        measure_command("build, cached names", "build", "classes.txt", "-o", "tagger"),
        measure_command("tag --xmp", "tag", "tagger", image, "--xmp"),
        measure_command("untag", "untag", image),
        measure_command("explain", "explain", "tagger", image),
        measure_command("search", "search", "a red bus", image),
        measure_command("suggest", "suggest", image),
        measure_command("export", "export", "tagger", "tagger.onnx"),
        measure_command("init", "init", "project", "--classes", "classes.txt"),
        measure_command("upgrade", "upgrade", "project"),
    ]


def benchmark_collection(paths: list[Path], labels: Path) -> list[Row]:
    return [
        measure_command("tag", "tag", "tagger", *paths),
        measure_command("tag, again", "tag", "tagger", *paths),
        measure_command("tag, adapting a class list", "tag", "classes.txt", *paths),
        measure_command("search", "search", "a red bus", *paths),
        measure_command("suggest", "suggest", *paths),
        measure_command("evaluate", "evaluate", "tagger", labels),
        measure_command("calibrate", "calibrate", "tagger", labels, "-o", "calibrated"),
        measure_command("check", "check", "tagger", labels),
    ]


def benchmark_python(image: Path, paths: list[Path], labels: Path) -> list[Row]:
    """Make the calls in this process, where the imports are already done."""
    tagger = wordsight.Tagger.load("tagger")
    calls = {
        "Tagger.from_classes": lambda: wordsight.Tagger.from_classes("classes.txt"),
        "Tagger.load": lambda: wordsight.Tagger.load("tagger"),
        "tag, one image, loading the encoder": lambda: tagger.tag(image),
        "tag, one image": lambda: tagger.tag(image),
        "heat_maps, one image": lambda: tagger.heat_maps(image),
        "Index and search": lambda: search(Index(tagger.encoder, paths), "a red bus"),
        "Review and question": lambda: wordsight.Review(tagger, paths, labels="answers.csv").question(),
        "suggest": lambda: wordsight.suggest(paths),
        "evaluate": lambda: wordsight.evaluate(tagger, labels),
        "calibrate": lambda: wordsight.calibrate(tagger, labels),
        "check": lambda: wordsight.check(tagger, labels),
    }
    _, usage = run_command(sys.executable, "-c", "from wordsight import Tagger")
    import_row = {"call": "from wordsight import Tagger", "seconds": usage["seconds"]}
    return [import_row, *(measure_call(label, function) for label, function in calls.items())]


def main(
    directory: Path,
    only: Annotated[list[str] | None, Option(help="first-use, one-image, collection or python.")] = None,
) -> None:
    tables = only or ["first-use", "one-image", "collection", "python"]
    classes, labels = directory.resolve() / "classes.txt", directory.resolve() / "labels.csv"
    tagger = wordsight.Tagger.from_classes(classes)
    index = Index(tagger.encoder, read_image_set(labels, None, tagger.vocabulary).paths)
    paths = [Path(path).absolute() for path in index.paths]
    cache_names = (tagger.encoder.identity, get_text_encoder(tagger.encoder.backbone).identity, "digests")
    cache_files = [file for name in cache_names for file in get_cache_directory().glob(f"{name}.*.sqlite")]

    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        os.environ["WORDSIGHT_CACHE"] = str(Path("cache").absolute())
        os.environ["XDG_DATA_HOME"] = str(Path("data").absolute())  # holds the adapted taggers
        image = Path(shutil.copy(paths[0], "."))
        shutil.copy(classes, ".")
        tagger.save("tagger")
        if "first-use" in tables:
            print_table("First use", benchmark_first_use(image))
        if "one-image" in tables:
            reset_cache(cache_files)
            print_table("One image", benchmark_one_image(image))
        size = f"{len(paths)} cached images and {len(tagger.classes)} classes"
        if "collection" in tables:
            reset_cache(cache_files)
            print_table(f"Commands, {size}", benchmark_collection(paths, labels))
        if "python" in tables:
            reset_cache(cache_files)
            print_table(f"Python, {size}", benchmark_python(image, paths, labels))


if __name__ == "__main__":
    run_script(main)
