"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def create_option(metavar: str, help_text: str, *names: str, **settings: Any) -> Any:
    """Return a `typer.Option` that takes a value."""
    return Option(*names, metavar=metavar, help=help_text, **settings)


# Typer does not resolve `type` aliases, so these are plain assignments.
TaggerArgument = Annotated[
    Path, Argument(metavar="TAGGER", help="A tagger directory, a class list file, or 'starter'.")
]
LabelsArgument = Annotated[
    Path, Argument(metavar="LABELS", help="Labelled images: a label file or a dataset directory.")
]
SplitOption = Annotated[str | None, create_option("NAME", "The split of LABELS, such as val2014.")]
ImagesArgument = Annotated[
    list[str], Argument(metavar="PHOTOS", help="Image files, directories, quoted globs or s3:// URLs.")
]
LocalImagesArgument = Annotated[
    list[str], Argument(metavar="PHOTOS", help="Image files, directories or quoted globs.")
]
BackboneOption = Annotated[
    Path | None, create_option("DIR", "The new path of a local backbone that has moved.")
]
NoAdaptOption = Annotated[
    bool, Option("--no-adapt", help="Do not adapt the tagger of a class list to the images.")
]
OneOfOption = Annotated[bool, Option("--one-of", help="Each image shows at most one of the classes.")]
ExactlyOneOption = Annotated[
    bool, Option("--exactly-one", help="Each image shows exactly one of the classes.")
]
LanguageOption = Annotated[str | None, create_option("CODE", "The language of the class names, such as de.")]
UnlabelledOption = Annotated[Path | None, create_option("PATH", "Unlabelled images to adapt the tagger to.")]
TrainOption = Annotated[
    Path | None, create_option("PATH", "Fully or partly labelled images to fine-tune on.")
]
TrainSplitOption = Annotated[str | None, create_option("NAME", "The split of --train, such as train2014.")]
ForceOption = Annotated[
    bool, Option("--force", help="Overwrite an output file that wordsight did not write.")
]
