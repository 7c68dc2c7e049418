"""Reads the hidden file in which version 0.2 stored the file checksum of each row of an answers table."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pipeline_lib.annotations.fingerprint import Fingerprint
from pipeline_lib.annotations.image_digest import JPEG_SIGNATURE, PNG_SIGNATURE, split_metadata
from pipeline_lib.store.records import read_json

XMP_IDENTIFIERS = (b"http://ns.adobe.com/xap/1.0/\0", b"XML:com.adobe.xmp\0")  # in JPEG and in PNG


def read_checksums(table_path: Path) -> dict[str, Fingerprint]:
    """Return the fingerprints, which lack an image digest, by the path as the table spells it."""
    real_path = table_path.resolve()
    checksums_path = real_path.with_name(f".{real_path.name}.checksums")
    if not checksums_path.is_file():
        return {}
    return {name: Fingerprint(*checksum) for name, checksum in read_json(checksums_path)["photos"].items()}


def matches_without_xmp(path: Path, expected: Fingerprint) -> bool:
    """Return whether `path` is the file with the checksum `expected`, plus an XMP packet such as a rating."""
    with suppress(OSError):
        content = path.read_bytes()
        if content.startswith((JPEG_SIGNATURE, PNG_SIGNATURE)):
            original = b"".join(
                part
                for part, is_metadata in split_metadata(content)
                if not (is_metadata and any(identifier in part[:40] for identifier in XMP_IDENTIFIERS))
            )
            sha256 = hashlib.sha256(original).hexdigest()
            return expected.matches(Fingerprint.from_sha256(len(original), sha256))
    return False
