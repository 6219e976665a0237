"""The settings of generation, and how they draw a token from logits: penalty, temperature, top-k, then top-p."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.errors import InputError, check_range

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray

BATCH_SIZE = 8


@dataclass(frozen=True)
class Settings:
    """The arguments of `generate` and `generate_batch`, which describe them."""

    max_tokens: int
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    batch_size: int = BATCH_SIZE
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        check_range("--max-tokens", self.max_tokens, at_least=0)
        check_range("--temperature", self.temperature, at_least=0)
        check_range("--top-k", self.top_k, at_least=1)
        check_range("--top-p", self.top_p, above=0, at_most=1)
        check_range("--repetition-penalty", self.repetition_penalty, above=0)
        check_range("--seed", self.seed, at_least=0, below=2**32)
        check_range("--batch-size", self.batch_size, at_least=1)
        if "" in self.stop_strings:
            raise InputError("--stop is empty, so nothing would be generated. Give it some text, or leave it out.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """A lone string is one stop, and not one for each of its characters."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class Sampler(NamedTuple):
    """The settings that a compiled function needs, as one of its arguments.

    The function is compiled again when other fields are None, but not when their numbers change.
    """

    temperature: float | None  # None is greedy.
    top_k: float | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, settings: Settings) -> Sampler:
        if not settings.temperature:
            return cls(None)
        return cls(_in_float32(settings.temperature), _in_float32(settings.top_k), _in_float32(settings.top_p))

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


class Penalty(NamedTuple):
    """Against repeating a token, as an argument of a compiled function."""

    factor: float
    seen: Bool[Array, "U V"]

    @classmethod
    def of(cls, factor: float, prompts: list[list[int]], rows: int, vocab_size: int) -> Penalty:
        seen = np.zeros((rows, vocab_size), bool)
        for row, prompt in enumerate(prompts):
            seen[row, prompt] = True
        return cls(float(min(max(factor, 1e-9), 1e9)), jnp.asarray(seen))

    def after(self, tokens: Int[Array, "U 1"]) -> Penalty:
        return self._replace(seen=self.seen | (tokens == jnp.arange(self.seen.shape[1])))

    def applied(self, logits: Float32[Array, "U V"]) -> Float32[Array, "U V"]:
        return jnp.where(self.seen, jnp.where(logits < 0, logits * self.factor, logits / self.factor), logits)


def _in_float32(number: float | None) -> float | None:
    """The number, moved into a range in which float32 makes it neither zero nor infinite."""
    if number is None:
        return None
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
