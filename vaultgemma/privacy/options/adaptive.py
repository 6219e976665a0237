"""A total over runs that holds even if each run's settings were chosen from the results of those before it.

Composing the runs' loss distributions does not hold then. Gaussian mechanisms do compose under such choices, their
shifts adding in squares, so each run is replaced by one that reveals at least as much. See docs/privacy.md.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from vaultgemma.privacy import accounting
from vaultgemma.privacy.losses import Losses
from vaultgemma.privacy.mechanism import Mechanism

_SHARE_FOR_TAILS = 0.5  # Of delta. It pays for the runs' tails, which are heavier than any Gaussian's.
_POINTS = 2**14
_LARGEST_SHIFT = 1e3


def total(choices: Sequence[tuple[Mechanism, ...]], delta: float) -> float:
    """Epsilon of whole plans, in sets that were each fixed at one time.

    Guarantee: whoever fixes a limit and a delta, and begins runs only while this stays within that limit, has that
    limit as their epsilon, however they choose the runs.
    """
    # The i-th choice may take 1 / (i (i + 1)) of the share, which adds up to 1. Each is held to the last one's part.
    tail = _SHARE_FOR_TAILS * delta / (len(choices) * (len(choices) + 1))
    shift = math.hypot(*(_covering_shift(plans, tail) for plans in choices))
    if shift >= _LARGEST_SHIFT:
        return math.inf
    rest = (1 - _SHARE_FOR_TAILS) * delta
    epsilon = _least(lambda epsilon: rest - float(_gaussian_deltas(shift, np.array(epsilon))), shift * (shift + 10))
    return accounting.round_up(epsilon, 6)


@functools.lru_cache(maxsize=256)
def _covering_shift(plans: tuple[Mechanism, ...], tail: float) -> float:
    """Guarantee: the plans reveal no more than a Gaussian of this shift that gives all away with probability `tail`."""
    if math.isinf(last := accounting.composed(_whole(plans), tail)):
        return math.inf
    epsilons = np.linspace(0, last, _POINTS)
    # Both curves fall, so comparing each point with the Gaussian's next covers all between. Past the last, tail does.
    needed = (deltas(_whole(plans), epsilons[:-1], tail) - tail) / (1 - tail)
    return _least(lambda shift: float(np.min(_gaussian_deltas(shift, epsilons[1:]) - needed)), _LARGEST_SHIFT)


def deltas(runs: Sequence[tuple[Mechanism, int]], epsilons: np.ndarray, least: float) -> np.ndarray:
    """The composed delta at each epsilon, tight from 1 down to `least`. Guarantee: never under the true one."""
    if (found := accounting.losses_of(tuple(runs), least)) is None:
        return np.ones(len(epsilons))
    directions, repeats, grid = found
    # One composition is accurate in the tail, and the other in the bulk.
    worst = np.zeros(len(epsilons))
    for direction in directions:
        totals = [accounting.compose(direction, repeats, grid, focus) for focus in (least, 0.5)]
        worst = np.maximum(worst, np.minimum(*(_deltas(total, grid, epsilons) for total in totals)))
    return worst


def _deltas(total: Losses, grid: float, epsilons: np.ndarray) -> np.ndarray:
    """The delta of these losses at each epsilon. Below their window, nothing is known."""
    from scipy import signal  # Late: it takes half a second, and a run by itself does not need it.

    # A step down the grid turns a delta d into d * e^-grid + (1 - e^-grid) * the probability above the new point.
    descending = signal.lfilter([-math.expm1(-grid)], [1, -math.exp(-grid)], np.cumsum(total.probabilities[::-1]))
    on_grid = np.append(descending[::-1], 0)  # From the point under the first loss.
    points, beyond = np.divmod(epsilons, grid)
    places = points.astype(np.int64) - total.first + 1
    lower, upper = (on_grid[np.clip(places + step, 0, len(on_grid) - 1)] for step in (0, 1))
    between = lower + (upper - lower) * np.expm1(beyond) / math.expm1(grid)  # It is linear in e^epsilon there.
    return np.where(places < 0, 1, np.minimum((total.infinite + between) * (1 + 1e-9), 1))


def _whole(plans: tuple[Mechanism, ...]) -> list[tuple[Mechanism, int]]:
    return [(plan, plan.steps) for plan in plans]


def _gaussian_deltas(shift: float, epsilons: np.ndarray) -> np.ndarray:
    middle = -epsilons / shift
    return special.ndtr(middle + shift / 2) - np.exp(epsilons + special.log_ndtr(middle - shift / 2))


def _least(margin: Callable[[float], float], most: float) -> float:
    """Just above the least value at which a rising margin is not negative, or infinity if that is over `most`."""
    low, high = 0.0, most
    if margin(high) < 0:
        return math.inf
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if margin(middle) < 0 else (low, middle)
    return high
