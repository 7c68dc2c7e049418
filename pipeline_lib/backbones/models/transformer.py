"""The transformer block that the image and text towers of CLIP and SigLIP share.

`wrap_torch_function` lets the ONNX tracer replace a function as a whole: see `Graph.get_handler`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention
from torch.overrides import wrap_torch_function

from pipeline_lib.backbones.models.architecture import LayerConfig
from pipeline_lib.backbones.weights import Affine, Weights

# The key prefixes of a block's layers, in the order of the fields of `Block`.
OPEN_CLIP_LAYER_NAMES = ("ln_1.", "attn.in_proj_", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj.")
TIMM_LAYER_NAMES = ("norm1.", "attn.qkv.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2.")


@wrap_torch_function(lambda q, k, v, *_: (q, k, v))
def apply_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Apply multi-head attention to tokens [B, N, heads · head width]."""
    q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def apply_layer_norm(x: Tensor, affine: Affine, eps: float) -> Tensor:
    return layer_norm(x, affine.weight.shape, *affine, eps)


def apply_gelu(x: Any, variant: str) -> Any:
    return x * (x * 1.702).sigmoid() if variant == "quick" else gelu(x, approximate=variant)


@wrap_torch_function(lambda x, *_: (x,))
def apply_mlp(x: Tensor, fc1: Affine, fc2: Affine, gelu_variant: str) -> Tensor:
    return linear(apply_gelu(linear(x, *fc1), gelu_variant), *fc2)


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer block."""

    norm1: Affine
    qkv: Affine
    out: Affine
    norm2: Affine
    fc1: Affine
    fc2: Affine
    config: LayerConfig

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.feed_forward(x + self.attend(*self.project_qkv(x), mask))

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = linear(apply_layer_norm(x, self.norm1, self.config.eps), *self.qkv).chunk(3, -1)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return linear(apply_attention(q, k, v, self.config.heads, mask), *self.out)

    def feed_forward(self, x: Tensor) -> Tensor:
        normalized = apply_layer_norm(x, self.norm2, self.config.eps)
        return x + apply_mlp(normalized, self.fc1, self.fc2, self.config.gelu)


def load_blocks(
    weights: Weights, prefix: str, layer_names: tuple[str, ...], config: LayerConfig
) -> list[Block]:
    """Load the blocks under `prefix`, folding any LayerScale into the preceding linear layer."""
    blocks = []
    for index in range(weights.count_layers(prefix)):
        block_prefix = f"{prefix}{index}."
        norm1, qkv, out, norm2, fc1, fc2 = (weights.get_affine(block_prefix + name) for name in layer_names)
        if f"{block_prefix}ls_1.gamma" in weights:
            out = out.scale_outputs(weights[f"{block_prefix}ls_1.gamma"])
            fc2 = fc2.scale_outputs(weights[f"{block_prefix}ls_2.gamma"])
        blocks.append(Block(norm1, qkv, out, norm2, fc1, fc2, config))
    return blocks


@wrap_torch_function(lambda x, *_: (x,))
def apply_blocks(x: Tensor, blocks: Sequence[Block], patch_count: int) -> Tensor:
    """Apply `blocks` to a square grid [B, patch_count, width]. Token merging needs `patch_count`."""
    for block in blocks:
        x = block(x)
    return x
