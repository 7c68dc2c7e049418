"""The roles of a project's image sets."""

from enum import StrEnum


class Role(StrEnum):
    """An image set's role, which is also its key in params.yaml."""

    EVAL = "eval"
    TRAIN = "train"
    UNLABELLED = "unlabelled"
