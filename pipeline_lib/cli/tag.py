"""`wordsight tag`: adapts a class list to the images, then writes all outputs in one pass over them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from enum import StrEnum, auto
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pipeline_lib.cli.options import (
    BackboneOption,
    ImagesArgument,
    NoAdaptOption,
    TaggerArgument,
    create_option,
)
from pipeline_lib.errors import InputError
from pipeline_lib.photos import PhotoError

if TYPE_CHECKING:
    from pipeline_lib.calibration.thresholds import TagRule
    from pipeline_lib.cli.outputs import OutputOptions
    from pipeline_lib.cli.progress import ProgressReporter
    from pipeline_lib.exporters.partitions import Part
    from pipeline_lib.library.file_tagger import FileTagger
    from pipeline_lib.library.predictor import TaggedImage
    from pipeline_lib.photos.files import ImageFile


class OutputFormat(StrEnum):
    table = auto()
    csv = auto()
    jsonl = auto()


class _NoImageTaggedError(Exception):
    """Aborts the writers, so that earlier outputs are not replaced by empty ones."""


def run_tag(
    tagger_path: TaggerArgument,
    images: ImagesArgument,
    threshold: Annotated[
        list[str] | None,
        create_option(
            "[CLASS=]P",
            "The minimum probability of a tag; by default the calibrated one, or 0.5. Repeatable.",
        ),
    ] = None,
    top: Annotated[
        int | None, create_option("N", "Keep at most N tags per image, preferring specific classes.", min=1)
    ] = None,
    stdout_format: Annotated[
        OutputFormat | None,
        Option("--format", help="The format of standard output; by default table in a terminal, else csv."),
    ] = None,
    output: Annotated[
        str | None,
        create_option(
            "FILE",
            "Write the tags to a .csv, .jsonl or .parquet file instead, or as partitioned Parquet to DIR/.",
            "--output",
            "-o",
        ),
    ] = None,
    scores: Annotated[
        str | None, create_option("FILE.csv", "Also write the probability of every class.")
    ] = None,
    uncertain: Annotated[
        str | None, create_option("FILE.csv", "Also list the uncertain tags, for `review --questions`.")
    ] = None,
    xmp: Annotated[bool, Option("--xmp", help="Also write the tags to each image's XMP sidecar.")] = False,
    imagefolder: Annotated[
        Path | None, create_option("DIR", "Also create a Hugging Face imagefolder.")
    ] = None,
    label_studio: Annotated[
        str | None, create_option("FILE.json", "Also write Label Studio predictions.")
    ] = None,
    links: Annotated[
        Path | None, create_option("DIR", "Also create a directory of links for each class.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Back up and overwrite an output file that wordsight did not write.")
    ] = False,
    feature_cache: Annotated[
        Path | None, create_option("DIR", "Cache image features here instead of in the user cache.")
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Do not read or write the user cache.")] = False,
    no_adapt: NoAdaptOption = False,
    backbone: BackboneOption = None,
) -> None:
    """Tag images.

    A class list is first adapted to the images, if there are at least 100.
    The exit status is 3 if some images, directories or sidecars failed.
    """
    from pipeline_lib.cli.outputs import OutputOptions
    from pipeline_lib.cli.progress import ProgressReporter

    outputs = OutputOptions(
        stdout_format=stdout_format,
        tags_location=output,
        scores_location=scores,
        uncertain_location=uncertain,
        tasks_location=label_studio,
        imagefolder_directory=imagefolder,
        links_directory=links,
        write_sidecars=xmp,
    )
    outputs.validate(images, force=force)
    progress = ProgressReporter()
    files = _find_required_files(images, progress)

    # These import torch, which takes seconds, so the arguments are validated first.
    from pipeline_lib.cli.taggers import adapt_tagger, load_tagger
    from pipeline_lib.library.collection_store import CollectionStore
    from pipeline_lib.library.file_tagger import FileTagger
    from pipeline_lib.photos.discovery import SkippedFiles
    from pipeline_lib.photos.files import find_files
    from pipeline_lib.store.cache import get_cache_directory, use_temporary_cache
    from pipeline_lib.tagger.identity import is_class_list

    with use_temporary_cache() if no_cache else nullcontext():
        tagger = load_tagger(tagger_path, backbone, "tag")
        rule = tagger.tag_rule.override_with_options(threshold or [], top=top)
        answers = tagger.load_answers(use_cache=not no_cache)
        sample_cache, encoded_count = None, 0
        if is_class_list(tagger_path) and not no_adapt:
            sample_cache = feature_cache or get_cache_directory()
            store = CollectionStore(tagger_path, read_only=no_cache)
            sample_files = find_files(images, SkippedFiles())  # `files` reports the skipped ones
            tagger, encoded_count = adapt_tagger(tagger, store, sample_files, sample_cache, progress)
        file_tagger = FileTagger(tagger, rule, answers, feature_cache, not no_cache, sample_cache)
        if partitioned_output := outputs.get_partitioned_output():
            image_count = _count_written_images(partitioned_output.write_parts(file_tagger, files), progress)
        else:
            tagged_images = _tag_files(file_tagger, files, progress)
            image_count = _write_outputs(tagged_images, rule, tagger_path, outputs, progress)
    encoded_count += file_tagger.encoded_count
    raise progress.report_summary(f"{image_count} tagged ({encoded_count} encoded)")


def _find_required_files(locations: list[str], progress: ProgressReporter) -> Iterator[ImageFile]:
    """Return a lazy iterator of image files, or end the command if there are none."""
    from pipeline_lib.photos.files import find_files

    files = find_files(locations, progress.skipped)
    first = next(files, None)
    if first is not None:
        return chain([first], files)
    if progress.skipped.unreadable:
        raise progress.report_summary("0 tagged (0 encoded)")
    message = f"no images in {', '.join(locations)}"
    if progress.skipped.counts:
        message += f"; {progress.skipped.format_summary()}"
    raise InputError(message)


def _tag_files(
    file_tagger: FileTagger, files: Iterable[ImageFile], progress: ProgressReporter
) -> Iterator[TaggedImage]:
    """Yield the readable images with their tags, and report the others."""
    for result in progress.track_images(file_tagger.tag_files(files)):
        if isinstance(result, PhotoError):
            progress.report_failure(result)
        else:
            yield result


def _count_written_images(parts: Iterable[Part], progress: ProgressReporter) -> int:
    """Report the progress and the failures of `parts`, and return their number of images."""
    errors = chain.from_iterable([None] * part.image_count + part.errors for part in parts)
    image_count = 0
    for error in progress.track_images(errors):
        if error is None:
            image_count += 1
        else:
            progress.report_failure(error)
    return image_count


def _write_outputs(
    images: Iterable[TaggedImage],
    rule: TagRule,
    tagger_path: Path,
    outputs: OutputOptions,
    progress: ProgressReporter,
) -> int:
    """Write each image to every output, and return the number of images."""
    sidecar_writer = None
    if outputs.write_sidecars:
        from pipeline_lib.tagger.identity import resolve_tagger_id
        from pipeline_lib.xmp.sidecars import SidecarWriter  # imports exiv2, which only --xmp needs

        sidecar_writer = SidecarWriter(rule.vocabulary, resolve_tagger_id(tagger_path), tagger_path)
    image_count = 0
    with suppress(_NoImageTaggedError), ExitStack() as stack:
        writers = outputs.open_writers(rule, stack)
        for image in images:
            image_count += 1
            for write_image in writers:
                try:
                    write_image(image)
                except PhotoError as error:  # from an exporter that converts images
                    progress.report_failure(error)
            if sidecar_writer:
                try:
                    sidecar_writer.write_tags(Path(image.path), image.tags)
                except (InputError, OSError) as error:
                    progress.report_failure(f"the sidecar of {image.path}: {error}")
        if not image_count:
            raise _NoImageTaggedError
    return image_count
