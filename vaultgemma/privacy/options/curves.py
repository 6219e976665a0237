"""Private training curves: three more coordinates of each unit's vector, which share its clip norm and its noise."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.options.terms import Curves

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float32

NAME = "curves"  # In the sum, beside the weights' names.
SIZE = 3
_FORGOTTEN = 32  # Cycles of the bands, after which a step's fresh noise no longer matters.


def gradient_norm(clip_norm: float, curves: Curves | None) -> float:
    """Guarantee: a gradient of this norm and a unit's three coordinates together have a norm of at most clip_norm."""
    return clip_norm * math.sqrt(1 - curves.share**2) if curves else clip_norm


def summed(
    losses: Float32[Array, " B"],
    clipped: Bool[Array, " B"],
    counts: Bool[Array, " B"],
    clip_norm: float,
    curves: Curves,
) -> Float32[Array, "3"]:
    """The sum of 1, the loss and whether the gradient was clipped, each mapped into [-1, 1] and then scaled.

    Guarantee: a row adds a vector of norm at most share * clip_norm. One that does not count, has no token to lose on,
    or has a loss that is not finite adds exactly zero.
    """
    values = jnp.stack([jnp.ones_like(losses), jnp.clip(2 * losses / curves.max_loss - 1, -1, 1), 2.0 * clipped - 1])
    counts &= jnp.isfinite(losses) & (losses != 0)
    return jnp.where(counts, values, 0).sum(1) * (curves.share * clip_norm / math.sqrt(SIZE))


def row(steps: list[tuple[int, Array]], mechanism: Mechanism, draws: range) -> dict[str, float | None]:
    """The curves over some steps, each with the interval that the noise leaves.

    Args:
        steps: Each one's expected batch size and noisy means.
        draws: All since the history of the noise began. The steps are the last of them.
    """
    if not (curves := mechanism.curves) or not mechanism.clip_norm:
        return {}
    total = np.sum([units * np.asarray(means, float) for units, means in steps], axis=0)
    found = read(total, curves)
    count, loss, clipped = total.tolist()
    deviation = mechanism.clip_norm * _deviation(mechanism, draws, len(steps))
    for name, centred, top in (("train_loss", loss, curves.max_loss), ("clipped_share", clipped, 1.0)):
        _, low, high = scores.mean_fraction(centred, deviation, count, deviation)
        found |= {f"{name}_low": top * low, f"{name}_high": top * high}
    return found


def _deviation(mechanism: Mechanism, draws: range, steps: int) -> float:
    """Of the total noise in the last `steps` of the draws, in clip norms.

    Banded noise is C⁻¹z, so the total with the weights w is (C⁻ᵀw)·z, in which earlier steps have a part too.
    """
    weights = np.array([mechanism.phase(draw).noise_multiplier for draw in reversed(draws[-steps:])])
    if mechanism.bands > 1:
        from scipy import signal  # Late: it takes a second.

        earlier = min(len(draws) - steps, _FORGOTTEN * mechanism.bands)
        weights = signal.lfilter([1], mechanism.strategy, np.append(weights, np.zeros(earlier)))
    return float(np.linalg.norm(weights))


def read(noisy: np.ndarray, curves: Curves) -> dict[str, float | None]:
    """The curves over some steps, from the total of their noisy coordinates. None where noise swamps the count."""
    count, loss, clipped = noisy.tolist()

    def fraction(centred: float) -> float:
        return min(max((centred / count + 1) / 2, 0), 1)

    if count <= 0:
        return {"train_loss": None, "clipped_share": None}
    return {"train_loss": curves.max_loss * fraction(loss), "clipped_share": fraction(clipped)}
