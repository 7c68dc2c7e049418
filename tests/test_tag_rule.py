"""Thresholds, `top` and answers on a class hierarchy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.errors import InputError
from pipeline_lib.tagger.onnx_export import TagSelector
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

PARENTS = {
    "animal": None,
    "bird": "animal",
    "penguin": "bird",
    "vehicle": None,
    "car": "vehicle",
    "hot dog": None,
}
VOCABULARY = Vocabulary(ClassDefinition(name, name, parent=parent) for name, parent in PARENTS.items())
PROBABILITIES = np.float32([0.99, 0.97, 0.97, 0.8, 0.8, 0.3])
UNIT_INTERVAL = st.floats(0, 1, width=32)


@pytest.mark.parametrize(
    ("options", "top", "expected"),
    [
        (["vehicle=0.95"], None, ["animal", "bird", "penguin"]),
        (["vehicle=0.95", "car=0.7"], None, ["animal", "bird", "penguin", "vehicle", "car"]),
        (["car=0.7", "1"], None, ["vehicle", "car"]),
        (["vehicle=0.1", "1"], None, ["vehicle"]),
        (["Hot_Dog=0.2", "1"], None, ["hot dog"]),
        ([], 1, ["penguin"]),
        ([], 2, ["penguin", "car"]),
        (["0"], 3, ["animal", "penguin", "car"]),
    ],
)
def test_options_select_the_expected_tags(options, top, expected):
    assert (
        list(TagRule.create(VOCABULARY).override_with_options(options, top).tags(PROBABILITIES)) == expected
    )


def test_top_prefers_a_probable_parent_to_an_improbable_child():
    rule = TagRule.create(VOCABULARY, 0, top=1)
    assert list(rule.tags(np.float32([0.9, 0.1, 0.1, 0, 0, 0]))) == ["animal"]


def test_denied_parent_excludes_its_descendants():
    assert list(TagRule.create(VOCABULARY, 0.5).tags(PROBABILITIES, {0: False})) == ["vehicle", "car"]


@pytest.mark.parametrize("value", [50, -0.1, float("nan"), float("inf"), "0.5", [0.5]])
def test_invalid_threshold_is_rejected(value):
    for threshold in (value, {"car": value}):
        with pytest.raises(InputError, match="must be a number from 0 to 1"):
            TagRule.create(VOCABULARY, threshold)


@given(
    st.dictionaries(st.sampled_from(list(PARENTS)), UNIT_INTERVAL),
    st.lists(UNIT_INTERVAL, min_size=len(PARENTS), max_size=len(PARENTS)),
    st.integers(1, len(PARENTS)),
)
def test_tags_include_their_parents_and_top_only_truncates(thresholds, values, top):
    probabilities = np.float32(values)
    tags = TagRule.create(VOCABULARY, thresholds).tags(probabilities)
    assert all(PARENTS[name] in (None, *tags) for name in tags)
    assert list(tags.values()) == sorted(tags.values(), reverse=True)
    options = [f"{name}={value}" for name, value in thresholds.items()]
    truncated = TagRule.create(VOCABULARY).override_with_options(options, top).tags(probabilities)
    assert len(truncated) == min(top, len(tags)) and truncated.items() <= tags.items()


@given(
    st.lists(UNIT_INTERVAL, min_size=6, max_size=6),
    st.lists(st.sampled_from([0.1, 0.5, 0.5, 0.9]), min_size=6, max_size=6),
)
def test_mask_and_traced_rule_select_the_same_tags(values, thresholds):
    vocabulary = Vocabulary(
        definition if definition.parent else replace(definition, group="subject", exactly_one=True)
        for definition in VOCABULARY
    )
    rule, probabilities = TagRule(vocabulary, np.float32(thresholds)), np.float32(values)
    expected = [name in rule.tags(probabilities) for name in vocabulary.names]
    assert rule.select_tag_mask(np.stack([PROBABILITIES, probabilities]))[1].tolist() == expected
    assert TagSelector(rule)(torch.from_numpy(probabilities)).tolist() == expected
