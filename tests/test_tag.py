"""`wordsight tag` and `explain` as a user runs them, on a tiny backbone with random weights."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pillow_heif
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from pipeline_lib.backbones.image_encoder import ImageEncoder
from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.cli.main import app
from pipeline_lib.errors import InputError
from pipeline_lib.exporters import tables
from pipeline_lib.exporters.directories import LINKS_KIND, open_link_writer
from pipeline_lib.exporters.output_directory import OutputDirectory
from pipeline_lib.library import encoding
from pipeline_lib.library.predictor import TaggedImage, select_tags
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.vocabulary import Vocabulary

IMAGE_NAMES = ["=1+1.png", "a, b.JPG", "sub/$(x).png", "sub/犬.webp"]
EXPORT_OPTIONS = ("--links", "../links", "--imagefolder", "../set", "--label-studio", "../tasks.json")


def save_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 48)).save(path)


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def read_scores(path):
    header, *rows = parse_csv(Path(path).read_text(encoding="utf-8"))
    return header, [row[0] for row in rows], np.array([row[1:] for row in rows], np.float32)


@pytest.fixture
def run_command(tiny_tagger, tmp_path, tmp_path_factory, monkeypatch):
    """Return a function that runs a subcommand on the tiny tagger, in a directory of four images."""
    towers = get_cache_directory() / "towers"
    for seed, name in enumerate(IMAGE_NAMES):
        save_image(tmp_path / "photos" / name, seed)
    monkeypatch.chdir(tmp_path / "photos")
    # Each test needs an empty cache, since all tests use images with the same content.
    monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
    (get_cache_directory() / "towers").symlink_to(towers)

    def run_command(*arguments, command="tag", status=0):
        result = CliRunner().invoke(app, [command, str(tiny_tagger), *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


def forbid_encoding(monkeypatch):
    monkeypatch.setattr(ImageEncoder, "_runtime", property(lambda _: pytest.fail("the weights were loaded")))


def test_every_output_agrees_with_the_python_api(run_command, tiny_tagger):
    tagger = Tagger.load(tiny_tagger)
    expected = tagger.probabilities(IMAGE_NAMES)
    best = [tagger.classes[index] for index in expected.argmax(1)]
    options = (".", "--threshold", "0", "--top", "1")

    printed = parse_csv(run_command(*options, "--scores", "../scores.csv").stdout)
    header, paths, scores = read_scores("../scores.csv")
    assert header == ["path", *tagger.classes]
    assert paths == ["'=1+1.png", *IMAGE_NAMES[1:]]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert [row[:2] for row in printed] == [["path", "tag"], *map(list, zip(paths, best, strict=True))]

    assert run_command(*options, "-o", "../tags.jsonl").stdout == ""
    lines = map(json.loads, Path("../tags.jsonl").read_bytes().splitlines())
    assert {line["path"]: next(iter(line["tags"])) for line in lines} == dict(
        zip(IMAGE_NAMES, best, strict=True)
    )

    run_command(*options, "-o", "../tags.parquet")
    table = pq.read_table("../tags.parquet").to_pydict()
    assert (table["path"], table["tags"]) == (IMAGE_NAMES, [[name] for name in best])
    assert np.array_equal(np.ravel(table["probabilities"]), scores.max(1))

    line = run_command(*options, "--format", "table").stdout.splitlines()[0]
    assert line.split(maxsplit=1) == [IMAGE_NAMES[0], f"{best[0]} {scores[0].max():.0%}"]


def test_unreadable_files_are_reported_and_others_are_tagged(run_command):
    Path("text.jpg").write_text("not an image")
    Path("cut.png").write_bytes(Path(IMAGE_NAMES[0]).read_bytes()[:200])
    Path("gone.jpg").symlink_to("nowhere")
    Path("film.mov").touch()
    for _ in range(2):  # a failure is never cached
        result = run_command(".", "--scores", "../scores.csv", status=3)
        assert all(f"failed: {name}: " in result.stderr for name in ("text.jpg", "cut.png", "gone.jpg"))
        assert "left out: 1 video (.mov)" in result.stderr and result.stderr.endswith(", 3 failed\n")
        assert len(read_scores("../scores.csv")[1]) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_tag_accepts_non_utf8_file_name(run_command):
    shutil.copy(IMAGE_NAMES[0], os.fsdecode(b"caf\xe9.png"))
    run_command(".", "-o", "../tags.parquet", "--xmp", "--threshold", "0", *EXPORT_OPTIONS)
    assert "caf\\xe9.png" in pq.read_table("../tags.parquet")["path"].to_pylist()


def test_rerun_encodes_only_new_and_changed_images(run_command, monkeypatch):
    monkeypatch.setattr(encoding, "WINDOW_SIZE", 3)
    assert "(4 encoded)" in run_command(".").stderr
    save_image(Path("new.png"), 10)
    before = Path(IMAGE_NAMES[0]).stat()
    save_image(Path(IMAGE_NAMES[0]), 11)
    os.utime(IMAGE_NAMES[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "5 tagged (2 encoded)" in run_command(".").stderr
    assert "5 tagged (5 encoded)" in run_command(".", "--no-cache", "--scores", "../fresh.csv").stderr
    forbid_encoding(monkeypatch)
    run_command(".", "--scores", "../cached.csv")
    np.testing.assert_allclose(read_scores("../cached.csv")[2], read_scores("../fresh.csv")[2], atol=1e-5)


def test_feature_cache_is_used_without_cached_scores(run_command, monkeypatch):
    run_command(".", "--scores", "../first.csv")
    assert "(2 encoded)" in run_command("sub", "--feature-cache", "../features").stderr
    assert "(2 encoded)" in run_command(".", "--feature-cache", "../features", "--no-cache").stderr
    forbid_encoding(monkeypatch)
    run_command(".", "--feature-cache", "../features", "--no-cache", "--scores", "../second.csv")
    np.testing.assert_allclose(read_scores("../second.csv")[2], read_scores("../first.csv")[2], atol=1e-5)


def test_sidecar_writing_is_idempotent_and_leaves_images_unchanged(run_command, tiny_tagger):
    Path(IMAGE_NAMES[1] + ".xmp").write_text("<broken")
    original_bytes = {name: Path(name).read_bytes() for name in IMAGE_NAMES}
    assert "was left as it is" in run_command(".", "--xmp", "--threshold", "0", status=3).stderr
    sidecars = {path: path.read_bytes() for path in Path().rglob("*.xmp")}
    assert read_keywords(IMAGE_NAMES[0]) == set(Tagger.load(tiny_tagger).classes)
    run_command(".", "--xmp", "--threshold", "0", status=3)
    assert {path: path.read_bytes() for path in Path().rglob("*.xmp")} == sidecars
    assert {name: Path(name).read_bytes() for name in IMAGE_NAMES} == original_bytes


def read_keywords(image):
    root = ElementTree.parse(f"{image}.xmp")
    return {item.text for item in root.iterfind("{*}RDF/{*}Description/{*}subject/*/{*}li")}


def test_rerun_updates_sidecars_and_untag_removes_them(run_command):
    before = set(Path().rglob("*"))
    run_command(".", "--xmp", "--threshold", "0")
    printed = parse_csv(run_command(".", "--xmp", "--threshold", "0", "--top", "1").stdout)
    assert [read_keywords(name) for name in IMAGE_NAMES] == [{row[1]} for row in printed[1:]]
    messages = CliRunner().invoke(app, ["untag", "."]).stderr
    assert "4 keywords removed from 4 images" in messages and "sidecars" not in messages
    assert set(Path().rglob("*")) == before


def test_answers_apply_to_every_output_and_sidecar(run_command, tiny_tagger):
    tagger = shutil.copytree(tiny_tagger, "../pets")
    arguments = ["tag", tagger, IMAGE_NAMES[1], "--xmp", "--threshold", "0", "--scores", "../scores.csv"]
    CliRunner().invoke(app, arguments)
    assert "dog" in read_keywords(IMAGE_NAMES[1])
    Path("../pets-answers.csv").write_text(f'path,cat,dog\n"photos/{IMAGE_NAMES[1]}",1,0\n')
    printed = parse_csv(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert [row[1] for row in printed[1:]] == ["cat", "red car"] and read_keywords(IMAGE_NAMES[1]) == {
        "cat",
        "red car",
    }
    assert read_scores("../scores.csv")[2][0, :2].tolist() == [1, 0]


def test_answers_override_thresholds_and_top():
    rule = TagRule.create(Vocabulary.from_names("abcd"), 0, top=2)
    probabilities = np.float32([1, 1, 0.9, 0.1])
    image = select_tags("x.jpg", probabilities, rule, {0: False, 3: True})
    assert list(image.tags.items()) == [("d", 1), ("b", 1)] and image.probabilities[[0, 3]].tolist() == [0, 1]


def test_explain_writes_heat_maps(run_command, tiny_tagger):
    assert run_command(IMAGE_NAMES[1], command="explain").stdout == "a, b-explained.png\n"
    run_command(
        IMAGE_NAMES[1],
        "--class",
        Tagger.load(tiny_tagger).classes[0].upper(),
        "-o",
        "one.png",
        command="explain",
    )
    with Image.open("one.png") as figure:
        assert figure.width > 2 * figure.height  # the image and one map


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scores", *IMAGE_NAMES[:2]], "must end in .csv"),
        ([".", "-o", "x.csv", "--scores", "./x.csv"], "both name"),
        ([".", "--threshold", "50"], "from 0 to 1"),
        ([".", "--threshold", "unicorn=0.5"], "no class 'unicorn'"),
        (["*.tiff"], "no image or directory matches"),
        (["empty"], "no images in empty"),
        ([".", "typo"], "typo: No such file"),
        ([".", "--links", "sub", "--force"], "not a folder of links"),
        ([".", "--links", "x", "--imagefolder", "x"], "both name"),
    ],
)
def test_invalid_arguments_raise_input_error(run_command, arguments, message):
    Path("empty").mkdir()
    with pytest.raises(InputError, match=message):
        run_command(*arguments)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("tags", ["../tags.csv", "../tags.jsonl", "../tags.parquet"])
def test_earlier_outputs_are_replaced_unless_no_image_is_tagged(run_command, tags):
    outputs = ("-o", tags, "--scores", "../scores.csv", *EXPORT_OPTIONS)
    run_command(".", *outputs)
    run_command("sub", *outputs)
    assert len(read_scores("../scores.csv")[1]) == 2
    assert not list(Path("..").glob("*backup*"))
    Path("bad.jpg").write_text("not an image")
    before = read_files("..")
    run_command("bad.jpg", *outputs, status=3)
    assert read_files("..") == before


@pytest.mark.parametrize(
    ("option", "name", "content"),
    [
        ("-o", "labels.csv", "path,labels\na.jpg,dog\n"),
        ("-o", "scores.csv", "path,cat\na.jpg,0.100000001\n"),
        ("-o", "labels.jsonl", '{"path": "a.jpg", "tags": ["dog"]}'),
        ("-o", "data.parquet", "PAR1"),
        ("--scores", "labels.csv", "path,cat,dog,red car\na.jpg,1,0,0\n"),
        ("--scores", "labels.csv", "path,cat,dog,red car\na.jpg,1.0,0.5,0.0\n"),
        ("--scores", "labels.csv", "path,cat,dog,red car\na.jpg,,0.100000001,x\n"),
        ("--scores", "another.csv", "path,cat\na.jpg,0.123456789012\n"),
        ("--scores", "tags.csv", "path,tag,probability\na.jpg,dog,0.9\n"),
        ("--label-studio", "export.json", '[\n{"data": {}, "annotations": []}\n]'),
    ],
)
def test_unrecognized_file_is_replaced_only_with_force(run_command, option, name, content):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=f"{name} exists.*--force"):
        run_command(".", option, name)
    assert Path(name).read_text() == content
    run_command(".", option, name, "--force")
    assert Path(name).read_bytes() != content.encode()
    assert [backup.read_text() for backup in Path().glob("*.backup-*")] == [content]


@pytest.mark.parametrize(
    ("option", "name"),
    [("-o", "tags.csv"), ("-o", "tags.jsonl"), ("--scores", "all.csv"), ("--label-studio", "tasks.json")],
)
def test_every_edit_of_an_output_is_backed_up(run_command, option, name):
    arguments = (".", "--threshold", "0", option, name)
    run_command(*arguments)
    original = Path(name).read_bytes()
    Path(name).chmod(0o600)
    edits = {original.replace(b"dog", replacement, 1) for replacement in (b"fox", b"elk")}
    for edited in edits:
        Path(name).write_bytes(edited)
        run_command(*arguments)
        assert Path(name).read_bytes() == original
    backups = list(Path().glob("*.backup-*"))
    assert {backup.read_bytes() for backup in backups} == edits
    assert all(backup.stat().st_mode & 0o777 == 0o600 for backup in backups)


def test_no_cache_leaves_no_file_and_the_class_list_is_printed(run_command, backbones, tmp_path, monkeypatch):
    Path("classes.txt").write_text("cat\nred car\n")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("WORDSIGHT_CACHE", str(tmp_path / "cache"))
    arguments = ["tag", "classes.txt", ".", "--backbone", backbones["vit"], "--no-cache", "-o", "tags.csv"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "classes.txt has 2 classes: 'cat', 'red car'\n" in result.stderr and "4 tagged" in result.stderr
    assert not (tmp_path / "cache").exists()
    assert not list((tmp_path / "temporary").glob("wordsight*"))
    assert "classes" not in run_command(".").stderr


def test_label_studio_urls_are_relative_to_the_document_root(run_command, tmp_path, monkeypatch):
    def export_first_url():
        run_command("sub", "--label-studio", "tasks.json")
        return unquote(json.loads(Path("tasks.json").read_bytes())[0]["data"]["image"])

    assert export_first_url() == "/data/local-files/?d=sub/$(x).png"
    monkeypatch.setenv("LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT", str(tmp_path))
    assert export_first_url() == "/data/local-files/?d=photos/sub/$(x).png"
    before = read_files(".")
    monkeypatch.setenv("LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT", str(tmp_path / "other"))
    with pytest.raises(InputError, match="is not in a subdirectory of LABEL_STUDIO"):
        export_first_url()
    assert read_files(".") == before


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "svg", "pdf"])
def test_heat_maps_replace_only_heat_maps(run_command, suffix):
    output_path = f"b.{suffix}"
    shutil.copy(IMAGE_NAMES[1], output_path)
    with pytest.raises(InputError, match="--force"):
        run_command(IMAGE_NAMES[0], "-o", output_path, command="explain")
    run_command(IMAGE_NAMES[0], "-o", output_path, "--force", "--class", "dog", command="explain")
    run_command(IMAGE_NAMES[0], "-o", output_path, "--class", "dog", command="explain")


def test_replaced_output_keeps_its_symlink_mode_and_owner(run_command):
    target = "../target.csv"
    run_command("sub", "-o", target)
    Path(target).chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target, 1234, 5678)
    before = Path(target).stat()
    Path("tags.csv").symlink_to(target)
    run_command(".", "-o", "tags.csv")
    after = Path(target).stat()
    assert Path("tags.csv").is_symlink() and IMAGE_NAMES[1] in Path(target).read_text(encoding="utf-8")
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_links_imagefolder_and_label_studio_outputs_match_tags(run_command):
    pillow_heif.register_heif_opener()
    Image.open(IMAGE_NAMES[1]).transpose(Image.Transpose.ROTATE_90).save("sub/test.heic")
    lines = map(json.loads, run_command(".", "--format", "jsonl", *EXPORT_OPTIONS).stdout.splitlines())
    tags = {Path(line["path"]).resolve(): list(line["tags"]) for line in lines}
    pairs = {(image, tag) for image in tags for tag in tags[image]}
    assert pairs and {(link.resolve(), link.parent.name) for link in Path("../links").glob("*/*")} == pairs

    rows = list(map(json.loads, Path("../set/metadata.jsonl").read_bytes().splitlines()))
    assert {Path(row["path"]).resolve(): row["labels"] for row in rows} == tags
    for row in rows:
        with Image.open(Path("../set", row["file_name"])) as exported, Image.open(row["path"]) as image:
            assert exported.format != "HEIF" and exported.size == image.size

    choices = ElementTree.parse("../tasks.xml").find("Choices")
    assert [choice.get("value") for choice in choices] == ["cat", "dog", "red car"]
    for task in json.loads(Path("../tasks.json").read_bytes()):
        image = Path(Path.cwd().parent, unquote(task["data"]["image"].removeprefix("/data/local-files/?d=")))
        results = [r for r in task["predictions"][0]["result"] if r["from_name"] == choices.get("name")]
        assert [tag for result in results for tag in result["value"]["choices"]] == tags.pop(image)
    assert not tags
    assert "5 tagged" in run_command("..").stderr  # the exported links are skipped


def test_links_have_safe_names_and_preserve_user_files(tmp_path):
    classes, image_names, output_path = (
        ["../up", "a/b", "a:b", "dog"],
        ["x/1.jpg", "y/1.JPG"],
        tmp_path / "links",
    )
    for image in image_names:
        save_image(tmp_path / image, 0)

    def write_links(tags):
        with open_link_writer(OutputDirectory(output_path, LINKS_KIND), classes) as write:
            for image in image_names:
                write(TaggedImage(str(tmp_path / image), dict.fromkeys(tags, 1.0), None))
        return sorted(path.relative_to(output_path).as_posix() for path in output_path.glob("*/*"))

    names = ["1 (2).JPG", "1.jpg"]
    assert write_links(classes) == [
        f"{subdirectory}/{name}" for subdirectory in ("_._up", "a_b (2)", "a_b", "dog") for name in names
    ]
    (output_path / "dog/1.jpg").unlink()
    (output_path / "dog/1.jpg").write_text("user content")
    assert write_links(["dog"]) == ["dog/1 (2).jpg", "dog/1 (3).JPG", "dog/1.jpg"]
    assert write_links([]) == ["dog/1.jpg"] and (output_path / "dog/1.jpg").read_text() == "user content"


def test_full_disk_preserves_old_output_and_cached_features(run_command, monkeypatch):
    for seed in range(12):
        save_image(Path(f"{seed}.png"), 100 + seed)
    old = "path,cat\na.jpg,0.100000001\n"
    Path("../scores.csv").write_text(old)
    put = Cache.put

    def put_once(cache, entries):
        put(cache, entries)
        if cache.path.name.startswith("images"):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Cache, "put", put_once)
        patch.setattr(encoding, "WINDOW_SIZE", 4)
        run_command(".", "--scores", "../scores.csv")
    assert sorted(path.name for path in Path("..").iterdir()) == ["photos", "scores.csv"]
    assert Path("../scores.csv").read_text() == old
    assert 12 <= int(run_command(".").stderr.removeprefix("16 tagged (").split()[0]) < 16


def test_killed_run_resumes_from_cache(run_command, tiny_tagger):
    for seed in range(40):
        save_image(Path(f"{seed}.png"), 100 + seed)
    # The process blocks at the last image, so that it cannot exit before it is killed.
    script = """
import time
from pipeline_lib.cli.main import main
from pipeline_lib.library import predictor

select_tags = predictor.select_tags

def block_at_last_image(path, *arguments):
    if path.endswith(".webp"):
        time.sleep(600)
    return select_tags(path, *arguments)

predictor.select_tags = block_at_last_image
main()
"""
    command = [sys.executable, "-u", "-c", script, "tag"]
    command += [tiny_tagger, ".", "--format", "jsonl", "--scores", "../scores.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = list(islice(process.stdout, 8))
        process.kill()
    assert len(printed) == 8 and not Path("../scores.csv").exists()
    summary = run_command(".", "--scores", "../scores.csv").stderr
    assert int(summary.partition("(")[2].split()[0]) <= 44 - 8
    run_command(".", "--scores", "../fresh.csv", "--no-cache")
    np.testing.assert_allclose(read_scores("../scores.csv")[2], read_scores("../fresh.csv")[2], atol=1e-5)


def test_class_thresholds_apply_and_formula_names_are_escaped(tmp_path):
    classes = ["=1+1", "Dog", "<b>"]
    rule = TagRule.create(Vocabulary.from_names(classes)).override_with_options(
        ["=1+1=0.1", "dog=0.9", "0.6"]
    )
    tags = rule.tags(np.float32([0.2, 0.8, 0.6]))
    assert list(tags) == ["<b>", "=1+1"]
    stream = io.StringIO()
    write = tables.create_csv_tag_writer(stream)
    write(TaggedImage("@a.jpg", tags, None))
    write(TaggedImage("b\r.jpg", {}, None))
    expected = [["'@a.jpg", "<b>", "0.6"], ["'@a.jpg", "'=1+1", "0.2"], ["b\r.jpg", "", ""]]
    assert parse_csv(stream.getvalue())[1:] == expected

    close = np.float32([1, np.nextafter(np.float32(1), np.float32(0)), 1e-30])
    with tables.open_score_writer(str(tmp_path / "scores.csv"), classes) as write:
        write(TaggedImage("a.jpg", {}, close))
    header, _, scores = read_scores(tmp_path / "scores.csv")
    assert header == ["path", "'=1+1", "Dog", "<b>"] and np.array_equal(scores[0], close)


def test_cli_imports_no_heavy_library_and_prints_one_line_errors(tmp_path):
    script = "import sys; from pipeline_lib.cli.main import main; print(*sys.modules); main()"
    command = [sys.executable, "-c", script, "tag", "tagger", "a.jpg", "--scores", "b.jpg"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert not {"torch", "numpy", "dvc", "polars", "pydantic", "PIL"} & set(process.stdout.split())
    assert (process.returncode, process.stderr) == (1, "error: --scores b.jpg: the name must end in .csv\n")


def test_inference_imports_no_training_library():
    script = (
        "import sys, pipeline_lib.cli.outputs, pipeline_lib.library.predictor, pipeline_lib.methods.probe; "
    )
    script += "from pipeline_lib.methods.registry import get_method; "
    script += "[get_method(name) for name in sys.argv[1:]]; print(*sys.modules)"
    methods = ["ridge", "zeroshot", "tai_dpt", "pvp", "tai_pp", "concept"]
    loaded = subprocess.check_output([sys.executable, "-c", script, *methods], text=True).split()
    assert "pipeline_lib.methods.ridge" in loaded
    assert not {"nltk", "inflect", "open_clip", "transformers", "dvc"} & set(loaded)
