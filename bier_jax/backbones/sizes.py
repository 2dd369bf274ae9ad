"""The options of a trunk that its renamed tensors show. One that is missing is a `KeyError`."""

from typing import Any

from bier_jax.backbones.convert import Tensors, count


def _shape(tensors: Tensors, layer: str) -> tuple[int, ...]:
    return tensors[f"params/{layer}/kernel"].shape


def _depths(tensors: Tensors) -> dict[str, int]:
    """The number of units in each block after the stem."""
    blocks = [f"block{index}" for index in range(1, count(tensors, "params/block"))]
    return {block: count(tensors, f"params/{block}/unit") for block in blocks}


def _resnet(tensors: Tensors) -> dict[str, Any]:
    depths = _depths(tensors)
    sizes = {
        "depths": list(depths.values()),
        "stem": _shape(tensors, "block0/conv1")[-1],
        "widths": [_shape(tensors, f"{block}/unit0/conv1")[-1] for block in depths],
        "bottleneck": "params/block1/unit0/conv3/kernel" in tensors,
    }
    if sizes["bottleneck"]:
        *_, narrow, wide = _shape(tensors, "block1/unit0/conv3")
        sizes["expansion"] = wide // narrow
    return sizes


def _convnext(tensors: Tensors) -> dict[str, Any]:
    depths = _depths(tensors)
    return {
        "depths": list(depths.values()),
        "widths": [_shape(tensors, f"{block}/unit0/depthwise")[-1] for block in depths],
        "patch": _shape(tensors, "block0/projection")[0],
        "layer_scale": "params/block1/unit0/scale" in tensors,
        "response_norm": "params/block1/unit0/response_norm/scale" in tensors,
    }


def _vit(tensors: Tensors) -> dict[str, Any]:
    def has(name: str) -> bool:
        return f"params/{name}" in tensors

    depth, hidden = count(tensors, "params/block") - 1, _shape(tensors, "block1/contract")[0]
    (width,) = tensors[f"params/block{depth}/final_norm/scale"].shape
    plain = "cls" if has("block0/class_token") else "avg"
    output = f"block{depth}/output"
    return {
        "width": width,
        "patch": _shape(tensors, "block0/projection")[0],
        "depth": depth,
        "hidden": hidden,
        "gated": has("block1/gate/kernel") or _shape(tensors, "block1/expand")[1] == 2 * hidden,
        "layer_scale": has("block1/scale1"),
        "class_token": has("block0/class_token"),
        "registers": tensors["params/block0/registers"].shape[1] if has("block0/registers") else 0,
        "first_norm": has("block0/norm/scale"),
        "usual": "attention" if has(f"block{depth}/head/probe") else plain,
        "projection": _shape(tensors, output)[1] if has(f"{output}/kernel") else 0,
    }


SIZES = {"convnext": _convnext, "resnet": _resnet, "vit": _vit}
