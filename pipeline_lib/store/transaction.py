"""Replaces several files of a directory as one transaction, and leaves its other files alone.

The directory cannot simply be renamed, since it may be the working directory or hold the user's files.
So a write has three steps:

1. The new files are written to `.wordsight-save/staging`.
2. That directory is renamed to `.wordsight-save/committed`. This is the commit.
3. The committed files are copied over the old ones, and `.wordsight-save` is removed.

While `committed` exists, readers use it, and the next writer repeats step 3. Readers write nothing.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import check_writable, copy_permissions
from pipeline_lib.store.file_identity import get_stat_signature
from pipeline_lib.store.records import read_json, write_json

JOURNAL_DIRECTORY = Path(".wordsight-save")
STAGING_DIRECTORY = JOURNAL_DIRECTORY / "staging"
COMMITTED_DIRECTORY = JOURNAL_DIRECTORY / "committed"
LOCK_NAME = ".wordsight-save.lock"


@contextmanager
def replace_files(
    directory: Path, manifest_name: str, list_owned_files: Callable[[Path], set[str]]
) -> Iterator[Path]:
    """Yield an empty directory, whose files replace the owned files of `directory` when the block succeeds.

    Args:
        directory: The destination. Other writers wait until the block has ended.
        manifest_name: A file that every version has. It is replaced last.
        list_owned_files: Returns the relative POSIX paths of the files that may be replaced or deleted.

    Raises:
        InputError: If a new file would replace one that is not owned. Nothing is changed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory):
        _finish_transaction(directory, manifest_name)
        staged_files = directory / STAGING_DIRECTORY / "files"
        staged_files.mkdir(parents=True)
        try:
            yield staged_files
            new_names, owned_names = _list_files(staged_files), list_owned_files(directory)
            check_replaceable(directory, new_names, owned_names)
            for name in new_names & owned_names:
                copy_permissions(directory / name, staged_files / name, is_replacement=True)
            write_json(staged_files.with_name("obsolete.json"), {"names": sorted(owned_names - new_names)})
            (directory / STAGING_DIRECTORY).rename(directory / COMMITTED_DIRECTORY)
        finally:
            _finish_transaction(directory, manifest_name)


def read_snapshot[T](directory: Path, manifest_name: str, read: Callable[[Path], T]) -> T:
    """Call `read` with a directory that holds one whole version, and again if a writer interfered."""
    committed_files = directory / COMMITTED_DIRECTORY / "files"
    manifests = (committed_files / manifest_name, directory / manifest_name)
    while True:
        signatures = list(map(get_stat_signature, manifests))
        try:
            result = read(committed_files if signatures[0] else directory)
        except Exception:
            if signatures == list(map(get_stat_signature, manifests)):
                raise
        else:
            if signatures == list(map(get_stat_signature, manifests)):
                return result


def check_replaceable(directory: Path, new_names: Iterable[str], owned_names: set[str]) -> None:
    """Raise unless writing `new_names` in `directory` would replace only owned, writable files."""
    for name in sorted(owned_names):
        check_writable(directory / name)
        if not os.access((directory / name).parent, os.W_OK):
            raise InputError(f"{(directory / name).parent} is read-only")
    for name in sorted(set(new_names) - owned_names):
        parents = [directory / parent for parent in PurePosixPath(name).parents]
        for path in [directory / name, *(parent for parent in parents if not parent.is_dir())]:
            if os.path.lexists(path):
                raise InputError(
                    f"{directory} already has {path.relative_to(directory).as_posix()}, which wordsight did "
                    "not write or which was edited since: move it, or name another directory"
                )


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with FileLock(directory / LOCK_NAME):
        try:
            yield
        finally:
            # filelock retries if the file that it has locked was unlinked. Windows refuses the unlink.
            with suppress(OSError):
                (directory / LOCK_NAME).unlink()


def _finish_transaction(directory: Path, manifest_name: str) -> None:
    """Apply a committed transaction, or discard an uncommitted one. It is safe to repeat after a crash."""
    committed = directory / COMMITTED_DIRECTORY
    if committed.exists():
        for name in read_json(committed / "obsolete.json")["names"]:
            _delete_file(directory, name)
        for name in [*sorted(_list_files(committed / "files") - {manifest_name}), manifest_name]:
            _copy_file(committed / "files" / name, directory / name, directory / JOURNAL_DIRECTORY / "copy")
        committed.rename(directory / STAGING_DIRECTORY)  # readers must not see it partly deleted
    with suppress(FileNotFoundError):
        shutil.rmtree(directory / JOURNAL_DIRECTORY)


def _delete_file(directory: Path, name: str) -> None:
    """Also delete the subdirectories that this leaves empty."""
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):  # the journal may be from another machine
        return
    path.unlink(missing_ok=True)
    for parent in PurePosixPath(name).parents[:-1]:
        with suppress(OSError):
            (directory / parent).rmdir()


def _copy_file(source: Path, destination: Path, temporary_path: Path) -> None:
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(0o600)
    with temporary_path.open("wb") as file:
        file.write(source.read_bytes())
        file.flush()
        os.fsync(file.fileno())
    copy_permissions(source, temporary_path, is_replacement=True)
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.replace(destination)


def _list_files(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
