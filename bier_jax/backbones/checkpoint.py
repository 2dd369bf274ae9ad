"""Reads what a checkpoint says of itself, in transformers' form or in timm's.

The tensors give every size. The config gives what leaves no trace in them, such as the number of
heads or the activation, and anything in it that the trunks do not compute is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

from bier_jax.backbones import preprocessing
from bier_jax.backbones.convert import rename
from bier_jax.backbones.hub import NotFound
from bier_jax.backbones.pretrained import Checkpoint, read_settings, read_tensors
from bier_jax.backbones.sizes import SIZES
from bier_jax.errors import UserError

FAMILIES = "SigLIP and SigLIP 2, CLIP, DINOv2, DINOv3, ViT, ConvNeXt and ConvNeXt V2, and ResNet"

Settings = Mapping[str, Any]

# For each model type of transformers: our family, its usual image processor, and its defaults.
_MODEL_TYPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "clip": ("vit", "clip", {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}),
    "convnext": ("convnext", "convnext", {"layer_norm_eps": 1e-12}),
    "convnextv2": ("convnext", "convnext", {"layer_norm_eps": 1e-12}),
    "dinov2": ("vit", "bit", {}),
    "dinov2_with_registers": ("vit", "bit", {}),
    "dinov3_convnext": ("convnext", "dinov3vit", {}),
    "dinov3_vit": (
        "vit",
        "dinov3vit",
        {"layer_norm_eps": 1e-5, "num_attention_heads": 6, "rope_theta": 100.0},
    ),
    "resnet": ("resnet", "convnext", {"hidden_act": "relu"}),
    "siglip": ("vit", "siglip", {"hidden_act": "gelu_pytorch_tanh"}),
    "vit": ("vit", "vit", {"layer_norm_eps": 1e-12}),
}
_DEFAULTS = {"layer_norm_eps": 1e-6, "hidden_act": "gelu", "num_attention_heads": 12}
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}

_TIMM_NAMES = {
    "convnext": r"convnext(v2)?_[a-z]+",
    "resnet": r"resnet\d+|wide_resnet\d+_2",
    "vit": r"(vit|deit3?)_[a-z0-9]+(_plus)?_patch\d+(_plus)?"
    r"(_clip(_quickgelu)?|_siglip(_gap)?|(_reg4)?_dinov2|_dinov3(_qkvb)?)?(_\d+)?(_miil)?",
}
# The arguments of timm's models that the tensors show, that we read, or that only training uses.
_TIMM_ARGUMENTS = re.compile(
    r"embed_dim|depths?|dims|layers|channels|base_width|patch_size|mlp_ratio|qkv_bias|conv_mlp"
    r"|(num_)?reg_tokens|no_embed_class|(ls_)?init_values?|(dynamic_|strict_)?img_size"
    r"|in_chans|num_classes|num_heads|global_pool|\w*drop\w*_rate"
)
# The width and number of heads that timm gives a name. The first match counts.
_TIMM_SIZES = {
    "_tiny_": (192, 3),
    "_xsmall_": (256, 4),
    "_small_": (384, 6),
    "_medium_": (512, 8),
    "_betwixt_": (640, 10),
    "_base_.*plus": (896, 14),
    "_base_": (768, 12),
    "_large_": (1024, 16),
    "_so400m_": (1152, 16),
    "_huge_plus_": (1280, 20),
    "_huge_": (1280, 16),
    "_giant_.*dinov2": (1536, 24),
    "_giant_": (1408, 16),
    "_giantopt_": (1536, 16),
    "_gigantic_": (1664, 16),
    "_7b_": (4096, 32),
}
_TIMM_POOLINGS = {"token": "cls", "avg": "avg", "map": "attention"}


class _Unsupported(Exception):
    """Its argument names what the checkpoint has and the trunks lack."""


def read(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of the checkpoint's `Description` that its files give."""
    config = read_settings(checkpoint.first(["config.json"]))
    form = _from_timm if "architecture" in config else _from_transformers
    try:
        return form(checkpoint, config)
    except _Unsupported as error:
        raise UserError(
            f"{checkpoint.name} has {error}, which is not supported. The families are {FAMILIES}. "
            "For any other model, compute its vectors yourself and train on those."
        ) from None


def _sizes(checkpoint: Checkpoint, family: str) -> dict[str, Any]:
    tensors = rename(read_tensors(checkpoint), family)
    if any("fc_norm" in name for name in tensors):
        raise _Unsupported("its last norm after the pooling (fc_norm)")
    try:
        return SIZES[family](tensors)
    except KeyError as error:
        raise _Unsupported(f"weights without {error.args[0]}") from None


def _require(settings: Settings, **allowed: Any) -> None:
    for key, value in allowed.items():
        if settings.get(key, value) != value:
            raise _Unsupported(f"{key}={settings[key]}")


def _from_transformers(checkpoint: Checkpoint, config: Settings) -> dict[str, Any]:
    model_type = str(config.get("model_type", "")).removesuffix("_vision_model")
    if model_type not in _MODEL_TYPES:
        raise _Unsupported(f"the architecture '{model_type}'" if model_type else "no architecture")
    family, processor, defaults = _MODEL_TYPES[model_type]
    # Early CLIP configs have both, and the second wins.
    tower = config.get("vision_config_dict", config.get("vision_config", config))
    settings = _DEFAULTS | defaults | tower
    _require(
        settings, num_channels=3, downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    epsilon, options = settings["layer_norm_eps"], {}
    if family == "vit":
        activation = "silu" if settings.get("use_swiglu_ffn") else settings["hidden_act"]
        if activation not in _ACTIVATIONS:
            raise _Unsupported(f"the activation '{activation}'")
        options = {
            "heads": settings["num_attention_heads"],
            "epsilon": epsilon,
            "activation": _ACTIVATIONS[activation],
            "rotary_base": settings.get("rope_theta", 0),
            "antialias": model_type == "dinov2_with_registers",
        }
    else:
        _require(settings, hidden_act=(_DEFAULTS | defaults)["hidden_act"])
    if family == "convnext":
        inner = epsilon if model_type == "dinov3_convnext" else 1e-6
        options = {"epsilon": inner, "final_epsilon": epsilon}
    image_size = settings.get("image_size", 224)
    images = preprocessing.from_transformers(_processor(checkpoint), processor, image_size)
    architecture = _sizes(checkpoint, family) | options
    if family == "vit" and not isinstance(image_size, int):
        architecture["trained_grid"] = [side // architecture["patch"] for side in image_size]
    return {"family": family, "architecture": architecture, **images}


def _processor(checkpoint: Checkpoint) -> Settings:
    try:
        file = checkpoint.first(["preprocessor_config.json", "processor_config.json"])
    except NotFound:
        return {}
    settings = read_settings(file)
    return settings.get("image_processor", settings)


def _from_timm(checkpoint: Checkpoint, config: Settings) -> dict[str, Any]:
    name, arguments = config["architecture"], config.get("model_args", {})
    family = next((f for f, names in _TIMM_NAMES.items() if re.fullmatch(names, name)), None)
    if not family:
        raise _Unsupported(f"the architecture '{name}'")
    for key, value in arguments.items():
        if not _TIMM_ARGUMENTS.fullmatch(key):
            raise _Unsupported(f"{key}={value}")
    _require(arguments, in_chans=3)
    pooling = arguments.get("global_pool") or config.get("global_pool")
    if pooling and pooling not in (_TIMM_POOLINGS if family == "vit" else ["avg"]):
        raise _Unsupported(f"the pooling '{pooling}'")
    settings = config.get("pretrained_cfg", config)
    built_for = arguments.get("img_size") if settings.get("fixed_input_size") else None
    images = preprocessing.from_timm(settings, built_for)
    architecture = _sizes(checkpoint, family)
    if name == "convnext_xxlarge":
        architecture |= {"epsilon": 1e-5, "final_epsilon": 1e-5}
    if family == "vit":
        architecture |= _timm_transformer(name, architecture, arguments)
        architecture["usual"] = _TIMM_POOLINGS[pooling] if pooling else architecture["usual"]
        if len(set(images["size"])) > 1:
            architecture["trained_grid"] = [n // architecture["patch"] for n in images["size"]]
    return {"family": family, "architecture": architecture, **images}


def _timm_transformer(name: str, sizes: Settings, arguments: Settings) -> dict[str, Any]:
    """What timm's code, and no file, says about the model of this name."""
    width, heads = next((v for size, v in _TIMM_SIZES.items() if re.search(size, name)), (0, 0))
    if "num_heads" not in arguments and sizes["width"] != width:
        raise _Unsupported(
            f"'{name}' at a width of {sizes['width']} and no num_heads in model_args"
        )
    activation = "quick_gelu" if "quickgelu" in name else "silu" if sizes["gated"] else "gelu"
    if re.search(r"(patch32|so400m_patch16|giantopt_patch16)_siglip|large.*siglip.*512", name):
        activation = "gelu_tanh"
    return {
        "heads": arguments.get("num_heads", heads),
        "epsilon": 1e-5 if re.search("_clip|_dinov3", name) else 1e-6,
        "activation": activation,
        "rotary_base": 100.0 if "_dinov3" in name else 0,
        "usual": "avg" if "_dinov3" in name else sizes["usual"],
        "antialias": True,
    }
