"""The registry of methods. A method's module is imported on first use, so tagging loads only what it needs.

The built-in methods are listed here. A custom method needs no entry: it is found by its file name,
`pipeline_lib/methods/NAME.py`.
"""

import importlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from pipeline_lib.errors import InputError

if TYPE_CHECKING:  # listing the methods must not import torch
    from pipeline_lib.backbones.features import Features
    from pipeline_lib.methods.scorer import Scores
    from pipeline_lib.methods.training_data import TrainingData
    from pipeline_lib.settings import Settings
    from pipeline_lib.store.tensors import Tensors

BUILTIN_METHODS = (
    # Learned from class names or captions.
    "ridge",
    "plain_clip",
    "zeroshot",
    "calip",
    "concept",
    "tai_dpt",
    "tai_adapter",
    "pvp",
    "tai_pp",
    # Learned from labelled images.
    "coop",
    "dualcoop",
    "linear_probe",
    "tip_adapter",
)
PROBE = "probe"  # it is stored and scores like a method, but fine-tuning fits it, so it has no `learn`
SUPPORT_MODULES = ("method_lists", "registry", "scorer", "training_data")
METHODS_DIRECTORY = Path(__file__).parent


class ScoringMethod(Protocol):
    """The part of a method that a stored tagger needs."""

    @property
    def Params(self) -> type[Settings]:
        """The model of the method's section of params.yaml."""
        ...

    def score(self, tensors: Tensors, params: Any, features: Features) -> Scores:
        """Score a batch of images with the tensors that `learn` returned."""
        ...


class Method(ScoringMethod, Protocol):
    """The names that a method's module defines."""

    def learn(self, data: TrainingData, params: Any) -> Tensors:
        """Return the tensors to store."""
        ...


def list_methods() -> list[str]:
    """Return the sorted names of the built-in and custom methods, without importing any."""
    modules = {path.stem for path in METHODS_DIRECTORY.glob("[!_]*.py")}
    custom = modules - {*BUILTIN_METHODS, PROBE, *SUPPORT_MODULES}
    return sorted([*BUILTIN_METHODS, *custom])


def get_method_path(name: str) -> Path:
    """Return the path of the source file of the method `name`."""
    return METHODS_DIRECTORY / f"{name}.py"


@cache
def get_method(name: str) -> Method:
    """Import and return a method.

    Args:
        name: One of `list_methods()`.

    Raises:
        InputError: There is no such method, or its module lacks `Params`, `learn` or `score`.
    """
    if name not in BUILTIN_METHODS and name not in list_methods():
        raise InputError(f"there is no method '{name}': choose from {', '.join(list_methods())}")
    return cast(Method, _import_method(name, ("Params", "learn", "score")))


@cache
def get_scoring_method(name: str) -> ScoringMethod:
    """Return the method of a stored scorer: `get_method(name)`, or the probe."""
    if name == PROBE:
        return cast(ScoringMethod, _import_method(name, ("Params", "score")))
    return get_method(name)


def _import_method(name: str, required_names: Sequence[str]) -> object:
    module = importlib.import_module(f"{__package__}.{name}")
    missing = [required for required in required_names if required not in vars(module)]
    if missing:
        raise InputError(f"method '{name}': {get_method_path(name)} does not define {', '.join(missing)}")
    return module
