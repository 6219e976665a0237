"""The largest ε that one more run may ask for, if a total is to stay within a limit."""

import math
from collections.abc import Callable

from vaultgemma.errors import InputError

_NEAR = 0.99  # Of the limit. A total above this ends the search.
_LEAST_EPSILON = 0.01
_MOST_TRIALS = 10


def largest_epsilon(total_at: Callable[[float], float], limit: float, before: float, most: float) -> float | None:
    """An ε up to `most` whose `total_at` is near the limit, or None if none is found. `before` is the total without it.

    Guarantee: `total_at` was called with the result, and was within the limit.
    """
    fits, too_much = 0.0, math.inf
    known = [(0.0, before)]
    trial = most
    for _ in range(_MOST_TRIALS if before < limit else 0):
        try:
            found = total_at(trial)
        except InputError:  # No noise is enough for so small an ε.
            break
        fits, too_much = (trial, too_much) if found <= limit else (fits, trial)
        if found <= limit and (trial == most or found >= _NEAR * limit):
            break
        known.append((trial, found))
        trial = _rounded_down(_between(known[-2], known[-1], (1 + _NEAR) / 2 * limit, fits, too_much))
        if trial <= fits or trial < _LEAST_EPSILON:
            break
    return fits or None


def _between(one: tuple[float, float], other: tuple[float, float], target: float, low: float, high: float) -> float:
    """Squares of ε add up, roughly. Where a line through two such points leaves the bracket, the bracket is cut."""
    rise = other[1] ** 2 - one[1] ** 2
    if rise and math.isfinite(rise):
        square = one[0] ** 2 + (target**2 - one[1] ** 2) * (other[0] ** 2 - one[0] ** 2) / rise
        if low**2 < square < high**2:
            return math.sqrt(square)
    return (low + high) / 2 if low else high / 4


def _rounded_down(epsilon: float) -> float:
    return math.floor(epsilon * 1000) / 1000
