"""A law from a sweep's losses, in three steps: over learning rates, over steps, and then over size and ratio.

Each other recipe is then placed on it by the few runs of its own.
"""

import collections
import dataclasses
import io
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import optimize

from vaultgemma.errors import InputError
from vaultgemma.scaling.law import CONFIDENCE, DIGITS, Grid, Law, Origin, Surface
from vaultgemma.scaling.recipes import Observation, Recipe

_REPLICATES = 200
_REPLICATES_PLOTTED = 50
_POOR_FIT = 0.01
_DOUBT = (
    0.003  # A recipe's factor of e counts as much against it as missing a loss by this share, about a seed's effect.
)


class Cell(NamedTuple):
    """A point of the sweep's grid, at which the learning rate was tuned."""

    size: int
    ratio: float
    steps: int


class Best(NamedTuple):
    loss: float
    learning_rate: float
    is_bracketed: bool  # Whether a lower and a higher rate were both tried.


def fit(observations: Sequence[Observation], origin: Origin, recipes: Sequence[Recipe] = ()) -> Law:
    """`recipes` are the others than the sweep's own, with their observations."""
    grid, best = best_cells(observations)
    cells = [Cell(*point) for point in itertools.product(*grid)]
    losses = np.array([best[cell].loss if cell in best else np.nan for cell in cells]).reshape(*map(len, grid))
    surface = Surface.fit(grid, losses)
    fitted = np.array([surface.at(cell.size, cell.steps)(cell.ratio) for cell in cells]).reshape(losses.shape)
    fitted[np.isnan(losses)] = np.nan

    # The fit has absorbed a part of the errors, the more the more coefficients it has.
    coefficients = len(grid.ratios) * 3 * min(len(grid.sizes), 3)
    inflation = math.sqrt(len(best) / max(len(best) - coefficients, 1))
    # The errors at one size and ratio come from the same runs, so they are drawn together, as a row.
    errors = np.log(losses / fitted).reshape(-1, len(grid.steps)) * inflation
    for row in errors:  # It may be drawn for a size that was run to other lengths.
        known = np.flatnonzero(~np.isnan(row))
        row[:] = np.interp(np.arange(len(row)), known, row[known])
    rng = np.random.default_rng(0)

    def resampled() -> np.ndarray:
        rows = rng.choice(errors, len(errors))
        signs = rng.choice([-1, 1], (len(errors), 1))
        return (rows * signs).reshape(losses.shape)

    law = Law(
        origin=origin,
        observations=list(observations),
        surface=surface,
        replicates=[Surface.fit(grid, fitted * np.exp(resampled())) for _ in range(_REPLICATES)],
        errors=[round(float(rng.choice(resampled().ravel())), DIGITS) for _ in range(_REPLICATES)],
        rate_law=_rate_law(best),
        warnings=_warnings(best, observations, float(np.nanmax(np.abs(losses / fitted - 1)))),
    )
    placed = [place_recipe(law, recipe) for recipe in recipes]
    warnings = [warning for recipe in placed for warning in _recipe_warnings(recipe)]
    return dataclasses.replace(law, recipes=(Recipe(), *placed), warnings=[*law.warnings, *warnings])


def place_recipe(law: Law, recipe: Recipe) -> Recipe:
    """With the factors at which the law comes nearest to its runs. Where they cannot tell, a factor stays near 1."""
    best = _tuned(recipe.observations, f"recipes.{recipe.name}")

    def scaled(logs: np.ndarray) -> Recipe:
        noise, steps = np.exp(logs).round(DIGITS).tolist()
        return dataclasses.replace(recipe, noise_factor=noise, steps_factor=steps)

    def misses(trial: Recipe) -> list[float]:
        return [law.loss(*trial.place(cell.size, cell.steps, cell.ratio)) / best[cell].loss - 1 for cell in best]

    def cost(logs: np.ndarray) -> float:
        return float(np.sum(np.square([*misses(scaled(logs)), *(_DOUBT * logs)])))

    simplex = {"initial_simplex": [[0, 0], [-0.5, 0], [0, 0.5]], "xatol": 1e-3}
    found = scaled(optimize.minimize(cost, np.zeros(2), method="Nelder-Mead", bounds=[(-5, 5)] * 2, options=simplex).x)
    swept_rates = [law.learning_rate(*found.place(cell.size, cell.steps, cell.ratio)) for cell in best]
    rate_factor = np.exp(np.mean(np.log([cell.learning_rate for cell in best.values()]) - np.log(swept_rates)))
    misfit = max(map(abs, misses(found)))
    return dataclasses.replace(found, rate_factor=round(float(rate_factor), DIGITS), misfit=round(misfit, DIGITS))


def best_cells(observations: Sequence[Observation]) -> tuple[Grid, dict[Cell, Best]]:
    """The grid, and the best over the learning rates at each size, ratio and number of steps, in that order."""
    best = _tuned(observations, "sweep")
    grid = Grid(
        sizes=tuple(sorted({cell.size for cell in best})),
        ratios=tuple(sorted({cell.ratio for cell in best})),
        steps=tuple(sorted({cell.steps for cell in best})),
    )
    lengths = collections.Counter((cell.size, cell.ratio) for cell in best)
    if len(grid.ratios) < 2 or min(lengths[pair] for pair in itertools.product(grid.sizes, grid.ratios)) < 3:
        raise InputError("A law needs at least two ratios and three numbers of steps. Add some to the sweep.")
    return grid, best


def _tuned(observations: Sequence[Observation], section: str) -> dict[Cell, Best]:
    tried: dict[Cell, dict[float, float]] = collections.defaultdict(dict)
    for each in observations:
        tried[Cell(each.parameters, each.ratio, each.steps)][each.learning_rate] = each.loss or math.inf
    for cell, losses in tried.items():
        if math.isinf(min(losses.values())):
            raise InputError(
                f"No run has a finite loss at {cell.size:,} parameters, ratio {cell.ratio:g} and {cell.steps:,} steps. "
                f"Add a lower rate to {section}.learning_rates, and run the sweep again."
            )
    return {cell: best_rate(tried[cell]) for cell in sorted(tried)}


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


def _unbracketed(observations: Sequence[Observation], section: str) -> list[str]:
    best, warnings = _tuned(observations, section), []
    for edge, name, fix in ((min, "lowest", "lower"), (max, "highest", "higher")):
        cells = []
        for cell, found in best.items():
            tried = [each.learning_rate for each in observations if (each.parameters, each.ratio, each.steps) == cell]
            if not found.is_bracketed and found.learning_rate == edge(tried):
                cells.append(cell)
        if cells:
            warnings.append(
                f"The best learning rate is not bracketed in {len(cells)} of {len(best)} cells, such as "
                f"{cells[0].size:,} parameters at ratio {cells[0].ratio:g} and {cells[0].steps:,} steps: it is the "
                f"{name} that was tried, {best[cells[0]].learning_rate:g}. Add a {fix} one to {section}.learning_rates."
            )
    return warnings


def _recipe_warnings(recipe: Recipe) -> list[str]:
    warnings = _unbracketed(recipe.observations, f"recipes.{recipe.name}")
    if recipe.misfit > _POOR_FIT:
        warnings.append(f"The law misses the losses of the recipe {recipe.name} by up to {recipe.misfit:.1%}.")
    return warnings


def _warnings(best: dict[Cell, Best], observations: Sequence[Observation], misfit: float) -> list[str]:
    warnings = _unbracketed(observations, "sweep")
    if len({cell.size for cell in best}) < 3:
        warnings.append("With under three widths the law cannot find a best model size. Add some to sweep.widths.")
    if misfit > _POOR_FIT:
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
                if cell := best.get(Cell(size, ratio, steps)):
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
