"""Makes probabilities consistent with the groups, the hierarchy and the negations of the class list."""

from itertools import compress

import torch
from torch import Tensor

from pipeline_lib.calibration.calibrator import CalibrationContext
from pipeline_lib.vocabulary.vocabulary import Vocabulary

GROUP_LOGIT_SCALE = 2
GROUP_LOGIT_OFFSET = 0.4  # so that several improbable members of a group do not add up to a tag


class NegationCalibrator:
    """Converts the logits of `vocabulary.positive` to those of the first `class_count` classes."""

    def __init__(self, vocabulary: Vocabulary, class_count: int) -> None:
        self.columns = torch.tensor(vocabulary.score_columns[:class_count])
        self._signs = torch.tensor(vocabulary.score_signs[:class_count], dtype=torch.float32)

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return `convert_scores(logits)`."""
        return self.convert_scores(logits)

    def convert_scores(self, scores: Tensor) -> Tensor:
        """Map scores [N, positive classes] to [N, class_count]."""
        return scores.index_select(1, self.columns) * self._signs


class ClassConstraints:
    """The calibrator for groups of mutually exclusive classes, and the conversion to probabilities.

    Attributes:
        groups: The class indices of each group.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.groups = [torch.tensor(members) for members in vocabulary.groups.values()]
        self._is_exactly_one = [
            vocabulary.is_in_exactly_one_group(members[0]) for members in vocabulary.groups.values()
        ]
        pairs = [
            (index, ancestor)
            for index in range(len(vocabulary))
            for ancestor in vocabulary.get_ancestors(index)
        ]
        self._descendants, self._ancestors = _split_pairs(pairs)
        self._capped, self._caps = _split_pairs(
            [(index, ancestor) for index, ancestor in pairs if vocabulary.is_in_exactly_one_group(ancestor)]
        )
        self._complements, self._sources = _split_pairs(list(vocabulary.complements.items()))

    def calibrate(self, logits: Tensor, context: CalibrationContext) -> Tensor:
        """Return `sharpen_groups(logits)`."""
        return self.sharpen_groups(logits)

    def sharpen_groups(self, logits: Tensor) -> Tensor:
        """Return logits [B, C] with a larger lead for the most probable class of each group.

        The input logits allow for several classes being present together, which a group rules out.
        """
        for members in self.groups:
            group = logits[:, members]
            presence = group.logsumexp(1, keepdim=True) - GROUP_LOGIT_OFFSET
            logits = replace_columns(logits, members, presence + (GROUP_LOGIT_SCALE * group).log_softmax(1))
        return logits

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return `compute_group_probabilities`, made consistent with the hierarchy and the negations."""
        probabilities = self.compute_group_probabilities(logits)
        if not len(self._complements):
            return self._apply_hierarchy(probabilities)
        ignored = torch.zeros_like(probabilities[:, self._complements])
        probabilities = replace_columns(probabilities, self._complements, ignored)
        for _ in range(2):  # the second pass raises the ancestors of the complements
            probabilities = self._apply_hierarchy(probabilities)
            probabilities = replace_columns(
                probabilities, self._complements, 1 - probabilities[:, self._sources]
            )
        return probabilities

    def compute_group_probabilities(self, logits: Tensor) -> Tensor:
        """Return probabilities [B, C]: a softmax over each group, and a sigmoid for the other classes.

        The softmax includes "none", with logit 0, unless the group is an exactly-one group.
        """
        probabilities = logits.sigmoid()
        for members, is_exactly_one in zip(self.groups, self._is_exactly_one, strict=True):
            if is_exactly_one:
                group = logits[:, members].softmax(1)
            else:
                with_none = torch.cat([logits[:, members], torch.zeros_like(logits[:, :1])], 1)
                group = with_none.softmax(1)[:, :-1]
            probabilities = replace_columns(probabilities, members, group)
        return probabilities

    def _apply_hierarchy(self, probabilities: Tensor) -> Tensor:
        """Raise each class to the maximum of its descendants. Exactly-one groups still sum to 1."""
        if not len(self._ancestors):
            return probabilities
        ancestors = self._ancestors.expand(probabilities.shape[0], -1)
        probabilities = probabilities.scatter_reduce(
            1, ancestors, probabilities[:, self._descendants], "amax"
        )
        if not len(self._capped):
            return probabilities
        for members in compress(self.groups, self._is_exactly_one):
            group = probabilities[:, members]
            probabilities = replace_columns(probabilities, members, group / group.sum(1, keepdim=True))
        capped = self._capped.expand(probabilities.shape[0], -1)
        return probabilities.scatter_reduce(1, capped, probabilities[:, self._caps], "amin")


def _split_pairs(pairs: list[tuple[int, int]]) -> Tensor:
    """Return the first and the second indices of `pairs`, as [2, pairs]."""
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T


def replace_columns(values: Tensor, columns: Tensor, replacement: Tensor) -> Tensor:
    """Return a copy of `values` [B, C] with `replacement` [B, K] at the indices `columns` [K]."""
    return values.scatter(1, columns.expand(values.shape[0], -1), replacement)
