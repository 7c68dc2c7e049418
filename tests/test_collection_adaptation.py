"""`tag`, `review` and `build` adapt a class list to a collection, and keep that adaptation stable."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from review_helpers import create_images, is_cat
from typer.testing import CliRunner

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.cli.main import app
from pipeline_lib.exporters import heat_map
from pipeline_lib.library import collection_adaptation, image_sample
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.predictor import Predictor
from pipeline_lib.photos.files import find_files
from pipeline_lib.review.server.session import ReviewSession
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.tagger import onnx_export
from pipeline_lib.tagger.identity import resolve_tagger_id
from wordsight import Review, Tagger

MIN_IMAGE_COUNT, SAMPLE_SIZE, LIBRARY_SIZE = 10, 16, 24


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(collection_adaptation, "MIN_ADAPTATION_IMAGES", MIN_IMAGE_COUNT)
    monkeypatch.setattr(image_sample, "MAX_ADAPTATION_IMAGES", SAMPLE_SIZE)
    Path("pets.txt").write_text("cat\ndog\nred car\n")
    create_images(Path("library"), LIBRARY_SIZE, seed=1)


@pytest.fixture
def run_tag(backbones, monkeypatch):
    """Return a function that runs `tag`, and returns the identity of the tagger that it used and stderr.

    With random weights no class is present, so different fits can give the same probabilities.
    """
    identities, predict_files = [], Predictor.predict_files

    def record_identity(predictor, files):
        identities.append(predictor.tagger.identity)
        return predict_files(predictor, files)

    def run_tag(*arguments, tagger="pets.txt", status=0):
        command = ["tag", tagger, *arguments, "--backbone", backbones["vit"]]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return identities.pop(), result.stderr

    monkeypatch.setattr(Predictor, "predict_files", record_identity)
    return run_tag


@pytest.fixture
def run_review(backbones):
    """Return a function that answers about cats in a review of the class list, and returns the session."""

    def run_review(directory, answer_count, **options):
        paths = ReviewPaths.from_tagger(Path("pets.txt"))
        session = ReviewSession(Tagger.load("pets.txt", backbones["vit"]), [directory], paths, **options)
        session.start()
        for path in session.review.photos[:answer_count]:
            session.review.answer(path, "cat", is_cat(path))
        session.save_tagger()
        return session

    return run_review


def test_tag_uses_the_fit_that_build_stores(run_tag, backbones):
    Path("library/broken.png").write_text("not an image")
    adapted, messages = run_tag("library", status=3)
    assert messages.count(f"adapted to {SAMPLE_SIZE} images") == 1 and messages.count("broken.png") == 1
    arguments = [
        "build",
        "pets.txt",
        "--unlabelled",
        "library",
        "-o",
        "built",
        "--backbone",
        backbones["vit"],
    ]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    stored, messages = run_tag("library", tagger="built", status=3)
    assert adapted == stored and "adapted" not in messages
    unadapted, messages = run_tag("library", "--no-adapt", status=3)
    assert adapted != unadapted and "adapted" not in messages


def test_sample_has_the_readable_images_with_the_lowest_hashes(tiny_tagger):
    paths = create_images(Path("large"), 5 * SAMPLE_SIZE, seed=2)
    expected = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)[:SAMPLE_SIZE]
    shutil.copytree("large", "large-copy")
    for number in range(SAMPLE_SIZE):
        Path(f"large/broken-{number}.png").write_text(str(number))
    file_encoder = FileEncoder(Tagger.load(tiny_tagger).encoder, Path("features"))
    files = list(find_files(["large", "large-copy"]))
    for ordered_files in (files, files[::-1]):
        sampler = image_sample.ImageSampler(file_encoder, ordered_files)
        assert sampler.encode_sample().keys == expected and sampler.errors
    assert file_encoder.encoded_count == SAMPLE_SIZE
    file_encoder.close()


def test_unreadable_images_and_copies_do_not_reach_the_minimum(run_tag):
    create_images(Path("small"), MIN_IMAGE_COUNT - 1, seed=2)
    shutil.copy("small/00.png", "small/copy.png")
    Path("small/broken.png").write_text("not an image")
    assert "adapted" not in run_tag("small", status=3)[1]
    assert not Path("data").exists()


@pytest.mark.parametrize("options", [["--no-cache"], ["--feature-cache", "features"]])
def test_each_image_is_encoded_once(run_tag, monkeypatch, options):
    images, stream = [], ImageEncoder.stream

    def record_images(sources):
        for source in sources:
            images.append(source)
            yield source

    monkeypatch.setattr(ImageEncoder, "stream", lambda self, sources: stream(self, record_images(sources)))
    _, messages = run_tag("library", *options)
    assert "adapted" in messages and f"{LIBRARY_SIZE} tagged ({LIBRARY_SIZE} encoded)" in messages
    assert len(images) == LIBRARY_SIZE
    assert Path("data").exists() == ("--no-cache" not in options)


def test_fit_is_reused_until_the_collection_has_grown(run_tag):
    expected, _ = run_tag("library")
    create_images(Path("library/new"), MIN_IMAGE_COUNT + 1, seed=2)
    grown, messages = run_tag("library")
    assert grown == expected and "as in an earlier run" in messages
    assert run_tag("library/new")[0] == grown
    assert run_tag("library/00.png", "--no-cache")[0] == expected

    create_images(Path("library/newer"), 4, seed=3)
    refitted, _ = run_tag("library")
    assert refitted != expected
    assert run_tag("library/00.png")[0] == refitted
    assert len(list(Path("data").rglob("images.npz"))) == 1


def test_libraries_keep_separate_fits_after_renaming(run_tag):
    expected, _ = run_tag("library")
    create_images(Path("other"), LIBRARY_SIZE, seed=2)
    shutil.copy("library/00.png", "other/shared.png")
    assert "as in an earlier run" not in run_tag("other")[1]
    Path("pets.txt").rename("renamed.txt")
    Path("library/01.png").rename("renamed.png")
    assert run_tag("renamed.png", tagger="renamed.txt")[0] == expected


def test_subdirectory_uses_the_fit_of_the_library_that_it_joined(run_tag):
    run_tag("library")
    create_images(Path("library/new"), MIN_IMAGE_COUNT, seed=2)
    run_tag("library/new")
    expected, _ = run_tag("library")
    assert run_tag("library/new")[0] == expected


@pytest.mark.parametrize(("noise", "is_reused"), [(1e-5, True), (0.1, False)])
def test_adaptation_is_reused_despite_rounding_in_the_text_embeddings(backbones, noise, is_reused):
    tagger = Tagger.from_classes("pets.txt", backbone=backbones["vit"])
    adapted = tagger.adapt(sorted(Path("library").iterdir()))
    (scorer,) = tagger.scorers
    noisy_scorer = replace(scorer, tensors=scorer.tensors | {"head": scorer.tensors["head"] + noise})
    copy = collection_adaptation.copy_adaptation(adapted, replace(tagger, scorers=[noisy_scorer]))
    assert (copy is not None and copy.identity == adapted.identity) == is_reused


def test_edited_list_is_fitted_to_the_stored_sample(run_tag):
    run_tag("library")
    Path("pets.txt").write_text("cat\ndog\nbird\n")
    shutil.copy("pets.txt", "copy.txt")
    assert run_tag("library/00.png")[0] == run_tag("library", tagger="copy.txt")[0]


@pytest.mark.parametrize("name", ["images.npz", "tagger.json"])
def test_corrupt_fit_is_replaced(run_tag, name):
    expected, _ = run_tag("library")
    (path,) = Path("data").rglob(name)
    path.write_bytes(path.read_bytes()[:50])
    assert run_tag("library")[0] == expected
    assert run_tag("library/00.png", "--no-cache")[0] == expected


def test_fit_is_stored_in_the_cache_without_a_data_directory(run_tag, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", os.devnull)
    expected, _ = run_tag("library")
    assert run_tag("library/00.png")[0] == expected
    assert (get_cache_directory() / "collections").is_dir()


def test_later_review_keeps_the_fit_and_the_learning(run_tag, run_review, backbones, monkeypatch):
    assert f"adapted to {SAMPLE_SIZE} images" in run_review("library", 4).adaptation_notice
    adapted, messages = run_tag("library", "--scores", "scores.csv")
    assert "as in an earlier run" in messages and "pets-taught is fine-tuned" in messages
    first_row = Path("scores.csv").read_text().splitlines()[1].split(",")
    assert float(first_row[1]) == is_cat(first_row[0])
    taught = Tagger.load("pets-taught")
    assert taught.id == resolve_tagger_id(Path("pets.txt"))
    assert replace(taught, probe=None).identity == adapted

    images = create_images(Path("other"), LIBRARY_SIZE, seed=2)
    shutil.rmtree("library")
    shutil.rmtree("data")
    expected = taught.probabilities(images)
    continued = Review(
        Tagger.load("pets.txt", backbones["vit"]), "other", "pets-answers.csv", previous=taught
    )
    for review in (run_review("other", 0).review, continued):
        assert replace(review.tagger, probe=None).identity == adapted
        np.testing.assert_allclose(review.tagger.probabilities(images), expected, atol=5e-3)


def test_review_of_edited_list_keeps_the_collection_of_its_answers(run_tag, run_review):
    run_review("library", 4)
    Path("pets.txt").write_text("cat\ndog\nred car\nbird\n")
    create_images(Path("other"), LIBRARY_SIZE, seed=2)
    session = run_review("other", 0)
    assert "the same images as" in session.adaptation_notice
    assert replace(session.review.tagger, probe=None).identity == run_tag("library")[0]


def test_unadapted_review_stays_unadapted(run_review):
    assert run_review("library", 4, adapt=False).review.tagger.adaptation is None
    assert run_review("library", 0).review.tagger.adaptation is None


def test_review_of_built_in_list_with_added_class_keeps_the_fit(backbones):
    paths = ReviewPaths.from_tagger(Path("starter"))
    tagger = Tagger.load("starter", backbones["vit"])
    first = ReviewSession(tagger, ["library"], paths)
    first.start()
    first.review.answer("library/00.png", first.add_class("purple lorry"), True)
    first.save_tagger()
    shutil.rmtree("data")
    second = ReviewSession(tagger, ["library/01.png"], paths)
    second.start()
    assert second.review.tagger.adaptation
    assert (
        replace(second.review.tagger, probe=None).identity
        == replace(first.review.tagger, probe=None).identity
    )


def test_explain_uses_the_fit_and_the_answers_of_tag(run_tag, run_review, backbones, monkeypatch):
    run_review("library", 1)
    expected_identity, _ = run_tag("library")
    identities, titles, heat_maps = [], [], Tagger.heat_maps

    def record_identity(tagger, image):
        identities.append(tagger.identity)
        return heat_maps(tagger, image)

    monkeypatch.setattr(Tagger, "heat_maps", record_identity)
    monkeypatch.setattr(heat_map, "draw_heat_maps", lambda *arguments: titles.extend(arguments[2]))
    command = ["explain", "pets.txt", "library/00.png", "--class", "cat", "--backbone", backbones["vit"]]
    for options in ([], ["--no-adapt"]):
        result = CliRunner().invoke(app, command + options, catch_exceptions=False)
        assert "`wordsight explain" in result.stderr
    assert identities[0] == expected_identity != identities[1]
    assert titles == [f"cat {int(is_cat('library/00.png')):.0%} (answered)"] * 2


def test_export_of_class_list_reports_what_it_omits(run_review, backbones, monkeypatch):
    monkeypatch.setattr(onnx_export, "export_onnx", lambda *_, **__: None)
    command = ["export", "pets.txt", "model.onnx", "--backbone", backbones["vit"]]
    assert "adapted" not in CliRunner().invoke(app, command, catch_exceptions=False).stderr
    run_review("library", 1)
    messages = CliRunner().invoke(app, command, catch_exceptions=False).stderr
    assert "not adapted" in messages and "pets-taught is fine-tuned" in messages


@pytest.mark.parametrize(("name", "new_name"), [("pets.txt", "animals.txt"), ("pets", "animals")])
def test_renamed_tagger_keeps_its_answers_but_a_copy_has_none(backbones, name, new_name):
    def answer_no(source, class_name):
        paths = ReviewPaths.from_tagger(Path(source))
        session = ReviewSession(Tagger.load(source, backbones["vit"]), ["library/00.png"], paths)
        session.start()
        session.review.answer("library/00.png", class_name, False)
        return session.save_tagger().name

    def load_answers(source):
        return Tagger.load(source, backbones["vit"]).load_answers().get("library/00.png")

    if name == "pets":
        Tagger.from_classes("pets.txt", backbone=backbones["vit"]).save(name)
    answer_no(name, "cat")
    assert load_answers(Path(name).copy(f"copy-of-{name}")) == {}
    Path(name).rename(new_name)
    assert load_answers(new_name) == {0: False}
    assert answer_no(new_name, "dog") == answer_no("pets-taught", "red car") == "pets-taught"
    assert load_answers(new_name) == {0: False, 1: False, 2: False}
    assert load_answers(f"copy-of-{name}") == {}


def test_search_for_negated_class_finds_the_images_that_its_tag_gets(run_review):
    review = run_review("library", 12).review
    paths, match_count = review.search("no cat", top=LIBRARY_SIZE)
    name = review.add_class("no cat")
    tagged_paths = review.find_tagged_images(name)
    expected = {
        image.photo
        for image in review.browse(name)
        if image.answer or (image.answer is None and image.photo in tagged_paths)
    }
    assert set(paths[:match_count]) == expected and 0 < match_count < LIBRARY_SIZE
