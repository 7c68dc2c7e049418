"""The result of `suggest`, and its form as a YAML class list. Importing this module does not import torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.errors import InputError
from pipeline_lib.store.output_file import replace_output
from pipeline_lib.store.s3 import check_output_location

HEADER = "# Classes from `wordsight suggest`, best first. Delete or rename any, and add your own."
SUFFIXES = (".yaml", ".yml", ".txt")


@dataclass(frozen=True)
class Suggestion:
    """One suggested class.

    Attributes:
        name: The class name.
        count: An estimate of the number of images that `wordsight tag` gives this tag.
        parent: The name of a broader class among the suggestions.
    """

    name: str
    count: int
    parent: str | None = None


@dataclass(frozen=True)
class Suggestions:
    """The classes that `suggest` found in a collection.

    Attributes:
        classes: The suggestions, best first.
        parents: The broader classes that only group several suggestions, such as "animal".
        image_count: The number of images in the collection, less `failures`.
        sample_size: The number of distinct images that were scored.
        failures: A message for each file that was found to be unreadable.
    """

    classes: list[Suggestion]
    parents: list[Suggestion]
    image_count: int
    sample_size: int
    failures: list[str]

    def format_yaml(self) -> str:
        """Return `classes` and `parents` as a class list, with each count in a comment."""
        lines = [HEADER, f"# Each number estimates how many of the {self.image_count:,} images get the tag."]
        width = max((len(_format_entry(entry)) for entry in [*self.classes, *self.parents]), default=0)
        for heading, entries in (("Suggestions", self.classes), ("Their parents", self.parents)):
            if entries:
                lines += ["", f"# {heading}"]
                lines += [f"{_format_entry(entry):{width}}  # {entry.count}" for entry in entries]
        return "\n".join(lines) + "\n"

    def save(self, path: str | os.PathLike, *, force: bool = False) -> None:
        """Write the class list. A file that has been edited is first copied to a backup beside it.

        Args:
            path: A `.yaml`, `.yml` or `.txt` file, or such an s3:// URL.
            force: Whether to replace a file that `suggest` did not write. It is backed up too.

        Raises:
            InputError: If there are no suggestions, or `path` has another suffix or other content.
        """
        location = os.fspath(path)
        if not self.classes:
            raise InputError(f"there are no suggestions to write to {location}")
        check_class_file_output(location, force=force)
        with replace_output(location) as temporary_path:
            temporary_path.write_text(self.format_yaml(), encoding="utf-8")


def check_class_file_output(location: str, *, force: bool) -> None:
    """Raise an InputError unless `Suggestions.save` may write `location`."""
    if not location.lower().endswith(SUFFIXES):
        raise InputError(f"the output file must end in {', '.join(SUFFIXES)}, but is '{location}'")
    check_output_location(location, "a class list", _has_header, force=force)


def _has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER.encode()


def _format_entry(suggestion: Suggestion) -> str:
    """No reference concept needs YAML quotes. The braces mark the line as YAML in a file of any name."""
    fields = f"parent: {suggestion.parent}" if suggestion.parent else ""
    return f"{suggestion.name}: {{{fields}}}"
