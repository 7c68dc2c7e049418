"""Exports given to a review as its labels."""

import logging
import shutil
from pathlib import Path

import pytest
from review_helpers import create_images, read_cells

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.review.server.session import ReviewSession
from wordsight import Review, Tagger

EXPORTS = {
    "tags.csv": "path,tag,probability\n00.png,cat,0.9\n01.png,dog,0.8\n",
    "scores.csv": "path,cat,dog\n00.png,0.912345678,0.112345678\n01.png,0.212345678,0.812345678\n",
    "_classes.csv": "filename, cat, dog\n00.png, 1, 0\n01.png, 0, 1\n",
    "project-1.csv": (
        "annotation_id,annotator,choice,created_at,id,image,lead_time,updated_at\n"
        "1,1,cat,2026-01-01,1,/data/local-files/?d=images/00.png,1.5,2026-01-01\n"
        "2,1,dog,2026-01-01,2,/data/local-files/?d=images/01.png,1.5,2026-01-01\n"
    ),
}
EXPECTED_CELLS = {("00.png", "cat"): 1, ("00.png", "dog"): 0, ("01.png", "cat"): 0, ("01.png", "dog"): 1}


@pytest.fixture(autouse=True)
def workspace(tiny_tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_tagger, "pets")
    create_images(Path("images"), 3)


def read_pet_cells():
    return {cell: label for cell, label in read_cells("pets-answers.csv").items() if cell[1] != "red car"}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_imported_and_never_modified(name, caplog):
    caplog.set_level(logging.INFO, "pipeline_lib")
    export_path = Path("images", name)
    export_path.write_text(EXPORTS[name])
    paths = ReviewPaths.from_tagger(Path("pets"), export_path)
    paths.validate()
    session = ReviewSession(Tagger.load("pets"), ["images"], paths)
    session.start()
    assert read_pet_cells() == EXPECTED_CELLS
    assert len([line for line in caplog.messages if name in line and "pets-answers.csv" in line]) == 1

    session.review.answer("images/02.png", "cat", True)
    assert export_path.read_text() == EXPORTS[name]
    assert Tagger.load(session.save_tagger()).load_answers().get("images/01.png")[1] is True


def test_repeated_import_keeps_corrections():
    export_path = Path("images/tags.csv")
    export_path.write_text(EXPORTS["tags.csv"])
    Review(Tagger.load("pets"), "images", export_path).answer("images/00.png", "cat", False)
    review = Review(Tagger.load("pets"), "images", export_path)
    assert read_pet_cells() == EXPECTED_CELLS | {("00.png", "cat"): 0}
    assert review.status()[1].yes == 1
