"""Generates captions for the classes with an LLM."""

from pathlib import Path

from pipeline_lib.projects.steps.generate import write_generated_captions
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    classes: Path = ProjectLayout.classes_file,
    out: Path = ProjectLayout.generated_captions_file,
    metrics: Path = ProjectLayout.metrics_directory / "generate.json",
) -> None:
    write_generated_captions(classes, out, metrics)


if __name__ == "__main__":
    run_script(main)
