"""Named tensors as safetensors files, and small constants as JSON."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import write_atomically

Tensors = dict[str, Tensor]


def serialize_tensors(tensors: Tensors) -> bytes:
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def save_tensors(path: Path, tensors: Tensors) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors))


def load_tensors(path: Path) -> Tensors:
    try:
        return load(
            path.read_bytes()
        )  # not memory-mapped: `dvc repro` may replace the file while it is in use
    except SafetensorError as error:
        raise InputError(f"{path} is corrupt: {error}") from None


def read_constants(path: Path) -> Tensors:
    return {name: torch.tensor(value) for name, value in json.loads(path.read_bytes()).items()}
