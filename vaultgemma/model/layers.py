"""Norm, rotary embedding, attention and gated MLP, for one example.

Axes: U sequences, T tokens, S attended tokens, D width, H query heads, K key-value heads, E head size,
V vocabulary, L layers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from vaultgemma.model import attention
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.options import bookkeeping
from vaultgemma.runtime.declarations import Axis, Declaration, Role

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray


class Cache(NamedTuple):
    """Keys and values by position, and the layer whose turn it is. A layer writes in place, and copies no other."""

    keys: Float[Array, "L U K S E"]
    values: Float[Array, "L U K S E"]
    layer: Array | int | None = None  # Set only while a layer has the cache.

    def attend(self, positions: Int[Array, "U T"], queries: Array, keys: Array, values: Array) -> tuple[Array, Cache]:
        """For arguments of shape [U, T, heads, E]. Padding may lie past the end, and is then not stored."""
        sequences, heads = jnp.arange(len(keys))[:, None, None], jnp.arange(keys.shape[2])
        places = self.layer, sequences, heads, positions[..., None]
        stored = [
            old.at[places].set(new.astype(old.dtype), mode="drop")
            for old, new in ((self.keys, keys), (self.values, values))
        ]
        keys, values = (part[self.layer].swapaxes(1, 2) for part in stored)
        attended = jax.vmap(attention.from_position)(queries, keys, values, positions[:, 0])
        return attended.astype(queries.dtype), Cache(stored[0], stored[1])


def declare(value: Array, role: Role, *axes: Axis, is_adapter: bool = False) -> nnx.Param:
    """A weight that starts at `value`, with its role and the meaning of each of its axes."""
    return nnx.Param(value, declaration=Declaration(role, axes, is_adapter))


class Linear(nnx.Module):
    def __init__(
        self, shape: tuple[int, int], axes: tuple[Axis, Axis], key: PRNGKeyArray, deviation: float = 1
    ) -> None:
        kernel = jax.random.normal(key, shape) * (deviation * shape[0] ** -0.5)
        self.kernel = declare(kernel, "matrix", *axes, is_adapter="rank" in axes)

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        return bookkeeping.matmul(x, self.kernel.get_value())


class Projection(Linear):
    """A block's matrix, and beside it a LoRA adapter if the config asks for one. A new adapter changes nothing."""

    def __init__(
        self,
        config: ModelConfig,
        shape: tuple[int, int],
        axes: tuple[Axis, Axis],
        key: PRNGKeyArray,
        adapted: bool = True,
    ) -> None:
        super().__init__(shape, axes, key)
        self.lora_scale = config.lora_alpha / config.lora_rank if adapted and config.lora_rank else 0.0
        if self.lora_scale:
            self.lora_a = Linear((shape[0], config.lora_rank), (axes[0], "rank"), jax.random.fold_in(key, 1))
            self.lora_b = Linear((config.lora_rank, shape[1]), ("rank", axes[1]), key, deviation=0)

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        y = super().__call__(x)
        return y + self.lora_b(self.lora_scale * self.lora_a(x)) if self.lora_scale else y


class Embedding(nnx.Module):
    """A table for either end of the model, or for both."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.is_scaled = config.family == "gemma"
        table = jax.random.normal(key, (config.vocab_size, config.width)) * config.width**-0.5
        self.table = declare(table, "table", "vocabulary", "width")

    def look_up(self, tokens: Int[Array, " T"]) -> Float[Array, "T D"]:
        rows = bookkeeping.look_up(tokens, self.table.get_value())
        return rows * rows.shape[1] ** 0.5 if self.is_scaled else rows

    def logits(self, x: Float[Array, "T D"]) -> Float32[Array, "T V"]:
        return bookkeeping.logits(x, self.table.get_value()).astype(jnp.float32)


class RMSNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.epsilon, self.offset = config.norm_epsilon, int(config.family == "gemma")
        self.scale = declare(jnp.zeros(config.width) + (1 - self.offset), "scale", "width")

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * (self.offset + self.scale[...].astype(jnp.float32))).astype(x.dtype)


def rotate(x: Float[Array, "T H E"], positions: Int[Array, " T"], config: ModelConfig) -> Float[Array, "T H E"]:
    """Rotary position embedding, pairing each coordinate of the first half with its twin in the second."""
    half = x.shape[-1] // 2
    speeds = config.rope_theta ** (-np.arange(half) / half)
    turns = speeds * config.rope_original_length / (2 * np.pi)
    speeds *= np.interp(turns, (config.rope_low_turns, config.rope_high_turns), (1 / config.rope_factor, 1))
    angles = positions[:, None, None] * speeds.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        keys = jax.random.split(key, 4)
        self.query = Projection(config, (config.width, config.heads * config.head_size), ("width", "heads"), keys[0])
        self.key = Projection(config, (config.width, config.kv_heads * config.head_size), ("width", "heads"), keys[1])
        self.value = Projection(config, (config.width, config.kv_heads * config.head_size), ("width", "heads"), keys[2])
        self.output = Projection(config, (config.heads * config.head_size, config.width), ("heads", "width"), keys[3])

    def __call__(
        self, x: Float[Array, "T D"], cache: Cache | None, positions: Int[Array, "U T"]
    ) -> tuple[Float[Array, "T D"], Cache | None]:
        heads = len(x), -1, self.config.head_size
        queries = rotate(self.query(x).reshape(heads), positions.ravel(), self.config)
        keys = rotate(self.key(x).reshape(heads), positions.ravel(), self.config)
        values = self.value(x).reshape(heads)
        kernel = attention.KERNELS[self.config.attention]
        by_sequence = (part.reshape(*positions.shape, *heads[1:]) for part in (queries, keys, values))
        if cache is not None:
            attended, cache = cache.attend(positions, *by_sequence)
        elif len(positions) > 1:
            attended = jax.vmap(kernel)(*by_sequence)
        else:
            attended = kernel(queries, keys, values)
        return self.output(attended.reshape(len(x), -1)), cache


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.family = config.family
        keys, adapted = jax.random.split(key, 3), config.lora_targets == "all"
        self.gate = Projection(config, (config.width, config.mlp_width), ("width", "mlp"), keys[0], adapted)
        self.up = Projection(config, (config.width, config.mlp_width), ("width", "mlp"), keys[1], adapted)
        self.down = Projection(config, (config.mlp_width, config.width), ("mlp", "width"), keys[2], adapted)

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        gate = jax.nn.gelu(self.gate(x), approximate=True) if self.family == "gemma" else jax.nn.silu(self.gate(x))
        return self.down(gate * self.up(x))
