"""Building taggers from class names with the Python API and `wordsight build`."""

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.backbones.features import Features
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.captions.templates import LANGUAGES
from pipeline_lib.cli.main import app
from pipeline_lib.methods.ridge import combine_view_scores
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.training import class_matching
from pipeline_lib.training.corpus import Captions
from pipeline_lib.vocabulary.reference_concepts import HYPONYMS, REFERENCE_CONCEPTS, get_hyponyms
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from wordsight import InputError, Tagger

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 2, 2, 3), np.uint8).repeat(20, 1).repeat(20, 2)


@pytest.fixture(scope="module")
def tagger(backbones):
    return Tagger.from_classes(["cat", "dog: any breed", "red car"], backbone=backbones["vit"])


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(IMAGES):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number:02}.png")
    (tmp_path / "classes.txt").write_text("cat\ndog: any breed\nred car\n")
    return tmp_path


def run_build(directory, backbone, *options):
    arguments = [
        "build",
        directory / "classes.txt",
        "-o",
        directory / "out",
        "--backbone",
        backbone,
        *options,
    ]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return Tagger.load(directory / "out")


def test_command_class_list_and_python_build_the_same_tagger(tagger, directory, backbones):
    expected = tagger.probabilities(IMAGES)
    for other in (
        run_build(directory, backbones["vit"]),
        Tagger.load(directory / "classes.txt", backbones["vit"]),
    ):
        assert other.classes == ["cat", "dog", "red car"] and other.identity == tagger.identity
        np.testing.assert_array_equal(other.probabilities(IMAGES), expected)


def test_build_adapts_fine_tunes_and_skips_unreadable_image(tagger, directory, backbones):
    adapted = run_build(directory, backbones["vit"], "--unlabelled", directory / "photos")
    assert adapted.identity != tagger.identity
    np.testing.assert_allclose(
        adapted.probabilities(IMAGES), tagger.adapt(directory / "photos").probabilities(IMAGES), atol=1e-4
    )
    (directory / "photos/00.png").write_text("not an image")
    rows = "".join(f"photos/{number:02}.png,{number % 2}\n" for number in range(len(IMAGES)))
    (directory / "labels.csv").write_text(f"path,cat\n{rows}")
    fine_tuned = run_build(directory, backbones["vit"], "--train", directory / "labels.csv")
    change = np.log(fine_tuned.probabilities(IMAGES[1:]) / tagger.probabilities(IMAGES[1:]))
    assert (
        fine_tuned.adaptation is None
        and change[::2, 0].mean() > change[1::2, 0].mean()
        and not change[:, 1:].any()
    )


def test_only_new_classes_are_encoded(tagger, backbones, monkeypatch):
    encoded, rows = [], TextEncoder.encode_rows
    monkeypatch.setattr(
        TextEncoder, "encode_rows", lambda self, texts: encoded.extend(texts) or rows(self, texts)
    )
    Tagger.from_classes(["red car", "dog: any breed", "cat"], backbone=backbones["vit"])
    assert encoded == []
    Tagger.from_classes(["cat", "okapi"], backbone=backbones["vit"])
    assert sorted(encoded) == sorted(template.format("okapi") for template in LANGUAGES["en"].templates)


@pytest.mark.parametrize("stored", [False, True])
def test_added_class_is_stored_and_leaves_other_classes_unchanged(tagger, tiny_tagger, tmp_path, stored):
    before = Tagger.load(tiny_tagger) if stored else tagger
    before.with_class("sunset").with_class("fog").save(tmp_path)
    after = Tagger.load(tmp_path)
    assert after.classes[3:] == ["sunset", "fog"] and after.heat_maps(IMAGES[0]).shape == (5, 56, 56)
    np.testing.assert_allclose(after.probabilities(IMAGES)[:, :3], before.probabilities(IMAGES), rtol=1e-5)
    with pytest.raises(InputError, match="same class"):
        after.with_class("Fog")


def test_groups_and_the_language_are_stored(backbones, tmp_path):
    Tagger.from_classes(["Hund", "Katze"], one_of=True, language="de-AT", backbone=backbones["vit"]).save(
        tmp_path
    )
    loaded = Tagger.load(tmp_path)
    assert loaded.vocabulary.language == "de-AT" and loaded.vocabulary.groups == {"all": [0, 1]}
    with pytest.raises(InputError, match="no language 'xx': choose from ar, "):
        Tagger.from_classes(["dog"], language="xx", backbone=backbones["vit"])


@pytest.mark.parametrize("file", ["ridge/weights.safetensors", "calibration.safetensors"])
def test_load_rejects_corrupt_weights(tagger, tmp_path, file):
    tagger.save(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-16] + b"\x01" * 16)
    with pytest.raises(InputError, match=f"{file} is corrupt"):
        Tagger.load(tmp_path)


def test_save_replaces_only_tagger_files(tagger, tmp_path):
    (tmp_path / "classes.json").write_text("user content")
    with pytest.raises(InputError, match=r"already has classes\.json"):
        tagger.save(tmp_path)
    (tmp_path / "classes.json").rename(tmp_path / "notes.txt")
    tagger.save(tmp_path)
    tagger.with_class("fog").save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "user content" and len(Tagger.load(tmp_path).classes) == 4


def test_each_tile_is_calibrated_as_a_separate_image(tagger):
    torch.manual_seed(0)
    pooled, patches = torch.randn(3, 5, 32), torch.randn(3, 5, 16, 32)
    per_view = torch.stack(
        [tagger.logits(Features.from_vectors(pooled[:, v], patches[:, v])) for v in range(5)], 1
    )
    expected = combine_view_scores(per_view.flatten(0, 1), 5, tagger.scorers[0].params.tile_weight)
    assert (expected != per_view[:, 0]).all()
    torch.testing.assert_close(
        tagger.logits(Features.from_views(pooled, patches)), expected, atol=1e-3, rtol=0
    )


def test_sentence_weights_include_similar_classes_but_not_siblings():
    classes = torch.tensor([[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]])  # the first two are siblings
    similarity = torch.tensor([[0.9, 0.6, 0.4], [0.1, 0.0, 0.2], [0.0, 0.25, 0.0]])
    weights = class_matching._compute_sentence_weights(
        similarity, classes, torch.tensor([1, 2]), torch.tensor([0, 1])
    )
    torch.testing.assert_close(weights, torch.tensor([[1, 0, 0.5], [0.5, 0, 0], [0, 1, 0]]))


def test_hypernym_matches_its_hyponyms(backbones):
    data = TrainingData(
        backbones["vit"], Vocabulary.from_names(["Cutlery", "fork"]), None, 0, get_cache_directory()
    )
    parent_indices, entries, _ = class_matching.find_hyponyms(
        data.reference_embeddings, data.class_embeddings.sentences
    )
    assert {REFERENCE_CONCEPTS[entry] for entry in entries[parent_indices == 0]} == {
        "fork",
        "knife",
        "spoon",
        "chopsticks",
    }
    assert {"farm animal", "goat"}.isdisjoint(get_hyponyms("plant")) and {"seating", "stool"} < set(
        get_hyponyms("furniture")
    )
    assert all(word not in get_hyponyms(word) for word in HYPONYMS)


def test_every_language_has_templates_and_the_same_words():
    assert len(LANGUAGES) > 10
    for templates, words in LANGUAGES.values():
        assert len(words) == 8 and all(template.count("{}") == 1 for template in templates)


def test_local_similarity_matches_softmax_pooling():
    torch.manual_seed(0)
    counts, vectors = torch.tensor([3, 1, 5]), torch.randn(4, 8)
    tokens = torch.randint(-127, 128, (9, 8), dtype=torch.int8)
    captions = Captions(torch.zeros(3, 8), torch.zeros(3, 4), tokens, counts)
    similarities = [
        torch.nn.functional.normalize(part.float()) @ vectors.T for part in tokens.split(counts.tolist())
    ]
    expected = torch.stack([((2 * s).softmax(0) * s).sum(0) for s in similarities])
    torch.testing.assert_close(captions.local_similarity(vectors, 2), expected, atol=0.03, rtol=0)
