"""The parts of the decoder: projections, the embedding, the norm, attention and the gated MLP.

Every weight is made by `declare`, which records its role and its axes.

Axes: U sequences, T tokens, S attended tokens, D width, H query heads, K key-value heads, E head size,
V vocabulary, L layers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from vaultgemma.model import attention, families, loss
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.options import bookkeeping
from vaultgemma.runtime.declarations import Axis, Declaration, Role

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

PROJECTED = "projected"  # The name of what a projection gives, by which a backward pass can keep that alone.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def declare(value: Array, role: Role, *axes: Axis, is_adapter: bool = False) -> nnx.Param:
    """A weight that starts at `value`, with its role and the meaning of each of its axes."""
    return nnx.Param(value, declaration=Declaration(role, axes, is_adapter))


def size_of(config: ModelConfig, axis: Axis) -> int:
    return {
        "vocabulary": config.vocab_size,
        "width": config.width,
        "heads": config.heads * config.head_size,
        "kv_heads": config.kv_heads * config.head_size,
        "head_size": config.head_size,
        "mlp": config.mlp_width,
        "rank": config.lora_rank,
    }[axis]


class Linear(nnx.Module):
    """A matrix from the axis `inputs` to the axis `outputs`. At first, inputs of size 1 give outputs of `deviation`."""

    def __init__(
        self, config: ModelConfig, inputs: Axis, outputs: Axis, key: PRNGKeyArray, deviation: float = 1
    ) -> None:
        rows, columns = size_of(config, inputs), size_of(config, outputs)
        kernel = jax.random.normal(key, (rows, columns)) * (deviation * rows**-0.5)
        self.kernel = declare(kernel, "matrix", inputs, outputs, is_adapter="rank" in (inputs, outputs))

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        return bookkeeping.matmul(x, self.kernel.get_value())


class Projection(Linear):
    """A block's matrix. If it is `adapted` and the config asks for LoRA, it has an adapter, which starts at zero."""

    def __init__(
        self,
        config: ModelConfig,
        inputs: Axis,
        outputs: Axis,
        key: PRNGKeyArray,
        adapted: bool = True,
        biased: bool = False,
    ) -> None:
        super().__init__(config, inputs, outputs, key)
        self.has_bias = biased
        if biased:
            self.bias = declare(jnp.zeros(size_of(config, outputs)), "bias", outputs)
        self.has_adapter = adapted and config.lora_rank > 0
        if self.has_adapter:
            self.lora_scale = config.lora_alpha / config.lora_rank
            self.lora_a = Linear(config, inputs, "rank", jax.random.fold_in(key, 1))
            self.lora_b = Linear(config, "rank", outputs, key, deviation=0)

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        y = super().__call__(x)
        if self.has_bias:
            y = y + self.bias[...]
        if self.has_adapter:
            y = y + self.lora_b(checkpoint_name(self.lora_scale * self.lora_a(x), PROJECTED))
        return checkpoint_name(y, PROJECTED)


class Embedding(nnx.Module):
    """A table for either end of the model, or for both."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.is_scaled = families.named(config.family).scales_embeddings
        self.logit_cap = config.logit_cap
        table = jax.random.normal(key, (config.vocab_size, config.width)) * config.width**-0.5
        self.table = declare(table, "table", "vocabulary", "width")

    def look_up(self, tokens: Int[Array, " T"]) -> Float[Array, "T D"]:
        rows = bookkeeping.look_up(tokens, self.table.get_value())
        return rows * rows.shape[1] ** 0.5 if self.is_scaled else rows

    def logits(self, x: Float[Array, "T D"]) -> Float32[Array, "T V"]:
        return loss.capped_logits(x, self.table.get_value(), self.logit_cap)


class RMSNorm(nnx.Module):
    """Over the last axis. It multiplies by the family's offset plus its weight, and that sum is 1 at first."""

    def __init__(self, config: ModelConfig, axis: Axis = "width") -> None:
        self.epsilon = config.norm_epsilon
        self.offset = families.named(config.family).norm_offset
        self.scale = declare(jnp.zeros(size_of(config, axis)) + (1 - self.offset), "scale", axis)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * (self.offset + self.scale[...].astype(jnp.float32))).astype(x.dtype)


def rotation_speeds(config: ModelConfig, theta: float, scaled: bool = True) -> np.ndarray:
    """The angle by which each pair of a head's coordinates turns from one position to the next."""
    pairs = config.head_size // 2
    speeds = theta ** (-np.arange(pairs) / pairs)
    if not scaled:
        return speeds.astype(np.float32)
    if config.rope_linear_factor:
        return (speeds / config.rope_linear_factor).astype(np.float32)
    turns = speeds * config.rope_original_length / (2 * np.pi)
    slowing = np.interp(turns, (config.rope_low_turns, config.rope_high_turns), (1 / config.rope_factor, 1))
    return (speeds * slowing).astype(np.float32)


def rotate(x: Float[Array, "T H E"], positions: Int[Array, " T"], speeds: Array | np.ndarray) -> Float[Array, "T H E"]:
    """Rotary position embedding, pairing each coordinate of the first half with its twin in the second."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class AttentionSettings(NamedTuple):
    """A layer's `families.LayerAttention` as numbers, so that a scan can give each layer its own."""

    speeds: Array | np.ndarray  # Of the rotary embedding.
    window: attention.Window


class Cache(NamedTuple):
    """Keys and values by position, and the layer whose turn it is. A layer writes in place, and copies no other."""

    keys: Float[Array, "L U K S E"]
    values: Float[Array, "L U K S E"]
    layer: Array | int | None = None  # Set only while a layer has the cache.

    def attend(
        self,
        positions: Int[Array, "U T"],
        queries: Array,
        keys: Array,
        values: Array,
        window: attention.Window,
        cap: float | None,
    ) -> tuple[Array, Cache]:
        """Store the keys and values, and attend to all that is stored. The three have the shape [U, T, heads, E].

        Padding may lie past the end of the cache, and is then not stored.
        """
        sequences, heads = jnp.arange(len(keys))[:, None, None], jnp.arange(keys.shape[2])
        places = self.layer, sequences, heads, positions[..., None]
        all_keys = self.keys.at[places].set(keys.astype(self.keys.dtype), mode="drop")
        all_values = self.values.at[places].set(values.astype(self.values.dtype), mode="drop")
        keys, values = all_keys[self.layer].swapaxes(1, 2), all_values[self.layer].swapaxes(1, 2)
        of_sequence = functools.partial(attention.from_position, window=window, cap=cap)
        attended = jax.vmap(of_sequence)(queries, keys, values, positions[:, 0])
        return attended.astype(queries.dtype), Cache(all_keys, all_values)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        family, keys = families.named(config.family), jax.random.split(key, 4)
        biased = config.attention_bias or family.has_qkv_biases
        self.query = Projection(config, "width", "heads", keys[0], biased=biased)
        self.key = Projection(config, "width", "kv_heads", keys[1], biased=biased)
        self.value = Projection(config, "width", "kv_heads", keys[2], biased=biased)
        self.output = Projection(config, "heads", "width", keys[3], biased=config.attention_bias)
        self.has_norms = family.has_qk_norms
        if self.has_norms:
            self.query_norm = RMSNorm(config, "head_size")
            self.key_norm = RMSNorm(config, "head_size")

    def __call__(
        self,
        x: Float[Array, "T D"],
        cache: Cache | None,
        positions: Int[Array, "U T"],
        settings: AttentionSettings,
        segments: Int[Array, "U T"] | None = None,
    ) -> tuple[Float[Array, "T D"], Cache | None]:
        """`x` holds the U sequences of `positions`, end to end. `segments` keep their documents apart."""
        config = self.config
        by_head = len(x), -1, config.head_size
        queries, keys, values = (project(x).reshape(by_head) for project in (self.query, self.key, self.value))
        if self.has_norms:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if config.query_scalar:  # Every kernel divides the scores by the root of the head size.
            queries = queries * (config.head_size / config.query_scalar) ** 0.5
        queries = rotate(queries, positions.ravel(), settings.speeds)
        keys = rotate(keys, positions.ravel(), settings.speeds)

        def by_sequence(part: Array) -> Array:
            return part.reshape(*positions.shape, *part.shape[1:])

        if settings.window is None and config.attention_cap is None:
            kernel = functools.partial(attention.with_kernel, config.attention)
        else:
            kernel = functools.partial(attention.plain, window=settings.window, cap=config.attention_cap)
        if cache is not None:
            parts = by_sequence(queries), by_sequence(keys), by_sequence(values)
            attended, cache = cache.attend(positions, *parts, settings.window, config.attention_cap)
        elif len(positions) > 1:
            attended = jax.vmap(kernel)(by_sequence(queries), by_sequence(keys), by_sequence(values), segments)
        else:
            attended = kernel(queries, keys, values, None if segments is None else segments[0])
        return self.output(attended.reshape(len(x), -1)), cache


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.activation = families.named(config.family).activation
        keys = jax.random.split(key, 3)
        adapted = config.lora_targets == "all"
        self.gate = Projection(config, "width", "mlp", keys[0], adapted)
        self.up = Projection(config, "width", "mlp", keys[1], adapted)
        self.down = Projection(config, "mlp", "width", keys[2], adapted)

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        gate = _ACTIVATIONS[self.activation](self.gate(x))
        return self.down(gate * self.up(x))
