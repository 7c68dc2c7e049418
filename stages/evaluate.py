"""Evaluates the scores of each method and of the tagger, and writes the summary, plots and report."""

from pathlib import Path

from pipeline_lib.projects.steps.evaluate import write_evaluation
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    scores: Path = ProjectLayout.eval_scores_directory,
    labels: Path = ProjectLayout.eval_labels_file,
    images: Path = ProjectLayout.eval_manifest_file,
    classes: Path = ProjectLayout.classes_file,
    listed: Path = ProjectLayout.metrics_directory / "eval_images.json",
    captions: Path = ProjectLayout.metrics_directory / "captions.json",
    methods: Path = ProjectLayout.methods_directory,
    tagger: Path = ProjectLayout.tagger_directory,
    out: Path = ProjectLayout.metrics_directory,
) -> None:
    write_evaluation(
        scores_directory=scores,
        labels_file=labels,
        manifest_file=images,
        classes_file=classes,
        image_counts_file=listed,
        caption_counts_file=captions,
        methods_directory=methods,
        tagger_directory=tagger,
        output_directory=out,
    )


if __name__ == "__main__":
    run_script(main)
