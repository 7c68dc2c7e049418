"""Keyword ownership in sidecars."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xmp_helpers import (
    DIGIKAM,
    LIGHTROOM,
    MICROSOFT,
    RATING,
    SUBJECT,
    create_image,
    edit_metadata,
    format_bag,
    format_xmp,
    get_sidecar_path,
    read_as_immich,
    read_xmp,
    save_as_darktable,
    tag_image,
    untag_image,
)

from pipeline_lib.errors import InputError

DOG, CAT = "animal>dog", "animal>cat"


@pytest.fixture
def image(tmp_path):
    return create_image(tmp_path / "a.jpg")


def test_tags_are_written_under_their_parents(image):
    properties = read_xmp(tag_image(image, DOG, "café"))
    assert properties[SUBJECT] == {"dog", "café"}
    assert properties[LIGHTROOM] == {"animal|dog", "café"}
    assert DIGIKAM not in properties


def test_separator_in_a_class_name_does_not_create_a_level(image):
    properties = read_xmp(tag_image(image, "tv/monitor", "a|b"))
    assert properties[LIGHTROOM] == {"tv/monitor", "a/b"}
    assert properties[DIGIKAM] == {"tv|monitor", "a|b"}
    assert untag_image(image) == 2
    assert not get_sidecar_path(image).exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("body", "attributes", "user_keywords"),
    [
        ("", "", set()),
        (format_bag("dc:subject", "Dog"), "", {"Dog"}),
        ("<dc:subject><rdf:Seq><rdf:li>x</rdf:li></rdf:Seq></dc:subject>", "", {"x"}),
        ("<dc:subject>Rome</dc:subject>", "", {"Rome"}),
        ("", 'dc:subject="Rome"', {"Rome"}),
    ],
)
def test_untag_restores_an_existing_sidecar(image, body, attributes, user_keywords, encoding):
    content = format_xmp(f"<!-- note -->{body}", f'xmp:Rating="5" xmp:Label="a&#10;b" {attributes}')
    get_sidecar_path(image).write_bytes(content.encode(encoding))
    sidecar = tag_image(image, "dog", "café")
    expected = {*user_keywords, "café"} | (set() if "Dog" in user_keywords else {"dog"})
    assert [read_xmp(sidecar)[key] for key in (SUBJECT, LIGHTROOM)] == [expected, expected]
    untag_image(image)
    subject = {SUBJECT: user_keywords} if user_keywords else {}
    assert read_xmp(sidecar) == {RATING: "5", "Xmp.xmp.Label": "a\nb", **subject}
    assert b"<!-- note -->" in sidecar.read_bytes()


def test_tagger_replaces_its_keywords_whatever_its_classes(image):
    sidecar = tag_image(image, DOG)
    edit_metadata(sidecar, {SUBJECT: ["dog", "Rome"]})
    properties = read_xmp(tag_image(image, "rain"))
    assert properties[SUBJECT] == properties[LIGHTROOM] == {"Rome", "rain"}
    assert read_xmp(tag_image(image)) == {SUBJECT: {"Rome"}}


def test_taggers_with_the_same_classes_keep_separate_keywords(image):
    tag_image(image, DOG, CAT)
    assert read_xmp(tag_image(image, tagger_id="other"))[SUBJECT] == {"dog", "cat"}
    tag_image(image, DOG, tagger_id="other")
    assert read_xmp(tag_image(image))[SUBJECT] == {"dog"}
    assert not tag_image(image, tagger_id="other").exists()


@pytest.mark.parametrize("lock_type", ["directory", "file"])
def test_concurrent_processes_lose_no_keywords_and_leave_no_lock_files(tmp_path, monkeypatch, lock_type):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    directory = tmp_path / "images"
    directory.mkdir()
    images = [create_image(directory / f"{index}.jpg") for index in range(40)]
    script = """
import sys, pathlib, xmp_helpers
if sys.argv[3] == "file":
    sys.modules["fcntl"] = None  # as on Windows
print(flush=True)
sys.stdin.read()
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.jpg")):
    xmp_helpers.tag_image(path, sys.argv[2], tagger_id=sys.argv[2])
"""
    script = f"import sys; sys.path[:0] = {sys.path!r}{script}"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    names = {"dog", "cat", "fox"}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, directory, name, lock_type], **options)
        for name in names
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [read_xmp(get_sidecar_path(image))[SUBJECT] for image in images] == [names] * len(images)
    assert {path.suffix for path in directory.iterdir()} == {".jpg", ".xmp"}


@pytest.mark.parametrize(
    "deletion",
    [
        {SUBJECT: ["cat"], LIGHTROOM: ["cat"]},
        {SUBJECT: ["cat"]},
        {DIGIKAM: ["cat"]},
    ],
    ids=["darktable", "subject only", "Immich"],
)
@pytest.mark.parametrize("intermediate_tags", [["dog", "cat"], ["cat"], []])
def test_deleted_keyword_does_not_return(image, deletion, intermediate_tags):
    sidecar = tag_image(image, "dog", "cat")
    edit_metadata(sidecar, deletion)
    tag_image(image, *intermediate_tags)
    properties = read_xmp(tag_image(image, DOG, "cat"))
    assert properties[SUBJECT] == properties[LIGHTROOM] == read_as_immich(image) == {"cat"}


@pytest.mark.parametrize(
    ("retyped", "runs_in_between"),
    [("animal|dog", True), ("animal|Dog", False), ("dog", False), ("Pets|dog", False)],
)
def test_untag_keeps_a_retyped_keyword(image, retyped, runs_in_between):
    sidecar = tag_image(image, DOG, CAT)
    save_as_darktable(sidecar, "animal|cat")
    if runs_in_between:
        tag_image(image, DOG, CAT)
    save_as_darktable(sidecar, "animal|cat", retyped)
    assert untag_image(image) == 1
    assert read_xmp(sidecar) == {LIGHTROOM: {retyped}, SUBJECT: set(retyped.split("|"))}


@pytest.mark.parametrize("edit", [{SUBJECT: ["Dog"]}, {SUBJECT: ["dog"], LIGHTROOM: []}])
def test_untag_keeps_a_keyword_retyped_as_a_subject(image, edit):
    sidecar = tag_image(image, DOG)
    edit_metadata(sidecar, edit)
    untag_image(image)
    assert read_xmp(sidecar) == {SUBJECT: set(edit[SUBJECT])}


@pytest.mark.parametrize("user_subjects", [[], ["animal"], ["Dog"]])
def test_untag_removes_parents_unless_the_user_had_them(image, user_subjects):
    subjects = ["Rome", *user_subjects]
    sidecar = get_sidecar_path(image)
    sidecar.write_text(
        format_xmp(format_bag("dc:subject", *subjects) + format_bag("lr:hierarchicalSubject", "Rome"))
    )
    tag_image(image, DOG)
    edit_metadata(sidecar, {SUBJECT: sorted(read_xmp(sidecar)[SUBJECT] | {"animal"})})
    untag_image(image)
    assert read_xmp(sidecar) == {SUBJECT: set(subjects), LIGHTROOM: {"Rome"}}


def test_untag_removes_keywords_that_digikam_repeated_in_other_lists(image):
    sidecar = tag_image(image, DOG)
    rome = '<Category Assigned="1">Rome</Category>'
    animal = '<Category Assigned="0">animal<Category Assigned="1">dog</Category></Category>'
    paths, categories = ["Rome", "animal/dog"], "Xmp.acdsee.categories"
    save_as_darktable(sidecar, "Rome", "animal|dog")
    edit_metadata(
        sidecar, {DIGIKAM: paths, MICROSOFT: paths, categories: f"<Categories>{animal}{rome}</Categories>"}
    )
    untag_image(image)
    expected = {key: {"Rome"} for key in (SUBJECT, LIGHTROOM, DIGIKAM, MICROSOFT)}
    assert read_xmp(sidecar) == expected | {categories: f"<Categories>{rome}</Categories>"}


@pytest.mark.parametrize("embedded", [None, format_bag("digiKam:TagsList", "trips/hills")])
def test_darktable_edits_reach_immich(tmp_path, embedded):
    image = create_image(tmp_path / "a.jpg", embedded)
    sidecar = get_sidecar_path(image)
    sidecar.write_text(format_xmp(attributes='xmp:Rating="1"'))
    save_as_darktable(sidecar, "trips|hills", "sunny")
    tag_image(image, DOG)
    save_as_darktable(sidecar, "trips|hills", "trips|coast", "animal|dog")
    tag_image(image, DOG)
    assert read_as_immich(image) == {"trips/hills", "trips/coast", "animal/dog"}
    untag_image(image)
    expected = {SUBJECT: {"trips", "hills", "coast"}, LIGHTROOM: {"trips|hills", "trips|coast"}}
    assert read_xmp(sidecar) == expected | {RATING: "1"}


@pytest.mark.parametrize("saved", [["dog", "Rome"], ["Rome"]], ids=["after a sync", "before a sync"])
def test_keyword_added_in_immich_reaches_darktable_and_survives_untag(image, saved):
    sidecar = tag_image(image, "dog")
    edit_metadata(sidecar, {DIGIKAM: saved})
    assert read_xmp(tag_image(image, "dog"))[LIGHTROOM] == read_as_immich(image) == {"dog", "Rome"}
    untag_image(image)
    assert read_xmp(sidecar) == {DIGIKAM: {"Rome"}}


@given(st.lists(st.text("<>&\"']=$(x)犬", min_size=1), min_size=1, max_size=4))
def test_any_name_is_written_once_as_text(names):
    names = sorted({f"{index}{name}".replace(">", "]]") for index, name in enumerate(names)})
    with tempfile.TemporaryDirectory() as directory:
        image = create_image(Path(directory, "a.gif"))
        sidecar = tag_image(image, *names)
        assert read_xmp(sidecar)[SUBJECT] == set(names)
        inode = sidecar.stat().st_ino
        assert tag_image(image, *names[::-1]).stat().st_ino == inode
        assert untag_image(image) == len(names)
        assert not sidecar.exists()


TAGGER_RUNS = st.tuples(st.sampled_from("ab"), st.sets(st.sampled_from(["animal|dog", "animal|cat", "rain"])))
USER_EDITS = st.tuples(st.just("user"), st.sampled_from(["animal|dog", "rain", "animal|fox", "trips|coast"]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(TAGGER_RUNS | USER_EDITS, max_size=8), st.booleans())
def test_any_sequence_of_runs_and_edits_matches_a_set_model(steps, has_digikam_list):
    """A user's step toggles one keyword in darktable. A run of a tagger with no tags follows it."""
    with tempfile.TemporaryDirectory() as directory:
        embedded = format_bag("digiKam:TagsList", "Rome") if has_digikam_list else None
        image = create_image(Path(directory, "a.jpg"), embedded)
        sidecar = get_sidecar_path(image)
        sidecar.write_text(format_xmp(attributes='xmp:Rating="1"'))
        save_as_darktable(sidecar, "Rome")
        user_keywords, rejected, claims, expected = {"Rome"}, set(), {}, {"Rome"}
        for actor, value in steps:
            if actor == "user":
                if value in expected:
                    user_keywords.discard(value)
                    rejected |= {value} & set().union(*claims.values())
                else:
                    user_keywords.add(value)
                save_as_darktable(sidecar, *sorted(expected ^ {value}))
                tag_image(image, tagger_id="idle")
            else:
                claims[actor] = value
                tag_image(image, *(keyword.replace("|", ">") for keyword in value), tagger_id=actor)
            expected = user_keywords | (set().union(*claims.values()) - rejected)
            assert read_xmp(sidecar)[LIGHTROOM] == expected
            if any(claims.values()):
                assert read_as_immich(image) == {keyword.replace("|", "/") for keyword in expected}
        untag_image(image)
        levels = {name for keyword in user_keywords for name in keyword.split("|")}
        assert read_xmp(sidecar) == {RATING: "1", LIGHTROOM: user_keywords, SUBJECT: levels}


@pytest.mark.parametrize(
    ("names", "attributes", "owner"),
    [
        (["a.jpg"], "", "a.jpg"),
        (["a.jpg"], 'crs:RawFileName="a.CR2"', None),
        (["a.jpg", "a.png"], "", None),
        (["a.jpg", "a.png", "a.NEF"], 'photoshop:SidecarForExtension="JPG"', "a.jpg"),
        (["a.jpg", "a.NEF", "a.dng"], "", "a.NEF"),
        (["a.jpg.png", "a.jpg", "a.dng"], "", "a.dng"),
    ],
)
def test_shared_sidecar_gets_the_tags_of_at_most_one_image(tmp_path, names, attributes, owner):
    (tmp_path / "a.xmp").write_text(format_xmp(attributes=attributes), encoding="utf-8")
    for name in names:
        (tmp_path / name).touch()
    for name in names[::-1]:
        tag_image(tmp_path / name, name)
    subjects = {path.name: read_xmp(path).get(SUBJECT) for path in tmp_path.glob("*.xmp")}
    assert subjects == {f"{name}.xmp": {name} for name in names if name != owner} | {
        "a.xmp": owner and {owner}
    }


def format_record(text):
    return format_xmp(f'<w:Record xmlns:w="urn:wordsight:xmp:1/">{text}</w:Record>')


@pytest.mark.parametrize(
    "content",
    [
        format_xmp()[:200],
        "<notes/>",
        format_xmp("<dc:subject><x:a/></dc:subject>"),
        format_record("[1]"),
        format_record('{"format_version": 1}'),
        format_record('{"format_version": 2, "claims": {"a": [[]]}}'),
        format_record('{"format_version": 3}'),
    ],
    ids=range(7),
)
def test_invalid_sidecar_is_reported_and_left_unchanged(image, content):
    get_sidecar_path(image).write_bytes(content.encode())
    with pytest.raises(InputError, match=r"a\.jpg\.xmp was left as it is"):
        tag_image(image, DOG)
    assert get_sidecar_path(image).read_bytes() == content.encode()
