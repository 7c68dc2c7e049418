"""Chooses thresholds for a precision, a recall or the best F1, from out-of-fold probabilities.

Most classes have too few positives for a threshold of their own. So a hierarchical Platt scaling first puts
all classes on a common scale, and the candidate thresholds are equal steps on that scale.

Shapes: N images, C classes, K candidates.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, expit, logit

from pipeline_lib.calibration.optimization import minimize_loss
from pipeline_lib.calibration.threshold_goal import ThresholdGoal
from pipeline_lib.calibration.thresholds import DEFAULT_THRESHOLD, TagRule
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

CANDIDATE_LOGITS = np.linspace(10, -10, 401)  # on the common scale, from the fewest tags to the most
MIN_PROBABILITY = 1e-7  # keeps logits finite
# The prior standard deviations of the Platt scaling: the part that all classes share, and each class's own.
SHARED_LOG_SLOPE_STD, SHARED_BIAS_STD = 0.5, 1
CLASS_LOG_SLOPE_STD, CLASS_BIAS_STD = 0.15, 0.4
# A count of true positives mixes the labels with the scaled probabilities, which have this weight.
# That smooths the curves, so that a few images do not decide a threshold.
SMOOTHING_WEIGHT = 0.3
# A goal is confirmed if, at this confidence, the error rate is at most MAX_ERROR_RATIO times the allowed one.
# The confidence is high because the threshold is the best of many candidates.
CONFIDENCE, MAX_ERROR_RATIO = 0.995, 1.5
MIN_ERROR_RATIO = 0.5  # the safety margin never lowers the error rate below this multiple of the allowed one
# A tag's scaled probability is at least this fraction of a precision goal. Otherwise a tagger that already
# finds every positive would add false tags until its precision fell to the goal.
MIN_PRECISION_FRACTION = 0.2
MIN_F1_PROBABILITY = 0.05


class ThresholdSelection(NamedTuple):
    """The result of `select_thresholds`."""

    thresholds: np.ndarray  # [C]
    is_reachable: np.ndarray  # [C]: whether the class meets the goal at any threshold
    is_confirmed: bool  # whether the labels show that all tags together meet the goal


class _Counts(NamedTuple):
    """The smoothed counts at each candidate: [K, C] for all classes, or [K] for one class or their sum."""

    tags: np.ndarray
    true_positives: np.ndarray
    positives: np.ndarray

    def select_class(self, index: int) -> _Counts:
        return _Counts(*(counts[:, index] for counts in self))

    def sum_classes(self) -> _Counts:
        return _Counts(*(counts.sum(axis=-1) for counts in self))

    def get_trial_counts(self, goal: ThresholdGoal) -> np.ndarray:
        """Return the denominator of the goal's metric."""
        return self.tags if goal.metric == "precision" else self.positives

    def meets_goal(self, goal: ThresholdGoal, error_ratio: float = 1) -> np.ndarray:
        """Return where the error rate is at most `error_ratio` times the one that `goal` allows."""
        trial_counts = self.get_trial_counts(goal)
        max_error_counts = error_ratio * (1 - goal.minimum) * trial_counts
        return (trial_counts > 0) & (trial_counts - self.true_positives <= max_error_counts)

    def confirms_goal(self, goal: ThresholdGoal) -> np.ndarray:
        """Return where the goal is met, and the Clopper-Pearson lower bound is close to it."""
        error_counts = self.get_trial_counts(goal) - self.true_positives
        lower_bounds = betaincinv(self.true_positives, error_counts + 1, 1 - CONFIDENCE)
        return self.meets_goal(goal) & (1 - lower_bounds <= MAX_ERROR_RATIO * (1 - goal.minimum))


def select_thresholds(
    vocabulary: Vocabulary, probabilities: np.ndarray, labels: np.ndarray, goal: ThresholdGoal
) -> ThresholdSelection:
    """Choose a threshold for every class. A class without labels gets the one that the others share.

    Args:
        vocabulary: The classes.
        probabilities: [N, C], each row from a model that was not trained on its image.
        labels: [N, C] of POSITIVE, NEGATIVE or UNKNOWN.
        goal: What to choose the thresholds for.
    """
    logits = logit(probabilities.astype(float).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    slopes, biases = fit_platt_scaling(logits, labels)
    candidates = expit((CANDIDATE_LOGITS[:, None] - biases) / slopes).astype(np.float32)  # [K, C]
    _limit_exclusive_classes(vocabulary, candidates, goal)
    is_positive, scaled_probabilities = labels == POSITIVE, expit(slopes * logits + biases)
    targets = (1 - SMOOTHING_WEIGHT) * is_positive + SMOOTHING_WEIGHT * scaled_probabilities
    counts = _count_tags(vocabulary, probabilities, labels != UNKNOWN, targets, candidates)

    class_indices, has_positives = np.arange(len(vocabulary)), is_positive.any(axis=0)
    if goal.metric == "f1":
        choices = _choose_for_f1(counts, has_positives)
        return ThresholdSelection(candidates[choices, class_indices], has_positives, is_confirmed=True)

    choices = np.full(len(vocabulary), _choose_for_all_classes(counts.sum_classes(), goal))
    if goal.per_class:
        for index in np.flatnonzero(has_positives).tolist():
            choices[index] = _choose_for_class(counts.select_class(index), goal)
    chosen_counts = _Counts(*(values[choices, class_indices] for values in counts)).sum_classes()
    return ThresholdSelection(
        thresholds=candidates[choices, class_indices],
        is_reachable=counts.meets_goal(goal).any(axis=0) & has_positives,
        is_confirmed=bool(chosen_counts.confirms_goal(goal)),
    )


def fit_platt_scaling(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the MAP slopes [C] and biases [C], for labels ~ sigmoid(slope · logit + bias).

    Each is the sum of a shared term and the class's own, so a class with few labels stays near the others.
    """
    is_known, is_positive = labels != UNKNOWN, labels == POSITIVE
    class_count = labels.shape[1]
    stds = np.array(  # [2, 1 + C]: the log slopes and the biases, each with the shared term first
        [
            [SHARED_LOG_SLOPE_STD] + [CLASS_LOG_SLOPE_STD] * class_count,
            [SHARED_BIAS_STD] + [CLASS_BIAS_STD] * class_count,
        ]
    )

    def compute_slopes_and_biases(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = stds * coefficients.reshape(stds.shape)
        log_slopes, biases = terms[:, :1] + terms[:, 1:]
        return np.exp(log_slopes), biases

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, biases = compute_slopes_and_biases(coefficients)
        scaled_logits = slopes * logits + biases
        loss = ((np.logaddexp(0, scaled_logits) - is_positive * scaled_logits) * is_known).sum()
        residuals = (expit(scaled_logits) - is_positive) * is_known
        class_gradients = np.stack([(residuals * logits).sum(axis=0) * slopes, residuals.sum(axis=0)])
        gradients = stds * np.hstack([class_gradients.sum(axis=1, keepdims=True), class_gradients])
        return loss + coefficients @ coefficients / 2, gradients.ravel() + coefficients

    solution = minimize_loss(compute_loss_and_gradient, stds.size, 1e-6)
    return compute_slopes_and_biases(solution)


def _limit_exclusive_classes(vocabulary: Vocabulary, candidates: np.ndarray, goal: ThresholdGoal) -> None:
    """Limit `candidates` [K, C] in place, so that only a recall goal can tag mutually exclusive classes."""
    if goal.metric == "recall":
        return
    for index in range(len(vocabulary)):
        implied_indices = [index, *vocabulary.get_ancestors(index)]
        if any(_is_exclusive(vocabulary, implied) for implied in implied_indices):
            candidates[:, index] = np.maximum(candidates[:, index], DEFAULT_THRESHOLD)
        if goal.metric == "f1" and vocabulary.is_in_exactly_one_group(index):
            candidates[:, index] = DEFAULT_THRESHOLD  # which selects the most probable class


def _is_exclusive(vocabulary: Vocabulary, index: int) -> bool:
    return bool(vocabulary.get_exclusive_siblings(index)) or vocabulary.get_opposite(index) is not None


def _count_tags(
    vocabulary: Vocabulary,
    probabilities: np.ndarray,
    is_known: np.ndarray,
    targets: np.ndarray,
    candidates: np.ndarray,
) -> _Counts:
    """Apply each row of `candidates` as `wordsight tag` would, and count the tags that have a label."""
    targets = targets * is_known
    tags, true_positives = np.zeros(candidates.shape), np.zeros(candidates.shape)
    for row, thresholds in enumerate(candidates):
        is_tagged = TagRule(vocabulary, thresholds).select_tag_mask(probabilities) & is_known
        tags[row] = is_tagged.sum(axis=0)
        true_positives[row] = np.einsum("nc,nc->c", targets, is_tagged)
    return _Counts(tags, true_positives, np.broadcast_to(targets.sum(axis=0), candidates.shape))


def _choose_for_f1(counts: _Counts, has_positives: np.ndarray) -> np.ndarray:
    """Return each class's candidate. For calibrated probabilities, the best threshold is half the best F1."""
    best_f1 = (2 * counts.true_positives / np.maximum(counts.tags + counts.positives, 1)).max(axis=0)
    probabilities = np.where(has_positives, np.maximum(best_f1 / 2, MIN_F1_PROBABILITY), DEFAULT_THRESHOLD)
    return np.array([_find_candidate(probability) for probability in probabilities])


def _choose_for_all_classes(counts: _Counts, goal: ThresholdGoal) -> int:
    """Return the candidate that meets the goal with a safety margin, or without one if none confirms it."""
    is_confirmed = counts.confirms_goal(goal)
    if not is_confirmed.any():
        return _choose_best(counts, counts.meets_goal(goal), goal)
    return _choose_best(counts, is_confirmed | counts.meets_goal(goal, MIN_ERROR_RATIO), goal)


def _choose_for_class(counts: _Counts, goal: ThresholdGoal) -> int:
    """Return a class's candidate. A tag whose scaled probability reaches a precision goal is always kept."""
    choice = _choose_best(counts, counts.meets_goal(goal), goal)
    return max(choice, _find_candidate(goal.minimum)) if goal.metric == "precision" else choice


def _choose_best(counts: _Counts, is_allowed: np.ndarray, goal: ThresholdGoal) -> int:
    """Return the allowed candidate with the most tags, or for a recall goal, with the fewest."""
    if goal.metric == "precision":
        last_candidate = _find_candidate(MIN_PRECISION_FRACTION * goal.minimum)
        allowed = np.flatnonzero(is_allowed[: last_candidate + 1])
        if not len(allowed):
            return _find_candidate(goal.minimum)
        best = allowed[-1]
    else:
        allowed = np.flatnonzero(is_allowed)
        if not len(allowed):
            return len(CANDIDATE_LOGITS) - 1
        best = allowed[0]
    ties = allowed[counts.tags[allowed] == counts.tags[best]]
    return int(ties[len(ties) // 2])  # halfway between the last tagged image and the first untagged one


def _find_candidate(scaled_probability: float) -> int:
    return int(np.abs(CANDIDATE_LOGITS - logit(scaled_probability)).argmin())
