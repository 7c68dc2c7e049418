"""`wordsight calibrate`, and the commands that obey a tagger's thresholds."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from review_helpers import create_images, is_cat
from typer.testing import CliRunner

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.backbones.features import Features
from pipeline_lib.cli.main import app
from pipeline_lib.review.output import save_fine_tuned_tagger
from pipeline_lib.tagger.cross_fitting import FOLD_COUNT, assign_folds, cross_fit_probabilities
from pipeline_lib.tagger.fine_tuning import fine_tune
from wordsight import InputError, Review, Tagger, calibrate

IMAGE_COUNT = 60


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_labels(images, labels):
    with Path("labels.csv").open("w", newline="") as file:
        rows = ([image, *row] for image, row in zip(images, labels, strict=True))
        csv.writer(file).writerows([["path", "cat", "dog", "red car"], *rows])


@pytest.fixture
def images(tiny_tagger, tmp_path, monkeypatch):
    """Images whose "cat" is learnable, whose "dog" is random, and which have no "red car"."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_tagger, "pets")
    paths = create_images(Path("images"), IMAGE_COUNT)
    write_labels(paths, [[int(is_cat(path)), int(row % 6 == 0), 0] for row, path in enumerate(paths)])
    return paths


def test_command_stores_thresholds_that_tag_and_python_obey(images):
    original_labels = Path("labels.csv").read_bytes()
    result = run_command("calibrate", "pets", "labels.csv", "--precision", 0.9, "-o", "out")
    assert result.exit_code == 0 and Path("labels.csv").read_bytes() == original_labels
    assert "cannot reach 90% precision at any threshold: 'dog'\n" in result.stdout
    assert "lack a positive or a negative image: 'red car'\n" in result.stdout
    tagger = Tagger.load("out")
    assert tagger.id == Tagger.load("pets").id and list(tagger.thresholds) == tagger.classes

    run_command("tag", "out", "images", "-o", "tags.csv")
    is_tagged = tagger.probabilities(images) >= list(tagger.thresholds.values())
    expected = [set(np.array(tagger.classes)[row]) for row in is_tagged]
    assert [set(tags) for tags in tagger.tag_all(images)] == expected
    assert {(Path(row["path"]).name, row["tag"]) for row in read_rows("tags.csv") if row["tag"]} == {
        (image.name, name) for image, names in zip(images, expected, strict=True) for name in names
    }


def test_calibrating_again_on_the_same_labels_changes_nothing(images):
    first = calibrate("pets", "labels.csv", recall=0.8, output_directory="out")
    second = calibrate("out", "labels.csv", recall=0.8, output_directory="out")
    assert first.overall.recall >= 0.8 and second.overall == first.overall
    np.testing.assert_allclose(
        second.tagger.probabilities(images), first.tagger.probabilities(images), atol=0.01
    )


def test_user_thresholds_override_only_the_classes_that_they_name(images):
    tagger = replace(Tagger.load("pets"), thresholds={"cat": 1.0, "dog": 0.0, "red car": 1.0})
    assert set(tagger.tag(images[0])) == {"dog"}
    assert set(tagger.tag(images[0], {"cat": 0})) == {"cat", "dog"}
    assert tagger.tag(images[0], 1) == {}


def test_threshold_of_an_unknown_class_is_rejected(images):
    manifest = Path("pets/tagger.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"thresholds": {"cow": 0.3}}))
    with pytest.raises(InputError, match="threshold for unknown class 'cow'"):
        Tagger.load("pets")


def test_later_review_keeps_the_answers_the_labels_and_the_thresholds(images):
    first_review = Review(Tagger.load("pets"), images, labels="answers.csv")
    first_review.answer(images[0], "cat", is_cat(images[0]))
    calibrated = calibrate(first_review.tagger, "labels.csv", precision=0.9).tagger
    assert calibrated.load_answers().get(images[0]) == {0: is_cat(images[0])}

    second_review = Review(calibrated, images, labels="answers.csv")
    second_review.answer(images[1], "dog", False)
    assert second_review.tagger.thresholds == calibrated.thresholds
    expected = calibrated.probabilities(images)[:, 0]
    np.testing.assert_allclose(second_review.tagger.probabilities(images)[:, 0], expected, atol=0.1)


def test_review_shows_the_tags_at_the_stored_thresholds(images):
    tagger = replace(Tagger.load("pets"), thresholds={"cat": 0.0})
    assert len(Review(tagger, images[:8], labels="answers.csv").find_tagged_images("cat")) == 8


def test_output_never_replaces_a_reviewed_tagger(images):
    review = Review(Tagger.load("pets"), images[:4], labels="pets-answers.csv")
    review.answer(images[0], "cat", True)
    save_fine_tuned_tagger(review.tagger, ReviewPaths.from_tagger(Path("pets")))
    review.tagger.save("copy")
    for directory, message in (("pets-taught", "output of a review"), ("copy", "fine-tuned on 1 answers")):
        with pytest.raises(InputError, match=message):
            calibrate("pets", "labels.csv", output_directory=directory)


def test_earlier_calibration_is_replaced_only_if_its_answers_are_retained(images):
    review = Review(Tagger.load("pets"), images[:4], labels="pets-answers.csv")
    review.answer(images[0], "cat", True)
    save_fine_tuned_tagger(review.tagger, ReviewPaths.from_tagger(Path("pets")))
    replace(review.tagger, thresholds={"cat": 0.7}).save("out")
    with pytest.raises(InputError, match="out was fine-tuned on 1 answers"):
        calibrate("pets", "labels.csv", output_directory="out")
    calibrate("pets-taught", "labels.csv", output_directory="out")
    assert Tagger.load("out").load_answers().get(images[0]) == {0: True}


def test_build_never_replaces_a_calibrated_tagger(images):
    replace(Tagger.load("pets"), thresholds={"cat": 0.7}).save("out")
    with pytest.raises(InputError, match="out has calibrated thresholds"):
        run_command("build", "classes.txt", "-o", "out")
    assert Tagger.load("out").thresholds == {"cat": 0.7}


def test_evaluate_names_the_reviewed_tagger(images):
    review = Review(Tagger.load("pets"), images[:4], labels="pets-answers.csv")
    review.answer(images[0], "cat", True)
    save_fine_tuned_tagger(review.tagger, ReviewPaths.from_tagger(Path("pets")))
    assert "pets-taught is fine-tuned on your answers" in run_command("evaluate", "pets", "labels.csv").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": 90}, "precision must be a number above 0 and below 1, such as 0.9, not 90"),
        ({"recall": float("nan")}, "recall must be a number"),
        ({"precision": 0.9, "recall": 0.9}, "exclude each other"),
        ({"output_directory": "labels.csv"}, "labels.csv is a file"),
        ({"output_directory": "labels.csv/out"}, "labels.csv is a file"),
    ],
)
def test_invalid_argument_is_rejected(images, options, message):
    with pytest.raises(InputError, match=message):
        calibrate("pets", "labels.csv", **options)


def test_tagger_is_not_saved_into_the_dataset(images):
    with pytest.raises(InputError, match="is the dataset"):
        calibrate("pets", ".", output_directory=Path.cwd())


def test_labels_without_negatives_are_rejected(images):
    write_labels(images, [[1, 1, 1]] * IMAGE_COUNT)
    with pytest.raises(InputError, match="no class has both a positive and a negative image"):
        calibrate("pets", "labels.csv", output_directory="out")
    assert not Path("out").exists()


def test_uncertain_list_has_the_doubtful_decisions_in_order(images):
    replace(Tagger.load("pets"), thresholds={"cat": 0.8, "dog": 0.2}).save("out")
    run_command("tag", "out", "images", "--uncertain", "uncertain.csv")
    probabilities = Tagger.load("out").probabilities(images)
    is_uncertain = (probabilities >= [0.25, 0.2, 0.25]) & (probabilities < [0.8, 0.75, 0.75])
    rows = read_rows("uncertain.csv")
    assert rows and {(Path(row["path"]).name, row["class"]) for row in rows} == {
        (images[row].name, ["cat", "dog", "red car"][index]) for row, index in np.argwhere(is_uncertain)
    }
    assert np.diff([abs(float(row["probability"]) - 0.5) for row in rows]).min() > -1e-5


@pytest.mark.parametrize("is_pretrained", [False, True])
@pytest.mark.parametrize("one_of", [False, True])
def test_label_affects_neither_its_own_image_nor_a_copy(images, one_of, is_pretrained):
    tagger = Tagger.load("pets")
    tagger = replace(tagger, vocabulary=tagger.vocabulary.with_options(one_of=one_of))
    features = Features.concat(tagger.encoder.encode_images([*images[:20], images[0]]))
    results = []
    for label in (0, -1):  # neither changes the stratification
        labels = torch.eye(3, dtype=torch.int8)[torch.arange(21) % 3]
        labels[[0, 20]] = label
        start = fine_tune(tagger, features, labels) if is_pretrained else tagger
        results.append(cross_fit_probabilities(start, features, labels))
    np.testing.assert_allclose(results[0][[0, 20]], results[1][[0, 20]], atol=2e-3)
    assert abs(results[0] - results[1]).max() > 0.02


def test_folds_share_the_positives_of_a_rare_class():
    labels = np.zeros((100, 2), np.int8)
    labels[::2, 0], labels[:FOLD_COUNT, 1] = 1, 1
    assert sorted(assign_folds(labels, np.arange(100))[:FOLD_COUNT]) == list(range(FOLD_COUNT))
