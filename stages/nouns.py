"""Labels the generated and user captions with the classes that they name, and adds templates."""

from pathlib import Path

from pipeline_lib.projects.steps.nouns import write_labelled_captions
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    classes: Path = ProjectLayout.classes_file,
    judged: Path = ProjectLayout.judged_captions_file,
    eval_images: Path = ProjectLayout.eval_manifest_file,
    out: Path = ProjectLayout.labelled_captions_file,
    rejected: Path = ProjectLayout.rejected_captions_file,
    metrics: Path = ProjectLayout.metrics_directory / "captions.json",
) -> None:
    write_labelled_captions(
        classes_file=classes,
        judged_file=judged,
        eval_manifest_file=eval_images,
        output_file=out,
        rejected_file=rejected,
        metrics_file=metrics,
    )


if __name__ == "__main__":
    run_script(main)
