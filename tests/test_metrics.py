"""Metrics and confidence intervals, checked against scikit-learn and by simulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import (
    accuracy_score,
    average_precision_score,
    confusion_matrix,
    precision_recall_fscore_support,
)

from pipeline_lib.errors import InputError
from pipeline_lib.evaluation import metrics
from pipeline_lib.evaluation.bootstrap import (
    compute_ap_intervals,
    compute_map_interval,
    compute_resampled_ap,
    compute_resampled_map,
    difference_interval,
    draw_resamples,
)
from pipeline_lib.evaluation.groups import evaluate_groups
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary


def simulate_scores(seed, image_count, class_count, positive_rate=0.3, separation=1.5):
    generator = np.random.default_rng(seed)
    labels = (generator.random((image_count, class_count)) < positive_rate).astype(np.int8)
    return separation * labels + generator.normal(size=labels.shape), labels


def estimate_map(scores, labels, resamples=100, seed=0):
    counts = draw_resamples(len(labels), resamples, seed)
    return compute_map_interval(
        metrics.compute_mean_ap(scores, labels), compute_resampled_map(scores, labels, counts), labels
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([0, 1, 6]))
def test_ap_matches_scikit_learn_with_ties_and_unknowns(seed, image_count, digits):
    scores, labels = simulate_scores(seed, image_count, 4)
    scores = scores.round(digits)
    labels[np.random.default_rng(seed + 1).random(labels.shape) < 0.2] = -1
    expected = [
        average_precision_score(y[y >= 0], s[y >= 0]) if {0, 1} <= set(y) else np.nan
        for s, y in zip(scores.T, labels.T, strict=True)
    ]
    np.testing.assert_allclose(metrics.compute_average_precision(scores, labels), expected)


def test_classes_without_positives_are_not_averaged():
    scores, labels = simulate_scores(0, 50, metrics.TRANSPOSE_BATCH_SIZE + 3)
    labels[:, 0] = 0
    assert metrics.compute_mean_ap(scores, labels) == pytest.approx(
        average_precision_score(labels[:, 1:], scores[:, 1:])
    )


def test_invalid_scores_are_rejected():
    scores, labels = simulate_scores(0, 5, 2)
    with pytest.raises(InputError, match="NaN"):
        metrics.compute_average_precision(scores * np.nan, labels)
    with pytest.raises(InputError, match="shape"):
        metrics.compute_average_precision(scores[1:], labels)


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_tag_quality_matches_scikit_learn(average):
    scores, labels = simulate_scores(1, 60, 5)
    scores[:, 0], scores[0, 1] = 0, 0.5
    expected = precision_recall_fscore_support(labels, scores >= 0.5, average=average, zero_division=0)
    quality = metrics.compute_tag_quality(np.vstack([scores, np.ones(5)]), np.vstack([labels, -np.ones(5)]))
    actual = [quality.overall[f"{average}_{name}"] for name in ("precision", "recall", "f1")]
    assert actual == pytest.approx(expected[:3])


def test_calibration_error_matches_a_worked_example():
    probabilities, labels = np.array([[0.95, 1.0, 0.0, 0.25, 0.6]]), np.array([[1, 0, 0, 1, -1]])
    assert metrics.compute_calibration_error(
        metrics.compute_reliability_bins(probabilities, labels)
    ) == pytest.approx((0.95 + 0 + 0.75) / 4)


def test_untagged_fraction_counts_only_all_negative_images():
    labels = np.array([[0, 0, -1], [0, 0, -1], [0, -1, -1], [1, 0, -1]])
    probabilities = np.array([[0.5, 0, 0], [0.4, 0.4, 1], [0, 0, 0], [0, 0, 0]])
    assert metrics.compute_untagged_fraction(probabilities >= 0.5, labels) == (0.5, 2)


def test_resampled_map_equals_the_map_of_the_resampled_images():
    scores, labels = simulate_scores(2, 40, 6, positive_rate=0.08)
    scores, labels[::7, 1] = scores.round(1), -1
    counts = draw_resamples(40, 20, seed=0)
    resampled_rows = [np.repeat(np.arange(40), column.astype(int)) for column in counts.T]
    assert {len(rows) for rows in resampled_rows} == {40}
    expected = [metrics.compute_mean_ap(scores[rows], labels[rows]) for rows in resampled_rows]
    np.testing.assert_allclose(compute_resampled_map(scores, labels, counts), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("image_count", "class_count", "positive_rate", "separation", "max_width"),
    [(28, 4, 0.25, 4, 0.2), (12, 1, 0.5, 3, 0.6), (200, 5, 0.04, 1.5, 0.4), (600, 3, 0.2, 2, 0.11)],
)
def test_intervals_cover_the_map_of_the_population(
    image_count, class_count, positive_rate, separation, max_width
):
    scores, labels = simulate_scores(1000, 50_000, class_count, positive_rate, separation)
    population_map = average_precision_score(labels, scores)
    _, low, high = np.array(
        [
            estimate_map(*simulate_scores(seed, image_count, class_count, positive_rate, separation))
            for seed in range(60)
        ]
    ).T
    assert ((low <= population_map) & (population_map <= high)).mean() >= 0.9
    assert (high - low).mean() < max_width


@pytest.mark.parametrize("positive_rate", [0.03, 0.3])
def test_class_intervals_cover_the_metrics_of_the_population(positive_rate):
    scores, labels = simulate_scores(1000, 100_000, 1, positive_rate, separation=2.5)
    precision, recall, f1, _ = precision_recall_fscore_support(labels, scores >= 1.5, average="binary")
    expected = {
        "ap": average_precision_score(labels, scores),
        "precision": precision,
        "recall": recall,
        "f1": f1,
    }

    scores, labels = simulate_scores(0, 200, 200, positive_rate, separation=2.5)  # each class is one trial
    resampled_ap = compute_resampled_ap(scores, labels, draw_resamples(200, 200, seed=0))
    bounds = metrics.compute_tag_quality(scores, labels, 1.5).confusion.compute_intervals()
    bounds["ap"] = compute_ap_intervals(
        metrics.compute_average_precision(scores, labels), resampled_ap, labels
    )
    for name, (low, high) in bounds.items():
        assert ((low <= expected[name]) & (expected[name] <= high)).mean() >= 0.92, name


@given(st.integers(0, 40), st.integers(0, 40))
def test_binomial_interval_matches_scipy(success_count, failure_count):
    trial_count = success_count + failure_count
    expected = binomtest(success_count, trial_count).proportion_ci() if trial_count else (0, 1)
    actual = metrics.compute_binomial_interval(np.array(success_count), np.array(trial_count))
    assert actual.tolist() == pytest.approx(list(expected))


def test_difference_interval_covers_the_population_with_rare_classes():
    def simulate_methods(seed, image_count):
        scores, labels = simulate_scores(seed, image_count, 20, positive_rate=0.03, separation=2.5)
        noise = np.random.default_rng([seed, 1]).normal(size=labels.shape)
        return scores, (scores + noise) / np.sqrt(2) - 0.25 * labels, labels

    first, second, labels = simulate_methods(1000, 40_000)
    expected = average_precision_score(labels, first) - average_precision_score(labels, second)
    intervals = [difference_interval(*simulate_methods(seed, 200), resamples=100) for seed in range(40)]
    assert np.mean([low <= expected <= high for _, low, high in intervals]) >= 0.9


def test_perfect_sample_gets_the_exact_binomial_bound():
    labels = np.tile(np.eye(4, dtype=np.int8), (7, 1))
    assert estimate_map(labels * 1.0, labels) == pytest.approx((1, binomtest(28, 28).proportion_ci().low, 1))
    _, low, high = difference_interval(labels * 1.0, labels * 2.0, labels)
    assert low < -0.03 and high > 0.03


def test_groups_match_scikit_learn():
    generator = np.random.default_rng(0)
    true, probabilities = generator.integers(3, size=50), generator.random((53, 4))
    labels = np.vstack([np.eye(4)[true + 1], [[1, 0, 0, 0], [0, 1, 1, 0], [0, -1, -1, -1]]]).astype(np.int8)
    vocabulary = Vocabulary(
        [ClassDefinition("free", "free"), *(ClassDefinition(name, name, group="g") for name in "abc")]
    )
    group = evaluate_groups(probabilities, probabilities >= 0.5, labels, vocabulary)["g"]
    predicted = probabilities[:50, 1:].argmax(axis=1)
    assert group.matrix == confusion_matrix(true, predicted).tolist()
    assert (group.accuracy, group.image_count, group.multi_label_count) == (
        accuracy_score(true, predicted),
        50,
        1,
    )
    assert group.untagged_count == (probabilities[:50, 1:] < 0.5).all(axis=1).sum()


def test_paired_interval_detects_a_difference_that_separate_intervals_miss():
    scores, labels = simulate_scores(3, 200, 5)
    better = scores + 0.1 * labels
    assert estimate_map(better, labels).low < estimate_map(scores, labels).value
    assert difference_interval(better, scores, labels).low > 0
    assert difference_interval(scores, scores, labels) == (0, 0, 0)
    assert (
        estimate_map(scores, labels) == estimate_map(scores, labels) != estimate_map(scores, labels, seed=1)
    )
