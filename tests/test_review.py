"""The `Review` API: questions, answers, undo, added classes and audits."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from review_helpers import create_images, is_cat, read_cells, replace_classes
from scipy.stats import hypergeom

from pipeline_lib.annotations.paths import ReviewPaths
from pipeline_lib.datasets.read import read_image_set
from pipeline_lib.errors import InputError
from pipeline_lib.library.index import Index
from pipeline_lib.projects.answers import add_project_class
from pipeline_lib.review import images as review_images
from pipeline_lib.review.audit import Audit, Stratum
from pipeline_lib.review.history import apply_answer
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import write_frame
from pipeline_lib.tagger.fine_tuning import fine_tune
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.labels import propagate_labels
from pipeline_lib.vocabulary.vocabulary import ClassDefinition, Vocabulary
from wordsight import Review


@pytest.fixture(scope="module")
def tagger(tiny_tagger):
    return Tagger.load(tiny_tagger)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return create_images(tmp_path_factory.mktemp("images"), 60)


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "labels.csv"


def answer_about_cats(review, count):
    for _ in range(count):
        image, name = review.question("cat")
        review.answer(image, name, is_cat(image))


def test_review_equals_training_on_the_same_table(tagger, images, table_path):
    review = Review(tagger, images[:40], labels=table_path)
    assert review.tagger is tagger and not table_path.exists()
    answer_about_cats(review, 15)
    targets = np.array([is_cat(image) for image in images[40:]])
    before, after = (
        ((model.probabilities(images[40:])[:, 0] > 0.5) == targets).mean()
        for model in (tagger, review.tagger)
    )
    assert after >= 0.85 and after > before

    image_set = read_image_set(table_path, None, tagger.vocabulary)
    trained = fine_tune(tagger, Index(tagger.encoder, image_set.paths)[:], torch.from_numpy(image_set.labels))
    expected = trained.probabilities(images)
    np.testing.assert_allclose(review.tagger.probabilities(images), expected, atol=1e-5)
    browsed = {scored.photo: scored.probability for scored in review.browse("cat")}
    np.testing.assert_allclose([browsed[image] for image in images[:40]], expected[:40, 0], atol=5e-3)


def test_most_uncertain_question_comes_first_and_none_repeats(tagger, images, table_path):
    review = Review(tagger, images[:4], labels=table_path)
    assert (
        review.question("dog").photo == images[np.abs(tagger.probabilities(images[:4])[:, 1] - 0.5).argmin()]
    )
    asked = []
    for question in iter(review.question, None):
        assert review.question() == question
        asked.append(question)
        if len(asked) % 4 == 0:
            review.skip(*question)
        else:
            review.answer(*question, True)
    assert len(asked) == len(set(asked)) == 12 and len(read_cells(table_path)) == 9
    assert all(status.done for status in review.status())


def test_confidently_predicted_class_gets_questions(tagger, images, table_path):
    tensors = tagger.calibration.tensors
    confident = tensors | {"bias": tensors["bias"] + torch.tensor([0, -12, 12])}
    review = Review(
        replace(tagger, calibration=replace(tagger.calibration, tensors=confident)), images, labels=table_path
    )
    for _ in range(20):
        image, name = review.question()
        review.answer(image, name, is_cat(image))
    assert all(status.yes + status.no for status in review.status())


def test_second_review_continues_without_double_counting(tagger, images, table_path, tmp_path):
    first = Review(tagger, images[:20], labels=table_path)
    answer_about_cats(first, 5)
    first.tagger.save(tmp_path / "fine-tuned")
    second = Review(Tagger.load(tmp_path / "fine-tuned"), images[20:40], labels=table_path)
    answer_about_cats(second, 5)
    assert len(read_cells(table_path)) == 10 and second.photos == images[20:40]
    status = second.status()[0]
    assert status.yes + status.no == 10
    expected = Review(tagger, images[0], labels=table_path).tagger
    np.testing.assert_allclose(second.tagger.probabilities(images), expected.probabilities(images), atol=0.01)


def test_withdrawn_answer_is_removed_from_fine_tuned_tagger(tagger, images, table_path, tmp_path):
    first = Review(tagger, images[:2], labels=table_path)
    first.answer(images[0], "cat", True)
    first.answer(images[1], "dog", False)
    second = Review(first.tagger, images[:2], labels=table_path)
    second.answer(images[0], "cat", None)
    np.testing.assert_allclose(
        second.tagger.probabilities(images), first.tagger.probabilities(images), atol=5e-3
    )
    assert list(map(second.tagger.load_answers().get, images[:2])) == [{}, {1: False}]


def test_undo_and_withdrawal_restore_the_question(tagger, images, table_path):
    review = Review(tagger, images[:9], labels=table_path)
    question = review.question("cat")
    first = review.answer(*question, True)
    review.answer(images[0], "dog", False)
    review.undo(first)
    assert read_cells(table_path) == {("00.png", "dog"): 0} and review.question("cat") == question
    review.skip(*question)
    assert review.question("cat") != question
    review.undo()
    assert review.question("cat") == question
    review.answer(str(images[0]), "Dog", None)
    assert read_cells(table_path) == {} and review.tagger is tagger
    assert Review(tagger, images[:9], labels=table_path).question("cat") == question


def test_positive_answer_excludes_the_other_classes_of_its_group(tagger, images, table_path):
    grouped = replace_classes(
        tagger, ClassDefinition("cat", "cat", group="pet"), ClassDefinition("dog", "dog", group="pet"), "car"
    )
    review = Review(grouped, images[0], labels=table_path)
    review.answer(images[0], "cat", True)
    assert read_cells(table_path) == {("00.png", "cat"): 1, ("00.png", "dog"): 0}
    assert review.question("dog") is None and review.question().name == "car"
    review.answer(images[0], "dog", True)
    assert read_cells(table_path) == {("00.png", "cat"): 0, ("00.png", "dog"): 1}
    review.undo()
    review.answer(images[0], "cat", False)  # so it may be a dog after all
    assert read_cells(table_path) == {("00.png", "cat"): 0}


HIERARCHY = Vocabulary(
    ClassDefinition(name, name, parent=parent, group=group)
    for name, parent, group in [
        *[("animal", None, None), ("cat", "animal", "kind"), ("dog", "animal", "kind")],
        *[("pug", "dog", "breed"), ("boxer", "dog", "breed"), ("tabby", "cat", None), ("car", None, None)],
    ]
)


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([0, 1])), min_size=1, max_size=12))
def test_answers_never_leave_contradictory_labels(answers):
    labels, explicit_classes = [-1] * 7, set()
    for index, label in answers:
        labels = apply_answer(HIERARCHY, labels, index, label, explicit_classes)
        explicit_classes.add(index)
        assert labels[index] == label
        assert propagate_labels(HIERARCHY, np.array([labels]))[0].tolist() == labels
        assert all(sum(labels[member] == 1 for member in group) <= 1 for group in HIERARCHY.groups.values())
        assert all(
            labels[ancestor] == 1
            for child in range(7)
            if labels[child] == 1
            for ancestor in HIERARCHY.get_ancestors(child)
        )


def test_invalid_arguments_raise_input_error(tagger, images, table_path, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    corrupt = tmp_path / "corrupt.jpg"
    corrupt.write_text("no image")
    review = Review(tagger, [images[0], corrupt], labels=table_path)
    assert review.photos == [images[0]] and "corrupt.jpg" in review.failures[0]
    monkeypatch.setattr(review_images, "MAX_IMAGES", 3)
    for call, message in [
        (lambda: review.answer(images[1], "cat", True), "not among the images"),
        (lambda: review.answer(images[0], "cats", True), "did you mean 'cat'"),
        (lambda: review.answer(images[0], "cat", "no"), "True, False or None"),
        (review.undo, "nothing to undo"),
        (lambda: Review(tagger, tmp_path / "empty", labels=table_path), "no images in"),
        (lambda: Review(tagger, corrupt, labels=table_path), "none of the images can be read"),
        (lambda: Review(tagger, images[0], labels=tmp_path / "labels.xlsx"), "must end in .csv"),
        (lambda: Review(tagger, images, labels=table_path), "at most 3 images"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not table_path.exists()


def test_added_class_learns_from_answers(tagger, images, table_path):
    review = Review(tagger, images[:20], labels=table_path)
    answer_about_cats(review, 3)
    before = review.tagger.probabilities(images[:20])
    assert len(review.search("blue sky", top=5)[0]) == 5
    assert review.add_class("blue sky") == "blue sky" and review.tagger.classes[-1] == "blue sky"
    review.answer(*review.question("blue sky"), True)
    assert len(read_cells(table_path)) == 4 and review.status()[-1].yes == 1
    np.testing.assert_allclose(review.tagger.probabilities(images[:20])[:, :3], before, atol=0.02)


def test_answers_survive_moved_images_and_copied_tagger(tagger, images, tmp_path):
    shutil.copytree(images[0].parent, tmp_path / "before")
    review = Review(tagger, tmp_path / "before", labels=tmp_path / "pets-answers.csv")
    review.answer(tmp_path / "before/00.png", "dog", True)
    review.answer(tmp_path / "before/01.png", "cat", False)
    review.tagger.save(tmp_path / "elsewhere/copy")
    after = (tmp_path / "before").rename(tmp_path / "after")
    (after / "00.png").rename(after / "renamed.png")
    for overrides in (
        replace(tagger, source=tmp_path / "pets.txt").load_answers(),
        Tagger.load(tmp_path / "elsewhere/copy").load_answers(),
    ):
        assert [overrides.get(after / name) for name in ("renamed.png", "01.png", "02.png")] == [
            {1: True},
            {0: False},
            {},
        ]
    assert Review(tagger, after, labels=tmp_path / "pets-answers.csv").status()[1].yes == 1
    assert "after/renamed.png" in (tmp_path / "pets-answers.csv").read_text()


def test_output_directory_must_be_new_or_from_the_same_table(tiny_tagger, tmp_path):
    original = shutil.copytree(tiny_tagger, tmp_path / "pets")
    paths = ReviewPaths.from_tagger(original)
    assert (paths.table.name, paths.output_directory.name) == ("pets-answers.csv", "pets-taught")
    with pytest.raises(InputError, match="is not the output of a review"):
        ReviewPaths.from_tagger(original, output_directory=original).validate()
    paths.table.write_text("path\n")
    paths.write_record(["red bus"])
    paths.validate()
    assert ReviewPaths.from_tagger(paths.output_directory) == paths and paths.read_added_classes() == [
        "red bus"
    ]
    with pytest.raises(InputError, match="was fine-tuned on"):
        ReviewPaths.from_tagger(original, table=tmp_path / "other.csv").validate()


def test_evaluation_images_are_excluded_from_questions_and_training(tagger, images, tmp_path):
    (tmp_path / "dvc.yaml").write_text("stages: {}")
    (tmp_path / "params.yaml").write_text("eval: {images: {path: any}}\ntagger: {probe: {global_std: 7}}")
    digest = hashlib.sha256(images[0].read_bytes()).hexdigest()
    write_frame(
        tmp_path / ProjectLayout.eval_manifest_file,
        pl.DataFrame({"path": ["renamed.png"], "sha256": [digest]}),
    )
    review = Review(tagger, images[:2], labels=tmp_path / "data/answers.csv")
    review.answer(*review.question("cat"), True)
    assert review.question("cat") is None and review.tagger.probe.params.global_std == 7
    before = review.tagger.probabilities(images)
    review.answer(images[0], "cat", False)
    np.testing.assert_allclose(review.tagger.probabilities(images), before, atol=1e-6)
    assert replace(tagger, source=tmp_path / "models/tagger").load_answers().get(images[0]) == {0: False}
    with pytest.raises(InputError, match="wordsight upgrade"):
        ReviewPaths.from_tagger(tmp_path / "models/tagger").validate()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "# comment\ncat\ndog: the animal"),
        ("classes.csv", "name,parent\ncat,\nkitten,cat\n"),
        ("classes.yaml", "- cat\n- name: dog\n  synonyms: [hound]\n"),
    ],
)
def test_added_class_is_appended_to_project_class_list(name, text, tmp_path):
    (tmp_path / "params.yaml").write_text(f"classes: {name}\none_of: false\n")
    file = tmp_path / name
    file.write_text(text)
    before = read_class_list(file).definitions
    add_project_class(ProjectLayout(tmp_path), "red bus")
    assert read_class_list(file).definitions == (*before, ClassDefinition("red bus", "red bus"))
    assert file.read_text().startswith(text)


@pytest.mark.parametrize(("stratum_size", "sample_size"), [(12, 12), (30, 12), (400, 24)])
def test_interval_has_nominal_coverage_for_every_true_count(stratum_size, sample_size):
    bounds = np.array(
        [
            Stratum(stratum_size, sample_size, yes, 0).estimate_positives(0.05)[1:]
            for yes in range(sample_size + 1)
        ]
    )
    true_counts = np.arange(stratum_size + 1)[:, None]
    likelihoods = hypergeom.pmf(np.arange(sample_size + 1), stratum_size, true_counts, sample_size)
    assert (likelihoods * ((bounds[:, 0] <= true_counts) & (true_counts <= bounds[:, 1]))).sum(
        1
    ).min() >= 0.95
    assert (bounds[:, 1] - bounds[:, 0]).max() <= 0.5 * stratum_size


def test_skipped_image_widens_both_bounds():
    assert Stratum(10, 10, 4, 3).estimate_positives(0.05)[1:] == (4, 7)
    assert Audit(np.arange(0), np.zeros(0)).compute_report(np.zeros(0)).missed == (0, 0, 0)


def test_exhaustive_audit_is_exact_and_unbiased_by_its_answers(tagger, images, table_path):
    review = Review(tagger, images, labels=table_path)
    assert review.audit_report("cat") is None
    sample = review.audit("cat", seed=0)
    assert 12 < len(sample) <= 24 and review.audit("cat") == sample
    while sample := review.audit("cat"):
        review.answer_all("cat", {image: is_cat(image) for image in sample})
    tagged, targets = tagger.probabilities(images)[:, 0] >= 0.5, np.array(list(map(is_cat, images)))
    report = review.audit_report("cat")
    assert report.precision == pytest.approx([targets[tagged].mean()] * 3)
    assert report.missed == pytest.approx([targets[~tagged].sum()] * 3)


def test_relative_paths_are_returned_as_given(tagger, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to(images[0].parent)
    Review(tagger, images[0], labels="labels.csv").answer(images[0], "cat", True)
    review = Review(tagger, "link/", labels="labels.csv")
    assert review.question().photo.parent == Path("link")
    review.answer("link/00.png", "cat", False)
    assert Path("labels.csv").read_text().count("00.png") == 1 and read_cells("labels.csv") == {
        ("00.png", "cat"): 0
    }
