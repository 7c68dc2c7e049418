import csv
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.datasets.scores import read_logits, read_scores
from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

CLASSES = Vocabulary([ClassDefinition("dog", "dog", ("puppy",)), ClassDefinition("hot dog", "hot dog")])


@pytest.fixture
def write_table(tmp_path):
    (tmp_path / "p").mkdir()
    for name in "abc":
        (tmp_path / "p" / f"{name}.jpg").touch()

    def write(text):
        (tmp_path / "t.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "path,labels / p/a.jpg,dog;hot dog / p/b.jpg,dog / p/c.jpg,",
        'Labels;Notes;File Name / "Dog, Hot_Dog";x;p\\a.jpg / puppy|tree;;p\\b.jpg / ;;p\\c.jpg',
        "path,labels / p/a.jpg,dog,hot dog / p/b.jpg,dog / p/c.jpg",
        "image,tag / p/a.jpg,dog / p/b.jpg,dog / p/c.jpg,tree / ./p/a.jpg,hot dog",
        "path,tags / p/a.jpg,\"['dog', 'hot dog']\" / p/b.jpg,['dog'] / p/c.jpg,[]",
        "```csv / path,labels / p/a.jpg,dog;hot dog. / p/b.jpg,dog / p/c.jpg, / ```",
        "My photos / p/a.jpg,dog,hot dog / p/b.jpg,dog / p/c.jpg",
        "My photos,2024 / p/a.jpg,dog,hot dog / p/b.jpg,dog / p/c.jpg",
        "path,dog,hot dog / p/a.jpg,1,1 / p/b.jpg,1,0 / p/c.jpg,0,0",
        "Pets, 2024 /  / Bild;HOT DOG;Dog;note; / p/a.jpg;TRUE;1,0;ok; / p/b.jpg;no;yes;; / p/c.jpg;0;0;;",
        ",path,dog,hot dog / 0,p/a.jpg,x,X / 1,p/b.jpg,x, / 2,p/c.jpg",
        "path,dog,hot dog / p/a.jpg,1,1 / p/b.jpg,1,-1 / path,dog,hot dog / p/c.jpg,-1,-1",
        "path,dog,hot dog / p/a.jpg,1,? / p/b.jpg,1,0 / p/c.jpg,0,0 / p/a.jpg,?,1",
        "path,label,value / p/a.jpg,dog,1 / p/a.jpg,hot dog,yes / p/b.jpg,dog,1 / p/b.jpg,hot dog,0"
        " / p/c.jpg,dog,0 / p/c.jpg,hot dog,FALSE",
        "Present,Tag,Photo / x,dog,p/a.jpg / x,hot dog,p/a.jpg / x,dog,p/b.jpg / x,tree,p/c.jpg",
        "path,labels,is_valid / p/a.jpg,dog;hot dog,True / p/b.jpg,dog,False / p/c.jpg,,False",
        "path,dog,hot dog,rotated / p/a.jpg,1,1,0 / p/b.jpg,1,,0 / p/c.jpg,,,0",
        "path,dog,hot dog,blurry,offset / p/a.jpg,x,x,no,-1 / p/b.jpg,x,,yes,-1 / p/c.jpg,,,no,0",
        "path,dog,hot dog,Dog / p/a.jpg,1,1,? / p/b.jpg,1,0,1 / p/c.jpg,?,0,0",
        "image_url,img,labels / http://x/1.jpg,p/a.jpg,dog、hot dog / http://x/2.jpg,p/b.jpg,dog / ,p/c.jpg,",
    ],
)
def test_equivalent_table_layouts(write_table, text):
    images = read_image_set(write_table(text), None, CLASSES)
    assert images.ids == ["a", "b", "c"]
    assert images.labels.tolist() == [[1, 1], [1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("text", "labels", "note"),
    [
        ("path,dog,hot dog / p/a.jpg,1, / p/b.jpg,,0", [[1, -1], [-1, 0]], "empty cells read as unknown"),
        ("path,dog,hot dog,cat / p/a.jpg,1,,0 / p/b.jpg,,1,", [[1, -1], [-1, 1]], "as unknown"),
        ("path,dog,hot dog / p/a.jpg,1,? / p/b.jpg,,1", [[1, -1], [0, 1]], "empty cells read as no"),
        ("path,labels / p/a.jpg,dog / p/b.jpg,", [[1, -1], [0, -1]], "unknown: 'hot dog'"),
        ("path,labels / p/a.jpg,dog;hot dog / p/b.jpg,dgo", [[1, 1], [0, 0]], "skipped: 'dgo'"),
        ("path,label,value / p/a.jpg,dog,1 / p/b.jpg,dog,0 / p/b.jpg,hot dog,1", [[1, -1], [0, 1]], "no row"),
        (
            "path,labels / p/a.jpg,dog;hot dog;zz / p/b.jpg,? / p/c.jpg,dog;?",
            [[1, 1], [-1, -1], [1, -1]],
            "zz",
        ),
        ("path,labels / p/a.jpg,dog?;zz / p/b.jpg,N/A / p/c.jpg,hot dog", [[-1, 0], [-1, -1], [0, 1]], "zz"),
    ],
)
def test_omitted_and_uncertain_labels(write_table, text, labels, note):
    images = read_image_set(write_table(text), None, CLASSES)
    assert images.labels.tolist() == labels
    assert note in images.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no images"),
        ("path,dog / p/a.jpg,1 /  / p/b.jpg,0.5", "line 4: '0.5' under 'dog'"),
        ("path,dog / p/a.jpg,0 / p/b.jpg,-1", "both 0 and -1"),
        ("path,dog / p/a.jpg,0 / p/a.jpg,1", "disagree"),
        ("path,dog / p/a.jpg,0,1", "line 2: there are more cells"),
        ("path,dog / p/a.jpg,0 / ,1", "line 3: the image path is empty"),
        ("path,dog / p/gone,0 / p/a.jpg,1", "1 of the 2 images"),
        ("path,cat,cow / p/a.jpg,0,1", "no column named"),
        ("p/a.jpg,0,1", "none of the classes"),
        ("path,labels / p/a.jpg,dog puppy", "put ';' between"),
        ("path,dog,Dog / p/a.jpg,1,1 / p/b.jpg,1,0", "two columns.*b.jpg"),
        ("path,dog,dog / p/a.jpg,x,", "two columns"),
        ("p/a.jpg,dog,1 / p/b.jpg,dog,0", "line 2: if '0' means"),
        ("path,label,ok / p/a.jpg,dog,1 / p/b.jpg,dog,0", "Rename it to 'value'"),
        ("path,label,confidence / p/a.jpg,dog,0.03", "'0.03' under 'confidence'"),
        ("path,label,value / p/a.jpg,dog,1 / p/a.jpg,puppy,0", "disagree"),
    ],
)
def test_invalid_and_ambiguous_tables_are_rejected(write_table, text, cause):
    with pytest.raises(InputError, match=cause):
        read_image_set(write_table(text), None, CLASSES)


def test_classes_may_look_like_headings_formulas_or_lists(write_table):
    classes = Vocabulary.from_names(["=1+1", "salt, pepper", "tag", "photo"])
    column_layout = 'path,\'=1+1,"salt, pepper",tag,photo / p/a.jpg,1,1,0,1'
    assert read_image_set(write_table(column_layout), None, classes).labels.tolist() == [[1, 1, 0, 1]]
    assert read_image_set(write_table("path,tag / p/a.jpg,1 / p/b.jpg,0"), None, classes).labels[
        :, 2
    ].tolist() == [
        1,
        0,
    ]
    list_layout = 'path,labels / p/a.jpg,"\'=1+1;salt, pepper"'
    assert read_image_set(write_table(list_layout), None, classes).labels.tolist() == [[1, 1, -1, -1]]


@pytest.mark.parametrize(
    "text",
    [
        "path,labels / p/a.jpg,labels;notes / p/b.jpg,notes",
        "path,labels,notes / p/a.jpg,labels;notes,blurred / p/b.jpg,notes,",
        "path,labels,notes / p/a.jpg,1,1 / p/b.jpg,0,1",
    ],
)
def test_cells_distinguish_class_column_from_list_column(write_table, text):
    images = read_image_set(write_table(text), None, Vocabulary.from_names(["labels", "notes"]))
    assert images.labels.tolist() == [[1, 1], [0, 1]]


def test_paths_resolve_across_case_and_unicode_normalization(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "été/café.jpg") for form in ("NFC", "NFD"))
    on_disk = [decomposed, "한글.jpg", "IMG.JPG", " a.jpg", "a\rb.jpg", "a\nb.jpg", "a\r\nb.jpg"]
    in_table = [composed, unicodedata.normalize("NFD", "한글.jpg"), "img.jpg", *on_disk[3:]]
    paths = [tmp_path / name for name in on_disk]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[name, number % 2, 0] for number, name in enumerate(in_table)]
        csv.writer(file).writerows([["path", "dog", "hot dog"], *rows, [decomposed, 0, 0]])
    images = read_image_set(tmp_path / "t.csv", None, CLASSES)
    assert (images.paths, images.labels.tolist()) == (paths, [row[1:] for row in rows])
    assert read_scores(tmp_path / "t.csv", paths, CLASSES).tolist() == [row[1:] for row in rows]


@pytest.mark.parametrize(
    "scores",
    [[-3, 0.5, 7.5, 8, 90], [0, 1e-30, 1e-9, 0.5, 1 - 1e-9, 1 - 1e-10, 1], [0, 1], [0.1, 0.9, 1.0001]],
)
def test_external_scores_keep_their_order(write_table, scores):
    rows = "".join(f" / {i}.jpg,{score!r},{scores[0]}" for i, score in enumerate(scores))
    logits = read_logits(
        write_table(f"path,dog,hot dog{rows}"), [f"{i}.jpg" for i in range(len(scores))], CLASSES
    )
    assert np.isfinite(logits).all()
    assert (np.diff(logits[:, 0]) > 0).all()


def test_probabilities_become_logits(write_table):
    logits = read_logits(write_table("path,dog,hot dog / a.jpg,0.5,0.75"), ["a.jpg"], CLASSES)
    np.testing.assert_allclose(logits, [[0, np.log(3)]], rtol=1e-6)


def test_scores_follow_the_manifest_and_the_vocabulary(write_table, tmp_path):
    paths = [tmp_path / "p/b.jpg", tmp_path / "p/a.jpg"]
    file = write_table("path;Hot Dog;cat;dog / p/a.jpg;0,25;;1e-3 / C:\\else\\b.jpg;-2;;0.5 / z.jpg;0;;0")
    np.testing.assert_allclose(read_scores(file, paths, CLASSES), [[0.5, -2], [0.001, 0.25]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,dog / a.jpg,1", "no column for 'hot dog'"),
        ("path,dog,hot dog / a.jpg,1,", "line 2"),
        ("path,dog,hot dog / a.jpg,1,nan", "not a score"),
        ("path,dog,hot dog / x/a.jpg,1,1 / y/a.jpg,0,0", "no row for 1"),
    ],
)
def test_incomplete_scores_are_rejected(write_table, text, cause):
    with pytest.raises(InputError, match=cause):
        read_scores(write_table(text), [Path("elsewhere/a.jpg")], CLASSES)
