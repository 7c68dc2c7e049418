"""The image encoders of the recipes that build a tagger from class names alone."""

from functools import cache
from pathlib import Path

from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.errors import InputError
from pipeline_lib.recipes import load_recipe_params

RECIPES = ("fast", "best")


def encoder_of(recipe: str = "fast", backbone: str | Path | None = None) -> ImageEncoder:
    """Return the image encoder of a recipe.

    Args:
        recipe: "fast" or "best".
        backbone: An open_clip name or a model directory that replaces the recipe's backbone.

    Raises:
        InputError: If `recipe` is neither of those.
    """
    if recipe not in RECIPES:
        raise InputError(f"recipe must be 'fast' or 'best', not '{recipe}': use wordsight init for it")
    default_backbone, view = _load_encoder_params(recipe)
    return ImageEncoder.create(str(backbone or default_backbone), view)


@cache
def _load_encoder_params(recipe: str) -> tuple[str, View]:
    params = load_recipe_params(recipe)
    return params["backbone"], View(**params["view"])
