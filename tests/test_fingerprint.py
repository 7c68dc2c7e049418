"""The code hashes on which the stages depend."""

import pytest

from pipeline_lib.projects.steps.fingerprint import compute_stage_hashes
from pipeline_lib.store.code_hashes import find_imported_files

SOURCES = {
    "stages/nouns.py": "from pipeline_lib.captions import nouns\nimport pipeline_lib.library.cluster\n",
    "stages/learn.py": "def main():\n    import pipeline_lib.errors\n",
    "stages/score.py": "import json\n",
    "pipeline_lib/errors.py": "",
    "pipeline_lib/library/cluster.py": "",
    "pipeline_lib/unused.py": "",
    "pipeline_lib/captions/nouns.py": "from .words import plural\n",
    "pipeline_lib/captions/nouns.yaml": "dog: [puppy]\n",
    "pipeline_lib/captions/words.py": "from . import nouns\n",
    "pipeline_lib/captions/words_data/en/irregular.txt": "mice\n",
    "pipeline_lib/methods/ridge.py": "",
    "pipeline_lib/methods/pvp.py": "from pipeline_lib.training.losses import ranking\n",
    "pipeline_lib/training/losses.py": "",
}


def write_sources_and_hash(root, sources):
    for name, text in sources.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    find_imported_files.cache_clear()
    return compute_stage_hashes(root, ["ridge", "pvp"])


@pytest.mark.parametrize(
    ("edited_file", "expected"),
    [
        ("pipeline_lib/captions/words.py", {"nouns"}),
        ("pipeline_lib/captions/nouns.yaml", {"nouns"}),
        ("pipeline_lib/captions/words_data/en/irregular.txt", {"nouns"}),
        ("pipeline_lib/methods/ridge.py", {"ridge", "score"}),
        ("pipeline_lib/training/losses.py", {"pvp", "score"}),
        ("pipeline_lib/errors.py", {"learn", "pvp", "ridge"}),
        ("pipeline_lib/library/cluster.py", set()),
        ("pipeline_lib/unused.py", set()),
    ],
)
def test_edit_changes_only_the_hashes_that_depend_on_the_file(tmp_path, edited_file, expected):
    before = write_sources_and_hash(tmp_path, SOURCES)
    after = write_sources_and_hash(tmp_path, {edited_file: SOURCES[edited_file] + "x = 1\n"})
    assert {name for name in before if before[name] != after[name]} == expected


def test_hashes_are_independent_of_directory_and_line_endings(tmp_path):
    crlf_sources = {name: text.replace("\n", "\r\n") for name, text in SOURCES.items()}
    assert write_sources_and_hash(tmp_path / "a", SOURCES) == write_sources_and_hash(
        tmp_path / "b", crlf_sources
    )
