"""Draw a token from logits: temperature, then top-k, then top-p."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from vaultgemma.generate.settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Array, Float32, Int, PRNGKeyArray


class Sampler(NamedTuple):
    """As an argument, it compiles anew only for another set of settings that are None, and not for other values."""

    temperature: float | None  # None is greedy.
    top_k: float | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, settings: Settings) -> Sampler:
        if not settings.temperature:
            return cls(None)
        limits = (None if limit is None else _in_float32(limit) for limit in (settings.top_k, settings.top_p))
        return cls(_in_float32(settings.temperature), *limits)

    def draw(self, logits: Float32[Array, " V"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature is None:
            return jnp.argmax(logits)
        logits = (logits - logits.max()) / self.temperature
        odds = jnp.exp(logits)
        if self.top_k is not None:
            odds = _likeliest(odds, jnp.ones_like(odds), self.top_k)
        if self.top_p is not None:
            odds = _likeliest(odds, odds / odds.sum(), self.top_p)
        return jax.random.categorical(key, jnp.where(odds > 0, logits, -jnp.inf))


def _in_float32(number: float) -> float:
    """Neither zero nor infinite there."""
    return float(min(max(number, 1e-30), 1e30))


def _likeliest(odds: Float32[Array, " V"], sizes: Float32[Array, " V"], total: float) -> Float32[Array, " V"]:
    """Zero for all but the fewest likeliest tokens whose sizes reach the total. Ties stay together.

    Floats from 0 to 1 are in the order of their 30 bits, so the cut is found a bit at a time, without a slow sort.
    """
    bits = jax.lax.bitcast_convert_type(odds, jnp.int32)

    def try_bit(index: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - index))
        return jnp.where(sizes.sum(where=bits >= higher) >= total, higher, cut)

    return jnp.where(bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)), odds, 0)
