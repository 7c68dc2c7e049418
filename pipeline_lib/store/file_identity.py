"""Identifies files by their metadata, without reading them. For content hashes, see digests.py."""

import ctypes
import os
import stat
import struct
import sys
from pathlib import Path

# From statx(2), whose `struct statx` has the same layout on all architectures.
AT_FDCWD = -100
STATX_BTIME = 0x800
STATX_SIZE = 256
STATX_BTIME_OFFSET = 80


def get_stat_signature(path: str | Path) -> str:
    """Return a string that changes whenever the file does, or "" if `path` is not a regular file.

    It includes the inode's change time, because editors can preserve the size and the modification time.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (creating a Path costs more than the call)
    except OSError:
        return ""
    if not stat.S_ISREG(status.st_mode):
        return ""
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_signature_reliable(signature: str, now_ns: int) -> bool:
    """Return whether any write after `now_ns` would change `signature`.

    Two writes within one tick of the file system's clock give the same signature. A tick is two seconds on a
    memory card, whose timestamps are multiples of 10 ms, and a few milliseconds elsewhere.
    """
    timestamps = [int(part) for part in signature.split()[2:]]
    return all(abs(now_ns - timestamp) > (2e7 if timestamp % 10**7 else 2e9) for timestamp in timestamps)


def get_file_identity(path: Path) -> str | None:
    """Return the inode number and birth time of `path`, or None if its file system has no birth times.

    Both survive a rename and an edit. The inode number alone is not enough, because
    ext4 gives a deleted file's number to the next new file.
    """
    status = path.stat()
    if sys.platform == "linux":
        birth_time = _get_linux_birth_time(path)
    else:
        birth_time = getattr(status, "st_birthtime", None)
    return f"{status.st_ino} {birth_time}" if birth_time else None


def _get_linux_birth_time(path: Path) -> int | None:
    """Return nanoseconds since the epoch. Python 3.14's `os` module has no call for this on Linux."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    buffer = ctypes.create_string_buffer(STATX_SIZE)
    if statx is None or statx(AT_FDCWD, os.fsencode(path), 0, STATX_BTIME, buffer) != 0:
        return None
    (mask,) = struct.unpack_from("I", buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, STATX_BTIME_OFFSET)
    return seconds * 10**9 + nanoseconds if mask & STATX_BTIME else None
