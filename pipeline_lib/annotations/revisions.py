"""Records which change last wrote each cell of an answers table, across processes.

An answer that agrees with the table leaves the file unchanged, so the file cannot tell whether undoing an
earlier change is still safe. Nor can it tell which labels of a question list were confirmed. Losing this
record loses no answer, so it is kept in the cache.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from pipeline_lib.store.cache import Cache, get_cache_directory

type CellKey = tuple[str, str]  # an image's identity and a class name


class CellRevisions:
    """The id of the last change to each cell of `table_path`. Hold the table's lock while using it."""

    def __init__(self, table_path: Path) -> None:
        self._cache_name = f"revisions-{hashlib.sha256(bytes(table_path.resolve())).hexdigest()[:16]}"

    @cached_property
    def _cache(self) -> Cache:
        """One instance serves every call, because a new one scans the cache directory at its first write."""
        return Cache(get_cache_directory(), self._cache_name)

    def read_change_ids(self, cells: Sequence[CellKey]) -> list[str]:
        """Return each cell's last change id, or "" if none is recorded."""
        with self._cache as cache:
            values = cache.get_many([ascii(cell) for cell in cells])
        return [(value or b"").decode() for value in values]

    def write_change_ids(self, change_ids: Mapping[CellKey, str]) -> None:
        with self._cache as cache:
            cache.put((ascii(cell), change_id.encode()) for cell, change_id in change_ids.items())
