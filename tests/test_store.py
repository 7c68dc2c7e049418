"""The cache, atomic writes, shards, code hashes and eviction."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.store import cache, code_hashes, eviction
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.cache import Cache, get_cache_directory, get_or_compute
from pipeline_lib.store.shards import Shards, check_disk_space, write_shards

KILLED_SCRIPT = """
import os, pathlib, sys
from pipeline_lib.store.cache import get_or_compute
def encode(items):
    yield [b"A", b"B"]
    os.kill(os.getpid(), 9)
list(get_or_compute(pathlib.Path(sys.argv[1]), "upper", "abcd", "abcd", encode))
"""


def test_encoding_resumes_after_kill_9(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_SCRIPT, tmp_path]).returncode == -signal.SIGKILL
    computed = []

    def encode(items):
        computed.extend(items)
        yield [item.upper().encode() for item in items]

    assert b"".join(get_or_compute(tmp_path, "upper", "dabcd", "dabcd", encode)) == b"DABCD"
    assert computed == ["d", "c"]


def test_failed_write_keeps_the_old_file(tmp_path):
    file = tmp_path / "file"
    file.write_text("old")
    with pytest.raises(OSError, match="No space"), write_atomically(file) as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_incomplete_shards_cannot_be_opened(tmp_path):
    def generate_records():
        yield {"vectors": bytes(70 << 20)}
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_shards(tmp_path, generate_records(), backbone="a")
    assert list(tmp_path.glob("*.parquet"))
    with pytest.raises(FileNotFoundError):
        Shards(tmp_path, "a")


def test_check_disk_space_rejects_oversized_shards(tmp_path):
    with pytest.raises(InputError, match="not enough disk"):
        check_disk_space(tmp_path, 10**18)


VALUES = {f"key {number}": Random(number).randbytes(100 * number) for number in range(1, 80)}


def fill_cache(directory, name="texts"):
    with Cache(directory, name) as store:
        store.put(VALUES.items())
    return store.path


@settings(max_examples=60)
@given(
    st.floats(0, 1) | st.floats(0, 0.0003) | st.floats(0.011, 0.013),
    st.sampled_from([1, 50, 40_000]),
    st.sampled_from(["zeros", "noise", "cut"]),
)
def test_corrupt_cache_returns_correct_values_and_is_repaired(position, length, corruption):
    computed = []

    def compute(keys):
        computed.extend(keys)
        yield [VALUES[key] for key in keys]

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        file = fill_cache(directory)
        content, start = file.read_bytes(), int(position * file.stat().st_size)
        patch = bytes(length) if corruption == "zeros" else Random(start).randbytes(length)
        file.write_bytes(
            content[:start] + (b"" if corruption == "cut" else patch + content[start + length :])
        )
        for _ in range(2):
            computed.clear()
            assert list(get_or_compute(directory, "texts", [*VALUES], [*VALUES], compute)) == [
                *VALUES.values()
            ]
        assert not computed and list(directory.iterdir()) == [file]


def test_corrupt_llm_responses_are_recovered_and_backed_up(tmp_path):
    file = fill_cache(tmp_path, "replies")
    content = file.read_bytes()[: -3 * 16384]
    file.write_bytes(content)
    with Cache(tmp_path, "replies") as store:
        found = store.get_many([*VALUES])
    assert all(value in (None, expected) for value, expected in zip(found, VALUES.values(), strict=True))
    assert 60 < sum(value is not None for value in found) < len(VALUES)
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [content]


def test_put_without_replace_keeps_the_first_value(tmp_path):
    with Cache(tmp_path, "replies") as store:
        store.put([("a", b"first")], replace=False)
        store.put([("a", b"second"), ("b", b"")], replace=False)
        assert store.get_many(["a", "b", "c"]) == [b"first", b"", None]


def test_cache_recreates_a_deleted_file(tmp_path):
    with Cache(tmp_path, "texts") as store:
        store.put([("a", b"1")])
        store.path.unlink()
        store.put([("b", b"2")])
    with Cache(tmp_path, "texts") as store:
        assert store.get("b") == b"2"


def test_unwritable_cache_directory_falls_back_to_a_private_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # even root cannot create a directory inside a file
    monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    directory = get_cache_directory()
    assert directory.parent == tmp_path and fill_cache(directory).exists()

    directory.rename(tmp_path / "planted")
    directory.symlink_to(tmp_path / "planted")
    cache._ensure_writable_directory.cache_clear()
    assert not list(get_cache_directory().iterdir())


def test_code_hash_depends_on_imports_and_library_versions(tmp_path, monkeypatch):
    (tmp_path / "pipeline_lib").mkdir()
    encoder = tmp_path / "pipeline_lib/encoder.py"
    encoder.write_text("import pipeline_lib.decoding")
    monkeypatch.setattr(code_hashes, "ROOT", tmp_path)
    names = set()
    for source, versions in (("a = 1", ["12"]), ("a = 2", ["12"]), ("a = 2", ["13"])):
        (tmp_path / "pipeline_lib/decoding.py").write_text(source)
        monkeypatch.setattr(code_hashes, "_get_library_versions", versions.copy)
        names.add(code_hashes.compute_code_hash.__wrapped__(str(encoder)))
    assert len(names) == 3


SOURCE = "def scale(x):\n    try:\n        return x * 2\n    except TypeError:\n        return 'a'\n"


@pytest.mark.parametrize(
    ("source", "data", "is_same"),
    [
        (f'"""Module."""\n# comment\n\n{SOURCE}', "a: 1\n", True),
        (SOURCE.replace("(x):", '(\n    x,\n):\n    """Function."""').replace("'", '"'), "a: 1\n", True),
        (SOURCE, "# comment\na: 1\n", True),
        (SOURCE.replace("2", "2.0"), "a: 1\n", False),
        (SOURCE.replace("'a'", "'b'"), "a: 1\n", False),
        (SOURCE, "a: 2\n", False),
    ],
)
def test_code_hash_ignores_comments_docstrings_and_formatting(tmp_path, source, data, is_same):
    def hash_version(source, data):
        (tmp_path / "model.py").write_text(source)
        (tmp_path / "model.yaml").write_text(data)
        return code_hashes.hash_modules([tmp_path / "model.py"], tmp_path)

    assert (hash_version(source, data) == hash_version(SOURCE, "a: 1\n")) == is_same


NEW_HASH, OLD_HASH = "aaaaaaaaaaaa", "bbbbbbbbbbbb"  # hashes of the code
HASH_16 = "0123456789abcdef"
# Each file, and how many days ago it was last used.
CURRENT = {f"images-{NEW_HASH}-x.v2.sqlite": 2, f"towers/{NEW_HASH}-x/model": 1, "digests.v2.sqlite": 3}
UNUSED = {f"scores-{HASH_16}.v2.sqlite": 50, f"checkpoints/pvp-{HASH_16}.safetensors": 40}
OUTDATED = {
    f"thumbnails-{OLD_HASH}-400.v2.sqlite": 1,
    f"images-{OLD_HASH}-x.v2.sqlite": 4,
    f"rows-v1-texts1-{HASH_16}-bf16.sqlite": 1,
    f"scores-v1-{HASH_16}.sqlite": 1,
    f"scores/ridge-{HASH_16}.npy": 1,
    f"towers/1-01234567-{HASH_16}-224-2026.5.1/tower.bin": 1,
}
RESPONSES = {"replies.sqlite": 900, "replies.sqlite-wal": 900, "replies.v2.sqlite": 900}
FOREIGN = {
    "notes.sqlite": 900,
    "library.v1.sqlite": 900,
    "checkpoints/best.safetensors": 900,
    "towers/paris.jpg": 900,
    "towers/IMG_202401011200.jpg": 900,
}


@pytest.fixture
def list_remaining_files(tmp_path, monkeypatch):
    """Fill a cache directory with 100 kB files, and return a function that lists the remaining ones."""
    monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    files = CURRENT | UNUSED | OUTDATED | RESPONSES | FOREIGN
    for name, days in files.items():
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(100_000))
        last_use = eviction.IN_USE_SINCE - days * 86_400
        for path in (file, file.parent):
            os.utime(path, (last_use, last_use))
    return lambda: {name for name in files if (tmp_path / name).exists()}


@pytest.mark.parametrize(
    ("arguments", "removed"),
    [
        ([], {}),
        (["--prune"], OUTDATED | UNUSED),
        (["--prune", "--days", "365"], OUTDATED),
        (["--prune", "--days", "0"], OUTDATED | UNUSED | CURRENT),
        (["--clear", "all"], OUTDATED | UNUSED | CURRENT),
        (["--clear", "replies"], RESPONSES),
        (["--clear", "thumbnails"], [f"thumbnails-{OLD_HASH}-400.v2.sqlite"]),
    ],
)
def test_cache_command_removes_only_the_selected_entries(list_remaining_files, arguments, removed):
    before = list_remaining_files()
    output = CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False).stdout
    assert before - list_remaining_files() == set(removed)
    (total,) = (line.split()[1] for line in output.splitlines() if line.startswith("  total"))
    size = len(list_remaining_files() - set(FOREIGN)) / 10
    assert total == (f"{size:.2f}MB" if size >= 1 else f"{size * 1000:.0f}kB")


def test_cache_command_lists_the_project_cache(tmp_path, monkeypatch):
    fill_cache(tmp_path / ".cache", "replies")
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) not in CliRunner().invoke(app, ["cache"]).stdout
    (tmp_path / "dvc.yaml").touch()
    assert "replies" in CliRunner().invoke(app, ["cache"]).stdout.partition(str(tmp_path / ".cache"))[2]
    with pytest.raises(InputError, match="choose from images"):
        CliRunner().invoke(app, ["cache", "--clear", "photos"], catch_exceptions=False)


def test_eviction_removes_outdated_and_least_recently_used_entries(
    list_remaining_files, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("pipeline_lib"), "propagate", True)
    monkeypatch.setenv("WORDSIGHT_CACHE_GB", "0.0004")
    file = fill_cache(tmp_path, f"texts-{NEW_HASH}")
    assert list_remaining_files() == set(CURRENT | RESPONSES | FOREIGN) and "exceed" not in caplog.text
    monkeypatch.setenv("WORDSIGHT_CACHE_GB", "0")
    fill_cache(tmp_path, f"scores-{NEW_HASH}")
    assert (
        list_remaining_files() == set(RESPONSES | FOREIGN)
        and file.exists()
        and "exceed the limit" in caplog.text
    )


def test_nearly_full_disk_accepts_only_llm_responses(tmp_path, monkeypatch):
    disk = eviction.shutil.disk_usage(tmp_path)._replace(total=10**12, free=10**9)
    monkeypatch.setattr(eviction.shutil, "disk_usage", lambda _: disk)
    with pytest.raises(OSError, match="nearly full"):
        list(get_or_compute(tmp_path, "texts", "a", "a", lambda _: [[b"A"]]))
    assert list(get_or_compute(tmp_path, "replies", "a", "a", lambda _: [[b"A"]])) == [b"A"]


def test_find_keys_returns_the_keys_with_a_prefix(tmp_path):
    with Cache(tmp_path, "digests") as cache:
        cache.put((key, b"value") for key in ("ab 2", "a", "ab 1", "ac", "ab"))
        assert cache.find_keys("ab") == ["ab", "ab 1", "ab 2"]
