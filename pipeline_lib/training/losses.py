"""The loss functions that the methods share."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN

ASYMMETRIC_MARGIN = 0.05  # negatives below this probability have no loss

LossName = Literal["ranking", "cross_entropy"]


class RankingParams(Settings):
    """A method's `ranking` section in params.yaml."""

    scale: PositiveFloat
    margin: NonNegativeFloat  # m in TAI++ Eq. 3
    # The loss is invariant to a vector that is added to every class, so that component is arbitrary.
    # With `centre`, the method removes it from the learned class vectors.
    centre: bool


def ranking_loss(
    similarity: Tensor, positive: Tensor, ranking: RankingParams, negative: Tensor | None = None
) -> Tensor:
    """Return the pairwise ranking loss of TAI++ Eq. 3, averaged over the batch.

    Args:
        similarity: The similarities [B, C] of examples and classes.
        positive: A mask [B, C] of the positive labels.
        ranking: The scale and the margin.
        negative: A mask [B, C] of the negative labels. By default, all that are not positive.
    """
    if negative is None:
        negative = ~positive
    scores = ranking.scale * similarity
    # One row [C] for each positive label, instead of all B × C × C pairs.
    rows, columns = positive.nonzero(as_tuple=True)
    violations = (ranking.margin - scores[rows, columns, None] + scores[rows]).relu()
    return (violations * negative[rows]).sum() / len(scores)


def label_loss(
    name: LossName, similarity: Tensor, positive: Tensor, ranking: RankingParams, tau: float
) -> Tensor:
    """Return either loss of TAI++ Table 6. Cross-entropy divides its target among a row's positives."""
    if name == "ranking":
        return ranking_loss(similarity, positive, ranking)
    return cross_entropy(similarity / tau, positive / positive.sum(1, keepdim=True).clamp_min(1))


def contrastive_loss(
    name: LossName, visual: Tensor, text: Tensor, ranking: RankingParams, tau: float
) -> Tensor:
    """Return TAI++'s L_vtc, the symmetric loss that pairs each class's visual and text prompts [C, D]."""
    similarity = visual @ text.T
    same_class = torch.eye(len(visual), dtype=torch.bool, device=visual.device)
    visual_to_text = label_loss(name, similarity, same_class, ranking, tau)
    text_to_visual = label_loss(name, similarity.T, same_class, ranking, tau)
    return (visual_to_text + text_to_visual) / 2


def asymmetric_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the asymmetric loss with DualCoOp's settings (γ⁺ = 1, γ⁻ = 2), averaged over the batch.

    Args:
        logits: [B, C].
        labels: [B, C]. Unknown labels (-1) are ignored.
    """
    probabilities = logits.sigmoid()
    shifted = (probabilities - ASYMMETRIC_MARGIN).clamp_min(0)
    positive = (1 - probabilities) * logsigmoid(logits) * (labels == POSITIVE)
    negative = shifted**2 * (-shifted).log1p() * (labels == NEGATIVE)
    return -(positive + negative).sum() / len(logits)


def compute_prior_logits(labels: Tensor) -> Tensor:
    """Return the logit [C] of each class's positive rate in `labels` [N, C], smoothed to be finite."""
    return (((labels == POSITIVE).sum(0) + 0.5) / ((labels != UNKNOWN).sum(0) + 1)).logit()


def find_best_shift(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the scalar that minimizes the asymmetric loss when added to `logits` [B, C], by grid search."""
    logits = logits.detach()
    shifts = torch.arange(-8, 2, 0.25, device=logits.device) - logits.mean()
    losses = torch.stack([asymmetric_loss(logits + shift, labels) for shift in shifts])
    return shifts[losses.argmin()]
