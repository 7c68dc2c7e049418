"""Int8 quantization of a language model's linear layers. With VNNI, int8 is twice as fast as bf16.

Weights have one scale per output channel and inputs one per token, so a row does not depend on its batch.
A few input channels are outliers that would leave the others no precision, so each channel's magnitude is
partly moved into the weights (Xiao et al. 2023, SmoothQuant), as measured on one calibration sample.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def has_fast_int8() -> bool:
    """Return whether the CPU has VNNI. Without it, int8 products are slow and their sums can saturate."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, input_magnitudes: Tensor) -> None:
        super().__init__()
        weight = linear.weight.to(torch.float32, copy=True)  # [outputs, inputs]
        self.smoothing_factors = input_magnitudes.clamp(min=input_magnitudes.median().item() + 1e-6).rsqrt()
        weight /= self.smoothing_factors
        self.scales = _compute_row_absmax(weight)[:, 0] / 127
        quantized = weight.div_(self.scales[:, None]).round_().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized, [128, linear.in_features])
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2) * self.smoothing_factors
        scales = _compute_row_absmax(rows) / 127
        unsigned = rows.div_(scales).add_(128.5).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(
            unsigned,
            1.0,
            128,
            self.packed_weight,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            x.dtype,
            "none",
            [],
            "",
        ).mul_(scales.to(x.dtype))
        return (y if self.bias is None else y + self.bias).unflatten(0, x.shape[:-1])


def quantize_linear_layers(model: nn.Module, run_sample: Callable[[], object]) -> None:
    """Replace the linear layers that `run_sample` uses. The sample runs at the model's own precision."""
    magnitudes: dict[nn.Module, Tensor] = {}

    def record_magnitudes(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, -2).float()
        if len(tokens) > 1:
            tokens = tokens[1:]  # the first token's activations are not representative
        magnitudes[layer] = tokens.abs().amax(0)

    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    hooks = [layer.register_forward_pre_hook(record_magnitudes) for layer in layers.values()]
    run_sample()
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        if layer in magnitudes:
            model.set_submodule(name, Int8Linear(layer, magnitudes[layer]))


def _compute_row_absmax(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_(min=1e-12)
