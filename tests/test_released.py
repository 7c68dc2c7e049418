"""Files that released versions stored still load, and give the same results."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from released import VERSION_1_DIRECTORY, VERSION_2_DIRECTORY, create_backbone, create_images
from typer.testing import CliRunner

from pipeline_lib.backbones.features import Features
from pipeline_lib.cli.main import app
from pipeline_lib.llm.chat import LlmParams, Request, Response, Task
from pipeline_lib.llm.client import request_completions
from pipeline_lib.store.shards import Shards
from pipeline_lib.tagger.identity import resolve_tagger_id
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.image_shards import iter_feature_batches

VERSION_1_PROBABILITIES = json.loads((VERSION_1_DIRECTORY / "taggers/probabilities.json").read_bytes())


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setenv("WORDSIGHT_PRECISION", "fp32")


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return create_backbone(tmp_path_factory.mktemp("released") / "backbone")


@pytest.mark.parametrize("name", VERSION_1_PROBABILITIES)
def test_version_1_tagger_gives_same_probabilities_and_can_be_saved_again(name, backbone, tmp_path):
    images = create_images(tmp_path / "photos")
    tagger = Tagger.load(VERSION_1_DIRECTORY / "taggers" / name, backbone=backbone)
    assert list(tagger.classes) == ["animal" if name == "parents" else "kettle", "goat", "wet road"]
    rtol = 0.1 if name == "best" else 0.05  # version 1 cropped its tiles differently
    np.testing.assert_allclose(
        tagger.probabilities(images), VERSION_1_PROBABILITIES[name], rtol=rtol, atol=2e-5
    )
    tagger.save(tmp_path / "again")
    reloaded = Tagger.load(tmp_path / "again", backbone=backbone)
    np.testing.assert_allclose(
        reloaded.probabilities(images), VERSION_1_PROBABILITIES[name], rtol=rtol, atol=2e-5
    )


def test_version_1_shards_match_the_current_encoder(backbone, tmp_path):
    encoder = Tagger.load(VERSION_1_DIRECTORY / "taggers/plain", backbone=backbone).encoder
    stored = Features.concat(
        list(iter_feature_batches(Shards(VERSION_1_DIRECTORY / "shards/train", encoder.checksum)))
    )
    encoded = Features.concat(list(encoder.encode_images(create_images(tmp_path / "photos"))))
    torch.testing.assert_close(stored.pooled, encoded.pooled, atol=0.01, rtol=0)
    torch.testing.assert_close(stored.regions, encoded.regions, atol=0.03, rtol=0)
    texts = Shards(VERSION_1_DIRECTORY / "shards/texts", encoder.checksum)
    assert len(Corpus(texts, 3)) == len(texts) > 9


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A copy of version_2, as the current directory."""
    directory = shutil.copytree(VERSION_2_DIRECTORY, tmp_path / "work")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return directory


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_certain_tags(tagger_source, backbone):
    """Return the tags that only an answer can give, by image file name."""
    output = run_command("tag", tagger_source, "photos", "--backbone", backbone, "--threshold", 1)
    rows = csv.DictReader(output.splitlines())
    return {(Path(row["path"]).name, row["tag"]) for row in rows if row["tag"]}


@pytest.mark.parametrize("name", ["pets", "pets-taught", "list-taught"])
def test_version_2_tagger_gives_same_probabilities_and_can_be_saved_again(name, backbone, working_directory):
    expected = json.loads(Path("probabilities.json").read_bytes())[name]
    images = sorted(Path("photos").glob("*.png"))
    tagger = Tagger.load(name, backbone=backbone)
    tagger.save(name)
    for loaded in (tagger, Tagger.load(name, backbone=backbone)):
        np.testing.assert_allclose(loaded.probabilities(images), expected, rtol=0.05, atol=2e-5)
        assert loaded.id == tagger.id


def test_version_2_fine_tuned_tagger_has_the_id_of_its_origin(working_directory):
    assert resolve_tagger_id(Path("pets-taught")) == resolve_tagger_id(Path("pets"))
    assert resolve_tagger_id(Path("list-taught")) == resolve_tagger_id(Path("list.txt"))
    assert resolve_tagger_id(Path("list-taught")) != resolve_tagger_id(Path("pets"))
    assert resolve_tagger_id(Path("pets-taught").rename("../moved")) == resolve_tagger_id(Path("pets"))


def test_version_2_answers_follow_a_renamed_image(backbone, working_directory):
    Path("photos/03.png").rename("photos/renamed.png")
    expected = {("00.png", "goat"), ("02.png", "goat"), ("renamed.png", "kettle")}
    assert read_certain_tags("pets", backbone) == expected


def test_version_2_fine_tuned_tagger_applies_its_answers_without_the_table(backbone, working_directory):
    Path("pets-answers.csv").unlink()
    Path(".pets-answers.csv.checksums").unlink()
    expected = {("00.png", "goat"), ("02.png", "goat"), ("03.png", "kettle"), ("04.png", "red bus")}
    assert read_certain_tags("pets-taught", backbone) == expected


def test_untag_removes_version_2_keywords_and_keeps_the_users(working_directory):
    run_command("untag", "photos")
    assert not Path("photos/00.png.xmp").exists()
    sidecar = Path("photos/02.png.xmp").read_text("utf-8")
    assert "goat" not in sidecar
    assert "harbour" in sidecar and 'Rating="4"' in sidecar


def test_version_2_project_upgrades_to_a_new_project(working_directory, monkeypatch):
    shutil.unpack_archive("project.zip", "old")
    run_command("init", "new", "--classes", "list.txt")
    monkeypatch.chdir("old")
    run_command("upgrade")
    for name in ("params.yaml", "dvc.yaml"):
        assert yaml.safe_load(Path(name).read_bytes()) == yaml.safe_load(Path("../new", name).read_bytes())
    assert Path("data/classes.txt").read_text("utf-8") == "kettle\ngoat\nwet road\n"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"backend": "local", "model": "local-model"}, "A goat grazes."),
        (
            {"backend": "openai", "model": "remote-model", "base_url": "http://127.0.0.1:9/v1"},
            "A goat climbs.",
        ),
    ],
)
def test_version_2_responses_are_found_under_the_same_key(settings, expected, working_directory, monkeypatch):
    monkeypatch.setattr("pipeline_lib.llm.client._open_backend", lambda _: pytest.fail("cache miss"))
    examples = [["cat", "A cat sleeps."]]
    task = Task("Write one caption.", "Objects: {}", examples, 20, temperature=0.5, one_sentence=True)
    responses = request_completions(LlmParams(**settings), task, [Request("goat", 3)], Path("replies"))
    assert responses == [Response(expected, prompt_tokens=12, completion_tokens=5)]


def test_version_2_shards_match_the_current_encoder(backbone, working_directory):
    encoder = Tagger.load("pets", backbone=backbone).encoder
    stored = Features.concat(list(iter_feature_batches(Shards(Path("shards/train"), encoder.checksum))))
    encoded = Features.concat(list(encoder.encode_images(sorted(Path("photos").glob("*.png")))))
    torch.testing.assert_close(stored.pooled, encoded.pooled, atol=0.01, rtol=0)
    torch.testing.assert_close(stored.regions, encoded.regions, atol=0.03, rtol=0)
