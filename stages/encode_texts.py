"""Encodes the labelled captions into Parquet shards of global and token features."""

from pathlib import Path

from pipeline_lib.projects.steps.encode_texts import encode_captions
from stages.common import run_script


def main(captions: Path, out: Path) -> None:
    encode_captions(captions, out)


if __name__ == "__main__":
    run_script(main)
