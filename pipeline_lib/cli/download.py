"""`wordsight download`: downloads a public dataset."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def run_download(
    name: Annotated[
        str, Argument(metavar="NAME", help="voc2007, voc2012, or a COCO split such as coco-val2014.")
    ],
    directory: Annotated[Path, Argument(metavar="DIR", help="The directory to extract it to.")],
) -> None:
    """Download VOC or COCO, and print the path to pass to --eval."""
    from pipeline_lib.datasets.download import download_dataset

    print(download_dataset(name, directory))
