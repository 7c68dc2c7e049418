"""Answers from a review to `tag`: moved images, withdrawn rows, undo and added classes."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from review_helpers import create_images, is_cat, read_cells

from pipeline_lib.annotations.paths import ReviewPaths, find_fine_tuned_tagger
from pipeline_lib.errors import InputError
from pipeline_lib.library.building import build_tagger_from_paths
from pipeline_lib.library.index import Index
from pipeline_lib.projects.answers import add_project_class, fine_tune_on_answers, remove_project_class
from pipeline_lib.review.output import load_fine_tuned_tagger, save_fine_tuned_tagger
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.tagger.fine_tuning import fine_tune
from pipeline_lib.tagger.replacement import check_build_output
from wordsight import Review, Tagger

TABLE = Path("pets-answers.csv")


@pytest.fixture(autouse=True)
def workspace(tiny_tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_tagger, "pets")
    create_images(Path("first"), 8, seed=1)
    create_images(Path("second"), 8, seed=2)


def run_review(source, directory, answer_count=0):
    """Answer about cats as `wordsight review` would, and return the fine-tuned tagger."""
    paths = ReviewPaths.from_tagger(Path(source))
    review = Review(Tagger.load(source), directory, paths.table, previous=load_fine_tuned_tagger(paths))
    for path in review.photos[:answer_count]:
        review.answer(path, "cat", is_cat(path))
    save_fine_tuned_tagger(review.tagger, paths)
    return Tagger.load(paths.output_directory)


def delete_rows(text):
    TABLE.write_text("".join(line for line in TABLE.read_text().splitlines(True) if text not in line))


def assert_same_model(actual, expected):
    images = create_images(Path("unseen"), 6, seed=3)
    np.testing.assert_allclose(actual.probabilities(images), expected.probabilities(images), atol=5e-3)


@pytest.mark.parametrize("source", ["pets", "pets-taught"])
def test_learning_survives_offline_images(source, monkeypatch):
    expected = run_review("pets", "first", 6)
    Path("first").rename("offline")
    monkeypatch.setenv("WORDSIGHT_CACHE", str(Path("empty-cache").absolute()))
    assert_same_model(run_review(source, "second"), expected)
    fine_tuned = run_review(source, "second", 2)
    assert fine_tuned.id == Tagger.load("pets").id
    TABLE.rename("elsewhere.csv")
    assert fine_tuned.load_answers().get("offline/00.png") == {0: is_cat("offline/00.png")}

    Path("elsewhere.csv").rename(TABLE)
    Path("offline").rename("first")
    assert_same_model(run_review(source, "second"), Review(Tagger.load("pets"), "second", TABLE).tagger)


def test_pipeline_learns_offline_images_from_the_cache():
    expected = run_review("pets", "first", 6)
    Path("first").rename("offline")
    shutil.copytree("second", "first")  # other images take the same names
    assert_same_model(fine_tune_on_answers(Tagger.load("pets"), TABLE), expected)


def test_learning_survives_a_deleted_table():
    expected = run_review("pets", "first", 6)
    TABLE.unlink()
    review = Review(Tagger.load("pets"), "second", TABLE)
    review.answer("second/00.png", "dog", True)
    assert expected.load_answers().get("first/00.png") == {0: is_cat("first/00.png")}
    review.undo()
    assert_same_model(run_review("pets", "second"), expected)


def test_images_moved_during_a_review_are_still_trained_on():
    review = Review(Tagger.load("pets"), "first", TABLE)
    review.answer("first/00.png", "cat", True)
    Path("first").rename("moved")
    assert_same_model(review.tagger, Review(Tagger.load("pets"), "moved", TABLE).tagger)
    assert read_cells(TABLE) == {("00.png", "cat"): 1} and "moved/00.png" in TABLE.read_text()


@pytest.mark.parametrize("directory", ["first", "second"])
def test_deleted_row_is_withdrawn(directory):
    fine_tuned = run_review("pets", "first", 4)
    delete_rows("00.png")
    assert fine_tuned.load_answers().get("first/00.png") == {}
    expected = Review(Tagger.load("pets"), directory, TABLE).tagger
    assert_same_model(run_review("pets-taught", directory), expected)
    TABLE.unlink()
    assert Tagger.load("pets-taught").load_answers().get("first/00.png") == {}


def test_table_rewritten_without_fingerprints_withdraws_the_other_rows():
    fine_tuned = run_review("pets", "first", 2)
    TABLE.write_text("path,cat\nfirst/01.png,1\n")
    assert [fine_tuned.load_answers().get(f"first/0{number}.png") for number in "01"] == [{}, {0: True}]


def test_withdrawal_keeps_training_labels():
    tagger = Tagger.load("pets")
    labels = torch.tensor([[is_cat(path), -1, -1] for path in sorted(Path("second").iterdir())])
    trained = fine_tune(tagger, Index(tagger.encoder, "second")[:], labels)
    trained.save("pets")
    run_review("pets", "first", 3)
    delete_rows("first/")
    run_review("pets-taught", "second")  # the withdrawn images are not among these
    assert_same_model(run_review("pets-taught", "first"), trained)


def test_python_applies_the_answers():
    tagger, path = Tagger.load("pets"), Path("first/00.png")
    assert tagger.tag(path, threshold=1) == {}
    review = Review(tagger, "first", TABLE)
    review.answer(path, "dog", True)
    review.answer(path, "cat", False)
    review.tagger.save("copy")
    for answered in (tagger, review.tagger, Tagger.load("copy")):
        images = ["first/01.png", path, path.read_bytes(), io.BytesIO(path.read_bytes())]
        assert list(answered.tag_all(images, threshold=1)) == [{}] + [{"dog": 1.0}] * 3
        assert "cat" not in answered.tag(path, threshold=0)


def test_copies_share_an_answer_and_are_trained_on_once():
    shutil.copy("first/00.png", "first/copy.png")
    review = Review(Tagger.load("pets"), "first", TABLE)
    review.answer("first/00.png", "cat", True)
    assert {scored.photo.name for scored in review.browse("cat") if scored.answer} == {"00.png", "copy.png"}
    assert_same_model(review.tagger, Review(Tagger.load("pets"), "first/00.png", TABLE).tagger)


def test_answer_about_a_replaced_file_is_refused():
    review = Review(Tagger.load("pets"), "first", TABLE)
    shutil.copy("second/00.png", "first/00.png")
    with pytest.raises(InputError, match="another image"):
        review.answer("first/00.png", "cat", True)


def test_build_refuses_a_fine_tuned_tagger_and_trains_by_content():
    expected = run_review("pets", "first", 4)
    check_build_output(Path("pets"))
    with pytest.raises(InputError, match="pets-taught was fine-tuned on 4 answers"):
        check_build_output(Path("pets-taught"))
    assert find_fine_tuned_tagger(Path("pets")).name == "pets-taught"

    arguments = (expected.vocabulary, expected.encoder, None, TABLE, None)
    before = build_tagger_from_paths(*arguments)
    Path("first/00.png").rename("first/renamed.png")
    Path("first/07.png").rename("first/00.png")
    assert_same_model(build_tagger_from_paths(*arguments), before)


def test_undo_reverts_only_the_named_change():
    review, other = (Review(Tagger.load("pets"), "first", TABLE) for _ in range(2))
    first_id = review.answer("first/00.png", "cat", True)
    second_id = review.answer("first/00.png", "cat", False)
    other.answer("first/00.png", "dog", True)
    with pytest.raises(InputError, match="superseded"):
        review.undo(first_id)
    with pytest.raises(InputError, match="earlier run"):
        other.undo(second_id)
    review.undo(second_id)
    review.undo(first_id)
    assert read_cells(TABLE) == {("00.png", "dog"): 1}


@pytest.mark.parametrize("in_other_program", [False, True])
def test_agreeing_answer_supersedes_a_change(in_other_program):
    review = Review(Tagger.load("pets"), "first", TABLE)
    other = Review(Tagger.load("pets"), "first", TABLE) if in_other_program else review
    change_id = review.answer("first/00.png", "cat", True)
    agreeing_id = other.answer("first/00.png", "cat", True)
    with pytest.raises(InputError, match="changed nothing"):
        other.undo(agreeing_id)
    with pytest.raises(InputError, match="superseded"):
        review.undo(change_id)
    assert read_cells(TABLE) == {("00.png", "cat"): 1}


def test_added_class_is_renamed_and_removed():
    review = Review(Tagger.load("pets"), "first", TABLE)
    review.add_class("blue sky")
    review.add_class("bus")
    review.answer("first/00.png", "blue sky", True)
    change_id = review.answer("first/01.png", "bus", True)
    assert review.rename_class("blue sky", "sky") == "sky"
    assert read_cells(TABLE) == {("00.png", "sky"): 1, ("01.png", "bus"): 1}
    assert review.tagger.without_class("bus").tag("first/00.png", threshold=1) == {"sky": 1.0}
    review.undo(change_id)
    review.remove_class("bus")
    assert review.added_classes == ["sky"] and review.tagger.classes == ["cat", "dog", "red car", "sky"]
    with pytest.raises(InputError, match="part of the class list"):
        review.remove_class("cat")
    with pytest.raises(InputError, match="same class"):
        review.rename_class("sky", "dog")


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "# mine\ncat\n"), ("a.yaml", "- name: cat\n  synonyms: [kitty]\n")]
)
def test_removed_class_leaves_the_project_list(name, text, tmp_path):
    Path("params.yaml").write_text(f"classes: {name}\none_of: false\n")
    Path(name).write_text(text)
    add_project_class(ProjectLayout(tmp_path), "red bus")
    remove_project_class(ProjectLayout(tmp_path), "red bus")
    assert Path(name).read_text() == text
