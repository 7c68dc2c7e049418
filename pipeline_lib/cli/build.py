"""`wordsight build`: builds a tagger without a project."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline_lib.cli.options import (
    ExactlyOneOption,
    LanguageOption,
    OneOfOption,
    TrainSplitOption,
    UnlabelledOption,
    create_option,
)


class Recipe(StrEnum):
    fast = auto()
    best = auto()


def run_build(
    classes: Annotated[
        Path,
        Argument(metavar="CLASSES", help="A class list (one name per line, a table or YAML), or 'starter'."),
    ],
    output: Annotated[Path, create_option("DIR", "The directory to save the tagger in.", "--output", "-o")],
    one_of: OneOfOption = False,
    exactly_one: ExactlyOneOption = False,
    language: LanguageOption = None,
    unlabelled: UnlabelledOption = None,
    train: Annotated[
        Path | None,
        create_option("PATH", "Labelled images to fine-tune on, or a directory of images with keywords."),
    ] = None,
    train_split: TrainSplitOption = None,
    recipe: Annotated[
        Recipe, Option(help="'best' detects smaller objects, and is five times slower per image.")
    ] = Recipe.fast,
    backbone: Annotated[str | None, create_option("NAME", "An open_clip name or a model directory.")] = None,
) -> None:
    """Build a tagger from class names, in seconds."""
    from pipeline_lib.library.building import build
    from pipeline_lib.tagger.replacement import check_build_output

    check_build_output(output)
    tagger = build(
        classes,
        train=train,
        train_split=train_split,
        unlabelled=unlabelled,
        one_of=one_of,
        exactly_one=exactly_one,
        language=language,
        recipe=recipe.value,
        backbone=backbone,
    )
    tagger.save(output)
    print(output)
