"""`wordsight review`: serves the review app until the user stops it."""

import shlex
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline_lib.cli.options import (
    BackboneOption,
    NoAdaptOption,
    TaggerArgument,
    create_option,
)
from pipeline_lib.errors import InputError
from pipeline_lib.photos.path_format import format_path


def run_review(
    tagger_path: TaggerArgument,
    images: Annotated[
        list[str] | None,
        Argument(
            metavar="PHOTOS", help="Image files, directories or quoted globs. Optional with --questions."
        ),
    ] = None,
    questions: Annotated[
        Path | None,
        create_option("FILE.csv", "A question list to go through, such as the output of `check`."),
    ] = None,
    labels: Annotated[
        Path | None,
        create_option(
            "FILE.csv", "The answers table, or an export to import; by default TAGGER-answers.csv."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        create_option(
            "DIR", "The directory of the fine-tuned tagger; by default TAGGER-taught.", "--output", "-o"
        ),
    ] = None,
    port: Annotated[
        int, create_option("N", "The port on 127.0.0.1; by default any free port.", min=0, max=65535)
    ] = 0,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Print the URL without opening a browser.")
    ] = False,
    no_adapt: NoAdaptOption = False,
    backbone: BackboneOption = None,
) -> None:
    """Fine-tune a tagger by labelling images in a browser.

    Each answer is saved immediately. Ctrl-C stops the server and saves the fine-tuned tagger.
    """
    from pipeline_lib.annotations.paths import ReviewPaths
    from pipeline_lib.cli.progress import print_notice
    from pipeline_lib.review.server.browser import has_browser, open_browser
    from pipeline_lib.review.server.runner import run_server
    from pipeline_lib.review.server.session import ReviewSession
    from pipeline_lib.review.server.signals import install_shutdown_handler
    from pipeline_lib.tagger.tagger import Tagger

    if not images and not questions:
        raise InputError("name the images to review as PHOTOS, or a question list as --questions")
    paths = ReviewPaths.from_tagger(tagger_path, labels, output)
    paths.validate()
    session = ReviewSession(
        Tagger.load(tagger_path, backbone), images or [], paths, adapt=not no_adapt, question_list=questions
    )
    install_shutdown_handler()
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        url = stack.enter_context(run_server(session, port))
        print(f"Reviewing at {url}")
        print(f"Answers are saved in {format_path(paths.table)}. Stop with Ctrl-C.", flush=True)
        if has_browser() and not no_browser:
            stack.enter_context(open_browser(url))
        session.start()
        if session.adaptation_notice:
            print_notice(session.adaptation_notice)
        while True:
            time.sleep(60)
    directory = session.save_tagger()
    if directory:
        print(f"The fine-tuned tagger is in {format_path(directory)}. Use it with:")
        print(f"  wordsight tag {shlex.quote(format_path(directory))} PHOTOS")
    elif paths.project:
        print("Run `dvc repro` to build the tagger with your answers.")
