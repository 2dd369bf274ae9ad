"""Reduces the outputs of a trunk's blocks to vectors."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from bier_jax.errors import UserError, unknown


@dataclasses.dataclass(frozen=True)
class Output:
    """What a block gives. `usual` is the checkpoint's own vector, where that needs more layers."""

    positions: Array  # (N, ..., C)
    class_token: Array | None = None
    usual: Array | None = None


def _generalised_mean(x: Array) -> Array:
    """GeM with p = 3 (Radenovic et al., 2018)."""
    return (jnp.maximum(x, 1e-6) ** 3).mean(1) ** (1 / 3)


# Each takes (batch, positions, channels).
_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "avg": lambda x: x.mean(1),
    "max": lambda x: x.max(1),
    "max+avg": lambda x: x.max(1) + x.mean(1),
    "gem": _generalised_mean,
    "flat": lambda x: x.reshape(x.shape[0], -1),
}
KINDS = (*_REDUCTIONS, "cls", "auto")


def parse(entry: str) -> tuple[str, int]:
    """The kind and block of `KIND` or `KIND@BLOCK`; -1 is the last block."""
    kind, at, block = entry.partition("@")
    if kind not in KINDS:
        raise unknown("pooling", kind, KINDS)
    if at and not block.isdecimal():
        raise UserError(f"Pooling '{entry}' needs a block number after the @, as in '{kind}@3'.")
    return kind, int(block) if at else -1


def pool(outputs: Sequence[Array | Output], entry: str) -> Array:
    """One float32 vector per image.

    A bare array is a map (N, H, W, C), tokens with the class token first (N, T, C), or a vector
    (N, C), which counts as a map with one position.
    """
    kind, block = parse(entry)
    if block >= len(outputs):
        raise UserError(
            f"Pooling '{entry}' names block {block}, and this backbone has blocks 0 to "
            f"{len(outputs) - 1}."
        )
    output = outputs[block]
    if not isinstance(output, Output):
        output = Output(output[:, 1:], output[:, 0]) if output.ndim == 3 else Output(output)
    if kind == "auto" and output.usual is not None:
        return output.usual.astype(jnp.float32)
    if kind in ("cls", "auto") and output.class_token is not None:
        return output.class_token.astype(jnp.float32)
    if kind == "cls":
        raise UserError(
            "Pooling 'cls' needs a vision transformer with a class token. Use 'auto' or 'avg'."
        )
    x = output.positions.astype(jnp.float32)
    return _REDUCTIONS["avg" if kind == "auto" else kind](x.reshape(x.shape[0], -1, x.shape[-1]))
