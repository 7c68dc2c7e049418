"""Search on a tiny backbone with random weights, compared with tagging every image."""

import csv
import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.library import search as search_module
from pipeline_lib.library.index import Index
from pipeline_lib.library.search import build_query_tagger, search, search_class
from pipeline_lib.tagger.tagger import Tagger

IMAGE_COUNT = 30


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("library")
    for seed in range(IMAGE_COUNT):
        pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(image_directory / f"={seed}, a.png")
    return image_directory


@pytest.fixture(scope="module")
def index(tiny_tagger, image_directory):
    return Index(Tagger.load(tiny_tagger).encoder, image_directory)


@pytest.fixture(scope="module")
def red_bus(index):
    return build_query_tagger("red bus", index.encoder)


@pytest.fixture
def run_search(tiny_tagger, image_directory, index, monkeypatch):
    monkeypatch.chdir(image_directory)

    def run_search(*arguments, status=0):
        command = ["search", "--tagger", str(tiny_tagger), *arguments]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return list(csv.DictReader(io.StringIO(result.stdout))), result.stderr

    return run_search


def stub_scores(tagger, score):
    def score_batches(batches):
        return np.concatenate([score(features) for features in batches])

    return SimpleNamespace(
        vocabulary=tagger.vocabulary,
        scorers=tagger.scorers,
        class_vectors=tagger.class_vectors,
        score_batches=score_batches,
    )


def stub_matches(tagger, index, rows):
    """Return the tagger with a probability of 0.99 for the images in `rows` and 0.01 for the others."""
    matching = index[:].pooled[rows]

    def score(features):
        return 0.01 + 0.98 * (features.pooled[:, None] == matching).all(2).any(1, True).numpy()

    return stub_scores(tagger, score)


def test_each_row_has_its_own_probability_in_descending_order(index):
    tagger = Tagger.from_classes(["red bus"], backbone=index.encoder.backbone)
    expected = tagger.probabilities(index.paths)[:, 0]
    result = search(index, " red\n bus ", top=100)
    assert sorted(result.rows) == list(range(IMAGE_COUNT))
    np.testing.assert_allclose(result.scores, expected[result.rows], rtol=1e-3)
    assert result.scores == sorted(result.scores, reverse=True)
    assert search(index, "red bus", top=3).rows == result.rows[:3]
    assert search(index, "red bus", rows=range(5)).rows == [row for row in result.rows if row < 5]


@pytest.mark.parametrize("text", ["red bus", "mouse: the computer device"])
def test_added_class_has_the_probabilities_of_its_search(index, tiny_tagger, text):
    tagger = Tagger.load(tiny_tagger).with_class("blue bus").with_class(text).with_class("green bus")
    result = search(index, text, top=IMAGE_COUNT)
    np.testing.assert_allclose(tagger.score(index[result.rows])[:, -2], result.scores, rtol=1e-4)


@pytest.mark.parametrize(
    ("image_count", "best", "matches"), [(15, 0.6, 15), (1500, 0.85, 0), (1500, 0.92, 1500)]
)
def test_match_count_ignores_top_and_chance_matches(index, red_bus, image_count, best, matches):
    library = Index(index.encoder, index.files[:15] * (image_count // 15))
    tagger = stub_scores(red_bus, lambda features: np.full((len(features), 1), best))
    result = search_class(library, tagger, 5)
    assert (len(result.rows), result.matches) == (5, matches)


def test_search_without_matches_reads_one_shortlist(index, red_bus, monkeypatch):
    tagger = stub_matches(red_bus, index, [])
    shortlist = (index.pooled @ red_bus.class_vectors[0].half()).argsort(descending=True, stable=True)[:10]
    read_rows, read_stored_rows = [], index.read_stored_rows

    def record_rows(rows):
        read_rows.extend(rows)
        return read_stored_rows(rows)

    monkeypatch.setattr(index, "read_stored_rows", record_rows)
    monkeypatch.setattr(search_module, "SHORTLIST_SIZE", 10)
    assert search_class(index, tagger, 2).matches == 0
    assert set(read_rows) == set(shortlist.tolist())


@pytest.mark.parametrize(
    ("max_full_count_size", "match_ranks", "expected_count"),
    [
        (IMAGE_COUNT, [0, 8], 2),  # any match continues the search of a small index
        (10, [0, 8], 1),  # the tail of the first shortlist, ranks 6 and 7, has no match
        (10, [0, 7, 8], 3),
        (10, range(IMAGE_COUNT), 8),  # one batch of matches is enough
    ],
)
def test_large_index_shortlist_grows_only_while_its_tail_matches(
    index, red_bus, monkeypatch, max_full_count_size, match_ranks, expected_count
):
    monkeypatch.setattr(search_module, "MAX_FULL_COUNT_SIZE", max_full_count_size)
    monkeypatch.setattr(search_module, "SHORTLIST_SIZE", 8)
    monkeypatch.setattr(search_module, "CALIBRATION_BATCH_SIZE", 8)
    order = (index.pooled @ red_bus.class_vectors[0].half()).argsort(descending=True, stable=True)
    tagger = stub_matches(red_bus, index, order[list(match_ranks)])
    assert search_class(index, tagger, 2).matches == expected_count


def test_image_query_ranks_by_cosine(index, tmp_path):
    with Image.open(index.paths[7]) as image:
        image.resize((200, 150)).save(tmp_path / "copy.jpg", quality=95)
        queries = [7, tmp_path / "copy.jpg", image.copy()]
    cosines = (index[:].pooled @ index[[7]].pooled[0]).numpy()
    assert [search(index, query).rows[0] for query in queries] == [7, 7, 7]
    result = search(index, 7, top=IMAGE_COUNT)
    assert (
        result.rows == list(np.argsort(-cosines))
        and result.matches == (cosines >= search_module.MIN_MATCH_COSINE).sum()
    )
    assert search(index, 7, top=1).matches == result.matches


def test_empty_index_has_no_matches(index, red_bus):
    empty = Index(index.encoder, [])
    assert search(empty, "red bus") == search(empty, Path(index.paths[0])) == ([], [], 0)


@pytest.mark.parametrize(
    ("matches", "options", "row_count", "expected_message"),
    [
        (0, [], 0, "Nothing matches 'red bus'. --top 10"),
        (0, ["--top", "4"], 4, "Nothing matches 'red bus'. These are only"),
        (3, [], 3, "30 searched (0 encoded), 0 failed"),
        (3, ["--top", "5"], 5, "after the first 3 do not match"),
        (25, [], 20, "the best 20 of 25 matches"),
    ],
)
def test_command_lists_matches_as_csv(
    run_search, index, red_bus, monkeypatch, matches, options, row_count, expected_message
):
    monkeypatch.setattr(
        search_module, "build_query_tagger", lambda *_: stub_matches(red_bus, index, slice(matches))
    )
    rows, messages = run_search("red bus", ".", *options)
    assert [row["path"] for row in rows] == [f"'{Path(path).name}" for path in index.paths[:row_count]]
    assert sum(float(row["score"]) >= 0.5 for row in rows) == min(matches, row_count)
    assert expected_message in messages and ("Nothing" in messages) == (not matches)


def test_command_accepts_image_query_and_reports_unreadable_files(run_search, tmp_path):
    (tmp_path / "bad.jpg").write_text("not a image")
    rows, messages = run_search("=3, a.png", ".", str(tmp_path), "--top", "2", status=3)
    assert rows[0]["path"] == "'=3, a.png" and float(rows[0]["score"]) == pytest.approx(1, abs=1e-3)
    assert "bad.jpg: not an image" in messages


@pytest.mark.parametrize("text", ["dog, running: fast", "# 1. {x}", "犬", "caf\udce9", "42", "?"])
def test_any_text_is_one_query(index, text):
    assert len(search(index, text, top=2).rows) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [(" ", "query is empty"), ("x " * 200, "maximum is 300"), ("gone.jpg", "gone.jpg: No such")],
)
def test_invalid_query_is_rejected_before_encoding(run_search, text, message, monkeypatch):
    monkeypatch.setattr("pipeline_lib.library.index.Index", None)
    with pytest.raises(InputError, match=message):
        run_search(text, ".")
