"""Renames and rearranges PyTorch checkpoints into the variables of our trunks."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bier_jax.backbones.description import Description

Tensors = Mapping[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]
_Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_UNUSED = re.compile(r"^(fc|head|classifier|aux\d|(vit\.)?pooler)\.|num_batches_tracked|mask_token")

_CONV_NORM: _Rules = (
    (r"(.*)\.conv\.weight$", r"params/\1/kernel"),
    (r"(.*)\.bn\.weight$", r"params/\1/BatchNorm_0/scale"),
    (r"(.*)\.bn\.bias$", r"params/\1/BatchNorm_0/bias"),
    (r"(.*)\.bn\.running_(mean|var)$", r"batch_stats/\1/BatchNorm_0/\2"),
)
_RESNET: _Rules = (
    (r"^(conv1|bn1)", r"block0/\1"),
    (r"^layer(\d)\.(\d+)\.", r"block\1/unit\2/"),
    (r"conv(\d)\.", r"conv\1.conv."),
    (r"bn(\d)\.", r"conv\1.bn."),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    *_CONV_NORM,
)
_GOOGLENET: _Rules = (
    (r"^conv1", "block0/conv1"),
    (r"^conv([23])", r"block1/conv\1"),
    (r"^inception(\d)(\w)\.", lambda match: f"block{int(match[1]) - 1}/inception_{match[2]}/"),
    (r"(branch\d)\.(\d)", r"\1_\2"),
    *_CONV_NORM,
)
# Covers the names in timm, and those of ViT and DINOv2 in transformers.
_VIT: _Rules = (
    (r"^(vit\.|dinov2\.)?(embeddings\.)?", ""),
    (r"^cls_token", "block0/class_token"),
    (r"^(pos_embed|position_embeddings)", "block0/positions"),
    (r"^(patch_embed\.proj|patch_embeddings\.projection)", "block0/projection"),
    (r"^(layer)?norm\.", "final_norm."),
    (r"^(blocks|layers|encoder\.layer)\.(\d+)\.", lambda match: f"block{int(match[2]) + 1}/"),
    (r"attn\.proj|attention\.(output\.dense|o_proj)", "projection"),
    (r"attn\.|(attention\.)+", ""),
    (r"([qkv])_proj", lambda match: {"q": "query", "k": "key", "v": "value"}[match[1]]),
    (r"mlp\.fc1|intermediate\.dense", "expand"),
    (r"mlp\.fc2|output\.dense", "contract"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"(?:ls|layer_scale)(\d)\.(gamma|lambda1)", r"scale\1"),
    (r"(norm\d?)\.weight", r"\1/scale"),
    (r"\.weight", "/kernel"),
    (r"\.bias", "/bias"),
    (r"^", "params/"),
)


def _translate(tensors: Tensors, rules: _Rules) -> dict[str, np.ndarray]:
    """Applies every rule to each name in turn, and puts kernels in (..., in, out) order."""
    translated = {}
    for name, array in tensors.items():
        if _UNUSED.search(name):
            continue
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name, count=1)
        if name.endswith("/kernel"):
            array = array.transpose(*range(2, array.ndim), 1, 0)
        translated[name] = array
    return translated


def convert_resnet(tensors: Tensors, description: Description, size: tuple[int, int]) -> Tensors:
    return _translate(tensors, _RESNET)


def convert_googlenet(tensors: Tensors, description: Description, size: tuple[int, int]) -> Tensors:
    return _translate(tensors, _GOOGLENET)


def convert_vit(tensors: Tensors, description: Description, size: tuple[int, int]) -> Tensors:
    translated = _translate(tensors, _VIT)
    options = description.architecture
    grid = (size[0] // options["patch"], size[1] // options["patch"])
    for name in [name for name in translated if "/query/" in name]:
        parts = [translated.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        translated[name.replace("query", "qkv")] = np.concatenate(parts, axis=-1)
    final_norm = f"params/block{options.get('depth', 12)}/"
    converted = {}
    for name, array in translated.items():
        if array.ndim > 2:
            array = array.reshape(-1, array.shape[-1])
        if name.endswith("/positions"):
            array = resize_positions(array, grid)
        converted[name.replace("params/final_norm", f"{final_norm}final_norm")] = array
    return converted


def resize_positions(positions: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Position embeddings, class token first, for a `grid` of (rows, columns) patches."""
    side, width = math.isqrt(len(positions) - 1), positions.shape[1]
    down, across = (_bicubic_matrix(side, count) for count in grid)
    square = positions[-(side**2) :].reshape(side, side, width)
    resized = np.einsum("ia,abc,jb->ijc", down, square, across, optimize=True)
    return np.concatenate([positions[:1], resized.reshape(-1, width)])


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """PyTorch's bicubic resize along one axis: Keys' kernel with a = -0.75, edges repeated.

    `jax.image.resize` has a = -0.5, which changes DINOv2's features by about 1%.
    """
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    weights = np.where(
        distance <= 1,
        np.polyval([a + 2, -(a + 3), 0, 1], distance),
        np.polyval([a, -5 * a, 8 * a, -4 * a], distance),
    )
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])
