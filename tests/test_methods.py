"""The registry, and every method on every backbone family."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import yaml
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close

from pipeline_lib import methods
from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.captions.templates import build_template_captions
from pipeline_lib.datasets.protocols import ProtocolParams, apply_protocol
from pipeline_lib.errors import InputError
from pipeline_lib.methods import registry
from pipeline_lib.methods.registry import get_method, list_methods
from pipeline_lib.methods.ridge import RidgeRegression, fit_caption_head
from pipeline_lib.methods.scorer import Scorer, centred
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store import shards
from pipeline_lib.store.shards import Shards, write_shards
from pipeline_lib.training import corpus as corpus_module
from pipeline_lib.training import loop, prompts
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.image_shards import load_features
from pipeline_lib.vocabulary.vocabulary import Vocabulary

ROOT = Path(__file__).parents[1]
PARAMS = yaml.safe_load((ROOT / "params.yaml").read_bytes())
VOCABULARY = Vocabulary.from_names(["cat", "dog", "red car"])
TRAINED = ["tai_dpt", "pvp", "tai_pp", "tai_adapter", "coop", "dualcoop", "linear_probe"]
CLOSED_FORM = ["plain_clip", "zeroshot", "ridge", "concept", "calip", "tip_adapter"]


@pytest.fixture
def create_data(backbones, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 500)  # several shards

    def create(family):
        pairs = build_template_captions(VOCABULARY)
        rows = TextEncoder(backbones[family], tokens=True).encode_cached(
            [text for text, _ in pairs], tmp_path
        )
        records = ({"labels": labels, "vectors": row} for (_, labels), row in zip(pairs, rows, strict=True))
        write_shards(tmp_path / "texts", records, name=family, backbone=family, dim=32)
        corpus = Corpus(Shards(tmp_path / "texts", family), 3)
        torch.manual_seed(0)
        images = (
            Features.from_vectors(torch.randn(9, 32), torch.randn(9, 4, 32)),
            torch.randint(-1, 2, (9, 3)),
        )
        start = {"pixels": torch.randn(3, 64, 64, 3)}
        return TrainingData(
            backbones[family], VOCABULARY, corpus, 0, tmp_path, tmp_path / "checkpoint", start, images
        )

    return create


def learn_scorer(name, data, steps=8, **overrides):
    small = {"size": 64, "classes_per_step": 2}
    section = PARAMS[name] | {key: value for key, value in small.items() if key in PARAMS[name]} | overrides
    if section.get("targets"):
        section["targets"] = section["targets"] | {"schedule": section["schedule"] | {"steps": steps}}
    if name == "tai_pp":
        section["lambda"] = 0.5
    if "schedule" in section:
        section["schedule"] = section["schedule"] | {"steps": steps}
    params = get_method(name).Params(**section)
    return Scorer(name, params, get_method(name).learn(data, params), "weights")


@pytest.mark.parametrize("family", ["resnet", "vit", "siglip"])
@pytest.mark.parametrize("name", TRAINED + CLOSED_FORM)
def test_scores_are_unchanged_after_save_and_load(create_data, tmp_path, family, name):
    data = create_data(family)
    scorer = learn_scorer(name, data, steps=2)
    scorer.save(tmp_path / "stored")
    images = data.labelled()[0]
    total, regions = Scorer.load(tmp_path / "stored", "weights")(images)
    assert total.shape == (9, 3) and regions.shape == (9, 4, 3) and total.std() > 0
    assert_close(total, scorer(images).total)
    with pytest.raises(InputError, match="another backbone"):
        Scorer.load(tmp_path / "stored", "other weights")


@pytest.mark.parametrize(
    ("name", "family", "overrides"),
    [(name, "vit", {}) for name in TRAINED]
    + [("tai_dpt", "siglip", {}), ("pvp", "siglip", {})]
    + [("pvp", "vit", {"targets": None}), ("dualcoop", "vit", {"per_class": True, "from_zeroshot": False})],
)
def test_training_lowers_the_loss_on_a_fixed_batch(create_data, monkeypatch, name, family, overrides):
    """The batch, its noise and the dropout are fixed, so only training can lower the loss."""
    measured = []

    def measuring_train(data, rates, losses, *rest):
        def compute_loss():
            torch.manual_seed(0)
            return sum(losses(0).values()).item()

        before = compute_loss()
        loop.train(data, rates, losses, *rest)
        measured[:] = before, compute_loss()

    monkeypatch.setattr(get_method(name), "train", measuring_train)
    learn_scorer(name, create_data(family), steps=20, **overrides)
    before, after = measured
    assert after < 0.9 * before


@pytest.mark.parametrize("variance", [None, 0.9])
def test_pvp_class_vectors_are_embeddings_of_its_pixel_prompts(create_data, monkeypatch, variance):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    data = create_data("resnet")
    tensors = learn_scorer("pvp", data, steps=2, caption_variance=variance).tensors
    open_clip_model = open_clip.create_model(f"local-dir:{data.backbone}").eval()
    vectors = open_clip_model.encode_image(tensors["pixels"].cpu().permute(0, 3, 1, 2))
    if variance:
        texts = torch.cat([shard.pooled for shard in data.corpus]).double()
        axes = torch.from_numpy(PCA(variance).fit(texts).components_).float()
        assert 1 < len(axes) < 16
        vectors = vectors @ axes.T @ axes
    assert_close(tensors["prompts"].cpu(), centred(unit(vectors)), atol=1e-4, rtol=0)


def test_smooth_relus_change_only_the_gradient(create_data, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    data, results = create_data("resnet"), []
    for sharpness in (None, 1e9, 8):
        pixels = prompts.PixelPrompts(data, data.start["pixels"], None, sharpness=sharpness)
        vectors = pixels(0)
        vectors[:, 0].sum().backward()
        results.append((vectors, unit(pixels.groups[0].grad.flatten())))
    exact, sharp, smooth = results
    assert torch.equal(smooth[0], exact[0])
    assert sharp[1] @ exact[1] > 0.9999 and 0.3 < smooth[1] @ exact[1] < 0.999


def test_dualcoop_starts_from_the_standard_prompts(create_data):
    data = create_data("vit")
    positive, negative = learn_scorer("dualcoop", data, steps=0).tensors["prompts"].cpu()
    assert_close(positive - negative, centred(data.photo_prompts()), atol=1e-5, rtol=0)


def test_linear_probe_matches_scikit_learn_on_the_known_labels(create_data):
    data = create_data("vit")
    data.images = (
        Features.from_vectors(torch.randn(60, 32), torch.randn(60, 1, 32)),
        torch.randint(-1, 2, (60, 3)),
    )
    images, labels = data.labelled()
    totals = learn_scorer("linear_probe", data, steps=200, penalty=0.5).compute_totals(images)
    for column, scores in zip(labels.T, totals.T, strict=True):
        fitted = LogisticRegression(alpha=0.5, tol=1e-8).fit(images.pooled[column >= 0], column[column >= 0])
        assert scores.tolist() == pytest.approx(fitted.decision_function(images.pooled), abs=0.01)


def test_tip_adapter_centres_known_labels_and_ignores_unknown_labels(create_data):
    data = create_data("vit")
    data.images = data.labelled()[0][:4], torch.tensor([[1, 1, -1], [0, 1, -1], [0, 1, -1], [-1, 1, -1]])
    expected = torch.tensor([[2 / 3, 0, 0], [-1 / 3, 0, 0], [-1 / 3, 0, 0], [0, 0, 0]])
    assert_close(learn_scorer("tip_adapter", data).tensors["values"], expected)


@pytest.mark.parametrize("name", ["pvp", "tai_pp"])
def test_training_resumes_to_the_same_result(create_data, monkeypatch, name):
    expected = learn_scorer(name, create_data("vit"))
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    forward, steps = prompts.PixelPrompts.forward, []

    def interrupted_forward(self, step):
        steps.append(step)
        if steps == [0, 1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        return forward(self, step)

    monkeypatch.setattr(prompts.PixelPrompts, "forward", interrupted_forward)
    with pytest.raises(KeyboardInterrupt):
        learn_scorer(name, create_data("vit"))
    assert_close(learn_scorer(name, create_data("vit")).tensors, expected.tensors)
    assert steps[6:9] == [5, 6, 7]


def test_pixel_prompt_gradient_is_independent_of_batch_size(create_data, monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")
    data, gradients = create_data("resnet"), []
    for batch_size in (1, 8):
        monkeypatch.setattr(prompts, "PIXEL_BATCH_SIZE", batch_size)
        pixels = prompts.PixelPrompts(data, data.start["pixels"], None)
        vectors = pixels(0)
        (vectors @ vectors.roll(1, 1).T).sum().backward()
        gradients.append(pixels.groups[0].grad)
    assert gradients[0].abs().sum() > 0
    assert_close(*gradients)


def test_ridge_matches_scikit_learn(create_data):
    corpus = create_data("vit").corpus
    x, y = (
        torch.cat([getattr(shard, name) for shard in corpus]).double().numpy()
        for name in ("pooled", "labels")
    )
    expected = Ridge(alpha=10 * len(x) * x.var(0).mean()).fit(x, y).coef_
    regression = RidgeRegression.from_batches(shard.pooled for shard in corpus).with_penalty(10)
    assert_close(fit_caption_head(corpus, regression), unit(torch.from_numpy(expected)), atol=1e-4, rtol=0)


def test_batches_cover_all_captions_with_small_shard_window(create_data, monkeypatch):
    monkeypatch.setattr(corpus_module, "MAX_WINDOW_SHARDS", 2)
    corpus = create_data("vit").corpus
    seen = torch.cat([corpus.batch(step, 2, torch.device("cpu")).pooled for step in range(200)])
    assert len(corpus.shards.counts) > 2 and len(seen.unique(dim=0)) == len(corpus)


def test_load_features_returns_requested_rows(create_data, tmp_path):
    images = create_data("vit").labelled()[0]
    write_shards(
        tmp_path / "images", ({"vectors": row} for row in images.to_rows()), name="a", backbone="a", dim=32
    )
    assert (
        load_features(Shards(tmp_path / "images", "a"), np.array([1, 2, 8])).to_rows()
        == images[[1, 2, 8]].to_rows()
    )
    with pytest.raises(InputError, match="another backbone"):
        Shards(tmp_path / "images", "b")


def test_protocols_hide_labels_and_select_nested_shots(caplog):
    labels = (np.random.default_rng(0).random((300, 3)) < [0.5, 0.1, 0]).astype(np.int8)
    labels[7, 2] = 1

    def get_visible_labels(shots=None, known=1.0, classes=None):
        return apply_protocol(
            labels, VOCABULARY, ProtocolParams(shots=shots, known=known, classes=classes), 0
        )

    (one_shot, _), (four_shots, visible) = get_visible_labels(shots=1), get_visible_labels(shots=4)
    assert set(one_shot) < set(four_shots) and len(four_shots) <= 9 and (visible.sum(0) >= [4, 4, 1]).all()
    assert "'red car' has only 1 of 4 shots" in caplog.text
    rows, partial = get_visible_labels(known=0.3)
    assert (partial >= 0).sum() / labels.size == pytest.approx(0.3, abs=0.05)
    assert (partial == labels[rows])[partial >= 0].all()
    assert (get_visible_labels(classes=["Dog"])[1] >= 0).any(0).tolist() == [False, True, False]
    with pytest.raises(InputError, match="'cow' is not a class"):
        get_visible_labels(classes=["cow"])


def test_registry_lists_exactly_the_builtin_methods():
    assert list_methods() == sorted(registry.BUILTIN_METHODS) == sorted(TRAINED + CLOSED_FORM)


def test_listing_methods_imports_no_method_and_no_torch():
    script = "import sys; from pipeline_lib.methods.registry import *; list_methods(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "pipeline_lib.methods.registry" in modules
    assert "torch" not in modules and "pipeline_lib.methods.ridge" not in modules


@pytest.mark.parametrize("name", ["rigde", "scorer", "probe", "../errors", ""])
def test_get_method_rejects_name_that_is_not_a_method(name):
    with pytest.raises(InputError, match=r"there is no method .* choose from calip, concept"):
        get_method(name)


@pytest.fixture
def custom_method_path(tmp_path, monkeypatch):
    """The path of a method file, in a temporary extension of the methods package."""
    path = tmp_path / "methods" / "caption_mean.py"
    path.parent.mkdir()
    monkeypatch.setattr(registry, "METHODS_DIRECTORY", path.parent)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(path.parent)])
    yield path
    sys.modules.pop("pipeline_lib.methods.caption_mean", None)
    get_method.cache_clear()


def test_get_method_reports_missing_definitions(custom_method_path):
    custom_method_path.write_text("def score(tensors, params, features): ...")
    with pytest.raises(InputError, match="does not define Params, learn"):
        get_method("caption_mean")


def test_example_method_from_manual_is_found_and_learns(create_data, custom_method_path):
    manual = (ROOT / "docs/adding-a-method.md").read_text(encoding="utf-8")
    custom_method_path.write_text(manual.split("```python")[1].split("```")[0], encoding="utf-8")
    assert "caption_mean" in list_methods()
    method = get_method("caption_mean")
    data, params = create_data("vit"), method.Params(spatial_scale=40)
    tensors = method.learn(data, params)
    as_images = Features.from_vectors(tensors["vectors"], tensors["vectors"][:, None])
    assert method.score(tensors, params, as_images).total.argmax(1).tolist() == [0, 1, 2]


def test_coop_ranks_across_classes_and_across_images(create_data):
    data = create_data("vit")
    images, labels = data.labelled()
    scores = PARAMS["coop"]["ranking"]["scale"] * learn_scorer("coop", data, steps=0).compute_totals(images)
    learn_scorer("coop", data, steps=1, across_images=2)

    def sum_violations(rows, row_labels):
        pairs = zip(rows, row_labels, strict=True)
        return sum(
            max(0, 1 - p + n) for row, label in pairs for p in row[label == 1] for n in row[label == 0]
        )

    assert data.losses["classes"] == [pytest.approx(sum_violations(scores, labels).item() / 9, rel=0.05)]
    assert data.losses["images"] == [
        pytest.approx(2 * sum_violations(scores.T, labels.T).item() / 9 * 3 / 9, rel=0.05)
    ]


@pytest.mark.parametrize(("name", "cosines"), [("tai_dpt", 2), ("pvp", 2), ("tai_pp", 4), ("concept", 2)])
def test_rivalry_interpolates_between_score_and_log_softmax(create_data, name, cosines):
    data = create_data("vit")
    plain = learn_scorer(name, data, steps=2, rivalry=0)
    with_rivalry = replace(plain, params=plain.params.model_copy(update={"rivalry": 0.25}))
    scores, sharpness = plain.compute_totals(data.labelled()[0]), 40 / cosines
    expected = 0.75 * scores + 0.25 * (sharpness * scores).softmax(1).log() / sharpness
    assert_close(with_rivalry.compute_totals(data.labelled()[0]), expected)


def test_scorer_runs_on_cpu_after_use_on_another_device(create_data, monkeypatch):
    data = create_data("vit")
    features, scorer = data.labelled()[0], learn_scorer("zeroshot", data)
    expected = replace(scorer).compute_totals(features)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline_lib.methods.scorer.get_device", lambda: torch.device("meta"))
        assert scorer(features).total.is_meta
    assert_close(scorer.compute_totals(features), expected)
