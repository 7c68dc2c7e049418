"""Measures any tagger on a labelled set without a project, with the pipeline's metrics and report."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pipeline_lib.errors import InputError
from pipeline_lib.evaluation import TAGGER
from pipeline_lib.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT
from pipeline_lib.evaluation.report import REPORT_NAME, write_report
from pipeline_lib.evaluation.results import EvaluateParams, Results, evaluate_scores
from pipeline_lib.library.index import Index
from pipeline_lib.library.labelled_index import load_tagger_and_labels
from pipeline_lib.library.predictor import Predictor
from pipeline_lib.photos import PhotoError
from pipeline_lib.store.output_file import replace_output
from pipeline_lib.tagger.example_record import find_training_images
from pipeline_lib.tagger.tagger import Tagger

log = logging.getLogger(__name__)


def evaluate(
    tagger: Tagger | str | os.PathLike,
    labels: str | os.PathLike,
    *,
    split: str | None = None,
    output_directory: str | os.PathLike | None = None,
    adapt: bool = True,
) -> dict[str, Any]:
    """Measure a tagger at its own thresholds. A warning is logged if it was trained on any of the images.

    The metrics are those of the model: a review's answers do not override its predictions here.

    Args:
        tagger: A tagger, a tagger directory, a class list file, or "starter".
        labels: A label file or a dataset directory in any supported format. It is only read.
        split: The split of `labels`, for a dataset that has several. The default is test or validation.
        output_directory: The directory to write `report.html` to. By default, no report is written.
        adapt: Whether a class list is adapted to the images, without their labels, as in `wordsight tag`.

    Returns:
        The document that `wordsight evaluate --json` prints, with metrics in percent.

    Raises:
        InputError: If an argument is invalid, or no class has both a positive and a negative image.

    Example:
        >>> evaluate("my-tagger", "labels.csv")["classes"]["dog"]["recall"]
        92.5
    """
    if output_directory is not None and Path(output_directory).is_file():
        raise InputError(f"{output_directory} is a file: give a directory for the report")
    tagger, labelled = load_tagger_and_labels(tagger, labels, split, adapt=adapt)
    index = labelled.index
    results = evaluate_scores(
        {TAGGER: _predict_probabilities(tagger, index)},
        labelled.labels,
        tagger.tag_rule,
        EvaluateParams(resamples=DEFAULT_RESAMPLE_COUNT, seed=0),
        unreadable_count=len(index.failures),
    )
    training_count = _count_training_images(tagger, index)
    warning = ""
    if training_count:
        warning = (
            f"the tagger was trained on {training_count:,} of these {len(index):,} images or on "
            "near-identical ones, so the metrics overestimate its quality on new images"
        )
        log.warning("warning: %s", warning)
    if output_directory is not None:
        subject = _format_subject(tagger, Path(labels), split)
        with replace_output(str(Path(output_directory, REPORT_NAME))) as report_path:
            write_report(report_path, results, labelled.paths, subject=subject, warning=warning)
    return _build_document(results, training_count)


def _predict_probabilities(tagger: Tagger, index: Index) -> np.ndarray:
    """Return the probabilities [images, classes], from the cache that `wordsight tag` also uses."""
    probabilities = np.empty((len(index), len(tagger.classes)), np.float32)
    with Predictor(tagger) as predictor:
        predictions = predictor.predict_files(index.files)
        progress = tqdm(predictions, "scoring", len(index), leave=False, delay=1, disable=None)
        for row, prediction in enumerate(progress):
            if prediction.probabilities is None:  # the file has changed since it was indexed
                raise PhotoError(prediction.error)
            probabilities[row] = prediction.probabilities
    return probabilities


def _count_training_images(tagger: Tagger, index: Index) -> int:
    if tagger.probe is None:
        return 0
    return int(find_training_images(tagger.probe, index.pooled).sum())


def _format_subject(tagger: Tagger, labels_path: Path, split: str | None) -> str:
    names = {
        "tagger": tagger.source.name if tagger.source else None,
        "labels": labels_path.absolute().name,
        "split": split,
    }
    return ", ".join(f"{role}: {name}" for role, name in names.items() if name)


def _build_document(results: Results, training_count: int) -> dict[str, Any]:
    """Return the pipeline's summary with the tagger's metrics at the top level, and those of each class."""
    summary = results.build_summary()
    return {
        "map": summary["map"][TAGGER],
        **summary[TAGGER],
        "groups": summary.get("groups", {}),
        "data": summary["data"] | {"training_images": training_count},
        "classes": results.build_class_summaries(),
    }
