"""Encodes a manifest's images into Parquet shards of global and region features."""

from pathlib import Path

from pipeline_lib.projects.steps.encode_images import encode_manifest
from stages.common import run_script


def main(manifest: Path, out: Path, *, evaluation: bool = False) -> None:
    encode_manifest(manifest, out, is_evaluation_set=evaluation)


if __name__ == "__main__":
    run_script(main)
