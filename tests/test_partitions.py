"""`wordsight tag -o DIR/` on one machine. test_cluster.py covers Ray and S3."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from PIL import Image
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.exporters.partitions import PartitionedOutput
from pipeline_lib.library import slices
from pipeline_lib.library.file_tagger import FileTagger
from pipeline_lib.tagger.tagger import Tagger

IMAGE_COUNT = 12


def write_image(path, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (1, 1, 3), np.uint8)
    Image.fromarray(pixels).resize((16, 16)).save(path, "BMP")  # every file has the same size


@pytest.fixture(autouse=True)
def workspace(tiny_tagger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slices, "_get_mean_size", lambda _: 2)
    monkeypatch.setattr(slices, "MIN_MEAN_SIZE", 2)  # one file per slice, unless a test changes it
    monkeypatch.setattr(slices, "is_signature_reliable", lambda *_: True)  # the files are new
    shutil.copytree(tiny_tagger, "pets")
    Path("photos").mkdir()
    for seed in range(IMAGE_COUNT):
        write_image(f"photos/{seed:02}.bmp", seed)


@pytest.fixture
def predicted_paths(monkeypatch):
    """The files that runs have passed to the predictor, that is, whose rows they have not reused."""
    paths, predict_slice = [], FileTagger.predict_slice

    def record_paths(file_tagger, files):
        paths.extend(file.path for file in files)
        return predict_slice(file_tagger, files)

    monkeypatch.setattr(FileTagger, "predict_slice", record_paths)
    return paths


def run_tag(*arguments):
    return CliRunner().invoke(app, ["tag", "pets", "photos", *arguments], catch_exceptions=False)


def assert_parts_equal_single_file(*options):
    run_tag("-o", "expected.parquet", *options)
    expected = pl.read_parquet("expected.parquet")
    assert_frame_equal(pl.read_parquet("tags").sort("path"), expected, abs_tol=1e-4)
    assert pq.read_table("tags").num_rows == len(expected) and Path("tags/_SUCCESS").exists()


def test_interrupted_run_resumes_after_last_part(predicted_paths, monkeypatch):
    write_part = PartitionedOutput._write_part

    def interrupt_at_fifth_file(output, file_tagger, files):
        if files[0].path == "photos/04.bmp":
            Path(f"tags/.{'0' * 32}.partial").write_text("incomplete")
            raise KeyboardInterrupt
        return write_part(output, file_tagger, files)

    with monkeypatch.context() as patch:
        patch.setattr(PartitionedOutput, "_write_part", interrupt_at_fifth_file)
        assert run_tag("-o", "tags/").exit_code and not Path("tags/_SUCCESS").exists()
    assert f"{IMAGE_COUNT} tagged" in run_tag("-o", "tags").stderr
    assert len(predicted_paths) == IMAGE_COUNT and not list(Path("tags").glob(".*"))
    assert_parts_equal_single_file()


def change_tagger():
    tagger = Tagger.load("pets")
    tensors = tagger.calibration.tensors | {"bias": tagger.calibration.tensors["bias"] + 1}
    replace(tagger, calibration=type(tagger.calibration)(tensors)).save("pets")


def change_image_but_not_size_or_time():
    status = Path("photos/03.bmp").stat()
    write_image("photos/03.bmp", 99)
    os.utime("photos/03.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "tagger": (change_tagger, IMAGE_COUNT),
    "thresholds": (lambda: replace(Tagger.load("pets"), thresholds={"cat": 0}).save("pets"), IMAGE_COUNT),
    "answer": (lambda: Path("pets-answers.csv").write_text("path,cat,dog\nphotos/01.bmp,1,0\n"), 1),
    "edited image": (change_image_but_not_size_or_time, 1),
    "renamed image": (lambda: Path("photos/03.bmp").rename("photos/new.bmp"), 1),
    "deleted image": (Path("photos/03.bmp").unlink, 0),
    "corrupt part": (lambda: next(Path("tags").glob("part-*")).write_bytes(b"PAR1"), 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_rerun_replaces_only_stale_parts(change, predicted_paths):
    apply_change, expected_count = CHANGES[change]
    run_tag("-o", "tags/")
    predicted_paths.clear()
    apply_change()
    assert run_tag("-o", "tags/").exit_code == 0
    assert len(predicted_paths) == expected_count
    assert_parts_equal_single_file()


def test_rerun_applies_new_options():
    for options in (["--threshold", "0"], ["--threshold", "0", "--top", "1"]):
        run_tag("-o", "tags/", *options)
        assert_parts_equal_single_file(*options)


def test_rerun_retries_only_failed_images(predicted_paths, monkeypatch):
    monkeypatch.setattr(slices, "MIN_MEAN_SIZE", 2 * IMAGE_COUNT)
    monkeypatch.setattr(slices, "get_stat_signature", lambda _: "1")  # as if a read had failed temporarily
    Path("photos/05.bmp").write_text("text")
    for _ in range(2):
        result = run_tag("-o", "tags/")
        assert result.exit_code == 3 and "failed: photos/05.bmp: not an image" in result.stderr
        assert f"{IMAGE_COUNT - 1} tagged" in result.stderr
    write_image("photos/05.bmp", 5)
    assert run_tag("-o", "tags/").exit_code == 0
    assert predicted_paths[IMAGE_COUNT:] == ["photos/05.bmp"] * 2
    assert_parts_equal_single_file()


def test_run_without_readable_images_keeps_earlier_output():
    run_tag("-o", "tags/")
    expected_paths = set(Path("tags").iterdir())
    for path in Path("photos").iterdir():
        path.write_text("text")
    assert run_tag("-o", "tags/").exit_code == 3
    assert set(Path("tags").iterdir()) == expected_paths


def test_output_is_not_marked_complete_if_part_disappears(monkeypatch):
    commit_parts = PartitionedOutput._commit_parts

    def delete_part_and_commit(output, part_names, abandoned_names):
        Path("tags", min(part_names)).unlink()
        commit_parts(output, part_names, abandoned_names)

    monkeypatch.setattr(PartitionedOutput, "_commit_parts", delete_part_and_commit)
    with pytest.raises(InputError, match="lacks 1 of"):
        run_tag("-o", "tags/")
    assert not Path("tags/_SUCCESS").exists()


def test_directory_with_other_files_needs_force_and_keeps_them():
    Path("tags").mkdir()
    Path("tags/part-00000.parquet").write_text("another program's")
    with pytest.raises(InputError, match="is not partitioned Parquet that wordsight wrote"):
        run_tag("-o", "tags/")
    assert run_tag("-o", "tags/", "--force").exit_code == 0
    assert Path("tags/part-00000.parquet").read_text() == "another program's"


def test_other_outputs_are_rejected():
    with pytest.raises(InputError, match="must be the only output"):
        run_tag("-o", "tags/", "--xmp")
