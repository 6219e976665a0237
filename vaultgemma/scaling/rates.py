"""Which learning rates a sweep has yet to try, so that a lower and a higher one are known to be worse than the best."""

import math
from collections.abc import Sequence

_FURTHER = 4  # Rungs beyond each end of the rates that were listed.

Tried = dict[int, dict[float, float]]  # Losses by steps and rate. That of a run that diverged is infinite.


def ladder(listed: Sequence[float]) -> list[float]:
    """The listed rates, continued at each end by the ratio of the two there. A single rate is not continued."""
    if len(listed) < 2:
        return list(listed)
    powers = range(1, _FURTHER + 1)
    lower = [listed[0] * (listed[0] / listed[1]) ** power for power in powers]
    higher = [listed[-1] * (listed[-1] / listed[-2]) ** power for power in powers]
    return sorted({*listed, *(float(f"{rate:.3g}") for rate in lower + higher)})


def best(losses: dict[float, float]) -> float:
    return min(sorted(losses), key=losses.__getitem__)


def wanted(rungs: Sequence[float], first: float, tried: Tried) -> dict[float, int]:
    """The rates to try next, in order, each with the most steps at which it is needed. None once all is bracketed.

    The search begins at the rung nearest to `first`. Long runs come first, since they also give the short ones' losses.
    """
    needed: dict[float, int] = {}
    for steps in sorted(tried, reverse=True):
        losses = tried[steps]
        if losses:
            first = best(losses)
        place = min(range(len(rungs)), key=lambda index: abs(math.log(rungs[index] / first)))
        near = [place, place + 1, place - 1]
        if losses.get(first) == math.inf:  # Every rate diverged, and a higher one would too.
            near = [place - 1]
        for index in near:
            if 0 <= index < len(rungs) and rungs[index] not in losses:
                needed.setdefault(rungs[index], steps)
    return needed
