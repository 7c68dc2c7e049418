"""A smoothed gradient for the ReLUs of a frozen encoder. The forward pass is unchanged.

The exact gradient of a ReLU is 0 or 1. Through fifty layers it changes with every small change of the
pixels, and it ignores units that are just below zero. With a sigmoid as the gradient, pixel prompts
converge in fewer steps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _SigmoidGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, sharpness: float) -> Tensor:
        context.save_for_backward(x)
        context.sharpness = sharpness
        return x.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        magnitude = x.abs().mean((2, 3), keepdim=True) + 1e-6  # per image and channel
        return (x * (context.sharpness / magnitude)).sigmoid_().mul_(gradient), None


class SmoothReLUs(TorchFunctionMode):
    """Within this context, `x.relu()` of feature maps [B, C, H, W] has the smoothed gradient.

    A higher `sharpness` is closer to the exact gradient, and None selects the exact gradient. Only ResNets
    have ReLUs: the activations of ViTs are already smooth.
    """

    def __init__(self, sharpness: float | None) -> None:
        super().__init__()
        self.sharpness = sharpness

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.sharpness and function is Tensor.relu:
            return _SigmoidGradient.apply(args[0], self.sharpness)
        return function(*args, **(kwargs or {}))
