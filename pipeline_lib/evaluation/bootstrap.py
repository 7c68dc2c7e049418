"""95% bootstrap confidence intervals for AP and mAP, from seeded resamples of the images.

A resample is stored as a count per image, so scores are sorted only once: one sparse product per class gives
the confusion counts at every threshold in all resamples. All methods share the resamples of a seed, so their
differences are paired.

On a small sample, percentile intervals are too narrow and biased upwards. `compute_map_interval` corrects
both, and docs/results.md reports the resulting coverage.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from pipeline_lib.evaluation.metrics import (
    TAIL_PROBABILITY,
    compute_mean_ap,
    compute_nan_mean,
    find_measurable_classes,
    iterate_classes,
)

DEFAULT_RESAMPLE_COUNT = 500
# The ratio of the true bias to its bootstrap estimate, found by simulation with rare classes.
MAP_BIAS_FACTOR = 2
DIFFERENCE_BIAS_FACTOR = 3


class Interval(NamedTuple):
    """An estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def difference_interval(
    first: np.ndarray,
    second: np.ndarray,
    labels: np.ndarray,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
) -> Interval:
    """Estimate the mAP of `first` minus the mAP of `second` with a paired bootstrap.

    Args:
        first: One method's scores, [images, classes].
        second: Another method's scores for the same images.
        labels: [images, classes] of 1, 0, or -1 for unknown.
        resamples: The number of bootstrap resamples.
        seed: The seed of the resamples.

    Returns:
        The difference and its 95% confidence interval, from -1 to 1.

    Raises:
        InputError: If the shapes differ or a score is NaN.
    """
    if np.array_equal(first, second):
        return Interval(0, 0, 0)
    counts = draw_resamples(len(labels), resamples, seed)
    resampled = compute_resampled_map(first, labels, counts) - compute_resampled_map(second, labels, counts)
    difference = compute_mean_ap(first, labels) - compute_mean_ap(second, labels)
    return compute_paired_interval(difference, resampled, labels)


def draw_resamples(image_count: int, resample_count: int, seed: int) -> np.ndarray:
    """Return [images, resamples]: the number of times that each image is drawn."""
    generator = np.random.default_rng(seed)
    counts = np.empty((image_count, resample_count), np.float32)
    for column in counts.T:
        column[:] = np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)
    return counts


def compute_resampled_map(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mAP of each resample, over the classes that have a positive in it, or NaN if none has."""
    return average_resampled_ap(compute_resampled_ap(scores, labels, counts))


def average_resampled_ap(resampled_ap: np.ndarray) -> np.ndarray:
    """Return the mAP of each resample, given the result of `compute_resampled_ap`."""
    return np.array([compute_nan_mean(column) for column in resampled_ap.T])


def compute_resampled_ap(scores: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the APs [classes, resamples], with NaN for an unmeasurable class or no resampled positive."""
    resampled_ap = np.full((labels.shape[1], counts.shape[1]), np.nan)
    for index, (image_indices, class_scores, is_positive) in enumerate(iterate_classes(scores, labels)):
        if is_positive.all() or not is_positive.any():
            continue
        thresholds = np.unique(class_scores[is_positive])
        is_relevant = class_scores >= thresholds[0]  # images that score below every positive do not affect AP
        ranks = len(thresholds) - np.searchsorted(thresholds, class_scores[is_relevant], side="right")
        # Row 2k selects the negatives of rank k, and row 2k + 1 its positives.
        coordinates = (2 * ranks + is_positive[is_relevant], image_indices[is_relevant])
        selector = csc_array(
            (np.ones(len(ranks), np.float32), coordinates), shape=(2 * len(thresholds), len(counts))
        )
        sums = selector @ counts
        negatives, positives = sums[0::2], sums[1::2]  # [thresholds, resamples]
        true_positives = positives.cumsum(axis=0)
        precision = true_positives / np.maximum(true_positives + negatives.cumsum(axis=0), 1)
        precision_sums = (precision * positives).sum(axis=0, dtype=np.float64)
        np.divide(precision_sums, true_positives[-1], out=resampled_ap[index], where=true_positives[-1] > 0)
    return resampled_ap


def compute_ap_intervals(ap: np.ndarray, resampled_ap: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the bounds [2, classes] of each class's `ap`, given the result of `compute_resampled_ap`."""
    intervals = [
        compute_map_interval(ap[index], resampled_ap[index], labels[:, [index]]) for index in range(len(ap))
    ]
    return np.array([(interval.low, interval.high) for interval in intervals]).T


def compute_map_interval(value: float, resampled: np.ndarray, labels: np.ndarray) -> Interval:
    """Return the interval of the mAP `value`, given the result of `compute_resampled_map`."""
    lower_margin, upper_margin, bias = _compute_margins_and_bias(value, resampled)
    # A sample without errors has resamples without errors. So the interval is widened by the Clopper-Pearson
    # bound on the rate of an event that was never observed.
    unobserved_rate = 1 - TAIL_PROBABILITY ** (1 / _compute_effective_positive_count(labels))
    # AP is biased upwards when positives are few, so only the lower bound is corrected.
    low = value - MAP_BIAS_FACTOR * max(bias, 0) - np.hypot(lower_margin, unobserved_rate * value)
    high = value + np.hypot(upper_margin, unobserved_rate * (1 - value))
    return Interval(value, *np.clip([low, high], 0, 1).tolist())


def compute_paired_interval(value: float, resampled: np.ndarray, labels: np.ndarray) -> Interval:
    """Return the interval of the mAP difference `value`, given the difference on each resample."""
    lower_margin, upper_margin, bias = _compute_margins_and_bias(value, resampled)
    # The change caused by one more positive that only one of the methods detects.
    resolution = 1 / _compute_effective_positive_count(labels)
    # With few positives, the weaker method's AP is overestimated more, which biases the difference towards 0.
    correction = DIFFERENCE_BIAS_FACTOR * bias
    low = value - np.hypot(lower_margin, resolution) - max(correction, 0)
    high = value + np.hypot(upper_margin, resolution) - min(correction, 0)
    return Interval(value, *np.clip([low, high], -1, 1).tolist())


def _compute_margins_and_bias(value: float, resampled: np.ndarray) -> tuple[float, float, float]:
    """Return the distances from the resamples' mean to their 2.5th and 97.5th percentiles, and to `value`."""
    resampled = resampled[~np.isnan(resampled)]
    if not len(resampled):
        return np.nan, np.nan, np.nan
    low, high = np.percentile(resampled, [2.5, 97.5])
    mean = resampled.mean()
    return mean - low, high - mean, mean - value


def _compute_effective_positive_count(labels: np.ndarray) -> float:
    """Return the size of one sample whose mean has the same variance as the mean over classes."""
    positive_counts = (labels == 1).sum(axis=0)[find_measurable_classes(labels)]
    if not len(positive_counts):
        return np.nan
    return float(len(positive_counts) ** 2 / (1 / positive_counts).sum())
