"""An ONNX graph under construction, in which sizes may be multiples of a free batch size."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from bier_jax.errors import UserError

# The name of a tensor in the graph, or a constant.
Value = str | np.ndarray


def unsupported(what: str) -> UserError:
    return UserError(f"The model uses {what}, which ONNX export lacks. Use --format=stablehlo.")


def portable_type(dtype: Any) -> np.dtype:
    """Runtimes have few 16-bit kernels, so every float becomes float32."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(portable_type(dtype))


class Graph:
    """Collects nodes and constants. `batch` is the symbolic first size of the tensor `source`."""

    def __init__(self, source: str, batch: Any) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._batch = batch
        self._batch_size = self.add("Shape", source, end=1)

    def add(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Appends a node and returns the name of its output."""
        output = f"{operator}_{len(self.nodes)}"
        names = [self._name(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{len(self.constants)}"
        self.constants.append(
            numpy_helper.from_array(value.astype(portable_type(value.dtype)), name)
        )
        return name

    def sizes(self, sizes: Sequence[Any]) -> Value:
        """A vector of int64."""
        fixed = [isinstance(size, int | np.integer) for size in sizes]
        if all(fixed):
            return np.array(sizes, np.int64)
        factors = [0 if f else size // self._batch for size, f in zip(sizes, fixed, strict=True)]
        if not all(isinstance(factor, int) for factor in factors):
            raise unsupported(f"the sizes {tuple(sizes)}")
        offsets = [size - k * self._batch for size, k in zip(sizes, factors, strict=True)]
        scaled = self.add("Mul", self._batch_size, np.array(factors, np.int64))
        return self.add("Add", scaled, np.array(offsets, np.int64))

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        # A constant shape lets runtimes optimise, and can leave one size open.
        pattern = [size if isinstance(size, int | np.integer) else -1 for size in shape]
        return self.add("Reshape", x, self.sizes(pattern if pattern.count(-1) < 2 else shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=list(order))
