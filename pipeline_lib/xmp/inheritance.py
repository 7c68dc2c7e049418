"""Copies into a sidecar the metadata that it would otherwise hide, and keeps the copies current.

Once `IMG.jpg.xmp` exists, digiKam ignores the image's XMP and its descriptive Exif and IPTC tags, darktable
ignores its rating, label, texts and keywords, and darktable and Immich ignore `IMG.xmp`.
"""

from dataclasses import dataclass, field

from pipeline_lib.xmp.document import RDF, SYNTAX_NAMESPACES, XmpDocument
from pipeline_lib.xmp.embedded import EmbeddedMetadata
from pipeline_lib.xmp.keywords import DIGIKAM, Keyword, read_all_keywords
from pipeline_lib.xmp.record import SidecarRecord

# What darktable or digiKam imports into its catalogue, by prefix. "*" stands for every property.
DESCRIPTIVE_PROPERTIES = {
    "acdsee": ("caption", "notes", "rating"),
    "dc": ("creator", "description", "publisher", "rights", "title"),
    "digiKam": ("CaptionsAuthorNames", "CaptionsDateTimeStamps", "ColorLabel", "PickLabel"),
    "exif": ("UserComment",),
    "Iptc4xmpCore": ("*",),
    "Iptc4xmpExt": ("*",),
    "MicrosoftPhoto": ("Rating",),
    "MP": ("RegionInfo",),
    "mwg-rs": ("Regions",),
    "photoshop": (
        *("AuthorsPosition", "CaptionWriter", "Category", "City", "Country", "Credit", "Headline"),
        *("Instructions", "Source", "State", "SupplementalCategories", "TransmissionReference", "Urgency"),
    ),
    "xmp": ("Label", "Rating"),
    "xmpDM": ("good", "pick"),
    "xmpRights": ("*",),
}

# Groups of properties, each with prefixes of the Exif and IPTC keys that make a copy unnecessary, because a
# sidecar does not hide those tags. Such a copy is also harmful: any date in a sidecar makes Immich discard
# the image's dates and its time zone, which may come from GPS.
CAPTURE_PROPERTIES = {
    ("exif:DateTimeOriginal", "exif:GPSTimeStamp", "photoshop:DateCreated", "xmp:CreateDate"): (
        "Exif.Image.DateTimeOriginal",
        "Exif.Photo.DateTime",
        "Exif.Photo.OffsetTime",
        "Exif.GPSInfo.GPSLatitude",
        "Exif.GPSInfo.GPSTimeStamp",
        "Iptc.Application2.DateCreated",
        "Iptc.Application2.DigitizationDate",
    ),
    ("exif:GPSLatitude", "exif:GPSLongitude", "exif:GPSAltitude", "exif:GPSAltitudeRef"): (
        "Exif.GPSInfo.GPSLatitude",
    ),
    ("tiff:Orientation",): ("Exif.Image.Orientation",),
}

# darktable sorts a sidecar's keys as text before it saves. "[10]" then precedes "[1]", and the save fails.
MAX_STRUCTURE_ARRAY_LENGTH = 9


@dataclass(frozen=True)
class InheritedMetadata:
    """What programs would read for an image if its sidecar did not exist.

    Attributes:
        properties: The properties to copy.
        keywords: The keywords to copy.
        has_digikam_list: Whether the image embeds the list that Immich prefers to a sidecar's other lists.
    """

    properties: XmpDocument = field(default_factory=XmpDocument)
    keywords: list[Keyword] = field(default_factory=list)
    has_digikam_list: bool = False


def select_inherited_metadata(embedded: EmbeddedMetadata, shared: XmpDocument) -> InheritedMetadata:
    """Select what a sidecar must repeat.

    Args:
        embedded: The image's own metadata.
        shared: The user's content of `IMG.xmp`, which takes precedence. Empty if there is no such file.
    """
    properties = XmpDocument()
    for source in (embedded.document, shared):
        for name in source.list_properties():
            if _is_descriptive(name) and _can_darktable_save(source, name):
                properties.copy_property(name, source)
    for names, native_prefixes in CAPTURE_PROPERTIES.items():
        if any(name in shared for name in names):
            source = shared
        elif any(key.startswith(native_prefixes) for key in embedded.native_keys):
            continue
        else:
            source = embedded.document
        for name in names:
            properties.copy_property(name, source)
    keywords = list(dict.fromkeys(read_all_keywords(shared) + embedded.keywords))
    return InheritedMetadata(properties, keywords, DIGIKAM.name in embedded.document)


def refresh_copied_properties(document: XmpDocument, record: SidecarRecord, properties: XmpDocument) -> None:
    """Make `document` follow `properties`, except where the user has edited or deleted the copy."""
    for name in dict.fromkeys([*properties.list_properties(), *record.copied_digests]):
        copied_digest, source_digest = record.copied_digests.get(name), properties.compute_digest(name)
        if source_digest == copied_digest or document.compute_digest(name) != copied_digest:
            continue
        document.copy_property(name, properties)
        if source_digest is None:
            del record.copied_digests[name]
        else:
            record.copied_digests[name] = source_digest


def _is_descriptive(name: str) -> bool:
    prefix, _, local_name = name.partition(":")
    local_names = DESCRIPTIVE_PROPERTIES.get(prefix, ())
    return local_name in local_names or "*" in local_names


def _can_darktable_save(document: XmpDocument, name: str) -> bool:
    for element in document.find_elements(name):
        for item in element.iter(f"{RDF}li"):
            is_structure = len(item) > 0 or any(not tag.startswith(SYNTAX_NAMESPACES) for tag in item.attrib)
            if is_structure and len(item.getparent()) > MAX_STRUCTURE_ARRAY_LENGTH:
                return False
    return True
