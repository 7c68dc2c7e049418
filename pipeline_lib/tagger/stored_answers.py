"""The answers that a fine-tuned tagger stores in its probe, so that they apply wherever it is copied."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from pipeline_lib.annotations.fingerprint import Fingerprint
from pipeline_lib.annotations.image_digest import NO_DIGEST

if TYPE_CHECKING:
    from pipeline_lib.annotations.table import AnswerTable
    from pipeline_lib.tagger.tagger import Tagger

# int64 [answers, 7]: file size, file digest, class index, label, image digest, table id, is_pretrained.
# Tagger format 2 has only the first four columns.
TENSOR_NAME, COLUMN_COUNT = "answers", 7
UNRECORDED_TABLE_ID, UNKNOWN_TABLE_ID = -1, -2
FORMAT_2_DEFAULTS = (NO_DIGEST, UNRECORDED_TABLE_ID, True)


class StoredAnswer(NamedTuple):
    fingerprint: Fingerprint
    class_name: str
    label: int  # UNKNOWN for a withdrawn answer that is still part of the weights
    table_id: int
    is_pretrained: bool  # the class's weights may also come from training labels


def read_stored_answers(tagger: Tagger) -> list[StoredAnswer]:
    """Return the answers in `tagger`. Those of the table that it was last fine-tuned on come last."""
    if tagger.probe is None or TENSOR_NAME not in tagger.probe.tensors:
        return []
    answers = []
    for file_size, file_digest, index, label, *rest in tagger.probe.tensors[TENSOR_NAME].tolist():
        image_digest, table_id, is_pretrained = rest or FORMAT_2_DEFAULTS
        fingerprint = Fingerprint(file_size, file_digest, image_digest)
        answers.append(StoredAnswer(fingerprint, tagger.classes[index], label, table_id, bool(is_pretrained)))
    return answers


def read_attributed_answers(
    tagger: Tagger, table: AnswerTable, source_path: Path | None
) -> list[StoredAnswer]:
    """Return the answers in `tagger`, with `table.id` in those that came from `table`.

    Args:
        tagger: Any tagger.
        table: A table of answers.
        source_path: The path of the table that `tagger` was last fine-tuned on, if known. It is used when
            the tagger or the table has no table id to compare.
    """
    answers = read_stored_answers(tagger)
    if not answers:
        return []
    last_id, new_id = answers[-1].table_id, UNKNOWN_TABLE_ID
    is_source = (
        source_path is not None and table.path.exists() and source_path.resolve() == table.path.resolve()
    )
    if is_source and (last_id == UNRECORDED_TABLE_ID or not table.has_stored_id):
        new_id = table.id
    elif last_id != UNRECORDED_TABLE_ID:
        return answers
    return [answer._replace(table_id=new_id) if answer.table_id == last_id else answer for answer in answers]


def store_answers(tagger: Tagger, answers: Iterable[StoredAnswer]) -> Tagger:
    """Return `tagger` with those `answers` that concern its classes. A tagger without a probe stores none."""
    if tagger.probe is None:
        return tagger
    indices = {name: index for index, name in enumerate(tagger.classes)}
    rows = [
        (file_size, file_digest, indices[name], label, image_digest, table_id, int(is_pretrained))
        for (file_size, file_digest, image_digest), name, label, table_id, is_pretrained in answers
        if name in indices
    ]
    tensor = torch.tensor(rows, dtype=torch.int64).view(-1, COLUMN_COUNT)
    return replace(tagger, probe=replace(tagger.probe, tensors=tagger.probe.tensors | {TENSOR_NAME: tensor}))
