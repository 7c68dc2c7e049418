"""What keywords are worth, compared with full labels: `python -m benchmarks.keywords DIR...`.

Each directory holds `classes.txt` and `labels.csv`. Some positives of one half of the images become keywords,
and macro-F1 is measured on the other half. The table gives the mean over both halves.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import TagSet
from pipeline_lib.backbones.features import Features
from pipeline_lib.evaluation.metrics import compute_tag_quality
from pipeline_lib.tagger.fine_tuning import fine_tune
from pipeline_lib.tagger.keyword_tuning import fine_tune_on_positives
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN
from stages.common import run_script


def create_label_frequencies(
    features: Features, class_count: int, generator: np.random.Generator
) -> dict[str, float | np.ndarray]:
    """Return the probability that a positive has a keyword, for several kinds of user."""
    first_component = torch.linalg.svd(features.pooled - features.pooled.mean(0), full_matrices=False).U[:, 0]
    is_in_album = (first_component > first_component.median()).numpy()
    return {
        "a third": 1 / 3,
        "a tenth": 0.1,
        "all": 1.0,
        "a third, uneven by class": generator.random(class_count) ** 2,
        "a third, in half of the subjects": is_in_album[:, None] * 2 / 3,
    }


def iterate_taggers(
    tagger: Tagger, features: Features, labels: np.ndarray, generator: np.random.Generator
) -> Iterator[tuple[str, Tagger]]:
    """Yield the taggers that `wordsight build` makes from the training half."""
    adapted = tagger.adapt_to_features(features.batches())
    yield "names", tagger
    yield "adapted", adapted
    yield "full labels", fine_tune(tagger, features, torch.from_numpy(labels))
    for name, frequency in create_label_frequencies(features, labels.shape[1], generator).items():
        has_keyword = (labels == POSITIVE) & (generator.random(labels.shape) < frequency)
        rows = np.flatnonzero(has_keyword.any(1)).tolist()
        keywords = torch.from_numpy(np.where(has_keyword[rows], POSITIVE, UNKNOWN).astype(np.int8))
        yield f"keywords: {name}", fine_tune_on_positives(adapted, features[rows], keywords)


def measure_dataset(tag_set: TagSet, seed: int = 0) -> dict[str, float]:
    """Return the macro-F1 of each tagger on held-out images, in percent."""
    generator = np.random.default_rng(seed)
    halves = [half.tolist() for half in np.array_split(generator.permutation(len(tag_set.labels)), 2)]
    scores: dict[str, list[float]] = {}
    for training_rows, test_rows in (halves, halves[::-1]):
        features, labels = tag_set.features[training_rows], tag_set.labels[training_rows]
        test_features = tag_set.features[test_rows]
        for name, tagger in iterate_taggers(tag_set.tagger, features, labels, generator):
            probabilities = tagger.score_batches(test_features.batches())
            quality = compute_tag_quality(probabilities, tag_set.labels[test_rows])
            scores.setdefault(name, []).append(100 * quality.overall["macro_f1"])
    return {name: fmean(values) for name, values in scores.items()}


def main(directories: list[Path], seed: int = 0) -> None:
    columns = {
        path.resolve().name: measure_dataset(TagSet.from_directory(path), seed) for path in directories
    }
    rows: list[Row] = []
    for name in next(iter(columns.values())):
        cells = {set_name: column[name] for set_name, column in columns.items()}
        rows.append({"": name, **cells, "Mean": fmean(cells.values())})
    print_table("macro-F1 on held-out images", rows)


if __name__ == "__main__":
    run_script(main)
