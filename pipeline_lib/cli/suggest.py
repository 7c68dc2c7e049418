"""`wordsight suggest`: writes a class list for a collection of images."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pipeline_lib.cli.options import ImagesArgument, create_option
from pipeline_lib.errors import InputError
from pipeline_lib.suggestion import DEFAULT_TOP


def run_suggest(
    images: ImagesArgument,
    classes: Annotated[
        Path | None, create_option("FILE", "Suggest only what this class list leaves out.")
    ] = None,
    output: Annotated[
        str | None,
        create_option("FILE.yaml", "Write the list here instead of printing it.", "--output", "-o"),
    ] = None,
    top: Annotated[int, create_option("N", "Suggest at most N classes, plus parents.", min=1)] = DEFAULT_TOP,
    language: Annotated[str | None, create_option("CODE", "The language of --classes, such as de.")] = None,
    backbone: Annotated[str | None, create_option("NAME", "An open_clip name or a model directory.")] = None,
    force: Annotated[
        bool, Option("--force", help="Back up and overwrite an output file that wordsight did not write.")
    ] = False,
) -> None:
    """Suggest a class list from what the images show, with parents and estimated counts.

    The exit status is 3 if some images could not be read.
    """
    from pipeline_lib.cli.progress import ProgressReporter, print_notice
    from pipeline_lib.photos.files import find_files
    from pipeline_lib.suggestion.class_file import check_class_file_output

    if output:
        if classes and classes.exists() and Path(output).exists() and classes.samefile(output):
            raise InputError(f"{output} is the list given to --classes: name another file for its additions")
        check_class_file_output(output, force=force)
    progress = ProgressReporter()
    files = list(find_files(images, progress.skipped))
    if not files:
        progress.skipped.log_summary()
        raise InputError(f"no images in {', '.join(images)}")

    # This imports torch, which takes seconds, so the arguments are validated first.
    from pipeline_lib.suggestion.suggest import suggest

    suggestions = suggest(
        files, classes, top=top, language=language, backbone=backbone, track_progress=progress.track_images
    )
    for message in suggestions.failures:
        progress.report_failure(message)
    if not suggestions.classes:
        condition = f" that {classes} leaves out" if classes else ""
        print_notice(f"The images clearly show no built-in concept{condition}, so no list was written.")
    elif output:
        suggestions.save(output, force=force)
        print(output)
    else:
        print(suggestions.format_yaml(), end="")
    sample = f"{suggestions.sample_size} of {suggestions.image_count} images"
    raise progress.report_summary(f"{len(suggestions.classes)} suggested from {sample}")
