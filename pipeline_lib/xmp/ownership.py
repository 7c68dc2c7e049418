"""Updates a sidecar's keywords: applies the taggers' claims, and preserves the user's edits.

Edits are found by comparing each keyword list with its snapshot from the last update. A list that wordsight
creates hides the lists of lower priority, so it mirrors them until the user edits it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from pipeline_lib.xmp.document import XmpDocument
from pipeline_lib.xmp.inheritance import InheritedMetadata, refresh_copied_properties
from pipeline_lib.xmp.keywords import (
    DIGIKAM,
    HIERARCHICAL_LISTS,
    LIGHTROOM,
    MICROSOFT,
    SUBJECT,
    WRITABLE_LISTS,
    Keyword,
    KeywordList,
    collect_names,
    fold_case,
    merge_keywords,
    read_all_keywords,
    read_hierarchical_keywords,
)
from pipeline_lib.xmp.record import RECORD_PROPERTY, SidecarRecord


@dataclass(frozen=True)
class KeywordEdits:
    inserted: list[Keyword]
    deleted: list[Keyword]

    @staticmethod
    def from_versions(previous: list[Keyword], current: list[Keyword]) -> KeywordEdits:
        previous_set, current_set = set(previous), set(current)
        return KeywordEdits(
            inserted=[keyword for keyword in current if keyword not in previous_set],
            deleted=[keyword for keyword in previous if keyword not in current_set],
        )


class SidecarEditor:
    """Edits `document` and `record` in memory. Call `apply_user_edits` first, and `store_record` last."""

    def __init__(self, document: XmpDocument, record: SidecarRecord, inherited: InheritedMetadata) -> None:
        self.document, self.record, self.inherited = document, record, inherited

    def apply_user_edits(self) -> None:
        """Record which claimed keywords the user deleted, and repeat all edits in the managed lists."""
        edits = {source: self._find_edits(source) for source in WRITABLE_LISTS}
        self._release_edited_lists(edits)

        # Programs update SUBJECT along with LIGHTROOM, so the user typed each edited name that it still has.
        retyped = {keyword[-1:] for keyword in edits[LIGHTROOM].inserted + edits[LIGHTROOM].deleted}
        retyped &= set(SUBJECT.read_keywords(self.document))
        if retyped:
            self._add_user_subjects(collect_names(retyped))
            self._release_list(SUBJECT)

        deleted_subjects = set(edits[SUBJECT].deleted)
        deleted = {*edits[DIGIKAM].deleted, *edits[LIGHTROOM].deleted}
        for snapshot in self.record.list_snapshots.values():
            deleted.update(keyword for keyword in snapshot if keyword[-1:] in deleted_subjects)
        self._reject_keywords(deleted)
        self._remove_keywords(deleted, self._get_managed_lists())

        inserted = edits[DIGIKAM].inserted + edits[LIGHTROOM].inserted
        existing = read_hierarchical_keywords(self.document)
        standalone = merge_keywords(existing, edits[SUBJECT].inserted)
        inserted += KeywordEdits.from_versions(existing, standalone).inserted
        for target in self._get_managed_lists():
            target.add_keywords(self.document, inserted)

    def apply_claims(self) -> None:
        """Make the added keywords equal to those that are claimed and not rejected."""
        record = self.record
        claimed = [
            keyword
            for keywords in record.claims.values()
            for keyword in keywords
            if keyword[-1].casefold() not in record.rejected_names
        ]
        self._remove_added_keywords(set(record.added_keywords) - set(claimed))
        if claimed:
            self._create_lists(claimed)
        self._refresh_inherited_metadata()

        existing = read_hierarchical_keywords(self.document)
        subject_names = collect_names(SUBJECT.read_keywords(self.document))
        self._add_user_subjects(subject_names - collect_names(existing))
        record.user_subjects = sorted(subject_names & collect_names(claimed) & set(record.user_subjects))
        folded_keywords = set(map(fold_case, existing))
        for keyword in claimed:
            if fold_case(keyword) not in folded_keywords:
                folded_keywords.add(fold_case(keyword))
                record.added_keywords.append(keyword)
        record.added_keywords = sorted(set(record.added_keywords))
        for target in WRITABLE_LISTS:
            if target != DIGIKAM or self._has_list(DIGIKAM):
                target.add_keywords(self.document, record.added_keywords)

    def store_record(self) -> None:
        """Write the record into the document. If it has no claims or rejections, restore the document."""
        record = self.record
        if not record.claims and not record.rejected_names:
            self._restore_document()
            return
        record.list_snapshots = {
            source.name: sorted(set(source.read_keywords(self.document)))
            for source in WRITABLE_LISTS
            if self._has_list(source)
        }
        text = record.model_dump_json()
        if text != self.document.get_text(RECORD_PROPERTY):
            self.document.set_text(RECORD_PROPERTY, text)

    def _find_edits(self, source: KeywordList) -> KeywordEdits:
        current = source.read_keywords(self.document)
        previous = self.record.list_snapshots.get(source.name)
        if previous is None and source == DIGIKAM:
            # Immich saves an edit by creating this list from the one that it read.
            previous = self.record.list_snapshots.get(LIGHTROOM.name, [])
            if set(previous).isdisjoint(current):
                previous = []
        return KeywordEdits.from_versions(previous or [], current)

    def _release_edited_lists(self, edits: dict[KeywordList, KeywordEdits]) -> None:
        """Stop managing each list in which the user changed more than the added keywords."""
        added = set(self.record.added_keywords)
        for source in self._get_managed_lists():
            inserted, deleted = set(edits[source].inserted), set(edits[source].deleted)
            if source == SUBJECT:  # darktable repeats the levels of all hierarchies here
                levels = self.record.list_snapshots.get(LIGHTROOM.name, [])
                inserted -= {(name,) for keyword in levels for name in keyword}
                deleted -= {(name,) for keyword in added for name in keyword}
            if inserted or deleted - added:
                self._release_list(source)

    def _reject_keywords(self, deleted: set[Keyword]) -> None:
        claimed = {fold_case(keyword) for keywords in self.record.claims.values() for keyword in keywords}
        names = {keyword[-1] for keyword in claimed.intersection(map(fold_case, deleted))}
        self.record.rejected_names = sorted(names.union(self.record.rejected_names))
        self._remove_added_keywords(deleted.intersection(self.record.added_keywords))

    def _create_lists(self, claimed: list[Keyword]) -> None:
        """Create each missing list that some program needs in order to show `claimed`."""
        keywords = read_all_keywords(self.document)
        for target in (SUBJECT, LIGHTROOM, DIGIKAM):
            if not self._has_list(target) and (target != DIGIKAM or self._needs_digikam_list(claimed)):
                self.record.managed_lists.append(target.name)
                target.add_keywords(self.document, keywords)

    def _needs_digikam_list(self, claimed: list[Keyword]) -> bool:
        """Return whether digiKam or Immich would lose a keyword by falling back to LIGHTROOM.

        darktable does not update DIGIKAM, which then hides its edits, so the list is otherwise avoided.
        """
        if self.inherited.has_digikam_list or MICROSOFT.name in self.document:
            return True
        if any("/" in name for keyword in claimed for name in keyword):  # digiKam would replace it by "\"
            return True
        # Beside a sidecar that has no LIGHTROOM, only Immich shows the embedded keywords.
        hidden = set(self.inherited.keywords) - set(LIGHTROOM.read_keywords(self.document))
        is_managed = LIGHTROOM.name in self.record.managed_lists
        return bool(hidden) and is_managed and not self.record.inherits_metadata

    def _refresh_inherited_metadata(self) -> None:
        record = self.record
        targets = self._get_managed_lists()
        if record.inherits_metadata:
            refresh_copied_properties(self.document, record, self.inherited.properties)
        else:
            targets = [target for target in targets if target == DIGIKAM]
        if not targets:
            return
        edits = KeywordEdits.from_versions(record.inherited_keywords, self.inherited.keywords)
        self._remove_keywords(set(edits.deleted) - set(record.added_keywords), targets)
        for target in targets:
            target.add_keywords(self.document, edits.inserted)
        record.inherited_keywords = self.inherited.keywords
        if record.inherits_metadata:  # an added keyword that the user has since embedded is the user's
            record.added_keywords = KeywordEdits.from_versions(edits.inserted, record.added_keywords).inserted

    def _remove_added_keywords(self, keywords: set[Keyword]) -> None:
        """Remove `keywords` from every list, including those that other programs have copied them to."""
        record = self.record
        self._remove_keywords(keywords, (*HIERARCHICAL_LISTS, SUBJECT), record.user_subjects)
        record.added_keywords = [keyword for keyword in record.added_keywords if keyword not in keywords]

    def _remove_keywords(
        self, keywords: set[Keyword], targets: Collection[KeywordList], preserved_names: Collection[str] = ()
    ) -> None:
        """Remove `keywords` from `targets`. SUBJECT loses each level that no other keyword has."""
        for target in targets:
            if target != SUBJECT:
                target.remove_keywords(self.document, keywords)
        if SUBJECT in targets:
            used_names = collect_names(read_hierarchical_keywords(self.document)).union(preserved_names)
            levels = {
                (name,) for keyword in keywords for name in keyword if name.casefold() not in used_names
            }
            SUBJECT.remove_keywords(self.document, levels)

    def _restore_document(self) -> None:
        """Remove the record, the managed lists and the copies, except what the sidecar would then hide."""
        document, record = self.document, self.record
        document.delete_property(RECORD_PROPERTY)
        if self._has_only_copies():
            obsolete = [*record.managed_lists, *record.copied_digests]
        elif record.inherits_metadata and record.inherited_keywords:
            obsolete = [name for name in record.managed_lists if name == DIGIKAM.name]
        else:
            obsolete = record.managed_lists
        for name in obsolete:
            document.delete_property(name)

    def _has_only_copies(self) -> bool:
        """Return whether the user has changed nothing since the sidecar began to inherit metadata."""
        document, record = self.document, self.record
        expected = {*record.managed_lists, *record.copied_digests}
        if not record.is_created:
            expected.add(SUBJECT.name)
        return (
            LIGHTROOM.name in record.managed_lists
            and expected.issuperset(document.list_properties())
            and all(document.compute_digest(name) == digest for name, digest in record.copied_digests.items())
        )

    def _has_list(self, source: KeywordList) -> bool:
        return source.name in self.record.managed_lists or bool(self.document.get_items(source.name))

    def _get_managed_lists(self) -> list[KeywordList]:
        return [source for source in WRITABLE_LISTS if source.name in self.record.managed_lists]

    def _release_list(self, source: KeywordList) -> None:
        self.record.managed_lists = [name for name in self.record.managed_lists if name != source.name]

    def _add_user_subjects(self, names: set[str]) -> None:
        self.record.user_subjects = sorted(names.union(self.record.user_subjects))
