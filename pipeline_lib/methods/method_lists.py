"""The `methods` section of params.yaml."""

from collections.abc import Sequence
from pathlib import Path

from pipeline_lib.errors import InputError
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.settings import Settings


class MethodLists(Settings):
    """The methods of a pipeline run, by the stage that learns them."""

    learn: list[str]
    train_pvp: list[str]
    colearn: list[str]
    adapt: list[str]

    def load(self, directory: Path, backbone_checksum: str) -> dict[str, Scorer]:
        """Load each listed method's scorer from the subdirectory of `directory` that has its name."""
        names = [*self.learn, *self.train_pvp, *self.colearn, *self.adapt]
        return {name: Scorer.load(directory / name, backbone_checksum) for name in names}


def require_methods(names: Sequence[str], available: Sequence[str], key: str) -> None:
    """Raise an InputError if `names`, the value of `key` in params.yaml, has a method not in `available`."""
    missing = [name for name in names if name not in available]
    if missing:
        raise InputError(
            f"params.yaml: {key} names '{missing[0]}', which is not among {', '.join(available)}"
        )
