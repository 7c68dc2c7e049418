"""The interface that all calibrators share.

A tagger computes its logits by applying a list of calibrators in this order. Steps 2, 4 and 6 are optional.

1. `MlpCalibrator` (mlp.py) or `LinearCalibrator` (linear.py) computes logits from the methods' scores.
2. `AdaptationCalibrator` (adaptation.py) adjusts them to a collection of unlabelled images.
3. `NegationCalibrator` (constraints.py) derives each negated class from its positive class. The earlier steps
   have the columns of `Vocabulary.positive`.
4. `AddedClassCalibrator` appends the logits of the classes that were added after the build.
5. `ClassConstraints` (constraints.py) sharpens the logits within each group of mutually exclusive classes.
6. `ProbeCalibrator` adds the correction that was learned from labels.

`ClassConstraints.compute_probabilities` then converts the logits, and `TagRule` (thresholds.py) selects tags.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.device import acquire_device_lock, get_device
from pipeline_lib.device_memory import BatchSizer, get_device_copy
from pipeline_lib.methods.scorer import Scorer


@dataclass(frozen=True)
class CalibrationContext:
    """The inputs of a calibrator other than the logits.

    Attributes:
        features: A batch of B encoded images.
        scorers: The tagger's methods.
        groups: The class indices of each group of mutually exclusive classes.
        cached_scores: Scores [B, C] of `features` that are already computed, by method name.
        intermediates: Results that a calibrator leaves for later ones, by name.
    """

    features: Features
    scorers: Sequence[Scorer]
    groups: Sequence[Tensor] = ()
    cached_scores: Mapping[str, Tensor] = field(default_factory=dict)
    intermediates: dict[str, Tensor] = field(default_factory=dict)


class Calibrator(Protocol):
    """One step from image features to logits. An image's result must not depend on the rest of its batch.

    On a GPU, a copy with all tensors on the device runs, so new tensors must follow the inputs' device.
    """

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return new logits [B, C] without modifying `logits`.

        Args:
            logits: The previous calibrator's output. The first calibrator receives no columns: [B, 0].
            context: The images that the logits belong to.
        """
        ...


def apply_calibrators(calibrators: Sequence[Calibrator], context: CalibrationContext) -> Tensor:
    """Apply `calibrators` in order and return the logits [B, C], on the device of `context.features`."""
    device, features = get_device(), context.features
    if device.type == "cpu":
        return _chain_calibrators(calibrators, context)

    def calibrate_rows(rows: slice) -> Tensor:
        device_context = CalibrationContext(
            features[rows].to(device),
            context.scorers,
            [get_device_copy(members, device) for members in context.groups],
            {name: scores[rows].to(device) for name, scores in context.cached_scores.items()},
        )
        copies = [get_device_copy(calibrator, device) for calibrator in calibrators]
        return _chain_calibrators(copies, device_context).to(features.device)

    sizer = BatchSizer(features.get_batch_size(device))
    with acquire_device_lock():
        return torch.cat(sizer.map_batches(calibrate_rows, len(features)))


def _chain_calibrators(calibrators: Sequence[Calibrator], context: CalibrationContext) -> Tensor:
    logits = context.features.pooled[:, :0]
    for calibrator in calibrators:
        logits = calibrator.calibrate(logits, context)
    return logits


@dataclass(frozen=True)
class AddedClassCalibrator:
    """Appends the logits of further classes, which another tagger computes."""

    compute_logits: Callable[[Features], Tensor]

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        return torch.cat([logits, self.compute_logits(context.features)], 1)


@dataclass(frozen=True)
class ProbeCalibrator:
    """Adds the scores of a probe that was fitted to labels (methods/probe.py)."""

    probe: Scorer

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        return logits + self.probe.compute_totals(context.features)
