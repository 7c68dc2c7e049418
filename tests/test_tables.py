import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_lib.errors import InputError
from pipeline_lib.store import text_tables
from pipeline_lib.store.text_tables import (
    escape_formula,
    read_numbered_rows,
    read_rows,
    read_text,
    unescape_formula,
)

ROWS = [["path", "labels"], ["a, b.jpg", "café;dog"], ["c.jpg", "cat, “big”"], ["d.jpg", ""]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_rows_are_equal_in_every_encoding_and_separator(tmp_path, encoding, separator):
    file = tmp_path / "table.csv"
    with file.open("w", encoding=encoding, newline="") as out:
        csv.writer(out, delimiter=separator).writerows([ROWS[0], [], ["", ""], *ROWS[1:]])
    assert read_rows(file) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("dog\n cat \n", [(1, ["dog"]), (2, ["cat"])]),
        ("sep=;\na,b;c\n", [(2, ["a,b", "c"])]),
        ("Pets, 2024\n\na;b\nc;d\n", [(1, ["Pets, 2024"]), (3, ["a", "b"]), (4, ["c", "d"])]),
        ('a,"b\nc"\rd, "e,f"', [(1, ["a", "b\nc"]), (3, ["d", "e,f"])]),
        ("", []),
    ],
)
def test_rows_keep_their_line_numbers(tmp_path, text, rows):
    (tmp_path / "t").write_text(text, newline="")
    assert list(read_numbered_rows(tmp_path / "t")) == rows


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"]), max_size=12),
    st.sampled_from([0, 250_000]),
)
def test_utf8_is_always_detected(tmp_path_factory, text, ascii_length):
    file = tmp_path_factory.getbasetemp() / "utf8.txt"
    file.write_text("a" * ascii_length + text, encoding="utf-8")
    assert read_text(file).removeprefix("a" * ascii_length) == text


def test_unclosed_quotation_mark_is_rejected(tmp_path):
    (tmp_path / "t").write_text('path,labels\na.jpg,"dog\nb.jpg,cat\n')
    with pytest.raises(InputError, match="line 2"):
        read_rows(tmp_path / "t")


def test_binary_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "t.xlsx").write_bytes(b"PK\x03\x04\x14\x00\x00")
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "t.xlsx")
    monkeypatch.setattr(text_tables, "MAX_BYTES", 3)
    with pytest.raises(InputError, match="limit"):
        read_text(tmp_path / "t.xlsx")


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@\ta1 "))
def test_escape_formula_prevents_formulas_and_round_trips(text):
    escaped = escape_formula(text)
    assert not escaped.startswith(tuple("=+-@\t"))
    assert unescape_formula(escaped) == text
