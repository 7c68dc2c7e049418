"""Interpret a backbone's configuration, and reject the architectures that are not supported.

This package reimplements the towers, so an option that it does not know is an error and is never ignored.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pipeline_lib.backbones.weights import read_config
from pipeline_lib.errors import InputError

# Each table maps an open_clip option to its supported values. An unlisted option must be disabled.
ANY_VALUE = object()
DISABLED_VALUES = [None, False, ""]


def _allow_any_value(*options: str) -> dict[str, Any]:
    return dict.fromkeys(options, ANY_VALUE)


COMMON_OPTIONS = {
    **_allow_any_value("width", "layers", "mlp_ratio", "ls_init_value", "output_tokens"),
    **_allow_any_value("act_kwargs", "norm_kwargs", "final_ln_after_pool"),
}
VISION_OPTIONS = {
    **COMMON_OPTIONS,
    **_allow_any_value("image_size", "patch_size", "head_width", "patch_dropout", "no_ln_pre"),
    **_allow_any_value("attn_pooler_queries", "attn_pooler_heads", "timm_pool", "timm_proj"),
    "pool_type": ["tok"],
    "pos_embed_type": ["learnable", "sin_cos_2d"],
}
TIMM_OPTIONS = {
    **VISION_OPTIONS,
    **_allow_any_value("timm_model_name", "timm_model_pretrained", "timm_model_kwargs"),
    **_allow_any_value("timm_proj_bias", "timm_drop", "timm_drop_path"),
    "timm_pool": ["map"],
    "timm_proj": ["none", "linear"],
}
TEXT_OPTIONS = {
    **COMMON_OPTIONS,
    **_allow_any_value("context_length", "vocab_size", "heads", "proj_bias", "proj_type"),
    **_allow_any_value("no_causal_mask", "hf_tokenizer_name", "tokenizer_kwargs", "pad_id"),
    **_allow_any_value("bos_id", "eos_id", "hf_model_pretrained", "hf_proj_type", "hf_pooler_type"),
    "pool_type": ["argmax", "last"],
    "text_arch": ["clip"],
}
RECIPE_TOWERS = ("vit_base_patch16_siglip_224", "vit_base_patch16_siglip_256")
GELU_VARIANTS = {"GELU": "none", "GELUTanh": "tanh", "QuickGELU": "quick"}  # by timm's class name


@dataclass(frozen=True)
class LayerConfig:
    """The hyperparameters of a transformer layer that cannot be inferred from its weights."""

    heads: int
    gelu: str  # the approximation: "none", "tanh" or "quick"
    eps: float  # of the layer norms


def check_architecture(backbone: str) -> None:
    """Raise InputError unless both towers of `backbone` are supported."""
    config = read_config(backbone)["model_cfg"]
    if "vision_cfg" not in config or "text_cfg" not in config or "multimodal_cfg" in config:
        raise build_unsupported_error(backbone, "it is not one image tower and one text tower")
    vision_config, text_config = config["vision_cfg"], config["text_cfg"]
    timm_name = vision_config.get("timm_model_name")
    if timm_name and not re.match(r"vit_[a-z0-9]+_patch\d+_", timm_name):
        raise build_unsupported_error(backbone, f"its image tower is {timm_name}")
    _check_options(backbone, "vision_cfg", vision_config, TIMM_OPTIONS if timm_name else VISION_OPTIONS)
    _check_options(backbone, "text_cfg", text_config, TEXT_OPTIONS)
    if bool(text_config.get("no_causal_mask")) != (text_config.get("pool_type") == "last"):
        raise build_unsupported_error(backbone, "its text pooling is neither CLIP's nor SigLIP's")
    if not isinstance(vision_config.get("image_size", 224), int):
        raise build_unsupported_error(backbone, f"its image_size is {vision_config['image_size']}")


def get_image_family(backbone: str) -> Literal["resnet", "vit", "siglip"]:
    check_architecture(backbone)
    vision_config = read_config(backbone)["model_cfg"]["vision_cfg"]
    if vision_config.get("timm_model_name"):
        return "siglip"
    return "resnet" if isinstance(vision_config.get("layers"), list) else "vit"


def uses_full_rank(backbone: str) -> bool:
    """Return whether patches are stored at full rank. A ResNet's are, to reproduce the papers."""
    return get_image_family(backbone) == "resnet"


def get_text_layer_config(backbone: str) -> LayerConfig:
    check_architecture(backbone)
    config = read_config(backbone)["model_cfg"]
    return _get_open_clip_layer_config(config, config["text_cfg"], config["text_cfg"].get("heads", 8))


def get_image_layer_config(backbone: str) -> LayerConfig:
    family = get_image_family(backbone)
    config = read_config(backbone)["model_cfg"]
    vision_config = config["vision_cfg"]
    if family != "siglip":
        width = vision_config.get("width", 768) * (32 if family == "resnet" else 1)
        return _get_open_clip_layer_config(
            config, vision_config, width // vision_config.get("head_width", 64)
        )
    if vision_config["timm_model_name"] in RECIPE_TOWERS and not vision_config.get("timm_model_kwargs"):
        return LayerConfig(heads=12, gelu="none", eps=1e-6)  # avoids importing timm, which takes seconds
    return inspect_timm_model(backbone, vision_config)


def inspect_timm_model(backbone: str, vision_config: Mapping[str, Any]) -> LayerConfig:
    """Read the layer configuration from a one-block instance of the timm model, without weights."""
    import timm
    import torch

    timm_name = vision_config["timm_model_name"]
    if not timm.is_model(timm_name):
        raise build_unsupported_error(backbone, f"timm has no model {timm_name}")
    options: dict[str, Any] = {"global_pool": "map", **(vision_config.get("timm_model_kwargs") or {})}
    options["depth"] = 1
    with torch.device("meta"):
        model: Any = timm.create_model(timm_name, **options)
    block = model.blocks[0]
    if type(block).__name__ != "Block" or type(block.mlp.act).__name__ not in GELU_VARIANTS:
        raise build_unsupported_error(backbone, "its image tower does not use standard ViT blocks")
    return LayerConfig(block.attn.num_heads, GELU_VARIANTS[type(block.mlp.act).__name__], block.norm1.eps)


def build_unsupported_error(backbone: str, reason: str) -> InputError:
    return InputError(f"backbone '{backbone}' is not a CLIP ResNet, a CLIP ViT or a SigLIP ViT: {reason}")


def _check_options(
    backbone: str, section: str, options: Mapping[str, Any], supported: Mapping[str, Any]
) -> None:
    for key, value in options.items():
        allowed_values = supported.get(key, DISABLED_VALUES)
        if allowed_values is not ANY_VALUE and value not in allowed_values:
            raise build_unsupported_error(backbone, f"its {section}.{key} is {value}")


def _get_open_clip_layer_config(
    model_config: Mapping[str, Any], tower_config: Mapping[str, Any], heads: int
) -> LayerConfig:
    if model_config.get("quick_gelu"):
        gelu = "quick"
    else:
        gelu = (tower_config.get("act_kwargs") or {}).get("approximate", "none")
    return LayerConfig(heads, gelu, (tower_config.get("norm_kwargs") or {}).get("eps", 1e-5))
