"""Adapts a tagger's logits to a collection of unlabelled images.

A network computes new logits from features that compare an image with the collection (collection.py). It
assumes that the class occurs in the collection, so it would tag the highest-scoring images of an absent
class. A logistic gate for each class therefore decides how far its logits move to the network's.

The constants of both are in adaptation.json, and `python -m benchmarks.calibration` fits them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.calibration_features import ClassStatistics
from pipeline_lib.calibration.calibrator import CalibrationContext
from pipeline_lib.calibration.collection import SCORE_PARAMS, CollectionStatistics, ImageScores
from pipeline_lib.calibration.migration import apply_format_2_adaptation, is_format_2_adaptation
from pipeline_lib.calibration.mlp import compute_logits
from pipeline_lib.errors import InputError
from pipeline_lib.store.tensors import Tensors, read_constants

CONSTANTS_PATH = Path(__file__).with_suffix(".json")
MAX_ADAPTATION_IMAGES = 2000
FULL_WEIGHT_IMAGE_COUNT = 100  # a smaller collection changes the logits proportionally less


@dataclass(frozen=True)
class AdaptationCalibrator:
    """The calibrator that is fitted to unlabelled images.

    Attributes:
        tensors: The collection's statistics, the gates, a ridge head and a copy of the network. The keys are
            part of the file format.
    """

    tensors: Tensors

    @staticmethod
    def fit(
        batches: Iterable[tuple[Tensor, Features]], classes: ClassStatistics, head: Tensors
    ) -> AdaptationCalibrator:
        """Fit the calibrator to a collection.

        Args:
            batches: The first calibrator's logits [B, C] for each batch of encoded images, with the batch.
            classes: The statistics of the classes, including their competitors.
            head: The tensors of the classes' ridge scorer.

        Raises:
            InputError: `batches` is empty.
        """
        sample = _sample_images(ImageScores.compute(head, logits, features) for logits, features in batches)
        statistics, constants = CollectionStatistics.fit(sample, classes), read_constants(CONSTANTS_PATH)
        gate = compute_gate(constants, statistics.compute_class_features(sample))
        gate = gate * min(1, len(sample.logits) / FULL_WEIGHT_IMAGE_COUNT)
        return AdaptationCalibrator(statistics.tensors | head | constants | {"gate": gate})

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return the adapted logits [B, C]."""
        if is_format_2_adaptation(self.tensors):
            return apply_format_2_adaptation(self.tensors, logits, context)
        if "view_totals" in context.intermediates and context.scorers[0].params == SCORE_PARAMS:
            totals, top_regions = context.intermediates["view_totals"], context.intermediates["top_regions"]
            scores = ImageScores.from_views(self.tensors, logits, context.features, totals, top_regions)
        else:
            scores = ImageScores.compute(self.tensors, logits, context.features)
        inputs = CollectionStatistics(self.tensors).compute_image_features(scores)
        return logits + self.tensors["gate"] * (compute_logits(self.tensors, inputs) - logits)


def compute_gate(constants: Tensors, class_features: Tensor) -> Tensor:
    """Return the weight [C] of the adapted logits, from `class_features` [C, G]."""
    return (class_features @ constants["gate_weights"] + constants["gate_bias"]).sigmoid()


def _sample_images(batches: Iterable[ImageScores]) -> ImageScores:
    """Return a seeded uniform sample of at most `MAX_ADAPTATION_IMAGES` images, using bounded memory."""
    generator = torch.Generator().manual_seed(0)
    parts: list[ImageScores] = []
    priorities = torch.zeros(0)
    for batch in batches:
        parts.append(batch)
        priorities = torch.cat([priorities, torch.rand(len(batch.logits), generator=generator)])
        if len(priorities) > 2 * MAX_ADAPTATION_IMAGES:
            sample, priorities = _select_highest_priorities(parts, priorities)
            parts = [sample]
    if not parts:
        raise InputError("there are no images to adapt to")
    return _select_highest_priorities(parts, priorities)[0]


def _select_highest_priorities(parts: list[ImageScores], priorities: Tensor) -> tuple[ImageScores, Tensor]:
    """Return the `MAX_ADAPTATION_IMAGES` images with the highest priorities, in their original order."""
    rows = priorities.topk(min(MAX_ADAPTATION_IMAGES, len(priorities))).indices.sort().values
    scores = ImageScores(*(torch.cat(field) for field in zip(*parts, strict=True)))
    return scores.select(rows), priorities[rows]
