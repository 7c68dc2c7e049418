"""The stage `evaluate`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.datasets.image_set import read_labels, read_paths
from pipeline_lib.errors import format_truncated_list
from pipeline_lib.evaluation import TAGGER
from pipeline_lib.evaluation.plots import write_plots
from pipeline_lib.evaluation.report import REPORT_NAME, write_report
from pipeline_lib.evaluation.results import EvaluateParams, Results, evaluate_scores
from pipeline_lib.projects.steps.context import read_param
from pipeline_lib.store.records import read_json, write_json
from pipeline_lib.tagger.identity import FORMAT_VERSION, MANIFEST_NAME
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def write_evaluation(
    *,
    scores_directory: Path,
    labels_file: Path,
    manifest_file: Path,
    classes_file: Path,
    image_counts_file: Path,
    caption_counts_file: Path,
    methods_directory: Path,
    tagger_directory: Path,
    output_directory: Path,
) -> None:
    """Evaluate each NAME.npy in `scores_directory`, and write the summary, the plots and the report."""
    method_names = sorted(file.stem for file in scores_directory.glob("*.npy") if file.stem != TAGGER)
    scores = {
        name: np.load(scores_directory / f"{name}.npy", mmap_mode="r") for name in [*method_names, TAGGER]
    }
    unreadable_count = 0
    if image_counts_file.exists():
        unreadable_count = read_json(image_counts_file)["eval_images"]["unreadable"]
    labels, vocabulary = read_labels(labels_file), Vocabulary.load(classes_file)
    params = read_param("evaluate", EvaluateParams)
    rule = _read_tag_rule(tagger_directory, vocabulary)
    results = evaluate_scores(scores, labels, rule, params, unreadable_count)

    loss_files = _find_method_files(methods_directory, scores, "losses.csv")
    prompt_files = _find_method_files(methods_directory, scores, "prompts.npy")
    prompts = {name: np.load(file, mmap_mode="r") for name, file in prompt_files.items()}
    caption_counts = read_json(caption_counts_file) if caption_counts_file.exists() else None
    report_path = output_directory / REPORT_NAME
    write_plots(results, loss_files, output_directory / "plots")
    write_report(
        report_path, results, read_paths(manifest_file), caption_counts=caption_counts, pixel_prompts=prompts
    )
    write_json(output_directory / "summary.json", results.build_summary())
    _print_results(results)
    print(f"Report: {report_path}")


def _read_tag_rule(tagger_directory: Path, vocabulary: Vocabulary) -> TagRule:
    """Read only the tagger's thresholds, because loading the tagger would import torch."""
    manifest = read_json(tagger_directory / MANIFEST_NAME, FORMAT_VERSION)
    return TagRule.from_stored(vocabulary, manifest.get("thresholds", {}))


def _find_method_files(directory: Path, method_names: Iterable[str], file_name: str) -> dict[str, Path]:
    paths = {name: directory / name / file_name for name in method_names}
    return {name: path for name, path in paths.items() if path.exists()}


def _print_results(results: Results) -> None:
    for name, method in results.methods.items():
        value, low, high = (100 * fraction for fraction in method.map)
        print(f"{name:<20} mAP {value:.1f}  ({low:.1f} to {high:.1f})")
    for name, group in results.groups.items():
        print(f"Group '{name}': top-1 accuracy {100 * group.accuracy:.1f} on {group.image_count} images")
    if results.unmeasured_classes:
        names = format_truncated_list(results.unmeasured_classes, 20)
        print(f"Not measured because they lack a positive or a negative image: {names}")
