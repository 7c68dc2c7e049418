"""`wordsight init`: creates a DVC project."""

import shlex
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline_lib.cli.options import (
    ExactlyOneOption,
    LanguageOption,
    OneOfOption,
    TrainOption,
    TrainSplitOption,
    UnlabelledOption,
    create_option,
)
from pipeline_lib.errors import format_truncated_list

MAX_LISTED_CLASSES = 100


class Recipe(StrEnum):
    paper = auto()
    fast = auto()
    best = auto()


def run_init(
    directory: Annotated[Path, Argument(metavar="DIR", help="The directory of the new project.")],
    classes: Annotated[Path, create_option("FILE", "A class list: one name per line, a table or YAML.")],
    recipe: Annotated[
        Recipe, Option(help="The preset that selects the backbone and the methods.")
    ] = Recipe.fast,
    captions: Annotated[
        Path | None, create_option("FILE", "Your own captions, instead of generated ones.")
    ] = None,
    one_of: OneOfOption = False,
    exactly_one: ExactlyOneOption = False,
    language: LanguageOption = None,
    eval_path: Annotated[
        Path | None, create_option("PATH", "Labelled images to evaluate on.", "--eval")
    ] = None,
    eval_split: Annotated[str | None, create_option("NAME", "The split of --eval, such as val2014.")] = None,
    unlabelled: UnlabelledOption = None,
    train: TrainOption = None,
    train_split: TrainSplitOption = None,
) -> None:
    """Create a DVC project that builds a tagger for your classes."""
    from pipeline_lib.cli.progress import print_notice
    from pipeline_lib.projects.initialization import ImageSetSource, initialize_project

    sources = {
        "eval": ImageSetSource(eval_path, eval_split),
        "train": ImageSetSource(train, train_split),
        "unlabelled": ImageSetSource(unlabelled),
    }
    vocabulary = initialize_project(
        directory,
        classes,
        recipe.value,
        sources,
        captions=captions,
        one_of=one_of,
        exactly_one=exactly_one,
        language=language,
        report=print_notice,
    )
    noun = "class" if len(vocabulary) == 1 else "classes"
    print(f"Read {len(vocabulary)} {noun}: {format_truncated_list(vocabulary.names, MAX_LISTED_CLASSES)}")
    print(f"Created a project with the {recipe.value} recipe. Next:")
    print(f"  cd {shlex.quote(str(directory))} && dvc repro\n  wordsight tag models/tagger PHOTOS")
