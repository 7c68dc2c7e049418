"""The frozen image towers. Each returns a global vector and patch vectors in the joint embedding space.

They run on tensors and on the symbolic tensors of onnx/tracer.py, which supports only the operations
used here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, linear, pad
from torch.overrides import wrap_torch_function

from pipeline_lib.backbones.models.architecture import (
    LayerConfig,
    build_unsupported_error,
    get_image_family,
    get_image_layer_config,
)
from pipeline_lib.backbones.models.transformer import (
    OPEN_CLIP_LAYER_NAMES,
    TIMM_LAYER_NAMES,
    apply_blocks,
    apply_layer_norm,
    apply_mlp,
    load_blocks,
)
from pipeline_lib.backbones.regions import RESNET_STRIDE
from pipeline_lib.backbones.weights import Affine, Weights, read_config

type Tower = Callable[[Tensor], tuple[Tensor, Tensor]]

BATCH_NORM_EPS = 1e-5
# open_clip's default for a configuration without `preprocess_cfg`.
DEFAULT_NORMALIZATION = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}


@wrap_torch_function(lambda pixels, *_: (pixels,))
def normalize_pixels(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Convert uint8 pixels [B, S, S, 3] to floats [B, 3, S, S], given `mean` and `std` [3, 1, 1]."""
    return (pixels.permute(0, 3, 1, 2).float() - mean) / std


@wrap_torch_function(lambda pixels, *_: (pixels,))
def embed_patches(pixels: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convert normalized pixels [B, 3, S, S] to one token per patch [B, P, width]."""
    return _flatten_grid(conv2d(pixels, kernel, bias, stride=kernel.shape[-1]))


def _flatten_grid(grid: Tensor) -> Tensor:
    """Convert [B, C, H, W] to [B, H·W, C]."""
    return grid.flatten(2).permute(0, 2, 1)


def _resize_positions(positions: Tensor, grid_size: int, prefix_count: int) -> Tensor:
    """Interpolate position embeddings to [prefix_count + grid_size², C], keeping the prefix tokens'."""
    native_size = round((len(positions) - prefix_count) ** 0.5)
    if native_size == grid_size:
        return positions
    grid = positions[prefix_count:].float().T.reshape(1, -1, native_size, native_size)
    grid = interpolate(grid, (grid_size, grid_size), mode="bicubic")
    return torch.cat([positions[:prefix_count], grid[0].flatten(1).T.to(positions.dtype)])


class AttentionPool:
    """Attention with one query. The key and value projections are applied once, and not to every token."""

    def __init__(self, key_weight: Tensor, value: Affine, out: Affine, heads: int) -> None:
        self.heads, self.width, self.out = heads, key_weight.shape[1], out
        self.key_weight = key_weight.view(heads, -1, self.width) * (self.width // heads) ** -0.5
        self.value_weight = value.weight.view(heads, -1, self.width).mT
        self.value_bias = value.bias
        self.value_path = value.compose_with(out)

    def __call__(self, query: Tensor, x: Tensor) -> Tensor:
        """Pool tokens `x` [B, N, C] to [B, 1, C] with `query` [B or 1, 1, C]."""
        query = query.reshape(-1, self.heads, self.width // self.heads).permute(1, 0, 2) @ self.key_weight
        attended = (x @ query.permute(1, 2, 0)).permute(0, 2, 1).softmax(-1) @ x
        values = (attended.permute(1, 0, 2) @ self.value_weight).permute(1, 0, 2).reshape(-1, 1, self.width)
        return linear(values + self.value_bias, *self.out)


class Bottleneck(NamedTuple):
    """A residual block of CLIP's ResNet."""

    convs: list[Affine]
    shortcut: Affine | None
    downsamples: bool

    def __call__(self, x: Tensor) -> Tensor:
        conv1, conv2, conv3 = self.convs
        y = conv2d(conv2d(x, *conv1).relu(), *conv2, padding=1).relu()
        if self.downsamples:
            x, y = avg_pool2d(x, 2), avg_pool2d(y, 2)
        return (conv2d(y, *conv3) + (conv2d(x, *self.shortcut) if self.shortcut else x)).relu()


def _fold_batch_norm(weights: Weights, conv_name: str, norm_name: str) -> Affine:
    keys = ("weight", "bias", "running_mean", "running_var")
    gain, bias, mean, variance = (weights.get_fp32(f"{norm_name}.{key}") for key in keys)
    gain = gain / (variance + BATCH_NORM_EPS).sqrt()
    kernel = weights.get_fp32(f"{conv_name}.weight") * gain[:, None, None, None]
    return Affine(weights.cast_tensor(kernel), weights.cast_tensor(bias - mean * gain))


class ResNetTower:
    """CLIP's ResNets. A patch vector is a cell of the last feature map, after the pool's value path."""

    def __init__(self, weights: Weights, config: LayerConfig) -> None:
        self.stem = [_fold_batch_norm(weights, f"conv{i}", f"bn{i}") for i in (1, 2, 3)]
        self.blocks: list[Bottleneck] = []
        for stage in (1, 2, 3, 4):
            for index in range(weights.count_layers(f"layer{stage}.")):
                prefix = f"layer{stage}.{index}."
                shortcut = None
                if index == 0:
                    shortcut = _fold_batch_norm(weights, f"{prefix}downsample.0", f"{prefix}downsample.1")
                convs = [_fold_batch_norm(weights, f"{prefix}conv{i}", f"{prefix}bn{i}") for i in (1, 2, 3)]
                self.blocks.append(Bottleneck(convs, shortcut, downsamples=stage > 1 and index == 0))
        self.query, key, value, out = (weights.get_affine(f"attnpool.{name}_proj.") for name in "qkvc")
        self.pool = AttentionPool(key.weight, value, out, config.heads)
        self.positions = weights["attnpool.positional_embedding"]

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        x = pixels
        for index, conv in enumerate(self.stem):
            x = conv2d(x, *conv, stride=2 if index == 0 else 1, padding=1).relu()
        x = avg_pool2d(x, 2)
        for block in self.blocks:
            x = block(x)
        cells = _flatten_grid(x)
        x = torch.cat([cells.mean(1, keepdim=True), cells], 1)
        x = x + _resize_positions(self.positions, (pixels.shape[-1] + 1) // RESNET_STRIDE, prefix_count=1)
        pooled = self.pool(linear(x[:, :1], *self.query), x).flatten(1)
        return pooled, linear(cells, *self.pool.value_path)


class ViTTower:
    """CLIP's ViTs.

    Their patch tokens carry mostly global information, so patch vectors come from the last attention layer
    only, with query-query attention and without the residual connection and the MLP.
    """

    def __init__(self, weights: Weights, config: LayerConfig) -> None:
        self.patch_kernel, self.eps = weights["conv1.weight"], config.eps
        positions = weights["positional_embedding"]
        self.positions = torch.cat([positions[:1] + weights["class_embedding"], positions[1:]])
        self.pre_norm = weights.get_affine("ln_pre.") if "ln_pre.weight" in weights else None
        blocks = load_blocks(weights, "transformer.resblocks.", OPEN_CLIP_LAYER_NAMES, config)
        *self.blocks, self.last_block = blocks
        self.post_norm = weights.get_affine("ln_post.")
        self.projection = Affine.without_bias(weights["proj"].T)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        grid_size = pixels.shape[-1] // self.patch_kernel.shape[-1]
        x = pad(embed_patches(pixels, self.patch_kernel, None), (0, 0, 1, 0))  # prepends the class token
        x = x + _resize_positions(self.positions, grid_size, prefix_count=1)
        if self.pre_norm:
            x = apply_layer_norm(x, self.pre_norm, self.eps)
        for block in self.blocks:
            x = block(x)
        q, k, v = self.last_block.project_qkv(x)
        pooled = self.last_block.feed_forward(x[:, :1] + self.last_block.attend(q[:, :1], k, v))
        return self._project(pooled).flatten(1), self._project(self.last_block.attend(q[:, 1:], q, v))

    def _project(self, x: Tensor) -> Tensor:
        return linear(apply_layer_norm(x, self.post_norm, self.eps), *self.projection)


class SiglipTower:
    """SigLIP and SigLIP2.

    Only the attention pool maps to the joint space, so a patch vector is a token after the pool's value
    path. Adding the pool's MLP, or pooling over windows of patches, does not improve accuracy.
    """

    def __init__(self, weights: Weights, config: LayerConfig) -> None:
        self.config = config
        self.positions = weights["trunk.pos_embed"][0]
        self.patch_embedding = weights.get_affine("trunk.patch_embed.proj.")
        self.blocks = load_blocks(weights, "trunk.blocks.", TIMM_LAYER_NAMES, config)
        self.post_norm = weights.get_affine("trunk.norm.")
        query, key_value, out, self.pool_norm, self.pool_fc1, self.pool_fc2 = (
            weights.get_affine(f"trunk.attn_pool.{name}.")
            for name in ("q", "kv", "proj", "norm", "mlp.fc1", "mlp.fc2")
        )
        self.query = linear(weights["trunk.attn_pool.latent"], *query)
        key_weight, value_weight = key_value.weight.chunk(2)
        value = Affine(value_weight, key_value.bias.chunk(2)[1])
        self.pool = AttentionPool(key_weight, value, out, config.heads)
        self.head = weights.get_affine("head.proj.") if "head.proj.weight" in weights else None
        value_path = self.pool.value_path
        self.patch_projection = value_path.compose_with(self.head) if self.head else value_path

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        grid_size = pixels.shape[-1] // self.patch_embedding.weight.shape[-1]
        x = embed_patches(pixels, *self.patch_embedding)
        x = x + _resize_positions(self.positions, grid_size, prefix_count=0)
        x = apply_layer_norm(apply_blocks(x, self.blocks, grid_size**2), self.post_norm, self.config.eps)
        pooled = self.pool(self.query, x)
        normalized = apply_layer_norm(pooled, self.pool_norm, self.config.eps)
        pooled = pooled + apply_mlp(normalized, self.pool_fc1, self.pool_fc2, self.config.gelu)
        if self.head:
            pooled = linear(pooled, *self.head)
        return pooled.flatten(1), linear(x, *self.patch_projection)


TOWER_CLASSES: dict[str, Any] = {"resnet": ResNetTower, "vit": ViTTower, "siglip": SiglipTower}


def load_tower(backbone: str, device: torch.device, dtype: torch.dtype) -> Tower:
    """Load a tower that maps normalized pixels [B, 3, S, S] to vectors [B, D] and [B, P, D]."""
    tower_class = TOWER_CLASSES[get_image_family(backbone)]
    weights = Weights(backbone, "visual.", device, dtype)
    tower: Tower = tower_class(weights, get_image_layer_config(backbone))
    unused_keys = [key for key in weights.unused_keys if not key.endswith("num_batches_tracked")]
    if unused_keys:
        raise build_unsupported_error(backbone, f"it has the weights visual.{min(unused_keys)}")
    return tower


def load_uint8_tower(backbone: str, device: torch.device, dtype: torch.dtype) -> Tower:
    """Load a tower that takes uint8 pixels [B, S, S, 3], which are a quarter of the bytes to transfer."""
    tower = load_tower(backbone, device, dtype)
    normalization = DEFAULT_NORMALIZATION | read_config(backbone).get("preprocess_cfg", {})
    mean = 255 * torch.tensor(normalization["mean"], device=device)[:, None, None]
    std = 255 * torch.tensor(normalization["std"], device=device)[:, None, None]
    return lambda pixels: tower(normalize_pixels(pixels, mean, std).to(dtype))
