"""SigLIP2, the default backbone, tags real images correctly through the public API."""

import io
import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

from pipeline_lib.backbones.features import unit
from pipeline_lib.calibration.competition import find_competitors
from pipeline_lib.captions.corpus import CORPUS_SCHEMA
from pipeline_lib.captions.templates import LANGUAGES
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.records import write_frame
from pipeline_lib.suggestion.suggest import suggest
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.training.word_senses import filter_captions_by_sense
from pipeline_lib.vocabulary.class_list import parse_class_strings
from pipeline_lib.vocabulary.reference_concepts import REFERENCE_CONCEPTS
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from stages import nouns
from wordsight import Tagger

BACKBONE = "ViT-B-16-SigLIP2"
CLASS_BY_FILE_NAME = {
    "chelsea.png": "cat",
    "coffee.png": "coffee",
    "motorcycle_left.png": "motorbike",
    "rocket.jpg": "rocket",
}
IMAGE_PATHS = [str(files("skimage") / "data" / name) for name in CLASS_BY_FILE_NAME]
GRASS_PATH = str(files("skimage") / "data" / "grass.png")


@pytest.fixture(scope="module")
def tagger():
    return Tagger.from_classes([*CLASS_BY_FILE_NAME.values(), "dog", "potted plant"])


@pytest.fixture(scope="module")
def feature_batches(tagger):
    """Return the features of the four images and of the grass, for use with other class lists."""
    return list(tagger.encoder.encode_images([*IMAGE_PATHS, GRASS_PATH]))


def predict_tags(tagger, feature_batches):
    rows = tagger.score_batches(feature_batches)
    return [[name for name, p in zip(tagger.classes, row, strict=True) if p >= 0.5] for row in rows]


def test_each_image_gets_exactly_its_expected_tag(tagger):
    assert [list(tags) for tags in tagger.tag_all([*IMAGE_PATHS, GRASS_PATH])] == [
        *([n] for n in CLASS_BY_FILE_NAME.values()),
        [],
    ]
    with open(IMAGE_PATHS[0], "rb") as file:  # noqa: PTH123
        content = file.read()
        assert (
            tagger.tag(file)
            == tagger.tag(content)
            == tagger.tag(io.BytesIO(content))
            == tagger.tag(IMAGE_PATHS[0])
        )


def test_one_of_allows_images_without_a_tag(feature_batches):
    assert predict_tags(Tagger.from_classes(["cat", "dog"], one_of=True), feature_batches) == [
        ["cat"],
        [],
        [],
        [],
        [],
    ]


def test_hypernym_tags_images_of_its_hyponyms(feature_batches):
    assert predict_tags(Tagger.from_classes(["animals", "vehicle"]), feature_batches)[:3] == [
        ["animals"],
        [],
        ["vehicle"],
    ]


def test_related_classes_do_not_remove_a_true_tag(feature_batches):
    objects = ["cat", "motorbike"]
    related = ["tabby cat", "whiskers", "motorcycle repair", "garage", "red motorbike"]
    alone = Tagger.from_classes(objects).score_batches(feature_batches)
    together = Tagger.from_classes(objects + related).score_batches(feature_batches)
    assert alone[0, 0] > 0.5 and alone[2, 1] > 0.5
    assert together[:, :2] == pytest.approx(alone, abs=0.15)


@pytest.mark.parametrize(
    ("first", "second", "expected_weight"),
    [
        ("horse", "horse riding", 0),
        ("skyscraper", "skyline", 0),
        ("christmas", "christmas tree", 0),
        ("dog", "puppy", 0),
        ("zebra", "wild animal", 0),
        ("car", "wheel", 0),
        ("bus", "something red", 0),
        ("poodle", "husky", 1),
        ("cat", "dog", 1),
        ("rose", "tulip", 1),
        ("something red", "something blue", 1),
    ],
)
def test_only_exclusive_classes_compete(first, second, expected_weight):
    reference = ReferenceEmbeddings.load(BACKBONE)
    sentences = reference.vectors[[REFERENCE_CONCEPTS.index(first), REFERENCE_CONCEPTS.index(second)]]
    competitors = find_competitors(reference, sentences, Vocabulary.from_names([first, second]))
    assert competitors.weights.sum(1).tolist() == pytest.approx([expected_weight] * 2, abs=0.05)


def test_attribute_class_is_detected():
    colour = Image.open(files("skimage") / "data" / "astronaut.png")
    tags = Tagger.from_classes(["black and white"]).tag_all([colour, colour.convert("L")])
    assert list(map(bool, tags)) == [False, True]


def test_german_class_names_tag_correctly(feature_batches):
    german = Tagger.from_classes(["Katze", "Motorrad", "Hund"], language="de")
    assert predict_tags(german, feature_batches) == [["Katze"], [], ["Motorrad"], [], []]


@pytest.mark.parametrize(
    ("classes", "sense"),
    [
        (["mouse", "rat", "hamster"], "field mouse"),
        (["mouse", "keyboard", "laptop"], "computer mouse"),
        (["mouse: the rodent", "laptop"], "field mouse"),
    ],
)
def test_other_classes_or_description_select_word_sense(classes, sense):
    data = TrainingData(BACKBONE, parse_class_strings(classes), None, 0, get_cache_directory())
    assert (
        REFERENCE_CONCEPTS[(data.reference_embeddings.vectors @ data.class_embeddings.sentences[0]).argmax()]
        == sense
    )


@pytest.mark.parametrize(
    ("others", "labelled", "added"),
    [(["keyboard", "laptop"], [1, 2], "computer mouse"), (["rat", "hamster"], [0, 2], "field mouse")],
)
def test_generated_captions_in_the_other_sense_lose_their_label(others, labelled, added):
    rows = [
        ("A little brown mouse nibbles seeds in the grass.", [0], "llm"),
        ("A wireless computer mouse on a desk.", [0], "llm"),
        ("A mouse.", [0], "user"),
    ]
    data = TrainingData(BACKBONE, parse_class_strings(["mouse", *others]), None, 0, get_cache_directory())
    result = filter_captions_by_sense(
        pl.DataFrame(rows, CORPUS_SCHEMA, orient="row"),
        data.vocabulary,
        data.reference_embeddings,
        data.embed,
    )
    assert [row for row, labels in enumerate(result["labels"][:3]) if 0 in labels] == labelled
    assert result.row(3) == (f"a photo of a {added}.", [0], "template")


def test_caption_metrics_count_only_the_intended_sense(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = {"seed": 0, "backbone": BACKBONE, "captions": {"path": "captions.txt"}}
    params["nouns"] = {"limit": None, "keep_unlabelled": False}
    Path("params.yaml").write_text(json.dumps(params))
    Path("captions.txt").write_text("\n")
    parse_class_strings(["mouse", "keyboard", "laptop"]).save(Path("data/inputs/classes.json"))
    texts = [f"A little brown mouse nibbles {food} in the grass." for food in ("seeds", "corn", "berries")]
    judged = pl.DataFrame({"text": texts, "reason": None, "written_for": 0})
    write_frame(Path("data/captions/judged.parquet"), judged)
    nouns.main()
    assert "mouse" in json.loads(Path("metrics/captions.json").read_bytes())["short_of_text"]


def test_bundled_reference_embeddings_match_text_encoder():
    assert ReferenceEmbeddings.get_bundled_path(BACKBONE).exists(), (
        "reference_concepts.yaml has changed: run benchmarks.calibration"
    )
    data = TrainingData(BACKBONE, None, None, 0, get_cache_directory())
    fresh = data.embed([LANGUAGES["en"].templates[0].format(entry) for entry in REFERENCE_CONCEPTS[::200]])
    assert (data.reference_embeddings.whiten(unit(fresh)) * data.reference_embeddings.whitened[::200]).sum(
        1
    ).min() > 0.97


def test_importing_the_package_loads_no_heavy_library():
    check = "import sys, wordsight; sys.exit(bool({'torch', 'numpy', 'PIL'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_suggest_finds_the_subjects_and_then_those_that_a_list_leaves_out():
    names = {suggestion.name for suggestion in suggest(IMAGE_PATHS).classes}
    assert {"cat", "coffee", "motorcycle", "rocket"} <= names
    assert "dog" not in names
    additions = {suggestion.name for suggestion in suggest(IMAGE_PATHS, ["cat", "motorbike"]).classes}
    assert additions & {"cat", "coffee", "motorcycle", "rocket"} == {"coffee", "rocket"}
