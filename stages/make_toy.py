"""Creates the toy images and their labels."""

from pathlib import Path

from pipeline_lib.projects.steps.make_toy import write_toy_dataset
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(out: Path = ProjectLayout.toy_directory) -> None:
    write_toy_dataset(out)


if __name__ == "__main__":
    run_script(main)
