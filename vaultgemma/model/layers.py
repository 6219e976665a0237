"""Norm, rotary embedding, attention and gated MLP, for one example.

Axes: U sequences, T tokens, S attended tokens, D width, H query heads, K key-value heads, E head size,
V vocabulary.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from vaultgemma.model import attention
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import bookkeeping

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray


class Cache(NamedTuple):
    """Keys and values by position. The decoder's cache has a leading layer axis."""

    keys: Float[Array, "S K E"]
    values: Float[Array, "S K E"]


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray) -> None:
        self.kernel = nnx.Param(jax.random.normal(key, (inputs, outputs)) * inputs**-0.5)

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        return bookkeeping.matmul(x, self.kernel.get_value())


class Embedding(nnx.Module):
    """One table for both ends of the model."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.table = nnx.Param(jax.random.normal(key, (config.vocab_size, config.width)) * config.width**-0.5)

    def look_up(self, tokens: Int[Array, " T"]) -> Float[Array, "T D"]:
        rows = bookkeeping.look_up(tokens, self.table.get_value())
        return rows * rows.shape[1] ** 0.5

    def logits(self, x: Float[Array, "T D"]) -> Float32[Array, "T V"]:
        return bookkeeping.logits(x, self.table.get_value()).astype(jnp.float32)


class RMSNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.epsilon = config.norm_epsilon
        self.scale = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * (1 + self.scale[...].astype(jnp.float32))).astype(x.dtype)


def rotate(x: Float[Array, "T H E"], positions: Int[Array, " T"], theta: float) -> Float[Array, "T H E"]:
    """Rotary position embedding, pairing each coordinate of the first half with its twin in the second."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * (theta ** (-np.arange(half) / half)).astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        keys = jax.random.split(key, 4)
        self.query = Linear(config.width, config.heads * config.head_size, keys[0])
        self.key = Linear(config.width, config.kv_heads * config.head_size, keys[1])
        self.value = Linear(config.width, config.kv_heads * config.head_size, keys[2])
        self.output = Linear(config.heads * config.head_size, config.width, keys[3])

    def __call__(
        self, x: Float[Array, "T D"], cache: Cache | None, positions: Int[Array, "U T"]
    ) -> tuple[Float[Array, "T D"], Cache | None]:
        heads, start = (len(x), -1, self.config.head_size), positions[0, 0]
        queries = rotate(self.query(x).reshape(heads), positions.ravel(), self.config.rope_theta)
        keys = rotate(self.key(x).reshape(heads), positions.ravel(), self.config.rope_theta)
        values = self.value(x).reshape(heads)
        kernel = attention.KERNELS[self.config.attention]
        if len(positions) > 1:
            attended = jax.vmap(kernel)(
                *(part.reshape(*positions.shape, *heads[1:]) for part in (queries, keys, values))
            )
        elif cache is None:
            attended = kernel(queries, keys, values)
        else:
            keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, keys, start, axis=0)
            values = jax.lax.dynamic_update_slice_in_dim(cache.values, values, start, axis=0)
            attended, cache = attention.from_position(queries, keys, values, start), Cache(keys, values)
        return self.output(attended.reshape(len(x), -1)), cache


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.gate = Linear(config.width, config.mlp_width, keys[0])
        self.up = Linear(config.width, config.mlp_width, keys[1])
        self.down = Linear(config.mlp_width, config.width, keys[2])

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        return self.down(jax.nn.gelu(self.gate(x), approximate=True) * self.up(x))
