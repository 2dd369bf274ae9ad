"""The ONNX form of each JAX primitive. A rule takes the graph, the equation and its inputs."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from bier_jax.export.onnx_graph import Graph, Value, element_type, portable_type, unsupported

Rule = Callable[..., Value | list[Value]]

_ELEMENTWISE = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def _shape(variable: Any) -> tuple[Any, ...]:
    return variable.aval.shape


def _scalar(value: float, eqn: Any) -> np.ndarray:
    return np.array(value, portable_type(eqn.outvars[0].aval.dtype))


def _pads(padding: Any) -> list[int]:
    """ONNX lists the padding before every axis, and then the padding after."""
    return [int(sides[side]) for side in (0, 1) for sides in padding]


def _elementwise(operator: str) -> Rule:
    return lambda graph, eqn, *inputs: graph.add(operator, *inputs)


def _reduction(operator: str) -> Rule:
    return lambda graph, eqn, x: graph.add(
        operator, x, graph.sizes(eqn.params["axes"]), keepdims=0, noop_with_empty_axes=1
    )


def _maximum(graph: Graph, eqn: JaxprEqn, x: Value, y: Value) -> Value:
    # Runtimes fuse Relu into the convolution before it.
    is_relu = isinstance(y, np.ndarray) and y.ndim == 0 and y == 0
    return graph.add("Relu", x) if is_relu else graph.add("Max", x, y)


def _reshape(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"]:
        x = graph.transpose(x, eqn.params["dimensions"])
    return graph.reshape(x, _shape(eqn.outvars[0]))


def _broadcast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    shape = _shape(eqn.outvars[0])
    kept = dict(zip(eqn.params["broadcast_dimensions"], _shape(eqn.invars[0]), strict=True))
    aligned = tuple(kept.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, aligned)
    return x if aligned == shape else graph.add("Expand", x, graph.sizes(shape))


def _stack(graph: Graph, eqn: JaxprEqn, *inputs: Value) -> Value:
    axis = eqn.params["axis"]
    parts = [graph.add("Unsqueeze", x, graph.sizes([axis])) for x in inputs]
    return graph.add("Concat", *parts, axis=axis)


def _split(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    edges = itertools.pairwise([0, *itertools.accumulate(eqn.params["sizes"])])
    return [
        graph.add("Slice", x, *(graph.sizes([n]) for n in (start, stop, eqn.params["axis"])))
        for start, stop in edges
    ]


def _slice(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    axes, steps = range(len(starts)), eqn.params["strides"] or [1] * len(starts)
    return graph.add("Slice", x, *map(graph.sizes, (starts, stops, axes, steps)))


def _gather(graph: Graph, eqn: JaxprEqn, x: Value, indices: Value) -> Value:
    """One slice, or indices along one axis: what indexing becomes when the batch size is free."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    axes, index_shape = numbers.start_index_map, _shape(eqn.invars[1])[:-1]
    if numbers.operand_batching_dims:
        raise unsupported("indexing by an array for each image")
    indices = graph.add("Cast", indices, to=element_type(np.int64))
    if not index_shape:
        ends = graph.add("Add", indices, graph.sizes([sizes[axis] for axis in axes]))
        x = graph.add("Slice", x, indices, ends, graph.sizes(axes))
        x = graph.add("Slice", x, graph.sizes([0] * len(sizes)), graph.sizes(sizes))
        return graph.reshape(x, _shape(eqn.outvars[0]))
    axis, rank = axes[0], len(_shape(eqn.outvars[0]))
    offsets = (*range(axis), *range(axis + len(index_shape), rank))
    if len(axes) > 1 or numbers.collapsed_slice_dims != axes or numbers.offset_dims != offsets:
        raise unsupported("indexing by arrays or with steps along several axes at once")
    stops = [_shape(eqn.invars[0])[a] if a == axis else size for a, size in enumerate(sizes)]
    x = graph.add("Slice", x, graph.sizes([0] * len(sizes)), graph.sizes(stops))
    return graph.add("Gather", x, graph.reshape(indices, index_shape), axis=axis)


def _size_as_value(graph: Graph, eqn: Any) -> Value:
    size = graph.reshape(graph.sizes([eqn.params["dim"]]), ())
    return graph.add("Cast", size, to=element_type(eqn.outvars[0].aval.dtype))


def _reverse(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    axes = eqn.params["dimensions"]
    last, before_first = [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes)
    return graph.add("Slice", x, *map(graph.sizes, (last, before_first, axes, last)))


def _pad(graph: Graph, eqn: JaxprEqn, x: Value, fill: Value) -> Value:
    if any(interior for _, _, interior in eqn.params["padding_config"]):
        raise unsupported("padding between elements")
    return graph.add("Pad", x, graph.sizes(_pads(eqn.params["padding_config"])), fill)


def _select(graph: Graph, eqn: Any, which: Value, *cases: Value) -> Value:
    if eqn.invars[0].aval.dtype != bool:
        raise unsupported("a choice by index")
    return graph.add("Where", which, cases[1], cases[0])


def _dot(graph: Graph, eqn: JaxprEqn, left: Value, right: Value) -> Value:
    """Brings the operands to (batch..., rows, inner) and (batch..., inner, columns)."""
    matrices = []
    for side, x in enumerate((left, right)):
        shape = _shape(eqn.invars[side])
        inner, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
        free = [axis for axis in range(len(shape)) if axis not in (*inner, *batch)]
        groups = [[axis] for axis in batch] + ([inner, free] if side else [free, inner])
        x = graph.transpose(x, list(itertools.chain(*groups)))
        matrices.append(graph.reshape(x, [math.prod(shape[a] for a in group) for group in groups]))
    return graph.reshape(graph.add("MatMul", *matrices), _shape(eqn.outvars[0]))


def _convolution(graph: Graph, eqn: JaxprEqn, x: Value, kernel: Value) -> Value:
    options = eqn.params
    if max(options["lhs_dilation"]) > 1 or options["batch_group_count"] > 1:
        raise unsupported("a transposed convolution")
    x_order, kernel_order, y_order = options["dimension_numbers"]
    y = graph.add(
        "Conv",
        graph.transpose(x, x_order),
        graph.transpose(kernel, kernel_order),
        strides=options["window_strides"],
        pads=_pads(options["padding"]),
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(y_order).tolist())


def _pool(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    options = eqn.params
    window, strides = options["window_dimensions"], options["window_strides"]
    dilated = max(*options["base_dilation"], *options["window_dilation"]) > 1
    if len(window) != 4 or max(*window[::3], *strides[::3]) > 1 or dilated:
        raise unsupported("pooling other than over the height and width of NHWC maps")
    x = graph.transpose(x, _TO_NCHW)
    pads = _pads(options["padding"][1:3])
    attributes = {"kernel_shape": window[1:3], "strides": strides[1:3], "pads": pads}
    if eqn.primitive.name == "reduce_window_max":
        y = graph.add("MaxPool", x, **attributes)
    else:
        mean = graph.add("AveragePool", x, count_include_pad=1, **attributes)
        y = graph.add("Mul", mean, _scalar(math.prod(window), eqn))
    return graph.transpose(y, _TO_NHWC)


RULES: dict[str, Rule] = {
    **{name: _elementwise(operator) for name, operator in _ELEMENTWISE.items()},
    **dict.fromkeys(("copy", "stop_gradient", "sharding_constraint"), lambda graph, eqn, x: x),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, eqn, *xs: graph.add("Concat", *xs, axis=eqn.params["dimension"]),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda graph, eqn, x: graph.add(
        "Cast", x, to=element_type(eqn.params["new_dtype"])
    ),
    "dim_as_value": _size_as_value,
    "dot_general": _dot,
    "erfc": lambda graph, eqn, x: graph.add("Sub", _scalar(1, eqn), graph.add("Erf", x)),
    "gather": _gather,
    "integer_pow": lambda graph, eqn, x: graph.add("Pow", x, _scalar(eqn.params["y"], eqn)),
    "max": _maximum,
    "ne": lambda graph, eqn, x, y: graph.add("Not", graph.add("Equal", x, y)),
    "pad": _pad,
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "reshape": _reshape,
    "rev": _reverse,
    "rsqrt": lambda graph, eqn, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda graph, eqn, x: graph.add("Mul", x, x),
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": lambda graph, eqn, x: graph.transpose(x, eqn.params["permutation"]),
}
