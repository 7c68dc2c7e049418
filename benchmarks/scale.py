"""Time, memory and disk use of the stages that scale with the data, on synthetic shards of RN50's shape."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch
import yaml

from benchmarks.harness import Row, run_command
from pipeline_lib.backbones.features import pack_plain_row, unit
from pipeline_lib.backbones.low_rank import quantize_vectors
from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.datasets.image_set import read_paths, write_labels
from pipeline_lib.recipes import load_recipe_params
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import write_frame
from pipeline_lib.store.shards import write_shards
from pipeline_lib.vocabulary.vocabulary import Vocabulary

SIZES = [(50_000, 10_786, 100), (500_000, 107_859, 100), (50_000, 10_786, 1000)]  # captions, images, classes
STAGES = {
    "ridge": "learn ridge models/methods/ridge",
    "concept": "learn concept models/concept",
    "3 training steps": "learn tai_dpt models/tai_dpt",
    "export": "export models/tagger",
    "score": "score data/eval/scores",
    "evaluate": "evaluate",
}


def create_synthetic_project(
    directory: Path, project: Path, captions: int, images: int, classes: int
) -> None:
    layout = ProjectLayout(directory)
    params = load_recipe_params(
        "paper"
    )  # a project's params.yaml lacks the sections that its recipe does not use
    params |= {"ensembles": {}, "methods": {"learn": ["ridge"], "train_pvp": [], "colearn": [], "adapt": []}}
    params |= {"backbone": "RN50", "view": {"size": 224, "tiles": 1}, "train": {}, "unlabelled": {}}
    params["tagger"]["methods"], params["tai_dpt"]["schedule"]["steps"] = ["ridge"], 3
    layout.params_file.write_text(yaml.safe_dump(params))
    names, generator = [f"thing {index}" for index in range(classes)], np.random.default_rng(0)
    Vocabulary.from_names(names).save(layout.classes_file)

    def generate_rows(count, vector_count):
        pool = [
            pack_plain_row(unit(torch.randn(1024)), quantize_vectors(torch.randn(vector_count, 1024)))
            for _ in range(1009)
        ]
        return (pool[index % len(pool)] for index in range(count))

    metadata = {"name": "RN50", "backbone": compute_checksum("RN50"), "dim": 1024}
    texts = (
        {"labels": [index % classes], "vectors": row} for index, row in enumerate(generate_rows(captions, 12))
    )
    write_shards(layout.text_features_directory, texts, **metadata)
    write_shards(
        layout.eval_features_directory, ({"vectors": row} for row in generate_rows(images, 49)), **metadata
    )
    image_path = str((project / read_paths(ProjectLayout(project).eval_manifest_file)[0]).absolute())
    write_frame(layout.eval_manifest_file, pl.DataFrame({"path": [image_path] * images}))
    labels = (generator.random((images, classes)) < 3 / classes).astype(np.int8)
    write_labels(layout.eval_labels_file, names, labels)


def measure_scaling(project: Path) -> list[Row]:
    rows = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            create_synthetic_project(directory, project, *size)
            row: Row = {"captions, images, classes": " / ".join(f"{n:,}" for n in size)}
            for name, arguments in STAGES.items():
                usage = run_command(sys.executable, "-m", *f"stages.{arguments}".split(), cwd=directory)[1]
                row[name] = f"{usage['seconds']:.0f} s, {usage['peak GB']:.1f} GB"
            shutil.rmtree(ProjectLayout(directory).cache_directory, ignore_errors=True)
            rows.append(row | {"disk GB": sum(file.stat().st_size for file in directory.rglob("*")) / 1e9})
    return rows
