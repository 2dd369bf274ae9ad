"""The vision transformer (Dosovitskiy et al., 2021), and with it DINO, CLIP and SigLIP."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bier_jax.backbones.dense import (
    INITIAL,
    Affine,
    activate,
    after_norm,
    before_scale,
    check_size,
    dense,
    patches,
    standardise,
)
from bier_jax.backbones.kernels.attention import attend, padded
from bier_jax.backbones.pooling import Output
from bier_jax.backbones.positions import Rotation
from bier_jax.backbones.trunk import Trunk, inherit


class PatchEmbedding(nn.Module):
    """Images to tokens: any class token, then any registers, then one for each patch."""

    width: int
    patch: int
    dtype: DTypeLike
    class_token: bool
    registers: int
    rotary_base: float
    first_norm: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        def learnt(name: str, count: int) -> Array:
            tokens = self.param(name, INITIAL, (count, self.width), jnp.float32)
            return jnp.broadcast_to(tokens, (x.shape[0], count, self.width))

        x = patches(x.astype(self.dtype), self.patch)
        x = x.reshape(x.shape[0], -1, x.shape[-1])
        x = nn.Dense(self.width, dtype=self.dtype, kernel_init=INITIAL, name="projection")(x)
        first = int(self.class_token)
        x = jnp.concatenate([learnt("class_token", 1), x], axis=1) if first else x
        if not self.rotary_base:
            x += learnt("positions", x.shape[1])
        if self.registers:
            registers = learnt("registers", self.registers)
            x = jnp.concatenate([x[:, :first], registers, x[:, first:]], axis=1)
        return nn.LayerNorm(self.epsilon, name="norm")(x) if self.first_norm else x


class AttentionPooling(nn.Module):
    """SigLIP's head: one learnt query attends to the patches, and an MLP follows."""

    heads: int
    hidden: int
    epsilon: float
    activation: str
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, length, width = x.shape
        probe = self.param("probe", INITIAL, (1, width), jnp.float32)
        asking = jnp.broadcast_to(probe, (batch, width)).astype(self.dtype)
        rows = x.reshape(-1, width).astype(self.dtype)
        qkv = Affine((width, 3 * width), name="qkv")()
        shape = (batch, -1, self.heads, width // self.heads)
        query, key, value = _query_key_value(asking, rows, qkv, shape=shape)
        y = attend(query, key, value, length).reshape(batch, width)
        x = dense(y, *Affine((width, width), name="projection")()).astype(jnp.float32)
        y = standardise(x, self.epsilon, self.dtype)
        y = activate(dense(y, *after_norm("norm", "expand", (width, self.hidden))), self.activation)
        return x + dense(y, *Affine((self.hidden, width), name="contract")())


def _query_key_value(
    asking: Array, rows: Array, weights: tuple[Array, Array], *, shape: tuple[int, ...]
) -> list[Array]:
    kernels, biases = (jnp.split(array, 3, -1) for array in weights)
    return [
        dense(x, kernel, bias).reshape(shape)
        for x, kernel, bias in zip((asking, rows, rows), kernels, biases, strict=True)
    ]


class Layer(nn.Module):
    """Attention, then an MLP. Their running sum stays float32, as under PyTorch's autocast.

    The step's time goes to passes over the activations, so each scale and bias is folded into the
    kernel next to it. Tokens are the rows of one matrix, which XLA then never transposes.
    """

    tokens: int  # In each image, with any padding.
    length: int  # The same without it.
    heads: int
    hidden: int
    epsilon: float
    activation: str
    gated: bool
    layer_scale: bool
    rotation: Rotation | None
    projection: int
    class_token_only: bool  # Gives one row for each image.
    dtype: DTypeLike

    def setup(self) -> None:
        # These are called on the last layer alone, so only it has their parameters.
        self.final_norm = nn.LayerNorm(self.epsilon)
        self.head = inherit(self, AttentionPooling)
        self.output = nn.Dense(self.projection, use_bias=False, kernel_init=INITIAL)

    def normalise(self, x: Array, batch: int) -> Array:
        return self.final_norm(x.reshape(batch, -1, x.shape[1])[:, : self.length])

    def summarise(self, last: Output, usual: str) -> Array:
        if usual == "attention":
            return self.head(last.positions)
        if usual == "avg" or last.class_token is None:
            return last.positions.mean(1)
        return self.output(last.class_token) if self.projection else last.class_token

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        width = x.shape[1]

        def branch(y: Array, name: str, scale: str) -> Array:
            ones = nn.initializers.ones
            gain = self.param(scale, ones, (width,), jnp.float32) if self.layer_scale else None
            return dense(y, *before_scale(name, (y.shape[1], width), gain))

        asking = y = standardise(x, self.epsilon, self.dtype)
        if self.class_token_only:
            x, asking = (rows.reshape(-1, self.tokens, width)[:, 0] for rows in (x, y))
        qkv = after_norm("norm1", "qkv", (width, 3 * width))
        shape = (y.shape[0] // self.tokens, -1, self.heads, width // self.heads)
        query, key, value = _query_key_value(asking, y, qkv, shape=shape)
        if self.rotation:
            query, key = self.rotation(query), self.rotation(key)
        x += branch(attend(query, key, value, self.length).reshape(x.shape), "projection", "scale1")
        y = standardise(x, self.epsilon, self.dtype)
        kernel, bias = after_norm("norm2", "expand", (width, self.hidden * (1 + self.gated)))
        hidden = activate(dense(y, kernel[:, : self.hidden], bias[: self.hidden]), self.activation)
        if self.gated:
            hidden *= dense(y, kernel[:, self.hidden :], bias[self.hidden :])
        return x + branch(hidden, "contract", "scale2")


class VisionTransformer(Trunk):
    """Block 0 is the patch embedding and the rest are the layers.

    Each output has passed the final norm, and leaves out the registers.
    """

    width: int = 384
    patch: int = 16
    depth: int = 12
    heads: int = 0  # With 0, each head is 64 wide.
    hidden: int = 0  # The MLP's width. With 0, it is four times `width`.
    epsilon: float = 1e-6
    activation: str = "gelu"
    gated: bool = False  # The MLP is a gated linear unit, such as SwiGLU.
    layer_scale: bool = False
    class_token: bool = True
    registers: int = 0
    first_norm: bool = False  # A LayerNorm follows the patch embedding.
    rotary_base: float = 0  # With 0, positions are learnt and added instead.
    usual: str = "cls"  # What the pooling "auto" gives: "cls", "avg" or "attention".
    projection: int = 0  # The width that "auto" maps the class token to, if any.
    # A checkpoint's positions are resized as it is loaded: how, and from which grid if not square.
    antialias: bool = False
    trained_grid: tuple[int, ...] = ()
    class_token_only: bool = False  # Only "cls" and "auto" read the last output.

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> list[Output]:
        check_size(x, self.patch)
        (first,) = self.chain([self.block(0, PatchEmbedding)], x, False)
        tokens, prefix = padded(first, self.dtype), self.class_token + self.registers
        grid = (x.shape[1] // self.patch, x.shape[2] // self.patch)
        # That spares most of the last layer.
        skips_patches = self.class_token_only and self.usual == "cls"
        layers = [
            self.block(
                index,
                Layer,
                tokens=tokens.shape[1],
                length=first.shape[1],
                heads=self.heads or self.width // 64,
                hidden=self.hidden or 4 * self.width,
                rotation=Rotation(self.rotary_base, grid, prefix) if self.rotary_base else None,
                class_token_only=skips_patches and index == self.depth,
            )
            for index in range(1, self.depth + 1)
        ]
        rows = tokens.reshape(-1, self.width)
        later = self.chain(layers, rows, False, first=1)
        normalised = (layers[-1].normalise(y, x.shape[0]) for y in (rows, *later))
        *outputs, last = (
            Output(y[:, prefix:], y[:, 0] if self.class_token else None) for y in normalised
        )
        usual = layers[-1].summarise(last, self.usual)
        return [*outputs, Output(last.positions, last.class_token, usual)]
