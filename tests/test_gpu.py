"""Results on a GPU match fp32 on the CPU. The tests are skipped on a machine without a GPU."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from skimage import data
from test_generation import TASK, complete_requests, create_tiny_model, tokenizer  # noqa: F401
from test_methods import CLOSED_FORM, TRAINED, create_data, learn_scorer  # noqa: F401
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from pipeline_lib.backbones.features import Features, unpack_plain_rows
from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.backbones.models.text_tower import TextTower
from pipeline_lib.library.predictor import Predictor
from pipeline_lib.llm.chat import LlmParams
from pipeline_lib.llm.local import LocalLlm
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.photos.files import find_files
from pipeline_lib.tagger.onnx_export import export_onnx
from pipeline_lib.tagger.tagger import Tagger

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

FAMILIES = ["resnet", "vit", "siglip"]
IMAGES = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
MIN_COSINE = {"fp32": 0.99999, "bf16": 0.999}


@pytest.fixture
def select_device(monkeypatch):
    def select(device, precision):
        monkeypatch.setenv("WORDSIGHT_DEVICE", device)
        monkeypatch.setenv("WORDSIGHT_PRECISION", precision)

    return select


@pytest.mark.parametrize("precision", MIN_COSINE)
@pytest.mark.parametrize("view", [View(size=None, tiles=1), View(size=160, tiles=2)], ids=["whole", "tiled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_image_features_match_cpu(backbones, select_device, family, view, precision):
    select_device("cpu", "fp32")
    expected = Features.concat(ImageEncoder.create(backbones[family], view).encode_images(IMAGES))
    select_device("cuda", precision)
    actual = Features.concat(ImageEncoder.create(backbones[family], view).encode_images(IMAGES))
    assert cosine_similarity(actual.vectors, expected.vectors, dim=-1).min() > MIN_COSINE[precision]
    assert cosine_similarity(actual.regions, expected.regions, dim=-1).mean() > 0.99


@pytest.mark.parametrize("precision", MIN_COSINE)
@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_text_embeddings_match_cpu(backbones, select_device, family, precision):
    def encode_texts():
        rows = TextTower(backbones[family]).encode(["a cat", "a dog", "a red car in the rain"], tokens=True)
        return unpack_plain_rows(rows, 32)[0].float()

    select_device("cpu", "fp32")
    expected = encode_texts()
    select_device("cuda", precision)
    assert cosine_similarity(encode_texts(), expected).min() > MIN_COSINE[precision]


@pytest.mark.parametrize("name", TRAINED + CLOSED_FORM)
def test_scorer_trained_on_gpu_gives_same_scores_on_cpu(create_data, select_device, tmp_path, name):  # noqa: F811
    select_device("cuda", "fp32")
    training_data = create_data("resnet")
    features = training_data.labelled()[0]
    scorer = learn_scorer(name, training_data)
    expected = scorer.compute_totals(features)
    scorer.save(tmp_path / "scorer")
    select_device("cpu", "fp32")
    assert_close(
        Scorer.load(tmp_path / "scorer", "weights").compute_totals(features), expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", TRAINED)
def test_training_is_deterministic(create_data, name, family):  # noqa: F811
    first, second = (learn_scorer(name, create_data(family)).tensors for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)


def test_tagger_matches_cpu_over_many_batches(backbones, select_device, tmp_path):
    """Enough files to overlap batches and to start workers, one of them unreadable."""
    generator = np.random.default_rng(0)
    for index in range(1200):
        Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).save(tmp_path / f"{index:04}.png")
    (tmp_path / "0700.png").write_bytes(b"corrupt")

    def predict_probabilities(device):
        select_device(device, "fp32")
        with Predictor(Tagger.load(tmp_path / "tagger"), use_cache=False) as predictor:
            predictions = list(predictor.predict_files(find_files([str(tmp_path)])))
        assert predictions.pop(700).error
        return np.stack([prediction.probabilities for prediction in predictions])

    select_device("cuda", "fp32")
    tagger = Tagger.from_classes(["cat", "dog", "bus"], one_of=True, backbone=backbones["vit"])
    tagger.adapt(IMAGES).with_class("rocket").save(tmp_path / "tagger")
    actual = predict_probabilities("cuda")
    np.testing.assert_array_equal(predict_probabilities("cuda"), actual)
    np.testing.assert_allclose(actual, predict_probabilities("cpu"), atol=0.02)


def test_out_of_memory_reduces_batch_size(backbones, select_device):
    select_device("cuda", "fp32")
    encoder, images = ImageEncoder.create(backbones["resnet"], View(size=448, tiles=1)), IMAGES * 64
    expected = Features.concat(encoder.encode_images(images)).pooled
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 256 * 2**20  # the batch's pixels alone take 600 MB in float32
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        actual = Features.concat(encoder.encode_images(images)).pooled
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(actual, expected, atol=1e-3, rtol=0)


def test_local_llm_generates_same_text_as_cpu(tokenizer, select_device, tmp_path):  # noqa: F811
    create_tiny_model().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    params = LlmParams(backend="local", model=str(tmp_path))
    select_device("cpu", "fp32")
    expected = complete_requests(LocalLlm.load(params), TASK)
    select_device("cuda", "fp32")
    assert complete_requests(LocalLlm.load(params), TASK) == expected


def test_export_after_gpu_inference_matches_probabilities(backbones, select_device, tmp_path):
    select_device("cuda", "fp32")
    tagger = Tagger.from_classes(["cat", "dog"], backbone=backbones["vit"]).with_class("rocket")
    squares = np.stack([Image.fromarray(image).resize((64, 64)) for image in IMAGES])
    expected = tagger.probabilities(list(squares))
    export_onnx(tagger, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["probabilities"], {"pixels": squares}
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)
