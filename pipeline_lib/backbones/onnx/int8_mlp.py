"""The activation and the second layer of a ViT's MLP in an int8 graph."""

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.backbones.models.transformer import apply_gelu
from pipeline_lib.backbones.onnx.quantization import multiply_deterministically, quantize_weights
from pipeline_lib.backbones.onnx.tracer import MICROSOFT_DOMAIN, SymbolicTensor
from pipeline_lib.backbones.weights import Affine

GELU_MAX_NEGATIVE = 0.17  # no GELU variant goes further below zero
ACTIVE_THRESHOLD = -0.5  # a sparse layer skips the neurons whose input is below this on every token
MAX_ACTIVE_FRACTION = 0.55  # of the neurons of a sparse layer
MIN_MEDIAN_PEAK = 1.0  # of the active neurons of a sparse layer


def apply_int8_mlp_output(
    hidden: SymbolicTensor, fc2: Affine, gelu_variant: str, statistics: Tensor
) -> SymbolicTensor:
    """Apply GELU and `fc2` to `hidden`, given the `statistics` [views, 3, neurons] of the input of `fc2`."""
    graph = hidden.graph
    minima, maxima, means = statistics.unbind(1)
    if _is_sparse(minima, maxima):
        # Any two neurons can become adjacent, so 7-bit activations keep a pair's sum within 16 bits.
        level_count = 128
        weight_scale = fc2.weight.abs().amax(1).clamp_min(1e-20) / 127
        quantized_weight = (fc2.weight / weight_scale[:, None]).round()
        hidden, neurons = _select_active_neurons(hidden)
        weight: SymbolicTensor | Tensor = graph.add_node("Gather", quantized_weight.to(torch.int8).T, neurons)
    else:
        level_count = 256
        quantized_weight, weight_scale = quantize_weights(fc2.weight)
        weight = quantized_weight.to(torch.int8).T
    weight_error = fc2.weight - quantized_weight * weight_scale[:, None]
    bias = fc2.bias + multiply_deterministically(weight_error, means.mean(0))  # cancels the mean error
    quantized, token_scales, zero_point = _quantize_per_token(apply_gelu(hidden, gelu_variant), level_count)
    product = graph.add_node(
        "MatMulIntegerToFloat", quantized, weight, 1.0, weight_scale, zero_point, domain=MICROSOFT_DOMAIN
    )
    return product * token_scales + bias


def _is_sparse(minima: Tensor, maxima: Tensor) -> bool:
    """Return whether few neurons are active, and so strongly that the others' outputs are negligible."""
    if torch.equal(minima, maxima):  # the layer sees a single token
        return False
    peaks = maxima[maxima > 0]
    return len(peaks) < MAX_ACTIVE_FRACTION * maxima.numel() and bool(peaks.median() > MIN_MEDIAN_PEAK)


def _select_active_neurons(hidden: SymbolicTensor) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return the active neurons' columns [1, tokens, K] of `hidden`, and their indices [K].

    In SigLIP2's last blocks a neuron represents a concept, and an image activates about a third of them.
    """
    add_node = hidden.graph.add_node
    # A product and GatherElements replace ReduceMax and Gather, which are 3 to 15 times slower on these axes.
    ones = add_node("Expand", 1.0, add_node("Shape", hidden, end=2))
    sums = (ones @ hidden.clamp(ACTIVE_THRESHOLD)).reshape(-1)
    inactive_sum = ones.sum(1, keepdim=False) * ACTIVE_THRESHOLD + 1e-3
    threshold = add_node("Min", inactive_sum, sums.amax(0, keepdim=True))  # selects at least one neuron
    neurons = add_node("NonZero", add_node("GreaterOrEqual", sums, threshold)).reshape(-1)
    shape = add_node("Concat", add_node("Shape", hidden, end=2), add_node("Shape", neurons), axis=0)
    indices = add_node("Expand", neurons.to(torch.int32), shape)
    return add_node("GatherElements", hidden, indices, axis=2), neurons


def _quantize_per_token(
    x: SymbolicTensor, level_count: int
) -> tuple[SymbolicTensor, SymbolicTensor, np.uint8]:
    """Return `x` in uint8, each token's scale, and the zero point.

    One scale for all tokens would be too coarse: a few reach 1,800 while most stay under 20.
    """
    add_node = x.graph.add_node
    zero_point = level_count // 16
    positive_scales = x.amax(2, keepdim=True) * (1 / (level_count - 1 - zero_point))
    scales = add_node("Max", positive_scales, GELU_MAX_NEGATIVE / zero_point)
    flat_scales = scales.reshape(-1)
    zero_points = add_node("Expand", np.uint8(zero_point), add_node("Shape", flat_scales))
    return add_node("QuantizeLinear", x, flat_scales, zero_points), scales, np.uint8(zero_point)
