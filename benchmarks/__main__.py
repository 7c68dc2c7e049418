"""Benchmarks wordsight against other implementations: `python -m benchmarks PAPER_PROJECT`."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import endpoint, learning, llm, scale
from benchmarks.harness import print_table
from stages.common import run_script


def main(
    paper: Annotated[Path, typer.Argument(help="A finished project of the `paper` recipe, with --eval.")],
    only: Annotated[str, typer.Option(help="Run the tables whose title has this word.")] = "",
) -> None:
    tables = {
        "training": lambda: learning.measure_training(paper),
        "attention": lambda: learning.measure_attention(paper),
        "llm": llm.measure,
        "endpoint": endpoint.measure,
        "scale": lambda: scale.measure_scaling(paper),
    }
    for title, measure in tables.items():
        if only in title:
            print_table(title, measure())


if __name__ == "__main__":
    run_script(main)
