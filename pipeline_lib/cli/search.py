"""`wordsight search`: indexes images, searches them, and prints the results."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from pipeline_lib.cli.options import ImagesArgument, create_option
from pipeline_lib.errors import InputError
from pipeline_lib.photos import escape_control_characters

if TYPE_CHECKING:
    from pipeline_lib.backbones.image_encoder import ImageEncoder
    from pipeline_lib.cli.progress import ProgressReporter
    from pipeline_lib.library.index import Index
    from pipeline_lib.library.search import SearchResult
    from pipeline_lib.photos.files import ImageFile

DEFAULT_TOP = 20
FALLBACK_RESULT_COUNT = 5  # shown in a terminal if nothing matches


def run_search(
    query: Annotated[
        str, Argument(metavar="TEXT", help="A text such as 'red bus', or an example image file.")
    ],
    images: ImagesArgument,
    top: Annotated[
        int | None, create_option("N", "List the N best images, whether or not they match.", min=1)
    ] = None,
    language: Annotated[str | None, create_option("CODE", "The language of the text, such as de.")] = None,
    tagger: Annotated[
        Path | None, create_option("DIR", "Use this tagger's backbone and its cached image features.")
    ] = None,
) -> None:
    """Find the images that match a text or are similar to an example image.

    Lists up to 20 matches, best first: as a table in a terminal, and otherwise as CSV.
    The exit status is 3 if some images could not be read.
    """
    from pipeline_lib.cli.progress import ProgressReporter
    from pipeline_lib.photos.files import find_files

    progress = ProgressReporter()
    files = list(find_files(images, progress.skipped))
    if not files:
        progress.skipped.log_summary()
        raise InputError(f"no images in {', '.join(images)}")

    # These import torch, which takes seconds, so the arguments are validated first.
    from pipeline_lib.library.search import build_query_tagger, search, search_class
    from pipeline_lib.photos.decoding import load_image
    from pipeline_lib.photos.discovery import is_image_name
    from pipeline_lib.tagger.instant import encoder_of
    from pipeline_lib.tagger.tagger import Tagger

    encoder = Tagger.load(tagger).encoder if tagger else encoder_of()
    # In both branches, an invalid query raises an error before any image is encoded.
    if is_image_name(query):
        load_image(query, min_side=encoder.size)
        index = _build_index(encoder, files, progress)
        result = search(index, Path(query), top or DEFAULT_TOP)
    else:
        query_tagger = build_query_tagger(query, encoder, language)
        index = _build_index(encoder, files, progress)
        result = search_class(index, query_tagger, top or DEFAULT_TOP)
    _print_result(index, result, query, top)
    raise progress.report_summary(f"{len(index)} searched ({index.encoded_count} encoded)")


def _build_index(encoder: ImageEncoder, files: list[ImageFile], progress: ProgressReporter) -> Index:
    from tqdm import tqdm

    from pipeline_lib.cli.progress import LOG_INTERVAL_SECONDS
    from pipeline_lib.library.index import Index

    interval = 0.5 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS
    with tqdm(total=len(files), unit=" images", leave=False, delay=interval, mininterval=interval) as bar:
        index = Index(encoder, files, lambda *_: bar.update())
    for _, message in index.failures:
        progress.report_failure(message)
    return index


def _print_result(index: Index, result: SearchResult, query: str, top: int | None) -> None:
    """Print the rows on standard output, and which of them match on standard error."""
    from pipeline_lib.cli.progress import print_notice
    from pipeline_lib.library.search import MAX_FULL_COUNT_SIZE

    row_count = top or result.matches
    if not row_count and sys.stdout.isatty():  # a script would mistake these rows for matches
        row_count = FALLBACK_RESULT_COUNT
    _print_rows([index.paths[row] for row in result.rows[:row_count]], result.scores[:row_count])
    if not result.matches:
        hint = "These are only the closest images" if row_count else "--top 10 lists the closest images"
        print_notice(f"Nothing matches '{query}'. {hint}.")
    elif top and result.matches < len(result.rows):
        print_notice(f"The images after the first {result.matches} do not match.")
    elif result.matches > len(result.rows):
        count = f"at least {result.matches}" if len(index) > MAX_FULL_COUNT_SIZE else result.matches
        print_notice(f"These are the best {len(result.rows)} of {count} matches. --top lists more.")


def _print_rows(paths: list[str], scores: list[float]) -> None:
    from pipeline_lib.exporters.tables import create_csv_writer
    from pipeline_lib.photos import escape_undecodable_bytes
    from pipeline_lib.store.text_tables import escape_formula

    rows = zip(map(escape_undecodable_bytes, paths), scores, strict=True)
    if sys.stdout.isatty():
        for path, score in rows:
            print(escape_control_characters(f"{score:4.0%}  {path}"))
        return
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    writer = create_csv_writer(sys.stdout)
    writer.writerow(["path", "score"])
    writer.writerows((escape_formula(path), f"{score:.6g}") for path, score in rows)
