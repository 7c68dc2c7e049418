"""Learnable pixel and text prompts. Gradients reach them through the frozen encoders."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline_lib.backbones.features import unit
from pipeline_lib.backbones.models.image_towers import load_tower
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.device import get_dtype
from pipeline_lib.settings import Settings
from pipeline_lib.training.smooth_relu import SmoothReLUs

# The number of classes in one pass through an encoder.
PIXEL_BATCH_SIZE = 8
TEXT_BATCH_SIZE = 16
PACKED_TEXT_BATCH_SIZE = 128  # a causal encoder computes a shared context once for all classes


class PromptData(Protocol):
    """The attributes of `TrainingData` that the prompts use."""

    backbone: str
    device: torch.device

    @property
    def text(self) -> TextEncoder: ...

    @property
    def phrases(self) -> Sequence[str]: ...


def project_onto_axes(vectors: Tensor, axes: Tensor | None) -> Tensor:
    """Project unit vectors [N, D] onto the span of orthonormal `axes` [D, K], if any, and normalize them."""
    if axes is None:
        return vectors
    axes = axes.to(vectors.device)
    return unit(vectors @ axes @ axes.T)


class PixelPrompts(nn.Module):
    """The pseudo-visual prompts of TAI++ Eq. 1: one learnable image per class.

    The losses depend on the prompts only through their embeddings. A step therefore encodes just one group
    of classes, and reuses the most recent embeddings of the other groups.

    Args:
        data: The method's `TrainingData`.
        pixels: The initial images [C, H, W, 3], in the encoder's normalized colour space.
        classes_per_step: The size of a group. None encodes all classes in each step.
        axes: Orthonormal axes [D, K] onto which the embeddings are projected.
        sharpness: The sharpness of `SmoothReLUs`. None uses the exact gradient.
    """

    vectors: Tensor  # [C, D]: the most recent embeddings

    def __init__(
        self,
        data: PromptData,
        pixels: Tensor,
        classes_per_step: int | None,
        axes: Tensor | None = None,
        sharpness: float | None = None,
    ) -> None:
        super().__init__()
        dtype = get_dtype(data.device)
        tower = load_tower(data.backbone, data.device, dtype)

        # A closure keeps the frozen tower out of this module's parameters and checkpoints.
        def encode_images(images: Tensor) -> Tensor:
            def encode_batch(rows: slice) -> Tensor:
                with SmoothReLUs(sharpness):
                    return unit(tower(images[rows].to(dtype).permute(0, 3, 1, 2))[0])

            return project_onto_axes(_encode_in_batches(encode_batch, len(images), PIXEL_BATCH_SIZE), axes)

        self._encode_images = encode_images
        self.group_size = classes_per_step or len(pixels)
        groups = pixels.to(data.device).split(self.group_size)
        self.groups = nn.ParameterList(group.clone() for group in groups)
        self.register_buffer("vectors", self.encode_all())

    def forward(self, step: int) -> Tensor:
        """Return the embeddings [C, D]. Only those of the group that `step` selects have a gradient."""
        group_index = step % len(self.groups)
        updated = self._encode_images(self.groups[group_index])
        start = group_index * self.group_size
        vectors = torch.cat([self.vectors[:start], updated, self.vectors[start + len(updated) :]])
        self.vectors = vectors.detach()
        return vectors

    @property
    def pixels(self) -> Tensor:
        """The images [C, H, W, 3]."""
        return torch.cat(list(self.groups)).detach()

    @torch.no_grad()
    def encode_all(self) -> Tensor:
        """Return the current embeddings [C, D] of all classes."""
        return self._encode_images(self.pixels)


class ContextParams(Settings):
    """A method's `context` section in params.yaml: the learnable tokens of its text prompts."""

    length: PositiveInt
    init: str | None = Field(min_length=1)  # words that initialize the last tokens; the rest are random
    init_std: PositiveFloat
    lr: PositiveFloat


class TextPrompts(nn.Module):
    """Text prompts that consist of learnable context tokens followed by the class name.

    Args:
        data: The method's `TrainingData`.
        context: The length and the initialization of the context.
        sets: The number of prompts per class.
        per_class: Whether each class has its own context. Otherwise the classes share one.
    """

    def __init__(
        self, data: PromptData, context: ContextParams, sets: int, *, per_class: bool = False
    ) -> None:
        super().__init__()
        self.tower = data.text.tower
        self.phrases = data.phrases
        self.per_class = per_class
        shape = (sets, len(self.phrases) if per_class else 1, context.length, self.tower.width)
        vectors = (context.init_std * torch.randn(shape)).to(data.device)
        if context.init:
            words = self.tower.embed_words(context.init)[-context.length :]
            vectors[:, :, -len(words) :] = words
        self.context = nn.Parameter(vectors)

    def forward(self) -> Tensor:
        """Return the embeddings [sets, C, D]."""

        def encode_batch(rows: slice) -> Tensor:
            context = self.context[:, rows] if self.per_class else self.context
            return self.tower.encode_prompts(context, self.phrases[rows])

        is_packed = self.tower.causal and not self.per_class
        batch_size = PACKED_TEXT_BATCH_SIZE if is_packed else TEXT_BATCH_SIZE
        return _encode_in_batches(encode_batch, len(self.phrases), batch_size, dim=1)


def _encode_in_batches(
    encode_batch: Callable[[slice], Tensor], class_count: int, batch_size: int, dim: int = 0
) -> Tensor:
    """Concatenate the batches' results along `dim`. Several batches use activation checkpointing."""
    if class_count <= batch_size:
        return encode_batch(slice(None))
    batches = [slice(start, start + batch_size) for start in range(0, class_count, batch_size)]
    return torch.cat([checkpoint(encode_batch, rows, use_reentrant=False) for rows in batches], dim)
