"""A ViT tower as a graph with int8 matrix products.

Activations are quantized dynamically, so an unusual image is never clipped. The calibration images only
equalize the channels' ranges beforehand.
"""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.backbones.models.image_towers import Tower
from pipeline_lib.backbones.models.transformer import Block
from pipeline_lib.backbones.onnx.int8_mlp import apply_int8_mlp_output
from pipeline_lib.backbones.onnx.quantization import (
    collect_statistics,
    multiply_deterministically,
    quantize_weights,
)
from pipeline_lib.backbones.onnx.token_merging import MIN_PATCH_COUNT, apply_blocks_with_merging
from pipeline_lib.backbones.onnx.tracer import MICROSOFT_DOMAIN, Graph, SymbolicTensor
from pipeline_lib.backbones.weights import Affine

SMOOTHING_STRENGTH = 0.6  # how much of the channels' range differences moves from activations to weights
PIXEL_ZERO_POINT = 128


def build_int8_vit(tower: Tower, size: int, *, merge_tokens: bool) -> Graph:
    statistics = collect_statistics(_CalibrationGraph(tower, size))
    return _Int8Graph(tower, size, statistics, merge_tokens=merge_tokens)


class _CalibrationGraph(Graph):
    @override
    def linear(self, x: SymbolicTensor, weight: Tensor, bias: Tensor) -> SymbolicTensor:
        self.add_statistics_output(x, [1])
        return super().linear(x, weight, bias)


class _Int8Graph(Graph):
    def __init__(self, tower: Tower, size: int, statistics: list[Tensor], *, merge_tokens: bool) -> None:
        self.statistics = iter(statistics)  # of each linear layer's input, in execution order
        self.merge_tokens = merge_tokens
        super().__init__(tower, size)

    @override
    def apply_blocks(self, x: SymbolicTensor, blocks: Sequence[Block], patch_count: int) -> SymbolicTensor:
        if self.merge_tokens and patch_count >= MIN_PATCH_COUNT:
            return apply_blocks_with_merging(x, blocks, patch_count)
        return super().apply_blocks(x, blocks, patch_count)

    @override
    def normalize_pixels(self, pixels: SymbolicTensor, mean: Tensor, std: Tensor) -> SymbolicTensor:
        """Add no nodes: `embed_patches` folds `mean` and `std` into its weights. Only the shape is valid."""
        self.pixel_mean, self.pixel_std = mean, std
        return SymbolicTensor(self, pixels.name, shape=(1, 3, self.size, self.size))

    @override
    def embed_patches(self, pixels: SymbolicTensor, kernel: Tensor, bias: Tensor | None) -> SymbolicTensor:
        """Multiply the graph's uint8 input directly, with the normalization folded into the weights."""
        patch_size = kernel.shape[-1]
        kernel = kernel / self.pixel_std
        pixel_offsets = (PIXEL_ZERO_POINT - self.pixel_mean).expand(kernel.shape[1:]).flatten()
        shift = multiply_deterministically(kernel.flatten(1), pixel_offsets)
        bias = shift if bias is None else bias + shift
        weight = kernel.permute(0, 2, 3, 1).flatten(1, 2)  # [width, pixels, colour channels]
        scale = quantize_weights(weight.flatten(1))[1] * 1.01  # a margin for a pair's two rounding errors
        # Error diffusion: each weight compensates for the previous one, as adjacent pixels are similar.
        sums = (weight / scale[:, None, None]).cumsum(1).round()
        quantized = sums.diff(dim=1, prepend=0 * sums[:, :1]).flatten(1).to(torch.int8)
        grid_size = self.size // patch_size
        view = self.add_node("Slice", self.input, [0, 0], [grid_size * patch_size] * 2, [1, 2])
        patches = view.reshape(grid_size, patch_size, grid_size, -1).permute(0, 2, 1, 3)
        patches = patches.reshape(1, grid_size**2, -1)
        inputs = patches, quantized.T, 1.0, scale, np.uint8(PIXEL_ZERO_POINT), None, bias
        return self.add_node("MatMulIntegerToFloat", *inputs, domain=MICROSOFT_DOMAIN)

    @override
    def apply_mlp(self, x: SymbolicTensor, fc1: Affine, fc2: Affine, gelu_variant: str) -> SymbolicTensor:
        hidden = self.linear(x, *fc1)
        return apply_int8_mlp_output(hidden, fc2, gelu_variant, next(self.statistics))

    @override
    def linear(self, x: SymbolicTensor, weight: Tensor, bias: Tensor) -> SymbolicTensor:
        statistics = next(self.statistics)
        low, high, mean = statistics.mean(0)
        if torch.equal(low, high):  # a single token, which varies only between images
            low, high = statistics[:, 0].aminmax(dim=0)
        ranges = (high - low).clamp_min(1e-3 * (high - low).mean())
        gains = weight.norm(dim=0).clamp_min(1e-6) ** (1 - SMOOTHING_STRENGTH) / ranges**SMOOTHING_STRENGTH
        quantized, scale = quantize_weights(weight / gains)
        smoothed = self._scale_and_shift(x, gains, -mean * gains)
        bias = bias + multiply_deterministically(weight, mean)
        inputs = smoothed, quantized.to(torch.int8).T, scale, None, bias
        return self.add_node("DynamicQuantizeMatMul", *inputs, domain=MICROSOFT_DOMAIN)

    @override
    def chunk(self, x: SymbolicTensor, count: int, dim: int) -> list[SymbolicTensor]:
        """Replace the fused QKV product by three products, which avoids copying their outputs."""
        if x.operator != "DynamicQuantizeMatMul":
            return super().chunk(x, count, dim)
        source, weight_name, scale_name, _, bias_name = self.nodes.pop().input
        quantized, input_scale, zero_point = self.add_multi_output_node(
            "DynamicQuantizeLinear", 3, SymbolicTensor(self, source)
        )
        weights, scales, biases = (
            np.split(self.constants.pop(name), count, -1) for name in (weight_name, scale_name, bias_name)
        )
        outputs = []
        for weight, scale, bias in zip(weights, scales, biases, strict=True):
            inputs = quantized, weight, input_scale, scale, zero_point, None, bias
            outputs.append(self.add_node("MatMulIntegerToFloat", *inputs, domain=MICROSOFT_DOMAIN))
        return outputs

    def _scale_and_shift(self, x: SymbolicTensor, gains: Tensor, shift: Tensor) -> SymbolicTensor:
        """Return x · gains + shift, folded into the preceding layer norm if `x` has no other consumer."""
        if x.operator != "LayerNormalization" or any(x.name in node.input for node in self.nodes):
            return x * gains + shift
        _, weight_name, bias_name = self.nodes[x.node_index].input
        self.constants[weight_name] = self.constants[weight_name] * gains.numpy()
        self.constants[bias_name] = self.constants[bias_name] * gains.numpy() + shift.numpy()
        return x
