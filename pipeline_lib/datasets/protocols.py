"""The papers' limited-label protocols, which hide labels of the training images from a method."""

import logging

import numpy as np
from pydantic import Field, PositiveInt

from pipeline_lib.errors import InputError
from pipeline_lib.settings import Settings
from pipeline_lib.vocabulary.labels import POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class ProtocolParams(Settings):
    shots: PositiveInt | None  # images sampled per class
    known: float = Field(gt=0, le=1)  # fraction of the labels that stay known
    classes: list[str] | None  # the only classes whose labels stay known


def apply_protocol(
    labels: np.ndarray, vocabulary: Vocabulary, protocol: ProtocolParams, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Hide labels and subsample images. With one seed, fewer shots are a subset of more shots.

    Args:
        labels: int8 [images, classes].
        vocabulary: The classes of the columns.
        protocol: Which labels stay known.
        seed: The seed of the random selection.

    Returns:
        The row indices of the selected images, and their labels.

    Raises:
        InputError: If `protocol.classes` has an unknown name, or no known label remains.
    """
    generator = np.random.default_rng(seed)
    labels = np.where(generator.random(labels.shape) < protocol.known, labels, np.int8(UNKNOWN))
    if protocol.classes is not None:
        class_indices = [vocabulary.find(name) for name in protocol.classes]
        if None in class_indices:
            raise InputError(
                f"protocol.classes: '{protocol.classes[class_indices.index(None)]}' is not a class"
            )
        labels[:, ~np.isin(np.arange(len(vocabulary)), np.array(class_indices))] = UNKNOWN
    is_used = (labels != UNKNOWN).any(1)
    if protocol.shots:
        is_used[:] = False
        for name, column in zip(vocabulary.names, labels.T, strict=True):
            sampled_rows = generator.permutation(np.flatnonzero(column == POSITIVE))[: protocol.shots]
            is_used[sampled_rows] = True
            if len(sampled_rows) < protocol.shots and (column != UNKNOWN).any():
                log.warning("'%s' has only %d of %d shots", name, len(sampled_rows), protocol.shots)
    if not is_used.any():
        raise InputError("no training image has a known label under this protocol")
    return np.flatnonzero(is_used), labels[is_used]
