"""From what each release did to the gradient canaries' losses, to scores that are high for those in the data.

No coin is read here, and so no score can make a bound invalid. A poor one only makes it low.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vaultgemma.privacy.mechanism import Mechanism


class Stretch(NamedTuple):
    """The draws between two releases."""

    first: int
    end: int
    falls: np.ndarray  # The noisy sum along each canary, in clip norms over the last phase's expected batch.


class Scores(NamedTuple):
    """Three ways to rank the canaries."""

    ratios: np.ndarray  # The log likelihood ratio, release by release: the sharpest for the claimed mechanism.
    totals: np.ndarray  # The whole fall, for a canary that is sampled far too often.
    peaks: np.ndarray  # The largest fall in one release, for a canary that escapes clipping.

    @classmethod
    def alike(cls, scores: np.ndarray) -> Self:
        return cls(scores, scores, scores)


def scores(stretches: Sequence[Stretch], mechanism: Mechanism) -> Scores:
    falls = np.array([stretch.falls for stretch in stretches], float)
    centred = falls - falls.mean(axis=1, keepdims=True)
    precision = _precision(centred)
    ratios = np.zeros(falls.shape[1])
    for stretch, filtered, sharpness in zip(stretches, precision @ centred, np.diag(precision), strict=True):
        chance, shift = _when_sampled(stretch, mechanism)
        with np.errstate(divide="ignore"):  # A canary may be in every batch.
            ratios += np.logaddexp(np.log1p(-chance), np.log(chance) + shift * filtered - shift**2 * sharpness / 2)
    return Scores(ratios, falls.sum(axis=0), falls.max(axis=0))


def _precision(centred: np.ndarray) -> np.ndarray:
    """The inverse of the noise's covariance between releases.

    It is measured across the canaries and not assumed, so it also cancels noise that is banded or that repeats.
    """
    releases, canaries = centred.shape
    covariance = centred @ centred.T / canaries
    # With few canaries for each release, the measured correlations are mostly chance.
    doubt = min(releases / canaries, 1)
    return np.linalg.pinv((1 - doubt) * covariance + doubt * np.diag(np.diag(covariance)), hermitian=True)


def _when_sampled(stretch: Stretch, mechanism: Mechanism) -> tuple[float, float]:
    """The chance that a canary is in some batch of the stretch, and its mean fall if it is."""
    draws, batch_size = stretch.end - stretch.first, mechanism.phase(stretch.first).batch_size
    rate = batch_size / mechanism.dataset_size
    chance = 1 - (1 - rate) ** draws
    return chance, draws * rate / chance * mechanism.phases[-1].batch_size / batch_size
