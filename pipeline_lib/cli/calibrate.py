"""`wordsight calibrate`: fine-tunes a tagger, chooses its thresholds, and prints the expected metrics."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from pipeline_lib.cli.class_table import format_class_table
from pipeline_lib.cli.options import LabelsArgument, NoAdaptOption, SplitOption, TaggerArgument, create_option

if TYPE_CHECKING:
    from pipeline_lib.evaluation.calibration_result import CalibrationResult


def run_calibrate(
    tagger_path: TaggerArgument,
    labels: LabelsArgument,
    output: Annotated[Path, create_option("DIR", "The directory to save the tagger in.", "--output", "-o")],
    precision: Annotated[
        float | None, create_option("P", "Give the most tags at this precision, such as 0.9.")
    ] = None,
    recall: Annotated[float | None, create_option("R", "Give the fewest false tags at this recall.")] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Apply the goal to each class, and not to all tags together.")
    ] = False,
    split: SplitOption = None,
    no_adapt: NoAdaptOption = False,
) -> None:
    """Fine-tune a tagger on labelled images, and choose its thresholds.

    Without --precision or --recall, the thresholds give the best F1.
    The exit status is 3 if some images could not be read.
    """
    from pipeline_lib.calibration.threshold_goal import ThresholdGoal

    ThresholdGoal.create(precision, recall)

    # These import torch, which takes seconds, so the goal is validated first.
    from pipeline_lib.cli.progress import PARTIAL_FAILURE_EXIT_CODE, print_notice
    from pipeline_lib.cli.taggers import print_fine_tuned_hint
    from pipeline_lib.evaluation.tagger_calibration import calibrate

    print_fine_tuned_hint(tagger_path, "calibrate")
    result = calibrate(
        tagger_path,
        labels,
        precision=precision,
        recall=recall,
        per_class=per_class,
        split=split,
        output_directory=output,
        adapt=not no_adapt,
    )
    print("\n".join([*_format_class_table(result), "", *result.format_summary()]))
    print_notice(f"Saved the tagger in {output}")
    if result.unreadable_count:
        raise Exit(PARTIAL_FAILURE_EXIT_CODE)


def _format_class_table(result: CalibrationResult) -> list[str]:
    """Return the lines of a table of the classes, lowest in the goal's metric first."""
    from pipeline_lib.calibration.thresholds import format_threshold

    notes = dict.fromkeys(result.classes_below_goal, "below the goal")
    notes |= dict.fromkeys(result.unreachable_classes, "cannot reach the goal")
    measured_classes = {name: metrics for name, metrics in result.classes.items() if metrics.positives}
    cells_by_class = {}
    for name, metrics in sorted(
        measured_classes.items(), key=lambda item: getattr(item[1], result.goal.metric)
    ):
        cells_by_class[name] = [
            f"{metrics.positives:9}",
            format_threshold(result.tagger.thresholds[name]).rjust(9),
            f"{metrics.tags:5}",
            f"{100 * metrics.precision:9.1f}" if metrics.tags else "-".rjust(9),
            f"{100 * metrics.recall:6.1f}",
            f"{100 * metrics.f1:5.1f}",
            notes.get(name, ""),
        ]
    return format_class_table(
        ["positives", "threshold", " tags", "precision", "recall", "   F1"], cells_by_class
    )
