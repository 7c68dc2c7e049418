"""Threshold selection on simulated scores, whose quality on new images is known from a large sample."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve, precision_score, recall_score

from pipeline_lib.calibration.threshold_goal import ThresholdGoal, ThresholdParams
from pipeline_lib.calibration.threshold_selection import fit_platt_scaling, select_thresholds
from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import Vocabulary

VOCABULARY = Vocabulary.from_names(["easy", "hard", "shifted"])


def simulate(image_count, seed, separations=(4, 2.5, 3), shifts=(0, 0, 3)):
    """Return probabilities, which are calibrated except for `shifts` of their logits, and labels."""
    generator, separations = np.random.default_rng(seed), np.array(separations)
    labels = (generator.random((image_count, len(separations))) < 0.2).astype(np.int8)
    scores = generator.normal(size=labels.shape) + separations * (labels - 0.5)
    return expit(separations * scores + logit(0.2) + shifts).astype(np.float32), labels


def tag_new_images(goal):
    thresholds = select_thresholds(VOCABULARY, *simulate(3000, seed=0), goal).thresholds
    probabilities, labels = simulate(20_000, seed=1)
    return labels, probabilities >= thresholds


@pytest.mark.parametrize("minimum", [0.8, 0.9, 0.95])
def test_precision_goal_holds_on_new_images_with_nearly_the_best_recall(minimum):
    labels, is_tagged = tag_new_images(ThresholdGoal("precision", minimum))
    assert precision_score(labels, is_tagged, average="micro") > minimum - 0.015
    calibrated = simulate(20_000, seed=1, shifts=0)[0]
    precisions, recalls, _ = precision_recall_curve(labels.ravel(), calibrated.ravel())
    assert recall_score(labels, is_tagged, average="micro") > recalls[precisions >= minimum].max() - 0.025


def test_recall_goal_holds_on_new_images():
    labels, is_tagged = tag_new_images(ThresholdGoal("recall", 0.9))
    assert recall_score(labels, is_tagged, average="micro") == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("metric", "compute_score"), [("precision", precision_score), ("recall", recall_score)]
)
def test_per_class_goal_holds_for_each_class(metric, compute_score):
    scores = compute_score(*tag_new_images(ThresholdGoal(metric, 0.9, per_class=True)), average=None)
    np.testing.assert_allclose(scores, 0.9, atol=0.03)


def test_f1_goal_is_near_the_best_f1_of_each_class():
    probabilities, labels = simulate(20_000, seed=1)
    for index, f1 in enumerate(f1_score(*tag_new_images(ThresholdGoal()), average=None)):
        precisions, recalls, _ = precision_recall_curve(labels[:, index], probabilities[:, index])
        assert f1 > (2 * precisions * recalls / (precisions + recalls)).max() - 0.01


def test_class_without_signal_is_unreachable():
    probabilities, labels = simulate(1000, seed=0, separations=(4, 0.2, 3))
    selection = select_thresholds(VOCABULARY, probabilities, labels, ThresholdGoal("precision", 0.9))
    assert selection.is_confirmed and selection.is_reachable.tolist() == [True, False, True]
    assert not (probabilities[:, 1] >= selection.thresholds[1]).any()


@pytest.mark.parametrize(("image_count", "separation"), [(1000, 0.2), (15, 8)])
def test_goal_is_not_confirmed_without_signal_or_with_few_labels(image_count, separation):
    sample = simulate(image_count, seed=0, separations=[separation] * 3, shifts=0)
    assert not select_thresholds(VOCABULARY, *sample, ThresholdGoal("precision", 0.9)).is_confirmed


def test_separable_classes_get_no_false_tags():
    probabilities, labels = simulate(500, seed=0, separations=[9] * 3, shifts=0)
    selection = select_thresholds(VOCABULARY, probabilities, labels, ThresholdGoal("precision", 0.8))
    np.testing.assert_array_equal(probabilities >= selection.thresholds, labels)


def test_class_with_few_labels_gets_the_shared_threshold():
    probabilities, labels = simulate(2000, seed=0, separations=[3] * 3, shifts=2)
    labels[3:, 2] = -1
    thresholds = select_thresholds(
        VOCABULARY, probabilities, labels, ThresholdGoal("precision", 0.9)
    ).thresholds
    assert thresholds[0] > 0.85 and thresholds[2] == pytest.approx(thresholds[:2].mean(), abs=0.04)


@pytest.mark.parametrize("goal", [ThresholdGoal(), ThresholdGoal("precision", 0.5)])
@pytest.mark.parametrize("option", ["one_of", "exactly_one"])
def test_exclusive_classes_are_never_tagged_together(goal, option):
    generator = np.random.default_rng(0)
    probabilities = generator.dirichlet([1, 1, 1], 500)
    labels = generator.multinomial(1, probabilities)
    vocabulary = VOCABULARY.with_options(**{option: True})
    rule = TagRule(vocabulary, select_thresholds(vocabulary, probabilities, labels, goal).thresholds)
    tag_counts = rule.select_tag_mask(probabilities).sum(axis=1)
    assert set(tag_counts) == ({1} if option == "exactly_one" else {0, 1})


def test_platt_scaling_approaches_logistic_regression():
    probabilities, labels = simulate(20_000, seed=0, separations=(1, 2, 2), shifts=(0, -1, 1))
    logits = 1.5 * logit(probabilities.astype(float))
    for index, actual in enumerate(zip(*fit_platt_scaling(logits, labels), strict=True)):
        model = LogisticRegression().fit(logits[:, [index]], labels[:, index])
        assert actual == pytest.approx((model.coef_.item(), model.intercept_.item()), abs=0.02)


def test_project_parameters_select_at_most_one_goal():
    assert ThresholdParams().create_goal() is None
    assert ThresholdParams(f1=True).create_goal() == ThresholdGoal()
    assert ThresholdParams(recall=0.8, per_class=True).create_goal() == ThresholdGoal("recall", 0.8, True)
    with pytest.raises(InputError, match="only one of precision, recall and f1"):
        ThresholdParams(precision=0.9, f1=True).create_goal()
