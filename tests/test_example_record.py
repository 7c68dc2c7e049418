"""New labels for images on which a tagger is already fine-tuned."""

import pytest
import torch
from review_helpers import create_images

from pipeline_lib.backbones.features import Features
from pipeline_lib.tagger.example_record import ExampleRecord, remove_examples
from pipeline_lib.tagger.fine_tuning import fine_tune
from wordsight import Tagger

IMAGE_COUNT = 60


@pytest.fixture(scope="module")
def trained(tiny_tagger, tmp_path_factory):
    """A tagger that is fine-tuned on labels that it cannot predict, so that the residuals are large."""
    tagger = Tagger.load(tiny_tagger)
    images = create_images(tmp_path_factory.mktemp("images"), IMAGE_COUNT)
    features = Features.concat(tagger.encoder.encode_images(images))
    labels = torch.full((IMAGE_COUNT, len(tagger.classes)), -1, dtype=torch.int8)
    labels[:, 0] = torch.arange(IMAGE_COUNT) % 3 == 0
    return fine_tune(tagger, features, labels), features


@pytest.mark.parametrize("label", [0, 1])
def test_one_answer_about_a_training_image_barely_affects_the_others(trained, label):
    tagger, features = trained
    answer = torch.tensor([[label, -1, -1]], dtype=torch.int8)
    answered = fine_tune(tagger, features[:1], answer)
    mean_shift = (answered.logits(features) - tagger.logits(features))[:, 0].mean()
    assert abs(mean_shift) < 0.5


def test_withdrawn_answer_restores_the_training_example(trained):
    tagger, features = trained
    answer = torch.tensor([[0, -1, -1]], dtype=torch.int8)
    answered = fine_tune(tagger, features[:1], answer)
    restored = remove_examples(answered.probe, features[:1], answer, is_withdrawal=True)
    assert len(ExampleRecord.from_probe(restored).examples) == IMAGE_COUNT
    for name in ("global", "local", "bias"):
        torch.testing.assert_close(restored.tensors[name], tagger.probe.tensors[name], atol=1e-3, rtol=0)
