"""Writes the signature of an image set whose directory is too large for DVC to hash."""

from pathlib import Path

from pipeline_lib.projects.steps.stamp_images import write_image_set_signature
from stages.common import run_script


def main(role: str, out: Path) -> None:
    write_image_set_signature(role, out)


if __name__ == "__main__":
    run_script(main)
