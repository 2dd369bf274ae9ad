"""Translates a JAX function of one array to an ONNX model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Literal
from onnx import helper

from bier_jax.export.onnx_graph import Graph, Value, element_type, unsupported
from bier_jax.export.onnx_rules import RULES

INPUT, OUTPUT = "images", "embeddings"
_OPSET = 18
# Primitives that only wrap another jaxpr.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def to_onnx(
    function: Callable[[jax.Array], jax.Array],
    argument: jax.ShapeDtypeStruct,
    metadata: Mapping[str, str],
) -> onnx.ModelProto:
    """The model of `function`. The first size of `argument` is symbolic, and stays free."""
    traced = jax.make_jaxpr(function)(argument)
    graph = Graph(INPUT, argument.shape[0])
    (result,) = _translate(graph, traced, [INPUT])
    graph.nodes.append(helper.make_node("Identity", [graph.add("Identity", result)], [OUTPUT]))
    inputs, outputs = [_describe(INPUT, argument)], [_describe(OUTPUT, traced.out_avals[0])]
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "embed", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="bier_jax",
    )
    helper.set_model_props(model, dict(metadata))
    return model


def _describe(name: str, array: Any) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in array.shape]
    return helper.make_tensor_value_info(name, element_type(array.dtype), shape)


def _translate(graph: Graph, traced: Any, arguments: Sequence[Value]) -> list[Value]:
    """Adds a jaxpr, with or without constants, to the graph and returns its outputs."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values: dict[Any, Value] = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Value:
        aval = variable.aval
        if isinstance(variable, Literal):
            return np.asarray(variable.val, aval.dtype)
        return values[variable]

    for eqn in _needed(jaxpr):
        outputs = _translate_equation(graph, eqn, [read(variable) for variable in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the outputs depend on, which leaves out blocks that are not pooled."""
    live, needed = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def _translate_equation(graph: Graph, eqn: Any, inputs: Sequence[Value]) -> list[Value]:
    name = eqn.primitive.name
    if name in _CALLS:
        return _translate(graph, eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
    if _is_constant(eqn, inputs):
        outputs = eqn.primitive.bind(*inputs, **eqn.params)
        return [np.asarray(output) for output in jax.tree.leaves(outputs)]
    if name not in RULES:
        raise unsupported(f"the operation '{name}'")
    return jax.tree.leaves(RULES[name](graph, eqn, *inputs))


def _is_constant(eqn: Any, inputs: Sequence[Value]) -> bool:
    """Such equations are computed now, which folds batch normalisation into the kernels."""
    sizes = [size for variable in eqn.outvars for size in variable.aval.shape]
    depends_on_batch = any(map(jax.export.is_symbolic_dim, [*sizes, *eqn.params.values()]))
    return not depends_on_batch and not any(isinstance(value, str) for value in inputs)
