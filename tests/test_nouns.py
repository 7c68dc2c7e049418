"""The noun filter, users' caption files and the labelled corpus."""

import json
from collections import Counter

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_lib.captions.corpus import NounsParams, build_corpus, summarize_corpus
from pipeline_lib.captions.generation import GenerateParams
from pipeline_lib.captions.nouns import NounFilter
from pipeline_lib.captions.templates import LANGUAGES
from pipeline_lib.captions.user_captions import read_captions
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.dictionary import ENTRIES
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary


def find_class_names(vocabulary, caption):
    return [vocabulary.names[i] for i in NounFilter(vocabulary).find_labels(caption)]


@pytest.mark.parametrize(
    ("classes", "caption", "expected"),
    [
        ("knife,mouse,bus,person", "Knives, mice, buses and children.", "knife,mouse,bus,person"),
        ("dog,hot dog", "Two hot-dogs on a plate", "hot dog"),
        ("dog,bear", "A hot dog and some teddy bears", ""),
        ("dog", "The puppy's hot dog", "dog"),
        ("orange,cat", "An orange cat", "cat"),
        ("orange", "A bus in white and orange.", ""),
        ("orange", "An orange on a plate", "orange"),
        ("person,elephant", "A baby elephant", "elephant"),
        ("train,dog", "A man trains his dog while training", "dog"),
        ("train", "A man next to trains", "train"),
        ("car,dog", "A street with no cars, without a dog", ""),
        ("aeroplane,diningtable,sofa", "A jet, a table and a couch", "aeroplane,diningtable,sofa"),
        ("birds,animal,leaf,sports", "A seagull among leaves", "birds,animal,leaf"),
        ("Vegetables,food,furniture,tools", "Two onions on a desk", "Vegetables,food,furniture"),
        ("glasses,wet road", "A glass on wet roads", "wet road"),
        ("C++,C#,猫", "C++ and 猫", "C++,猫"),
    ],
)
def test_noun_filter_labels(classes, caption, expected):
    assert ",".join(find_class_names(Vocabulary.from_names(classes.split(",")), caption)) == expected


@pytest.mark.parametrize(
    ("tag", "caption", "found"),
    [
        (ClassDefinition("orange", "orange", description="the colour"), "An orange cat", True),
        (ClassDefinition("orange", "orange", description="the colour"), "A tangerine", False),
        (ClassDefinition("orange", "orange", description="the fruit"), "An orange cat", False),
        (ClassDefinition("plane", "plane", description="the carpenter's tool"), "A jet", False),
        (ClassDefinition("dog", "dog", description="any breed"), "A poodle", True),
        (ClassDefinition("dog", "dog", ("mutt",)), "A poodle", False),
        (ClassDefinition("dog", "dog", ("mutt",)), "Two mutts", True),
    ],
)
def test_class_definition_overrides_dictionary(tag, caption, found):
    assert bool(find_class_names(Vocabulary([tag]), caption)) == found


def test_every_dictionary_word_finds_its_class():
    for name, entry in ENTRIES.items():
        noun_filter = NounFilter(Vocabulary.from_names([name]))
        assert [
            word for word in [name, *entry.words] if not noun_filter.find_labels(f"Look at the {word}.")
        ] == []


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(min_size=1, max_size=12), st.text())
def test_any_name_and_caption_can_be_filtered(name, caption):
    assert NounFilter(Vocabulary.from_names([name])).find_labels(caption) in ([], [0])


RECORDS = [{"image_id": 139, "caption": "A dog, asleep."}, {"image_id": "0007", "caption": "A café.\n"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", json.dumps({"images": [], "annotations": RECORDS})),
        ("c.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("c.csv", 'caption,image_id\n"A dog, asleep.",139\nA café.,7\n'),
        ("c.csv", "Captions\n\nImage;Caption\nval\\000139.JPG;A dog, asleep.\n;\n7.jpg;A café.\n"),
    ],
)
def test_caption_files_and_evaluation_images(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-16")
    captions = read_captions(tmp_path / name, ["COCO_val2014_000000000139"])
    assert captions.rows() == [("A dog, asleep.", "evaluation image"), ("A café.", None)]


@pytest.mark.parametrize(("text", "expected"), [("", []), ("A, b\r\n\r\n C ", ["A, b", "C"])])
def test_plain_text_has_one_caption_per_line(tmp_path, text, expected):
    (tmp_path / "c.txt").write_bytes(text.encode())
    assert read_captions(tmp_path / "c.txt")["text"].to_list() == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"annotations": [{"bbox": []}]}', "annotations.0.caption"),
        ("c.jsonl", '{"caption": "a"}\n{', "line 2"),
        ("c.csv", "1,A dog", "'caption' column"),
    ],
)
def test_invalid_caption_files_are_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_captions(tmp_path / name)


def create_caption_frame(*rows):
    schema = {"text": pl.String, "reason": pl.String}
    return pl.DataFrame(list(rows), schema, orient="row").with_columns(written_for=None)


@pytest.mark.parametrize("keep", [False, True])
def test_corpus_rows_and_summary(keep):
    vocabulary = Vocabulary(
        [ClassDefinition("fox", "fox"), ClassDefinition("red fox", "red fox", (), "a wild animal", "fox")]
    )
    generated = create_caption_frame(("A red fox!", None), ("A fox flies.", "implausible"), ("A wall.", None))
    params = NounsParams(limit=None, keep_unlabelled=keep)
    kept, dropped = build_corpus(vocabulary, generated, create_caption_frame(("a red fox", None)), params, 0)
    assert kept.row(0) == ("a red fox", [0, 1], "user")
    assert (("A wall.", [], "llm") in kept.rows()) == keep
    assert kept.row(-1) == ("a photo of a red fox, a wild animal.", [0, 1], "template")
    count = len(LANGUAGES["en"].templates)
    assert summarize_corpus(vocabulary, kept, dropped) == {
        "generated": 3,
        "user": 1,
        "templates": 2 * count + 1,
        "rejected": {"duplicate": 1, "implausible": 1} | ({} if keep else {"no class": 1}),
        "kept": 2 * count + 2 + keep,
        "per_class": {"fox": 2 * count + 2, "red fox": count + 2},
        "short_of_text": ["fox", "red fox"],
    }


def test_limit_is_balanced_and_seeded():
    user = create_caption_frame(
        *[
            (f"{name} {i}", None)
            for name, count in [("dog", 90), ("cat", 30), ("cow", 2)]
            for i in range(count)
        ]
    )
    vocabulary, params = (
        Vocabulary.from_names(["dog", "cat", "cow"]),
        NounsParams(limit=22, keep_unlabelled=False),
    )
    first, repeated, other = (
        build_corpus(vocabulary, create_caption_frame(), user, params, seed)[0] for seed in (0, 0, 1)
    )
    assert Counter(text[:3] for text in first.filter(source="user")["text"]) == {
        "dog": 10,
        "cat": 10,
        "cow": 2,
    }
    assert first.equals(repeated) and not first.equals(other)


def test_caption_gets_requested_class_without_dictionary():
    vocabulary = Vocabulary.from_names(["wet road", "car", "van", "mouse"])
    texts = ["The road is wet after the rain.", "A van on a lane.", "A laptop and a computer keyboard."]
    generated = create_caption_frame(*((text, None) for text in texts)).with_columns(
        written_for=pl.Series([0, 2, None])
    )
    params = NounsParams(limit=None, keep_unlabelled=True, dictionary=False)
    kept, dropped = build_corpus(vocabulary, generated, create_caption_frame(), params, 0)
    assert kept["labels"].to_list()[:3] == [[0], [2], []]
    with_dictionary = build_corpus(
        vocabulary, generated, create_caption_frame(), params.model_copy(update={"dictionary": True}), 0
    )[0]
    assert with_dictionary["labels"].to_list()[:2] == [[], [1, 2]]
    assert summarize_corpus(vocabulary, kept, dropped)["short_of_text"] == vocabulary.names


@pytest.mark.parametrize(
    ("limit", "classes", "expected"), [(None, 1000, 25), (4000, 20, 25), (4000, 1000, 4), (0, 5, 0)]
)
def test_caption_limit_bounds_per_class(limit, classes, expected):
    assert (
        GenerateParams(per_class=25, style="scene", temperature=1)
        .with_caption_limit(limit, classes)
        .per_class
        == expected
    )
