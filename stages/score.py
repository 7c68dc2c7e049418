"""Scores the evaluation images with every method, every ensemble and the tagger."""

from pathlib import Path

from pipeline_lib.projects.steps.score import write_scores
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    out: Path,
    models: Path = ProjectLayout.models_directory,
    classes: Path = ProjectLayout.classes_file,
    images: Path = ProjectLayout.eval_manifest_file,
    features: Path = ProjectLayout.eval_features_directory,
) -> None:
    write_scores(
        models_directory=models,
        classes_file=classes,
        manifest_file=images,
        features_directory=features,
        output_directory=out,
    )


if __name__ == "__main__":
    run_script(main)
