"""`wordsight evaluate`: measures a tagger on labelled images, and prints the metrics."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from pipeline_lib.cli.class_table import format_class_table
from pipeline_lib.cli.options import LabelsArgument, NoAdaptOption, SplitOption, TaggerArgument, create_option
from pipeline_lib.errors import MAX_LISTED_CLASSES, format_truncated_list

METRIC_HEADINGS = {"ap": "AP", "precision": "precision", "recall": "recall", "f1": "F1"}
METRIC_WIDTH = len("100.0 (100-100)")


def run_evaluate(
    tagger_path: TaggerArgument,
    labels: LabelsArgument,
    split: SplitOption = None,
    output: Annotated[
        Path | None, create_option("DIR", "Also write report.html to this directory.", "--output", "-o")
    ] = None,
    print_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    no_adapt: NoAdaptOption = False,
) -> None:
    """Measure a tagger on labelled images.

    Prints each class's AP, precision, recall and F1 with 95% confidence intervals, lowest AP first.
    The exit status is 3 if some images could not be read.
    """
    from pipeline_lib.cli.progress import PARTIAL_FAILURE_EXIT_CODE, print_notice
    from pipeline_lib.cli.taggers import print_fine_tuned_hint
    from pipeline_lib.evaluation.report import REPORT_NAME
    from pipeline_lib.evaluation.tagger_evaluation import evaluate

    print_fine_tuned_hint(tagger_path, "evaluate")
    document = evaluate(tagger_path, labels, split=split, output_directory=output, adapt=not no_adapt)
    if print_json:
        print(json.dumps(document, indent=2))
    else:
        lines = [*_format_class_table(document["classes"]), "", *_format_summary(document)]
        print("\n".join(lines))
    if output:
        print_notice(f"Report: {output / REPORT_NAME}")
    if document["data"]["unreadable_images"]:
        raise Exit(PARTIAL_FAILURE_EXIT_CODE)


def _format_class_table(classes: dict[str, dict[str, Any]]) -> list[str]:
    """Return the lines of a table of the measured classes."""
    from pipeline_lib.calibration.thresholds import format_threshold

    headings = [f" {heading}".ljust(METRIC_WIDTH) for heading in METRIC_HEADINGS.values()]
    cells_by_class = {}
    for name, summary in classes.items():
        if summary["ap"] is not None:
            metric_cells = [_format_metric(summary, key) for key in METRIC_HEADINGS]
            threshold = format_threshold(summary["threshold"])
            cells_by_class[name] = [f"{summary['positives']:9}", *metric_cells, threshold]
    return format_class_table(["positives", *headings, "threshold"], cells_by_class)


def _format_metric(summary: dict[str, Any], key: str) -> str:
    low, high = math.floor(summary[f"{key}_low"]), math.ceil(summary[f"{key}_high"])
    return f"{summary[key]:5.1f} ({low}-{high})".ljust(METRIC_WIDTH)


def _format_summary(document: dict[str, Any]) -> list[str]:
    """Return the lines that follow the table."""
    lines = [
        f"mAP {document['map']:.1f} ({document['map_low']:.1f}-{document['map_high']:.1f}) "
        f"on {document['data']['images']:,} images; parentheses hold 95% confidence intervals"
    ]
    for average in ("macro", "micro"):
        precision, recall, f1 = (document[f"{average}_{key}"] for key in ("precision", "recall", "f1"))
        lines.append(f"{average} precision {precision:.1f}, recall {recall:.1f}, F1 {f1:.1f}")
    for name, group in document["groups"].items():
        lines.append(f"top-1 accuracy {group['top1_accuracy']:.1f} in the group {name!r}")
    unmeasured_classes = [name for name, summary in document["classes"].items() if summary["ap"] is None]
    if unmeasured_classes:
        names = format_truncated_list(unmeasured_classes, MAX_LISTED_CLASSES)
        lines.append(f"not measured because they lack a positive or a negative image: {names}")
    if training_count := document["data"]["training_images"]:
        lines.append(
            f"these metrics are too high: the tagger was trained on {training_count:,} of the images"
        )
    return lines
