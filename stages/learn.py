"""Trains one method on captions, optionally from another method's tensors or with labelled images."""

from pathlib import Path

from pipeline_lib.projects.steps.learn import learn_method
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    name: str,
    out: Path,
    classes: Path = ProjectLayout.classes_file,
    texts: Path = ProjectLayout.text_features_directory,
    start: Path | None = None,
    images: Path | None = None,
    labels: Path | None = None,
) -> None:
    learn_method(
        name,
        out,
        classes_file=classes,
        texts_directory=texts,
        start_directory=start,
        images_directory=images,
        labels_file=labels,
    )


if __name__ == "__main__":
    run_script(main)
