"""Estimates one class's precision and false negatives from a stratified random sample.

Images that already have a positive answer are tagged, and form a stratum that is known in full. Those with a
negative answer are neither tagged nor missed. The unanswered images form three strata: the tagged ones, the
most probable untagged ones, and the rest. Each is sampled without replacement, so its number of positives has
an exact (hypergeometric) interval. Predictions are frozen before the sample is drawn, so training on the
audit's own answers cannot bias it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN

ALPHA = 0.05  # the maximum probability that an interval excludes the true value
ROUND_SIZES = (12, 8, 4)  # images from each sampled stratum
MIN_NEAR_SIZE = 20  # the second stratum has twice as many images as the first, and at least this many


class Estimate(NamedTuple):
    """A point estimate and its 95% interval. `value` is None until each stratum has an answer."""

    value: float | None
    low: float
    high: float


class Stratum(NamedTuple):
    """The counts of one stratum. The field names are part of the public `AuditReport`."""

    photos: int  # in the stratum
    shown: int  # in the sample
    yes: int  # positive in the sample
    skipped: int  # unanswered in the sample

    def estimate_positives(self, alpha: float) -> Estimate:
        """Estimate the number of positives. A skipped image may be either, so it widens both ends."""
        size, sample_size = self.photos, self.shown
        if not sample_size:
            return Estimate(None if size else 0, 0, size)

        def is_large_enough(count: int) -> bool:
            return hypergeom.sf(self.yes - 1, size, count, sample_size) > alpha / 2

        def is_too_large(count: int) -> bool:
            return hypergeom.cdf(self.yes + self.skipped, size, count, sample_size) <= alpha / 2

        low = bisect_left(range(size + 1), True, key=is_large_enough)
        high = bisect_left(range(size + 1), True, key=is_too_large) - 1
        answered_count = sample_size - self.skipped
        if not answered_count:
            return Estimate(None, low, high)
        return Estimate(min(max(size * self.yes / answered_count, low), high), low, high)


class AuditReport(NamedTuple):
    """The strata of an audit, and the estimates computed from them."""

    tagged: Stratum  # tagged by the model, and unanswered when the audit began
    near: Stratum  # the most probable untagged images
    far: Stratum
    precision: Estimate | None  # over `tagged` and `confirmed` together; None if both are empty
    missed: Estimate  # the number of untagged images that show the class
    confirmed: Stratum  # tagged by a positive answer that preceded the audit


class Audit:
    """One class's frozen predictions, and the sample drawn from them so far.

    Args:
        rows: The images without an answer for the class.
        probabilities: The model's probability for each of `rows`.
        seed: Makes the sample repeatable.
        confirmed_rows: The images with a positive answer for the class.
        is_tagged: Whether the model tags each of `rows`. By default, the probability decides.
    """

    def __init__(
        self,
        rows: np.ndarray,
        probabilities: np.ndarray,
        seed: int | None = None,
        confirmed_rows: Sequence[int] | np.ndarray = (),
        is_tagged: np.ndarray | None = None,
    ) -> None:
        self._random = np.random.default_rng(seed)
        if is_tagged is None:
            is_tagged = probabilities >= DEFAULT_THRESHOLD
        ranked_rows = rows[np.lexsort((-probabilities, ~is_tagged))]
        tagged_count = int(is_tagged.sum())
        near_count = max(MIN_NEAR_SIZE, 2 * tagged_count)
        strata = np.split(ranked_rows, [tagged_count, tagged_count + near_count])
        self._strata = [self._random.permutation(stratum) for stratum in strata]
        self._confirmed_rows = np.asarray(confirmed_rows, dtype=int)
        self._sample_sizes = [0, 0, 0]
        self.sample: list[int] = []

    @staticmethod
    def from_labels(
        labels: np.ndarray, probabilities: np.ndarray, is_tagged: np.ndarray, seed: int | None
    ) -> Audit:
        """Start an audit from one class's label, probability and tag for every image."""
        rows = np.flatnonzero(labels == UNKNOWN)
        return Audit(rows, probabilities[rows], seed, np.flatnonzero(labels == POSITIVE), is_tagged[rows])

    def find_unanswered_rows(self, labels: np.ndarray) -> list[int]:
        """Return the sampled rows that are unknown in `labels`."""
        return [row for row in self.sample if labels[row] == UNKNOWN]

    def draw_round(self) -> None:
        """Add a round to the sample, shuffled so that its order does not reveal the predictions."""
        new_rows: list[int] = []
        target_size = 0
        for index, stratum in enumerate(self._strata):
            target_size += ROUND_SIZES[index]  # the next stratum makes up for an exhausted one
            rows = stratum[self._sample_sizes[index] :][: target_size - len(new_rows)].tolist()
            self._sample_sizes[index] += len(rows)
            new_rows += rows
        self.sample += self._random.permutation(new_rows).tolist()

    def compute_report(self, labels: np.ndarray) -> AuditReport:
        """Compute the estimates from `labels`, the class's current label for every row."""
        tagged, near, far = (
            _count_labels(labels[rows], sample_size)
            for rows, sample_size in zip(self._strata, self._sample_sizes, strict=True)
        )
        confirmed = _count_labels(labels[self._confirmed_rows], len(self._confirmed_rows))
        precision = None
        tagged_count = tagged.photos + confirmed.photos
        if tagged_count:
            # `confirmed` has no sampling error, so it takes no part of alpha.
            value, low, high = _add_estimates(
                tagged.estimate_positives(ALPHA), confirmed.estimate_positives(ALPHA)
            )
            fraction = None if value is None else value / tagged_count
            precision = Estimate(fraction, low / tagged_count, high / tagged_count)
        missed = _add_estimates(
            near.estimate_positives(ALPHA / 2), far.estimate_positives(ALPHA / 2)
        )  # Bonferroni
        return AuditReport(tagged, near, far, precision, missed, confirmed)


def _count_labels(labels: np.ndarray, sample_size: int) -> Stratum:
    """Summarize a stratum whose first `sample_size` labels are the sample."""
    sample = labels[:sample_size]
    return Stratum(len(labels), sample_size, int((sample == POSITIVE).sum()), int((sample == UNKNOWN).sum()))


def _add_estimates(first: Estimate, second: Estimate) -> Estimate:
    value = None if first.value is None or second.value is None else first.value + second.value
    return Estimate(value, first.low + second.low, first.high + second.high)
