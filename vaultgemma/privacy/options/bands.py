"""Banded noise (BandMF): later noise cancels part of the earlier, which lowers the loss at the same ε.

With b bands, the units are dealt into b groups, and draw t samples from group t mod b alone. The strategy c fills the b
diagonals of a lower triangular matrix C. Step t gets the noise (C⁻¹z)[t], where z is independent, so the noisy sums are
a function of Cx + z. A unit joins only every b-th step, and so the columns of C that carry it share no row: each is a
subsampled Gaussian mechanism of its own on the unit's group, with a sensitivity of that column's norm, at most 1.

The groups come from a secret shuffle. Were they by index, the weights could show in which group a known unit lies. That
tells how many units come before it, and so whether some user's id is in the data.
"""

import functools
import math
from typing import Any

import numpy as np

from vaultgemma.privacy import sampling
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import presence
from vaultgemma.privacy.schemes import Event, History, Scheme
from vaultgemma.privacy.secret import Secret

PUBLIC_KEY = bytes(32)  # For data that has no key, and for runs that must repeat on any copy of the text.
_ROUNDS = 16
_SETTLED = 32  # Cycles, after which the noise's variance no longer changes.


class Banded(Scheme):
    def __init__(self, mechanism: Mechanism, data_key: bytes = b"") -> None:
        super().__init__(mechanism, data_key)
        self.name = f"BandMF in {mechanism.bands} bands with truncated Poisson sampling"
        self.history_length = mechanism.bands - 1

    def sample(self, secret: Secret, draw: int) -> np.ndarray:
        return self._shuffle.units_at(self.places(secret, draw))

    def places(self, secret: Secret, draw: int) -> np.ndarray:
        """Guarantee: the group follows the draw's number, which a resume continues."""
        mechanism = self.mechanism
        within_group = sampling.sample(mechanism.phase(draw), mechanism.group_size, secret, draw)
        places = within_group * mechanism.bands + draw % mechanism.bands
        return places[places < mechanism.dataset_size]  # A short group's blank leaves only after the cap.

    def noise(self, fresh: Any, history: History | None) -> tuple[Any, History, Any]:
        """Guarantee: C times the noise so far is exactly the fresh noise so far, up to float32 rounding."""
        import jax  # Late: the accountant reads this class too, and needs no JAX.
        import jax.numpy as jnp

        if history is None:
            raise ValueError("Noise in several bands needs its history.")
        first, *rest = self.mechanism.strategy
        place = history.age % len(rest)
        factors = jnp.roll(jnp.array(rest[::-1], jnp.float32), place)

        def solve(values: jax.Array, past: jax.Array) -> jax.Array:
            # Not as a matmul, which an accelerator would round.
            return (values - jnp.sum(past * factors.reshape(-1, *[1] * values.ndim), axis=0)) / first

        def remember(past: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(past, new, place, 0)

        noise = jax.tree.map(solve, fresh, history.noise)
        variance = jnp.array(variances(self.mechanism.strategy), jnp.float32).at[history.age].get(mode="clip")
        return noise, History(jax.tree.map(remember, history.noise, noise), history.age + 1), variance

    def events(self, draws: int) -> list[Event]:
        """Guarantee: among the first `draws` draws, no group is sampled more often than this in any phase."""
        mechanism = self.mechanism
        by_phase = mechanism.draws_by_phase(draws)
        return [Event(phase, mechanism.group_size, -(-count // mechanism.bands)) for phase, count in by_phase]

    @functools.cached_property
    def _shuffle(self) -> "Shuffle | UniformShuffle":
        kind = UniformShuffle if self.mechanism.paddings else Shuffle
        return kind(self.data_key or PUBLIC_KEY, self.mechanism.dataset_size)


class UniformShuffle:
    """For padded data, where removing a user moves all later ones. A Feistel network's orders could show that."""

    def __init__(self, key: bytes, units: int) -> None:
        self._units = presence.order(key, units)

    def units_at(self, places: np.ndarray) -> np.ndarray:
        """Ascending. Guarantee: each unit has exactly one place, and every assignment is equally likely."""
        return np.sort(self._units[places])


class Shuffle:
    """A Feistel network on the least square that holds the units. It stores about 16 √N numbers."""

    def __init__(self, key: bytes, units: int) -> None:
        self._units, self._side = units, math.isqrt(units - 1) + 1
        words = sampling.KeyStream(key).words(_ROUNDS * self._side)
        self._shifts = (words % np.uint64(self._side)).astype(np.int64).reshape(_ROUNDS, -1)

    def units_at(self, places: np.ndarray) -> np.ndarray:
        """Ascending. Guarantee: each unit has exactly one place, which depends only on the key and the count."""
        units = self._permuted(places)
        while (outside := units >= self._units).any():
            units[outside] = self._permuted(units[outside])
        return np.sort(units)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        left, right = np.divmod(numbers, self._side)
        for shifts in self._shifts:
            left, right = right, (left + shifts[right]) % self._side
        return left * self._side + right


def strategy(bands: int, exponent: float = 0.5) -> tuple[float, ...]:
    """The first coefficients of a power of the prefix-sum matrix, by default its root, scaled to a column norm of 1.

    Guarantee: their norm is at most 1, in float32 too.
    """
    if bands == 1:
        return (1.0,)
    root = np.cumprod([1, *(1 - (1 - exponent) / np.arange(1, bands))])
    return tuple((np.trunc(root / np.linalg.norm(root) * (1e6 - 1)) / 1e6).tolist())


def variances(strategy: tuple[float, ...]) -> np.ndarray:
    """Of a step's noise at each age of the history, for fresh noise of variance 1. The last holds from then on."""
    from scipy import signal  # Late: it takes a second, and a step without bands needs no SciPy.

    return np.cumsum(signal.lfilter([1], strategy, signal.unit_impulse(_SETTLED * len(strategy))) ** 2)
