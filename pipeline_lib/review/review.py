"""`Review`, the public interface for active learning. The review app calls nothing else."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple

import numpy as np

from pipeline_lib.annotations.label_import import import_labels
from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.annotations.question_list import ListedQuestion
from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.errors import InputError
from pipeline_lib.library.collection_adaptation import copy_adaptation
from pipeline_lib.library.search import search
from pipeline_lib.library.table_training import TableTrainer
from pipeline_lib.projects.answers import create_image_pool, read_probe_params
from pipeline_lib.review.audit import Audit, AuditReport
from pipeline_lib.review.class_editor import ClassEditor, get_added_classes
from pipeline_lib.review.history import AnswerHistory
from pipeline_lib.review.images import ImageSources, ReviewImages
from pipeline_lib.review.label_state import LabelState
from pipeline_lib.review.model import ReviewModel
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import parse_class_strings
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN
from pipeline_lib.vocabulary.vocabulary import Vocabulary

LABELS_BY_ANSWER = {True: POSITIVE, False: NEGATIVE, None: UNKNOWN}
ANSWERS_BY_LABEL = {label: answer for answer, label in LABELS_BY_ANSWER.items()}


class Question(NamedTuple):
    """Whether the image `photo` shows the class `name`."""

    photo: Path
    name: str


class ClassStatus(NamedTuple):
    """A class's numbers of positive and negative labels, and its progress."""

    name: str
    yes: int
    no: int
    progress: float  # from 0 to 1
    done: bool  # more answers would change little


class ScoredImage(NamedTuple):
    """An image's probability and answer for one class."""

    photo: Path
    probability: float
    answer: bool | None


def synchronized[**P, T](method: Callable[Concatenate[Review, P], T]) -> Callable[Concatenate[Review, P], T]:
    """Run `method` under the review's lock, after reading other programs' changes to the table."""

    @wraps(method)
    def call_with_lock(review: Review, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with review._lock:
            review._state.reload_labels()
            return method(review, *args, **kwargs)

    return call_with_lock


class Review:
    """Fine-tunes a tagger on yes-or-no answers about single images. It is thread-safe.

    In the methods, `name` is a class name and `photo` is the path of one of `photos`. Any other value
    raises InputError.

    Args:
        tagger: The tagger to start from. It is not modified: `review.tagger` is the fine-tuned one.
        photos: A file, directory or glob pattern, or several. Images that the cache lacks are encoded now.
        labels: The CSV label table to which each answer is saved at once. Its labels count as answers.
            An export, such as the output of `wordsight tag`, is not modified: its labels are imported into
            the tagger's own answers table, or into `NAME-answers.csv` beside it if the tagger has no path.
        progress: Called with the number of images encoded so far, and the total.
        previous: The result of an earlier review of `tagger`. What it learned from images that are no
            longer available is kept, and so is its adaptation if `tagger` was built from class names.

    Attributes:
        photos: The paths of the readable images.
        failures: An error message for each other image.

    Example:
        >>> review = Review(Tagger.from_classes(["dog", "wet road"]), "photos/", labels="labels.csv")
        >>> photo, name = review.question()
        >>> review.answer(photo, name, True)
        >>> review.tagger.save("taught")
    """

    def __init__(
        self,
        tagger: Tagger,
        photos: ImageSources,
        labels: str | Path = "answers.csv",
        progress: Callable[[int, int], object] | None = None,
        *,
        previous: Tagger | None = None,
    ) -> None:
        if previous and previous.probe and previous.adaptation and not (tagger.id or tagger.adaptation):
            tagger = copy_adaptation(previous, tagger) or tagger
        paths = ReviewPaths.from_tagger(tagger.source or Path(labels), Path(labels))
        table = AnswerTable(paths.table, tagger.vocabulary)
        if paths.import_source:
            import_labels(paths.import_source, table)
        project = ProjectLayout.from_answers_table(table.path)
        trainer = TableTrainer(table, tagger, read_probe_params(project), previous)
        pool = create_image_pool(tagger, project)
        self._images = ReviewImages(photos, len(tagger.classes), pool, progress)
        self.photos, self.failures = self._images.paths, self._images.failures
        self._held_out_count = int(pool.held_out.sum())
        table.update_records(pool.files)
        trainer.add_answered_images(pool)

        self._lock = threading.RLock()
        self._model = ReviewModel(trainer, pool, len(self.photos))
        self._state = LabelState(table, pool, self._model.update_labels)
        self._history = AnswerHistory(self._state)
        self._class_editor = ClassEditor(self._state, project)
        self._audits: dict[str, Audit] = {}  # by class name
        self._initial_classes = tagger.classes
        self._model.reset(tagger, self._state.labels, ())

    @property
    def vocabulary(self) -> Vocabulary:
        """The tagger's classes, followed by those that `add_class` added."""
        return self._model.base_tagger.vocabulary

    @property
    def classes(self) -> list[str]:
        """The class names."""
        return self.vocabulary.names

    @property
    def added_classes(self) -> list[str]:
        """The classes that were added by name, which `rename_class` and `remove_class` accept."""
        return get_added_classes(self._model.base_tagger)

    @property
    @synchronized
    def revision(self) -> tuple[object, ...] | None:
        """A value that changes whenever `tagger` would. None while there is nothing to save."""
        if not self._state.table.path.exists() and self.classes == self._initial_classes:
            return None
        return self._state.table.revision, *self.classes

    @property
    def held_out(self) -> int:
        """The number of `photos` in a project's evaluation set. They are not asked about or trained on."""
        return self._held_out_count

    @property
    @synchronized
    def tagger(self) -> Tagger:
        """The tagger, fine-tuned on every answer in the table."""
        return self._model.get_fine_tuned_tagger()

    def question(self, name: str | None = None) -> Question | None:
        """Return the most informative question, or None if none is left. It is stable until the next answer.

        Args:
            name: The class to ask about. By default, the class that most needs an answer.
        """
        return next(iter(self.questions(name)), None)

    @synchronized
    def questions(self, name: str | None = None) -> list[Question]:
        """Return `question(name)`, and a few more about the same class that are likely to follow."""
        sampler = self._model.sampler
        index = sampler.select_class() if name is None else self.vocabulary.get_index(name)
        if index is None:
            return []
        return [Question(self.photos[row], self.classes[index]) for row in sampler.select_rows(index)]

    @synchronized
    def find_open_questions(self, questions: Sequence[ListedQuestion]) -> list[int]:
        """Return the positions of the `questions` that are neither answered nor skipped.

        If the table holds a question's suspected label, it is an answer only once a review confirms it.
        """
        cells = [
            (self._images.get_row(photo), self.vocabulary.get_index(name)) for photo, name, *_ in questions
        ]
        labels = self._state.labels
        suspected_cells = [
            cell
            for cell, question in zip(cells, questions, strict=True)
            if question.label is not None and labels[cell] == LABELS_BY_ANSWER[question.label]
        ]
        unconfirmed_cells = set(suspected_cells) - self._history.find_reviewed_cells(suspected_cells)
        return [
            position
            for position, cell in enumerate(cells)
            if (labels[cell] == UNKNOWN or cell in unconfirmed_cells)
            and cell not in self._history.skipped_cells
        ]

    @synchronized
    def get_answer(self, photo: str | Path, name: str) -> bool | None:
        """Return whether the table says that the image shows the class, or None if it does not say."""
        cell = self._images.get_row(photo), self.vocabulary.get_index(name)
        return ANSWERS_BY_LABEL[int(self._state.labels[cell])]

    def answer(self, photo: str | Path, name: str, shown: bool | None) -> str:
        """Save an answer, with the labels that it implies for ancestors, descendants and exclusive classes.

        Args:
            photo: The image.
            name: The class.
            shown: Whether the image shows the class. None withdraws an earlier answer.

        Returns:
            A change id for `undo`.
        """
        return self.answer_all(name, {photo: shown})

    def skip(self, photo: str | Path, name: str) -> str:
        """Exclude a question for the rest of this review, and return a change id for `undo`."""
        return self.answer_all(name, {}, skipped=[photo])

    @synchronized
    def answer_all(
        self, name: str, answers: Mapping[Any, bool | None], skipped: Iterable[str | Path] = ()
    ) -> str:
        """Answer and skip several images as one change, which is saved and undone atomically.

        Args:
            name: The class.
            answers: The value of `shown` for each image path.
            skipped: The images to skip.

        Returns:
            A change id for `undo`.
        """
        index = self.vocabulary.get_index(name)
        labels = {}
        for path, shown in answers.items():
            if shown not in (True, False, None):
                raise InputError(f"an answer must be True, False or None, not {shown!r}")
            self._images.check_unchanged(path)
            labels[self._images.get_row(path)] = LABELS_BY_ANSWER[shown]
        change = self._history.apply_change(index, labels, [self._images.get_row(path) for path in skipped])
        for cell in change.skipped_cells:
            self._model.sampler.set_candidate(*cell, is_candidate=False)
        self._model.sampler.advance_turn(index)
        return change.id

    @synchronized
    def undo(self, change_id: str | None = None) -> None:
        """Revert one answer or skip, with all that it implied.

        Args:
            change_id: What `answer`, `answer_all` or `skip` returned. By default, the latest change.

        Raises:
            InputError: If this review does not know the change, if the change had no effect, or if a later
                answer, even an agreeing one, concerns the same image and class. Nothing is reverted then.
        """
        for cell in self._history.undo_change(change_id).skipped_cells:
            self._model.sampler.set_candidate(*cell, is_candidate=bool(self._state.labels[cell] == UNKNOWN))

    @synchronized
    def status(self) -> list[ClassStatus]:
        """Return each class's label counts and progress."""
        positive_counts = (self._state.labels == POSITIVE).sum(0).tolist()
        negative_counts = (self._state.labels == NEGATIVE).sum(0).tolist()
        statuses = []
        for index, name in enumerate(self.classes):
            progress = self._model.sampler.get_progress(index)
            counts = positive_counts[index], negative_counts[index]
            statuses.append(ClassStatus(name, *counts, progress.fraction, progress.is_done))
        return statuses

    @synchronized
    def browse(self, name: str) -> list[ScoredImage]:
        """Return every image with its current probability and answer for `name`, the most probable first."""
        index = self.vocabulary.get_index(name)
        answers = [ANSWERS_BY_LABEL[label] for label in self._get_class_labels(index).tolist()]
        probabilities = self._model.estimate_predictions(index).probabilities.tolist()
        images = map(ScoredImage, self.photos, probabilities, answers, strict=True)
        return sorted(images, key=lambda image: -image.probability)

    @synchronized
    def find_tagged_images(self, name: str) -> set[Path]:
        """Return the images that the model currently tags with `name`, before any answer overrides it."""
        predictions = self._model.estimate_predictions(self.vocabulary.get_index(name))
        return {self.photos[row] for row in predictions.is_tagged.nonzero()[0]}

    def search(self, query: str | Path, top: int = 60) -> tuple[list[Path], int]:
        """Rank the images by their similarity to a query.

        Args:
            query: A text, or the `Path` of one of `photos`.
            top: The maximum number of images to return.

        Returns:
            The most similar images, and the number of all images that match. For a text query
            among more than `MAX_FULL_COUNT_SIZE` images, that number is a lower bound.
        """
        if isinstance(query, str) and (opposite := self._find_opposite_class(query)):
            # A class made from `query` would be the complement of this class, so its matches are too.
            tagged_paths = self.find_tagged_images(opposite)
            is_match = {
                image.photo: image.photo not in tagged_paths if image.answer is None else not image.answer
                for image in reversed(self.browse(opposite))
            }
            return sorted(is_match, key=lambda path: not is_match[path])[:top], sum(is_match.values())
        text_or_row = query if isinstance(query, str) else self._images.get_row(query)
        result = search(self._images.index, text_or_row, top, language=self.vocabulary.language)
        return [self.photos[row] for row in result.rows], result.matches

    def evidence(self, photo: str | Path, name: str) -> np.ndarray:
        """Return a heat map [56, 56] over `photo`, which is 1 where it is most similar to class `name`."""
        heat_maps = self._model.base_tagger.heat_maps(self._images.get_absolute_path(photo))
        heat_map = heat_maps[self.vocabulary.get_index(name)]
        return heat_map / max(heat_map.max(), 1e-30)

    def check_unchanged(self, photo: str | Path) -> None:
        """Raise InputError if the file now holds another image than the one that was encoded."""
        self._images.check_unchanged(photo)

    @synchronized
    def add_class(self, name: str) -> str:
        """Create a class from the text `name`, also in a project's class list, and return its name."""
        self._set_base_tagger(self._class_editor.add_class(self._model.base_tagger, name))
        return self.classes[-1]

    @synchronized
    def remove_class(self, name: str) -> None:
        """Remove one of `added_classes`, also from a project's class list. Its answers stay in the table."""
        tagger = self._class_editor.remove_class(self._model.base_tagger, name)
        self._discard_class_history(name)
        self._set_base_tagger(tagger)

    @synchronized
    def rename_class(self, name: str, new_name: str) -> str:
        """Rebuild one of `added_classes` from `new_name`, with the same answers. Return the new name."""
        tagger = self._class_editor.rename_class(self._model.base_tagger, name, new_name)
        self._discard_class_history(name)
        self._set_base_tagger(tagger)
        return self.classes[-1]

    @synchronized
    def audit(self, name: str, *, restart: bool = False, seed: int | None = None) -> list[Path]:
        """Return a random sample of images to answer or skip, from which `audit_report` measures a class.

        Once every sampled image is answered or skipped, the next call extends the sample. The audit
        measures the predictions as they were at its first call.

        Args:
            name: The class.
            restart: Whether to discard the class's audit and measure the current predictions.
            seed: Makes a new audit's sample repeatable.
        """
        index = self.vocabulary.get_index(name)
        name = self.classes[index]
        if restart or name not in self._audits:
            probabilities, is_tagged = self._model.compute_predictions(index)
            self._audits[name] = Audit.from_labels(
                self._get_class_labels(index), probabilities, is_tagged, seed
            )
        if not self.audit_pending(name):
            self._audits[name].draw_round()
        return self.audit_pending(name)

    @synchronized
    def audit_pending(self, name: str) -> list[Path]:
        """Return the images of the audit's sample that are neither answered nor skipped."""
        index = self.vocabulary.get_index(name)
        audit = self._audits.get(self.classes[index])
        rows = audit.find_unanswered_rows(self._get_class_labels(index)) if audit else []
        return [self.photos[row] for row in rows if (row, index) not in self._history.skipped_cells]

    @synchronized
    def audit_report(self, name: str) -> AuditReport | None:
        """Return the class's precision and false negatives with 95% intervals, or None before `audit`."""
        index = self.vocabulary.get_index(name)
        audit = self._audits.get(self.classes[index])
        return audit.compute_report(self._get_class_labels(index)) if audit else None

    def _find_opposite_class(self, text: str) -> str | None:
        """Return the class whose complement a new class named `text` would be, if there is one."""
        try:
            vocabulary = parse_class_strings([text], self.vocabulary.language, existing=self.vocabulary)
        except InputError:  # `text` is an existing class, or is valid only as a query
            return None
        index = vocabulary.complements.get(len(self.classes))
        return None if index is None else self.classes[index]

    def _get_class_labels(self, index: int) -> np.ndarray:
        return self._state.labels[: len(self.photos), index]

    def _discard_class_history(self, name: str) -> None:
        """Drop the undo history and the audit of a class that is about to be removed."""
        removed_index = self.vocabulary.get_index(name)
        self._audits.pop(self.classes[removed_index], None)
        remaining_indices = [index for index in range(len(self.classes)) if index != removed_index]
        self._history.reindex_classes({old: new for new, old in enumerate(remaining_indices)})

    def _set_base_tagger(self, tagger: Tagger) -> None:
        self._state.set_vocabulary(tagger.vocabulary)
        self._model.reset(tagger, self._state.labels, self._history.skipped_cells)
