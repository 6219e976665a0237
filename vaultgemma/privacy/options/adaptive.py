"""A total over runs that holds even if each run's settings were chosen from the results of those before it.

Composing the runs' loss distributions does not hold then. Gaussian mechanisms do compose under such choices, their
shifts adding in squares, so a run is replaced by one that reveals at least as much. The first plan follows from no
result, so it and its exact repeats can be composed as they are. docs/budget.md has the argument.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from vaultgemma.privacy import accounting
from vaultgemma.privacy.losses import Losses
from vaultgemma.privacy.mechanism import Mechanism, Padding, Phase

Choice = tuple[Mechanism, ...]  # Plans that were fixed at one time.

# Shares of delta, which add up to 1. One pays for tails that are heavier than any Gaussian's, and four for bounds.
_TAILS, _FIRST_EXACT, _ONLY_REPEATS, _SOME_REPEATS, _RENYI = 1 / 8, 1 / 2, 1 / 8, 1 / 8, 1 / 8
_ORDERS = 2 ** np.arange(0, 4, 0.25)  # Of the Rényi divergences, less 1.
_TAILS_IF_UNORDERED = 1 / 2
_TAILS_FOR_COUNTS = 1 / 8  # Of the tails' share.
_POINTS = 2**14
_LARGEST_SHIFT = 1e3


def total(choices: Sequence[Choice], delta: float, *, is_in_order: bool = False) -> float:
    """Epsilon of whole plans. `is_in_order` says that they were chosen in this order, the first before any result.

    Guarantee: whoever fixes a limit and a delta, and begins runs only while this stays within that limit, has that
    limit as their epsilon, however they choose the runs.
    """
    if len(choices) <= 1:
        return accounting.composed(_whole(choices[0] if choices else ()), delta)
    paddings = _paddings(choices)
    added = _paddings(choices[:1]) if is_in_order else []  # Those that were drawn before any result.
    delta -= sum(padding.delta for padding in added)
    later = [padding for padding in paddings if padding not in added]
    tails = (_TAILS if is_in_order else _TAILS_IF_UNORDERED) * delta
    for_runs = (1 - _TAILS_FOR_COUNTS) * tails
    if sum(padding.delta for padding in later) > _TAILS_FOR_COUNTS * tails:
        return math.inf
    # A count that is ε-private reveals no more than a Gaussian of this shift.
    counts = math.hypot(*(-2 * special.ndtri(special.expit(-padding.epsilon)) for padding in later))
    bare = [tuple(dataclasses.replace(plan, paddings=()) for plan in plans) for plans in choices]
    found = _in_order(bare, counts, for_runs, delta) if is_in_order else _unordered(bare, counts, for_runs, delta)
    return accounting.round_up(found + sum(padding.epsilon for padding in added), 6)


def _in_order(choices: list[Choice], counts: float, tails: float, delta: float) -> float:
    """The least of the bounds that apply, each at its own share of delta."""
    first, *later = choices
    # The i-th may take 1 / (i (i + 1)) of the tails, which adds up to 1. Rounding i up lets equal runs share the work.
    ranks = [2 ** math.ceil(math.log2(place)) for place in range(1, len(choices))]
    parts = [1 / (rank * (rank + 1)) for rank in ranks]
    shifts = [_covering_shift(plans, part * tails) for plans, part in zip(later, parts, strict=True)]
    bounds = [_beside_gaussian(first, math.hypot(counts, *shifts), _FIRST_EXACT * delta)]
    if (repeats := choices.count(first)) > 1:
        others = math.hypot(counts, *(shift for plans, shift in zip(later, shifts, strict=True) if plans != first))
        share = _SOME_REPEATS / (repeats * (repeats - 1)) if others else _ONLY_REPEATS
        bounds.append(_beside_gaussian(first * repeats, others, share * delta))
    return min(*bounds, _by_renyi(choices, [1 / 2, *(part / 2 for part in parts)], counts, _RENYI * delta))


def _by_renyi(choices: list[Choice], parts: list[float], counts: float, delta: float) -> float:
    """Half of delta pays for each choice's highest losses, in these parts, and the orders share the other half."""
    moments = sum(_log_moments(plans, part * delta / 2) for plans, part in zip(choices, parts, strict=True))
    moments = np.max(moments, axis=0) + _ORDERS * (_ORDERS + 1) * counts**2 / 2
    converting = _ORDERS * np.log(_ORDERS) - (_ORDERS + 1) * np.log1p(_ORDERS) - math.log(delta / 2 / len(_ORDERS))
    return float(np.min((moments + converting) / _ORDERS))


@functools.lru_cache(maxsize=256)
def _log_moments(plans: Choice, tail: float) -> np.ndarray:
    """In each direction and at each order, log E[e^(order * loss)], but for losses of probability `tail`."""
    if (found := accounting.losses_of(tuple(_whole(plans)), min(2e4 * tail, 1))) is None:
        return np.full((2, len(_ORDERS)), math.inf)
    directions, repeats, grid = found
    moments = np.zeros((2, len(_ORDERS)))
    for side, direction in enumerate(directions):
        if sum(count * draw.infinite for draw, count in zip(direction, repeats, strict=True)) > tail:
            moments[side] = math.inf
        for draw, count in zip(direction, repeats, strict=True):
            losses = (draw.first + np.arange(len(draw.probabilities))) * grid
            weights = np.maximum(draw.probabilities, 0)
            moments[side] += [count * special.logsumexp(order * losses, b=weights) for order in _ORDERS]
    return moments


def _unordered(choices: list[Choice], counts: float, tails: float, delta: float) -> float:
    """Every choice is covered, and is held to the last one's part of the tails."""
    tail = tails / (len(choices) * (len(choices) + 1))
    shift = math.hypot(counts, *(_covering_shift(plans, tail) for plans in choices))
    if shift >= _LARGEST_SHIFT:
        return math.inf
    rest = (1 - _TAILS_IF_UNORDERED) * delta
    return _least(lambda epsilon: rest - float(_gaussian_deltas(shift, np.array(epsilon))), shift * (shift + 10))


def _beside_gaussian(plans: Choice, shift: float, delta: float) -> float:
    if shift >= _LARGEST_SHIFT:
        return math.inf
    if shift:
        phase = Phase(batch_size=1, max_batch_size=None, noise_multiplier=min(1 / shift, 10**6), steps=1)
        plans += (Mechanism(unit="", dataset_size=1, clip_norm=1, delta=plans[0].delta, phases=(phase,)),)
    return accounting.composed(_whole(plans), delta)


def _paddings(choices: Sequence[Choice]) -> list[Padding]:
    return [*dict.fromkeys(padding for plans in choices for plan in plans for padding in plan.paddings)]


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
