"""Selects an image's tags from its class probabilities, for the commands and the Python API alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np

from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import Vocabulary

DEFAULT_THRESHOLD = 0.5

type Threshold = float | Mapping[str, float]


@dataclass(frozen=True)
class TagRule:
    """A class is a tag if it reaches its threshold or is an ancestor of a tag.

    In an exactly-one group, the default threshold selects the most probable class instead.
    """

    vocabulary: Vocabulary
    thresholds: np.ndarray  # [classes]
    top: int | None = None  # the maximum number of tags

    @staticmethod
    def create(
        vocabulary: Vocabulary, threshold: Threshold | None = None, *, top: int | None = None
    ) -> TagRule:
        """Build the rule of a tagger without stored thresholds. See `override` for the arguments."""
        return TagRule.from_stored(vocabulary, {}).override(threshold, top=top)

    @staticmethod
    def from_stored(vocabulary: Vocabulary, thresholds: Mapping[str, float]) -> TagRule:
        """Build the rule from a tagger's `thresholds` by class name. The other classes use the default."""
        values = [thresholds.get(name, DEFAULT_THRESHOLD) for name in vocabulary.names]
        return TagRule(vocabulary, np.array(values, np.float32))

    def override(self, threshold: Threshold | None, *, top: int | None = None) -> TagRule:
        """Validate the user's thresholds, and return the rule in which they replace this rule's.

        Args:
            threshold: One threshold for all classes, thresholds by class name, or None for no change. A
                class's threshold is also the minimum for those of its descendants that are not named.
            top: The maximum number of tags for an image.
        """
        thresholds = self.thresholds.copy()
        if isinstance(threshold, Mapping):
            explicit = {
                self.vocabulary.get_index(name): _validate_threshold(value, f"the threshold of {name!r}")
                for name, value in threshold.items()
            }
            for index, ancestors in enumerate(self._ancestors):
                inherited = [explicit[ancestor] for ancestor in ancestors if ancestor in explicit]
                if index in explicit:
                    thresholds[index] = explicit[index]
                elif inherited:
                    thresholds[index] = max(thresholds[index], inherited[0])
        elif threshold is not None:
            thresholds[:] = _validate_threshold(threshold, "threshold")
        return TagRule(self.vocabulary, thresholds, top)

    def override_with_options(self, options: Sequence[str], top: int | None = None) -> TagRule:
        """Call `override` with `--threshold` values such as `0.6` and `dog=0.8`, in any order."""
        common, by_name = None, {}
        for option in options:
            name, separator, number = option.rpartition("=")  # a class name may contain "="
            try:
                value = float(number)
            except ValueError:
                raise InputError(
                    f"--threshold '{option}': expected a number from 0 to 1, as in 0.6 or CLASS=0.6"
                ) from None
            if separator:
                by_name[name] = value
            else:
                common = value
        return self.override(common).override(by_name, top=top)

    def select_tag_mask(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the mask [images, classes] of what `tags` selects without answers and without `top`."""
        is_tagged = self._select_candidates(probabilities, set())
        for index, ancestors in enumerate(self._ancestors):
            if ancestors:
                is_tagged[:, ancestors] |= is_tagged[:, [index]]
        return is_tagged

    def tags(self, probabilities: np.ndarray, answers: Mapping[int, bool] | None = None) -> dict[str, float]:
        """Return the tags with their probabilities, in descending order.

        Args:
            probabilities: One image's probabilities [classes].
            answers: The user's answers by class index. They override the thresholds and `top`.
        """
        answers = answers or {}
        if answers:
            probabilities = override_probabilities(probabilities, answers)
        confirmed = sorted(index for index, answer in answers.items() if answer)
        denied = {index for index, answer in answers.items() if not answer}
        selected = set(confirmed)
        for index in np.flatnonzero(self._select_candidates(probabilities[None], denied)).tolist():
            if denied.isdisjoint([index, *self._ancestors[index]]):
                selected.add(index)
        selected |= self._collect_ancestors(list(selected)) - denied

        predicted = sorted(selected.difference(confirmed))
        if self.top is not None:
            remaining_count = max(0, self.top - len(confirmed))
            predicted = self._sort_by_specificity(predicted, probabilities)[:remaining_count]
        predicted.sort(key=lambda index: (-probabilities[index], index))
        return {self.vocabulary.names[index]: float(probabilities[index]) for index in confirmed + predicted}

    def _select_candidates(self, probabilities: np.ndarray, denied: set[int]) -> np.ndarray:
        """Return the mask [images, classes] of the classes that their own thresholds select."""
        is_selected = probabilities >= self.thresholds
        for members in self.vocabulary.exactly_one_groups:
            is_selected[:, members] &= self.thresholds[members] != DEFAULT_THRESHOLD
            allowed = np.array([index for index in members if index not in denied])
            if len(allowed):
                rows = np.flatnonzero(~is_selected[:, members].any(axis=1))
                best = allowed[probabilities[np.ix_(rows, allowed)].argmax(axis=1)]
                is_selected[rows, best] = self.thresholds[best] <= DEFAULT_THRESHOLD
        return is_selected

    def _sort_by_specificity(self, indices: list[int], probabilities: np.ndarray) -> list[int]:
        """Order tags for truncation: first the probable ones that no probable descendant implies.

        A parent is at least as probable as its children, so probability alone would favour "animal"
        over "penguin".
        """
        probable = [index for index in indices if probabilities[index] >= DEFAULT_THRESHOLD]
        specific = set(probable) - self._collect_ancestors(probable)
        return sorted(
            indices,
            key=lambda index: (index not in specific, -probabilities[index], -len(self._ancestors[index])),
        )

    def _collect_ancestors(self, indices: list[int]) -> set[int]:
        return {ancestor for index in indices for ancestor in self._ancestors[index]}

    @cached_property
    def _ancestors(self) -> list[list[int]]:
        return [self.vocabulary.get_ancestors(index) for index in range(len(self.vocabulary))]


def override_probabilities(probabilities: np.ndarray, answers: Mapping[int, bool]) -> np.ndarray:
    """Return a copy of one image's probabilities with 1 for each confirmed class and 0 for each denied."""
    overridden = probabilities.copy()
    overridden[list(answers)] = list(answers.values())
    return overridden


def format_threshold(threshold: float) -> str:
    """Return three significant digits, or more where three would round to 1, which tags almost nothing."""
    rounded = f"{threshold:.3g}"
    return f"{threshold:.7g}" if rounded == "1" else rounded


def _validate_threshold(value: object, parameter: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{parameter} must be a number from 0 to 1, not {value!r}")
    return float(value)
