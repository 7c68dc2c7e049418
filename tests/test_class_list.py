import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_lib.errors import InputError
from pipeline_lib.vocabulary.class_list import parse_class_strings, read_class_list, resolve_class_list
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary

EXPECTED = (
    ClassDefinition("fox", "fox"),
    ClassDefinition("Red_Fox", "red fox", ("vixen", "renard roux"), "wild", "fox"),
)
TABLE = 'name,synonyms,description,parent\nfox,,,\nRed_Fox,"vixen, renard roux",wild,fox\n'


def write_and_read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_class_list(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_file_has_one_class_per_line(tmp_path, encoding):
    vocabulary = write_and_read(
        tmp_path, "c.txt", "# mine\r\n- café \r\n\r\nmouse:\xa0small, grey\r\n16:9\r\n=1+1", encoding
    )
    assert vocabulary.names == ["café", "mouse", "16:9", "=1+1"]
    assert vocabulary.definitions[1].description == "small, grey"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", TABLE),
        (
            "c.CSV",
            "Classes;;\n;;\nID;Parent;Class;Synonyms;Description\n"
            "1;;fox\n2;fox;Red_Fox;vixen|renard roux;wild",
        ),
        ("c.txt", TABLE.replace(",", "\t").replace("\t renard", ", renard")),
        ("c.yaml", "fox:\nRed_Fox: {synonyms: [vixen, renard roux], description: wild, parent: fox}"),
        (
            "c.yml",
            "classes:\n- fox\n- name: Red_Fox\n"
            "  synonyms: vixen; renard roux\n  description: wild\n  parent: fox",
        ),
    ],
)
def test_tables_and_yaml_agree(tmp_path, name, text):
    assert write_and_read(tmp_path, name, text).definitions == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "names: {0: person, 1: hot dog}"),
        ("c.yaml", "path: ../x\ntrain: images/train\nnc: 2\nnames:\n  1: hot dog\n  0: person"),
        ("c.yaml", "train: a\nnames: ['person', 'hot dog']"),
        ("c.yaml", "- 0: person\n- 1: hot dog"),
        ("c.yaml", "0: {name: person}\n1: {name: hot dog}"),
        ("c.json", '{"1": "person", "7": "hot dog"}'),
        ("c.json", '{\n\t"hot dog": 1,\n\t"person": 0\n}'),
        ("c.json", '{"model_type": "vit", "id2label": {"0": "person", "1": "hot dog"}}'),
        ("c.json", '{"n00007846": "person", "n07697537": "hot dog"}'),
        (
            "c.json",
            '{"images": [], "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "hot dog"}]}',
        ),
        ("c.txt", "{0: 'person',\n 1: 'hot dog'}"),
        ("c.txt", 'CLASSES = [\n  "person",\n  "hot dog",\n]'),
        ("c.txt", "names:\n  0: person\n  1: 'hot dog'"),
        ("c.txt", "0 person\n1 hot dog"),
        ("c.txt", "0\tperson\n1\thot dog"),
        ("c.txt", "0,person\n1,hot dog"),
        ("c.txt", "0 - person\n1 - hot dog"),
        ("c.txt", "1. person\n2) hot dog"),
        ("c.txt", "n00007846 person\nn07697537 hot dog"),
        ("c.txt", "person,\nhot dog;"),
        ("c.txt", "'person',\n“hot dog”,"),
        ("c.txt", "Classes:\nperson\nhot dog"),
        ("c.txt", "My photo tags:\n\n- [x] person\n•\thot dog"),
        ("c.txt", "Class names\nperson\n\ufeffhot dog\u200b"),
        ("c.md", "Holiday\n=====\n## People\n* **person**\n---\n`hot dog`"),
        ("c.csv", "/m/01g317,person\n/m/01b9xk,hot dog"),
        ("c.csv", "label,description\n0,person\n1,hot dog"),
        ("c.csv", "Holiday\n\nName\nperson\nName\nhot dog"),
        ("c.yaml", "```yaml\n-\xa0person\n- \x1b[32mhot dog\x1b[0m\n```"),
        ("c.csv", "tag\nperson\nhot dog"),
        ("c.txt", "Labels\nperson\nhot dog"),
        ("c.csv", "Holiday report\nspecies\nperson\nhot dog"),
        ("c.txt", "species\nperson\nhot dog"),
        ("c.csv", "Species\nperson\nhot dog"),
        ("c.csv", "common_name\nperson\nhot dog"),
        ("c.csv", "species,count\nperson,3\nhot dog,4"),
        ("c.txt", "My holiday tags\nperson\nhot dog"),
        ("c.txt", "Classes for the 2026 survey\n\nlabel\nperson\nhot dog"),
        ("c.txt", "Holiday\n- person\n- hot dog"),
        ("c.txt", "person\n\nhot dog"),
    ],
)
def test_ids_titles_and_list_markers_are_removed(tmp_path, name, text):
    assert write_and_read(tmp_path, name, text).definitions == (
        ClassDefinition("person", "person"),
        ClassDefinition("hot dog", "hot dog"),
    )


@pytest.mark.parametrize(
    "names",
    [
        ["4 wheel drive", "dog"],
        ["1 euro coin", "2 euro coin"],
        ["0", "1", "2"],
        ["train", "tag", "labels"],
        ["name tag", "price tags", "wine labels"],
        ["price tags", "luggage tags"],
        ["1,000 piece puzzle", "jaguar (cat, wild)", "#selfie", "rock 'n' roll", "2.5 inch disk"],
        ["犬", "собака", "كلب", "कुत्ता", "สุนัข", "개", "گربه\u200cها", "🐕"],
    ],
)
def test_unusual_names_are_preserved(tmp_path, names):
    assert write_and_read(tmp_path, "c.txt", "\n".join(names)).names == names
    assert write_and_read(tmp_path, "c.json", json.dumps(names)).names == names
    assert parse_class_strings(names).names == names


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["собака", "кошка", "птица"]),
        ("cp1250", ["pes", "kočka", "pták"]),
        ("cp1250", ["pies", "żółw", "koń"]),
        ("cp1252", ["perro", "niño", "pájaro"]),
        ("cp1252", ["dog", "children’s toy"]),
        ("cp1253", ["σκύλος", "γάτα"]),
        ("cp1254", ["köpek", "kedi", "kuş"]),
        ("shift_jis", ["犬", "猫", "自転車"]),
        ("gbk", ["狗", "猫", "自行车"]),
        ("cp949", ["개", "고양이", "자전거"]),
    ],
)
def test_legacy_encodings_are_decoded(tmp_path, encoding, names):
    assert write_and_read(tmp_path, "c.txt", "\r\n".join(names), encoding).names == names


@pytest.mark.parametrize(
    ("text", "names", "warning"),
    [
        ("tag\ndog", ["dog"], "'tag', is read as a header"),
        ("name\ntag\ndog", ["tag", "dog"], "'name', is read as a header"),
        ("name\nprice tags\ndog", ["price tags", "dog"], "'name', is read as a header"),
        ("My bird list\nrobin", ["robin"], "'My bird list', is read as a title"),
        (
            "0 degrees\n1 person\n2 wheeler",
            ["degrees", "person", "wheeler"],
            "'0 degrees' is the class 'degrees'",
        ),
        ('"0 degrees"\n"1 person"', ["0 degrees", "1 person"], None),
    ],
)
def test_removed_text_is_logged(tmp_path, monkeypatch, text, names, warning):
    messages = []
    for module in ("titles", "class_lines"):
        monkeypatch.setattr(
            f"pipeline_lib.vocabulary.{module}.log.warning", lambda form, *args: messages.append(form % args)
        )
    assert write_and_read(tmp_path, "c.txt", text).names == names
    assert [warning in message for message in messages] == ([True] if warning else [])


def test_commas_need_quotes_in_a_file_and_none_in_python(tmp_path):
    from_file = write_and_read(tmp_path, "c.txt", '"salt, pepper": on a table\n鼠标：电脑设备')
    assert (
        from_file.definitions
        == parse_class_strings(["salt, pepper: on a table", "鼠标: 电脑设备"]).definitions
    )
    assert [(definition.name, definition.description) for definition in from_file] == [
        ("salt, pepper", "on a table"),
        ("鼠标", "电脑设备"),
    ]
    for invalid, message in [("dog", "not one string"), ([1], "must be a string"), ([], "no classes")]:
        with pytest.raises(InputError, match=message):
            parse_class_strings(invalid)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "Name,Group (optional)\nsun,Weather\ndog,\nrain,weather"),
        ("c.yaml", "sun: {group: Weather}\ndog:\nrain: {group: weather}"),
        ("c.json", '[{"name": "sun", "group": "Weather"}, "dog", {"name": "rain", "group": "weather"}]'),
    ],
)
def test_group_names_ignore_letter_case(tmp_path, name, text):
    assert write_and_read(tmp_path, name, text).groups == {"Weather": [0, 2]}


def test_unknown_columns_are_logged(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "pipeline_lib.vocabulary.class_list.log.warning", lambda *args: warnings.append(args[1])
    )
    text = "Name,Synonym 1,Synonym 2,German synonyms,Descripton\ndog,pup,,Hund,a pet"
    assert write_and_read(tmp_path, "c.csv", text).definitions[0].synonyms == ("pup", "Hund")
    assert warnings == ["'Descripton'"]


def test_files_take_precedence_over_built_in_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("coco").mkdir()
    assert [len(read_class_list(Path(name))) for name in ("voc", "coco", "nuswide")] == [20, 80, 81]
    starter = read_class_list(Path("starter"))
    assert 280 <= len(starter) <= 340
    assert "animal" in [starter.names[i] for i in starter.get_ancestors(starter.find("dog"))]
    assert write_and_read(tmp_path, "voc", "dog").names == read_class_list(Path("voc")).names == ["dog"]
    assert resolve_class_list(Path("data/coco")) == Path("data/coco")
    with pytest.raises(InputError, match="coco, nuswide, starter, voc"):
        read_class_list(Path("imagenet"))


def test_yaml_scalars_are_read_as_strings(tmp_path):
    assert write_and_read(tmp_path, "c.yaml", "- no\n- 007\n- mouse: the device").names == [
        "no",
        "007",
        "mouse",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.txt", "\n", "no classes"),
        ("c.txt", "Bird species\nrobin\nwren", "line 1: is 'Bird species' a title or a class"),
        ("c.csv", "Holiday 2026\n\nbeach\ndog", "line 1: is 'Holiday 2026' a title or a class"),
        ("c.txt", "hot dog\nHot_Dog", "'hot dog' and 'Hot_Dog'"),
        ("c.txt", "dog, cat, cow", "one class on each line"),
        ("c.txt", "1990: old\n2020: new", "every name is a number"),
        ("c.txt", "dog, cat, bird\nhorse, cow", "line 1: 'dog, cat, bird' may be several"),
        ("c.txt", "horse\n犬、猫", "line 2.*several"),
        ("c.txt", "'dog', 'cat',\n'cow'", "line 1.*several"),
        ("c.txt", "| dog |\n| cat |", "several"),
        ("c.txt", "name,parent\ndog,", "extension .csv"),
        ("c.txt", "Pets:\ndog\nFood:\npizza", "line 1: is 'Pets:' a heading"),
        ("c.txt", "1 person\n2 people", "starts with a number"),
        ("c.txt", "17 cat\n18 dog\n21 cow\n24 zebra", "starts with a number"),
        ("c.txt", "{\\rtf1\\ansi\n\\f0 dog\\\ncat}", "plain text"),
        ("c.txt", "<!DOCTYPE html>\n<p>dog</p>", "plain text"),
        ("c.csv", "class,title\n0,dog\n1,cat", "only numbers"),
        ("c.csv", "name,Parent 1,Parent 2\ndog,,", "both give the parent"),
        ("c.yaml", "nc: 2\nnames: obj.names", "give that file"),
        ("c.yaml", "a: {group: g}\nb: {group: G, parent: a}", "from the group"),
        ("c.csv", "name,synonyms\ndog,pet\ncat,pet", "'pet' is used by both 'dog' and 'cat'"),
        ("c.csv", "name,synonyms\ndog,pup,hound", "line 2 has more cells"),
        ("c.csv", "dog,a pet", "add a header"),
        ("c.yaml", "dog:\ndog: pet", "'dog' appears twice"),
        ("c.yaml", "dog: {parent: animal}", "'animal', which is not in the list"),
        ("c.yaml", "a: {parent: b}\nb: {parent: a}", "cycle"),
        ("c.yaml", "dog: {synonym: pup}", "dog.synonym"),
        ("c.yaml", "dog: [", "not valid YAML"),
    ],
)
def test_invalid_list_raises_a_specific_error(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        write_and_read(tmp_path, name, text)


def test_class_count_is_limited(tmp_path):
    assert len(write_and_read(tmp_path, "c.txt", "".join(f"kind {i}\n" for i in range(5000)))) == 5000
    with pytest.raises(InputError, match="limit"):
        write_and_read(tmp_path, "c.txt", "".join(f"kind {i}\n" for i in range(25_001)))


def test_find_matches_spelling_variants_and_hierarchy_is_saved(tmp_path):
    voc = Vocabulary.from_names(["aeroplane", "diningtable", "tvmonitor"])
    assert [voc.find(name) for name in ("Airplane", "dining_table", "TV", "dog")] == [0, 1, 2, None]
    Vocabulary(
        [
            ClassDefinition("a", "a", ("x",), parent="B"),
            ClassDefinition("b", "b", parent="c"),
            ClassDefinition("c", "c"),
        ]
    ).save(tmp_path / "v")
    assert Vocabulary.load(tmp_path / "v").get_ancestors(0) == [1, 2]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["c.txt", "c.csv", "c.yaml"]),
    st.lists(st.sampled_from([*'ab:,;-[]{}"#&*? \n\t', "name", "parent"])),
)
def test_arbitrary_file_gives_classes_or_an_input_error(tmp_path_factory, name, pieces):
    try:
        assert all(write_and_read(tmp_path_factory.getbasetemp(), name, "".join(pieces)).names)
    except InputError as error:
        assert name in str(error)
