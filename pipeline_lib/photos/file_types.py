"""Classifies files and directories by name."""

import fnmatch
import re

RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc", ".mef", ".mos"}
    | {".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"}
    | {".raw", ".bay", ".cs1", ".k25", ".mdc"}
)
IMAGE_SUFFIXES = RAW_SUFFIXES | (
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".heic", ".heif", ".hif"}
    | {".avif", ".jxl", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx"}
    | {".jif", ".apng", ".dib"}
)
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".insv", ".lrv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"}
    | {".mts", ".ogv", ".vob", ".webm", ".wmv"}
)
SIDECAR_SUFFIXES = frozenset({".xmp", ".aae", ".pp3", ".dop", ".thm"})

# Directories of thumbnails, deleted files and old versions, and applications' internal libraries.
PROGRAM_DIRECTORIES = {
    "Synology": ["@eaDir", "#recycle", "#snapshot", "@sharebin", "@SynoResource", "@tmp"],
    "QNAP": ["@Recycle", "@Recently-Snapshot", "@__thumb", "@Transcode"],
    "NetApp": ["~snapshot"],
    "Windows": ["$RECYCLE.BIN", "RECYCLER", "System Volume Information"],
    "macOS": ["__MACOSX", "Network Trash Folder", "iPod Photo Cache", "*.app"],
    "Apple's libraries": [
        "*.photoslibrary",
        "*.*photolibrary",
        "*.*aplibrary",
        "*.imovielibrary",
        "*.fcpbundle",
    ],
    "Lightroom": ["*.lrdata", "*.lrlibrary", "*.lrcat-data"],
    "Capture One": ["*.cocatalog", "CaptureOne"],
    "Nextcloud": ["appdata_????????????", "files_trashbin", "files_versions"],
}
# Files that mark their directory as one of the above.
PROGRAM_MARKERS = frozenset({"CACHEDIR.TAG", ".immich", ".ppstorage"})

_PROGRAM_DIRECTORY = re.compile(
    "|".join(fnmatch.translate(name) for names in PROGRAM_DIRECTORIES.values() for name in names),
    re.IGNORECASE,
)


def get_suffix(name: str) -> str:
    """Return the lower-case extension of `name` with its dot, or "" if it has none."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def is_program_directory(name: str) -> bool:
    return _PROGRAM_DIRECTORY.match(name) is not None
