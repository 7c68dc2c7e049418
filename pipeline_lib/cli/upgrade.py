"""`wordsight upgrade`: migrates a project to the installed version."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def run_upgrade(
    directory: Annotated[Path, Argument(metavar="DIR", help="The project directory.")] = Path(),
) -> None:
    """Upgrade a project to the installed version, keeping its settings and comments."""
    from pipeline_lib.projects.upgrade import upgrade_project

    notes = upgrade_project(directory)
    if notes:
        print(*notes, sep="\n")
        print("Next: check `git diff`, then run `git add . && git commit` and `dvc repro`.")
    else:
        print("The project is up to date.")
