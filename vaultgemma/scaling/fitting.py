"""A law from a sweep's losses, in three steps: over learning rates, over steps, and then over size and ratio."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.scaling.law import Law, Observation, Origin
from vaultgemma.scaling.surface import DIGITS, Grid, Surface

_REPLICATES = 200


class Best(NamedTuple):
    loss: float
    learning_rate: float
    is_bracketed: bool


def fit(observations: Sequence[Observation], origin: Origin) -> Law:
    grid, best = best_cells(observations)
    losses = np.array([cell.loss for cell in best.values()]).reshape(*map(len, grid))
    surface = Surface.fit(grid, losses)
    fitted = (
        np.array([[*map(surface.at(size, steps), grid.ratios)] for size in grid.sizes for steps in grid.steps])
        .reshape(len(grid.sizes), len(grid.steps), -1)
        .swapaxes(1, 2)
    )

    # A cell's errors come from the same runs, so they are drawn together. The fit has absorbed a part of them.
    free = len(grid.ratios) * 3 * min(len(grid.sizes), 3)
    errors = np.log(losses / fitted).reshape(-1, len(grid.steps)) * math.sqrt(losses.size / max(losses.size - free, 1))
    rng = np.random.default_rng(0)

    def resampled() -> np.ndarray:
        return (rng.choice(errors, len(errors)) * rng.choice([-1, 1], (len(errors), 1))).reshape(losses.shape)

    return Law(
        origin=origin,
        observations=list(observations),
        surface=surface,
        replicates=[Surface.fit(grid, fitted * np.exp(resampled())) for _ in range(_REPLICATES)],
        errors=[round(float(rng.choice(resampled().ravel())), DIGITS) for _ in range(_REPLICATES)],
        rate_law=_rate_law(best),
        warnings=_warnings(best, observations, float(np.abs(losses / fitted - 1).max())),
    )


def best_cells(observations: Sequence[Observation]) -> tuple[Grid, dict[tuple[int, float, int], Best]]:
    """The grid, and the best over the learning rates at each size, ratio and number of steps, in that order."""
    tried: dict[tuple[int, float, int], dict[float, float]] = collections.defaultdict(dict)
    for each in observations:
        tried[each.parameters, each.ratio, each.steps][each.learning_rate] = each.loss or math.inf
    grid = Grid(*(tuple(sorted({cell[axis] for cell in tried})) for axis in range(3)))  # type: ignore[arg-type]
    if len(grid.ratios) < 2 or len(grid.steps) < 3:
        raise InputError("A law needs at least two ratios and three numbers of steps. Add some to the sweep.")
    for cell in (cells := list(itertools.product(*grid))):
        if math.isinf(min(tried[cell].values(), default=math.inf)):
            raise InputError(
                "No run has a finite loss at {:,} parameters, ratio {:g} and {:,} steps. ".format(*cell)
                + "Add a lower rate to sweep.learning_rates, and run the sweep again."
            )
    return grid, {cell: best_rate(tried[cell]) for cell in cells}


def best_rate(losses: dict[float, float]) -> Best:
    """The vertex of the quadratic in log learning rate through the best rate and its two neighbours."""
    rates = sorted(losses)
    place = min(range(len(rates)), key=lambda index: losses[rates[index]])
    near = rates[max(place - 1, 0) : place + 2]
    if len(near) < 3 or not all(math.isfinite(losses[rate]) for rate in near):
        return Best(losses[rates[place]], rates[place], is_bracketed=len(near) == 3)
    quadratic = np.polynomial.Polynomial.fit(np.log(near), [losses[rate] for rate in near], 2)
    (vertex,) = quadratic.deriv().roots()
    # A neighbour that all but diverged would bend the quadratic far under any loss that a rate can reach.
    floor = 2 * losses[rates[place]] - min(losses[near[0]], losses[near[2]]) - 0.01 * losses[rates[place]]
    return Best(max(float(quadratic(vertex)), floor, losses[rates[place]] / 2), math.exp(vertex), is_bracketed=True)


def _rate_law(best: dict[tuple[int, float, int], Best]) -> list[float]:
    """A rate that is not bracketed is only a bound, and counts for little."""
    logs = np.log([(size, steps, ratio) for size, ratio, steps in best])
    rates = np.log([cell.learning_rate for cell in best.values()])
    weights = np.array([1 if cell.is_bracketed else 0.1 for cell in best.values()])
    # Centred, so that a size that never varies gets no slope.
    terms = np.column_stack([np.ones(len(logs)), logs - logs.mean(0)])
    level, *slopes = np.linalg.lstsq(terms * weights[:, None], rates * weights, rcond=1e-9)[0].tolist()
    return [level - float(np.dot(slopes, logs.mean(0))), *slopes]


def _warnings(
    best: dict[tuple[int, float, int], Best], observations: Sequence[Observation], misfit: float
) -> list[str]:
    warnings, rates = [], sorted({each.learning_rate for each in observations})
    for edge, name, fix in ((rates[0], "lowest", "lower"), (rates[-1], "highest", "higher")):
        if cells := [cell for cell, found in best.items() if not found.is_bracketed and found.learning_rate == edge]:
            warnings.append(
                f"The best learning rate is not bracketed in {len(cells)} of {len(best)} cells, such as "
                + "{:,} parameters at ratio {:g} and {:,} steps".format(*cells[0])
                + f": it is the {name} that was tried, {edge:g}. Add a {fix} one to sweep.learning_rates."
            )
    if len({size for size, _, _ in best}) < 3:
        warnings.append("With under three widths the law cannot find a best model size. Add some to sweep.widths.")
    if misfit > 0.01:
        warnings.append(f"The law misses the sweep's own losses by up to {misfit:.1%}. Look at its plot.")
    return warnings
