"""Adds, removes and renames the classes that a review creates from text."""

from pipeline_lib.errors import InputError
from pipeline_lib.projects.answers import add_project_class, remove_project_class
from pipeline_lib.review.label_state import LabelState
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.tagger.tagger import Tagger


class ClassEditor:
    """Edits a tagger's classes together with the answers table and, in a project, the class list.

    Each method returns the new tagger, in which an added or renamed class is the last.
    """

    def __init__(self, state: LabelState, project: ProjectLayout | None) -> None:
        self._state, self._project = state, project

    def add_class(self, tagger: Tagger, name: str) -> Tagger:
        edited = tagger.with_class(name)
        if self._project:
            add_project_class(self._project, edited.classes[-1])
        return edited

    def remove_class(self, tagger: Tagger, name: str) -> Tagger:
        name = tagger.classes[_get_added_index(tagger, name)]
        edited = tagger.without_class(name)
        if self._project:
            remove_project_class(self._project, name)
        return edited

    def rename_class(self, tagger: Tagger, name: str, new_name: str) -> Tagger:
        index = _get_added_index(tagger, name)
        name = tagger.classes[index]
        edited = tagger.without_class(name).with_class(new_name)
        with self._state.lock_table():
            self._state.table.rename_class(index, edited.classes[-1])
        if self._project:
            remove_project_class(self._project, name)
            add_project_class(self._project, edited.classes[-1])
        return edited


def get_added_classes(tagger: Tagger) -> list[str]:
    """Return the classes that were added to `tagger` by name. Only these can be edited."""
    return tagger.added.classes if tagger.added else []


def _get_added_index(tagger: Tagger, name: str) -> int:
    index = tagger.vocabulary.get_index(name)
    if tagger.classes[index] not in get_added_classes(tagger):
        raise InputError(f"class '{name}' is part of the class list: edit the list to change it")
    return index
