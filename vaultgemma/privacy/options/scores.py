"""Private scores: the mean of the units' losses, with noise, and the interval that the noise leaves.

The mechanism is one Gaussian draw on all the units. It is spent in parts: a sum to which each unit adds a vector of
norm at most 1, with noise of deviation σ/√s, takes the share s. Gaussian sums whose shares add up to 1 are exactly as
private as the one draw, also when each is chosen from those before it (Gaussian differential privacy composes so).

A model's loss takes three sums: a histogram, which finds the range that most losses lie in; the losses, clipped to that
range; and the number of units that have any text. Nothing else reads that number, and a blank adds zero to every sum.
"""

import functools
import math
from dataclasses import dataclass

import jax
import numpy as np

from vaultgemma.privacy import randomness
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.secret import Secret

CONFIDENCE = 0.95
_DEVIATIONS = 1.959964  # Of a normal, for that confidence.
_BINS = 16
_SEEN = 3  # Deviations. A lower bin of the histogram may be noise alone.
_CELLS_IN_A_DEVIATION = 512
# Shares of the budget. With several models, the votes take their share of the whole, and these share the rest.
_HISTOGRAM, _LOSSES, _COUNT = 0.25, 0.625, 0.125
_VOTES = 0.5

_normals = jax.jit(functools.partial(randomness.normals, shapes=[(_BINS,)]))


@dataclass(frozen=True, kw_only=True)
class Estimate:
    loss: float  # The mean over the units of each one's nats per token, clipped.
    interval: tuple[float, float]  # It holds that mean with a probability of CONFIDENCE over the noise.
    clipped_to: tuple[float, float]
    votes: float | None = None  # Among several models: about how many units have their lowest loss with this one.


class Budget:
    """A share of a mechanism's one draw, and its noise. Guarantee: no more than that share is ever spent."""

    def __init__(self, mechanism: Mechanism, share: float, secret: Secret) -> None:
        self._deviation = mechanism.phases[0].noise_multiplier / math.sqrt(share)
        self._secret, self._draws, self._left = secret, 0, 1.0

    def noisy(self, sums: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        """Sums that one unit moves by a norm of at most 1, with noise, and that noise's deviation.

        Guarantee: each value has noise of its own, and is rounded to a grid that hides the gaps between floats.
        """
        self._left -= share
        if self._left < -1e-12:
            raise ValueError("The parts of a score add up to more than its budget.")
        first, self._draws = self._draws, self._draws - (-len(sums) // _BINS)
        noise = np.concatenate([_normals(self._secret.noise_key(draw))[0] for draw in range(first, self._draws)])
        deviation = self._deviation / math.sqrt(share)
        cell = 2.0 ** math.floor(math.log2(deviation / _CELLS_IN_A_DEVIATION))
        return np.round((sums + deviation * noise[: len(sums)].astype(float)) / cell) * cell, deviation


def estimates(losses: np.ndarray, max_loss: float, budget: Budget) -> list[Estimate]:
    """One for each row of `losses`, which has a column for each unit with text. One that is not finite counts as high.

    Guarantee: the losses and their number reach the result only through `budget`.
    """
    losses = np.where(np.isfinite(losses), losses, np.inf)
    votes: list[float | None] = [None]
    rest = 1.0
    if len(losses) > 1:
        # Units differ far more than models do, and a vote is free of that. One that ties divides its vote.
        is_best = losses == losses.min(0)
        votes, rest = budget.noisy((is_best / is_best.sum(0)).sum(1), _VOTES)[0].tolist(), 1 - _VOTES
    (count,), count_deviation = budget.noisy(np.array([losses.shape[1]]), rest * _COUNT)

    found = []
    for own, own_votes in zip(losses.clip(0, max_loss), votes, strict=True):
        low, high = _range(own, max_loss, budget, rest * _HISTOGRAM / len(losses))
        centred = np.clip(2 * (own - low) / (high - low) - 1, -1, 1)
        (total,), deviation = budget.noisy(centred.sum(keepdims=True), rest * _LOSSES / len(losses))
        fractions = mean_fraction(float(total), deviation, float(count), count_deviation)
        loss, least, most = (low + (high - low) * fraction for fraction in fractions)
        found.append(Estimate(loss=loss, interval=(least, most), clipped_to=(low, high), votes=own_votes))
    return found


def _range(losses: np.ndarray, max_loss: float, budget: Budget, share: float) -> tuple[float, float]:
    """The bins that stand out of the noise, and a margin for the units that are too few to. Without any, all bins."""
    edges = max_loss * np.linspace(0, 1, _BINS + 1) ** 2  # Low losses lie closer together.
    counts, deviation = budget.noisy(np.histogram(losses, edges)[0], share)
    seen = np.flatnonzero(counts > _SEEN * deviation)
    if not len(seen):
        return 0.0, max_loss
    margin = 1 + (seen[-1] - seen[0] + 1) // 2
    return float(edges[max(seen[0] - margin, 0)]), float(edges[min(seen[-1] + 1 + margin, _BINS)])


def mean_fraction(total: float, deviation: float, count: float, count_deviation: float) -> tuple[float, float, float]:
    """The mean of values in [-1, 1] from their noisy total and count, then its interval, all mapped into [0, 1].

    The interval is Fieller's: every mean m for which total - m * count could be noise alone.
    """
    mean, low, high = total / count if count > 0 else 0.0, -1.0, 1.0
    if count > _DEVIATIONS * count_deviation:
        leading = count**2 - (_DEVIATIONS * count_deviation) ** 2
        reach = _DEVIATIONS * math.sqrt((total * count_deviation) ** 2 + leading * deviation**2)
        low, high = (total * count - reach) / leading, (total * count + reach) / leading
    mean, low, high = (min(max((value + 1) / 2, 0.0), 1.0) for value in (mean, low, high))
    return mean, low, high
