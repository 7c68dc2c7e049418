"""Writes a hash of the code of each stage and method, and signatures of the inputs that DVC cannot track."""

import argparse
from pathlib import Path

from pipeline_lib.errors import exit_on_user_error
from pipeline_lib.projects.steps.fingerprint import write_fingerprints
from pipeline_lib.store.project_layout import ProjectLayout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)  # this stage always runs, and typer imports slowly
    parser.add_argument("out", type=Path, nargs="?", default=ProjectLayout.code_hashes_directory)
    with exit_on_user_error():
        write_fingerprints(parser.parse_args().out, ProjectLayout.signatures_directory)


if __name__ == "__main__":
    main()
