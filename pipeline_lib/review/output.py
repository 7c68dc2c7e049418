"""Loads and saves the fine-tuned tagger in a review's output directory."""

from dataclasses import replace

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.tagger.identity import resolve_tagger_id
from pipeline_lib.tagger.tagger import Tagger


def load_fine_tuned_tagger(paths: ReviewPaths) -> Tagger | None:
    """Return the tagger that an earlier review saved, if there is one."""
    directory = paths.find_saved_tagger()
    return Tagger.load(directory) if directory else None


def save_fine_tuned_tagger(tagger: Tagger, paths: ReviewPaths) -> None:
    """Save a review's tagger. In a project this does nothing, since the pipeline builds the tagger."""
    if paths.output_directory is None:
        return
    paths.validate()
    paths.write_record()
    if tagger.id is None and paths.source:
        tagger = replace(tagger, id=resolve_tagger_id(paths.source))
    tagger.save(paths.output_directory)
