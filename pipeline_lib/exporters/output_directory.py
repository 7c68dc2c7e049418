"""A directory as an output. A run replaces the files that its manifest lists, and keeps all others."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pipeline_lib.errors import InputError
from pipeline_lib.store.output_manifest import read_manifest, write_manifest

LOCK_NAME = ".wordsight-output.lock"


class OutputDirectory:
    """An output directory. `kind` describes its content, and is stored in its manifest."""

    def __init__(self, path: Path, kind: str) -> None:
        """Raise an InputError unless `path` is new, empty, or an earlier output of this `kind`."""
        self.path, self._kind = path, kind
        manifest = read_manifest(path)
        has_same_kind = manifest is not None and manifest["kind"] == kind
        if not has_same_kind and os.path.lexists(path) and not _is_empty(path):
            raise InputError(
                f"{path} exists, and is not {kind} that wordsight created: choose a new directory"
            )
        self._owned_files = self._find_owned_files()

    def is_available(self, name: str) -> bool:
        """Return whether a file with this relative path would replace nothing of the user's."""
        return name in self._owned_files or not os.path.lexists(self.path / name)

    @contextmanager
    def replace_files(self) -> Iterator[Path]:
        """Yield an empty directory, whose files replace those of the last run if the block succeeds."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(".partial", ".", self.path))
        try:
            yield staging_directory
            with FileLock(self.path / LOCK_NAME):
                self._commit_files(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # fails if it now holds the output
                    self.path.rmdir()

    def _commit_files(self, staging_directory: Path) -> None:
        old_files = self._find_owned_files()  # a concurrent run may have committed since this one began
        new_paths = [Path(parent, name) for parent, _, names in os.walk(staging_directory) for name in names]
        new_files = {
            path.relative_to(staging_directory).as_posix(): _read_stat_signature(path) for path in new_paths
        }
        # After a crash at any point, the manifest lists every file that either run created.
        write_manifest(self.path, self._kind, [*old_files.items(), *new_files.items()])
        for name in old_files:
            with suppress(OSError):
                (self.path / name).unlink()
                (self.path / name).parent.rmdir()  # succeeds after its last file
        for name in new_files:
            (self.path / name).parent.mkdir(exist_ok=True)
            if not os.path.lexists(self.path / name):
                (staging_directory / name).rename(self.path / name)
        write_manifest(self.path, self._kind, list(new_files.items()))

    def _find_owned_files(self) -> dict[str, str]:
        """Return the stat signatures of the manifest's files that are unchanged, by relative path."""
        manifest = read_manifest(self.path)
        if manifest is None:
            return {}
        listed = set(map(tuple, manifest["files"]))
        owned_files = {}
        # A walk, and not the manifest's names, so that no path outside the directory is ever removed.
        for parent, _, names in os.walk(self.path):
            for name in names:
                path = Path(parent, name)
                with suppress(FileNotFoundError):  # a concurrent run has removed it
                    entry = path.relative_to(self.path).as_posix(), _read_stat_signature(path)
                    if entry in listed:
                        owned_files[entry[0]] = entry[1]
        return owned_files


def _is_empty(path: Path) -> bool:
    return path.is_dir() and all(
        entry.name in (".DS_Store", LOCK_NAME) or entry.suffix == ".partial" for entry in path.iterdir()
    )


def _read_stat_signature(path: Path) -> str:
    if path.is_symlink():
        return ascii(str(path.readlink()))
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
