"""A lower bound on epsilon from the trade-off curve, by the one-run test of Mahloujifar, Melis and Chaudhuri.

JAX Privacy has this test for the curves of a plain Gaussian mechanism only. A subsampled one with the same epsilon
has another curve, so here the curves are the accountant's, for the run's own sampling, cap and steps.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from vaultgemma.evals.auditing.bound import CONFIDENCE, Bound
from vaultgemma.evals.auditing.evidence import Scores
from vaultgemma.privacy import accounting
from vaultgemma.privacy.mechanism import Mechanism

_DELTAS = 3.0 ** -np.arange(1, 13)  # Each gives a tangent of the curve. Leaving one out can only lower a bound.
_NOISE_RANGE = (0.1, 1e4)
_HALVINGS = 12  # Of that range's logarithm, which finds the noise to 0.3%.


class Curve(NamedTuple):
    """A mechanism has this curve if it is (epsilon, delta)-private for every pair."""

    epsilons: np.ndarray
    deltas: np.ndarray


class Guesses(NamedTuple):
    """That some canaries, out of so many, are in the data."""

    made: int
    correct: int
    canaries: int
    significance: float


def lower_bound(scores: Scores, included: np.ndarray, mechanism: Mechanism, draws: int) -> Bound:
    """The mechanism's epsilon at the least noise that these scores rule out, and the guesses that rule it out.

    If each canary was included by a fair coin of its own, and the scores come from `draws` draws of this
    mechanism at any noise, or from anything at least as private at every delta, the bound exceeds the epsilon of that
    noise with probability at most 1 - CONFIDENCE. The scores need not be independent.
    """
    sets = guesses(scores, included)
    best = Bound(0.0, sets[0].made, sets[0].correct)
    possible, ruled_out = map(math.log, _NOISE_RANGE)
    for _ in range(_HALVINGS):
        middle = (ruled_out + possible) / 2
        candidate = _with_noise(mechanism, math.exp(middle))
        if against := [each for each in sets if refutes(each, curve(candidate, draws))]:
            ruled_out, sets = middle, against
            epsilon = accounting.epsilon(candidate, draws)
            best = Bound(math.floor(epsilon * 1000) / 1000, sets[0].made, sets[0].correct)
        else:
            possible = middle
    return best


def guesses(scores: Scores, included: np.ndarray) -> list[Guesses]:
    """The sizes follow from the number of canaries alone, and the significances add to 1 - CONFIDENCE."""
    count = len(included)
    plan = (
        (scores.ratios, count ** (2 / 3), 0.7),  # Near the best size for a weak signal in every canary.
        (scores.ratios, 0.4 * count, 0.1),
        (scores.totals, count**0.5, 0.1),
        (scores.peaks, count**0.375, 0.1),
    )
    sets = []
    for ranked, size, share in plan:
        # A tie goes by position, which says nothing of a coin.
        highest = np.argsort(-ranked, kind="stable")[: round(size)]
        sets.append(Guesses(len(highest), int(included[highest].sum()), count, share * (1 - CONFIDENCE)))
    return sets


def refutes(guesses: Guesses, curve: Curve) -> bool:
    """Under a mechanism with this curve in each coin, true with probability at most the significance.

    Suppose that so many guesses or more were correct that often. Turning one correct guess's coin gives an outcome
    with one fewer, and the curve says how likely those must be; from them follow the outcomes with two fewer, and so
    on. `right` and `wrong` are the expected guesses in the outcomes so far, and cannot add up to more than were made.
    """
    made, correct, canaries, significance = guesses
    right, wrong = significance * correct, significance * (made - correct)
    # Every guess is "in", so only the half of the canaries that are in can gain a delta.
    slopes, allowances = np.exp(-curve.epsilons), curve.deltas * canaries / 2
    for fewer in reversed(range(correct)):
        more_wrong = float(np.max(slopes * (right - allowances))) - wrong
        if more_wrong <= 0:
            return False
        right, wrong = right + more_wrong * fewer / (made - fewer), wrong + more_wrong
        if right + wrong > made:
            return True
    return False


@functools.lru_cache(maxsize=1024)
def curve(mechanism: Mechanism, draws: int) -> Curve:
    return Curve(np.array([accounting.composed([(mechanism, draws)], delta) for delta in _DELTAS.tolist()]), _DELTAS)


def _with_noise(mechanism: Mechanism, noise_multiplier: float) -> Mechanism:
    phases = tuple(dataclasses.replace(phase, noise_multiplier=noise_multiplier) for phase in mechanism.phases)
    # A baseline has no clip norm, and noise needs one. Its size does not matter to the accountant.
    # No coin moves a padded count, whose ε would therefore be no part of a lower bound.
    return dataclasses.replace(mechanism, phases=phases, clip_norm=1.0, paddings=())
