"""A caption of an evaluation image is dropped, wherever the file stores the image's name."""

import json
import unicodedata

import pytest

from pipeline_lib.captions.user_captions import read_captions

NAMES, TEXTS = ["café 1.jpg", "b.jpg"], ["A dog, asleep.", "A cat."]
PAIRS = list(zip(NAMES, TEXTS, strict=True))
HEADINGS = ["photo", "Picture", "file_name", "img", "Image Path", "Bild"]


def format_lines(template):
    return "\n".join(template.format(name=name, text=text) for name, text in PAIRS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("c.csv", f"id,{heading},caption\n" + format_lines('7,{name},"{text}"')) for heading in HEADINGS),
        *(("c.jsonl", "\n".join(json.dumps({key: n, "caption": t}) for n, t in PAIRS)) for key in HEADINGS),
        ("c.csv", "photo_id,caption\ncafé 1,A dog, asleep.\nb,A cat."),
        ("c.csv", "image_id,source,caption\n" + format_lines('7,https://example.org/{name}?w=1,"{text}"')),
        ("c.txt", "image,caption\n" + format_lines("{name},{text}")),
        ("c.txt", "image_name| comment_number| comment\n" + format_lines("{name}| 0| {text}")),
        ("c.txt", format_lines("{name}#0\t{text}")),
        ("c.txt", format_lines('{name},"{text}"')),
        ("c.txt", format_lines("{text}\tphotos/{name}")),
        ("c.txt", "000139.jpg A dog, asleep.\nb.jpg: A cat."),
        ("c.txt", "139\tA dog, asleep.\n7\tA cat."),
        ("c.json", json.dumps([{"image": name, "caption": [text]} for name, text in PAIRS])),
        (
            "c.json",
            json.dumps(
                {
                    "images": [{"id": i, "file_name": name} for i, name in enumerate(NAMES)],
                    "annotations": [{"id": 139, "image_id": i, "caption": t} for i, t in enumerate(TEXTS)],
                }
            ),
        ),
    ],
)
def test_captions_of_evaluation_images_are_dropped(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    captions = read_captions(tmp_path / name, ["139", unicodedata.normalize("NFD", "eval/Café 1.JPG")])
    assert captions.rows() == [(TEXTS[0], "evaluation image"), (TEXTS[1], None)]


def test_prose_lines_are_not_split(tmp_path):
    prose = ['A "big dog, with text', "3 dogs; one is 1.5 m tall", "A photo, a caption and a file."]
    (tmp_path / "c.txt").write_text("\n".join(prose))
    assert read_captions(tmp_path / "c.txt", ["3"]).rows() == [(line, None) for line in prose]
