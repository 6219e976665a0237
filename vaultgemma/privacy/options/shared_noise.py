"""Noise that silos share: each adds a part, and only their sum is opened. This is the ε if enough of them are honest.

A silo's `Mechanism` holds the noise that it really adds, so the core's ε is the one that trusts nobody. The smaller one
here is for the opened sums, and for whatever is computed from them alone, such as the federation's model. It takes from
the protocol (docs/shared_noise.md) that an honest silo

- computes each draw at weights that the server sent, and keeps nothing of one draw for the next;
- sends it only masked, and into one sum at most, of at least `least_cohort` silos that have the same terms;
- keeps its sample and its noise to itself. So nothing here protects a unit that a dishonest silo holds.

A silo sends its noisy sum in units of its own deviation. Every silo's noise is then a standard normal, which nobody can
scale, and a unit moves the sum by at most 1 / noise_multiplier, whatever the silo's size and clip norm. The dishonest
silos can take their own noise out. That of at least t = `honest_silos` is left, and more is post-processing. So for a
unit of one silo a sum is that silo's own draw with √t times the noise. Only the silo's own sampling amplifies it: the
server knows who took part. A draw whose sum was never opened is charged all the same.

Each silo rounds to the same grid, once, after its noise. A rounded Gaussian's probabilities are the density of that
Gaussian plus a uniform, at the grid's points. By Poisson summation, adding such values up gives the density of the
unrounded sum plus uniforms at those points, but for a relative error near exp(-π² CELLS²), far under any float. That is
a function of the unrounded sum and independent coins. Wrapping the integers is a function of them too.

Bands are refused: silos that miss or repeat a round would be out of step, and their noise would not add up as one
banded noise does. options/mixture.py is for a person who is in several silos.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.privacy.mechanism import Mechanism

CELLS = 512  # Of the grid, in a silo's deviation.
_LARGEST_SENT = 4064  # Deviations, before the noise. That never reaches 32.
_LARGEST_SUM = 2**20  # Deviations. Up to there, float32's own spacing is under a quarter of one.


def if_honest(mechanism: Mechanism, parts: int = 1) -> Mechanism:
    """What the sums are to a unit of this silo, if its person is in `parts` silos and each gets a part of the noise.

    Guarantee: its noise is at most that of `honest_silos` silos. One without shared noise is returned as it is.
    Where a sum holds more than so many draws of one person, it holds the noise of each of those too.
    """
    if mechanism.shared is None:
        return mechanism
    gain = math.sqrt(max(mechanism.shared.honest_silos / parts, 1))
    noises = (min(math.floor(phase.noise_multiplier * gain * 1e9) / 1e9, 10**6) for phase in mechanism.phases)
    phases = [dataclasses.replace(phase, noise_multiplier=z) for phase, z in zip(mechanism.phases, noises, strict=True)]
    return dataclasses.replace(mechanism, phases=tuple(phases), shared=None)


def epsilon(mechanism: Mechanism, draws: int | None = None) -> float:
    """As `accounting.epsilon`, of the sums, for a unit that is in this silo and in no other."""
    from vaultgemma.privacy import accounting  # Late: it takes a second, and a step does not need it.

    return accounting.epsilon(if_honest(mechanism), draws)


def cell(noise_multiplier: float, clip_norm: float) -> np.float32:
    """The spacing to which a step rounds its noisy sum. Guarantee: in deviations, it is the same in every silo."""
    return np.float32(noise_multiplier * clip_norm / CELLS)


def bounded(sums: dict[str, Any], deviation: Any, *, but: str) -> dict[str, Any]:
    """The clipped sums before their noise, each coordinate cut off where float32 would stop holding every cell.

    Past that, a silo's words would lie on a lattice that widens with their size. The last bits of an opened sum would
    then show on which side of a power of two one silo's own draw fell. The entry `but` is never sent.

    Guarantee: `in_cells` is exact for the result with its noise. No two sums get further apart, so it costs no ε.
    """
    most = _LARGEST_SENT * deviation
    return {name: total if name == but else total.clip(-most, most) for name, total in sums.items()}


def check_precision(mechanism: Mechanism) -> None:
    """Guarantee: raises if a clipped sum could be so large that adding the noise in float32 would round it away."""
    if mechanism.max_batch_size > _LARGEST_SUM * min(phase.noise_multiplier for phase in mechanism.phases):
        raise InputError(
            f"A batch of up to {mechanism.max_batch_size:,} is too large beside this silo's part of the noise, which "
            "float32 could round away. Lower privacy.batch_size, privacy.epsilon or federation.honest_silos."
        )


def weight(mechanism: Mechanism, draw: int) -> float:
    """The cells that a silo sends for a mean gradient of 1. Their sum over a cohort divides that cohort's sum."""
    phase = mechanism.phase(draw)
    return phase.batch_size / float(cell(phase.noise_multiplier, mechanism.clip_norm or 0))


def in_cells(noisy_mean: Any, mechanism: Mechanism, draw: int) -> np.ndarray:
    """The integers that a draw's noisy sum was rounded to, from the gradient that the step made of them.

    Guarantee: they are exact up to 2^21 cells, which is 4,096 deviations, and so are not rounded a second time.
    """
    return np.rint(np.asarray(noisy_mean, np.float64) * weight(mechanism, draw)).astype(np.int64)
