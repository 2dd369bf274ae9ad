"""Renames and rearranges PyTorch checkpoints into the variables of our trunks."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bier_jax.backbones.positions import resize_positions

Tensors = Mapping[str, np.ndarray]
_Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_UNUSED = re.compile(
    r"^(fc|classifier|aux\d|(vit\.)?pooler)\.|^head\.(?!probe|attention|(layer)?norm|mlp)"
    r"|num_batches_tracked|mask_token"
)

_CONV_NORM: _Rules = (
    (r"(.*)\.conv\.weight$", r"params/\1/kernel"),
    (r"(.*)\.bn\.weight$", r"params/\1/BatchNorm_0/scale"),
    (r"(.*)\.bn\.bias$", r"params/\1/BatchNorm_0/bias"),
    (r"(.*)\.bn\.running_(mean|var)$", r"batch_stats/\1/BatchNorm_0/\2"),
)
_DENSE: _Rules = (
    (r"(norm\d?)\.weight", r"\1/scale"),
    (r"\.weight", "/kernel"),
    (r"\.bias", "/bias"),
    (r"^", "params/"),
)
# Each family's rules cover the names of timm, torchvision, and transformers 4 and 5.
_RESNET: _Rules = (
    (r"^(conv1|bn1)", r"block0/\1"),
    (r"^layer(\d)\.(\d+)\.", r"block\1/unit\2/"),
    (r"conv(\d)\.", r"conv\1.conv."),
    (r"bn(\d)\.", r"conv\1.bn."),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"^(resnet\.)?embedder\.embedder", "block0/conv1"),
    (r".*stages\.(\d)\.layers\.(\d+)\.", lambda match: f"block{int(match[1]) + 1}/unit{match[2]}/"),
    (r"layer\.(\d)", lambda match: f"conv{int(match[1]) + 1}"),
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".bn."),
    *_CONV_NORM,
)
_GOOGLENET: _Rules = (
    (r"^conv1", "block0/conv1"),
    (r"^conv([23])", r"block1/conv\1"),
    (r"^inception(\d)(\w)\.", lambda match: f"block{int(match[1]) - 1}/inception_{match[2]}/"),
    (r"(branch\d)\.(\d)", r"\1_\2"),
    *_CONV_NORM,
)
_CONVNEXT: _Rules = (
    (r"^(convnext\.|convnextv2\.|model\.)?(encoder\.|embeddings\.(?=patch))?", ""),
    (r"^(stem\.0|patch_embeddings|stages\.0\.downsample_layers\.0)", "block0/projection"),
    (r"^(stem\.1|embeddings\.layernorm|stages\.0\.downsample_layers\.1)", "block0/norm"),
    (r"^(head\.norm|layer_?norm)", "last/final_norm"),
    (r"^stages\.(\d)\.", lambda match: f"block{int(match[1]) + 1}/"),
    (r"downsampl\w+\.0|layer_?norm", "norm"),
    (r"downsampl\w+\.1", "projection"),
    (r"(?:blocks|layers)\.(\d+)\.", r"unit\1/"),
    (r"conv_dw|dwconv|depthwise_conv", "depthwise"),
    (r"(mlp\.fc|pwconv|pointwise_conv)1", "expand"),
    (r"(mlp\.fc|pwconv|pointwise_conv)2", "contract"),
    (r"(mlp\.)?grn", "response_norm"),
    (r"gamma|layer_scale_parameter", "scale"),
    *_DENSE,
)
_VIT: _Rules = (
    (r"^((vit|dinov\w+|vision_model|model)\.)*(embeddings\.)?", ""),
    (r"^(cls_token|class_embedding)", "block0/class_token"),
    (r"^(reg_token|register_tokens)", "block0/registers"),
    (r"^(pos_embed|position_embeddings|position_embedding\.weight)", "block0/positions"),
    (r"^(patch_embed\.proj|patch_embeddings?(\.projection)?)", "block0/projection"),
    (r"^(norm_pre|pre_layrnorm)", "block0/norm"),
    (r"^(post_)?(layer)?norm\.", "last/final_norm."),
    (r"^visual_projection", "last/output"),
    (r"^(head|attn_pool)\.", "last/head/"),
    (r"^(?:blocks|(?:encoder\.)?layers?)\.(\d+)\.", lambda match: f"block{int(match[1]) + 1}/"),
    (r"attention\.output\.dense", "projection"),
    (r"/((self_)?attn\.|attention\.)+", "/"),
    (r"/(proj|o_proj|out_proj)\.", "/projection."),
    (r"/latent", "/probe"),
    (r"/in_proj_", "/qkv."),
    (r"/([qkv])(?:uery\.|ey\.|alue\.|_proj\.|_(?=bias))", r"/\1."),
    (r"mlp\.(fc1_g|gate_proj)", "gate"),
    (r"mlp\.(fc1_x|fc1|up_proj|weights_in)|intermediate\.dense", "expand"),
    (r"mlp\.(fc2|down_proj|weights_out)|output\.dense", "contract"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_?norm", "norm"),
    (r"(?:ls|layer_scale|gamma_)(\d)(\.gamma|\.lambda1)?", r"scale\1"),
    *_DENSE,
)
_RULES = {"convnext": _CONVNEXT, "googlenet": _GOOGLENET, "resnet": _RESNET, "vit": _VIT}
# Layers that some checkpoints store in parts.
_JOINED = (("qkv", ("q", "k", "v")), ("qkv", ("q", "kv")), ("expand", ("gate", "expand")))


def rename(tensors: Tensors, family: str) -> dict[str, np.ndarray]:
    """Views with names like "params/block0/conv1/kernel". Kernels become (..., in, out)."""
    renamed = {}
    for name, array in tensors.items():
        if _UNUSED.search(name) or not array.size:
            continue
        for pattern, replacement in _RULES[family]:
            name = re.sub(pattern, replacement, name, count=1)
        if name.endswith("/kernel") and array.ndim > 1:
            array = array.transpose(*range(2, array.ndim), 1, 0)
        renamed[name] = array
    last = f"/block{count(renamed, 'params/block') - 1}/"
    return {name.replace("/last/", last): array for name, array in renamed.items()}


def count(tensors: Tensors, prefix: str) -> int:
    """How many scopes are named `prefix` and a number."""
    return len({found[0] for name in tensors if (found := re.match(rf"{prefix}\d+/", name))})


def convert(
    tensors: Tensors, family: str, architecture: Mapping[str, Any], *, size: tuple[int, int]
) -> Tensors:
    """The variables of a trunk for images of `size`. Any other family's file has our own names."""
    if family not in _RULES:
        return tensors
    arrays = rename(tensors, family)
    if family in ("convnext", "vit"):
        for name, array in arrays.items():
            if "/response_norm/" in name:
                arrays[name] = array.ravel()
            elif "/depthwise/" not in name and (array.ndim > 2 or name.endswith("class_token")):
                arrays[name] = array.reshape(-1, array.shape[-1])
    if family == "vit":
        _join_layers(arrays)
        grid = (size[0] // architecture["patch"], size[1] // architecture["patch"])
        _fit_positions(arrays, grid, architecture)
    return arrays


def _join_layers(arrays: dict[str, np.ndarray]) -> None:
    """Joins layers that come in parts, and gives zeros for the biases that some leave out."""
    for name, kernel in list(arrays.items()):
        scope, _, layer = name.removesuffix("/kernel").rpartition("/")
        if layer == "qkv" and f"{scope}/q/bias" in arrays:
            arrays[f"{scope}/k/bias"] = np.zeros_like(arrays[f"{scope}/q/bias"])
        elif layer in ("q", "k", "v", "qkv") or name == "params/block0/projection/kernel":
            arrays.setdefault(f"{scope}/{layer}/bias", np.zeros_like(kernel[0]))
    scopes = {name.rsplit("/", 2)[0] for name in arrays}
    for scope, (whole, parts), leaf in itertools.product(scopes, _JOINED, ("kernel", "bias")):
        names = [f"{scope}/{part}/{leaf}" for part in parts]
        if all(name in arrays for name in names):
            arrays[f"{scope}/{whole}/{leaf}"] = np.concatenate([arrays.pop(n) for n in names], -1)


def _fit_positions(
    arrays: dict[str, np.ndarray], grid: tuple[int, int], architecture: Mapping[str, Any]
) -> None:
    """Resizes the patches' positions. Those of the registers, if any, go into the registers."""
    if "params/block0/positions" not in arrays:
        return
    positions = arrays["params/block0/positions"].astype(np.float32)
    rows, columns = architecture.get("trained_grid") or (math.isqrt(len(positions)),) * 2
    prefix, of_patches = np.split(positions, [len(positions) - rows * columns])
    first = int("params/block0/class_token" in arrays)
    if len(prefix) > first:
        arrays["params/block0/registers"] = (
            arrays.get("params/block0/registers", 0) + prefix[first:]
        )
    of_class = prefix[:first] if len(prefix) else np.zeros_like(positions[:first])
    antialias = architecture.get("antialias", False)
    resized = resize_positions(of_patches.reshape(rows, columns, -1), grid, antialias)
    arrays["params/block0/positions"] = np.concatenate([of_class, resized])
