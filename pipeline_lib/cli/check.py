"""`wordsight check`: lists the probable label errors and the duplicates of a labelled dataset."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit

from pipeline_lib.cli.options import (
    ForceOption,
    LabelsArgument,
    NoAdaptOption,
    SplitOption,
    TaggerArgument,
    create_option,
)
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.path_format import format_path

if TYPE_CHECKING:
    from pipeline_lib.evaluation.dataset_check import CheckResult

MAX_PRINTED_ROWS = 20  # of each type of issue


def run_check(
    tagger_path: TaggerArgument,
    labels: LabelsArgument,
    output: Annotated[
        Path | None, create_option("FILE.csv", "Write every issue to this file.", "--output", "-o")
    ] = None,
    split: SplitOption = None,
    eval_labels: Annotated[
        Path | None, create_option("PATH", "An evaluation set to check together with LABELS.", "--eval")
    ] = None,
    corrected: Annotated[
        Path | None, create_option("FILE.csv", "Write a copy of LABELS with the answers of `review` applied.")
    ] = None,
    no_adapt: NoAdaptOption = False,
    force: ForceOption = False,
) -> None:
    """Find probable label errors and duplicate images.

    LABELS is not modified. The exit status is 3 if some images could not be read.
    """
    from pipeline_lib.cli.progress import PARTIAL_FAILURE_EXIT_CODE, print_notice
    from pipeline_lib.evaluation.dataset_check import check

    result = check(
        tagger_path,
        labels,
        split=split,
        eval_labels=eval_labels,
        output=output,
        corrected_output=corrected,
        adapt=not no_adapt,
        force=force,
    )
    for line in [*_format_label_issues(result), "", *_format_duplicates(result)]:
        print(escape_control_characters(line))
    if output and result.label_issues:
        command = shlex.join(["wordsight", "review", str(tagger_path), "--questions", str(output)])
        print_notice(f"Every issue is in {output}. Correct the labels with: {command}")
    elif not output and max(len(result.label_issues), len(result.duplicates)) > MAX_PRINTED_ROWS:
        print_notice("-o issues.csv writes every issue")
    if corrected:
        print_notice(f"Labels that the answers changed in {corrected}: {result.corrected_count:,}")
    if result.failures:
        raise Exit(PARTIAL_FAILURE_EXIT_CODE)


def _format_label_issues(result: CheckResult) -> list[str]:
    lines = [f"Images: {result.image_count:,}", "", f"Suspected labels: {len(result.label_issues):,}"]
    for issue in result.label_issues[:MAX_PRINTED_ROWS]:
        lines.append(
            f"  {issue.error_score:.2f}  {format_path(issue.path)}  {issue.class_name}: "
            f"{issue.explanation} (model {issue.probability:.0%})"
        )
    return lines


def _format_duplicates(result: CheckResult) -> list[str]:
    lines = [f"Duplicates: {len(result.duplicates):,}"]
    if result.leaked_count:
        lines[0] += f", including {result.leaked_count:,} across splits"
    for issue in result.duplicates[:MAX_PRINTED_ROWS]:
        copy, original = format_path(issue.path), format_path(issue.duplicate_of)
        lines.append(f"  {copy} = {original}: {issue.explanation}")
    return lines
