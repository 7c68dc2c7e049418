"""The stage `make_toy`."""

from pathlib import Path

from pipeline_lib.datasets.toy import ToyParams, create_toy_dataset
from pipeline_lib.projects.steps.context import read_param


def write_toy_dataset(output_directory: Path) -> None:
    """Write the toy images and their labels."""
    create_toy_dataset(output_directory, read_param("toy", dict[str, ToyParams])["images"])
