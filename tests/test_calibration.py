"""The calibrators: score normalization, groups, the class hierarchy and adaptation to unlabelled images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.calibration import adaptation, collection, mlp
from pipeline_lib.calibration.calibration_features import FEATURE_NAMES, compute_ranking_scores
from pipeline_lib.calibration.calibrator import AddedClassCalibrator, CalibrationContext, apply_calibrators
from pipeline_lib.calibration.collection import ImageScores
from pipeline_lib.calibration.competition import COMPETITION_SCALE, COSINE_WEIGHT, MAX_MARGIN, Competitors
from pipeline_lib.calibration.constraints import ClassConstraints
from pipeline_lib.calibration.linear import (
    CONSTANTS_BY_BACKBONE,
    LinearCalibrationParams,
    compute_normalization,
)
from pipeline_lib.errors import InputError
from pipeline_lib.store.tensors import read_constants
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

PETS = Vocabulary(
    [
        ClassDefinition("pet", "pet"),
        *(ClassDefinition(name, name, parent="pet", group="kind") for name in ("cat", "dog")),
        ClassDefinition("sun", "sun"),
    ]
)


@pytest.mark.parametrize("classes", [1, 3, 1000])
def test_normalized_scores_are_invariant_to_class_offset_and_score_unit(classes):
    torch.manual_seed(0)
    reference = 0.03 * torch.randn(48, classes)
    offsets = torch.randn(classes)
    margins = 0.4 + torch.rand(classes)
    scale, shift = compute_normalization(reference, margins, 0)
    offset_scale, offset_shift = compute_normalization(reference + offsets, margins, 0)
    assert_close(0.3 * scale + shift, (0.3 + offsets) * offset_scale + offset_shift, atol=1e-3, rtol=0)
    assert_close(compute_normalization(100 * reference, 100 * margins, 0), (scale / 100, shift))


def test_common_baseline_preserves_offset_of_frequent_class():
    torch.manual_seed(0)
    reference = 0.03 * torch.randn(48, 4) + torch.tensor([0.3, 0.1, 0.1, 0.1])
    baselines = reference.median(0).values
    for common in (0, 0.75):
        scale, shift = compute_normalization(reference, torch.full((4,), 0.4), common)
        assert_close((baselines * scale + shift) / scale, common * (baselines - baselines.mean()))


def test_user_values_override_backbone_constants():
    defaults = LinearCalibrationParams()
    assert defaults.resolve_constants("RN50") != defaults.resolve_constants("ViT-B-16-SigLIP2")
    assert LinearCalibrationParams(threshold=2).resolve_constants("RN50") == CONSTANTS_BY_BACKBONE["RN50"] | {
        "threshold": 2
    }


@given(st.lists(st.floats(-20, 20), min_size=4, max_size=4))
def test_group_probabilities_are_conditioned_on_at_most_one_positive(logits):
    constraints, logits = ClassConstraints(PETS), torch.tensor([logits]).double()
    pet, cat, dog, sun = logits[0].sigmoid().tolist()
    no_cat, no_dog = (-logits[0, 1:3]).sigmoid().tolist()
    outcomes = np.array([cat * no_dog, no_cat * dog, no_cat * no_dog])
    expected = outcomes[:2] / outcomes.sum()
    assert constraints.compute_probabilities(logits)[0].tolist() == pytest.approx(
        [max(pet, *expected), *expected, sun], abs=1e-9
    )
    sharpened = constraints.compute_group_probabilities(constraints.sharpen_groups(logits))[0]
    presence = (logits[0, 1:3].logsumexp(0) - 0.4).sigmoid()
    assert_close(sharpened[1:3], presence * (2 * logits[0, 1:3]).softmax(0))
    assert sharpened[3].item() == pytest.approx(sun)


def test_groups_exclude_parents_of_their_members():
    assert PETS.with_options(one_of=True).groups == {"all": [1, 2, 3]}
    with pytest.raises(InputError, match="'pet' is a parent of 'cat'"):
        Vocabulary(
            [ClassDefinition("pet", "pet", group="a"), ClassDefinition("cat", "cat", parent="pet", group="A")]
        )


def test_calibrators_are_applied_in_order():
    logits = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    features = Features.from_vectors(logits, logits[:, None])
    constraints = ClassConstraints(PETS)
    first = AddedClassCalibrator(lambda _: logits[:, :2])
    second = AddedClassCalibrator(lambda _: logits[:, 2:4])
    actual = apply_calibrators([first, second, constraints], CalibrationContext(features, []))
    assert_close(actual, constraints.sharpen_groups(logits[:, :4]))


def test_bundled_network_has_one_input_per_feature_name():
    network = read_constants(mlp.CONSTANTS_PATH)
    input_count = len(network["direct"]) + len(network["single_label"]) + network["ranking_weight"].numel()
    assert input_count == len(set(FEATURE_NAMES)) == len(FEATURE_NAMES)


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4))
def test_share_is_a_softmax_over_the_competitors_only(cosines):
    exclusions = torch.tensor([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]).float()
    competitors = Competitors(torch.arange(4).expand(4, 4), exclusions)
    shares = competitors.compute_share_logits(torch.tensor([cosines])).sigmoid()[0]
    expected = [*softmax(COMPETITION_SCALE * np.array(cosines[:3])), 1]
    assert shares.tolist() == pytest.approx(expected, abs=1e-3)


@given(st.permutations([-1.0, 0.0, 1.5, 3.0]))
def test_margin_is_the_lead_over_the_best_competitor(cosines):
    exclusions = torch.tensor([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]]).float()
    competitors = Competitors(torch.arange(4).expand(4, 4), exclusions)
    margins = competitors.compute_margins(torch.tensor([cosines]), torch.zeros(1, 4))[0]
    leads = [cosines[index] - max(np.delete(cosines[:3], index)) for index in range(3)]
    expected = np.clip(COMPETITION_SCALE * COSINE_WEIGHT * np.array(leads), -MAX_MARGIN, MAX_MARGIN)
    assert margins.tolist() == pytest.approx([*expected, MAX_MARGIN], abs=0.01)


def test_ranking_score_vanishes_only_in_an_exclusive_list():
    indices, scores = torch.arange(3).expand(3, 3), torch.tensor([[1.0, 5.0, 9.0]])
    exclusive = compute_ranking_scores(Competitors(indices, 1 - torch.eye(3)), scores)
    independent = compute_ranking_scores(Competitors(indices, torch.zeros(3, 3)), scores)
    assert not exclusive.any()
    assert_close(independent.diff(), scores.diff())


def test_pseudo_label_regression_matches_scikit_learn():
    torch.manual_seed(0)
    vectors, pseudo_labels = unit(torch.randn(60, 16) + 1), torch.rand(60, 3, 2)
    tensors = collection._regress_pseudo_labels(vectors, pseudo_labels)
    penalty = collection.PENALTY * len(vectors) * vectors.var(0, correction=0).mean().item()
    expected = Ridge(penalty).fit(vectors, pseudo_labels.flatten(1)).predict(vectors)
    actual = vectors @ tensors["label_head"].float().T + tensors["label_offset"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.fixture(scope="module")
def names_tagger(backbones):
    return Tagger.from_classes(["cat", "dog", "red car"], backbone=backbones["vit"])


@pytest.fixture(scope="module")
def features(names_tagger):
    images = np.random.default_rng(0).integers(0, 256, (120, 4, 4, 3), dtype=np.uint8)
    return Features.concat(names_tagger.encoder.encode_images(images))


def test_adapted_tagger_is_a_function_of_one_image(names_tagger, features, tmp_path):
    adapted = names_tagger.adapt_to_features([features])
    adapted.save(tmp_path / "tagger")
    loaded = Tagger.load(tmp_path / "tagger")
    one_by_one = torch.cat([loaded.logits(features[[row]]) for row in range(8)])
    assert_close(one_by_one, adapted.logits(features)[:8], atol=1e-3, rtol=1e-4)
    assert not torch.allclose(one_by_one, names_tagger.logits(features[:8]))


def test_adaptation_ignores_the_order_of_the_images(names_tagger, features):
    reversed_features = features[list(range(len(features) - 1, -1, -1))]
    forward = names_tagger.adapt_to_features([features]).score(features)
    backward = names_tagger.adapt_to_features(reversed_features.batches()).score(features)
    np.testing.assert_allclose(forward, backward, atol=2e-3)


@pytest.mark.parametrize("rows", [[0], [0] * 120, [0, 1]])
def test_adaptation_to_a_degenerate_collection_gives_finite_logits(names_tagger, features, rows):
    adapted = names_tagger.adapt_to_features([features[rows]])
    assert adapted.logits(features).isfinite().all()
    assert adapted.adaptation.tensors["gate"].max() <= len(rows) / adaptation.FULL_WEIGHT_IMAGE_COUNT


def test_fusion_of_methods_can_be_adapted(tiny_tagger, features):
    tagger = Tagger.load(tiny_tagger)
    adapted = tagger.adapt_to_features([features])
    assert adapted.logits(features).isfinite().all()
    assert not torch.allclose(adapted.logits(features), tagger.logits(features))


def test_large_collection_is_sampled_uniformly(monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_ADAPTATION_IMAGES", 50)
    batches = (ImageScores(*[batch] * 4) for batch in torch.arange(1000.0)[:, None].split(7))
    logits, _, _, vectors = adaptation._sample_images(batches)
    assert len(logits.unique()) == 50 and torch.equal(logits, vectors) and 400 < logits.mean() < 600
    with pytest.raises(InputError, match="no images"):
        adaptation._sample_images([])
