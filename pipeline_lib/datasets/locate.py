"""Locating the files in a list that may have been written on another system."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

SAMPLE_SIZE = 50  # the number of names that are tried in each candidate directory


def normalize_file_name(name: str) -> str:
    """Return a key that ignores letter case, Unicode normalization and surrounding whitespace."""
    return unicodedata.normalize("NFC", name.strip().casefold())


class PathResolver:
    """Maps paths to their spelling on disk. For example, macOS stores NFD where a spreadsheet has NFC."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def resolve(self, path: Path) -> Path:
        """Return the one existing file that `path` can mean, or otherwise `path` itself."""
        if os.path.lexists(path) or path.parent == path:
            return path
        directory = self.resolve(path.parent)
        if directory not in self._listings:
            listing = self._listings[directory] = {}
            with suppress(OSError):
                for entry in directory.iterdir():
                    listing.setdefault(normalize_file_name(entry.name), []).append(entry.name)
        names = self._listings[directory].get(normalize_file_name(path.name), [])
        composed = unicodedata.normalize("NFC", path.name)
        names = [name for name in names if unicodedata.normalize("NFC", name) == composed] or names
        return directory / names[0] if len(names) == 1 else path


def locate_files(names: Sequence[str], directories: Iterable[Path], *, flat: bool = False) -> list[Path]:
    """Resolve `names` in the first of `directories` that contains the most of a sample of them.

    With `flat`, the files may also be directly in that directory, without the subdirectories in `names`.
    """
    variants = [names, [name.rpartition("/")[2] for name in names]] if flat else [names]
    return _locate_best_variant(variants, list(directories))


def locate_relocated_files(name_variants: Sequence[Sequence[str]], directories: Sequence[Path]) -> list[Path]:
    """Find files whose paths begin with directories of another machine or of a server.

    The same number of leading components is dropped from every path, as few as possible, and never so many
    that two paths become one.

    Args:
        spellings: One or more lists that name the same files in the same order.
        directories: Where the remaining paths may start.
    """
    suffix_lists = [list(map(list_path_suffixes, names)) for names in name_variants]
    max_depth = max((len(options) for suffixes in suffix_lists for options in suffixes), default=1)
    variants = [
        [options[min(depth, len(options) - 1)] for options in suffixes]
        for depth in range(max_depth)
        for suffixes in suffix_lists
    ]
    distinct_count = len(set(variants[0]))
    return _locate_best_variant(
        [variant for variant in variants if len(set(variant)) >= distinct_count], directories
    )


def list_path_suffixes(name: str) -> list[str]:
    """Return `a/b/c.jpg`, `b/c.jpg` and `c.jpg` for `a/b/c.jpg`."""
    parts = name.replace("\\", "/").rstrip("/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _locate_best_variant(variants: Sequence[Sequence[str]], directories: Sequence[Path]) -> list[Path]:
    resolver = PathResolver()

    def count_existing_files(candidate: tuple[Path, Sequence[str]]) -> int:
        directory, names = candidate
        sample = names[:: max(1, len(names) // SAMPLE_SIZE)]
        return sum(os.path.isfile(resolver.resolve(directory / name)) for name in sample)  # noqa: PTH113 (never raises)

    candidates = ((directory, names) for names in variants for directory in directories)
    directory, names = max(candidates, key=count_existing_files)
    return [resolver.resolve(directory / name) for name in names]
