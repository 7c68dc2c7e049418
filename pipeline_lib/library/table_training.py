"""Fine-tunes a tagger on a table of answers. A review and a project's pipeline both get their tagger here.

A class whose answered images are all available is learned anew. For any other class, the weights that an
earlier review learned are kept, and only the examples that are available again are replaced.
"""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from pipeline_lib.annotations.fingerprint import FingerprintIndex
from pipeline_lib.annotations.paths import find_source_table
from pipeline_lib.annotations.table import AnsweredImage, AnswerTable, ImageFile
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.library.image_pool import ImagePool
from pipeline_lib.methods import probe
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.tagger.example_record import remove_examples, select_classes
from pipeline_lib.tagger.fine_tuning import fine_tune
from pipeline_lib.tagger.stored_answers import StoredAnswer, read_attributed_answers, store_answers
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import UNKNOWN, propagate_labels

log = logging.getLogger(__name__)


class TableTrainer:
    """Combines the current answers in `table` with those that taggers have already learned.

    Args:
        table: The answers.
        tagger: The tagger to start from, which may have been fine-tuned before.
        params: The prior of a new probe.
        previous: The result of an earlier review that started from `tagger`.
    """

    def __init__(
        self, table: AnswerTable, tagger: Tagger, params: probe.Params, previous: Tagger | None = None
    ) -> None:
        self._table, self._previous = table, previous
        self._tagger_answers = self._read_answers_by_class(tagger)
        self._previous_answers = self._read_answers_by_class(previous) if previous else {}
        self.params = params

    def fine_tune(self, tagger: Tagger, pool: ImagePool) -> Tagger:
        """Return `tagger` fine-tuned on every answer. Answered images that `pool` lacks are added to it."""
        self.add_answered_images(pool)
        restored, retained_answers, pretrained_classes = self._restore(tagger, pool)
        images = self._table.get_images()
        rows, labels = [], []
        for image in images:
            image_rows = pool.find_rows(image.fingerprint)
            if image_rows and not pool.held_out[image_rows].any():
                rows.append(image_rows[0])
                labels.append(image.labels)
        if rows:
            restored = fine_tune(
                restored, pool.get_features(rows), torch.from_numpy(np.stack(labels)), self.params
            )
        if restored is tagger:
            return tagger
        table_answers = [
            StoredAnswer(fingerprint, name, label, self._table.id, name in pretrained_classes)
            for _, fingerprint, image_labels in images
            for name, label in zip(tagger.classes, image_labels.tolist(), strict=True)
            if fingerprint and label != UNKNOWN
        ]
        return store_answers(replace(restored, source=None), retained_answers + table_answers)

    def restore_tagger(self, tagger: Tagger, pool: ImagePool) -> Tagger:
        """Return `tagger` with the earlier learning that cannot be repeated from `pool`."""
        return self._restore(tagger, pool)[0]

    def add_answered_images(self, pool: ImagePool) -> None:
        """Add the answered images that are on disk or in the cache to `pool`, and log the others."""
        if all(pool.find_rows(image.fingerprint) for image in self._table.get_images()):
            return
        located = self._table.locate_images(pool.files)
        pool.add_images([file.path for _, file in located if file and not pool.find_rows(file.fingerprint)])
        pool.add_cached_images(
            [
                ImageFile(path, fingerprint)
                for (path, fingerprint, _), file in located
                if fingerprint and not file
            ]
        )
        missing = [str(image.path) for image, _ in located if not pool.find_rows(image.fingerprint)]
        if missing:
            log.warning(
                "%s: %d answered images are missing or changed, so nothing new is learned from them: %s",
                self._table.path,
                len(missing),
                format_truncated_list(missing, 3),
            )

    def _read_answers_by_class(self, tagger: Tagger) -> dict[str, list[StoredAnswer]]:
        answers = defaultdict(list)
        source_path = find_source_table(tagger.source) if tagger.source else None
        for answer in read_attributed_answers(tagger, self._table, source_path):
            answers[answer.class_name].append(answer)
        return answers

    def _restore(self, tagger: Tagger, pool: ImagePool) -> tuple[Tagger, list[StoredAnswer], set[str]]:
        """Select each class's starting weights, and remove the withdrawn answers from them.

        Returns:
            The tagger to fine-tune, the stored answers that the table does not replace, and the classes whose
            weights may come from training labels.
        """
        states = _AnswerStates(self._table, pool)
        sources: list[tuple[Scorer, int] | None] = []
        retained, pretrained_classes = [], set()
        withdrawn_labels = np.full((len(pool), len(tagger.classes)), UNKNOWN, np.int8)
        for index, name in enumerate(tagger.classes):
            source, answers = self._select_source(tagger, index, states)
            sources.append(source)
            if source and _is_pretrained(*source, answers):
                pretrained_classes.add(name)
            for answer in answers:
                if states.is_withdrawn(answer, index):
                    rows = pool.find_rows(answer.fingerprint)
                    withdrawn_labels[rows, index] = max(0, answer.label)
                    if not rows:  # its share of the weights is removed once its image is available
                        retained.append(answer._replace(label=UNKNOWN))
                elif not states.is_in_table(answer, index):
                    retained.append(answer)

        if not self._tagger_answers and all(not source or source[0] is tagger.probe for source in sources):
            return tagger, [], pretrained_classes
        if not any(sources):
            return replace(tagger, probe=None), [], set()
        params = next(source[0].params for source in sources if source)
        assert isinstance(params, probe.Params)
        zero_probe = probe.create_zero_probe(tagger.class_vectors, params, tagger.encoder.checksum)
        restored = select_classes([source or (zero_probe, index) for index, source in enumerate(sources)])
        rows = np.flatnonzero((withdrawn_labels != UNKNOWN).any(1)).tolist()
        if rows:
            labels = torch.from_numpy(propagate_labels(tagger.vocabulary, withdrawn_labels[rows]))
            restored = remove_examples(restored, pool.get_features(rows), labels, is_withdrawal=True)
        return replace(tagger, probe=restored), retained, pretrained_classes

    def _select_source(
        self, tagger: Tagger, index: int, states: _AnswerStates
    ) -> tuple[tuple[Scorer, int] | None, list[StoredAnswer]]:
        """Return the probe and class index whose weights a class starts from, and the answers behind them."""
        name, previous = tagger.classes[index], self._previous
        previous_index = previous.vocabulary.find(name) if previous else None
        if previous and previous.probe and previous_index is not None:
            answers = self._previous_answers.get(previous.classes[previous_index], [])
            if any(states.is_unrepeatable(answer, index) for answer in answers):
                if previous.encoder.checksum != tagger.encoder.checksum:
                    raise InputError(
                        f"{previous.source} learned '{name}' with another backbone from images that are now "
                        "missing: restore the images, or name a new directory with --output"
                    )
                return (previous.probe, previous_index), [
                    answer._replace(class_name=name) for answer in answers
                ]
        answers = self._tagger_answers.get(name, [])
        if tagger.probe and (
            _is_pretrained(tagger.probe, index, answers)
            or any(states.is_unrepeatable(answer, index) for answer in answers)
        ):
            return (tagger.probe, index), answers
        return None, []


class _AnswerStates:
    """Compares stored answers with the table and with the available images."""

    def __init__(self, table: AnswerTable, pool: ImagePool) -> None:
        self._table_id, self._pool = table.id, pool
        self._images: list[AnsweredImage] = table.get_images()
        self._index = FingerprintIndex(image.fingerprint for image in self._images)
        # A row without a fingerprint, whose file is missing, may be that of any stored answer.
        self._is_complete = all(image.fingerprint for image in self._images)

    def is_in_table(self, answer: StoredAnswer, class_index: int) -> bool:
        return self._find_image(answer, class_index) is not None

    def is_withdrawn(self, answer: StoredAnswer, class_index: int) -> bool:
        if self.is_in_table(answer, class_index):
            return False
        is_identifiable = self._is_complete or bool(self._pool.find_rows(answer.fingerprint))
        return answer.label == UNKNOWN or (answer.table_id == self._table_id and is_identifiable)

    def is_unrepeatable(self, answer: StoredAnswer, class_index: int) -> bool:
        """Return whether the answer is in force but cannot be learned again from the table."""
        if image := self._find_image(answer, class_index):
            return not self._pool.find_rows(image.fingerprint)
        return not self.is_withdrawn(answer, class_index)

    def _find_image(self, answer: StoredAnswer, class_index: int) -> AnsweredImage | None:
        images = (self._images[position] for position in self._index.find_all(answer.fingerprint))
        return next((image for image in images if image.labels[class_index] != UNKNOWN), None)


def _is_pretrained(scorer: Scorer, class_index: int, answers: list[StoredAnswer]) -> bool:
    """Return whether a class has weights that its `answers` do not account for."""
    if answers:
        return any(answer.is_pretrained for answer in answers)
    return any(bool(scorer.tensors[name][class_index].any()) for name in ("global", "local", "bias"))
