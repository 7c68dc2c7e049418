"""The stages `learn`, `train_pvp`, `colearn` and `adapt`."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.datasets.image_set import read_labels
from pipeline_lib.datasets.protocols import ProtocolParams, apply_protocol
from pipeline_lib.methods.registry import get_method
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.projects.steps.context import compute_cache_key, get_project_cache_directory, read_param
from pipeline_lib.settings import Settings, validate_value
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.shards import Shards
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.image_shards import load_features
from pipeline_lib.vocabulary.labels import convert_to_positive_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def learn_method(
    name: str,
    output_directory: Path,
    *,
    classes_file: Path,
    texts_directory: Path,
    start_directory: Path | None = None,
    images_directory: Path | None = None,
    labels_file: Path | None = None,
) -> None:
    """Train one method and save its scorer.

    Args:
        name: The method.
        output_directory: Receives the scorer, its losses and a preview of its pixel prompts.
        classes_file: The vocabulary.
        texts_directory: The shards of the encoded captions.
        start_directory: A scorer whose tensors initialize the method.
        images_directory: The shards of the encoded training images.
        labels_file: The labels of those images.
    """
    params = _read_method_params(name)
    backbone, seed = read_param("backbone", str), read_param("seed", int)
    protocol = read_param("protocol", ProtocolParams) if images_directory else None
    vocabulary = Vocabulary.load(classes_file)

    # A checkpoint is resumed only if the parameters, the code and all inputs are unchanged.
    input_files = [classes_file, texts_directory / "index.json", ProjectLayout.code_hashes_directory / name]
    if labels_file:
        input_files.append(labels_file)
    if start_directory:
        input_files.append(start_directory / "weights.safetensors")
    if images_directory:
        input_files.append(images_directory / "index.json")
    cache_directory = get_project_cache_directory()
    cache_key = compute_cache_key((params, seed, protocol), input_files)
    checkpoint = cache_directory / "checkpoints" / f"{name}-{cache_key}.safetensors"

    checksum = compute_checksum(backbone)
    corpus = Corpus(Shards(texts_directory, checksum), len(vocabulary.positive))
    data = TrainingData(backbone, vocabulary.positive, corpus, seed, cache_directory, checkpoint)
    if start_directory:
        data.start = Scorer.load(start_directory, checksum).tensors
    if images_directory and labels_file and protocol:
        rows, labels = apply_protocol(read_labels(labels_file), vocabulary, protocol, seed)
        labels = convert_to_positive_labels(vocabulary, labels)
        data.images = load_features(Shards(images_directory, checksum), rows), torch.from_numpy(labels)
    torch.manual_seed(seed)
    tensors = get_method(name).learn(data, params)

    Scorer(name, params, tensors, checksum).save(output_directory)
    if data.losses:
        losses = pl.DataFrame(data.losses).with_row_index("step")
        losses.write_csv(output_directory / "losses.csv", float_precision=5)
    if "pixels" in tensors:
        _save_prompt_preview(tensors["pixels"], output_directory / "prompts.npy")
    checkpoint.unlink(missing_ok=True)


def _read_method_params(name: str) -> Settings:
    params_type = get_method(name).Params
    section = read_param(name, dict[str, Any])
    if "lambda_" in params_type.model_fields:  # `lambda` is a top-level key
        section["lambda"] = read_param("lambda", float)
    return validate_value(params_type, section, f"params.yaml: {name}")


def _save_prompt_preview(pixels: torch.Tensor, path: Path) -> None:
    """Save pixel prompts as uint8 for the report, with the contrast normalized."""
    pixels = pixels.cpu()
    np.save(path, (128 + 48 * pixels / pixels.std()).clamp(0, 255).byte().numpy())
