"""Stores the collections that a class list was adapted to, in the user's data directory.

`collections/LIST_ID/COLLECTION_ID/` holds the adapted tagger, and the content hashes of the collection in
`images.npz`. Each is replaced atomically, and concurrent runs on the same images write the same content.
"""

import hashlib
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.tagger.identity import resolve_tagger_id
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list_ids import get_data_directory

RECORD_NAME = "images.npz"
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Collection:
    """The images that share one adaptation.

    Attributes:
        initial_hashes: The content hashes of the images from which the sample was drawn.
        added_hashes: Those of the images that were later tagged together with them.
        sample_keys: The keys of the sample in the feature cache.
    """

    initial_hashes: np.ndarray
    added_hashes: np.ndarray
    sample_keys: list[str]

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.initial_hashes.tobytes()).hexdigest()[:32]

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.concatenate([self.initial_hashes, self.added_hashes])


class CollectionStore:
    """The collections of one class list. A corrupt one counts as missing.

    Args:
        class_list: A class list file, or the name of a built-in list.
        read_only: Whether `save` does nothing.
    """

    def __init__(self, class_list: Path, *, read_only: bool = False) -> None:
        self._class_list, self._read_only = class_list, read_only
        self._directory = self._get_directory(create=False)

    def list_collections(self) -> list[Collection]:
        """Return the collections, the most recently saved first."""
        records = sorted(self._read_records(), key=lambda record: -record[0])
        return [collection for _, collection in records]

    def load_tagger(self, collection: Collection) -> Tagger | None:
        """Return the tagger that was last adapted to `collection`, or remove it if it is corrupt."""
        try:
            return Tagger.load(self._directory / collection.id)
        except InputError, OSError:
            if not self._read_only:  # `Tagger.save` would not replace files that it cannot recognize
                shutil.rmtree(self._directory / collection.id, ignore_errors=True)
            return None

    def save(self, collection: Collection, tagger: Tagger | None = None) -> None:
        """Store `collection` and any new `tagger` for it, and remove the collections that it contains."""
        if self._read_only:
            return
        try:
            self._directory = self._get_directory(create=True)
            if tagger:
                tagger.save(self._directory / collection.id)
            with (
                write_atomically(self._directory / collection.id / RECORD_NAME) as path,
                path.open("wb") as file,
            ):
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    saved_at=time.time(),
                    initial_hashes=collection.initial_hashes,
                    added_hashes=collection.added_hashes,
                    sample_keys=np.array([key.encode() for key in collection.sample_keys]),
                )
        except (InputError, OSError) as error:
            log.warning("the adaptation is not stored, so the next run fits a new one: %s", error)
            return
        for other in self.list_collections():
            if other.id != collection.id and np.isin(other.hashes, collection.hashes).all():
                shutil.rmtree(self._directory / other.id, ignore_errors=True)

    def _get_directory(self, *, create: bool) -> Path:
        class_list_id = resolve_tagger_id(self._class_list, register=create)
        return get_data_directory(create=create) / "collections" / class_list_id

    def _read_records(self) -> Iterator[tuple[float, Collection]]:
        for path in self._directory.glob(f"*/{RECORD_NAME}"):
            with (
                suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
                path.open("rb") as file,
                np.load(file) as record,
            ):
                if record["format_version"] == FORMAT_VERSION:
                    sample_keys = [key.decode() for key in record["sample_keys"]]
                    collection = Collection(record["initial_hashes"], record["added_hashes"], sample_keys)
                    yield float(record["saved_at"]), collection
