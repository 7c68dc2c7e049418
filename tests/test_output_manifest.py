"""An output directory's manifest, in both file names, against a project's record."""

import json

from pipeline_lib.exporters.directories import LINKS_KIND
from pipeline_lib.exporters.output_directory import OutputDirectory
from pipeline_lib.store.output_manifest import is_output_directory


def test_a_project_is_not_an_output_directory(tmp_path):
    (tmp_path / ".wordsight.json").write_text('{"format_version": 2, "recipe": "fast"}')
    assert not is_output_directory(tmp_path)


def test_a_directory_with_a_legacy_manifest_is_recognised_and_migrated(tmp_path):
    (tmp_path / "dog").mkdir()
    (tmp_path / "dog/a.jpg").symlink_to("/images/a.jpg")
    manifest = {"format_version": 1, "kind": "a folder of links", "files": [["dog/a.jpg", "'/images/a.jpg'"]]}
    (tmp_path / ".wordsight.json").write_text(json.dumps(manifest))
    assert is_output_directory(tmp_path)
    with OutputDirectory(tmp_path, LINKS_KIND).replace_files():
        pass
    assert not (tmp_path / "dog").exists() and not (tmp_path / ".wordsight.json").exists()
    assert is_output_directory(tmp_path)


def test_the_later_of_two_overlapping_runs_replaces_the_other(tmp_path):
    first, second = OutputDirectory(tmp_path, LINKS_KIND), OutputDirectory(tmp_path, LINKS_KIND)
    with second.replace_files() as second_staging, first.replace_files() as first_staging:
        (first_staging / "first.jpg").write_text("first")
        (second_staging / "second.jpg").write_text("second")
    assert [path.name for path in tmp_path.glob("*.jpg")] == ["second.jpg"]
