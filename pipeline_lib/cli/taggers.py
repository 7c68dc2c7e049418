"""Loads and adapts the tagger of a command's TAGGER argument. Importing this module imports torch."""

import shlex
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from pipeline_lib.annotations.paths import find_fine_tuned_tagger
from pipeline_lib.cli.progress import ProgressReporter, print_notice
from pipeline_lib.errors import MAX_LISTED_CLASSES, format_truncated_list
from pipeline_lib.library.collection_adaptation import adapt_to_collection
from pipeline_lib.library.collection_store import CollectionStore
from pipeline_lib.library.encoding import FileEncoder
from pipeline_lib.library.image_sample import ImageSampler
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.tagger.identity import is_class_list
from pipeline_lib.tagger.tagger import Tagger


def load_tagger(path: Path, backbone: Path | None, command_name: str) -> Tagger:
    """Load a tagger. Print the classes of a class list, and a hint if a fine-tuned tagger exists."""
    tagger = Tagger.load(path, backbone)
    if is_class_list(path):
        noun = "class" if len(tagger.classes) == 1 else "classes"
        names = format_truncated_list(tagger.classes, MAX_LISTED_CLASSES)
        print_notice(f"{path} has {len(tagger.classes)} {noun}: {names}")
    print_fine_tuned_hint(path, command_name)
    return tagger


def print_fine_tuned_hint(path: Path, command_name: str) -> None:
    """Name the tagger that a review has fine-tuned from the one at `path`, if there is one."""
    fine_tuned_directory = find_fine_tuned_tagger(path)
    if fine_tuned_directory:
        command = shlex.join(["wordsight", command_name, str(fine_tuned_directory)])
        print_notice(f"{fine_tuned_directory} is fine-tuned on your answers: run `{command}` to use it")


def adapt_tagger(
    tagger: Tagger,
    store: CollectionStore,
    files: Iterable[ImageFile],
    cache_directory: Path,
    progress: ProgressReporter,
) -> tuple[Tagger, int]:
    """Return `tagger`, adapted if possible, and the number of images that this encoded.

    Unreadable files are not reported here, because the caller finds them again when it scores `files`.
    """
    with closing(FileEncoder(tagger.encoder, cache_directory)) as file_encoder:
        sampler = ImageSampler(file_encoder, files, progress.track_images)
        adaptation = adapt_to_collection(tagger, sampler, store)
    if adaptation:
        print_notice(adaptation.format_notice())
        tagger = adaptation.tagger
    return tagger, file_encoder.encoded_count
