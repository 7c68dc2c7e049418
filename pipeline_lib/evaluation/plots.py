"""The tables that `dvc plots` renders, and two templates for them: DVC's own cannot colour by method."""

import csv
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from pipeline_lib.evaluation.results import Results, to_percent
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.text_tables import escape_formula

PLOT_TEMPLATE_DIRECTORY = Path(__file__).with_name("plots_templates")
MAX_LOSS_POINTS = 200  # per method
# `dvc plots` inserts cells into a <script> element unescaped, so "</script>" in a name would close it.
ANGLE_BRACKET_REPLACEMENTS = str.maketrans("<>", "‹›")


def write_plots(results: Results, loss_files: Mapping[str, Path], output_directory: Path) -> None:
    """Write the CSV tables and the plot templates.

    Args:
        results: The evaluation's metrics.
        loss_files: The losses.csv of each method that was trained.
        output_directory: The directory to write to.
    """
    _write_table(
        output_directory / "methods.csv",
        ["method", "map", "low", "high", "minus_tagger", "minus_tagger_low", "minus_tagger_high"],
        (
            [name, *map(to_percent, method.map + method.difference_from_tagger)]
            for name, method in results.methods.items()
        ),
    )
    _write_table(output_directory / "per_class_ap.csv", ["class", "method", "ap"], _iterate_ap_rows(results))
    _write_table(
        output_directory / "tagger_per_class.csv",
        ["class", "positives", "negatives", "ap", "precision", "recall", "f1"],
        _iterate_tagger_rows(results),
        is_plotted=False,
    )
    if results.groups:
        _write_table(
            output_directory / "confusions.csv",
            ["group", "labelled", "surest", "images"],  # the column `surest` is the top-1 class
            ([name, *row] for name, group in results.groups.items() for row in group.confusions),
            is_plotted=False,
        )
    _write_table(output_directory / "losses.csv", ["method", "step", "loss"], _iterate_loss_rows(loss_files))
    for template in PLOT_TEMPLATE_DIRECTORY.iterdir():
        shutil.copyfile(template, output_directory / template.name)


def _iterate_ap_rows(results: Results) -> Iterator[tuple[str, str, float]]:
    for index, class_name in enumerate(results.classes):
        for method_name, method in results.methods.items():
            ap = to_percent(method.ap[index])
            if ap is not None:
                yield class_name, method_name, ap


def _iterate_tagger_rows(results: Results) -> Iterator[list[object]]:
    summaries = results.build_class_summaries()
    for name in results.classes:
        summary = summaries[name]
        negative_count = summary["false_positives"] + summary["true_negatives"]
        percentages = [summary[key] for key in ("ap", "precision", "recall", "f1")]
        yield [name, summary["positives"], negative_count, *percentages]


def _iterate_loss_rows(loss_files: Mapping[str, Path]) -> Iterator[tuple[str, int, float]]:
    for method_name, file in loss_files.items():
        frame = pl.read_csv(file, columns=["step", "loss"], glob=False, infer_schema=False)
        rows = frame.select("step", "loss").rows()
        stride = 1 + len(rows) // MAX_LOSS_POINTS
        for step, loss in rows[:-1:stride] + rows[-1:]:
            yield method_name, int(step), float(f"{float(loss):.5g}")


def _write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, is_plotted: bool = True
) -> None:
    replacements = ANGLE_BRACKET_REPLACEMENTS if is_plotted else {}
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for row in rows:
            writer.writerow(
                [
                    escape_formula(cell.translate(replacements)) if isinstance(cell, str) else cell
                    for cell in row
                ]
            )
