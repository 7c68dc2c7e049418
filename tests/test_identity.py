"""Which taggers and class lists have the same id."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline_lib.errors import InputError
from pipeline_lib.store.file_identity import get_file_identity
from pipeline_lib.tagger.identity import resolve_tagger_id
from pipeline_lib.tagger.tagger import Tagger


@pytest.fixture(autouse=True)
def empty_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def birth_times(tmp_path):
    if get_file_identity(tmp_path) is None:
        pytest.skip("the file system has no birth times")


def write_list(path, indices=range(10)):
    path.write_text("".join(f"class {index}\n" for index in indices))
    return path


def test_save_keeps_own_id_else_replaced_id_else_creates_one(tiny_tagger, tmp_path):
    loaded = Tagger.load(tiny_tagger)
    unsaved = replace(loaded, id=None)
    unsaved.save(tmp_path / "first")
    unsaved.save(tmp_path / "second")
    first_id = resolve_tagger_id(tmp_path / "first")
    assert len({first_id, resolve_tagger_id(tmp_path / "second"), loaded.id}) == 3
    unsaved.save(tmp_path / "first")
    assert Tagger.load((tmp_path / "first").rename(tmp_path / "moved")).id == first_id
    loaded.save(tmp_path / "second")
    assert resolve_tagger_id(tmp_path / "second") == loaded.id


def test_built_in_lists_have_distinct_ids():
    assert resolve_tagger_id(Path("voc")) == resolve_tagger_id(Path("VOC"))
    assert resolve_tagger_id(Path("voc")) != resolve_tagger_id(Path("starter"))
    with pytest.raises(InputError, match=r"missing\.txt is not a tagger"):
        resolve_tagger_id(Path("missing.txt"))


def test_list_keeps_id_when_edited_replaced_or_moved(tmp_path):
    path = write_list(tmp_path / "classes.txt", range(80))
    expected = resolve_tagger_id(path)
    assert resolve_tagger_id(write_list(path, range(5))) == expected
    path.rename(tmp_path / "classes.txt~")
    assert resolve_tagger_id(write_list(path, range(3, 9))) == expected
    copy = Path(shutil.copy(path, tmp_path / "other-disk.txt"))
    path.unlink()
    assert resolve_tagger_id(copy) == expected


def test_list_keeps_id_when_renamed_and_edited(tmp_path, birth_times):
    expected = resolve_tagger_id(write_list(tmp_path / "classes.txt"))
    renamed = (tmp_path / "classes.txt").rename(tmp_path / "pets.txt")
    assert resolve_tagger_id(write_list(tmp_path / "classes.txt")) != expected
    assert resolve_tagger_id(write_list(renamed, range(2))) == expected


def test_similar_copied_and_rewritten_lists_have_new_ids(tmp_path):
    path = write_list(tmp_path / "classes.txt")
    ids = [resolve_tagger_id(path)]
    ids.append(resolve_tagger_id(write_list(tmp_path / "similar.txt", range(1, 11))))
    ids.append(resolve_tagger_id(Path(shutil.copy(path, tmp_path / "copy.txt"))))
    ids.append(resolve_tagger_id(write_list(path, range(20, 30))))
    assert resolve_tagger_id(write_list(path)) == ids[0]
    assert len(set(ids)) == 4


def test_unchanged_list_keeps_id_without_registry(tmp_path):
    path = write_list(tmp_path / "classes.txt")
    expected = resolve_tagger_id(path)
    shutil.rmtree(tmp_path / "data")
    assert resolve_tagger_id(path) == expected


def test_concurrent_registrations_are_all_stored(tmp_path):
    paths = [write_list(tmp_path / f"{index}.txt") for index in range(4)]
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(resolve_tagger_id, paths * 2))
    assert len(set(ids)) == 4
    assert [resolve_tagger_id(write_list(path, range(2))) for path in paths] * 2 == ids
