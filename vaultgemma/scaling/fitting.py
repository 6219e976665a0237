"""A law from a sweep's losses, in three steps: over learning rates, over steps, and then over size and ratio."""

import collections
import io
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from vaultgemma.errors import InputError
from vaultgemma.scaling.law import CONFIDENCE, DIGITS, Grid, Law, Observation, Origin, Surface

_REPLICATES = 200
_REPLICATES_PLOTTED = 50


class Cell(NamedTuple):
    """A point of the sweep's grid, at which every learning rate was tried."""

    size: int
    ratio: float
    steps: int


class Best(NamedTuple):
    loss: float
    learning_rate: float
    is_bracketed: bool  # Whether a lower and a higher rate were both tried.


def fit(observations: Sequence[Observation], origin: Origin) -> Law:
    grid, best = best_cells(observations)
    losses = np.array([cell.loss for cell in best.values()]).reshape(*map(len, grid))
    surface = Surface.fit(grid, losses)
    fitted = np.array([surface.at(cell.size, cell.steps)(cell.ratio) for cell in best]).reshape(losses.shape)

    # The fit has absorbed a part of the errors, the more the more coefficients it has.
    coefficients = len(grid.ratios) * 3 * min(len(grid.sizes), 3)
    inflation = math.sqrt(losses.size / max(losses.size - coefficients, 1))
    # The errors at one size and ratio come from the same runs, so they are drawn together, as a row.
    errors = np.log(losses / fitted).reshape(-1, len(grid.steps)) * inflation
    rng = np.random.default_rng(0)

    def resampled() -> np.ndarray:
        rows = rng.choice(errors, len(errors))
        signs = rng.choice([-1, 1], (len(errors), 1))
        return (rows * signs).reshape(losses.shape)

    return Law(
        origin=origin,
        observations=list(observations),
        surface=surface,
        replicates=[Surface.fit(grid, fitted * np.exp(resampled())) for _ in range(_REPLICATES)],
        errors=[round(float(rng.choice(resampled().ravel())), DIGITS) for _ in range(_REPLICATES)],
        rate_law=_rate_law(best),
        warnings=_warnings(best, observations, float(np.abs(losses / fitted - 1).max())),
    )


def best_cells(observations: Sequence[Observation]) -> tuple[Grid, dict[Cell, Best]]:
    """The grid, and the best over the learning rates at each size, ratio and number of steps, in that order."""
    tried: dict[Cell, dict[float, float]] = collections.defaultdict(dict)
    for each in observations:
        tried[Cell(each.parameters, each.ratio, each.steps)][each.learning_rate] = each.loss or math.inf
    grid = Grid(
        sizes=tuple(sorted({cell.size for cell in tried})),
        ratios=tuple(sorted({cell.ratio for cell in tried})),
        steps=tuple(sorted({cell.steps for cell in tried})),
    )
    if len(grid.ratios) < 2 or len(grid.steps) < 3:
        raise InputError("A law needs at least two ratios and three numbers of steps. Add some to the sweep.")
    cells = [Cell(*point) for point in itertools.product(*grid)]
    for cell in cells:
        if math.isinf(min(tried[cell].values(), default=math.inf)):
            raise InputError(
                f"No run has a finite loss at {cell.size:,} parameters, ratio {cell.ratio:g} and {cell.steps:,} steps. "
                "Add a lower rate to sweep.learning_rates, and run the sweep again."
            )
    return grid, {cell: best_rate(tried[cell]) for cell in cells}


def best_rate(losses: dict[float, float]) -> Best:
    """The vertex of the quadratic in log learning rate through the best rate and its two neighbours."""
    rates = sorted(losses)
    place = min(range(len(rates)), key=lambda index: losses[rates[index]])
    lowest, near = losses[rates[place]], rates[max(place - 1, 0) : place + 2]
    if len(near) < 3 or not all(math.isfinite(losses[rate]) for rate in near):
        return Best(lowest, rates[place], is_bracketed=len(near) == 3)
    quadratic = np.polynomial.Polynomial.fit(np.log(near), [losses[rate] for rate in near], 2)
    (vertex,) = quadratic.deriv().roots()
    # A neighbour that all but diverged would bend the quadratic far under any loss that a rate can reach.
    floor = 2 * lowest - min(losses[near[0]], losses[near[2]]) - 0.01 * lowest
    return Best(max(float(quadratic(vertex)), floor, lowest / 2), math.exp(vertex), is_bracketed=True)


def _rate_law(best: dict[Cell, Best]) -> list[float]:
    """`Law.rate_law`, by least squares. A rate that is not bracketed is only a bound, and counts for little."""
    logs = np.log([(size, steps, ratio) for size, ratio, steps in best])
    rates = np.log([cell.learning_rate for cell in best.values()])
    weights = np.array([1 if cell.is_bracketed else 0.1 for cell in best.values()])
    # Centred, so that a size that never varies gets no slope.
    terms = np.column_stack([np.ones(len(logs)), logs - logs.mean(0)])
    level, *slopes = np.linalg.lstsq(terms * weights[:, None], rates * weights, rcond=1e-9)[0].tolist()
    return [level - float(np.dot(slopes, logs.mean(0))), *slopes]


def _warnings(best: dict[Cell, Best], observations: Sequence[Observation], misfit: float) -> list[str]:
    warnings, rates = [], sorted({each.learning_rate for each in observations})
    for edge, name, fix in ((rates[0], "lowest", "lower"), (rates[-1], "highest", "higher")):
        cells = [cell for cell, found in best.items() if not found.is_bracketed and found.learning_rate == edge]
        if cells:
            warnings.append(
                f"The best learning rate is not bracketed in {len(cells)} of {len(best)} cells, such as "
                f"{cells[0].size:,} parameters at ratio {cells[0].ratio:g} and {cells[0].steps:,} steps: "
                f"it is the {name} that was tried, {edge:g}. Add a {fix} one to sweep.learning_rates."
            )
    if len({cell.size for cell in best}) < 3:
        warnings.append("With under three widths the law cannot find a best model size. Add some to sweep.widths.")
    if misfit > 0.01:
        warnings.append(f"The law misses the sweep's own losses by up to {misfit:.1%}. Look at its plot.")
    return warnings


def plot(law: Law) -> bytes:
    """A PNG with a panel for each size and a curve for each ratio, drawn to four times the sweep's steps."""
    grid, best = best_cells(law.observations)
    figure = Figure(figsize=(1 + 3 * max(len(grid.sizes), 2), 3.8), layout="constrained")
    panels = figure.subplots(1, len(grid.sizes), sharey=True, squeeze=False)[0]
    lengths = np.geomspace(grid.steps[0], 4 * grid.steps[-1], 8)
    surfaces = [law.surface, *law.replicates[:_REPLICATES_PLOTTED]]
    for axes, size in zip(panels, grid.sizes, strict=True):
        curves = [surface.at(size, steps) for steps, surface in itertools.product(lengths, surfaces)]
        for ratio in grid.ratios:
            losses = np.array([loss_at(ratio) for loss_at in curves]).reshape(len(lengths), len(surfaces))
            (line,) = axes.plot(lengths, losses[:, 0], label=f"σ/B = {ratio:g}")
            band = np.quantile(losses, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=1)
            axes.fill_between(lengths, *band, color=line.get_color(), alpha=0.2, linewidth=0)
            for steps in grid.steps:
                cell = best[Cell(size, ratio, steps)]
                axes.plot(steps, cell.loss, "o" if cell.is_bracketed else "x", color=line.get_color(), markersize=4)
        axes.set(xscale="log", xlabel="steps", title=f"{size:,} parameters")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("held-out loss (nats per token)")
    panels[-1].legend(fontsize="small")
    title = (
        f"{law.origin.data}\n● best over learning rates   × not bracketed   band: the fit's {CONFIDENCE:.0%} interval"
    )
    figure.suptitle(title, fontsize="medium", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
