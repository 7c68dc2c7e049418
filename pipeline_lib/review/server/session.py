"""One run of `wordsight review`: starts a review, reports its progress, and saves the fine-tuned tagger."""

import os
import threading
import time
from pathlib import Path
from typing import Any

import xxhash

from pipeline_lib.annotations.label_import import import_labels
from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.annotations.question_list import ListedQuestion, read_question_list
from pipeline_lib.annotations.table import AnswerTable
from pipeline_lib.datasets.image_set import to_absolute_path
from pipeline_lib.errors import InputError, format_truncated_list
from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.path_format import format_path
from pipeline_lib.projects.answers import read_class_list_path
from pipeline_lib.review.base_tagger import select_base_tagger
from pipeline_lib.review.images import find_reviewable_images
from pipeline_lib.review.output import load_fine_tuned_tagger, save_fine_tuned_tagger
from pipeline_lib.review.review import Review
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import read_class_list

MAX_LISTED_FAILURES = 50
RATE_WINDOW_SECONDS = 3.0  # cached images take no time, so only the recent encoding rate predicts the rest


class ReviewSession:
    """The state behind the review app.

    The constructor raises the errors that are quick to find, before a browser is opened.

    Args:
        tagger: The tagger to start from.
        image_sources: Files, directories or glob patterns. They may be empty if there is a `question_list`.
        paths: Where the answers and the fine-tuned tagger are stored.
        adapt: Whether to adapt the tagger of a class list to the images.
        question_list: A file of questions to ask. Its images are added to those of `image_sources`.

    Attributes:
        adaptation_notice: After `start`, a line about the tagger's adaptation, if this session applied one.
    """

    def __init__(
        self,
        tagger: Tagger,
        image_sources: list[str],
        paths: ReviewPaths,
        *,
        adapt: bool = True,
        question_list: Path | None = None,
    ) -> None:
        table = AnswerTable(paths.table, tagger.vocabulary)
        self.paths = paths
        self._questions = self._read_questions(question_list, tagger, image_sources) if question_list else []
        listed_paths = dict.fromkeys(question.photo for question in self._questions)
        image_paths, skipped = find_reviewable_images([*image_sources, *listed_paths], len(tagger.classes))
        if paths.import_source:
            import_labels(paths.import_source, table)
        self.error = ""
        self.adaptation_notice = ""
        self._tagger, self._adapt = tagger, adapt
        self._image_paths, self._has_image_sources = image_paths, bool(image_sources)
        self._input_paths = [*image_paths, *skipped]
        self._review: Review | None = None  # until the images are encoded
        self._paths_by_id: dict[str, Path] = {}  # no other file is ever served
        self._progress: dict[str, Any] = {"done": 0, "total": 0, "remaining_seconds": None}
        self._rate_window_start: tuple[float, int] | None = None  # a time, and the images encoded by then
        self._saved_revision: object = (None, tagger.classes)
        self._was_saved = False
        self._output_lock = threading.Lock()

    @property
    def review(self) -> Review:
        if self._review is None:
            raise InputError("the images are still being encoded")
        return self._review

    def start(self) -> None:
        """Encode the images and create the review. Meanwhile, `get_state` reports the progress."""
        try:
            tagger, previous = self._tagger, load_fine_tuned_tagger(self.paths)
            if tagger.id is None and tagger.source and self.paths.source:  # built from a class list
                tagger, self.adaptation_notice = select_base_tagger(
                    tagger,
                    self.paths.source,
                    previous,
                    self._image_paths,
                    self.update_progress,
                    adapt=self._adapt,
                    is_representative=self._has_image_sources,
                )
            for name in self._read_added_classes():
                if tagger.vocabulary.find(name) is None:
                    tagger = tagger.with_class(name)
            review = Review(
                tagger, self._input_paths, self.paths.table, self.update_progress, previous=previous
            )
        except Exception as error:  # the page shows the cause, and stops waiting
            self.error = escape_control_characters(str(error)) or type(error).__name__
            raise
        self._paths_by_id = {get_image_id(path): path for path in review.photos}
        paths_by_real_path = {os.path.realpath(path): path for path in review.photos}
        self._questions = [
            question._replace(photo=path)
            for question in self._questions
            if (path := paths_by_real_path.get(os.path.realpath(question.photo)))  # None if it is unreadable
        ]
        self._review = review

    def update_progress(self, done: int, total: int) -> None:
        if done < self._progress["done"]:  # a second pass, over images that adaptation has already encoded
            return
        now, remaining_seconds = time.monotonic(), self._progress["remaining_seconds"]
        if self._rate_window_start is None:
            self._rate_window_start = now, done
        start_time, start_count = self._rate_window_start
        if now - start_time > RATE_WINDOW_SECONDS and done > start_count:
            remaining_seconds = (total - done) * (now - start_time) / (done - start_count)
            self._rate_window_start = now, done
        self._progress = {"done": done, "total": total, "remaining_seconds": remaining_seconds}

    def get_state(self) -> dict[str, Any]:
        """Return what the page shows around each screen. It changes whenever the answers or classes do."""
        review = self._review
        if review is None:
            return {"phase": "failed" if self.error else "indexing", "error": self.error, **self._progress}
        revision, added_classes = self._get_revision(), review.added_classes
        return {
            "phase": "ready",
            "revision": xxhash.xxh3_64_hexdigest(ascii(revision).encode()),
            "tags": [
                status._asdict() | {"editable": status.name in added_classes} for status in review.status()
            ],
            "listed_count": len(self._questions),
            "image_count": len(review.photos),
            "held_out_count": review.held_out,
            "failure_count": len(review.failures),
            "failures": list(map(escape_control_characters, review.failures[:MAX_LISTED_FAILURES])),
            "table": format_path(self.paths.table),
            "is_project": self.paths.output_directory is None,
            "was_saved": self._was_saved,
            "has_unsaved_changes": revision != self._saved_revision,
        }

    def get_listed_questions(self) -> list[ListedQuestion]:
        """Return the questions of the question list, without those of a class that was removed since."""
        vocabulary = self.review.vocabulary
        indices = {name: vocabulary.find(name) for name in {question.name for question in self._questions}}
        return [
            question._replace(name=vocabulary.names[index])
            for question in self._questions
            if (index := indices[question.name]) is not None
        ]

    def get_image_path(self, image_id: str) -> Path:
        if image_id not in self._paths_by_id:
            raise InputError(f"image id {image_id!r} is not part of this review")
        return self._paths_by_id[image_id]

    def add_class(self, name: str) -> str:
        with self._output_lock:
            name = self.review.add_class(name)
            self.paths.write_record([name])
        return name

    def rename_class(self, name: str, new_name: str) -> str:
        with self._output_lock:
            new_name = self.review.rename_class(name, new_name)
            self.paths.write_record([new_name], removed=[name])
        return new_name

    def remove_class(self, name: str) -> None:
        with self._output_lock:
            self.review.remove_class(name)
            self.paths.write_record(removed=[name])

    def save_tagger(self) -> Path | None:
        """Save the fine-tuned tagger and return its directory, or None in a project or with no answers."""
        with self._output_lock:
            if self._review is None or self.paths.output_directory is None:
                return None
            revision = self._get_revision()
            if revision != self._saved_revision:
                save_fine_tuned_tagger(self._review.tagger, self.paths)
                self._saved_revision, self._was_saved = revision, True
            return self.paths.output_directory if self._was_saved else None

    def _get_revision(self) -> object:
        return self.review.revision, self.review.classes

    def _read_questions(self, file: Path, tagger: Tagger, image_sources: list[str]) -> list[ListedQuestion]:
        candidates = find_reviewable_images(image_sources, len(tagger.classes))[0] if image_sources else []
        questions = read_question_list(file, candidates)
        added_classes = self._read_added_classes()
        unknown_names = [
            name
            for name in dict.fromkeys(question.name for question in questions)
            if tagger.vocabulary.find(name) is None and name not in added_classes
        ]
        if unknown_names:
            raise InputError(
                f"{file} has classes that the tagger lacks: {format_truncated_list(unknown_names)}"
            )
        return questions

    def _read_added_classes(self) -> list[str]:
        """Return the classes that earlier runs made from searches. A project keeps them in its class list."""
        project = ProjectLayout.from_answers_table(self.paths.table)
        return (
            read_class_list(read_class_list_path(project)).names
            if project
            else self.paths.read_added_classes()
        )


def get_image_id(path: Path) -> str:
    """Return the name of an image in URLs and requests, which is valid whatever bytes its path holds."""
    return xxhash.xxh3_64_hexdigest(bytes(to_absolute_path(path)))
