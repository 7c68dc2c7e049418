"""`wordsight explain`: draws the heat maps of one image."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from pipeline_lib.cli.options import BackboneOption, ForceOption, NoAdaptOption, TaggerArgument, create_option

MAX_SHOWN_TAGS = 11  # with the image, three rows of panels
FALLBACK_CLASS_COUNT = 3  # the most probable classes are shown if the image has no tags


def run_explain(
    tagger_path: TaggerArgument,
    image: Annotated[Path, Argument(metavar="PHOTO", help="An image file.")],
    classes: Annotated[
        list[str] | None,
        create_option("NAME", "A class to show; by default the image's tags. Repeatable.", "--class"),
    ] = None,
    threshold: Annotated[
        list[str] | None, create_option("[CLASS=]P", "The minimum probability of a tag, as in `tag`.")
    ] = None,
    output: Annotated[
        Path | None,
        create_option("FILE.png", "The output file; by default ./NAME-explained.png.", "--output", "-o"),
    ] = None,
    force: ForceOption = False,
    no_adapt: NoAdaptOption = False,
    backbone: BackboneOption = None,
) -> None:
    """Draw heat maps that show where each class appears in an image."""
    from pipeline_lib.exporters.heat_map import check_figure_output, draw_heat_maps

    output = output or Path(f"{image.stem}-explained.png")
    check_figure_output(output, image, force=force)

    # These import torch, which takes seconds, so the arguments are validated first.
    from pipeline_lib.calibration.thresholds import TagRule, override_probabilities
    from pipeline_lib.cli.progress import ProgressReporter
    from pipeline_lib.cli.taggers import adapt_tagger, load_tagger
    from pipeline_lib.library.collection_store import CollectionStore
    from pipeline_lib.photos.files import ImageFile
    from pipeline_lib.store.cache import get_cache_directory
    from pipeline_lib.tagger.identity import is_class_list

    tagger = load_tagger(tagger_path, backbone, "explain")
    if is_class_list(tagger_path) and not no_adapt:
        store, files = CollectionStore(tagger_path), [ImageFile(str(image), str(image.absolute()), "")]
        tagger, _ = adapt_tagger(tagger, store, files, get_cache_directory(), ProgressReporter())
    rule = tagger.tag_rule.override_with_options(threshold or [], top=MAX_SHOWN_TAGS)
    fallback_rule = TagRule.create(tagger.vocabulary, 0, top=FALLBACK_CLASS_COUNT)
    predictions = tagger.probabilities(image)
    answers = tagger.load_answers().get(image)
    probabilities = override_probabilities(predictions, answers)
    names = classes or rule.tags(predictions, answers) or fallback_rule.tags(probabilities)
    indices = [tagger.vocabulary.get_index(name) for name in names]
    titles = [
        f"{tagger.classes[index]} {probabilities[index]:.0%}{' (answered)' if index in answers else ''}"
        for index in indices
    ]
    draw_heat_maps(image, tagger.heat_maps(image)[indices], titles, output)
    print(output)
