"""Saving a tagger is a transaction, and replaces only the files that wordsight wrote."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from released import VERSION_1_DIRECTORY, VERSION_2_DIRECTORY

from pipeline_lib.errors import InputError
from pipeline_lib.store.tensors import serialize_tensors
from pipeline_lib.tagger.serialization import check_tagger_directory
from pipeline_lib.tagger.tagger import Tagger


@pytest.fixture(scope="module")
def old_tagger():
    """Return a tagger with an adaptation, a probe and an added class."""
    return Tagger.load(VERSION_2_DIRECTORY / "pets-taught")


@pytest.fixture(scope="module")
def new_tagger():
    return replace(Tagger.load(VERSION_1_DIRECTORY / "taggers/plain"), id="new")


def summarize_tagger(tagger):
    return tagger.id, tuple(tagger.classes), serialize_tensors(tagger.scorers[0].tensors), bool(tagger.probe)


def read_tree(directory):
    """Map each relative path to its content, or to False for a directory."""
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def test_crash_at_any_step_leaves_the_old_or_the_new_tagger(old_tagger, new_tagger, tmp_path, monkeypatch):
    new_tagger.save(tmp_path / "expected")
    directory = tmp_path / "tagger"
    old_tagger.save(directory)
    expected = {summarize_tagger(old_tagger), summarize_tagger(new_tagger)}
    snapshots = []

    def snapshot_before(function):
        def wrapper(*arguments, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / f"crash-{len(snapshots)}"))
            return function(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, snapshot_before(getattr(os, name)))
        new_tagger.save(directory)
    assert {summarize_tagger(Tagger.load(path)) for path in snapshots} == expected
    for path in snapshots:
        check_tagger_directory(path, ["ridge"])
        new_tagger.save(path)
        assert read_tree(path) == read_tree(tmp_path / "expected")


def test_interrupted_save_changes_nothing(old_tagger, new_tagger, tmp_path, monkeypatch):
    old_tagger.save(tmp_path)
    expected = read_tree(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(new_tagger.vocabulary), "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        new_tagger.save(tmp_path)
    assert read_tree(tmp_path) == expected


def test_loads_during_concurrent_saves_see_whole_taggers(old_tagger, new_tagger, tmp_path):
    old_tagger.save(tmp_path)
    expected = {summarize_tagger(old_tagger), summarize_tagger(new_tagger)}
    with ThreadPoolExecutor(3) as pool:
        saves = [pool.submit(tagger.save, tmp_path) for tagger in [new_tagger, old_tagger] * 5]
        while not all(save.done() for save in saves):
            assert summarize_tagger(Tagger.load(tmp_path)) in expected
    assert [save.exception() for save in saves] == [None] * 10


@pytest.mark.parametrize("source", [VERSION_1_DIRECTORY / "taggers/trained", VERSION_2_DIRECTORY / "pets"])
def test_save_deletes_old_parts_and_keeps_other_files(source, new_tagger, tmp_path, monkeypatch):
    new_tagger.save(tmp_path / "expected")
    directory = shutil.copytree(source, tmp_path / "tagger")
    # Earlier versions left the probe of a replaced tagger in place.
    shutil.copytree(VERSION_2_DIRECTORY / "pets-taught/probe", directory / "probe", dirs_exist_ok=True)
    user_files = {"notes.txt": b"a", "ridge/notes.txt": b"b"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    (directory / "tagger.json").chmod(0o600)
    monkeypatch.chdir(directory)
    new_tagger.save(".")
    assert read_tree(directory) == read_tree(tmp_path / "expected") | user_files
    assert (directory / "tagger.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("has_tagger", "name"),
    [
        (False, "classes.json"),
        (False, "tagger.json"),
        (False, "ridge"),
        (False, "calibration.safetensors"),
        (True, "classes.json"),
        (True, "added"),
        (True, "probe/scorer.json"),
    ],
)
def test_save_refuses_to_replace_a_file_of_the_user(has_tagger, name, old_tagger, new_tagger, tmp_path):
    if has_tagger:
        new_tagger.save(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('["dog", "cat"]')
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match=f"already has {name}"):
        old_tagger.save(tmp_path)
    assert read_tree(tmp_path) == expected
