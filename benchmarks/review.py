"""Simulates reviews on a labelled set: `python -m benchmarks.review CLASSES IMAGES`.

The true labels of one half of the set answer the questions, and macro-F1 is measured on the other half.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import use_calibration_constants
from pipeline_lib.annotations.labelled_images import read_labelled_images
from pipeline_lib.backbones.features import Features
from pipeline_lib.library.index import Index
from pipeline_lib.review.audit import Audit
from pipeline_lib.review.review import Question, Review
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

AUDIT_COUNT = 240
LATENCY_IMAGE_COUNT = 10_000
LATENCY_ANSWER_COUNT = 150


@dataclass
class LabelledSet:
    tagger: Tagger
    paths: list[Path]
    targets: np.ndarray  # bool [images, classes]
    features: Features

    def compute_probabilities(self, tagger: Tagger, rows: np.ndarray) -> np.ndarray:
        return tagger.score_batches(self.features[rows.tolist()].batches())

    def compute_macro_f1(self, tagger: Tagger, rows: np.ndarray) -> float:
        """Return the macro-F1 in percent, over the classes that occur in `rows`."""
        predictions, targets = self.compute_probabilities(tagger, rows) >= 0.5, self.targets[rows]
        has_positives = targets.any(0)
        true_positives = (predictions & targets).sum(0)[has_positives]
        return float(200 * (true_positives / (predictions.sum(0) + targets.sum(0))[has_positives]).mean())

    @contextmanager
    def open_review(self, paths: list[Path], tagger: Tagger | None = None) -> Iterator[Review]:
        with tempfile.TemporaryDirectory() as directory:
            yield Review(tagger or self.tagger, paths, labels=Path(directory) / "answers.csv")


def measure_learning_curve(data: LabelledSet, budgets: list[int], half_count: int, *, at_random: bool) -> Row:
    """Return the macro-F1 after each budget, as the mean and the range over the halves.

    A budget is the mean number of answers per class.
    As in `wordsight review`, the tagger is first adapted to the images that the questions are about.
    """
    rows_by_path, classes = {path: row for row, path in enumerate(data.paths)}, data.tagger.classes
    results = np.zeros((half_count, len(budgets)))
    for half in range(half_count):
        generator = np.random.default_rng(half // 2)
        train_rows, test_rows = np.array_split(generator.permutation(len(data.paths)), 2)
        if half % 2:
            train_rows, test_rows = test_rows, train_rows
        paths = [data.paths[row] for row in train_rows]
        adapted = data.tagger.adapt_to_features(data.features[train_rows.tolist()].batches())
        with data.open_review(paths, adapted) as review:
            if at_random:
                questions = sample_random_questions(paths, classes, generator)
            else:
                questions = iter(review.question, None)
            for step, increment in enumerate(np.diff([0, *budgets])):
                for path, name in islice(questions, increment * len(classes)):
                    review.answer(path, name, bool(data.targets[rows_by_path[path], classes.index(name)]))
                results[half, step] = data.compute_macro_f1(review.tagger, test_rows)
    scores = {
        str(budget): f"{values.mean():.1f} ({values.min():.1f} to {values.max():.1f})"
        for budget, values in zip(budgets, results.T, strict=True)
    }
    return {"questions": "random" if at_random else "uncertainty sampling"} | scores


def sample_random_questions(
    paths: list[Path], classes: list[str], generator: np.random.Generator
) -> Iterator[Question]:
    """Yield a question for each class in turn, about the images in a random order per class."""
    orders = {name: generator.permutation(len(paths)) for name in classes}
    for position in range(len(paths)):
        for name in classes:
            yield Question(paths[orders[name][position]], name)


def measure_audit_coverage(data: LabelledSet, round_count: int) -> Row:
    """Return how often an audit's intervals contain the true value, over all classes."""
    rows = np.arange(len(data.paths))
    probabilities = data.compute_probabilities(data.tagger, rows)
    precision_covered, precision_widths, missed_covered = [], [], []
    for seed in range(AUDIT_COUNT):
        index = seed % probabilities.shape[1]
        predictions, targets = probabilities[:, index] >= 0.5, data.targets[:, index]
        audit = Audit(rows, probabilities[:, index], seed)
        for _ in range(round_count):
            audit.draw_round()
        report = audit.compute_report(targets.astype(np.int8))
        missed_covered.append(report.missed.low <= targets[~predictions].sum() <= report.missed.high)
        if report.precision:
            precision_covered.append(
                report.precision.low <= targets[predictions].mean() <= report.precision.high
            )
            precision_widths.append(report.precision.high - report.precision.low)
    return {
        "rounds": round_count,
        "precision coverage, %": 100 * np.mean(precision_covered),
        "precision interval width": 100 * np.mean(precision_widths),
        "missed coverage, %": 100 * np.mean(missed_covered),
    }


def measure_latency(data: LabelledSet) -> Row:
    """Return the time from an answer to the next question, in a library of copies of the set's images."""
    with tempfile.TemporaryDirectory() as directory:
        rows_by_path = {}
        for copy_index in range(LATENCY_IMAGE_COUNT):
            row = copy_index % len(data.paths)
            copy_path = Path(directory) / f"{copy_index}{data.paths[row].suffix}"
            shutil.copy(data.paths[row], copy_path)
            rows_by_path[copy_path] = row
        start, latencies_ms = time.perf_counter(), []
        with data.open_review(list(rows_by_path)) as review:
            startup_seconds = time.perf_counter() - start
            for path, name in islice(iter(review.question, None), LATENCY_ANSWER_COUNT):
                start = time.perf_counter()
                review.answer(path, name, bool(data.targets[rows_by_path[path], review.classes.index(name)]))
                review.question()
                review.status()
                latencies_ms.append(1000 * (time.perf_counter() - start))
    return {
        "images": LATENCY_IMAGE_COUNT,
        "startup, s": startup_seconds,
        "median, ms": np.median(latencies_ms),
        "maximum, ms": max(latencies_ms),
    }


def main(
    tagger: Path,
    images: Path,
    split: str | None = None,
    budgets: Annotated[str, Option(help="Answers per class.")] = "0,5,10,20",
    halves: Annotated[int, Option(help="The number of random halves to average.")] = 2,
    random_questions: Annotated[bool, Option(help="Also measure the curve with random questions.")] = True,
    constants: Annotated[
        Path | None, Option(help="A directory with the mlp.json and adaptation.json to calibrate with.")
    ] = None,
    only: Annotated[str, Option(help="Run only the tables whose title contains this word.")] = "",
) -> None:
    if constants:
        use_calibration_constants(constants)
    base_tagger = Tagger.load(tagger)
    image_set = read_labelled_images(images, split, base_tagger.vocabulary)
    features = Index(base_tagger.encoder, image_set.paths)[:]
    data = LabelledSet(base_tagger, image_set.paths, image_set.labels == 1, features)
    steps = [int(budget) for budget in budgets.split(",")]
    if only in "curve":
        modes = (False, True) if random_questions else (False,)
        rows = [measure_learning_curve(data, steps, halves, at_random=mode) for mode in modes]
        print_table("curve", rows)
    if only in "audit":
        print_table("audit", [measure_audit_coverage(data, round_count) for round_count in (1, 4)])
    if only in "speed":
        print_table("speed", [measure_latency(data)])


if __name__ == "__main__":
    run_script(main)
