"""What thresholds are chosen for: the options of `wordsight calibrate`, and `tagger.thresholds`."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

from pipeline_lib.errors import InputError
from pipeline_lib.settings import Settings


@dataclass(frozen=True)
class ThresholdGoal:
    """A minimum precision or recall, or the best macro-F1.

    Attributes:
        metric: The metric that the goal is about.
        minimum: The lowest acceptable precision or recall. It is 0 for F1.
        per_class: Whether `minimum` applies to each class, and not to all tags together.
    """

    metric: Literal["precision", "recall", "f1"] = "f1"
    minimum: float = 0
    per_class: bool = False

    @staticmethod
    def create(precision: float | None, recall: float | None, *, per_class: bool = False) -> ThresholdGoal:
        """Validate the user's options. With neither `precision` nor `recall`, the goal is F1."""
        if precision is not None and recall is not None:
            raise InputError("precision and recall exclude each other: give one, or neither for the best F1")
        if precision is not None:
            return ThresholdGoal("precision", _validate_minimum(precision, "precision"), per_class)
        if recall is not None:
            return ThresholdGoal("recall", _validate_minimum(recall, "recall"), per_class)
        return ThresholdGoal()


class ThresholdParams(Settings):
    """The `tagger.thresholds` section of params.yaml."""

    precision: float | None = None
    recall: float | None = None
    f1: bool = False
    per_class: bool = False

    def create_goal(self) -> ThresholdGoal | None:
        """Return the goal, or None if the tagger keeps the default thresholds."""
        goal_count = [self.precision is not None, self.recall is not None, self.f1].count(True)
        if goal_count > 1:
            raise InputError("tagger.thresholds: set only one of precision, recall and f1")
        if not goal_count:
            return None
        return ThresholdGoal.create(self.precision, self.recall, per_class=self.per_class)


def _validate_minimum(value: object, parameter: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{parameter} must be a number above 0 and below 1, such as 0.9, not {value!r}")
    return float(value)
