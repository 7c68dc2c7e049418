"""A ResNet tower as a graph with int8 convolutions and statically quantized activations."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.backbones.models.image_towers import Tower
from pipeline_lib.backbones.onnx.quantization import collect_statistics, quantize_weights
from pipeline_lib.backbones.onnx.tracer import Graph, SymbolicTensor

RANGE_MARGIN = 1.1  # for images whose activations exceed those of the calibration images


def build_int8_resnet(tower: Tower, size: int) -> Graph:
    return _Int8Graph(tower, size, collect_statistics(_CalibrationGraph(tower, size), include_crops=True))


class _QuantizationPointGraph(Graph):
    """Decides which activations are quantized. ONNX Runtime runs an operator between two of them in int8."""

    # The stem ends at the first pool. Quantizing it would lose more accuracy than all other layers together.
    past_stem = False

    def quantize_activation(self, x: SymbolicTensor) -> SymbolicTensor:
        raise NotImplementedError

    @override
    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> SymbolicTensor:
        if operator == "Add" and inputs[0].operator == "Conv":  # a residual connection
            inputs = tuple(self.quantize_activation(x) if x.operator == "Conv" else x for x in inputs)
        output = super().add_node(operator, *inputs, **attributes)
        if operator == "AveragePool":
            self.past_stem = True
        if self.past_stem and operator in ("Relu", "AveragePool"):
            return self.quantize_activation(output)
        return output


class _CalibrationGraph(_QuantizationPointGraph):
    @override
    def quantize_activation(self, x: SymbolicTensor) -> SymbolicTensor:
        self.add_statistics_output(x, [2, 3])
        return x


class _Int8Graph(_QuantizationPointGraph):
    def __init__(self, tower: Tower, size: int, statistics: list[Tensor]) -> None:
        self.statistics = iter(statistics)  # in the order in which `_CalibrationGraph` added them
        # Of each quantized activation, by its name:
        self.activation_scales: dict[str, float] = {}
        self.channel_means: dict[str, Tensor] = {}
        super().__init__(tower, size)

    @override
    def quantize_activation(self, x: SymbolicTensor) -> SymbolicTensor:
        minima, maxima, means = next(self.statistics).unbind(1)
        low = RANGE_MARGIN * min(0, minima.min().item())
        high = RANGE_MARGIN * max(1e-6, maxima.max().item())
        scale = (high - low) / 255
        zero_point = np.uint8(round(-low / scale))
        quantized = self.add_node("QuantizeLinear", x, scale, zero_point)
        x = self.add_node("DequantizeLinear", quantized, scale, zero_point)
        self.activation_scales[x.name] = scale
        self.channel_means[x.name] = means.mean(0)
        return x

    @override
    def avg_pool2d(self, x: SymbolicTensor, kernel_size: int) -> SymbolicTensor:
        """Pool with a depthwise convolution, which ONNX Runtime runs several times faster."""
        if not self.past_stem:
            return super().avg_pool2d(x, kernel_size)
        channel_count = len(self.channel_means[x.name])
        kernel = torch.ones(channel_count, 1, kernel_size, kernel_size)
        weight = self._add_weight(kernel, torch.full([channel_count], kernel_size**-2.0))
        pooled = self.add_node("Conv", x, weight, strides=[kernel_size] * 2, group=channel_count)
        return self.quantize_activation(pooled)

    @override
    def conv2d(self, x: SymbolicTensor, weight: Any, bias: Any, **options: int) -> SymbolicTensor:
        if not self.past_stem:
            return super().conv2d(x, weight, bias, **options)
        input_scale = self.activation_scales[x.name]
        weight = weight.permute(0, 2, 3, 1)  # channels last, the order in which the runtime pairs weights
        # The bias of a channel with near-zero weights must still fit in int32.
        quantized, scale = quantize_weights(weight.flatten(1), min_scale=bias.abs() / input_scale / 2**28)
        quantized = quantized.view(weight.shape)
        weight_error = weight - quantized * scale[:, None, None, None]
        bias = bias + (weight_error * self.channel_means[x.name]).flatten(1).sum(1)
        bias_scale = scale * input_scale
        bias = self.add_node("DequantizeLinear", (bias / bias_scale).round().int(), bias_scale, axis=0)
        return super().conv2d(x, self._add_weight(quantized.permute(0, 3, 1, 2), scale), bias, **options)

    def _add_weight(self, quantized: Tensor, scale: Tensor) -> SymbolicTensor:
        zero_points = torch.zeros(len(scale), dtype=torch.int8)
        return self.add_node("DequantizeLinear", quantized.to(torch.int8), scale, zero_points, axis=0)
