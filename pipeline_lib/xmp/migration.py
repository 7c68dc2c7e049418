"""Reads the record in a sidecar, and migrates format version 1.

Version 1 had no tagger ids. A claim held a hash of the path of the tagger's answers table, its class count
and a sample of its class names' hashes. These become a provisional id, which the tagger replaces by its own
id on its next run. Version 1 also copied all embedded XMP, and did not record which lists it created.
"""

import hashlib
import json
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.xmp.document import XmpDocument
from pipeline_lib.xmp.embedded import EmbeddedMetadata
from pipeline_lib.xmp.keywords import (
    DIGIKAM,
    LIGHTROOM,
    SUBJECT,
    WRITABLE_LISTS,
    Keyword,
    KeywordList,
    collect_names,
    create_keyword,
)
from pipeline_lib.xmp.record import FORMAT_VERSION, RECORD_PROPERTY, SidecarRecord, StoredKeyword

PROVISIONAL_ID_PREFIX = "version-1:"
CLASS_SAMPLE_SIZE = 16


class Version1Claim(BaseModel):
    place: str  # the path hash
    classes: int  # the class count
    sample: str  # the smallest class hashes
    keywords: list[StoredKeyword]


class Version1Record(BaseModel):
    photo: str  # the image suffix
    made: str  # if wordsight created the sidecar: its digest without the added items
    claims: list[Version1Claim]
    added: dict[str, list[str]]  # the added items, by list


class Version1Identity:
    """Recognizes the claims that a tagger wrote in version 1.

    Args:
        source: The class list or tagger directory, as named on the command line.
        class_names: The tagger's classes.
    """

    def __init__(self, source: Path, class_names: Sequence[str]) -> None:
        self._path_hashes = {_hash_text(os.path.realpath(path)) for path in _list_table_paths(source)}
        self._names = collect_names([create_keyword(class_names)])
        self._class_hashes = {
            _hash_text(unicodedata.normalize("NFC", name).strip().casefold()) for name in class_names
        }
        self._sample = sorted(self._class_hashes)[:CLASS_SAMPLE_SIZE]

    def owns_claim(self, claim_id: str, keywords: list[Keyword]) -> bool:
        """Return whether the claim came from the same path, or from the same classes at another path."""
        if not claim_id.startswith(PROVISIONAL_ID_PREFIX):
            return False
        path_hash, class_count, *sample = claim_id.removeprefix(PROVISIONAL_ID_PREFIX).split()
        if path_hash in self._path_hashes:
            is_unrelated = int(class_count) == len(sample) and self._class_hashes.isdisjoint(sample)
            return not is_unrelated
        has_same_classes = int(class_count) == len(self._class_hashes) and sample == self._sample
        return has_same_classes and collect_names(keywords) <= self._names


def load_record(document: XmpDocument, embedded: EmbeddedMetadata) -> SidecarRecord:
    """Return the record of `document` in the current format, or an empty one if it has none.

    Raises:
        ValueError: The record is corrupt, or has a newer format.
    """
    text = document.get_text(RECORD_PROPERTY)
    if not text:
        return SidecarRecord()
    try:
        content = json.loads(text)
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise ValueError(f"its {RECORD_PROPERTY} has format version {version}: upgrade wordsight")
        if version == 1:
            return _migrate_version_1(Version1Record.model_validate(content), document, embedded)
        return SidecarRecord.model_validate(content)
    except json.JSONDecodeError, ValidationError, KeyError, TypeError:
        raise ValueError(f"its {RECORD_PROPERTY} is corrupt") from None


def _migrate_version_1(
    old: Version1Record, document: XmpDocument, embedded: EmbeddedMetadata
) -> SidecarRecord:
    record = SidecarRecord(
        image_suffix=old.photo, is_created=bool(old.made), inherits_metadata=bool(old.made)
    )
    for claim in old.claims:
        claim_id = f"{PROVISIONAL_ID_PREFIX}{claim.place} {claim.classes} {claim.sample}"
        record.claims[claim_id] = [create_keyword(keyword) for keyword in claim.keywords]

    added = {source: set(map(source.parse_item, old.added.get(source.name, []))) for source in WRITABLE_LISTS}
    others = {source: set(source.read_keywords(document)) - added[source] for source in WRITABLE_LISTS}
    record.added_keywords = sorted(added[DIGIKAM] & added[LIGHTROOM])
    leaves = {keyword[-1:] for keyword in record.added_keywords}
    record.user_subjects = sorted(collect_names(leaves - added[SUBJECT]))

    is_unchanged = bool(old.made) and old.made == _compute_version_1_digest(document, added)
    if is_unchanged:
        managed_lists = list(WRITABLE_LISTS)
        record.inherited_keywords = sorted(others[LIGHTROOM])
    else:
        managed_lists = _infer_managed_lists(document, others, record, embedded)
        record.inherited_keywords = embedded.keywords if old.made else []
    record.managed_lists = [source.name for source in managed_lists]
    record.list_snapshots = {source.name: sorted(added[source] | others[source]) for source in WRITABLE_LISTS}
    if DIGIKAM in managed_lists and not is_unchanged:  # it shows what LIGHTROOM held before the user's edits
        record.list_snapshots[LIGHTROOM.name] = sorted(added[LIGHTROOM] | others[DIGIKAM])

    if old.made:  # the next refresh removes the copies that are no longer inherited
        excluded = {RECORD_PROPERTY, *(source.name for source in WRITABLE_LISTS)}
        for name in document.list_properties():
            digest = document.compute_digest(name)
            is_copy = is_unchanged or digest == embedded.document.compute_digest(name)
            if digest and is_copy and name not in excluded:
                record.copied_digests[name] = digest
    return record


def _infer_managed_lists(
    document: XmpDocument,
    others: dict[KeywordList, set[Keyword]],
    record: SidecarRecord,
    embedded: EmbeddedMetadata,
) -> list[KeywordList]:
    """Return the lists that version 1 appears to have created, and whose keywords all exist elsewhere."""
    inherited = set(embedded.keywords)
    managed_lists = []
    if record.is_created and collect_names(others[SUBJECT]) <= collect_names(
        [*inherited, *record.added_keywords]
    ):
        managed_lists.append(SUBJECT)
    if record.is_created:
        if others[LIGHTROOM] <= inherited:
            managed_lists.append(LIGHTROOM)
    elif _has_version_1_layout(document, LIGHTROOM) and others[LIGHTROOM] <= others[SUBJECT]:
        managed_lists.append(LIGHTROOM)
    is_stale = others[DIGIKAM] != others[LIGHTROOM]
    is_candidate = record.is_created or is_stale or _has_version_1_layout(document, DIGIKAM)
    if is_candidate and others[DIGIKAM] <= others[LIGHTROOM] | inherited:
        managed_lists.append(DIGIKAM)
    return managed_lists


def _has_version_1_layout(document: XmpDocument, source: KeywordList) -> bool:
    """Version 1 wrote the lists that it created with line breaks but no indentation."""
    elements = document.find_elements(source.name)
    return any(element.tail == "\n" and element.findtext("*") == "\n" for element in elements)


def _compute_version_1_digest(document: XmpDocument, added: dict[KeywordList, set[Keyword]]) -> str:
    original = XmpDocument(bytes(document))
    original.delete_property(RECORD_PROPERTY)
    for source, keywords in added.items():
        source.remove_keywords(original, keywords)
    elements = [(node.tag, node.items(), (node.text or "").strip()) for node in original.rdf.xpath("*//*")]
    return hashlib.sha256(repr((elements, original.rdf.xpath("*/@*[. != '']"))).encode()).hexdigest()[:16]


def _list_table_paths(source: Path) -> list[Path]:
    """Return the paths that the answers table of `source` may have had in version 1."""
    source = Path(os.path.abspath(source))  # noqa: PTH100 - version 1 did not resolve links here
    if project := ProjectLayout.from_tagger_directory(source):
        return [project.answers_table]
    name = source.name if source.is_dir() else source.stem
    paths = [source.parent / f"{stem}-answers.csv" for stem in (name, name.removesuffix("-taught"))]
    with suppress(OSError, ValueError, KeyError):  # only a fine-tuned tagger names its table
        table = json.loads((source / "review.json").read_bytes())["table"]
        paths.append(Path(os.path.normpath(source / table)))
    return paths


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]
