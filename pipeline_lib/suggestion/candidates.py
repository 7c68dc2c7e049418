"""The reference concepts that can be suggested, and their parents. candidates.yaml assigns the roles."""

from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path

import yaml

from pipeline_lib.vocabulary.reference_concepts import HYPONYMS, REFERENCE_CONCEPTS, get_hyponyms

MIN_CHILD_COUNT = 2  # of a parent that is not itself suggested

_ROLES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
HYPERNYMS_BY_ROLE: dict[str, list[str]] = {role: names.split(", ") for role, names in _ROLES.items()}


def _collect_hyponyms(role: str) -> set[str]:
    return {concept for hypernym in HYPERNYMS_BY_ROLE[role] for concept in get_hyponyms(hypernym)}


SECONDARY_CONCEPTS = _collect_hyponyms("secondary")
_NON_CANDIDATES = {
    *HYPERNYMS_BY_ROLE["parents_only"],
    *HYPERNYMS_BY_ROLE["headings"],
    *_collect_hyponyms("excluded"),
}
CANDIDATES = [concept for concept in REFERENCE_CONCEPTS if concept not in _NON_CANDIDATES]


@cache
def get_hypernyms(concept: str) -> list[str]:
    """Return the concepts above `concept` that are not headings, nearest first."""
    lineage = [concept]
    for member in lineage:  # grows during the loop
        lineage += [name for name, hyponyms in HYPONYMS.items() if member in hyponyms and name not in lineage]
    return [name for name in lineage[1:] if name not in HYPERNYMS_BY_ROLE["headings"]]


def assign_parents(concepts: Sequence[str], listed: Container[str]) -> dict[str, str | None]:
    """Return the parent of each of `concepts`, followed by that of each hypernym that groups several of them.

    Args:
        concepts: The suggested concepts.
        listed: The concepts that the user's list has. They are not added again.
    """
    parents: dict[str, str | None] = dict.fromkeys(concepts)
    hypernyms = dict.fromkeys(hypernym for concept in concepts for hypernym in get_hypernyms(concept))
    deepest_first = sorted(hypernyms, key=lambda hypernym: -len(get_hypernyms(hypernym)))
    for hypernym in deepest_first:
        children = [
            name for name, parent in parents.items() if not parent and hypernym in get_hypernyms(name)
        ]
        if hypernym in parents or (len(children) >= MIN_CHILD_COUNT and hypernym not in listed):
            parents.setdefault(hypernym)
            parents.update(dict.fromkeys(children, hypernym))
    return parents
