"""`wordsight check`: label errors, duplicates, its question list, and the corrected labels."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from review_helpers import create_images, is_cat, read_cells, replace_classes
from scipy.special import expit
from skimage import data
from typer.testing import CliRunner

from pipeline_lib.annotations.question_list import ListedQuestion, read_question_list
from pipeline_lib.cli.main import app
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.evaluation.label_errors import compute_error_scores
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary
from wordsight import InputError, Review, Tagger, check

FORMULA = "=1+1"


def create_vocabulary(class_count):
    return Vocabulary.from_names([f"class {index}" for index in range(class_count)])


def score_labels(vocabulary, probabilities, labels):
    """Score with embeddings that carry no information."""
    embeddings = torch.randn(len(labels), 64, generator=torch.Generator().manual_seed(0))
    return compute_error_scores(vocabulary, embeddings, probabilities, labels)


def simulate_probabilities(labels, separation, generator):
    """Return calibrated probabilities, for scores with unit variance whose means differ by `separation`."""
    scores = generator.normal(separation * (labels - 0.5))
    return expit(separation * scores + np.log(labels.mean() / (1 - labels.mean())))


def list_top_cells(scores, count):
    rows, indices = np.unravel_index(np.argsort(-scores, axis=None)[:count], scores.shape)
    return set(zip(rows.tolist(), indices.tolist(), strict=True))


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_labels(path, images, flipped_images=()):
    lines = [f"{image},{int(is_cat(image) != (image in flipped_images))},0\n" for image in images]
    path.write_text("".join([f"path,cat,{FORMULA}\n", *lines]))
    return path


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return create_images(tmp_path_factory.mktemp("images"), 24)


@pytest.fixture
def tagger_path(tiny_tagger, tmp_path):
    replace_classes(Tagger.load(tiny_tagger), "cat", FORMULA, "red car").save(tmp_path / "pets")
    return tmp_path / "pets"


def test_label_counts_reveal_errors_that_the_probabilities_do_not():
    true_labels = np.eye(5, dtype=np.int8)[np.arange(300) % 5]
    probabilities = simulate_probabilities(true_labels, 2.5, np.random.default_rng(0))
    probabilities[:2] = [[0.6, 0.3, 0.1, 0.1, 0.1], [0.1, 0.6, 0.3, 0.1, 0.1]]
    labels = true_labels.copy()
    labels[0, 0], labels[1, 2] = 0, 1
    scores = score_labels(create_vocabulary(5), probabilities, labels)
    assert list_top_cells(scores, 2) == {(0, 0), (1, 2)}
    assert list_top_cells(np.abs(labels - probabilities), 20).isdisjoint({(0, 0), (1, 2)})


def test_similar_images_reveal_an_error_that_the_probabilities_do_not():
    clusters = np.arange(200) % 10
    labels = (clusters[:, None] < 5).astype(np.int8)
    labels[7] = 1
    scores = compute_error_scores(
        create_vocabulary(1), torch.eye(10)[clusters], np.full((200, 1), 0.5), labels
    )
    assert list_top_cells(scores, 1) == {(7, 0)}


def test_a_swap_is_found_although_its_label_count_is_usual():
    labels = np.eye(5, dtype=np.int8)[np.arange(300) % 5]
    probabilities = simulate_probabilities(labels, 4, np.random.default_rng(0))
    labels[0] = [0, 1, 0, 0, 0]
    probabilities[0] = [0.99, 0.01, 0.01, 0.01, 0.01]
    assert list_top_cells(score_labels(create_vocabulary(5), probabilities, labels), 2) == {
        (0, 0),
        (0, 1),
    }


def test_each_of_several_errors_in_one_image_is_found_despite_the_hierarchy():
    generator = np.random.default_rng(0)
    labels = (generator.random((300, 4)) < 0.3).astype(np.int8)
    labels[:, 1] = labels[:, 0]
    probabilities = simulate_probabilities(labels, 4, generator)
    labels[0], probabilities[0] = 0, [0.9999, 0.9999, 0.999, 0.001]
    definitions = [ClassDefinition("pug", "pug", parent="dog")]
    definitions += [ClassDefinition(name, name) for name in ("dog", "sofa", "car")]
    scores = score_labels(Vocabulary(definitions), probabilities, labels)
    assert (scores[0] > 0.3).tolist() == [True, True, True, False]


@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 1000))
def test_scores_are_bounded_and_zero_for_unknown_labels(row_count, class_count, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(-1, 2, (row_count, class_count), dtype=np.int8)
    probabilities = generator.choice([0, 0.2, 0.5, 1], labels.shape)
    scores = score_labels(create_vocabulary(class_count), probabilities, labels)
    assert ((scores >= 0) & (scores <= 1)).all() and not scores[labels == -1].any()


def test_check_review_and_corrected_labels(tagger_path, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels_path = write_labels(tmp_path / "labels.csv", images, images[:1])
    original_content = labels_path.read_bytes()
    result = CliRunner().invoke(app, ["check", "pets", "labels.csv", "-o", "issues.csv"])
    assert result.exit_code == 0 and "wordsight review pets --questions issues.csv" in result.output
    rows = read_rows(tmp_path / "issues.csv")
    scores = [float(row["error_score"]) for row in rows]
    assert scores == sorted(scores, reverse=True) and {row["class"] for row in rows} <= {"cat", f"'{FORMULA}"}

    questions = read_question_list(tmp_path / "issues.csv")
    review = Review(Tagger.load(tagger_path), images, "pets-answers.csv")
    confirmed = next(question for question in questions if question.photo != images[0])
    review.answer(confirmed.photo, confirmed.name, confirmed.label)
    review.answer(images[0], "cat", is_cat(images[0]))
    review.answer(images[1], "red car", True)
    assert questions.index(confirmed) not in review.find_open_questions(questions)

    for _ in range(2):
        result = check("pets", "labels.csv", output="issues.csv", corrected_output="corrected.csv")
    first, *_, last = result.label_issues
    assert (first.path, first.class_name, first.error_score, result.corrected_count) == (
        images[0],
        "cat",
        1,
        2,
    )
    assert (last.path, last.class_name) == confirmed[:2]
    expected_cells = read_cells(write_labels(tmp_path / "true.csv", images)) | {("01.png", "red car"): 1}
    corrected = read_image_set(tmp_path / "corrected.csv", None, review.vocabulary)
    assert expected_cells == {
        (corrected.paths[row].name, corrected.classes[index]): corrected.labels[row, index]
        for row, index in np.argwhere(corrected.labels >= 0)
    }
    assert labels_path.read_bytes() == original_content


def test_labels_in_the_answers_table_are_asked_until_a_review_confirms_them(tagger_path, images, tmp_path):
    labels_path = write_labels(tmp_path / "labels.csv", images)
    questions = [ListedQuestion(image, "cat", is_cat(image)) for image in images[:2]]
    review = Review(Tagger.load(tagger_path), images, labels_path)
    assert review.find_open_questions(questions) == [0, 1]
    review.answer(*questions[0][:3])
    assert Review(Tagger.load(tagger_path), images, labels_path).find_open_questions(questions) == [1]


def test_duplicates_within_and_across_splits(tagger_path, tmp_path):
    root = tmp_path / "dataset"
    for directory in ("train/cat", "train/red car", "valid/cat", "test/red car"):
        (root / directory).mkdir(parents=True)
    Image.fromarray(data.chelsea()).save(root / "train/cat/a.jpg")
    Image.fromarray(data.coffee()).save(root / "train/red car/b.jpg")
    Image.fromarray(data.astronaut()).save(root / "valid/cat/c.jpg")
    shutil.copy(root / "train/red car/b.jpg", root / "train/red car/c.jpg")
    Image.fromarray(data.chelsea()).reduce(2).save(root / "test/red car/d.png")

    result = check(tagger_path, root, output=root / "issues.csv")
    assert result.leaked_count == 1
    assert [
        (row["path"], row["duplicate_of"], row["explanation"])
        for row in read_rows(root / "issues.csv")
        if row["issue"] == "duplicate"
    ] == [
        (
            str(root / "test/red car/d.png"),
            str(root / "train/cat/a.jpg"),
            "resized or re-encoded copy; leakage from train to test; labels differ for 'red car'",
        ),
        (str(root / "train/red car/c.jpg"), str(root / "train/red car/b.jpg"), "identical file"),
    ]
    assert check(tagger_path, root / "train", eval_labels=root / "test").leaked_count == 1
    assert check(tagger_path, root, split="val").duplicates == []
    with pytest.raises(InputError, match="--corrected writes one split"):
        check(tagger_path, root, corrected_output=tmp_path / "corrected.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "labels.csv", "force": True}, "is an input"),
        ({"corrected_output": "labels.csv", "force": True}, "is an input"),
        ({"output": "pets-answers.csv"}, "is an input"),
        ({"output": "same.csv", "corrected_output": "same.csv"}, "another output"),
        ({"labels": ".", "corrected_output": "labels.csv", "force": True}, "part of the dataset"),
        ({"corrected_output": "other.csv"}, "replace it with --force"),
        ({"output": "issues.json"}, "ends in .csv"),
    ],
)
def test_outputs_never_replace_labels(tagger_path, images, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    paths = [write_labels(tmp_path / name, images) for name in ("labels.csv", "other.csv")]
    original_content = paths[0].read_bytes()
    with pytest.raises(InputError, match=message):
        check(tagger_path, **{"labels": "labels.csv"} | arguments)
    assert [path.read_bytes() for path in paths] == [original_content] * 2


def test_question_list_is_read_as_a_spreadsheet_saves_it_but_never_as_labels(images, tmp_path):
    path = tmp_path / "issues.csv"
    lines = ["To check", "Class;Path;Issue;Label;Probability", "", f"'{FORMULA};{images[0]};label;1.0;0,25"]
    path.write_text("\r\n".join([*lines, f"cat;{tmp_path}/missing.png;label;0;1"]), encoding="utf-8-sig")
    assert read_question_list(path) == [ListedQuestion(images[0], FORMULA, True, 0.25)]
    with pytest.raises(InputError, match="lists questions, not labels"):
        read_image_set(path, None, Vocabulary.from_names(["cat"]))
    with pytest.raises(InputError, match="no column named 'class'"):
        read_question_list(write_labels(tmp_path / "labels.csv", images))


def define_classes(tagger_path, *definitions):
    tagger = Tagger.load(tagger_path)
    replace(tagger, vocabulary=Vocabulary(definitions)).save(tagger_path)
    return Tagger.load(tagger_path)


def test_parent_of_a_false_label_is_not_copied_as_a_positive(tagger_path, images, tmp_path):
    tagger = define_classes(
        tagger_path,
        ClassDefinition("cat", "cat", parent="red car"),
        ClassDefinition(FORMULA, FORMULA, parent="red car"),
        ClassDefinition("red car", "red car"),
    )
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text(f"path,cat,{FORMULA}\n{images[0]},1,0\n{images[1]},1,1\n{images[2]},1,0\n")
    review = Review(tagger, images[:3], labels=tmp_path / "pets-answers.csv")
    for image in images[:2]:
        review.answer(image, "cat", False)
    check(tagger_path, labels_path, corrected_output=tmp_path / "corrected.csv")
    rows = read_rows(tmp_path / "corrected.csv")
    assert [(row["cat"], row["red car"]) for row in rows] == [("0", "?"), ("0", "1"), ("1", "1")]


def test_error_is_not_listed_again_for_a_negated_class(tagger_path, images, tmp_path):
    tagger = Tagger.load(tagger_path)
    definitions = [*tagger.vocabulary, ClassDefinition("no cat", "no cat", negates="cat")]
    tagger = replace(tagger, vocabulary=Vocabulary(definitions))
    result = check(tagger, write_labels(tmp_path / "labels.csv", images, images[:1]))
    listed_classes = {issue.class_name for issue in result.label_issues}
    assert "cat" in listed_classes and "no cat" not in listed_classes


def test_class_without_a_positive_label_is_named(tagger_path, images, tmp_path, caplog):
    check(tagger_path, write_labels(tmp_path / "labels.csv", images))
    assert f"their missing labels may not be found: '{FORMULA}'\n" in caplog.text
