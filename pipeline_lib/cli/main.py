"""The entry point of the `wordsight` command."""

from typing import Annotated

import typer
from typer import Option

from pipeline_lib.cli import (
    build,
    cache,
    calibrate,
    check,
    download,
    evaluate,
    explain,
    export,
    init,
    review,
    search,
    suggest,
    tag,
    untag,
    upgrade,
)
from pipeline_lib.errors import exit_on_user_error
from pipeline_lib.garbage_collection import tune_garbage_collector

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("tag")(tag.run_tag)
app.command("build")(build.run_build)
app.command("suggest")(suggest.run_suggest)
app.command("evaluate")(evaluate.run_evaluate)
app.command("calibrate")(calibrate.run_calibrate)
app.command("check")(check.run_check)
app.command("search")(search.run_search)
app.command("review")(review.run_review)
app.command("explain")(explain.run_explain)
app.command("untag")(untag.run_untag)
app.command("export")(export.run_export)
app.command("init")(init.run_init)
app.command("upgrade")(upgrade.run_upgrade)
app.command("download")(download.run_download)
app.command("cache")(cache.run_cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"wordsight {version('wordsight')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Build a multi-label image tagger from a list of class names, and tag images with it."""


def main() -> None:
    tune_garbage_collector()
    with exit_on_user_error():
        app()
