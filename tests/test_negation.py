"""Negated classes and exactly-one groups, from the class list to the tags."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.calibration.constraints import ClassConstraints
from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.errors import InputError
from pipeline_lib.evaluation.scoring import compute_score_matrices
from pipeline_lib.library.index import Index
from pipeline_lib.library.search import search
from pipeline_lib.review.review import Review
from pipeline_lib.tagger.fine_tuning import fine_tune
from pipeline_lib.tagger.onnx_export import export_onnx
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import parse_class_strings, read_class_list
from pipeline_lib.vocabulary.labels import convert_to_positive_labels, get_implied_labels, propagate_labels
from pipeline_lib.vocabulary.vocabulary import Vocabulary

GENERATOR = torch.Generator().manual_seed(0)
FEATURES = Features.from_vectors(
    unit(torch.randn(120, 32, generator=GENERATOR)), unit(torch.randn(120, 16, 32, generator=GENERATOR))
)
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), dtype=np.uint8)
CLASS_FILE = """
indoor: {group: setting, exactly_one: true}
outdoor: {group: setting}
underwater: {group: setting}
kitchen: {parent: indoor}
no people: {parent: quiet}
people:
child: {parent: people}
quiet:
"""


@pytest.fixture
def class_file(tmp_path):
    (tmp_path / "classes.yaml").write_text(CLASS_FILE)
    return tmp_path / "classes.yaml"


@pytest.fixture
def build_tagger(backbones):
    return lambda classes, **options: Tagger.from_classes(classes, backbone=backbones["vit"], **options)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["no people"], "people"),
        (["No_People"], "People"),
        (["without a helmet"], "helmet"),
        (["not blurry"], "blurry"),
        (["no one"], "person"),
        (["no people", "person"], "person"),
        (["without mask", "with mask"], "with mask"),
        (["NO-Safety Vest", "Safety Vest"], "Safety Vest"),
        (["non-smoker", "smoker"], "smoker"),
        (["no stop sign", "stop sign"], "stop sign"),
        (["no parking sign", "parking sign"], None),
        (['"no swimming"', "beach"], None),
        (['"no people"', '"beach"'], "people"),
        *(
            ([name], None)
            for name in ["non-stick pan", "no dogs sign", "no entry", "no. 5", "no", "notebook"]
        ),
    ],
)
def test_negation_is_detected_in_names(names, expected):
    assert parse_class_strings(names).definitions[0].negates == expected


def test_negation_words_are_not_detected_in_other_languages():
    assert parse_class_strings(["no parque"], "pt").definitions[0].negates is None


def test_table_fields_override_detection(tmp_path):
    path = tmp_path / "classes.csv"
    path.write_text(
        "Name,Negates,Group,Exactly one\nohne Helm,Helm,,\nno swimming,FALSE,,\nnon-smoker,yes,,\n"
        "day,,time,TRUE\nnight,,time,\n"
    )
    vocabulary = read_class_list(path)
    assert [definition.negates for definition in vocabulary] == ["Helm", None, "smoker", None, None]
    assert vocabulary.exactly_one_groups == [[3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("no dog:\nwithout a dog:", "both negate"),
        ("dog: {negates: dog}", "which is a negation"),
        ("empty: {negates: true}", "must name what is absent"),
        ("dog:\nno dog: {parent: dog}", "cannot imply"),
        ("day: {exactly_one: true}", "needs a group"),
        ("day: {exactly_one: true, group: time}", "two or more classes"),
    ],
)
def test_contradictory_class_list_is_rejected(tmp_path, text, message):
    (tmp_path / "classes.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_class_list(tmp_path / "classes.yaml")


def test_negated_class_is_complement_and_leaves_other_classes_unchanged(build_tagger, tmp_path):
    taggers = [
        build_tagger(names)
        for names in (["people", "dog"], ["no people", "dog"], ["no people", "dog", "people"])
    ]
    adapted = [tagger.adapt_to_features([FEATURES]) for tagger in taggers]
    labels = (FEATURES.pooled[:, :1] > 0).to(torch.int8)
    unknown = torch.full_like(labels, -1)
    columns = [[labels, unknown], [1 - labels, unknown], [unknown, unknown, labels]]
    tuned = [fine_tune(tagger, FEATURES, torch.cat(c, 1)) for tagger, c in zip(adapted, columns, strict=True)]
    tuned[2].save(tmp_path)
    tuned[2] = Tagger.load(tmp_path)
    for stage in (taggers, adapted, tuned):
        positive, alone, paired = (tagger.score(FEATURES) for tagger in stage)
        expected = np.stack([1 - positive[:, 0], positive[:, 1], positive[:, 0]], 1)
        np.testing.assert_allclose(alone, expected[:, :2], atol=1e-3)
        np.testing.assert_allclose(paired, expected, atol=1e-3)
        np.testing.assert_allclose(paired[:, 0] + paired[:, 2], 1, atol=1e-6)
    assert tuned[2].heat_maps(IMAGES[0]).shape == (3, 56, 56)


@pytest.mark.parametrize(("first", "second"), [("person", "no people"), ("no people", "person")])
def test_added_class_is_complement_of_fine_tuned_class(build_tagger, first, second):
    labels = (FEATURES.pooled[:, :2] > 0).to(torch.int8)
    tagger = fine_tune(build_tagger([first, "dog"]), FEATURES, labels)
    before, after = tagger.score(FEATURES), tagger.with_class(second).score(FEATURES)
    np.testing.assert_allclose(after, np.column_stack([before, 1 - before[:, 0]]), atol=1e-6)


def test_stored_class_without_the_field_is_not_negated(build_tagger, tmp_path):
    (tmp_path / "classes.json").write_text(
        '{"format_version": 2, "classes": [{"name": "no people", "phrase": "no people", "synonyms": []}]}'
    )
    tagger = replace(build_tagger(["dog"]), vocabulary=Vocabulary.load(tmp_path / "classes.json"))
    assert tagger.with_class("people").vocabulary.score_signs == [1, 1]


def test_method_scores_are_negated_for_evaluation(build_tagger, tmp_path):
    tagger = build_tagger(["no people", "dog", "people"])
    scores = compute_score_matrices(tagger, {"ridge": tagger.scorers[0]}, [FEATURES], 120, tmp_path, "key")
    np.testing.assert_array_equal(scores["ridge"][:, 0], -scores["ridge"][:, 2])


def test_labels_and_search_of_positive_class_apply_to_its_negation(build_tagger, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, pixels in zip(paths, IMAGES, strict=True):
        Image.fromarray(pixels // (1 + 3 * int(path.stem))).save(path)
    (tmp_path / "labels.csv").write_text("path,people\n0.png,1\n1.png,0\n2.png,0\n")
    tagger = build_tagger(["no people"])
    labels = read_image_set(tmp_path / "labels.csv", None, tagger.vocabulary).labels
    assert labels.tolist() == [[0], [1], [1]]
    assert convert_to_positive_labels(tagger.vocabulary, labels).tolist() == [[1], [0], [0]]
    index = Index(tagger.encoder, paths)
    positive, negated = search(index, "people"), search(index, "no people")
    np.testing.assert_allclose(negated.scores, 1 - np.array(positive.scores[::-1]), atol=1e-6)


def test_propagation_gives_the_labels_that_all_consistent_images_share(class_file):
    vocabulary = read_class_list(class_file)
    rows = np.array(list(product([0, 1], repeat=8)))
    indoor, outdoor, underwater, kitchen, no_people, people, child, quiet = rows.T
    is_consistent = (indoor + outdoor + underwater == 1) & (no_people + people == 1)
    rows = rows[is_consistent & (kitchen <= indoor) & (child <= people) & (no_people <= quiet)]
    for answers in [*({index: label} for index, label in product(range(8), (0, 1))), {0: 0, 2: 0}]:
        matching = rows[(rows[:, list(answers)] == list(answers.values())).all(1)]
        expected = np.where(matching.min(0) == matching.max(0), matching[0], -1).tolist()
        labels = np.int8([[answers.get(index, -1) for index in range(8)]])
        assert propagate_labels(vocabulary, labels).tolist() == [expected]
        if len(answers) == 1:
            implied = get_implied_labels(vocabulary, *next(iter(answers.items())))
            assert [implied.get(index, -1) for index in range(8)] == expected


def test_probabilities_and_tags_satisfy_all_constraints(class_file):
    vocabulary = read_class_list(class_file)
    logits = torch.randn(300, 8, generator=torch.Generator().manual_seed(1))
    probabilities = ClassConstraints(vocabulary).compute_probabilities(logits).numpy()
    np.testing.assert_allclose(probabilities[:, :3].sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(probabilities[:, 4:6].sum(1), 1, atol=1e-6)
    assert (probabilities[:, [3, 6, 4]] <= probabilities[:, [0, 5, 7]]).all()
    assert (probabilities[:, :3].max(1) < 0.5).any()
    rule = TagRule.create(vocabulary, 0.5)
    is_tagged = np.array([[name in rule.tags(row) for name in vocabulary.names] for row in probabilities])
    assert (is_tagged[:, :3].sum(1) == 1).all()
    np.testing.assert_array_equal(is_tagged, rule.select_tag_mask(probabilities))


@pytest.mark.parametrize(
    ("probabilities", "threshold", "answers", "expected"),
    [
        ([0.5, 0.5, 0], 0.5, {}, ["a"]),
        ([0.4, 0.35, 0.25], 0.5, {0: False}, ["b"]),
        ([0.6, 0.3, 0.1], 0.5, {2: True}, ["c"]),
        ([0.6, 0.3, 0.1], 0.8, {}, []),
    ],
)
def test_exactly_one_rule_respects_ties_answers_and_thresholds(probabilities, threshold, answers, expected):
    rule = TagRule.create(Vocabulary.from_names("abc").with_options(exactly_one=True), threshold)
    assert list(rule.tags(np.float32(probabilities), answers)) == expected


@pytest.mark.parametrize("names", [["a", "b", "c"], ["mask", "no mask"], ["mask", "no mask", "scarf"]])
def test_fine_tuning_learns_exactly_one_group_from_negative_labels(build_tagger, names):
    tagger = build_tagger(names, exactly_one=True)
    expected = FEATURES.pooled[:, : len(names)].argmax(1)
    labels = -torch.nn.functional.one_hot(expected).to(torch.int8)
    before, after = tagger.score(FEATURES), fine_tune(tagger, FEATURES, labels).score(FEATURES)
    np.testing.assert_allclose([before.sum(1), after.sum(1)], 1, atol=1e-6)
    assert (after.argmax(1) == expected.numpy()).mean() > 0.8


def test_review_applies_negation_and_exactly_one_group(build_tagger, class_file, tmp_path):
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(IMAGES):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{index}.png")
    review = Review(
        build_tagger(class_file), sorted(tmp_path.glob("images/*")), labels=tmp_path / "answers.csv"
    )
    image = review.photos[0]

    def get_answers(*names):
        return [
            next(scored.answer for scored in review.browse(name) if scored.photo == image) for name in names
        ]

    for name in ("indoor", "outdoor", "people"):
        review.answer(image, name, False)
    assert get_answers("underwater", "no people", "quiet") == [True, True, True]
    review.answer(image, "kitchen", True)
    review.answer(image, "child", True)
    assert get_answers("indoor", "underwater", "people", "no people") == [True, False, True, False]
    tagged = [review.find_tagged_images(name) for name in ("indoor", "outdoor", "underwater")]
    assert sorted(path for paths in tagged for path in paths) == sorted(review.photos)


def test_onnx_export_matches_tagger(build_tagger, class_file, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    tagger = build_tagger(class_file).with_class("not blurry")
    tagger = replace(tagger, thresholds=dict(zip(tagger.classes, [0.1, 0.5, 0.9], strict=False)))
    export_onnx(tagger, tmp_path / "model.onnx")
    actual, tags = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": IMAGES})
    np.testing.assert_allclose(actual, tagger.probabilities(list(IMAGES)), atol=0.01)
    np.testing.assert_array_equal(tags, tagger.tag_rule.select_tag_mask(actual))
