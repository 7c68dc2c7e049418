"""The stage `plausibility`."""

from pathlib import Path

from pipeline_lib.captions.plausibility import PlausibilityParams, mark_implausible_captions
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.records import read_frame, write_frame


def write_judged_captions(generated_file: Path, output_file: Path) -> None:
    """Mark the generated captions that describe an implausible scene, and write all captions."""
    params = read_param("plausibility", PlausibilityParams)
    captions = mark_implausible_captions(read_frame(generated_file), params, get_project_cache_directory())
    write_frame(output_file, captions)
