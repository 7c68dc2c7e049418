"""Expands files, directories and glob patterns to image files, and counts what it skips."""

import glob
import logging
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pipeline_lib.errors import InputError
from pipeline_lib.photos import escape_control_characters, file_types
from pipeline_lib.photos.file_types import get_suffix, is_program_directory
from pipeline_lib.store.output_manifest import is_output_directory

log = logging.getLogger(__name__)

MAX_EXAMPLES = 5
VIDEO, SIDECAR, OTHER = "video", "sidecar", "other file"
HIDDEN, PROGRAM = "hidden item", "program folder"


@dataclass
class SkippedFiles:
    """What a search found besides readable images. It is complete once the search is exhausted."""

    unreadable: list[str] = field(default_factory=list)  # "PATH: cause" for each possible image or directory
    counts: Counter[str] = field(default_factory=Counter)  # of intentionally skipped entries, by kind
    examples: dict[str, dict[str, None]] = field(default_factory=dict)  # an ordered set for each kind

    def add(self, kind: str, example: str = "") -> None:
        self.counts[kind] += 1
        if example:
            examples = self.examples.setdefault(kind, {})
            if len(examples) <= MAX_EXAMPLES:  # one extra shows that the list is truncated
                examples[example] = None

    def add_file(self, name: str) -> None:
        self.add(_classify_file(name), get_suffix(name) or name)

    def format_summary(self) -> str:
        """Return a line such as "left out: 2 videos (.mov, .mp4)", or "" if nothing was skipped."""
        parts = []
        for kind, count in self.counts.most_common():
            part = f"{count} {kind}s" if count > 1 else f"{count} {kind}"
            examples = list(self.examples.get(kind, ()))
            if len(examples) > MAX_EXAMPLES:
                examples[MAX_EXAMPLES:] = ["..."]
            parts.append(f"{part} ({', '.join(examples)})" if examples else part)
        return f"left out: {', '.join(parts)}" if parts else ""

    def log_summary(self) -> None:
        for problem in self.unreadable:
            log.warning("failed: %s", escape_control_characters(problem))
        if self.counts:
            log.info("%s", escape_control_characters(self.format_summary()))


def is_image_name(name: str) -> bool:
    return get_suffix(name) in file_types.IMAGE_SUFFIXES


def find_images(locations: Iterable[str | Path], skipped: SkippedFiles | None = None) -> Iterator[Path]:
    """Return an iterator over the image files in `locations`, each once, by location and then by name.

    Memory use depends on the largest directory or pattern, not on the total number of images.

    Args:
        locations: Files, directories and glob patterns. Directories and patterns yield the files with an
            image extension. A file that is named explicitly may have another extension.
        skipped: Receives everything else that is found. By default, a summary is logged at the end.

    Raises:
        InputError: If a location does not exist or a pattern has no match. It is raised by the call itself.
    """
    search = _ImageSearch(skipped or SkippedFiles())
    locations = list(locations)
    for location in locations:
        for path in search.expand_location(str(location), is_only_location=len(locations) == 1):
            search.roots.setdefault(os.path.abspath(path), path)  # noqa: PTH100 (links keep their own names)
    return search.iterate_images(log_skipped=skipped is None)


def _classify_file(name: str) -> str:
    suffix = get_suffix(name)
    if suffix in file_types.VIDEO_SUFFIXES:
        return VIDEO
    return SIDECAR if suffix in file_types.SIDECAR_SUFFIXES else OTHER


@dataclass
class _ImageSearch:
    skipped: SkippedFiles
    roots: dict[str, Path] = field(default_factory=dict)  # by absolute path
    visited: set[str] = field(default_factory=set)  # the real paths of listed directories
    skipped_directories: set[Path] = field(default_factory=set)

    def expand_location(self, location: str, *, is_only_location: bool) -> list[Path]:
        """Return the files and directories to search for one of the user's locations."""
        path = Path(location)
        if not (location and os.path.lexists(location)) and any(character in location for character in "*?["):
            return self._expand_pattern(location)
        try:
            # A broken link with an image's name fails only that image. Any other may be an unmounted drive.
            os.stat(location, follow_symlinks=not is_image_name(location))  # noqa: PTH116
        except OSError as error:
            raise InputError(f"{location or 'an empty name'}: {error.strerror}") from None
        # Skip what a shell expansion such as `images/*` has named unintentionally.
        if path.is_dir() and not is_only_location and _is_program_data(path):
            self._skip_directory(path)
        elif not path.is_dir() and _classify_file(path.name) != OTHER:
            self.skipped.add_file(path.name)
        else:
            return [path]
        return []

    def _expand_pattern(self, pattern: str) -> list[Path]:
        literal_parts = Path(pattern).parts

        @cache
        def is_excluded(directory: Path) -> bool:
            """Return whether `directory` is in a program's directory that `pattern` does not name."""
            if directory.parent != directory and is_excluded(directory.parent):
                return True
            if directory.name in ("", *literal_parts) or not _is_program_data(directory):
                return False
            self._skip_directory(directory)
            return True

        matches, other_files = [], []
        for path in map(Path, sorted(glob.iglob(pattern, recursive=True))):  # noqa: PTH207 (may be absolute)
            is_directory = path.is_dir()
            if is_excluded(path if is_directory else path.parent):
                continue
            if is_directory or is_image_name(path.name):
                matches.append(path)
            else:
                other_files.append(path)
        if not matches:
            raise InputError(f"no image or directory matches {pattern}")
        walked = set(matches)
        for path in other_files:
            if path.parent not in walked:  # otherwise the walk counts it
                self.skipped.add_file(path.name)
        return matches

    def iterate_images(self, *, log_skipped: bool) -> Iterator[Path]:
        for root in self.roots.values():
            if root.is_dir():
                yield from self._walk(root)
            elif self._check_regular_file(root):
                yield root
        if log_skipped:
            self.skipped.log_summary()

    def _walk(self, root: Path) -> Iterator[Path]:
        stack = [(root, self._list_directory(root, is_root=True))]
        while stack:
            directory, names = stack[-1]
            name = next(names, None)
            if name is None:
                stack.pop()
            elif name.endswith("/"):
                stack.append((directory / name, self._list_directory(directory / name)))
            else:
                yield directory / name

    def _list_directory(self, directory: Path, *, is_root: bool = False) -> Iterator[str]:
        """Return the sorted images and subdirectories. To save memory, only a final "/" marks the latter."""
        absolute_path = os.path.abspath(directory)  # noqa: PTH100
        if not is_root and absolute_path not in self.roots and _is_program_data(directory):
            self._skip_directory(directory)
            return iter(())
        real_path = os.path.realpath(directory)
        if real_path in self.visited:  # named twice, or a cycle of links
            return iter(())
        self.visited.add(real_path)
        names: list[str] = []
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if name := self._classify_entry(directory, absolute_path, entry):
                        names.append(name)
        except OSError as error:
            self.skipped.unreadable.append(f"{directory}: {error.strerror}")
        return iter(sorted(names))

    def _classify_entry(self, directory: Path, absolute_path: str, entry: os.DirEntry[str]) -> str | None:
        """Return the name to list for `entry`, or None if it is skipped."""
        name = entry.name
        if name.startswith("."):
            self.skipped.add(HIDDEN)
            return None
        try:
            is_directory, is_file = entry.is_dir(), entry.is_file()
        except OSError:  # such as a link to itself
            is_directory = is_file = False
        if is_directory:
            return f"{name}/"
        if f"{absolute_path}{os.sep}{name}" in self.roots:
            return None
        if is_image_name(name):
            return name if is_file or self._check_regular_file(directory / name) else None
        if not is_file and entry.is_symlink() and not get_suffix(name):  # maybe an unmounted drive
            self._check_regular_file(directory / name)
        else:
            self.skipped.add_file(name)
        return None

    def _skip_directory(self, directory: Path) -> None:
        if directory not in self.skipped_directories:  # a pattern and a walk may both reach it
            self.skipped_directories.add(directory)
            self.skipped.add(PROGRAM, directory.name)

    def _check_regular_file(self, path: Path) -> bool:
        """Record `path` as unreadable unless it is a regular file. Opening a named pipe would block."""
        try:
            cause = None if stat.S_ISREG(path.stat().st_mode) else "not a regular file"
        except OSError as error:
            cause = error.strerror
        if cause:
            self.skipped.unreadable.append(f"{path}: {cause}")
        return not cause


def _is_program_data(directory: Path) -> bool:
    has_marker = any(os.path.lexists(directory / marker) for marker in file_types.PROGRAM_MARKERS)
    return has_marker or is_program_directory(directory.name) or is_output_directory(directory)
