"""`wordsight evaluate` and `wordsight.evaluate`, checked against scikit-learn and against `tag`."""

import csv
import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import (
    average_precision_score,
    confusion_matrix,
    multilabel_confusion_matrix,
    precision_recall_fscore_support,
)
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.library import collection_adaptation
from pipeline_lib.library.building import build_tagger_from_paths
from pipeline_lib.tagger import tagger as tagger_module
from wordsight import InputError, Tagger, evaluate

CLASSES = ["cat", "dog", "red car"]
IMAGE_COUNT = 40
PATHS = [f"images/{index}.png" for index in range(IMAGE_COUNT)]
LABELS = (np.random.default_rng(0).random((IMAGE_COUNT, len(CLASSES))) < 0.4).astype(int)


def write_labels(path, labels=LABELS, paths=PATHS, classes=CLASSES):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        rows = ([image_path, *row] for image_path, row in zip(paths, labels, strict=True))
        csv.writer(file).writerows([["path", *classes], *rows])


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def get_class_metrics(document, key):
    return [document["classes"][name][key] for name in CLASSES]


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for seed, path in enumerate(PATHS):
        pixels = np.random.default_rng(seed).integers(0, 256, (1, 2, 3), np.uint8)
        Image.fromarray(pixels).resize((32, 24)).save(path)
    write_labels("labels.csv")


@pytest.fixture
def class_list(backbones, monkeypatch):
    """A class list whose tagger is built on a tiny backbone."""
    encoder = tagger_module.encoder_of("fast", backbones["vit"])
    monkeypatch.setattr(tagger_module, "encoder_of", lambda *_: encoder)
    Path("classes.txt").write_text("\n".join(CLASSES))
    return Path("classes.txt")


def test_json_matches_scikit_learn(tiny_tagger):
    original_labels = Path("labels.csv").read_bytes()
    result = run_command("evaluate", tiny_tagger, "labels.csv", "--json")
    document = json.loads(result.stdout)
    probabilities = Tagger.load(tiny_tagger).probabilities(PATHS)
    precision, recall, f1, positives = precision_recall_fscore_support(
        LABELS, probabilities >= 0.5, average=None
    )
    ap = average_precision_score(LABELS, probabilities, average=None)

    for key, expected in {"ap": ap, "precision": precision, "recall": recall, "f1": f1}.items():
        assert get_class_metrics(document, key) == pytest.approx(100 * expected, abs=0.006)
        for summary in document["classes"].values():
            assert summary[f"{key}_low"] < summary[key] <= summary[f"{key}_high"]
    assert [document["map"], document["macro_f1"]] == pytest.approx(
        [100 * ap.mean(), 100 * f1.mean()], abs=0.006
    )
    assert get_class_metrics(document, "positives") == positives.tolist()
    assert get_class_metrics(document, "threshold") == [0.5] * 3
    cat = document["classes"]["cat"]
    low, high = binomtest(cat["true_positives"], cat["positives"]).proportion_ci()
    assert [cat["recall_low"], cat["recall_high"]] == pytest.approx([100 * low, 100 * high], abs=0.006)
    assert list(document["classes"]) == [CLASSES[index] for index in ap.argsort()]
    assert (document["data"]["training_images"], document["groups"], result.exit_code) == (0, {}, 0)
    assert evaluate(Tagger.load(tiny_tagger), "labels.csv") == document
    assert Path("labels.csv").read_bytes() == original_labels


def test_unknown_labels_and_unreadable_images_are_excluded(tiny_tagger):
    labels = LABELS.astype(object)
    labels[:10, 0], labels[:, 2] = "", 0
    write_labels("labels.csv", labels)
    Path(PATHS[20]).write_bytes(b"not an image")
    rows = [row for row in range(10, IMAGE_COUNT) if row != 20]
    probabilities = Tagger.load(tiny_tagger).probabilities([PATHS[row] for row in rows])
    expected_ap = 100 * average_precision_score(LABELS[rows, 0], probabilities[:, 0])

    document = evaluate(tiny_tagger, "labels.csv")
    assert document["classes"]["cat"]["ap"] == pytest.approx(expected_ap, abs=0.006)
    assert (document["data"]["images"], document["data"]["unreadable_images"]) == (IMAGE_COUNT - 1, 1)
    last_name, last_summary = list(document["classes"].items())[-1]
    assert (last_name, last_summary["positives"], last_summary["f1"]) == ("red car", 0, None)

    result = run_command("evaluate", tiny_tagger, "labels.csv")
    lines = result.stdout.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == list(document["classes"])[:2]
    assert f"{expected_ap:.1f} (" in result.stdout
    assert lines[-1].endswith("lack a positive or a negative image: 'red car'")
    assert result.exit_code == 3


def test_stored_thresholds_select_the_tags(tiny_tagger):
    replace(Tagger.load(tiny_tagger), thresholds={"cat": 0.3, "dog": 0.7}).save("calibrated")
    is_tagged = [[name in tags for name in CLASSES] for tags in Tagger.load("calibrated").tag_all(PATHS)]
    expected_f1 = precision_recall_fscore_support(LABELS, is_tagged, average=None)[2]
    document = evaluate("calibrated", "labels.csv")
    assert get_class_metrics(document, "threshold") == [0.3, 0.7, 0.5]
    assert get_class_metrics(document, "f1") == pytest.approx(100 * expected_f1, abs=0.006)


def test_split_selects_the_images(tiny_tagger):
    for split, rows in {"train": slice(0, 25), "test": slice(25, None)}.items():
        shutil.copytree("images", f"set/{split}/images")
        write_labels(f"set/{split}/labels.csv", LABELS[rows], PATHS[rows])
    assert evaluate(tiny_tagger, "set")["data"]["images"] == 15
    assert evaluate(tiny_tagger, "set", split="train")["data"]["images"] == 25


def test_training_images_are_recognized_by_content(class_list, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline_lib"), "propagate", True)
    tagger = Tagger.load(class_list)
    write_labels("train.csv", LABELS[:15], PATHS[:15])
    build_tagger_from_paths(tagger.vocabulary, tagger.encoder, train_path=Path("train.csv")).save("trained")
    Path("images").rename("renamed")
    renamed_paths = [path.replace("images", "renamed") for path in PATHS]
    write_labels("overlapping.csv", LABELS[10:], renamed_paths[10:])
    write_labels("held-out.csv", LABELS[15:], renamed_paths[15:])

    assert evaluate("trained", "held-out.csv", output_directory="report")["data"]["training_images"] == 0
    assert "trained on" not in caplog.text + Path("report/report.html").read_text("utf-8")
    assert evaluate("trained", "overlapping.csv", output_directory="report")["data"]["training_images"] == 5
    for text in (caplog.text, Path("report/report.html").read_text("utf-8")):
        assert "trained on 5 of these 30 images" in text
    assert "trained on 5 of" in run_command("evaluate", "trained", "overlapping.csv").stdout


def test_class_list_is_measured_as_tag_would_adapt_it(class_list, monkeypatch):
    monkeypatch.setattr(collection_adaptation, "MIN_ADAPTATION_IMAGES", IMAGE_COUNT)
    errors = []
    for options in ([], ["--no-adapt"]):
        document = json.loads(run_command("evaluate", class_list, "labels.csv", "--json", *options).stdout)
        run_command("tag", class_list, *PATHS, "--scores", "scores.csv", *options)
        probabilities = np.loadtxt("scores.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
        ap = average_precision_score(LABELS, probabilities, average=None)
        assert get_class_metrics(document, "ap") == pytest.approx(100 * ap, abs=0.006)
        errors.append(document["calibration_error"])
    assert errors[0] != errors[1]


def test_report_has_confusion_matrices_whose_rows_add_up(tiny_tagger, browser):
    true_classes = np.arange(IMAGE_COUNT) % 3
    labels = np.eye(3, dtype=int)[true_classes]
    write_labels("<b>.csv", labels)
    Path("report").mkdir()
    Path("report/report.html").write_text("the user's page")
    run_command("evaluate", tiny_tagger, "<b>.csv", "-o", "report")
    assert [path.read_text() for path in Path("report").glob("*backup*")] == ["the user's page"]

    page = browser.new_page()
    page.goto(Path("report/report.html").absolute().as_uri())

    def read_table(selector):
        cells = page.locator(f"{selector} tbody td").all_text_contents()
        return np.array([int(cell or 0) for cell in cells]).reshape(3, -1)

    probabilities = Tagger.load(tiny_tagger).probabilities(PATHS)
    matrix = read_table(".matrix")
    assert matrix[:, :-1].tolist() == confusion_matrix(true_classes, probabilities.argmax(axis=1)).tolist()
    assert matrix[:, -1].tolist() == labels.sum(axis=0).tolist()
    order = list(map(CLASSES.index, page.locator("#binary-confusion tbody th").all_text_contents()))
    expected = multilabel_confusion_matrix(labels, probabilities >= 0.5).reshape(3, 4)[order, ::-1]
    assert read_table("#binary-confusion").tolist() == [[*row, IMAGE_COUNT] for row in expected.tolist()]
    assert page.text_content("#confusion h3").startswith("Confusion matrix")
    assert page.text_content("#subject").endswith("labels: <b>.csv")
    assert page.locator("#curves path").count() == 3
    assert page.locator("#false-negatives img").first.evaluate("image => image.naturalWidth") == 32


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("missing.csv", {}, "missing.csv does not exist"),
        ("labels.csv", {"split": "val"}, "has no split 'val'"),
        ("labels.csv", {"output_directory": "labels.csv"}, "labels.csv is a file"),
        ("other-classes.csv", {}, "none named after one of the classes"),
        ("all-negative.csv", {}, "no class has both a positive and a negative"),
    ],
)
def test_invalid_input_is_rejected(tiny_tagger, labels, options, message):
    write_labels("other-classes.csv", classes=["x", "y", "z"])
    write_labels("all-negative.csv", 0 * LABELS)
    with pytest.raises(InputError, match=message):
        evaluate(tiny_tagger, labels, **options)


def test_threshold_near_one_is_not_shown_as_one(tiny_tagger):
    replace(Tagger.load(tiny_tagger), thresholds={"cat": 0.9997, "dog": 0.73088}).save("calibrated")
    table = run_command("evaluate", "calibrated", "labels.csv", "-o", "report").stdout
    assert " 0.9997\n" in table and " 0.731\n" in table
    assert "<td>0.9997</td>" in Path("report/report.html").read_text("utf-8")
