"""Counts the planted label errors among the first rows of `check`: `python -m benchmarks.check DIR...`.

Each directory holds `classes.txt` and `labels.csv`. `--cleanlab` needs `pip install cleanlab`.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.harness import Row, print_table
from benchmarks.tag_sets import use_calibration_constants
from pipeline_lib.backbones.features import Features
from pipeline_lib.evaluation.dataset_check import MIN_ERROR_SCORE
from pipeline_lib.evaluation.label_errors import compute_error_scores
from pipeline_lib.library.labelled_index import load_tagger_and_labels
from pipeline_lib.tagger.cross_fitting import FOLD_COUNT, cross_fit_probabilities
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE
from stages.common import run_script

ERROR_COUNT = 10  # of each type
ROW_COUNT = 2 * ERROR_COUNT
CLEANLAB_INVERSE_REGULARIZATION = 30

type ErrorPlanter = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def plant_flips(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return `labels` [N, C] with ERROR_COUNT false and ERROR_COUNT missing labels, in random cells."""
    noisy_labels = labels.copy()
    for label in (NEGATIVE, POSITIVE):
        cells = generator.choice(np.flatnonzero(labels == label), ERROR_COUNT, replace=False)
        noisy_labels.flat[cells] = 1 - label
    return noisy_labels


def plant_swaps(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return `labels` [N, C] in which ERROR_COUNT images have one label replaced by another class."""
    noisy_labels = labels.copy()
    eligible_rows = np.flatnonzero((labels == POSITIVE).any(1) & (labels == NEGATIVE).any(1))
    for row in generator.choice(eligible_rows, ERROR_COUNT, replace=False):
        for label in (NEGATIVE, POSITIVE):
            noisy_labels[row, generator.choice(np.flatnonzero(labels[row] == label))] = 1 - label
    return noisy_labels


def compute_cleanlab_scores(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return 1 minus cleanlab's label quality [N, C], from cross-validated logistic regressions."""
    from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    classifier = LogisticRegression(C=CLEANLAB_INVERSE_REGULARIZATION)
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    columns = [
        cross_val_predict(classifier, embeddings, column, cv=folds, method="predict_proba")[:, 1]
        for column in labels.T
    ]
    label_lists = [np.flatnonzero(row).tolist() for row in labels]
    return 1 - get_label_quality_scores_per_class(label_lists, np.stack(columns, 1))


def count_found_errors(scores: np.ndarray, is_error: np.ndarray) -> int:
    """Count the errors among the ROW_COUNT cells with the highest `scores`."""
    return int(is_error.flat[np.argsort(-scores, axis=None, kind="stable")[:ROW_COUNT]].sum())


def measure_trial(
    tagger: Tagger, features: Features, labels: np.ndarray, noisy_labels: np.ndarray, *, with_cleanlab: bool
) -> Row:
    is_error, start_time = labels != noisy_labels, time.process_time()
    probabilities = cross_fit_probabilities(tagger, features, torch.from_numpy(noisy_labels))
    scores = compute_error_scores(tagger.vocabulary, features.pooled, probabilities, noisy_labels)
    cpu_seconds = time.process_time() - start_time
    is_listed = scores >= MIN_ERROR_SCORE
    row = {
        "check": count_found_errors(scores, is_error & is_listed),
        "probability alone": count_found_errors(np.abs(noisy_labels - probabilities), is_error),
    }
    if with_cleanlab:
        cleanlab_scores = compute_cleanlab_scores(features.pooled.numpy(), noisy_labels)
        row["cleanlab"] = count_found_errors(cleanlab_scores, is_error)
    return row | {
        "listed rows": int(is_listed.sum()),
        "listed errors": int(is_listed[is_error].sum()),
        "CPU seconds": cpu_seconds,
    }


def average_rows(rows: list[Row]) -> Row:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def main(
    directories: list[Path],
    seeds: Annotated[int, typer.Option(help="The number of trials per set.")] = 3,
    swaps: Annotated[bool, typer.Option(help="Plant each pair of errors in one image.")] = False,
    cleanlab: Annotated[bool, typer.Option(help="Also run cleanlab on the same embeddings.")] = False,
    constants: Annotated[
        Path | None, typer.Option(help="The output of `benchmarks.calibration --folds`.")
    ] = None,
) -> None:
    plant_errors: ErrorPlanter = plant_swaps if swaps else plant_flips
    rows = {}
    for directory in directories:
        if constants:
            use_calibration_constants(constants / directory.name)
        tagger, labelled = load_tagger_and_labels(directory / "classes.txt", directory / "labels.csv")
        features, trials = labelled.index[:], []
        for seed in range(seeds):
            noisy_labels = plant_errors(labelled.labels, np.random.default_rng(seed))
            trials.append(
                measure_trial(tagger, features, labelled.labels, noisy_labels, with_cleanlab=cleanlab)
            )
        rows[directory.resolve().name] = average_rows(trials)
    rows["mean"] = average_rows(list(rows.values()))
    title = f"Planted errors in the first {ROW_COUNT} rows, of {ROW_COUNT}"
    print_table(title, [{"set": name} | row for name, row in rows.items()])


if __name__ == "__main__":
    run_script(main)
