"""A user's answers override the model wherever an answered image is tagged."""

import io
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline_lib.annotations.fingerprint import Fingerprint, Fingerprinter, FingerprintIndex
from pipeline_lib.annotations.image_digest import is_pixel_digest
from pipeline_lib.photos.decoding import ImageSource
from pipeline_lib.tagger.stored_answers import read_attributed_answers, read_stored_answers
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN

if TYPE_CHECKING:
    from pipeline_lib.tagger.tagger import Tagger

type Answers = dict[int, bool]  # by class index


class LabelOverrides:
    """The answers in a tagger and in its table. The table replaces the stored answers that came from it.

    Args:
        tagger: The tagger whose classes the answers refer to.
        table_path: Its table of answers, which need not exist.
        source_path: The table that the tagger was last fine-tuned on, if known.
        use_cache: Whether to cache the fingerprints of image files.
    """

    def __init__(
        self, tagger: Tagger, table_path: Path | None, source_path: Path | None, *, use_cache: bool = True
    ) -> None:
        stored, images = read_stored_answers(tagger), []
        if table_path and table_path.is_file():
            from pipeline_lib.annotations.table import AnswerTable  # slow to import, and often not needed

            table = AnswerTable(table_path, tagger.vocabulary, use_cache=use_cache)
            images = table.get_images()
            stored = read_attributed_answers(tagger, table, source_path)
            # A row without a fingerprint, whose file is missing, may be that of any stored answer.
            if all(image.fingerprint for image in images):
                stored = [answer for answer in stored if answer.table_id != table.id]

        indices = {name: index for index, name in enumerate(tagger.classes)}
        answers: defaultdict[Fingerprint, Answers] = defaultdict(dict)
        for answer in stored:
            if answer.label != UNKNOWN:
                answers[answer.fingerprint][indices[answer.class_name]] = answer.label == POSITIVE
        self._entries = list(answers.items())
        for _, fingerprint, labels in images:
            if fingerprint:
                known = np.flatnonzero(labels != UNKNOWN).tolist()
                self._entries.append(
                    (fingerprint, {index: bool(labels[index] == POSITIVE) for index in known})
                )

        fingerprints = [fingerprint for fingerprint, _ in self._entries]
        self._index, self._fingerprinter = FingerprintIndex(fingerprints), Fingerprinter(use_cache=use_cache)
        self._needs_decoding = any(is_pixel_digest(fingerprint.image_digest) for fingerprint in fingerprints)

    def get(self, image: ImageSource) -> Answers:
        """Return the answers about an image file, given as a path, as bytes or as a seekable stream.

        A PIL image or an array has no file content to identify it, and so has no answers.
        """
        source = _get_file_source(image) if self._entries else None
        if source is None:
            return {}
        answers: Answers = {}
        for position in self._index.find_all(
            self._fingerprinter.compute(source, decode=self._needs_decoding)
        ):
            answers |= self._entries[position][1]
        return answers


def _get_file_source(image: Any) -> Path | bytes | None:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
        with suppress(AttributeError, OSError, ValueError):
            image.seek(0)
            return image.read()
    return None
