"""`check`: finds the probable label errors and the duplicates of a labelled dataset."""

import logging
import os
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from pipeline_lib.annotations.labelled_images import read_labelled_images, read_splits
from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.datasets.duplicates import find_duplicates
from pipeline_lib.datasets.image_set import ImageSet, to_absolute_path
from pipeline_lib.errors import MAX_LISTED_CLASSES, InputError, format_truncated_list
from pipeline_lib.evaluation.label_errors import compute_error_scores
from pipeline_lib.exporters.label_table import is_written_label_table, write_label_table
from pipeline_lib.exporters.question_list import ListedIssue, is_issue_file, open_issue_writer
from pipeline_lib.library.labelled_index import LabelledIndex, adapt_class_list, encode_image_set, load_tagger
from pipeline_lib.store.atomic import check_output
from pipeline_lib.tagger.cross_fitting import cross_fit_probabilities
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

MIN_ERROR_SCORE = 0.02  # of a listed label

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckResult:
    """What `check` found.

    Attributes:
        label_issues: The suspected labels, the most probable error first.
        duplicates: One row per copy of an earlier image. The copies of another split's images come first.
        leaked_count: The number of those copies of another split's images.
        corrected_count: The number of labels that the tagger's answers change or fill in.
        image_count: The number of readable images.
        failures: The path and the error message of each other image.
    """

    label_issues: list[ListedIssue]
    duplicates: list[ListedIssue]
    leaked_count: int
    corrected_count: int
    image_count: int
    failures: list[tuple[str, str]]

    @property
    def issues(self) -> list[ListedIssue]:
        """The rows of the CSV file: `label_issues`, then `duplicates`."""
        return self.label_issues + self.duplicates


def check(
    tagger: Tagger | str | os.PathLike,
    labels: str | os.PathLike,
    *,
    split: str | None = None,
    eval_labels: str | os.PathLike | None = None,
    output: str | os.PathLike | None = None,
    corrected_output: str | os.PathLike | None = None,
    adapt: bool = True,
    force: bool = False,
) -> CheckResult:
    """Rank the labels of a dataset by how probably they are wrong, and find its duplicate images.

    Args:
        tagger: A tagger, a tagger directory, a class list file, or "starter".
        labels: A label file or a dataset directory in any supported format. It is only read.
        split: The one split of `labels` to check. By default, its training, validation and test splits.
        eval_labels: An evaluation set that is stored separately, to check together with `labels`.
        output: A CSV file for the issues, which `wordsight review --questions` opens.
        corrected_output: A CSV file for a copy of `labels` with the tagger's answers applied.
        adapt: Whether a class list is first adapted to the images, without their labels.
        force: Whether an output may replace a file that `check` did not write, other than the labels.

    Raises:
        InputError: If an argument is invalid, or no image can be read.

    Example:
        >>> for issue in check("pets.txt", "labels.csv").label_issues[:20]:
        ...     print(issue.path, issue.class_name, issue.explanation)
    """
    tagger, class_list = load_tagger(tagger)
    sources = [Path(source) for source in (labels, eval_labels) if source is not None]
    _validate_outputs(tagger, sources, output, corrected_output, force=force)
    splits = _read_splits(tagger.vocabulary, Path(labels), split, eval_labels)
    if corrected_output is not None and len(splits) > 1:
        raise InputError(
            f"--corrected writes one split, not {format_truncated_list(list(splits))}: "
            "name one with --split, and omit --eval"
        )
    images = _concatenate_splits(splits)
    labelled = encode_image_set(tagger.encoder, images)
    answers = _read_answers(tagger, labelled.paths)
    if adapt and class_list:
        tagger = adapt_class_list(tagger, class_list, labelled.index.files)

    _log_classes_without_positives(tagger.vocabulary, labelled.labels)
    label_issues = _list_label_issues(tagger, labelled, answers)
    leaked, other_duplicates = _list_duplicates(splits, images)
    corrected_count = int(((answers != UNKNOWN) & (answers != labelled.labels)).sum())
    result = CheckResult(
        label_issues,
        leaked + other_duplicates,
        len(leaked),
        corrected_count,
        len(labelled.paths),
        labelled.index.failures,
    )
    if output is not None:
        with open_issue_writer(os.fspath(output)) as write_row:
            for issue in result.issues:
                write_row(issue)
    if corrected_output is not None:
        is_readable = np.isin(list(map(str, images.paths)), labelled.index.paths)
        corrected_labels = images.labels.copy()
        corrected_labels[is_readable] = _apply_answers(tagger.vocabulary, labelled.labels, answers)
        write_label_table(Path(corrected_output), replace(images, labels=corrected_labels))
    return result


def _validate_outputs(
    tagger: Tagger,
    sources: list[Path],
    output: str | os.PathLike | None,
    corrected_output: str | os.PathLike | None,
    *,
    force: bool,
) -> None:
    """Raise InputError unless each output is a CSV file of its own, whose writing loses nothing."""
    reserved_paths = [source.resolve() for source in sources]
    if tagger.source:
        reserved_paths += [tagger.source.resolve(), ReviewPaths.from_tagger(tagger.source).table.resolve()]
    outputs = [
        ("--output", output, "a list of issues", is_issue_file),
        ("--corrected", corrected_output, "a corrected label table", is_written_label_table),
    ]
    for option, location, description, is_previous_output in outputs:
        if location is None:
            continue
        path = Path(location)
        if path.suffix.lower() != ".csv" or path.parts[0] == "s3:":
            raise InputError(f"{option} {location}: name a local file that ends in .csv")
        if path.resolve() in reserved_paths:
            raise InputError(f"{option} {location} is an input or another output: name another file")
        is_in_dataset = any(path.resolve().is_relative_to(source.resolve()) for source in sources)
        if is_in_dataset and path.exists() and not (path.is_file() and is_issue_file(path)):
            raise InputError(f"{option} {location} is part of the dataset: name another file")
        check_output(path, description, is_previous_output, force=force)
        reserved_paths.append(path.resolve())


def _read_splits(
    vocabulary: Vocabulary, source: Path, split: str | None, eval_source: str | os.PathLike | None
) -> dict[str, ImageSet]:
    """Return the sets to check by name, the training set first."""
    if eval_source is not None:
        splits = {
            "train": read_labelled_images(source, split, vocabulary, training=True),
            "eval": read_labelled_images(Path(eval_source), None, vocabulary),
        }
    elif split:
        splits = {split: read_labelled_images(source, split, vocabulary)}
    else:
        splits = read_splits(source, vocabulary)
    for name, images in splits.items():
        log.info("\n  ".join([f"{len(images.paths)} images in {name or source}", *images.notes]))
    return splits


def _concatenate_splits(splits: dict[str, ImageSet]) -> ImageSet:
    image_sets = list(splits.values())
    return ImageSet(
        paths=[to_absolute_path(path) for images in image_sets for path in images.paths],
        ids=[image_id for images in image_sets for image_id in images.ids],
        classes=image_sets[0].classes,
        labels=np.concatenate([images.labels for images in image_sets]),
    )


def _read_answers(tagger: Tagger, paths: list[Path]) -> np.ndarray:
    """Return the user's answers about the images, as labels [N, C]."""
    overrides = tagger.load_answers()
    answers = np.full((len(paths), len(tagger.classes)), UNKNOWN, np.int8)
    for row, path in enumerate(paths):
        for index, is_shown in overrides.get(path).items():
            answers[row, index] = is_shown
    return answers


def _apply_answers(vocabulary: Vocabulary, labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return `labels` [N, C] with the known `answers` in their place.

    The readers infer a parent's label from its children's. So an unanswered ancestor of a false label
    becomes unknown, unless another descendant still implies it.
    """
    corrected_labels = np.where(answers == UNKNOWN, labels, answers)
    is_false_label = (labels == POSITIVE) & (answers == NEGATIVE)
    for index in np.flatnonzero(is_false_label.any(axis=0)).tolist():
        for ancestor in vocabulary.get_ancestors(index):  # the parent is first
            is_implied = (corrected_labels[:, vocabulary.get_descendants(ancestor)] == POSITIVE).any(axis=1)
            is_unsupported = is_false_label[:, index] & (answers[:, ancestor] == UNKNOWN) & ~is_implied
            corrected_labels[is_unsupported, ancestor] = UNKNOWN
            opposite = vocabulary.get_opposite(ancestor)
            if opposite is not None:
                corrected_labels[is_unsupported, opposite] = UNKNOWN
    return corrected_labels


def _log_classes_without_positives(vocabulary: Vocabulary, labels: np.ndarray) -> None:
    """Name the classes whose known labels are all negative, since the model learns that they never occur."""
    lacks_positives = (labels == NEGATIVE).any(axis=0) & ~(labels == POSITIVE).any(axis=0)
    if lacks_positives.any():
        names = format_truncated_list(list(compress(vocabulary.names, lacks_positives)), MAX_LISTED_CLASSES)
        log.warning(
            "no image is labelled with these classes, so their missing labels may not be found: %s", names
        )


def _list_label_issues(tagger: Tagger, labelled: LabelledIndex, answers: np.ndarray) -> list[ListedIssue]:
    """List the labels that `answers` contradict, then the suspected ones, and last the confirmed ones."""
    labels = labelled.labels.copy()
    corrected_labels = _apply_answers(tagger.vocabulary, labels, answers)
    features = labelled.index[:]
    probabilities = cross_fit_probabilities(tagger, features, torch.from_numpy(corrected_labels))
    # A complement repeats the labels of the class that it negates, so each error would be listed twice.
    complement_indices = list(tagger.vocabulary.complements)
    labels[:, complement_indices] = corrected_labels[:, complement_indices] = UNKNOWN
    scores = compute_error_scores(tagger.vocabulary, features.pooled, probabilities, corrected_labels)
    scores[(answers != UNKNOWN) & (answers != labels)] = 1
    rows, indices = np.nonzero((scores >= MIN_ERROR_SCORE) & (labels != UNKNOWN))
    is_confirmed = answers[rows, indices] == labels[rows, indices]
    order = np.lexsort([-scores[rows, indices], is_confirmed])

    issues = []
    for row, index in zip(rows[order].tolist(), indices[order].tolist(), strict=True):
        label, answer = int(labels[row, index]), int(answers[row, index])
        explanation = "false label" if label == POSITIVE else "missing label"
        if answer == UNKNOWN:
            explanation = f"suspected {explanation}"
        elif answer == label:
            explanation = f"suspected {explanation}, but the saved answer confirms it"
        else:
            explanation = f"{explanation}, according to the saved answer"
        issues.append(
            ListedIssue(
                labelled.paths[row],
                "label",
                tagger.classes[index],
                label,
                probability=float(probabilities[row, index]),
                error_score=float(scores[row, index]),
                explanation=explanation,
            )
        )
    return issues


def _list_duplicates(
    splits: dict[str, ImageSet], images: ImageSet
) -> tuple[list[ListedIssue], list[ListedIssue]]:
    """Return the copies of another split's images, and the others. `images` concatenates `splits`."""
    split_names = [name for name, split in splits.items() for _ in split.paths]
    leaked, others = [], []
    for duplicate in find_duplicates(images.paths):
        row, original_row = duplicate.row, duplicate.original_row
        remarks = ["identical file" if duplicate.is_identical else "resized or re-encoded copy"]
        is_leaked = split_names[row] != split_names[original_row]
        if is_leaked:
            remarks.append(f"leakage from {split_names[original_row]} to {split_names[row]}")
        pair_labels = images.labels[[row, original_row]]
        is_different = (pair_labels != UNKNOWN).all(0) & (pair_labels[0] != pair_labels[1])
        if is_different.any():
            names = list(compress(images.classes, is_different))
            remarks.append(f"labels differ for {format_truncated_list(names)}")
        issue = ListedIssue(
            images.paths[row],
            "duplicate",
            duplicate_of=images.paths[original_row],
            explanation="; ".join(remarks),
        )
        if is_leaked:
            leaked.append(issue)
        else:
            others.append(issue)
    for split in splits.values():
        for pair in split.merged_copies:
            copy, original = map(to_absolute_path, pair)
            others.append(ListedIssue(copy, "duplicate", duplicate_of=original, explanation="identical file"))
    return leaked, others
