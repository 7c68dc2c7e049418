"""Class lookup, hierarchy queries and label propagation."""

from itertools import product

import numpy as np
import pytest

from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.labels import NEGATIVE, POSITIVE, UNKNOWN, get_implied_labels, propagate_labels
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

VOCABULARY = Vocabulary(
    [
        ClassDefinition("animal", "animal"),
        ClassDefinition("dog", "dog", ("hound",), parent="animal", group="species"),
        ClassDefinition("puppy", "puppy", parent="dog"),
        ClassDefinition("cat", "cat", parent="animal", group="species"),
        ClassDefinition("kitten", "kitten", parent="cat"),
        ClassDefinition("car", "car"),
    ]
)


def parse_labels(text):
    return np.int8([[{"+": POSITIVE, "-": NEGATIVE, "?": UNKNOWN}[character] for character in text]])


def test_only_find_label_matches_synonyms_and_trailing_periods():
    names = ["Dog", "Hound", "hound.", "wolf."]
    assert [VOCABULARY.find(name) for name in names] == [1, None, None, None]
    assert [VOCABULARY.find_label(name) for name in names] == [1, 1, 1, None]


def test_get_index_suggests_the_closest_name():
    assert VOCABULARY.get_index("Kitten") == 4
    with pytest.raises(InputError, match="did you mean 'kitten'"):
        VOCABULARY.get_index("kiten")


def test_hierarchy_queries_return_class_indices():
    assert VOCABULARY.get_ancestors(2) == [1, 0]
    assert VOCABULARY.get_descendants(0) == [1, 2, 3, 4]
    assert [VOCABULARY.get_exclusive_siblings(index) for index in (0, 1)] == [[], [3]]


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        ("??+???", {}, "+++--?"),
        ("-?????", {}, "-----?"),
        ("?-+???", {}, "+-+???"),
        ("??+???", {"infer_negatives": False}, "+++???"),
        ("--+???", {"infer_negatives": False, "overwrite_ancestors": True}, "+++???"),
    ],
)
def test_propagate_labels_follows_hierarchy_and_groups(given, options, expected):
    labels = parse_labels(given)
    assert propagate_labels(VOCABULARY, labels, **options).tolist() == parse_labels(expected).tolist()
    assert labels.tolist() == parse_labels(given).tolist()


def test_sparse_and_dense_propagation_agree():
    for index, label in product(range(len(VOCABULARY)), (POSITIVE, NEGATIVE, UNKNOWN)):
        labels = parse_labels("??????")
        labels[0, index] = label
        (row,) = propagate_labels(VOCABULARY, labels).tolist()
        expected = {column: value for column, value in enumerate(row) if value != UNKNOWN}
        assert get_implied_labels(VOCABULARY, index, label) == expected
