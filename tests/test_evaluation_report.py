"""The evaluate stage's files, and the report in a real browser."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from dvc_render import VegaRenderer
from PIL import Image
from sklearn.metrics import average_precision_score, confusion_matrix

from pipeline_lib.datasets.image_set import ImageSet, write_labels
from pipeline_lib.datasets.manifest import build_manifest
from pipeline_lib.exporters.heat_map import draw_heat_maps
from pipeline_lib.store.records import write_frame, write_json
from pipeline_lib.vocabulary.vocabulary import Vocabulary
from stages import evaluate

CLASSES = ["<b>", "=1+1", '</script><i x="$(x)">, 猫', "absent"]
GENERATOR = np.random.default_rng(0)
LABELS = (GENERATOR.random((40, 4)) < [0.4, 0.4, 0.4, 0]).astype(np.int8)
SCORES = {"plain": GENERATOR.random((40, 4)), "tagger": 0.3 * LABELS + 0.7 * GENERATOR.random((40, 4))}
THRESHOLDS = [0.3, 0.5, 0.5, 0.5]
IS_SINGLE_LABEL = LABELS.sum(axis=1) == 1
CONFUSION = confusion_matrix(
    LABELS[IS_SINGLE_LABEL].argmax(1), SCORES["tagger"][IS_SINGLE_LABEL].argmax(1), labels=range(4)
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        paths = [Path(f"=<b>'\",{index}.png") for index in range(len(LABELS))]
        for path in paths:
            Image.new("RGB", (40, 30), "teal").save(path)
        images = ImageSet(paths, list(map(str, paths)), CLASSES, LABELS)
        write_frame(Path("data/inputs/eval_images.parquet"), build_manifest(images)[0])
        write_labels(Path("data/eval/labels.parquet"), CLASSES, LABELS)
        Path("data/eval/scores").mkdir()
        for name, scores in SCORES.items():
            np.save(f"data/eval/scores/{name}.npy", scores)
        Path("models/methods/plain").mkdir(parents=True)
        Path("models/methods/plain/losses.csv").write_text("step,loss,part\n0,2,1\n1,0.5,1\n")
        np.save("models/methods/plain/prompts.npy", np.zeros((4, 8, 8, 3), np.uint8))
        counts = {"generated": 9, "user": 0, "templates": 4, "rejected": {"implausible": 1}, "kept": 12}
        write_json(Path("metrics/captions.json"), counts | {"per_class": dict.fromkeys(CLASSES, 3)})
        write_json(Path("metrics/eval_images.json"), {"eval_images": {"images": 40, "unreadable": 2}})
        Vocabulary.from_names(CLASSES).with_options(one_of=True).save(Path("data/inputs/classes.json"))
        write_json(Path("models/tagger/tagger.json"), {"thresholds": {CLASSES[0]: THRESHOLDS[0]}})
        Path("params.yaml").write_text("evaluate: {resamples: 50, seed: 0}")
        evaluate.main()
    return directory, [directory / path for path in paths]


@pytest.fixture
def page(browser):
    """A page that must log no error, request no other file, and escape all names."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))

    def check_request(request):
        if not request.url.startswith(("data:", "blob:")) and not request.url.endswith(".html"):
            problems.append(request.url)

    page.on("request", check_request)
    yield page
    assert page.locator("b, i").count() == 0
    assert page.evaluate(
        "Promise.all([...document.images].map(image => image.decode())).then(all => all.length)"
    )
    assert not problems
    page.close()


def test_summary_and_plot_tables_have_the_expected_values(project):
    directory = project[0] / "metrics"
    summary = json.loads((directory / "summary.json").read_text())
    expected = {
        name: 100 * average_precision_score(LABELS[:, :3], scores[:, :3]) for name, scores in SCORES.items()
    }
    assert summary["map"] == pytest.approx(expected, abs=0.005)
    assert summary["tagger"]["map_low"] < expected["tagger"] < summary["tagger"]["map_high"]
    assert summary["data"]["classes_not_measured"] == 1
    assert (directory / "plots/losses.csv").read_text() == "method,step,loss\nplain,0,2.0\nplain,1,0.5\n"
    rows = list(csv.DictReader((directory / "plots/tagger_per_class.csv").read_text("utf-8").splitlines()))
    assert [row["class"] for row in rows] == ["<b>", "'=1+1", *CLASSES[2:]]
    assert [bool(row["ap"]) for row in rows] == [True, True, True, False]
    assert float(rows[0]["recall"]) == 100  # at the stored threshold, which every positive reaches
    assert summary["data"]["unreadable_images"] == 2
    assert summary["groups"]["all"]["confusion"] == CONFUSION.tolist()
    assert summary["groups"]["all"]["top1_accuracy"] == round(100 * CONFUSION.trace() / CONFUSION.sum(), 2)


def test_class_names_are_not_markup_in_dvc_plots(project):
    rows = list(
        csv.DictReader((project[0] / "metrics/plots/per_class_ap.csv").read_text("utf-8").splitlines())
    )
    template = project[0] / "metrics/plots/dots.json"
    html = VegaRenderer(rows, "AP", template=str(template), x="class", y="ap").generate_html()
    assert len({row["class"] for row in rows}) == 3
    assert (html.count("</script"), "<b>" in html, "<i" in html) == (1, False, False)


def test_report_shows_all_sections_and_sorts_classes(project, page):
    directory, paths = project
    page.goto((directory / "metrics/report.html").as_uri())
    assert page.locator("#methods tbody th").all_text_contents() == ["tagger", "plain"]
    assert "absent" in page.text_content("#not-measured")
    assert "implausible" in page.text_content("#captions")
    assert page.locator("#prompts figcaption").all_text_contents() == CLASSES
    assert page.locator(".matrix tbody th").all_text_contents() == CLASSES
    cells = page.locator(".matrix td:not(:last-child)").all_text_contents()
    assert [int(cell or 0) for cell in cells] == CONFUSION.ravel().tolist()
    totals = page.locator(".matrix td:last-child").all_text_contents()
    assert list(map(int, totals)) == LABELS[IS_SINGLE_LABEL].sum(axis=0).tolist()
    assert page.locator("#curves path").count() == 3
    for section, errors in [
        ("#false-negatives", (LABELS - SCORES["tagger"]) * (SCORES["tagger"] < THRESHOLDS)),
        ("#false-positives", SCORES["tagger"] - LABELS),
    ]:
        image, column = np.unravel_index(errors.argmax(), LABELS.shape)
        assert page.text_content(f"{section} .file") == paths[image].name
        assert page.text_content(f"{section} strong") == CLASSES[column]
    for descending in (False, True):
        page.click("#classes button:text-is('plain')")
        values = list(map(float, page.locator("#classes tbody td:last-child").all_text_contents()))
        assert values == sorted(values, reverse=descending)


def test_heat_map_highlights_the_highest_scoring_region(tmp_path):
    image, maps = Image.new("RGB", (300, 300), "grey"), np.zeros((1, 4, 4))
    maps[0, 0, 3] = 1
    draw_heat_maps(image, maps, ["$\\x$ <b>"], tmp_path / "heat.png")
    panel = np.asarray(Image.open(tmp_path / "heat.png").convert("L"))[-400:-20, -400:-20].astype(int)
    assert panel[40, -40] > 2 * max(panel[40, 40], panel[-40, -40], panel[-40, 40])
