"""Checks that a new tagger may replace the one in its output directory."""

import os
from pathlib import Path

from pipeline_lib.annotations.paths import find_source_table
from pipeline_lib.errors import InputError
from pipeline_lib.tagger.identity import MANIFEST_NAME
from pipeline_lib.tagger.serialization import check_tagger_directory
from pipeline_lib.tagger.stored_answers import read_stored_answers
from pipeline_lib.tagger.tagger import Tagger


def check_build_output(directory: Path) -> None:
    """Raise an InputError if a build cannot be saved in `directory`, or would discard the user's work."""
    check_tagger_directory(directory, ["ridge"])
    existing = _load_existing_tagger(directory)
    if existing is None:
        return
    answer_count = len(read_stored_answers(existing))
    if answer_count:
        raise InputError(
            f"{directory} was fine-tuned on {answer_count} answers, which a build would discard: "
            "choose another directory, or run `wordsight review` to update it"
        )
    if existing.thresholds:
        raise InputError(
            f"{directory} has calibrated thresholds, which a build would discard: "
            "choose another directory, or delete this one"
        )


def check_calibration_output(directory: Path, tagger: Tagger | str | os.PathLike) -> None:
    """Raise an InputError unless a calibration of `tagger` can be saved in `directory` without a loss."""
    check_tagger_directory(directory, ["probe"])
    if find_source_table(directory):
        raise InputError(
            f"{directory} is the output of a review or a project, which would overwrite the calibration: "
            "choose another directory"
        )
    existing = _load_existing_tagger(directory)
    if existing is None:
        return
    source = tagger if isinstance(tagger, Tagger) else _load_existing_tagger(Path(tagger))
    retained_table_ids = {answer.table_id for answer in read_stored_answers(source)} if source else set()
    discarded_count = sum(
        answer.table_id not in retained_table_ids for answer in read_stored_answers(existing)
    )
    if discarded_count:
        raise InputError(
            f"{directory} was fine-tuned on {discarded_count} answers, which would be discarded: "
            "choose another directory"
        )


def _load_existing_tagger(directory: Path) -> Tagger | None:
    """Return the tagger in `directory`, or None if it is missing or corrupt."""
    if not (directory / MANIFEST_NAME).is_file():
        return None
    try:
        return Tagger.load(directory)
    except InputError, OSError:
        return None
