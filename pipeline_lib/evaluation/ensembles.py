"""The papers' logit ensembles, with the members' scores normalized to a common scale."""

from collections.abc import Mapping, Sequence

import numpy as np


def compute_outside_weight(logits: np.ndarray) -> float:
    """Return the ensemble weight of an outside method: the inverse spread of its [images, classes] logits."""
    deviations = np.abs(logits - np.median(logits, 0))
    spread = np.median(deviations)
    if spread == 0:  # most scores are tied, as binary predictions are
        spread = deviations.mean()
    return 1 / float(spread) if spread else 1.0


def compute_ensemble_scores(
    members: Sequence[str], scores: Mapping[str, np.ndarray], weights: Mapping[str, float]
) -> np.ndarray:
    """Return the weighted sum of the scores of the methods `members`."""
    return np.asarray(sum(scores[member] * weights[member] for member in members))
