import os
from pathlib import Path

import pytest

from pipeline_lib.errors import InputError
from pipeline_lib.photos.discovery import SkippedFiles, find_images

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.fixture
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def find_paths(*locations, skipped=None):
    return [path.as_posix() for path in find_images(locations, skipped)]


def test_images_are_found_once_in_order():
    create_files("p/b.JPG", "p/a[1].png", "p/._b.JPG", "p/sub/c.heic", "odd.dat")
    Path("p/sub/loop").symlink_to(Path("p").absolute())
    assert find_paths("p") == ["p/a[1].png", "p/b.JPG", "p/sub/c.heic"]
    Path("p/sub/loop").unlink()
    assert find_paths("p/b.JPG", "p/sub", "p", "p/*") == ["p/b.JPG", "p/sub/c.heic", "p/a[1].png"]
    assert find_paths("p/a[1].png", "odd.dat") == ["p/a[1].png", "odd.dat"]


@pytest.mark.parametrize("location", ["typo", "gone.jpg", "p/*.gif", "unmounted", "p/a.jpg/b", ""])
def test_missing_location_raises_before_iteration(location):
    create_files("p/a.jpg")
    Path("unmounted").symlink_to("nowhere")
    with pytest.raises(InputError, match=location.replace("*", r"\*") or "empty name"):
        find_images(["p", location])


PROGRAM_DIRECTORIES = [
    "@eaDir",
    "#recycle",
    "$Recycle.Bin",
    "Photos Library.photoslibrary",
    "A Previews.lrdata",
    "thumbs",
]


@pytest.mark.parametrize("pattern", ["p", "p/*", "p/**", "p/**/*", "shell expansion"])
def test_every_skipped_file_is_counted(pattern):
    create_files("p/a.jpg", "p/b.NEF", "p/c.jxl", "p/a.jpg.xmp", "p/d.mov", "p/e/f.MP4", "p/e/notes.txt")
    create_files(*(f"p/{directory}/deep/x.jpg" for directory in PROGRAM_DIRECTORIES), "p/thumbs/.immich")
    locations = sorted(map(str, Path("p").iterdir())) if pattern == "shell expansion" else [pattern]
    skipped = SkippedFiles()
    assert find_paths(*locations, skipped=skipped) == ["p/a.jpg", "p/b.NEF", "p/c.jxl"]
    assert skipped.counts == {
        "video": 2,
        "sidecar": 1,
        "other file": 1,
        "program folder": len(PROGRAM_DIRECTORIES),
    }
    assert "2 videos (.mov, .mp4)" in skipped.format_summary() and not skipped.unreadable


def test_program_directory_is_searched_if_named_explicitly():
    create_files("p/#recycle/a.jpg", "p/b.jpg")
    assert find_paths("p/#recycle") == find_paths("p/#recycle/*.jpg") == ["p/#recycle/a.jpg"]
    assert find_paths("p/**/*.jpg") == ["p/b.jpg"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_unreadable_entries_are_reported_and_the_search_continues(monkeypatch):
    create_files("p/a.jpg", "p/locked/b.jpg", "p/z.jpg")
    os.mkfifo("p/pipe.jpg")
    for link, target in {"self": "self", "self.jpg": "self.jpg", "broken.jpg": "nowhere"}.items():
        Path("p", link).symlink_to(target)
    scandir = os.scandir

    def scandir_with_denied_access(directory):  # permissions would not stop root
        if Path(directory).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scandir_with_denied_access)
    skipped = SkippedFiles()
    assert find_paths("p", skipped=skipped) == ["p/a.jpg", "p/z.jpg"]
    reported = sorted(problem.partition(": ")[0] for problem in skipped.unreadable)
    assert reported == ["p/broken.jpg", "p/locked", "p/pipe.jpg", "p/self", "p/self.jpg"]


def test_project_is_searched_and_output_directory_is_not():
    create_files("p/project/a.RAW", "p/links/b.jpg")
    Path("p/project/.wordsight.json").write_text('{"format_version": 2, "recipe": "fast"}')
    Path("p/links/.wordsight.json").write_text(
        '{"format_version": 1, "kind": "a folder of links", "files": []}'
    )
    assert find_paths("p") == ["p/project/a.RAW"]
