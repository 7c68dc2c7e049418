"""`Scorer`, a learned method that maps image features to one score per class, and shared scoring functions.

registry.py defines what a method consists of.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from pipeline_lib.backbones.features import Features
from pipeline_lib.device import acquire_device_lock, get_device
from pipeline_lib.device_memory import BatchSizer, get_device_copy
from pipeline_lib.errors import InputError
from pipeline_lib.methods.registry import get_method_path, get_scoring_method
from pipeline_lib.settings import Settings, validate_value
from pipeline_lib.store.code_hashes import compute_code_hash
from pipeline_lib.store.records import read_json, write_json
from pipeline_lib.store.tensors import Tensors, load_tensors, save_tensors, serialize_tensors

# A class's prompt margin is how far its own prompt scores above other text. A class with a larger margin
# also scores higher on its images, in proportion to this power of the margin.
PROMPT_MARGIN_EXPONENT = 0.75
RIVALRY_SCALE = 20  # the inverse temperature of the smooth maximum over classes

Rivalry = Annotated[float, Field(ge=0, lt=1)]


class Scores(NamedTuple):
    """The result of a method's `score`. Higher is more likely, and the range is arbitrary."""

    total: Tensor  # [B, C]
    regions: Tensor  # [B, R, C], for heat maps


def aggregate_regions(regions: Tensor, scale: float) -> Tensor:
    """Reduce [B, R, C] to [B, C] with softmax weights: spatial aggregation (class concepts, Eq. 4)."""
    return ((scale * regions).softmax(1) * regions).sum(1)


def centred(vectors: Tensor, *, enabled: bool = True) -> Tensor:
    """Subtract the common component from class vectors.

    That component shifts all scores of an image together, which disturbs each class's ranking of images.
    The mean is shrunk towards zero, so less is subtracted from a few classes.

    Args:
        vectors: [..., C, D].
        enabled: If False, `vectors` is returned unchanged.
    """
    if not enabled:
        return vectors
    return vectors - vectors.sum(-2, keepdim=True) / (vectors.shape[-2] + 2)


def apply_rivalry(total: Tensor, rivalry: float) -> Tensor:
    """Subtract the fraction `rivalry` of each image's maximum from `total` [B, C], a sum of two cosines.

    An image that clearly shows one class also scores high for other classes, which disturbs their rankings.
    A softmax would subtract the whole maximum, and allow only one tag per image.
    """
    if not rivalry:
        return total
    return total - rivalry / RIVALRY_SCALE * (RIVALRY_SCALE * total).logsumexp(1, keepdim=True)


def dual_scores(pooled: Tensor, regions: Tensor, scale: float, rivalry: float = 0) -> Scores:
    """Return the sum of the global and the aggregated local similarity (class concepts, Eq. 4).

    Args:
        pooled: The similarities [B, C] of the images' global vectors.
        regions: The similarities [B, R, C] of their regions.
        scale: The inverse temperature of the softmax over regions.
        rivalry: The fraction of each image's maximum score to subtract, from 0 to below 1.
    """
    return Scores(apply_rivalry(pooled + aggregate_regions(regions, scale), rivalry), regions)


def global_scores(prompts: Tensor, features: Features) -> Scores:
    """Return scores whose total is the global similarity alone.

    Args:
        prompts: The class vectors [C, D].
        features: A batch of encoded images.
    """
    return Scores(features.pooled @ prompts.T, features.against(prompts))


@dataclass(frozen=True)
class Scorer:
    """A method with its parameters and learned tensors.

    Attributes:
        method: The method's name in the registry.
        params: An instance of the method's `Params`.
        tensors: The result of the method's `learn`.
        backbone: The checksum of the backbone whose features it scores.
    """

    method: str
    params: Settings
    tensors: Tensors
    backbone: str

    @cached_property
    def identity(self) -> str:
        """A hash that changes whenever the scores of the same features could change."""
        description = repr((self.params, compute_code_hash(str(get_method_path(self.method)))))
        return hashlib.sha256(description.encode() + serialize_tensors(self.tensors)).hexdigest()[:16]

    @torch.no_grad()
    def __call__(self, features: Features) -> Scores:
        """Score one batch on the default device, without taking the device lock."""
        device = get_device()
        tensors = {name: get_device_copy(tensor, device) for name, tensor in self.tensors.items()}
        return get_scoring_method(self.method).score(tensors, self.params, features.to(device))

    def compute_scores(self, features: Features) -> Scores:
        """Score one batch, and return the result on the device of `features`."""
        with acquire_device_lock():
            total, regions = self(features)
            return Scores(total.to(features.device), regions.to(features.device))

    def compute_totals(self, features: Features) -> Tensor:
        """Return `Scores.total` [N, C] on the device of `features`, for any number of images."""

        def score_rows(rows: slice) -> Tensor:
            return self(features[rows]).total.to(features.device)

        sizer = BatchSizer(features.get_batch_size(get_device()))
        with acquire_device_lock():
            return torch.cat(sizer.map_batches(score_rows, len(features)))

    def save(self, directory: Path) -> None:
        """Write weights.safetensors and scorer.json to `directory`."""
        save_tensors(directory / "weights.safetensors", self.tensors)
        params = self.params.model_dump(by_alias=True)
        metadata = {"method": self.method, "backbone": self.backbone, "params": params}
        write_json(directory / "scorer.json", metadata)

    @staticmethod
    def load(directory: Path, backbone: str) -> Scorer:
        """Read the scorer that `save` wrote to `directory`.

        Raises:
            InputError: It was learned with a backbone whose checksum is not `backbone`.
        """
        metadata = read_json(directory / "scorer.json")
        if metadata["backbone"] != backbone:
            raise InputError(
                f"{directory} was learned with another backbone (checksum {metadata['backbone']}, "
                f"expected {backbone}): learn it again"
            )
        method = metadata["method"]
        params = validate_value(get_scoring_method(method).Params, metadata["params"], str(directory))
        return Scorer(method, params, load_tensors(directory / "weights.safetensors"), backbone)
