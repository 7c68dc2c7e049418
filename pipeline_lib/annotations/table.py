"""The answers table: a CSV label table in which each row is bound to an image by its fingerprint.

The file is the whole store. A write takes a lock, reads what other processes have written, and replaces the
file atomically, so a crash leaves the table as it was before or after an answer.
"""

import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from pipeline_lib.annotations.document import ImageRecord, read_document
from pipeline_lib.annotations.fingerprint import Fingerprint, Fingerprinter, FingerprintIndex
from pipeline_lib.annotations.labels import edit_labels, read_labels
from pipeline_lib.annotations.layouts import select_layout
from pipeline_lib.annotations.migration import read_checksums
from pipeline_lib.datasets.image_set import ImageSet, get_image_id, to_absolute_path
from pipeline_lib.datasets.read import is_export
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos.discovery import is_image_name
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.vocabulary.labels import UNKNOWN, propagate_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary, normalize_name

LOCK_TIMEOUT_SECONDS = 60

log = logging.getLogger(__name__)


class ImageFile(NamedTuple):
    path: Path
    fingerprint: Fingerprint


class AnsweredImage(NamedTuple):
    path: Path  # where it was last seen; another image may be there now
    fingerprint: Fingerprint | None  # None if the table records none and the file cannot be read
    labels: np.ndarray  # int8 [classes], with those that parents and groups imply


class AnswerTable:
    """Reads and writes a table of answers. A missing file is an empty table.

    Args:
        path: The CSV file. It may be any label table; writing keeps its layout, rows and columns.
        vocabulary: The classes to read and write.
        use_cache: Whether to cache the fingerprints of image files.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary, *, use_cache: bool = True) -> None:
        if path.suffix.lower() != ".csv":
            raise InputError(f"{path}: answers are kept as CSV, so the table's name must end in .csv")
        self.path, self.vocabulary = to_absolute_path(path), vocabulary
        self.fingerprinter = Fingerprinter(use_cache=use_cache)
        project = ProjectLayout.from_answers_table(self.path)
        self._root = project.root if project else self.path.parent  # images inside it get relative paths
        # A table created in place of a deleted one is a different table.
        self._default_id = zlib.crc32(bytes(self.path.resolve())) if path.exists() else secrets.randbits(32)
        self._content: bytes | None = None
        if path.exists() and is_export(path):
            raise InputError(
                f"{path} is the output of another command or program, so answers cannot be added to it: "
                "name another table with --labels"
            )
        self.refresh()

    @property
    def id(self) -> int:
        """Identifies the table wherever it is moved. It is stored by the first write."""
        return self._document.table_id if self._document.table_id is not None else self._default_id

    @property
    def has_stored_id(self) -> bool:
        return self._document.table_id is not None

    @property
    def revision(self) -> int:
        """Changes whenever the file's content does."""
        return hash(self._content)

    def refresh(self) -> bool:
        """Read the file again if another program has changed it, and return whether one had."""
        content = self.path.read_bytes() if self.path.exists() else b""
        if content == self._content:
            return False
        document = read_document(self.path, self.fingerprinter)
        self._labels = read_labels(document, self.vocabulary, self.path)
        self._document, self._content = document, content
        # Readers resolve all relative paths against one directory, which need not be the table's.
        self._allows_relative_paths = all(
            to_absolute_path(self.path.parent / record.name) == record.path for record in self._labels
        )
        return True

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._content = vocabulary, None
        self.refresh()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Block other writers. The operating system releases the lock if its holder is killed."""
        real_path = self.path.resolve()  # two links to one table share its lock
        real_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(real_path.with_name(f".{real_path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS):
            yield

    def get_images(self) -> list[AnsweredImage]:
        """Return each image that has a label, once. Where the rows of two copies disagree, the last wins."""
        records = [record for record, labels in self._labels.items() if (labels != UNKNOWN).any()]
        index = FingerprintIndex(record.fingerprint for record in records)
        labels = np.full((len(records), len(self.vocabulary)), UNKNOWN, np.int8)
        first_positions = set()
        for position, record in enumerate(records):
            first = min(index.find_all(record.fingerprint), default=position)
            first_positions.add(first)
            np.copyto(labels[first], self._labels[record], where=self._labels[record] != UNKNOWN)
        labels = propagate_labels(self.vocabulary, labels)
        return [
            AnsweredImage(records[i].path, records[i].fingerprint, labels[i]) for i in sorted(first_positions)
        ]

    def locate_images(
        self, candidates: Sequence[ImageFile] = ()
    ) -> list[tuple[AnsweredImage, ImageFile | None]]:
        """Return `get_images`, each with a file that holds it now, or None if there is none.

        An image is searched at its recorded paths, among `candidates`, and in its recorded directory.
        """
        files = list(locate_records(self._labels, candidates, self.fingerprinter).values())
        index = FingerprintIndex(file.fingerprint for file in files)
        images = self.get_images()
        positions = [index.find_all(image.fingerprint) for image in images]
        return [
            (image, files[found[0]] if found else None)
            for image, found in zip(images, positions, strict=True)
        ]

    def read_image_set(self) -> ImageSet:
        """Return the answered images that can be found, at their current paths."""
        located = self.locate_images()
        if not located:
            raise InputError(f"{self.path} has no answers for any of the {len(self.vocabulary)} classes")
        paths = [file.path for _, file in located if file]
        if not paths:
            raise InputError(f"{self.path}: none of its {len(located)} answered images can be found")
        labels = np.stack([image.labels for image, file in located if file])
        images = ImageSet(paths, list(map(get_image_id, paths)), self.vocabulary.names, labels)
        missing = [str(image.path) for image, file in located if not file]
        if missing:
            return images.with_notes(
                f"{len(missing)} answered images are missing or changed: {format_truncated_list(missing, 3)}"
            )
        return images

    def update_records(self, candidates: Sequence[ImageFile]) -> None:
        """Save the current paths of moved images, and the fingerprints that rows lack.

        A table that a review has never written to stays unchanged, and so does a read-only one.
        """
        if not self._labels or self._is_foreign() or not os.access(self.path, os.W_OK):
            return
        with self.lock():
            self.refresh()
            moved_count = 0
            for record, (path, fingerprint) in locate_records(
                self._labels, candidates, self.fingerprinter
            ).items():
                recorded = record.fingerprint or fingerprint
                record.fingerprint = recorded._replace(image_digest=fingerprint.image_digest)
                if path != record.path:
                    record.path, record.name = path, self._format_path(path)
                    moved_count += 1
            self._save()
        if moved_count:
            log.info("%d answered images have moved, and %s now has their new paths", moved_count, self.path)

    def write_labels(self, labels: Mapping[tuple[ImageFile, int], int]) -> None:
        """Save a label for each image and class index. Call this inside `lock`, after `refresh`."""
        records = list(self._labels)
        edits = {}
        known_keys = {
            key for record in records if record.fingerprint for key in record.fingerprint.get_keys()
        }
        for image in dict.fromkeys(image for image, _ in labels):
            if known_keys.isdisjoint(image.fingerprint.get_keys()):
                known_keys.update(image.fingerprint.get_keys())
                records.append(ImageRecord(self._format_path(image.path), image.path, image.fingerprint))
        fingerprint_index = FingerprintIndex(record.fingerprint for record in records)
        for (image, class_index), label in labels.items():
            for position in fingerprint_index.find_all(image.fingerprint):
                edits[records[position], class_index] = label
        self._content = None  # if the edit fails, the next `refresh` discards it
        self._labels = edit_labels(self._document, self.vocabulary, self._labels, edits, self.path)
        self._save()

    def rename_class(self, class_index: int, new_name: str) -> None:
        """Rename a class in the file. Call this inside `lock`, after `refresh`."""
        layout = select_layout(self._document, self.vocabulary)
        if normalize_name(new_name) in map(normalize_name, layout.get_foreign_labels()):
            raise InputError(f"{self.path} already has labels for '{new_name}': choose another name")
        if self._content:
            layout.rename_class(class_index, new_name)
            self._save()

    def _format_path(self, path: Path) -> str:
        if self._allows_relative_paths and path.is_relative_to(self._root):
            name = Path(os.path.relpath(path, self.path.parent)).as_posix()
            # In a relative path, readers would strip a leading space and take a backslash for a separator.
            if not re.search(r"^\s|\\", name):
                return name
        return path.as_posix()

    def _is_foreign(self) -> bool:
        """Return whether no review has written to the file yet."""
        return not self.has_stored_id and not read_checksums(self.path)

    def _save(self) -> None:
        previous_content, self._content = self._content, None  # a failed write is discarded by `refresh`
        content = self._document.serialize(self.id)
        if content != previous_content:
            with write_atomically(self.path) as temporary_path:
                if self._is_foreign() and any(row.line_number for row in self._document.rows):
                    self._back_up_original()
                temporary_path.write_bytes(content)
        self._document.table_id, self._content = self.id, content

    def _back_up_original(self) -> None:
        backup_path, number = self.path.with_name(f"{self.path.stem}.original.csv"), 1
        while os.path.lexists(backup_path):
            number += 1
            backup_path = self.path.with_name(f"{self.path.stem}.original-{number}.csv")
        with write_atomically(backup_path, permissions_from=self.path) as temporary_path:
            shutil.copyfile(self.path, temporary_path)
        log.info("%s was copied to %s before the first answer was added", self.path, backup_path.name)


def find_path_problem(path: Path) -> str | None:
    """Return why a label table cannot name the image at `path`, or None if it can."""
    if not is_image_name(path.name):
        return "its name lacks an image suffix, such as .jpg"
    if str(path).encode(errors="replace").decode() != str(path):
        return "its name is not valid Unicode"
    return None


def locate_records(
    records: Iterable[ImageRecord], candidates: Sequence[ImageFile], fingerprinter: Fingerprinter
) -> dict[ImageRecord, ImageFile]:
    """Find each fingerprinted record's image at its path, among `candidates`, or in its directory."""
    records = [record for record in records if record.fingerprint]
    located = {}
    fingerprints = fingerprinter.compute_all(record.path for record in records)
    for record, current in zip(records, fingerprints, strict=True):
        if current and current.matches(record.fingerprint):
            located[record] = ImageFile(record.path, current)
    located |= _match_records([record for record in records if record not in located], candidates)
    missing = [record for record in records if record not in located]
    for directory in dict.fromkeys(record.path.parent for record in missing):
        located = _match_records(missing, identify_files(_list_images(directory), fingerprinter)) | located
    return located


def identify_files(paths: Sequence[Path], fingerprinter: Fingerprinter) -> list[ImageFile]:
    """Return the readable files among `paths`, with their fingerprints."""
    fingerprints = fingerprinter.compute_all(paths)
    return [ImageFile(path, found) for path, found in zip(paths, fingerprints, strict=True) if found]


def _list_images(directory: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in directory.iterdir() if not find_path_problem(path))
    return []


def _match_records(records: list[ImageRecord], files: Sequence[ImageFile]) -> dict[ImageRecord, ImageFile]:
    if not records or not files:
        return {}
    index = FingerprintIndex(file.fingerprint for file in files)
    positions = {record: index.find_all(record.fingerprint) for record in records}
    return {record: files[found[0]] for record, found in positions.items() if found}
