"""`wordsight export`: writes a tagger as an ONNX model."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from pipeline_lib.cli.options import BackboneOption, ForceOption, TaggerArgument


def run_export(
    tagger_path: TaggerArgument,
    output: Annotated[Path, Argument(metavar="FILE.onnx", help="The output file.")],
    force: ForceOption = False,
    backbone: BackboneOption = None,
) -> None:
    """Export a tagger as one ONNX file, which runs without wordsight or torch."""
    from pipeline_lib.cli.progress import print_notice
    from pipeline_lib.cli.taggers import load_tagger
    from pipeline_lib.library.collection_store import CollectionStore
    from pipeline_lib.tagger.identity import is_class_list
    from pipeline_lib.tagger.onnx_export import export_onnx

    tagger = load_tagger(tagger_path, backbone, "export")
    if is_class_list(tagger_path) and CollectionStore(tagger_path).list_collections():
        print_notice(
            "this export is not adapted to your images, unlike `wordsight tag`: "
            "to include the adaptation, export the output of `wordsight build --unlabelled DIR`"
        )
    export_onnx(tagger, output, force=force)
    print(output)
