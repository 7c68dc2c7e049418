"""The slices into which a run's files are split."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.library import slices
from pipeline_lib.library.slices import compute_slice_signature, split_into_slices
from pipeline_lib.photos.files import ImageFile

FILES = [ImageFile(f"{index:05}.jpg", f"s3://album/{index:05}.jpg", "etag") for index in range(5000)]


@given(st.integers(0, len(FILES)))
def test_slices_contain_each_file_once_in_order(file_count):
    file_slices = list(split_into_slices(FILES[:file_count]))
    assert all(file_slices) and list(chain.from_iterable(file_slices)) == FILES[:file_count]


@given(st.integers(0, len(FILES) - 1))
def test_removing_one_file_keeps_most_slices(index):
    original = set(map(tuple, split_into_slices(FILES)))
    changed = set(map(tuple, split_into_slices(FILES[:index] + FILES[index + 1 :]))) - original
    assert len(original) > 50 and len(changed) <= 6


def test_signature_changes_with_etag():
    assert compute_slice_signature(FILES[:1]) != compute_slice_signature([FILES[0]._replace(etag="other")])


def test_signature_of_file_written_within_clock_tick_never_repeats(tmp_path, monkeypatch):
    path = tmp_path / "new.jpg"
    path.touch()
    monkeypatch.setattr(slices.time, "time_ns", lambda: path.stat().st_ctime_ns)
    files = [ImageFile(str(path), str(path), "")]
    assert compute_slice_signature(files) != compute_slice_signature(files)
