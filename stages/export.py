"""Builds the tagger from the learned methods, the image sets and the answers."""

from pathlib import Path

from pipeline_lib.projects.steps.export import export_tagger
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    out: Path,
    weights: Path = ProjectLayout.method_weights_file,
    classes: Path = ProjectLayout.classes_file,
    methods: Path = ProjectLayout.methods_directory,
    features: Path = ProjectLayout.features_directory,
    precision: Path = ProjectLayout.metrics_directory / "precision.json",
) -> None:
    export_tagger(
        classes_file=classes,
        methods_directory=methods,
        features_directory=features,
        output_directory=out,
        weights_file=weights,
        precision_file=precision,
    )


if __name__ == "__main__":
    run_script(main)
