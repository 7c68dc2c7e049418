"""The classes of a tagger. A class's position in the vocabulary is its index everywhere else."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from pipeline_lib.errors import InputError
from pipeline_lib.store.records import read_json, write_json

Language = str | None
# Of classes.json. Version 2 added groups and the language, and version 3 `negates` and `exactly_one`.
FORMAT_VERSION = 3

# Dataset names that are not English as written.
PHRASES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}

# Names that VOC, COCO and their many copies use for the same class.
SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "tv/monitor": "tv",
    "television": "tv",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
}


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without spaces, underscores or hyphens between words."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def normalize_spelling(name: str) -> str:
    """Apply `normalize_name`, and map the variants in `SPELLINGS` to one form."""
    key = normalize_name(name)
    return SPELLINGS.get(key, key)


def create_phrase(name: str) -> str:
    """Return a class name as it is written inside a sentence."""
    words = name.replace("_", " ").split() or [name]
    # Title case is only formatting, whereas the capitals of "TV" or "iPhone" are spelling.
    phrase = " ".join(word.lower() if word.istitle() else word for word in words)
    return PHRASES.get(normalize_name(name), phrase)


@dataclass(frozen=True)
class ClassDefinition:
    """One class. The field names are keys of classes.json."""

    name: str  # as the user wrote it
    phrase: str  # for prompts
    synonyms: tuple[str, ...] = ()
    description: str | None = None
    parent: str | None = None
    group: str | None = None  # an image shows at most one class of a group
    exactly_one: bool = False  # on any member: every image shows one class of the group
    negates: str | None = None  # the class or phrase whose complement this class is


class Vocabulary:
    """An ordered list of classes, with their hierarchy and their groups of mutually exclusive classes.

    Args:
        definitions: The classes, in index order.
        language: The language code of the names, if the user gave one.

    Attributes:
        groups: The class indices of each group, by its name.
        exactly_one_groups: The class indices of those groups of which every image shows one class.
        complements: For a class whose probability is 1 minus that of another class, that other class.
        score_columns: For each class, its index in `positive`.

    Raises:
        InputError: If there are no classes, two share a name or synonym, a parent is missing, the hierarchy
            has a cycle, a group contains both a class and its ancestor, or a negation is invalid.
    """

    def __init__(self, definitions: Iterable[ClassDefinition], language: str | None = None) -> None:
        self.definitions = tuple(definitions)
        self.language = language
        self.names = [definition.name for definition in self.definitions]
        if not self.definitions:
            raise InputError("there are no classes")
        self._check_unique_words()
        self._index_by_name = {normalize_name(name): index for index, name in enumerate(self.names)}
        self._index_by_spelling = {normalize_spelling(name): index for index, name in enumerate(self.names)}
        self._index_by_synonym = {
            normalize_spelling(synonym): index
            for index, definition in enumerate(self.definitions)
            for synonym in definition.synonyms
        }
        self._index_by_label: dict[str, int | None] = {}  # memoizes `find_label`
        self._parents = [self._find_parent(definition) for definition in self.definitions]
        self._descendants: list[list[int]] = [[] for _ in self.definitions]
        for index in range(len(self)):
            for ancestor in self.get_ancestors(index):
                self._descendants[ancestor].append(index)
        self._negation_by_positive = self._pair_negations()
        self.groups = self._collect_groups()
        self.exactly_one_groups = [
            members
            for members in self.groups.values()
            if any(self.definitions[index].exactly_one for index in members)
        ]
        self._group_members = {index: members for members in self.groups.values() for index in members}
        self._check_groups()
        self._check_exactly_one_groups()
        self.complements = self._select_complements()
        self.score_columns = self._assign_score_columns()

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Vocabulary:
        return cls(ClassDefinition(name, create_phrase(name)) for name in names)

    def __len__(self) -> int:
        return len(self.definitions)

    def __iter__(self) -> Iterator[ClassDefinition]:
        return iter(self.definitions)

    def find(self, name: str) -> int | None:
        """Return the index of the class `name`, ignoring case, separators and spelling variants, or None."""
        return self._index_by_name.get(
            normalize_name(name), self._index_by_spelling.get(normalize_spelling(name))
        )

    def find_label(self, label: str) -> int | None:
        """Like `find`, but also match synonyms and ignore trailing periods, as labels in datasets need."""
        if label not in self._index_by_label:
            index = self.find(label)
            if index is None:
                index = self._index_by_synonym.get(normalize_spelling(label))
            if index is None and label.endswith("."):
                index = self.find_label(label.rstrip("."))
            self._index_by_label[label] = index
        return self._index_by_label[label]

    def get_index(self, name: str) -> int:
        """Return `find(name)`, or raise an InputError that suggests the closest class name."""
        if not isinstance(name, str):
            raise InputError(f"a class name must be a string, not {name!r}")
        index = self.find(name)
        if index is None:
            closest = get_close_matches(name, self.names, n=1)
            hint = f"; did you mean '{closest[0]}'?" if closest else ""
            raise InputError(f"the tagger has no class '{name}'{hint}")
        return index

    def get_ancestors(self, index: int) -> list[int]:
        """Return the indices of the class's ancestors, nearest first."""
        lineage = [index]
        while (parent := self._parents[lineage[-1]]) is not None:
            if parent in lineage:
                cycle = " -> ".join(f"'{self.names[member]}'" for member in [*lineage, parent])
                raise InputError(f"class hierarchy contains a cycle: {cycle}")
            lineage.append(parent)
        return lineage[1:]

    def get_descendants(self, index: int) -> list[int]:
        """Return the indices of the class's descendants, in ascending order."""
        return list(self._descendants[index])

    def get_exclusive_siblings(self, index: int) -> list[int]:
        """Return the indices of the other classes in the class's group, in ascending order."""
        return [member for member in self._group_members.get(index, ()) if member != index]

    def is_in_exactly_one_group(self, index: int) -> bool:
        """Return whether every image shows either the class or one of its exclusive siblings."""
        return self._group_members.get(index) in self.exactly_one_groups

    def get_opposite(self, index: int) -> int | None:
        """Return the index of the class that negates the class or is negated by it, if it is in the list."""
        negates = self.definitions[index].negates
        if negates:
            return self._index_by_name.get(normalize_name(negates))
        return self._negation_by_positive.get(index)

    def get_dependencies(self, index: int) -> list[int]:
        """Return the indices of the classes whose logits determine the class's probability."""
        indices = [index]
        for current in indices:  # grows during the loop
            related = [*self._descendants[current], *self.get_exclusive_siblings(current)]
            related += filter(self.is_in_exactly_one_group, self.get_ancestors(current))
            if current in self.complements:
                related.append(self.complements[current])
            indices += sorted(set(related).difference(indices))
        return indices

    @property
    def score_signs(self) -> list[int]:
        """For each class, the factor of its score in `positive`: -1 if it is negated, and otherwise 1."""
        return [-1 if definition.negates else 1 for definition in self.definitions]

    @cached_property
    def positive(self) -> Vocabulary:
        """The classes that are learned and calibrated: each negated class is replaced by its positive class.

        A class and its negation share one entry, so that they do not compete.
        """
        negated = {index for index, definition in enumerate(self) if definition.negates}
        if not negated:
            return self
        exhaustive = {
            index for members in self.exactly_one_groups if negated.isdisjoint(members) for index in members
        }
        by_column: dict[int, ClassDefinition] = {}
        for index, (column, definition) in enumerate(zip(self.score_columns, self, strict=True)):
            if definition.negates:
                phrase = create_phrase(definition.negates)
                by_column.setdefault(
                    column, ClassDefinition(definition.negates, phrase, description=definition.description)
                )
            else:
                parents = [self.names[other] for other in self.get_ancestors(index) if other not in negated]
                by_column[column] = replace(
                    definition,
                    parent=parents[0] if parents else None,
                    group=definition.group if index in self._group_members else None,
                    exactly_one=index in exhaustive,
                )
        return Vocabulary(by_column.values(), self.language)

    def with_options(
        self, *, one_of: bool = False, exactly_one: bool = False, language: str | None = None
    ) -> Vocabulary:
        """Return a copy with the options applied.

        Args:
            one_of: Whether to replace the groups by one group of all classes that have no children.
            exactly_one: As `one_of`, but every image shows one class of that group.
            language: The language code of the names. None keeps the current one.
        """
        definitions = self.definitions
        if one_of or exactly_one:
            definitions = tuple(
                replace(definition, group=None, exactly_one=False)
                if self._descendants[index]
                else replace(definition, group="all", exactly_one=exactly_one)
                for index, definition in enumerate(self)
            )
        return Vocabulary(definitions, language or self.language)

    def save(self, path: Path) -> None:
        classes = [asdict(definition) for definition in self.definitions]
        write_json(path, {"classes": classes, "language": self.language}, FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> Vocabulary:
        content = read_json(path, FORMAT_VERSION)
        definitions = (
            ClassDefinition(**{**row, "synonyms": tuple(row["synonyms"])}) for row in content["classes"]
        )
        return cls(definitions, content.get("language"))

    def _collect_groups(self) -> dict[str, list[int]]:
        """Name each group by its first spelling."""
        groups: dict[str, list[int]] = {}
        spellings: dict[str, str] = {}
        for index, definition in enumerate(self.definitions):
            if definition.group:
                group_name = spellings.setdefault(normalize_name(definition.group), definition.group)
                groups.setdefault(group_name, []).append(index)
        # A class and its negation are already exclusive and exhaustive.
        return {
            name: members
            for name, members in groups.items()
            if not any(sorted(pair) == members for pair in self._negation_by_positive.items())
        }

    def _pair_negations(self) -> dict[int, int]:
        """Return the index of each negated class whose positive class is in the list, by that class."""
        pairs: dict[int, int] = {}
        index_by_phrase: dict[str, int] = {}
        for index, definition in enumerate(self.definitions):
            if not definition.negates:
                continue
            key = normalize_name(definition.negates)
            first = index_by_phrase.setdefault(key, index)
            if first != index:
                raise InputError(
                    f"'{self.names[first]}' and '{definition.name}' both negate '{definition.negates}': "
                    "keep one"
                )
            positive = self._index_by_name.get(key)
            if positive is None:
                continue
            if self.definitions[positive].negates:
                raise InputError(f"'{definition.name}' negates '{definition.negates}', which is a negation")
            if positive in self.get_ancestors(index) or index in self.get_ancestors(positive):
                raise InputError(
                    f"'{definition.name}' negates '{definition.negates}', so one cannot imply the other"
                )
            pairs[positive] = index
        return pairs

    def _select_complements(self) -> dict[int, int]:
        """Derive the later class of a pair from the earlier, unless a group or children also determine it."""
        complements = {}
        for pair in self._negation_by_positive.items():
            for derived, source in (sorted(pair, reverse=True), sorted(pair)):
                if derived not in self._group_members and not self._descendants[derived]:
                    complements[derived] = source
                    break
        return complements

    def _assign_score_columns(self) -> list[int]:
        column_by_key: dict[str, int] = {}
        keys = (normalize_name(definition.negates or definition.name) for definition in self.definitions)
        return [column_by_key.setdefault(key, len(column_by_key)) for key in keys]

    def _check_exactly_one_groups(self) -> None:
        for definition in self.definitions:
            if definition.exactly_one and not definition.group:
                raise InputError(f"'{definition.name}' has exactly_one, which needs a group")
        for members in self.exactly_one_groups:
            if len(members) < 2:
                raise InputError(
                    f"an exactly-one group needs two or more classes, but has only '{self.names[members[0]]}'"
                )
            for index in members:
                grouped = [other for other in self.get_ancestors(index) if other in self._group_members]
                if grouped:
                    raise InputError(
                        f"'{self.names[index]}' is in an exactly-one group, which would make its parent "
                        f"'{self.names[grouped[0]]}' exclude its own group: remove exactly_one"
                    )

    def _check_groups(self) -> None:
        for group_name, members in self.groups.items():
            descendants = {ancestor: index for index in members for ancestor in self.get_ancestors(index)}
            conflicts = descendants.keys() & members
            if conflicts:
                parent = min(conflicts)
                raise InputError(
                    f"'{self.names[parent]}' is a parent of '{self.names[descendants[parent]]}', "
                    "so they are not mutually exclusive: "
                    f"remove one of them from the group '{group_name}'"
                )

    def _find_parent(self, definition: ClassDefinition) -> int | None:
        if definition.parent is None:
            return None
        index = self.find(definition.parent)
        if index is None:
            raise InputError(
                f"the parent of '{definition.name}' is '{definition.parent}', which is not in the list"
            )
        return index

    def _check_unique_words(self) -> None:
        definition_by_word: dict[str, ClassDefinition] = {}
        for definition in self.definitions:
            first = definition_by_word.get(normalize_name(definition.name))
            if first is not None:
                raise InputError(f"'{first.name}' and '{definition.name}' are the same class: keep one")
            definition_by_word[normalize_name(definition.name)] = definition
        for definition in self.definitions:
            for synonym in definition.synonyms:
                first = definition_by_word.setdefault(normalize_name(synonym), definition)
                if first is not definition:
                    raise InputError(
                        f"'{synonym}' is used by both '{first.name}' and '{definition.name}': "
                        "remove it from one, or make one the parent of the other"
                    )
