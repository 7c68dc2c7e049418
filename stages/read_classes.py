"""Converts the user's class list to the JSON file that all other stages read."""

from pathlib import Path

from pipeline_lib.projects.steps.read_classes import write_vocabulary
from pipeline_lib.store.project_layout import ProjectLayout
from stages.common import run_script


def main(out: Path = ProjectLayout.classes_file) -> None:
    write_vocabulary(out)


if __name__ == "__main__":
    run_script(main)
