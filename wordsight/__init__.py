"""A multi-label image tagger from a list of class names.

>>> from wordsight import Tagger
>>> Tagger.from_classes(["dog", "wet road"]).tag("park.jpg")
{'dog': 0.97}
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pipeline_lib.errors import InputError
from pipeline_lib.photos import PhotoError

if TYPE_CHECKING:
    from pipeline_lib.evaluation.dataset_check import check
    from pipeline_lib.evaluation.tagger_calibration import calibrate
    from pipeline_lib.evaluation.tagger_evaluation import evaluate
    from pipeline_lib.library.building import build
    from pipeline_lib.review.review import Review
    from pipeline_lib.suggestion.suggest import suggest
    from pipeline_lib.tagger.tagger import Tagger

__all__ = [
    "InputError",
    "PhotoError",
    "Review",
    "Tagger",
    "build",
    "calibrate",
    "check",
    "evaluate",
    "suggest",
]

# These modules import torch, which is slow, so they are imported on first access.
_LAZY_MODULES = {
    "Review": "pipeline_lib.review.review",
    "Tagger": "pipeline_lib.tagger.tagger",
    "build": "pipeline_lib.library.building",
    "calibrate": "pipeline_lib.evaluation.tagger_calibration",
    "check": "pipeline_lib.evaluation.dataset_check",
    "evaluate": "pipeline_lib.evaluation.tagger_evaluation",
    "suggest": "pipeline_lib.suggestion.suggest",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'wordsight' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)
