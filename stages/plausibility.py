"""Marks the generated captions that describe an implausible scene."""

from pathlib import Path

from pipeline_lib.projects.steps.plausibility import write_judged_captions
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(
    generated: Path = ProjectLayout.generated_captions_file, out: Path = ProjectLayout.judged_captions_file
) -> None:
    write_judged_captions(generated, out)


if __name__ == "__main__":
    run_script(main)
