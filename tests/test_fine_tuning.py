"""Fine-tuning a tagger on labels, once and repeatedly."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

from pipeline_lib.backbones.features import Features
from pipeline_lib.methods import probe
from pipeline_lib.review.sampler import UncertaintySampler
from pipeline_lib.tagger import fine_tuning
from pipeline_lib.tagger.fine_tuning import ProbeTrainer, fine_tune, fit_logistic_regression
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.labels import propagate_labels
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

GENERATOR = torch.Generator().manual_seed(0)
POOLED, REGIONS = torch.randn(400, 32, generator=GENERATOR), torch.randn(400, 4, 32, generator=GENERATOR)
FEATURES = Features.from_vectors(POOLED, REGIONS)
TARGETS = (POOLED[:, :3] > 0).to(torch.int8)
TEST_FEATURES = FEATURES[200:]


@pytest.fixture(scope="module", params=[None, "group"])
def tagger(request, tiny_tagger):
    """Its logits on FEATURES are standardized, and independent of TARGETS."""
    tagger = Tagger.load(tiny_tagger)
    definitions = [replace(definition, group=request.param) for definition in tagger.vocabulary]
    scores = tagger.scorers[0].compute_totals(FEATURES)
    scale = 1 / scores.std(0, keepdim=True)
    tensors = tagger.calibration.tensors | {"weights": scale, "bias": -(scale * scores).mean(0)}
    return replace(
        tagger, vocabulary=Vocabulary(definitions), calibration=replace(tagger.calibration, tensors=tensors)
    )


def get_labels(tagger, rows):
    one_of = torch.nn.functional.one_hot(POOLED[:, :4].argmax(1))[:, :3].to(torch.int8)
    return (one_of if tagger.vocabulary.groups else TARGETS)[rows].clone()


def fine_tune_on_rows(tagger, rows, features=FEATURES):
    return fine_tune(tagger, features[rows], get_labels(tagger, rows))


def compute_average_precision(tagger):
    return average_precision_score(
        get_labels(tagger, slice(200, None))[:, 0], tagger.score(TEST_FEATURES)[:, 0]
    )


def assert_logits_close(actual, expected):
    np.testing.assert_allclose(actual.logits(TEST_FEATURES), expected.logits(TEST_FEATURES), atol=0.03)


def set_gates(tagger, gates):
    """Return `tagger` with an adaptation that has these presence gates and leaves the logits unchanged."""
    adaptation = SimpleNamespace(tensors={"gate": torch.tensor(gates)}, calibrate=lambda logits, _: logits)
    return replace(tagger, adaptation=adaptation)


def compute_shift_from_one_answer(tagger, label, index=0):
    """Return the median change of a class's logits after one answer about its most uncertain image."""
    features = Features.from_vectors(POOLED + 1.2, REGIONS + 1.2)  # a mean cosine of 0.6, as in real images
    logits = tagger.logits(features)[:, index]
    labels = torch.full((1, len(tagger.classes)), -1)
    labels[0, index] = label
    fine_tuned = fine_tune(tagger, features[logits.abs().argmin()[None]], labels)
    return float((fine_tuned.logits(features)[:, index] - logits).median())


@pytest.mark.parametrize("sample_weights", [np.ones(80), np.linspace(0.5, 3, 80)])
def test_logistic_regression_matches_scikit_learn(sample_weights):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(80, 5))
    y = (x[:, 0] + generator.normal(size=80) > 0).astype(int)
    model = LogisticRegression(alpha=1, fit_intercept=False, tol=1e-8).fit(x, y, sample_weight=sample_weights)
    actual = fit_logistic_regression(x, np.zeros(80), y, sample_weights)
    np.testing.assert_allclose(actual, model.coef_[0], atol=5e-3)


def test_labels_improve_their_class_and_leave_unlabelled_class_unchanged(tagger, tmp_path):
    labels = get_labels(tagger, slice(200))
    labels[:, 2] = -1
    fine_tune(tagger, FEATURES[:200], labels).save(tmp_path)
    after = Tagger.load(tmp_path)
    assert compute_average_precision(after) > compute_average_precision(tagger) + 0.3
    if not tagger.vocabulary.groups:
        np.testing.assert_allclose(
            after.logits(TEST_FEATURES)[:, 2], tagger.logits(TEST_FEATURES)[:, 2], atol=1e-6
        )
    assert fine_tune(tagger, FEATURES[:200], torch.full_like(labels, -1)) is tagger


def test_repeated_labels_count_once(tagger, tmp_path):
    fine_tune_on_rows(tagger, slice(30)).save(tmp_path)
    assert_logits_close(
        fine_tune_on_rows(Tagger.load(tmp_path), slice(30)), fine_tune_on_rows(tagger, slice(30))
    )
    assert_logits_close(
        fine_tune_on_rows(Tagger.load(tmp_path), slice(60)), fine_tune_on_rows(tagger, slice(60))
    )


def test_image_is_recognized_in_another_precision(tagger):
    noisy = Features.from_vectors(POOLED + 0.05 * torch.randn(400, 32, generator=GENERATOR), REGIONS)
    again = fine_tune_on_rows(fine_tune_on_rows(tagger, slice(30)), slice(30), noisy)
    assert len(again.probe.tensors["sketches"]) == 30


def test_corrected_label_replaces_the_old_one(tagger):
    wrong = get_labels(tagger, slice(30))
    wrong[:5] = wrong[:5].roll(1, 1)
    assert_logits_close(
        fine_tune_on_rows(fine_tune(tagger, FEATURES[:30], wrong), slice(30)),
        fine_tune_on_rows(tagger, slice(30)),
    )


def test_new_labels_preserve_earlier_learning(tagger):
    first = fine_tune_on_rows(tagger, slice(150))
    second = fine_tune_on_rows(first, slice(150, 155))
    assert (
        compute_average_precision(second)
        > compute_average_precision(first) - 0.1
        > compute_average_precision(tagger) + 0.1
    )
    assert_logits_close(fine_tune_on_rows(second, slice(150, 170)), fine_tune_on_rows(first, slice(150, 170)))


def test_only_negative_labels_shift_logits_moderately(tagger):
    logits = tagger.logits(FEATURES)[:, 0]
    labels = torch.full((3, 3), -1)
    labels[:, 0] = 0
    shift = logits - fine_tune(tagger, FEATURES[logits.topk(3).indices], labels).logits(FEATURES)[:, 0]
    assert 0 < shift.median() < 1.5


@pytest.mark.parametrize(("label", "direction"), [(1, 1), (0, -1)])
def test_first_answer_settles_presence_if_gate_is_closed(tagger, label, direction):
    closed_shift = compute_shift_from_one_answer(set_gates(tagger, [0.0, 1, 1]), label)
    open_shift = compute_shift_from_one_answer(set_gates(tagger, [1.0, 0, 0]), label)
    assert direction * closed_shift > direction * open_shift + 0.1 > 0.1
    assert open_shift == pytest.approx(compute_shift_from_one_answer(tagger, label), abs=0.05)


def test_closed_gate_has_no_effect_after_earlier_labels(tagger):
    first = fine_tune_on_rows(tagger, slice(5))
    closed_shift = compute_shift_from_one_answer(set_gates(first, [0.0, 0, 0]), 0)
    assert closed_shift == pytest.approx(compute_shift_from_one_answer(first, 0))


def test_class_without_gate_is_fine_tuned_as_without_adaptation(tagger):
    shift = compute_shift_from_one_answer(set_gates(tagger, [0.0, 0]), 1, index=2)
    assert shift == pytest.approx(compute_shift_from_one_answer(tagger, 1, index=2), abs=0.05)


def test_question_after_negative_answer_avoids_its_near_duplicates(tagger):
    pooled, regions = POOLED[:60].clone(), REGIONS[:60].clone()
    row = tagger.logits(FEATURES[:60])[:, 0].argmax()
    pooled[:10], regions[:10] = POOLED[row] + 0.01 * POOLED[100:110], REGIONS[row]
    labels = torch.full((60, 3), -1)
    labels[0, 0] = 0
    trainer = ProbeTrainer(tagger, Features.from_vectors(pooled, regions), labels, None)
    sampler = UncertaintySampler(trainer, labels, torch.ones(60, dtype=torch.bool))
    assert set(sampler.select_rows(0)).isdisjoint([*range(10), int(row)])


def test_each_class_with_closed_gate_first_gets_one_question(tagger):
    labels = torch.full((60, 3), -1)
    trainer = ProbeTrainer(set_gates(tagger, [0.0, 0, 0]), FEATURES[:60], labels, None)
    sampler, asked_classes = UncertaintySampler(trainer, labels, torch.ones(60, dtype=torch.bool)), []
    for _ in range(8):
        index = sampler.select_class()
        sampler.set_label(sampler.select_rows(index)[0], index, 0)
        sampler.advance_turn(index)
        asked_classes.append(index)
    assert sorted(asked_classes[:3]) == [0, 1, 2] and len(set(asked_classes[3:])) == 1


def test_weighted_sample_of_many_labels_preserves_the_total_loss():
    negative_margins = 2 * torch.randn(30_000, generator=torch.Generator().manual_seed(0)) - 2
    losses = torch.nn.functional.softplus(negative_margins)
    indices, weights = fine_tuning._sample_examples(negative_margins)
    assert len(indices.unique()) == fine_tuning.MAX_EXAMPLES_PER_CLASS
    assert float(weights.sum()) == pytest.approx(len(losses))
    assert float(weights @ losses[indices]) == pytest.approx(float(losses.sum()), rel=0.01)


def test_cached_inputs_give_the_same_fit(tagger):
    labels = get_labels(tagger, slice(100))
    trainer = ProbeTrainer(tagger, FEATURES[:100], labels, None)
    trainer.cache_inputs([0, 2])
    trainer.fit_classes(labels, [0, 1, 2])
    assert_logits_close(trainer.build_tagger(), fine_tune_on_rows(tagger, slice(100)))


def test_trainer_logits_match_built_tagger(tagger):
    labels = get_labels(tagger, slice(None))
    labels[20:] = -1
    trainer = ProbeTrainer(tagger, FEATURES, labels, probe.Params())
    for index in range(3):
        trainer.fit_class(index, labels[:, index])
    trainer.update_row_logits(0, torch.arange(400))
    trainer.update_class_logits([1])
    trainer.update_class_logits([2], torch.arange(399, -1, -1))
    np.testing.assert_allclose(trainer.logits, trainer.build_tagger().logits(FEATURES), atol=1e-3)


def test_groups_and_parents_imply_unknown_labels():
    rows = [("cat", None, "kind"), ("dog", None, "kind"), ("pug", "dog", None), ("tabby", "cat", None)]
    vocabulary = Vocabulary(
        ClassDefinition(name, name, parent=parent, group=group) for name, parent, group in rows
    )
    labels = np.array([[-1, -1, 1, -1], [-1, 0, -1, -1], [-1, -1, 0, -1], [1, 1, -1, -1]])
    assert propagate_labels(vocabulary, labels).tolist() == [
        [0, 1, 1, 0],
        [-1, 0, 0, -1],
        [-1, -1, 0, -1],
        [1, 1, -1, -1],
    ]
