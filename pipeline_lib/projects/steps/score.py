"""The stage `score`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from pipeline_lib.backbones.features import Features
from pipeline_lib.datasets.image_set import read_paths
from pipeline_lib.datasets.scores import read_logits
from pipeline_lib.evaluation.ensembles import compute_ensemble_scores, compute_outside_weight
from pipeline_lib.evaluation.scoring import compute_score_matrices
from pipeline_lib.methods.method_lists import MethodLists, require_methods
from pipeline_lib.projects.steps.context import compute_cache_key, get_project_cache_directory, read_param
from pipeline_lib.store.records import read_json
from pipeline_lib.store.shards import Shards
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.image_shards import iter_feature_batches
from pipeline_lib.vocabulary.vocabulary import Vocabulary

Ensembles = dict[Annotated[str, Field(pattern=r"^\w+$")], Annotated[list[str], Field(min_length=1)]]


def write_scores(
    *,
    models_directory: Path,
    classes_file: Path,
    manifest_file: Path,
    features_directory: Path,
    output_directory: Path,
) -> None:
    """Write NAME.npy, [images, classes], for each method, outside method and ensemble, and for the tagger."""
    tagger, image_paths = Tagger.load(models_directory / "tagger"), read_paths(manifest_file)
    scorers = read_param("methods", MethodLists).load(models_directory / "methods", tagger.encoder.checksum)
    outside_scores = {
        f"outside_{file.stem}": read_logits(file, image_paths, Vocabulary.load(classes_file))
        for file in sorted(read_param("outside_scores", Path).glob("*.csv"))
    }
    weights = read_json(models_directory / "weights.json")
    weights |= {name: compute_outside_weight(logits) for name, logits in outside_scores.items()}
    ensembles = read_param("ensembles", Ensembles)
    for name, members in ensembles.items():
        require_methods(members, list(weights), f"ensembles.{name}")

    shards = Shards(features_directory, tagger.encoder.checksum)
    batches: Iterable[Features] = (
        iter_feature_batches(shards) if len(shards) else tagger.encoder.encode_images(image_paths)
    )
    cache_key = compute_cache_key(tagger.encoder.identity, [manifest_file, features_directory / "index.json"])
    scores = outside_scores | compute_score_matrices(
        tagger, scorers, batches, len(image_paths), get_project_cache_directory(), cache_key
    )

    output_directory.mkdir(parents=True, exist_ok=True)
    for name, matrix in scores.items():
        np.save(output_directory / f"{name}.npy", matrix)
    for name, members in ensembles.items():
        np.save(output_directory / f"{name}.npy", compute_ensemble_scores(members, scores, weights))
