"""The command-line entry point of the stage scripts."""

from collections.abc import Callable

import typer

from pipeline_lib.errors import exit_on_user_error


def run_script(main: Callable[..., None]) -> None:
    """Call `main` with the command-line arguments, and report a user error in one line."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    with exit_on_user_error():
        app()
