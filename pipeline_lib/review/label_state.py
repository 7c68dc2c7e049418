"""A review's label matrix, which mirrors its answers table."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pipeline_lib.annotations.fingerprint import Fingerprint
from pipeline_lib.annotations.revisions import CellKey
from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.library.image_pool import ImagePool
from pipeline_lib.vocabulary.labels import UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

type Cell = tuple[int, int]  # an image's row and a class index


class LabelState:
    """The labels of the images that are in `pool` at construction. Copies of an image share their labels.

    Args:
        table: The answers table.
        pool: The images. Rows that it gains later are ignored.
        on_change: Called with the new labels of the changed cells whenever the table changes.

    Attributes:
        labels: int8 [images, classes].
    """

    def __init__(
        self, table: AnswerTable, pool: ImagePool, on_change: Callable[[Mapping[Cell, int]], None]
    ) -> None:
        self.table = table
        self._pool, self._row_count, self._on_change = pool, len(pool), on_change
        self.labels = self._read_labels()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Read the labels of another list of classes, without calling `on_change`."""
        self.table.set_vocabulary(vocabulary)
        self.labels = self._read_labels()

    def reload_labels(self) -> None:
        """Apply the changes that other programs have made to the table."""
        if self.table.refresh():
            labels = self._read_labels()
            changed_cells = np.argwhere(labels != self.labels).tolist()
            self._update_cells({(row, index): int(labels[row, index]) for row, index in changed_cells})

    @contextmanager
    def lock_table(self) -> Iterator[None]:
        """Block other writers, with `labels` up to date."""
        with self.table.lock():
            self.reload_labels()
            yield

    def write_labels(self, labels: Mapping[Cell, int]) -> None:
        """Save `labels` to the table. Call this inside `lock_table`."""
        if not labels:
            return
        files = self._pool.files
        self.table.write_labels({(files[row], index): label for (row, index), label in labels.items()})
        for (row, index), label in labels.items():
            self._update_cells(
                {(copy_row, index): label for copy_row in self._find_rows(files[row].fingerprint)}
            )

    def get_cell_key(self, cell: Cell) -> CellKey:
        """Return the identity of a cell, which is the same in every process."""
        row, index = cell
        return str(self._pool.files[row].fingerprint.get_keys()[0]), self.table.vocabulary.names[index]

    def _read_labels(self) -> np.ndarray:
        labels = np.full((self._row_count, len(self.table.vocabulary)), UNKNOWN, np.int8)
        for image in self.table.get_images():
            labels[self._find_rows(image.fingerprint)] = image.labels
        return labels

    def _find_rows(self, fingerprint: Fingerprint | None) -> list[int]:
        return [row for row in self._pool.find_rows(fingerprint) if row < self._row_count]

    def _update_cells(self, labels: Mapping[Cell, int]) -> None:
        for cell, label in labels.items():
            self.labels[cell] = label
        self._on_change(labels)
