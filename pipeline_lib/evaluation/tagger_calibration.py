"""Fine-tunes a tagger on labels, chooses its thresholds, and measures them by cross-fitting."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.threshold_goal import ThresholdGoal
from pipeline_lib.calibration.threshold_selection import select_thresholds
from pipeline_lib.errors import InputError
from pipeline_lib.evaluation.calibration_result import CalibrationResult
from pipeline_lib.evaluation.metrics import find_measurable_classes
from pipeline_lib.library.labelled_index import load_tagger_and_labels
from pipeline_lib.methods import probe
from pipeline_lib.tagger.cross_fitting import CrossFitter
from pipeline_lib.tagger.identity import resolve_tagger_id
from pipeline_lib.tagger.replacement import check_calibration_output
from pipeline_lib.tagger.stored_answers import read_stored_answers, store_answers
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, UNKNOWN, propagate_labels


def calibrate(
    tagger: Tagger | str | os.PathLike,
    labels: str | os.PathLike,
    *,
    precision: float | None = None,
    recall: float | None = None,
    per_class: bool = False,
    split: str | None = None,
    output_directory: str | os.PathLike | None = None,
    adapt: bool = True,
) -> CalibrationResult:
    """Fine-tune a tagger on labelled images, and choose its thresholds, by default for the best F1.

    Args:
        tagger: A tagger, a tagger directory, a class list file, or "starter". It is not modified.
        labels: A label file or a dataset directory in any supported format. It is only read.
        precision: Give the most tags at this precision, such as 0.9.
        recall: Give the fewest false tags at this recall.
        per_class: Whether each class must meet `precision` or `recall`, and not only all tags together.
        split: The split of `labels`, for a dataset that has several. The default is the training split.
        output_directory: The directory to save the new tagger in. By default, it is not saved.
        adapt: Whether a class list is first adapted to the images, as in `wordsight tag`.

    Returns:
        The new tagger, its cross-fitted metrics, and the classes that miss the goal.

    Raises:
        InputError: If an argument is invalid, or no class has both a positive and a negative image.

    Example:
        >>> result = calibrate("classes.txt", "labels.csv", precision=0.9)
        >>> result.is_goal_reached, result.unreachable_classes
        (True, ['wet road'])
        >>> result.tagger.save("my-tagger")
    """
    goal = ThresholdGoal.create(precision, recall, per_class=per_class)
    if output_directory is not None:
        if Path(labels).is_dir() and Path(output_directory).resolve() == Path(labels).resolve():
            raise InputError(f"{output_directory} is the dataset: choose another directory for the tagger")
        check_calibration_output(Path(output_directory), tagger)
    tagger, labelled = load_tagger_and_labels(tagger, labels, split, adapt=adapt, training=True)
    result = calibrate_on_features(tagger, labelled.index[:], labelled.labels, goal)
    calibrated = result.tagger
    if tagger.id is None and tagger.source:  # so that it owns the keywords that `tagger` wrote in sidecars
        calibrated = replace(calibrated, id=resolve_tagger_id(tagger.source))
    if output_directory is not None:
        calibrated.save(Path(output_directory))
        calibrated = replace(calibrated, source=Path(output_directory).absolute())
    return replace(result, tagger=calibrated, unreadable_count=len(labelled.index.failures))


def calibrate_on_features(
    tagger: Tagger,
    features: Features,
    labels: np.ndarray,
    goal: ThresholdGoal,
    params: probe.Params | None = None,
) -> CalibrationResult:
    """Calibrate on N encoded images with `labels` [N, C]. `params` is the prior of a new probe."""
    labels = propagate_labels(tagger.vocabulary, labels)
    if not find_measurable_classes(labels).any():
        raise InputError("no class has both a positive and a negative image, so no threshold can be chosen")
    fitter = CrossFitter(tagger, features, torch.from_numpy(labels), params)
    probabilities, fine_tuned = fitter.predict_and_fine_tune()
    fine_tuned = _mark_answers_as_pretrained(fine_tuned, labels)

    # If only its positives are labelled, a class would seem to have no false tags at any threshold.
    lacks_negatives = (labels == UNKNOWN).any(axis=0) & ~(labels == NEGATIVE).any(axis=0)
    labels = np.where(lacks_negatives, UNKNOWN, labels)
    selection = select_thresholds(tagger.vocabulary, probabilities, labels, goal)
    # `str` gives the shortest decimal that identifies a float32, which keeps tagger.json readable.
    values = [float(str(threshold)) for threshold in selection.thresholds]
    calibrated = replace(fine_tuned, thresholds=dict(zip(tagger.classes, values, strict=True)), source=None)
    return CalibrationResult.measure(calibrated, probabilities, labels, goal, selection)


def _mark_answers_as_pretrained(tagger: Tagger, labels: np.ndarray) -> Tagger:
    """Record that `labels` are in the weights, so that a review does not refit them from answers alone."""
    answers = read_stored_answers(tagger)
    if not answers:
        return tagger
    has_labels = dict(zip(tagger.classes, (labels != UNKNOWN).any(axis=0), strict=True))
    marked_answers = [
        answer._replace(is_pretrained=True) if has_labels[answer.class_name] else answer for answer in answers
    ]
    return store_answers(tagger, marked_answers)
