"""Class suggestions: the ranking on constructed logits, the written file, and the command."""

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.store.tensors import load_tensors
from pipeline_lib.suggestion import ranking
from pipeline_lib.suggestion.candidates import CANDIDATES, HYPERNYMS_BY_ROLE, assign_parents
from pipeline_lib.suggestion.class_file import Suggestion, Suggestions
from pipeline_lib.suggestion.ranking import ScoredClasses, rank_candidates
from pipeline_lib.suggestion.suggest import suggest
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.reference_embeddings import BUNDLED_DIRECTORY, ReferenceEmbeddings
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.reference_concepts import HYPONYMS, REFERENCE_CONCEPTS

IMAGE_COUNT = 12
PETS = Suggestions(
    [Suggestion("dog", 7, "animal"), Suggestion("cat", 3, "animal")], [Suggestion("animal", 10)], 12, 12, []
)


@pytest.fixture(scope="module")
def reference():
    """The bundled embeddings of the default backbone, which need no download."""
    (path,) = BUNDLED_DIRECTORY.iterdir()
    return ReferenceEmbeddings(load_tensors(path)["vectors"])


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("images")
    for seed in range(IMAGE_COUNT):
        pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(image_directory / f"{seed}.png")
    return image_directory


@pytest.fixture
def backbone(backbones, monkeypatch):
    """A backbone with random weights. Its logits are low, so every candidate with an image is accepted."""
    monkeypatch.setattr(ranking, "MIN_CONFIDENCE", 0)
    monkeypatch.setattr(ranking, "MIN_NOVEL_COUNT_PER_TOP_LOGIT", 0.1)
    return backbones["vit"]


def create_scored_classes(reference, rows_by_name, logit=5):
    logits = torch.full((200, len(rows_by_name)), -6.0)
    for column, rows in enumerate(rows_by_name.values()):
        logits[list(rows), column] = logit
    whitened = reference.whitened[[REFERENCE_CONCEPTS.index(name) for name in rows_by_name]]
    return ScoredClasses(list(rows_by_name), whitened, logits)


def rank_names(reference, candidate_rows, listed_rows=None, logit=5):
    listed = create_scored_classes(reference, listed_rows) if listed_rows else None
    return rank_candidates(create_scored_classes(reference, candidate_rows, logit), listed, (), reference, 10)


def run_suggest(*arguments):
    return CliRunner().invoke(app, ["suggest", *map(str, arguments)], catch_exceptions=False)


def test_candidates_are_ranked_by_image_count_and_absent_ones_are_left_out(reference):
    rows = {"dog": range(10), "zebra": [], "pizza": range(10, 50), "boat": range(50, 70), "kite": [70]}
    assert rank_names(reference, rows) == ["pizza", "boat", "dog"]


def test_candidate_without_a_confident_image_is_left_out(reference):
    assert rank_names(reference, {"dog": range(100)}, logit=0.5) == []


def test_synonyms_and_co_occurring_near_synonyms_are_left_out(reference):
    rows = {"airplane": range(30), "airliner": range(30, 50), "grass": range(50, 90), "lawn": range(70, 100)}
    assert rank_names(reference, rows) == ["grass", "airplane"]


def test_similar_classes_with_different_images_are_both_suggested(reference):
    assert rank_names(reference, {"bicycle": range(30), "motorcycle": range(30, 50)}) == [
        "bicycle",
        "motorcycle",
    ]


def test_candidate_that_a_listed_class_explains_ranks_below_a_rarer_one(reference):
    rows = {"tennis ball": range(40), "frisbee": range(100, 110)}
    assert rank_names(reference, rows) == ["tennis ball", "frisbee"]
    assert rank_names(reference, rows, {"tennis racket": range(10, 50)})[0] == "frisbee"


def test_categories_of_the_list_rank_first(reference):
    rows = {"kitchen": range(40), "zebra": range(40, 60)}
    assert rank_names(reference, rows, {"cow": range(100, 110), "goat": range(110, 120)}) == [
        "zebra",
        "kitchen",
    ]


def test_roles_name_hypernyms():
    assert {name for names in HYPERNYMS_BY_ROLE.values() for name in names} <= HYPONYMS.keys()


def test_parent_is_suggested_or_groups_two_classes():
    parents = assign_parents(["puppy", "dog", "cat", "apple", "banana", "car"], listed=())
    assert parents == {
        **{"puppy": "dog", "dog": "animal", "cat": "animal", "apple": "fruit", "banana": "fruit"},
        **{"car": None, "animal": None, "fruit": None},
    }


def test_listed_hypernym_is_not_added_again():
    assert assign_parents(["dog", "cat"], listed={"animal"}) == {"dog": None, "cat": None}


@given(
    names=st.just(CANDIDATES) | st.lists(st.sampled_from(CANDIDATES), min_size=1, max_size=40, unique=True),
    suffix=st.sampled_from([".yaml", ".txt"]),
)
def test_any_selection_is_read_back_with_its_parents(tmp_path_factory, names, suffix):
    parents = assign_parents(names, listed=())
    path = tmp_path_factory.mktemp("list") / f"classes{suffix}"
    Suggestions([Suggestion(name, 1, parent) for name, parent in parents.items()], [], 1, 1, []).save(path)
    assert {definition.name: definition.parent for definition in read_class_list(path)} == parents
    assert list(yaml.safe_load(path.read_text())) == list(parents)


def test_description_in_braces_is_still_a_text_list(tmp_path):
    (tmp_path / "classes.txt").write_text("dog\nset: {a or b}")
    assert read_class_list(tmp_path / "classes.txt").names == ["dog", "set"]


def test_save_replaces_its_own_output_and_backs_up_edits(tmp_path):
    path = tmp_path / "classes.yaml"
    PETS.save(path)
    PETS.save(path)
    assert list(tmp_path.iterdir()) == [path]
    edited = path.read_text() + "fox:\n"
    path.write_text(edited)
    PETS.save(path)
    assert [backup.read_text() for backup in tmp_path.glob("classes.backup-*.yaml")] == [edited]


def test_save_replaces_another_file_only_with_force_and_a_backup(tmp_path):
    path = tmp_path / "classes.yaml"
    path.write_text("fox:\n")
    with pytest.raises(InputError, match="--force"):
        PETS.save(path)
    assert path.read_text() == "fox:\n"
    PETS.save(path, force=True)
    assert [backup.read_text() for backup in tmp_path.glob("classes.backup-*.yaml")] == ["fox:\n"]


def test_command_writes_a_list_that_builds_and_then_suggests_other_classes(
    image_directory, backbone, tmp_path
):
    path = tmp_path / "classes.yaml"
    options = ["--backbone", backbone, "--top", 3]
    assert run_suggest(image_directory, "-o", path, *options).exit_code == 0
    first_names = Tagger.from_classes(path, backbone=backbone).classes
    assert run_suggest(image_directory, *options).stdout == path.read_text()

    additions = run_suggest(image_directory, "--classes", path, *options).stdout
    path.write_text(path.read_text() + additions)
    assert read_class_list(path).names == first_names + list(yaml.safe_load(additions))


def test_counts_scale_to_the_collection_and_unreadable_files_are_reported(
    image_directory, backbone, tmp_path
):
    for path in image_directory.iterdir():
        path.copy_into(tmp_path)
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    original = suggest(image_directory, backbone=backbone, top=3)
    doubled = suggest([image_directory, tmp_path], backbone=backbone, top=3)
    assert original.classes
    assert doubled.classes == [
        Suggestion(entry.name, 2 * entry.count, entry.parent) for entry in original.classes
    ]
    assert (doubled.image_count, doubled.sample_size, len(doubled.failures)) == (
        2 * IMAGE_COUNT,
        IMAGE_COUNT,
        1,
    )


def test_command_writes_no_file_without_suggestions(image_directory, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "MIN_CONFIDENCE", 100)
    result = run_suggest(image_directory, "-o", tmp_path / "classes.yaml", "--backbone", backbone)
    assert "no list was written" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "classes.csv"], "must end in .yaml"),
        (["-o", "mine.yaml"], "not a class list that wordsight wrote"),
        (["--classes", "mine.yaml", "-o", "./mine.yaml", "--force"], "is the list given to --classes"),
        (["--classes", "missing.txt"], "missing.txt is not a file"),
        (["--language", "de"], "needs a class list"),
    ],
)
def test_invalid_option_is_an_error_and_changes_no_file(
    image_directory, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("fox:\n")
    with pytest.raises(InputError, match=message):
        run_suggest(image_directory, *options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.yaml": "fox:\n"}


def test_collection_without_readable_images_is_an_error(backbone, tmp_path):
    with pytest.raises(InputError, match="no images in"):
        suggest(tmp_path, backbone=backbone)
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match="no image is readable"):
        suggest(tmp_path, backbone=backbone)
