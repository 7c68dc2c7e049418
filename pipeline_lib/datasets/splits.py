"""Selection of a dataset's split."""

import re
from collections.abc import Collection
from pathlib import Path

from pipeline_lib.errors import InputError, format_truncated_list

TRAINING_SPLITS = ("trainval", "train", "training")
VALIDATION_SPLITS = ("val", "valid", "validation")
EVALUATION_SPLITS = ("test", "testing", *VALIDATION_SPLITS)


class MissingSplitError(InputError):
    """A dataset does not have the requested split."""


def is_split_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a split, such as `train`, `Valid` or `val2017`."""
    return re.sub(r"\d{4}$", "", name.lower()) in TRAINING_SPLITS + EVALUATION_SPLITS


def list_split_directories(root: Path) -> dict[str, Path]:
    """Return the subdirectories of `root` that have a split's name, by that name."""
    return {
        entry.name: entry for entry in sorted(root.iterdir()) if is_split_name(entry.name) and entry.is_dir()
    }


def choose_split(dataset: Path, available: Collection[str], requested: str | None, *, training: bool) -> str:
    """Return the `requested` split ("val" matches val2014), or the default training or evaluation one."""
    names = sorted(available)
    if not names:
        raise MissingSplitError(f"{dataset} has no split '{requested}', and no others")
    if len(names) == 1 and not requested:
        return names[0]
    default_names = TRAINING_SPLITS if training else EVALUATION_SPLITS
    synonyms = VALIDATION_SPLITS if requested and requested.lower() in VALIDATION_SPLITS else ()
    for candidate in [requested, *synonyms] if requested else default_names:
        matches = [name for name in names if name.lower() == candidate.lower()]
        matches = matches or [
            name for name in names if re.fullmatch(rf"{re.escape(candidate)}\d{{4}}", name, re.I)
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"{dataset} has several matching splits: name one of {format_truncated_list(matches, 12)}"
            )
    problem = f"has no split '{requested}'" if requested else "has several splits"
    raise MissingSplitError(f"{dataset} {problem}: name one of {format_truncated_list(names, 12)}")
