"""The calibrator of a fusion of methods: a weighted sum of their scores, which preserves their ranking.

A class's *normalized score* is its score minus its baseline, divided by a power of its prompt margin. The
baseline is the median score on the reference images (reference_images.py). The prompt margin is how far the
class's own prompt scores above other text. Normalized scores are comparable across classes, so one
threshold and one slope serve for 1 class or for 1,000.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.calibrator import CalibrationContext
from pipeline_lib.methods.scorer import PROMPT_MARGIN_EXPONENT, Scorer
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.settings import Settings
from pipeline_lib.store.tensors import Tensors

log = logging.getLogger(__name__)

# Fitted on labelled images.
CONSTANTS_BY_BACKBONE = {
    "RN50": {"threshold": 1.0, "slope": 6, "common": 0.75},
    "ViT-B-16-SigLIP2": {"threshold": 1.25, "slope": 4.5, "common": 0},
}
TEXT_BATCH_SIZE = 256
CONCEPT_STRIDE = 4  # every fourth reference concept estimates a class's score on other text


class LinearCalibrationParams(Settings):
    """`tagger.calibration` in params.yaml. A null selects the backbone's constant."""

    threshold: PositiveFloat | None = None  # the normalized score at which the probability is 0.5
    slope: PositiveFloat | None = None  # logits per unit of normalized score
    common: float | None = Field(None, ge=0, le=1)  # interpolates each baseline towards the classes' mean

    @property
    def overrides(self) -> dict[str, float]:
        """The values that the user has set."""
        return self.model_dump(exclude_none=True)

    def resolve_constants(self, backbone: str) -> dict[str, float]:
        """Return the constants of the fitted backbone that is closest to `backbone`, with `overrides`."""
        closest = "ViT-B-16-SigLIP2" if "siglip" in backbone.lower() else "RN50"
        if backbone != closest and self.threshold is None:
            log.warning(
                f"These methods have no calibration for {backbone}, so their tags use that of {closest}. "
                "The mAP is not affected. For better tags, set tagger.methods to [ridge], or provide labels"
            )
        return CONSTANTS_BY_BACKBONE[closest] | self.overrides


@dataclass(frozen=True)
class LinearCalibrator:
    """The first calibrator of a tagger with any methods.

    Attributes:
        tensors: `weights` [methods, C] and `bias` [C].
    """

    tensors: Tensors

    @staticmethod
    def fit(
        data: TrainingData,
        scorers: Sequence[Scorer],
        weights: Tensor,
        reference: Features,
        params: LinearCalibrationParams,
    ) -> LinearCalibrator:
        """Fit the calibrator without labels.

        Args:
            data: The data that the scorers were learned from.
            scorers: The methods to fuse.
            weights: Their relative weights [methods].
            reference: The result of `encode_reference_images`.
            params: The user's overrides of the constants.
        """
        constants = params.resolve_constants(data.backbone)
        weights = weights[:, None] / weights.sum()
        method_scores = torch.stack([scorer.compute_totals(reference) for scorer in scorers], 1)
        method_margins = torch.stack([_compute_prompt_margins(data, scorer) for scorer in scorers])
        scale, shift = compute_normalization(
            (method_scores * weights).sum(1), (method_margins * weights).sum(0), constants["common"]
        )
        slope, threshold = constants["slope"], constants["threshold"]
        return LinearCalibrator({"weights": slope * scale * weights, "bias": slope * (shift - threshold)})

    @property
    def weights(self) -> Tensor:
        """The weights [methods, C] of the methods' scores, in logits and in heat maps."""
        return self.tensors["weights"]

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return the logits [B, C] of the fused methods. This calibrator is first, so `logits` is empty."""
        scores = []
        for scorer in context.scorers:
            cached = context.cached_scores.get(scorer.method)
            scores.append(scorer.compute_totals(context.features) if cached is None else cached)
        return (torch.stack(scores, 1) * self.weights).sum(1) + self.tensors["bias"]


def compute_median_deviation(scores: Tensor) -> Tensor:
    """Return the median absolute deviation of `scores` [N, C] from their class's median, as a scalar."""
    return (scores - scores.median(0).values).abs().median().clamp_min(1e-9)


def compute_normalization(reference: Tensor, margins: Tensor, common: float) -> tuple[Tensor, Tensor]:
    """Return the scale [C] and the shift [C] that turn scores into normalized scores.

    Args:
        reference: The scores [N, C] of the reference images.
        margins: The prompt margins [C].
        common: How far each class's baseline is interpolated towards the mean baseline, from 0 to 1.
    """
    scale = margins.clamp_min(margins.abs().median() / 4 + 1e-9) ** -PROMPT_MARGIN_EXPONENT
    scale = scale / compute_median_deviation(reference) ** (1 - PROMPT_MARGIN_EXPONENT)  # cancels the unit
    # The ranking loss raises the score of a frequent class ("person") on every image. That offset is a
    # learned prior, and `common` keeps the baseline from removing all of it.
    baselines = reference.median(0).values
    return scale, -scale * baselines.lerp(baselines.mean(), common)


def _compute_prompt_margins(data: TrainingData, scorer: Scorer) -> Tensor:
    """Return how much higher each class scores on its own prompt than on the reference concepts [C]."""
    own_scores = [
        scores.diagonal(TEXT_BATCH_SIZE * index).clone()  # a view would keep the whole batch in memory
        for index, scores in enumerate(_score_texts(scorer, data.class_embeddings.prompts))
    ]
    concept_scores = list(_score_texts(scorer, data.reference_embeddings.vectors[::CONCEPT_STRIDE]))
    return torch.cat(own_scores) - torch.cat(concept_scores).mean(0)


def _score_texts(scorer: Scorer, vectors: Tensor) -> Iterator[Tensor]:
    """Yield batches of scores [B, C], treating each text embedding as an image with one region."""
    for batch in vectors.split(TEXT_BATCH_SIZE):
        yield scorer.compute_totals(Features.from_vectors(batch, batch[:, None]))
