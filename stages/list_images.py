"""Lists the images of one set, and checks that no training image is an evaluation image."""

from pathlib import Path

from pipeline_lib.projects.image_roles import Role
from pipeline_lib.projects.steps.list_images import write_image_manifest
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    role: Role,
    out: Path,
    labels: Path | None = None,
    classes: Path = ProjectLayout.classes_file,
    eval_images: Path = ProjectLayout.eval_manifest_file,
    metrics: Path = ProjectLayout.metrics_directory,
) -> None:
    write_image_manifest(
        role,
        out,
        labels_file=labels,
        classes_file=classes,
        eval_manifest_file=eval_images,
        metrics_directory=metrics,
    )


if __name__ == "__main__":
    run_script(main)
