"""A calibrated tagger with its cross-fitted metrics, and their summary in words."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline_lib.calibration.threshold_goal import ThresholdGoal
from pipeline_lib.calibration.threshold_selection import ThresholdSelection
from pipeline_lib.errors import MAX_LISTED_CLASSES, format_truncated_list
from pipeline_lib.evaluation.metrics import compute_binomial_interval, compute_tag_quality
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.tagger.tagger import Tagger


class TagMetrics(NamedTuple):
    """The cross-fitted counts of one class, or of all classes together. The metrics are from 0 to 1."""

    positives: int
    tags: int
    true_positives: int

    @property
    def precision(self) -> float:
        return self.true_positives / max(1, self.tags)

    @property
    def recall(self) -> float:
        return self.true_positives / max(1, self.positives)

    @property
    def f1(self) -> float:
        return 2 * self.true_positives / max(1, self.tags + self.positives)


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """The result of `calibrate`.

    Attributes:
        tagger: The fine-tuned tagger. Its `thresholds` are the chosen ones.
        goal: What the thresholds were chosen for.
        is_goal_reached: Whether all tags together meet the goal, on enough labels to rely on that.
        overall: The metrics of all tags together (micro averages).
        classes: The metrics of each class, by name.
        unreachable_classes: The classes that miss the goal at every threshold.
        unreadable_count: The number of labelled images that could not be read.
    """

    tagger: Tagger
    goal: ThresholdGoal
    is_goal_reached: bool
    overall: TagMetrics
    classes: dict[str, TagMetrics]
    unreachable_classes: list[str]
    unreadable_count: int = 0

    @staticmethod
    def measure(
        tagger: Tagger,
        probabilities: np.ndarray,
        labels: np.ndarray,
        goal: ThresholdGoal,
        selection: ThresholdSelection,
    ) -> CalibrationResult:
        """Measure the tags that `tagger` selects from out-of-fold `probabilities` [N, C]."""
        confusion = compute_tag_quality(tagger.tag_rule.select_tag_mask(probabilities), labels).confusion
        positives = confusion.true_positives + confusion.false_negatives
        tags = confusion.true_positives + confusion.false_positives
        counts = np.stack([positives, tags, confusion.true_positives], axis=1)
        classes = {name: TagMetrics(*row) for name, row in zip(tagger.classes, counts.tolist(), strict=True)}
        unreachable_classes = [
            name
            for name, is_reachable in zip(tagger.classes, selection.is_reachable, strict=True)
            if not is_reachable and _misses_goal(classes[name], goal)
        ]
        overall = TagMetrics(*counts.sum(axis=0).tolist())
        return CalibrationResult(tagger, goal, selection.is_confirmed, overall, classes, unreachable_classes)

    @property
    def classes_below_goal(self) -> list[str]:
        """The classes that miss the goal at their chosen thresholds, `unreachable_classes` included."""
        return [name for name, metrics in self.classes.items() if _misses_goal(metrics, self.goal)]

    def format_summary(self) -> list[str]:
        """Return lines with the overall metrics, the outcome, and the classes that miss the goal."""
        overall, goal = self.overall, self.goal
        precision = _format_proportion(overall.true_positives, overall.tags)
        recall = _format_proportion(overall.true_positives, overall.positives)
        macro_f1 = np.mean([metrics.f1 for metrics in self.classes.values() if metrics.positives])
        lines = [f"cross-fitted micro precision {precision}, recall {recall}; macro F1 {100 * macro_f1:.1f}"]
        goal_text = f"{100 * goal.minimum:g}% {goal.metric}"
        if goal.metric != "f1":
            lines.append(f"the goal of {goal_text} {self._format_outcome()}")
        other_classes = [name for name in self.classes_below_goal if name not in self.unreachable_classes]
        hint = "" if goal.per_class else " (a per-class goal would change that)"
        classes_by_heading = {
            f"cannot reach {goal_text} at any threshold": self.unreachable_classes,
            f"below {goal_text} at the chosen threshold{hint}": other_classes,
            "not measured because they lack a positive or a negative image": [
                name for name, metrics in self.classes.items() if not metrics.positives
            ],
        }
        for heading, names in classes_by_heading.items():
            if names:
                listed_names = format_truncated_list(names, MAX_LISTED_CLASSES)
                lines.append(escape_control_characters(f"{heading}: {listed_names}"))
        return lines

    def _format_outcome(self) -> str:
        if self.is_goal_reached:
            return "is reached over all tags together"
        if _misses_goal(self.overall, self.goal):
            return "is not reached: label more images, or lower the goal"
        if self.goal.metric == "precision":
            evidence = f"{self.overall.tags} tags"
        else:
            evidence = f"{self.overall.positives} positive labels"
        return f"is not reliably reached, since it rests on only {evidence}: label more images"


def _misses_goal(metrics: TagMetrics, goal: ThresholdGoal) -> bool:
    return metrics.positives > 0 and getattr(metrics, goal.metric) < goal.minimum


def _format_proportion(success_count: int, trial_count: int) -> str:
    """Return a percentage with its 95% confidence interval."""
    low, high = 100 * compute_binomial_interval(np.array(success_count), np.array(trial_count))
    return f"{100 * success_count / max(1, trial_count):.1f} ({low:.1f}-{high:.1f})"
