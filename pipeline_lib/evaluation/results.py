"""All metrics of one evaluation. The summary, the plots and the report are rendered from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field
from tqdm import tqdm

from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.errors import InputError
from pipeline_lib.evaluation import TAGGER, metrics
from pipeline_lib.evaluation.bootstrap import (
    Interval,
    average_resampled_ap,
    compute_ap_intervals,
    compute_map_interval,
    compute_paired_interval,
    compute_resampled_ap,
    draw_resamples,
)
from pipeline_lib.evaluation.groups import GroupResult, evaluate_groups
from pipeline_lib.settings import Settings


class EvaluateParams(Settings):
    """The section `evaluate` of params.yaml."""

    resamples: int = Field(ge=20, le=5000)
    seed: int = Field(ge=0)


@dataclass(frozen=True)
class MethodResult:
    ap: np.ndarray  # [classes]
    ap_bounds: np.ndarray  # [2, classes]: the 95% confidence intervals
    map: Interval
    difference_from_tagger: Interval  # this method's mAP minus the tagger's


@dataclass(frozen=True)
class Results:
    classes: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    thresholds: np.ndarray  # [classes]
    is_tagged: np.ndarray  # [images, classes]
    methods: dict[str, MethodResult]
    tag_quality: metrics.TagQuality
    reliability_bins: np.ndarray
    groups: dict[str, GroupResult]
    unreadable_count: int  # images that were skipped

    @property
    def unmeasured_classes(self) -> list[str]:
        return [name for name, ap in zip(self.classes, self.methods[TAGGER].ap, strict=True) if np.isnan(ap)]

    def build_summary(self) -> dict[str, Any]:
        """Return metrics/summary.json, in percent. It is short so that `dvc metrics diff` stays readable."""
        untagged_fraction, class_free_count = metrics.compute_untagged_fraction(self.is_tagged, self.labels)
        tagger_metrics = {
            "map_low": self.methods[TAGGER].map.low,
            "map_high": self.methods[TAGGER].map.high,
            **self.tag_quality.overall,
            "calibration_error": metrics.compute_calibration_error(self.reliability_bins),
            # With many classes, nearly all labels are easy negatives, which hide the error of the others.
            "calibration_error_from_10": metrics.compute_calibration_error(self.reliability_bins[:, 1:]),
            "class_free_untagged": untagged_fraction,
        }
        summary: dict[str, Any] = {
            "map": {name: to_percent(method.map.value) for name, method in self.methods.items()},
            "tagger": {
                name: to_percent(value) for name, value in tagger_metrics.items() if not np.isnan(value)
            },
        }
        if self.groups:
            summary["groups"] = {name: _summarize_group(group) for name, group in self.groups.items()}
        summary["data"] = {
            "images": len(self.labels),
            "unreadable_images": self.unreadable_count,
            "class_free_images": class_free_count,
            "classes_measured": len(self.classes) - len(self.unmeasured_classes),
            "classes_not_measured": len(self.unmeasured_classes),
        }
        return summary

    def build_class_summaries(self) -> dict[str, dict[str, Any]]:
        """Return the tagger's metrics in percent by class name: lowest AP first, unmeasured last."""
        tagger, quality = self.methods[TAGGER], self.tag_quality
        values = {"ap": tagger.ap, "precision": quality.precision, "recall": quality.recall, "f1": quality.f1}
        bounds = {"ap": tagger.ap_bounds, **quality.confusion.compute_intervals()}
        summaries = {}
        for index in np.lexsort([quality.f1, tagger.ap]):
            counts = {name: int(column[index]) for name, column in quality.confusion._asdict().items()}
            summary: dict[str, Any] = {"positives": counts["true_positives"] + counts["false_negatives"]}
            for name, column in values.items():
                low, high = (np.nan, np.nan) if np.isnan(column[index]) else bounds[name][:, index]
                summary[name] = to_percent(column[index])
                summary |= {f"{name}_low": to_percent(low), f"{name}_high": to_percent(high)}
            # The shortest decimal that identifies the float32 value: 0.3, and not 0.30000001192092896.
            summary["threshold"] = float(str(self.thresholds[index]))
            summaries[self.classes[index]] = summary | counts
        return summaries


def _summarize_group(group: GroupResult) -> dict[str, Any]:
    summary: dict[str, Any] = {"top1_accuracy": to_percent(group.accuracy), "images": group.image_count}
    if matrix := group.matrix:  # DVC ignores lists, so the matrix adds no columns to its tables
        summary |= {"classes": group.classes, "confusion": matrix}
    return summary


def to_percent(fraction: float) -> float | None:
    """Return `fraction` in percent with two decimals, or None for NaN."""
    return None if np.isnan(fraction) else round(100 * float(fraction), 2)


def evaluate_scores(
    scores: Mapping[str, np.ndarray],
    labels: np.ndarray,
    rule: TagRule,
    params: EvaluateParams,
    unreadable_count: int = 0,
) -> Results:
    """Compute all metrics of the tagger and of each method.

    Args:
        scores: [images, classes] for each method, and the probabilities under `TAGGER`.
        labels: [images, classes] of 1, 0, or -1 for unknown.
        rule: Selects the tags. Its classes are in the order of the columns.
        params: The bootstrap's settings.
        unreadable_count: The number of images that were skipped, for the summary.

    Raises:
        InputError: If no class is measurable, or an array has the wrong shape or contains NaN.
    """
    if not metrics.find_measurable_classes(labels).any():
        raise InputError("no class has both a positive and a negative image in the evaluation labels")
    methods = _evaluate_methods(scores, labels, params)
    probabilities, vocabulary = scores[TAGGER], rule.vocabulary
    is_tagged = rule.select_tag_mask(probabilities)
    return Results(
        classes=vocabulary.names,
        labels=labels,
        probabilities=probabilities,
        thresholds=rule.thresholds,
        is_tagged=is_tagged,
        methods=methods,
        tag_quality=metrics.compute_tag_quality(is_tagged, labels),
        reliability_bins=metrics.compute_reliability_bins(probabilities, labels),
        groups=evaluate_groups(probabilities, is_tagged, labels, vocabulary),
        unreadable_count=unreadable_count,
    )


def _evaluate_methods(
    scores: Mapping[str, np.ndarray], labels: np.ndarray, params: EvaluateParams
) -> dict[str, MethodResult]:
    counts = draw_resamples(len(labels), params.resamples, params.seed)
    ap, ap_bounds, resampled = {}, {}, {}
    for name in tqdm(scores, "evaluating", delay=2, disable=None):
        try:
            ap[name] = metrics.compute_average_precision(scores[name], labels)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        resampled_ap = compute_resampled_ap(scores[name], labels, counts)
        ap_bounds[name] = compute_ap_intervals(ap[name], resampled_ap, labels)
        resampled[name] = average_resampled_ap(resampled_ap)

    methods = {}
    tagger_map = metrics.compute_nan_mean(ap[TAGGER])
    for name in scores:
        value = metrics.compute_nan_mean(ap[name])
        if name == TAGGER:
            difference = Interval(0, 0, 0)
        else:
            difference = compute_paired_interval(
                value - tagger_map, resampled[name] - resampled[TAGGER], labels
            )
        methods[name] = MethodResult(
            ap[name], ap_bounds[name], compute_map_interval(value, resampled[name], labels), difference
        )
    return methods
