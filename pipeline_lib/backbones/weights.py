"""Locate a backbone's files and read its weights.

Every backbone resolves to a directory with open_clip's configuration and its weights as safetensors.
open_clip takes seconds to import, so it is imported only in the functions that need it.
"""

import hashlib
import json
import logging
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pipeline_lib.errors import InputError

CONFIG_FILE_NAME = "open_clip_config.json"
WEIGHTS_FILE_NAME = "open_clip_model.safetensors"
METADATA_FILE_PATTERNS = ["*.json", "*.txt", "*.model"]
VOCABULARY_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json")
# The results of `find_repository` for the recipes' backbones, which avoids importing open_clip.
REPOSITORIES = {
    "RN50": "timm/resnet50_clip.openai",
    "ViT-B-16-SigLIP2": "timm/ViT-B-16-SigLIP2",
    "ViT-B-16-SigLIP2-256": "timm/ViT-B-16-SigLIP2-256",
}
CHECKSUM_SAMPLE_COUNT = 1024
CHECKSUM_SAMPLE_BYTES = 1024

log = logging.getLogger(__name__)


@cache
def locate_backbone(backbone: str) -> Path:
    """Return the directory of `backbone`, downloading it if necessary.

    Args:
        backbone: A local directory, an open_clip model name, or MODEL:WEIGHTS such as RN50:cc12m.

    Raises:
        InputError: The name is unknown, the download fails, or a file is missing.
    """
    directory = Path(backbone).expanduser()
    if not directory.is_dir():
        directory = _ensure_downloaded(_get_repository(backbone))
    for file_name in (CONFIG_FILE_NAME, WEIGHTS_FILE_NAME):
        if not (directory / file_name).is_file():
            raise InputError(f"backbone '{backbone}' has no {file_name} (looked in {directory})")
    return directory


def find_repository(backbone: str) -> str:
    """Look up the Hugging Face repository of an open_clip model name."""
    import open_clip

    model, _, tag = backbone.partition(":")
    tags = open_clip.list_pretrained_tags_by_model(model)
    if not tags:
        raise InputError(f"backbone '{backbone}' is neither a directory nor a pretrained open_clip model")
    repository = open_clip.get_pretrained_cfg(model, tag or tags[0]).get("hf_hub")
    if not repository:
        raise InputError(f"backbone '{model}' has no weights '{tag}': choose from {', '.join(tags)}")
    return "/".join(repository.split("/")[:2])


def locate_tokenizer(backbone: str) -> Path:
    """Return the directory of `backbone`, after downloading any tokenizer files that it requires."""
    directory = locate_backbone(backbone)
    tokenizer_name = read_config(backbone)["model_cfg"]["text_cfg"].get("hf_tokenizer_name")
    if not tokenizer_name or _has_tokenizer(directory):
        return directory
    if not Path(backbone).expanduser().is_dir():
        _download_files(_get_repository(backbone), METADATA_FILE_PATTERNS, revision=directory.name)
    if not _has_tokenizer(directory):
        raise InputError(
            f"backbone '{backbone}' lacks the files of tokenizer {tokenizer_name} (looked in {directory})"
        )
    return directory


def _has_tokenizer(directory: Path) -> bool:
    has_vocabulary = any((directory / name).is_file() for name in VOCABULARY_FILE_NAMES)
    return has_vocabulary and (directory / "tokenizer_config.json").is_file()


def _get_repository(backbone: str) -> str:
    return REPOSITORIES.get(backbone) or find_repository(backbone)


def _ensure_downloaded(repository: str) -> Path:
    """Download only what the model cache lacks. open_clip itself caches the weights without the rest."""
    from huggingface_hub import try_to_load_from_cache

    weights_path = try_to_load_from_cache(repository, WEIGHTS_FILE_NAME)
    if not isinstance(weights_path, str):
        log.info("Downloading the backbone %s. This happens once.", repository)
        return _download_files(repository, [*METADATA_FILE_PATTERNS, WEIGHTS_FILE_NAME])
    directory = Path(weights_path).parent
    if (directory / CONFIG_FILE_NAME).is_file():
        return directory
    return _download_files(repository, METADATA_FILE_PATTERNS, revision=directory.name)


def _download_files(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # hub, HTTP and disk errors have no common base class
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the backbone {repository} cannot be downloaded: {cause}") from None


@cache
def compute_checksum(backbone: str) -> str:
    """Hash the configuration and evenly spaced samples of the weights, independently of their location."""
    path = locate_backbone(backbone) / WEIGHTS_FILE_NAME
    digest = hashlib.sha256(json.dumps(read_config(backbone), sort_keys=True).encode())
    file_size = path.stat().st_size
    with path.open("rb") as file:
        for sample_index in range(CHECKSUM_SAMPLE_COUNT):
            file.seek(sample_index * file_size // CHECKSUM_SAMPLE_COUNT)
            digest.update(file.read(CHECKSUM_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def verify_checksum(backbone: str, expected: str) -> None:
    """Raise InputError unless `backbone` has the checksum `expected`."""
    actual = compute_checksum(backbone)
    if actual != expected:
        raise InputError(
            f"backbone checksum mismatch for '{backbone}': expected {expected}, found {actual}. "
            "The tagger was built with another backbone"
        )


def read_config(backbone: str) -> dict[str, Any]:
    """Return the content of the backbone's open_clip_config.json."""
    try:
        config = json.loads((locate_backbone(backbone) / CONFIG_FILE_NAME).read_bytes())
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"backbone '{backbone}': {CONFIG_FILE_NAME} is corrupt: {error}") from None
    if not isinstance(config, dict) or "embed_dim" not in config.get("model_cfg", {}):
        raise InputError(f"backbone '{backbone}': {CONFIG_FILE_NAME} has no model_cfg with an embed_dim")
    return config


class Affine(NamedTuple):
    """The weight and bias of a linear layer, a convolution or a normalization layer."""

    weight: Tensor
    bias: Tensor

    @staticmethod
    def without_bias(weight: Tensor) -> Affine:
        return Affine(weight, weight.new_zeros(len(weight)))

    def scale_outputs(self, gains: Tensor) -> Affine:
        return Affine(self.weight * gains[:, None], self.bias * gains)

    def compose_with(self, second: Affine) -> Affine:
        """Return one linear layer equal to this one followed by `second`.

        The products are in float64, so the result does not depend on the number of threads.
        """
        weight, bias = (second.weight.cpu().double() @ tensor.cpu().double() for tensor in self)
        return Affine(weight.to(self.weight), (bias + second.bias.cpu()).to(self.bias))


class Weights:
    """A backbone's tensors under one key prefix. They are memory-mapped, so unused ones are never read.

    Indexing returns a tensor on `device` in `dtype`.
    """

    def __init__(self, backbone: str, prefix: str, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone, self.prefix, self.device, self.dtype = backbone, prefix, device, dtype
        try:
            tensors = load_file(locate_backbone(backbone) / WEIGHTS_FILE_NAME)
        except SafetensorError as error:
            raise InputError(f"backbone '{backbone}': cannot load its weights: {error}") from None
        self._tensors = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
        self.unused_keys = set(self._tensors)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> Tensor:
        return self.cast_tensor(self.get_raw(key))

    def get_raw(self, key: str) -> Tensor:
        """Return the memory-mapped tensor in its stored dtype."""
        if key not in self:
            raise InputError(f"backbone '{self.backbone}': its weights lack {self.prefix}{key}")
        self.unused_keys.discard(key)
        return self._tensors[key]

    def get_fp32(self, key: str) -> Tensor:
        return self.get_raw(key).float()

    def get_affine(self, prefix: str) -> Affine:
        weight, bias_key = self[f"{prefix}weight"], f"{prefix}bias"
        return Affine(weight, self[bias_key]) if bias_key in self else Affine.without_bias(weight)

    def cast_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def count_layers(self, prefix: str) -> int:
        """Return the number of indexed layers under `prefix`, or 1 if there is none, so that a read fails."""
        keys = [key.removeprefix(prefix) for key in self._tensors if key.startswith(prefix)]
        return 1 + max((int(key.partition(".")[0]) for key in keys), default=0)
