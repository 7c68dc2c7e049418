"""Reads the metadata embedded in an image.

darktable and digiKam read images with Exiv2, as this module does, so a sidecar cannot hide from them what
this module cannot read.
"""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import exiv2
from ftfy import guess_bytes

from pipeline_lib.xmp.document import XmpDocument
from pipeline_lib.xmp.keywords import (
    SUBJECT,
    Keyword,
    create_keyword,
    merge_keywords,
    read_hierarchical_keywords,
)

# The only Exif tags that a sidecar hides.
DESCRIPTIVE_EXIF_KEYS = (
    "Exif.Image.ImageDescription",
    "Exif.Image.Copyright",
    "Exif.Image.Artist",
    "Exif.Image.Rating",
    "Exif.Photo.UserComment",
)


@dataclass(frozen=True)
class EmbeddedMetadata:
    """An image's own metadata.

    Attributes:
        document: Its XMP, completed from IPTC and `DESCRIPTIVE_EXIF_KEYS`.
        keywords: Its keywords from XMP, IPTC and Exif.
        native_keys: The Exiv2 keys of all its Exif and IPTC tags.
    """

    document: XmpDocument = field(default_factory=XmpDocument)
    keywords: list[Keyword] = field(default_factory=list)
    native_keys: frozenset[str] = frozenset()


@contextmanager
def _mute_exiv2() -> Iterator[None]:
    """Exiv2 logs every irregular tag, and its log level is global to the process."""
    previous_level = exiv2.LogMsg.level()
    exiv2.LogMsg.setLevel(exiv2.LogMsg.Level.mute)
    try:
        yield
    finally:
        exiv2.LogMsg.setLevel(previous_level)


@_mute_exiv2()
def read_embedded_metadata(image_path: Path) -> EmbeddedMetadata:
    """Return the metadata in `image_path`, which is empty if Exiv2 does not support the file."""
    with image_path.open("rb") as file:
        try:
            # Exiv2 cannot open every file name, and it reads only a small part of the mapping.
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            image = exiv2.ImageFactory.open(content)
            image.readMetadata()
        except exiv2.Exiv2Error, ValueError:
            return EmbeddedMetadata()
    exif, iptc = image.exifData(), _decode_iptc(image.iptcData())
    document = _convert_to_xmp(image.xmpData(), iptc, _decode_descriptive_exif(exif))
    names = [datum.toString() for datum in iptc if datum.tagName() == "Keywords"]
    names += _read_windows_keywords(exif)
    flat_keywords = SUBJECT.read_keywords(document) + [create_keyword([name]) for name in names if name]
    return EmbeddedMetadata(
        document,
        merge_keywords(read_hierarchical_keywords(document), flat_keywords),
        frozenset(datum.key() for tags in (exif, iptc) for datum in tags),
    )


def _decode_text(text: str) -> str:
    """Old programs wrote Exif and IPTC in Windows-1252, padded with characters that XML forbids."""
    text, _ = guess_bytes(text.encode(errors="surrogateescape"))
    return re.sub(r"[\0-\x08\x0b-\x1f]", "", text).strip()


def _decode_descriptive_exif(exif: Any) -> Any:
    decoded = exiv2.ExifData()
    for key in DESCRIPTIVE_EXIF_KEYS:
        if key in exif:
            text = _decode_text(re.sub(r"^charset=\w+ ", "", exif[key].toString()))
            if text and text != "binary comment":
                decoded[key] = text
    return decoded


def _decode_iptc(iptc: Any) -> Any:
    decoded = exiv2.IptcData()
    for datum in iptc:
        is_text = datum.typeId() == exiv2.TypeId.string and "Application2" in datum.key()
        value = exiv2.StringValue(_decode_text(datum.toString())) if is_text else datum.getValue()
        decoded.add(exiv2.IptcKey(datum.key()), value)
    decoded["Iptc.Envelope.CharacterSet"] = "\x1b%G"  # UTF-8
    return decoded


def _read_windows_keywords(exif: Any) -> list[str]:
    if "Exif.Image.XPKeywords" not in exif:
        return []
    content = bytes(map(int, exif["Exif.Image.XPKeywords"].toString().split()))
    return [_decode_text(name) for name in content.decode("utf-16-le", "ignore").split(";")]


def _convert_to_xmp(xmp: Any, iptc: Any, exif: Any) -> XmpDocument:
    """Merge the three formats. XMP takes precedence over IPTC, and IPTC over Exif."""
    sidecar = exiv2.ImageFactory.create(exiv2.ImageType.xmp)
    sidecar.setXmpData(xmp)
    sidecar.setIptcData(iptc)
    sidecar.setExifData(exif)
    try:
        sidecar.writeMetadata()
    except exiv2.Exiv2Error as error:  # a sidecar without this metadata would hide it
        raise ValueError(f"the image's embedded metadata cannot be copied ({error})") from None
    content = bytes(sidecar.data())
    is_empty = len(xmp) == 0 and b"rdf:RDF" not in content  # Exiv2 then writes only a header
    return XmpDocument(b"" if is_empty else content)
