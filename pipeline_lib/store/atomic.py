"""Atomic file writes, and checks that an output path does not hold a user's file."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline_lib.errors import InputError


@contextmanager
def write_atomically(path: Path, permissions_from: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    As with a plain write, a symbolic link is followed, a read-only file is an error, and an existing file
    keeps its owner and permissions.

    Args:
        path: The destination. Missing parent directories are created.
        permissions_from: A file whose owner and permissions are used if `path` does not exist yet.
    """
    path = Path(os.path.realpath(path))
    exists = os.path.lexists(path)
    if exists:
        check_writable(path)
    source = path if exists else permissions_from
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            temporary_path.touch(0o600 if source else 0o666)  # private until the permissions are copied
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if source:
            copy_permissions(source, temporary_path, is_replacement=exists)
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def check_output(
    path: Path, description: str, is_previous_output: Callable[[Path], bool], *, force: bool = False
) -> None:
    """Check that writing `path` would replace nothing but a previous output. Call it before the work.

    Args:
        path: The output file.
        description: The type of output, for the error message, such as "a file of tags".
        is_previous_output: Recognizes that type by its content. An exception counts as False.
        force: Whether any writable file may be replaced.

    Raises:
        InputError: If `path` exists and has other content.
    """
    if not path.exists():
        return
    check_writable(path)
    with suppress(Exception):  # the file may have any format, and each parser raises its own exceptions
        force = force or path.stat().st_size == 0 or is_previous_output(path)
    if not force:
        raise InputError(
            f"{path} exists, and is not {description} that wordsight wrote: name another file, "
            "or replace it with --force"
        )


def check_writable(path: Path) -> None:
    """Raise unless `path` is a regular file that this process may write."""
    if not path.is_file():
        raise InputError(f"{path} is {'a directory' if path.is_dir() else 'not a regular file'}")
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


def copy_permissions(source: Path, destination: Path, *, is_replacement: bool) -> None:
    """Copy the owner and permissions of `source`, as far as the user and the file system can.

    A replacement of `source` also gets its extended attributes, which hold the access control lists.
    """
    status = source.stat()
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):  # set the group first, since only root may set the owner
            with suppress(OSError):
                os.chown(destination, owner, status.st_gid)
    with suppress(OSError):
        if is_replacement:
            shutil.copystat(source, destination)
            os.utime(destination)
        else:
            destination.chmod(status.st_mode & 0o666 | stat.S_IWUSR)
