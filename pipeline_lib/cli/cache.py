"""`wordsight cache`: lists and removes the entries of cache directories."""

import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pipeline_lib.cli.options import create_option
from pipeline_lib.errors import InputError

if TYPE_CHECKING:
    from pipeline_lib.store.eviction import CacheEntry

KIND_DESCRIPTIONS = {
    "images": "image features",
    "digests": "content hashes of image files",
    "signatures": "tiny thumbnails that identify duplicate images",
    "scores": "the scores of a tagger or a method",
    "texts": "text embeddings",
    "thumbnails": "thumbnails of reviewed images",
    "outputs": "checksums of output files, to detect edits",
    "fingerprints": "image digests that match answers to images",
    "revisions": "the last change to each answer, for undo",
    "towers": "encoders converted for this machine",
    "checkpoints": "checkpoints of interrupted training",
    "replies": "language model responses",
}
SECONDS_PER_DAY = 86_400


def run_cache(
    directories: Annotated[
        list[Path] | None,
        Argument(
            metavar="[DIR]...", help="Cache directories; by default the user's and the current project's."
        ),
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove unused entries, and those from other versions of wordsight.")
    ] = False,
    days: Annotated[int, create_option("N", "--prune removes the entries unused for N days.", min=0)] = 30,
    clear: Annotated[
        list[str] | None,
        create_option(
            "KIND", "Remove all entries of a kind. `all` is every kind except `replies`. Repeatable."
        ),
    ] = None,
) -> None:
    """Show the content of the caches, or remove entries.

    Language model responses may have cost money, so only `--clear replies` removes them.
    """
    from pipeline_lib.store.eviction import get_size_limit, list_cache_entries

    cleared_kinds, max_idle_days = clear or [], days if prune else None
    entries_by_directory = {
        path.resolve(): list_cache_entries(path) for path in _resolve_directories(directories)
    }
    _check_kinds(
        cleared_kinds, [entry.kind for entries in entries_by_directory.values() for entry in entries]
    )
    for directory, entries in entries_by_directory.items():
        removed = [entry for entry in entries if _should_remove(entry, cleared_kinds, max_idle_days)]
        for entry in removed:
            entry.remove()
        print(directory, *_format_table(list_cache_entries(directory)), sep="\n  ")
        if cleared_kinds or prune:
            print(f"  Freed {_format_total_size(removed)}.")
        free_bytes = shutil.disk_usage(directory).free
        print(
            f"  The limit is {get_size_limit() / 1e9:g} GB, and the disk has {free_bytes / 1e9:.1f} GB free."
        )


def _resolve_directories(directories: list[Path] | None) -> list[Path]:
    from pipeline_lib.store.cache import get_cache_directory
    from pipeline_lib.store.project_layout import ProjectLayout

    if directories:
        for directory in directories:
            if not directory.is_dir():
                raise InputError(f"{directory} is not a directory")
        return directories
    project = ProjectLayout.find_enclosing(Path.cwd())
    if project and project.cache_directory.is_dir():
        return [get_cache_directory(), project.cache_directory]
    return [get_cache_directory()]


def _check_kinds(cleared_kinds: list[str], stored_kinds: list[str]) -> None:
    valid_kinds = dict.fromkeys([*KIND_DESCRIPTIONS, *stored_kinds, "all"])
    for kind in cleared_kinds:
        if kind not in valid_kinds:
            raise InputError(f"--clear {kind}: choose from {', '.join(valid_kinds)}")


def _should_remove(entry: CacheEntry, cleared_kinds: list[str], max_idle_days: int | None) -> bool:
    from pipeline_lib.store.eviction import LLM_RESPONSES

    if entry.kind in cleared_kinds:
        return True
    if entry.kind == LLM_RESPONSES:
        return False
    if "all" in cleared_kinds:
        return True
    if max_idle_days is None:
        return False
    return entry.outdated or time.time() - entry.used > max_idle_days * SECONDS_PER_DAY


def _format_table(entries: list[CacheEntry]) -> list[str]:
    if not entries:
        return ["The cache is empty."]
    groups: dict[tuple[bool, str], list[CacheEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.outdated, entry.kind].append(entry)
    lines = [f"{'kind':<13}{'size':>8}  last used   content"]
    for (is_outdated, kind), group in sorted(groups.items()):
        last_used = time.strftime("%Y-%m-%d", time.localtime(max(entry.used for entry in group)))
        description = KIND_DESCRIPTIONS.get(kind, "files")
        if is_outdated:
            description += ", from another version: --prune removes them"
        lines.append(f"{kind:<13}{_format_total_size(group):>8}  {last_used}  {description}")
    return [*lines, f"{'total':<13}{_format_total_size(entries):>8}"]


def _format_total_size(entries: list[CacheEntry]) -> str:
    from tqdm import tqdm

    size = sum(entry.size for entry in entries)
    return tqdm.format_sizeof(size, "B") if size else "0B"
