"""Adds and removes taggers' keywords, and reads the user's own.

Each sidecar is updated in one transaction, and no image is written.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline_lib.errors import InputError
from pipeline_lib.photos.file_types import get_suffix
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from pipeline_lib.xmp.document import XmpDocument
from pipeline_lib.xmp.embedded import EmbeddedMetadata, read_embedded_metadata
from pipeline_lib.xmp.files import SidecarLocator, find_shared_sidecar, lock_sidecar, read_sidecar
from pipeline_lib.xmp.inheritance import InheritedMetadata, select_inherited_metadata
from pipeline_lib.xmp.keywords import SUBJECT, Keyword, collect_names, create_keyword, read_all_keywords
from pipeline_lib.xmp.migration import Version1Identity, load_record
from pipeline_lib.xmp.ownership import SidecarEditor
from pipeline_lib.xmp.record import RECORD_PROPERTY, SidecarRecord


class SidecarWriter:
    """Writes one tagger's tags as keywords. Use one instance per run.

    Args:
        vocabulary: The tagger's classes. A class's ancestors become the keyword's hierarchy.
        tagger_id: The id under which the tagger owns its keywords.
        source: The class list or tagger directory, as named on the command line. It identifies the
            keywords that the tagger wrote before sidecars stored ids.
    """

    def __init__(self, vocabulary: Vocabulary, tagger_id: str, source: Path) -> None:
        names = vocabulary.names
        self._keywords = {
            name: create_keyword([*(names[parent] for parent in vocabulary.get_ancestors(index)[::-1]), name])
            for index, name in enumerate(names)
        }
        self._tagger_id = tagger_id
        self._version_1_identity = Version1Identity(source, names)
        self._locator = SidecarLocator()

    def write_tags(self, image_path: Path, tags: Iterable[str]) -> None:
        """Replace this tagger's keywords for an image. A sidecar that is already current is not rewritten.

        Args:
            image_path: The image.
            tags: Class names.

        Raises:
            InputError: A sidecar is invalid, and was left unchanged.
            OSError: A file cannot be read or written.
        """
        keywords = sorted({self._keywords[name] for name in tags})

        def replace_claim(record: SidecarRecord) -> None:
            for claim_id, claimed in list(record.claims.items()):
                if claim_id == self._tagger_id or self._version_1_identity.owns_claim(claim_id, claimed):
                    del record.claims[claim_id]
            if keywords:
                record.claims = dict(sorted({**record.claims, self._tagger_id: keywords}.items()))

        for path in self._locator.find_sidecars(image_path) or [Path(f"{image_path}.xmp")]:
            _update_sidecar(image_path, path, replace_claim, adds_keywords=bool(keywords))


def remove_keywords(image_path: Path, locator: SidecarLocator) -> int:
    """Remove the keywords that any tagger added to an image's sidecars, and return their number.

    Raises:
        InputError: A sidecar is invalid, and was left unchanged.
        OSError: A file cannot be read or written.
    """
    removed: set[Keyword] = set()

    def clear_claims(record: SidecarRecord) -> None:
        removed.update(record.added_keywords)
        _clear_claims(record)

    for path in locator.find_sidecars(image_path):
        _update_sidecar(image_path, path, clear_claims, adds_keywords=False)
    return len(removed)


def read_user_keywords(image_path: Path, locator: SidecarLocator) -> list[Keyword]:
    """Return the keywords in an image and its sidecars, except those that a tagger added. Nothing is written.

    Raises:
        InputError: The metadata of the image or of a sidecar is invalid.
        OSError: A file cannot be read.
    """
    keywords: list[Keyword] = []
    ignored_names: set[str] = set()
    source = image_path
    try:
        embedded = read_embedded_metadata(image_path)
        for source in locator.find_sidecars(image_path):
            document = XmpDocument(read_sidecar(source) or b"")
            record = load_record(document, embedded)
            # The image may still have a keyword that the user deleted, or one that a photo manager
            # has copied into it from the sidecar.
            ignored_names |= collect_names(record.added_keywords).union(record.rejected_names)
            if record.inherits_metadata:
                ignored_names |= collect_names(record.inherited_keywords)
            if RECORD_PROPERTY in document:
                inherited = InheritedMetadata(keywords=record.inherited_keywords)
                editor = SidecarEditor(document, record, inherited)
                editor.apply_user_edits()
                _clear_claims(record)
                editor.apply_claims()
            keywords += read_all_keywords(document)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    keywords += [keyword for keyword in embedded.keywords if keyword[-1].casefold() not in ignored_names]
    return list(dict.fromkeys(keywords))


def _update_sidecar(
    image_path: Path, path: Path, update_claims: Callable[[SidecarRecord], None], *, adds_keywords: bool
) -> None:
    try:
        with lock_sidecar(path):
            content = read_sidecar(path)
            document = XmpDocument(content or b"")
            if not adds_keywords and RECORD_PROPERTY not in document:
                return
            original = bytes(document)
            editor = _create_editor(image_path, path, document, is_new=content is None)
            _apply_update(editor, update_claims)
            if editor.record.is_created and not document.list_properties() and not path.is_symlink():
                path.unlink(missing_ok=True)
            elif bytes(document) != original:
                with write_atomically(path, permissions_from=image_path) as temporary_path:
                    temporary_path.write_bytes(bytes(document))
                    if read_sidecar(path) != content:  # other programs do not take the lock
                        raise ValueError("another program changed it during the update")
    except ValueError as error:
        raise InputError(f"{path} was left as it is: {error}") from None


def _create_editor(image_path: Path, path: Path, document: XmpDocument, *, is_new: bool) -> SidecarEditor:
    shared_path = find_shared_sidecar(image_path)
    embedded = read_embedded_metadata(image_path)
    record = load_record(document, embedded)
    if RECORD_PROPERTY not in document:
        # Release 0.1 created sidecars with only SUBJECT, which hide the image's metadata as a new one would.
        is_bare = set(document.list_properties()) <= {SUBJECT.name}
        record.is_created, record.inherits_metadata = is_new, is_bare and path != shared_path
    record.image_suffix = get_suffix(image_path.name)
    shared = _read_user_content(shared_path) if shared_path and record.inherits_metadata else XmpDocument()
    return SidecarEditor(document, record, select_inherited_metadata(embedded, shared))


def _read_user_content(path: Path) -> XmpDocument:
    """Return a sidecar's content without what wordsight added, which may describe another image."""
    try:
        document = XmpDocument(read_sidecar(path) or b"")
    except ValueError:  # no program can read it, so there is nothing to hide
        return XmpDocument()
    record = load_record(document, EmbeddedMetadata())
    _apply_update(SidecarEditor(document, record, InheritedMetadata()), _clear_claims)
    return document


def _apply_update(editor: SidecarEditor, update_claims: Callable[[SidecarRecord], None]) -> None:
    editor.apply_user_edits()
    update_claims(editor.record)
    editor.apply_claims()
    editor.store_record()


def _clear_claims(record: SidecarRecord) -> None:
    record.claims.clear()
    record.rejected_names.clear()
