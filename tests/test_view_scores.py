"""The summary of region scores, and its reuse by adaptation."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features
from pipeline_lib.calibration.calibrator import CalibrationContext, apply_calibrators
from pipeline_lib.calibration.collection import SCORE_PARAMS, ImageScores
from pipeline_lib.calibration.view_scores import select_top_regions
from pipeline_lib.methods import ridge
from pipeline_lib.tagger.onnx_export import export_onnx
from pipeline_lib.tagger.tagger import Tagger


@given(region_count=st.integers(1, 300), count=st.integers(1, 60), class_count=st.integers(1, 3))
def test_top_regions_equal_torch_topk_despite_ties(region_count, count, class_count):
    generator = torch.Generator().manual_seed(region_count)
    regions = torch.randint(-9, 9, (2, region_count, class_count), generator=generator).float()
    original = regions.clone()
    expected = regions.topk(min(count, region_count), dim=1).values
    assert torch.equal(select_top_regions(regions, count), expected)
    assert torch.equal(regions, original)


@pytest.fixture(scope="module")
def tagger(backbones):
    return Tagger.from_classes(["cat", "furniture", "red car"], backbone=backbones["vit"])


def create_features(tagger, view_count):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(150, view_count, 17, tagger.encoder.dim, generator=generator)
    return Features.from_views(vectors[:, :, 0], vectors[:, :, 1:])


@pytest.mark.parametrize(("view_count", "patch_count"), [(1, 2), (1, 16), (5, 2), (5, 16)])
def test_image_scores_equal_those_of_all_regions(view_count, patch_count):
    generator = torch.Generator().manual_seed(0)
    head = {"head": torch.randn(5, 8, generator=generator), "owners": torch.tensor([2, 2])}
    vectors = torch.randn(150, view_count, 1 + patch_count, 8, generator=generator)
    features = Features.from_views(vectors[:, :, 0], vectors[:, :, 1:])
    expected = ridge.score(head, SCORE_PARAMS, features)
    actual = ImageScores.compute(head, torch.zeros(150, 3), features)
    assert_close(actual.totals, expected.total)
    assert_close(actual.regions.numpy(), np.sort(expected.regions.numpy(), 1)[:, -3:].mean(1))


@pytest.mark.parametrize("view_count", [1, 5])
@pytest.mark.parametrize("local_weight", [SCORE_PARAMS.local_weight, 2.0])
def test_adaptation_gives_the_same_logits_without_intermediates(tagger, view_count, local_weight):
    (scorer,) = tagger.scorers
    params = scorer.params.model_copy(update={"local_weight": local_weight})
    tagger = replace(tagger, scorers=[replace(scorer, params=params)])
    features = create_features(tagger, view_count)
    adapted = tagger.adapt_to_features([features])
    logits = apply_calibrators([tagger.calibration], CalibrationContext(features, tagger.scorers))
    expected = adapted.adaptation.calibrate(logits, CalibrationContext(features, tagger.scorers))
    assert_close(adapted.logits(features), expected)


def test_adapted_tagger_scores_each_image_once(tagger, monkeypatch):
    features = create_features(tagger, view_count=1)
    adapted = tagger.adapt_to_features([features])
    batch_sizes, score = [], ridge.score

    def record_batch_size(tensors, params, batch):
        batch_sizes.append(len(batch))
        return score(tensors, params, batch)

    monkeypatch.setattr(ridge, "score", record_batch_size)
    adapted.logits(features)
    assert sum(batch_sizes) == len(features)


def test_adapted_tagger_with_tiles_exports_to_onnx(tagger, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_DEVICE", "cpu")
    tagger = replace(tagger, encoder=replace(tagger.encoder, tiles=2))
    side = tagger.encoder.side
    images = np.random.default_rng(0).integers(0, 256, (4, side, side, 3), dtype=np.uint8)
    adapted = tagger.adapt(list(images))
    export_onnx(adapted, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(["probabilities"], {session.get_inputs()[0].name: images})
    np.testing.assert_allclose(actual, adapted.probabilities(list(images)), atol=1e-3)
