"""Noise that is correlated across steps, so that later noise cancels part of the earlier (BandMF).

The strategy c fills the b diagonals of a lower triangular matrix C. Step t gets the noise (C⁻¹z)[t], where z is
independent, so the noisy sums are a function of Cx + z. A unit joins only every b-th step, and so the columns of C that
carry it share no row: each is a Gaussian mechanism of its own, with a sensitivity of that column's norm.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SETTLED = 32  # Cycles, after which the noise's variance no longer changes.


class History(NamedTuple):
    """The noise of the last b - 1 steps. It is as secret as the key: with it, their noise could be taken away."""

    noise: Any  # Shaped like the sum, behind an axis of b - 1. A step's place on it is its age modulo b - 1.
    age: jax.Array  # Steps since this history began, with zeros.


def correlated(fresh: Any, history: History, strategy: tuple[float, ...]) -> tuple[Any, History]:
    """The next row of C⁻¹z, given that row of z, and the history with it.

    Guarantee: C times the rows so far is exactly the fresh noise so far, up to float32 rounding.
    """
    first, *rest = strategy
    place = history.age % len(rest)
    factors = jnp.roll(jnp.array(rest[::-1], jnp.float32), place)

    def solve(values: jax.Array, past: jax.Array) -> jax.Array:
        # Not as a matmul, which an accelerator would round.
        return (values - jnp.sum(past * factors.reshape(-1, *[1] * values.ndim), axis=0)) / first

    noise = jax.tree.map(solve, fresh, history.noise)
    kept = jax.tree.map(
        lambda past, new: jax.lax.dynamic_update_index_in_dim(past, new, place, 0), history.noise, noise
    )
    return noise, History(kept, history.age + 1)


def variances(strategy: tuple[float, ...]) -> np.ndarray:
    """Of a step's noise at each age of the history, for fresh noise of variance 1. The last holds from then on."""
    from scipy import signal  # Late: it takes a second, and a step without bands needs no SciPy.

    return np.cumsum(signal.lfilter([1], strategy, signal.unit_impulse(_SETTLED * len(strategy))) ** 2)
