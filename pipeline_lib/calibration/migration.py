"""Applies the adaptation that taggers of format 2 store, so that they keep their probabilities."""

import torch
from torch import Tensor

from pipeline_lib.calibration.calibrator import CalibrationContext
from pipeline_lib.calibration.constraints import replace_columns
from pipeline_lib.store.tensors import Tensors

# Within a group: the weights of the input logits and of a linear discriminant.
GROUP_TEXT_WEIGHT = 0.7
GROUP_IMAGE_WEIGHT = 2.5


def is_format_2_adaptation(tensors: Tensors) -> bool:
    """Return whether `tensors` is the content of adaptation.safetensors in tagger format 2."""
    return "shift" in tensors


def apply_format_2_adaptation(tensors: Tensors, logits: Tensor, context: CalibrationContext) -> Tensor:
    """Return `logits` [B, C], raised by one linear head per class and redistributed within each group."""
    pooled = context.features.pooled
    head_scores = (pooled @ tensors["head"].T + tensors["offset"]).clamp(-0.3, 1.3)
    adapted = tensors["scale"] * logits + tensors["weight"] * head_scores + tensors["shift"]
    adapted = torch.maximum(adapted, logits)
    for members in context.groups:
        scores = pooled @ tensors["group_head"][members].T + tensors["group_bias"][members]
        image_term = GROUP_IMAGE_WEIGHT * tensors["group_trust"][members] * scores.log_softmax(1)
        posterior = (GROUP_TEXT_WEIGHT * logits[:, members] + image_term).log_softmax(1)
        presence = adapted[:, members].logsumexp(1, keepdim=True)
        adapted = replace_columns(adapted, members, presence + posterior)
    return adapted
