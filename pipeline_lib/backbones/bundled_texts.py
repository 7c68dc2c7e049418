"""Sentence embeddings that the package bundles, so that the class list `starter` needs no text encoder.

A file belongs to one backbone and one version of the text algorithm, and holds its sentences, so a lookup
never returns a stale vector. `python tests/test_bundled_texts.py` writes it.

Sentence embeddings share most of their direction, so a file stores their mean, and each one's difference
from it in int8. The rounding error is smaller than that of encoding in bfloat16.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.backbones.features import pack_plain_rows
from pipeline_lib.backbones.versions import TEXT_ALGORITHM_VERSION
from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.store.tensors import load_tensors, save_tensors

BUNDLED_DIRECTORY = Path(__file__).with_name("bundled_texts_vectors")


def get_bundle_path(backbone: str) -> Path:
    """Return the path of the file for `backbone`, which need not exist."""
    return BUNDLED_DIRECTORY / f"{compute_checksum(backbone)}-v{TEXT_ALGORITHM_VERSION}.safetensors"


def save_bundle(path: Path, sentences: Sequence[str], vectors: Tensor) -> None:
    """Write `sentences` and their unit `vectors` [N, D]."""
    mean = vectors.mean(0)
    scales = (vectors - mean).abs().amax(0).clamp_min(1e-12) / 127
    tensors = {
        "sentences": torch.frombuffer(bytearray(json.dumps(sentences).encode()), dtype=torch.uint8),
        "mean": mean,
        "scales": scales,
        "codes": ((vectors - mean) / scales).round().to(torch.int8),
    }
    save_tensors(path, tensors)


@cache
def load_bundle(path: Path) -> dict[str, bytes]:
    """Return the plain row of each sentence in the file at `path`, or no rows if it does not exist."""
    if not path.exists():
        return {}
    tensors = load_tensors(path)
    sentences = json.loads(tensors["sentences"].numpy().tobytes())
    vectors = tensors["mean"] + tensors["codes"] * tensors["scales"]
    no_tokens = torch.zeros(len(vectors), 0, vectors.shape[1], dtype=torch.int8)
    return dict(zip(sentences, pack_plain_rows(vectors, no_tokens), strict=True))
