"""Ranking, tagging and calibration metrics, as fractions from 0 to 1.

Scores and labels are [images, classes]. A label is 1, 0, or -1 for unknown, and every metric ignores unknown
labels. Classes are processed one at a time, so memory use stays near the size of the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD
from pipeline_lib.errors import InputError

CALIBRATION_BIN_COUNT = 10
TAIL_PROBABILITY = 0.025  # on each side of a 95% confidence interval
TRANSPOSE_BATCH_SIZE = 32  # classes; reading a single column of a large matrix is slow


def iterate_classes(
    scores: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield for each class the indices of its labelled images, their scores, and a mask of the positives."""
    if scores.shape != labels.shape:
        raise InputError(f"scores has shape {scores.shape}, but labels has shape {labels.shape}")
    for start in range(0, scores.shape[1], TRANSPOSE_BATCH_SIZE):
        columns = slice(start, start + TRANSPOSE_BATCH_SIZE)
        batch_scores = np.ascontiguousarray(scores[:, columns].T)
        batch_labels = np.ascontiguousarray(labels[:, columns].T)
        if np.isnan(batch_scores).any():
            raise InputError("scores contains NaN")
        for class_scores, class_labels in zip(batch_scores, batch_labels, strict=True):
            image_indices = np.flatnonzero(class_labels >= 0)
            yield image_indices, class_scores[image_indices], class_labels[image_indices] == 1


def find_measurable_classes(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the classes with a positive and a negative. Without negatives, every AP is 1."""
    return (labels == 1).any(axis=0) & (labels == 0).any(axis=0)


def compute_precision_recall_curve(
    scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one class's precision and recall at each distinct score of a positive, in descending order."""
    thresholds, positive_counts = np.unique(scores[is_positive], return_counts=True)
    true_positives = positive_counts[::-1].cumsum()
    predicted_positives = len(scores) - np.searchsorted(np.sort(scores), thresholds[::-1])
    return true_positives / predicted_positives, true_positives / positive_counts.sum()


def compute_average_precision(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute the non-interpolated average precision (AP) of each class. Tied scores share one rank.

    Args:
        scores: [images, classes]. Only their order within a class matters.
        labels: [images, classes] of 1, 0, or -1 for unknown.

    Returns:
        [classes], with NaN for a class that lacks a positive or a negative.

    Raises:
        InputError: If the shapes differ or a score is NaN.
    """
    average_precision = np.full(labels.shape[1], np.nan)
    for class_index, (_, class_scores, is_positive) in enumerate(iterate_classes(scores, labels)):
        if is_positive.any() and not is_positive.all():
            precision, recall = compute_precision_recall_curve(class_scores, is_positive)
            average_precision[class_index] = precision @ np.diff(recall, prepend=0)
    return average_precision


def compute_nan_mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN. Unlike `np.nanmean`, do not warn if there are none."""
    finite_values = values[~np.isnan(values)]
    return float(finite_values.mean()) if len(finite_values) else float("nan")


def compute_mean_ap(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean of `compute_average_precision` over the measurable classes."""
    return compute_nan_mean(compute_average_precision(scores, labels))


class ConfusionCounts(NamedTuple):
    """The binary confusion matrix of each class. Each array is [classes]."""

    true_positives: np.ndarray
    false_negatives: np.ndarray
    false_positives: np.ndarray
    true_negatives: np.ndarray

    def compute_intervals(self) -> dict[str, np.ndarray]:
        """Return the 95% confidence bounds [2, classes] of `precision`, `recall` and `f1`."""
        true_positives, false_negatives, false_positives, _ = self
        # The Jaccard index J is a binomial proportion, and F1 = 2J / (1 + J) increases with it.
        jaccard = compute_binomial_interval(
            true_positives, true_positives + false_negatives + false_positives
        )
        return {
            "precision": compute_binomial_interval(true_positives, true_positives + false_positives),
            "recall": compute_binomial_interval(true_positives, true_positives + false_negatives),
            "f1": 2 * jaccard / (1 + jaccard),
        }


def compute_binomial_interval(success_counts: np.ndarray, trial_counts: np.ndarray) -> np.ndarray:
    """Return the exact (Clopper-Pearson) 95% bounds [2, ...] of proportions: 0 and 1 without any trial."""
    failure_counts = trial_counts - success_counts
    low = betaincinv(success_counts, failure_counts + 1, TAIL_PROBABILITY)
    high = betaincinv(success_counts + 1, failure_counts, 1 - TAIL_PROBABILITY)
    return np.stack([np.where(success_counts > 0, low, 0), np.where(failure_counts > 0, high, 1)])


@dataclass(frozen=True)
class TagQuality:
    """Precision, recall and F1 at a threshold. Each array is [classes], with NaN if not measurable."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    confusion: ConfusionCounts
    overall: dict[str, float]  # macro_NAME is the mean over classes; micro_NAME pools all known labels


def compute_tag_quality(
    probabilities: np.ndarray, labels: np.ndarray, threshold: float | np.ndarray = DEFAULT_THRESHOLD
) -> TagQuality:
    """Compute precision, recall and F1. A class that is never predicted has precision 0.

    Args:
        probabilities: [images, classes].
        labels: [images, classes] of 1, 0, or -1 for unknown.
        threshold: The minimum probability of a tag: one value, or [classes].
    """
    is_predicted = probabilities >= threshold
    is_positive, is_negative = labels == 1, labels == 0
    confusion = ConfusionCounts(
        true_positives=(is_positive & is_predicted).sum(axis=0),
        false_negatives=(is_positive & ~is_predicted).sum(axis=0),
        false_positives=(is_negative & is_predicted).sum(axis=0),
        true_negatives=(is_negative & ~is_predicted).sum(axis=0),
    )
    per_class = np.where(
        find_measurable_classes(labels), _compute_precision_recall_f1(*confusion[:3]), np.nan
    )
    pooled = _compute_precision_recall_f1(*np.sum(confusion[:3], axis=1))
    names = ("precision", "recall", "f1")
    overall = {f"macro_{name}": compute_nan_mean(row) for name, row in zip(names, per_class, strict=True)}
    overall |= {f"micro_{name}": float(value) for name, value in zip(names, pooled, strict=True)}
    return TagQuality(per_class[0], per_class[1], per_class[2], confusion, overall)


def _compute_precision_recall_f1(
    true_positives: np.ndarray, false_negatives: np.ndarray, false_positives: np.ndarray
) -> np.ndarray:
    predicted_positives, positives = true_positives + false_positives, true_positives + false_negatives
    numerators = np.stack([true_positives, true_positives, 2 * true_positives])
    return numerators / np.maximum([predicted_positives, positives, predicted_positives + positives], 1)


def compute_untagged_fraction(is_tagged: np.ndarray, labels: np.ndarray) -> tuple[float, int]:
    """Return the fraction of the all-negative images that get no tag, and the number of such images.

    Classes without any known label are ignored, because otherwise no image would be all-negative.
    """
    has_labels = (labels >= 0).any(axis=0)
    is_all_negative = ((labels == 0) | ~has_labels).all(axis=1) & has_labels.any()
    if not is_all_negative.any():
        return float("nan"), 0
    has_tag = (is_tagged[is_all_negative] & has_labels).any(axis=1)
    return float(1 - has_tag.mean()), int(is_all_negative.sum())


def compute_reliability_bins(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return [3, bins]: each equal-width bin's label count, sum of probabilities and positive count."""
    totals = np.zeros((3, CALIBRATION_BIN_COUNT))
    for _, class_probabilities, is_positive in iterate_classes(probabilities, labels):
        bin_indices = (class_probabilities * CALIBRATION_BIN_COUNT).astype(np.intp)
        bin_indices = bin_indices.clip(0, CALIBRATION_BIN_COUNT - 1)
        totals += [
            np.bincount(bin_indices, weights, CALIBRATION_BIN_COUNT)
            for weights in (None, class_probabilities, is_positive)
        ]
    return totals


def compute_calibration_error(bins: np.ndarray) -> float:
    """Return the expected calibration error (ECE) of the result of `compute_reliability_bins`."""
    label_counts, probability_sums, positive_counts = bins
    if not label_counts.any():
        return float("nan")
    return float(np.abs(probability_sums - positive_counts).sum() / label_counts.sum())
