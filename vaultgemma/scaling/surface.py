"""The loss over size, steps and ratio: parametric in the first two, and interpolated in the third."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import interpolate, optimize

DIGITS = 6
_STEP_EXPONENTS = np.geomspace(0.02, 2, 400)
_SIZE_EXPONENTS = np.geomspace(0.1, 2, 14)


class Grid(NamedTuple):
    sizes: tuple[int, ...]
    ratios: tuple[float, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Surface:
    grid: Grid
    power_laws: np.ndarray  # E, A and α of L = E + A·T^-α, for each size and ratio.
    size_exponent: float

    @classmethod
    def fit(cls, grid: Grid, losses: np.ndarray) -> Self:
        """To the loss at each size, ratio and number of steps."""

        def misfit(exponent: float) -> float:
            terms = _size_terms(grid.sizes, grid.sizes, exponent)
            squares = sum(optimize.nnls(terms, column)[1] ** 2 for column in losses.reshape(len(grid.sizes), -1).T)
            # Three sizes fit almost any exponent, and a half then decides.
            return squares + 1e-6 * math.log(2 * exponent) ** 2

        power_laws = np.array([[power_law(grid.steps, curve) for curve in of_size] for of_size in losses])
        return cls(grid, power_laws.round(DIGITS), round(float(min(_SIZE_EXPONENTS, key=misfit)), DIGITS))

    def at(self, parameters: float, steps: float) -> Callable[[float], float]:
        """The loss as a function of the ratio. It never falls with more noise, nor rises with more steps."""
        losses = optimize.isotonic_regression(_loss(_of_size(self, parameters), steps)).x
        ratios = np.array(self.grid.ratios)
        between = interpolate.PchipInterpolator(np.log(ratios), losses)
        slopes = np.diff(losses) / np.diff(np.log(ratios))

        def loss(ratio: float) -> float:
            if ratio > ratios[-1]:
                return float(losses[-1] + slopes[-1] * math.log(ratio / ratios[-1]))
            if ratio < ratios[0]:  # In a straight line to no noise, so that the gain is bounded.
                slope = min(between(np.log(ratios[0]), 1), slopes[0])
                return max(float(losses[0] + slope * (ratio / ratios[0] - 1)), 0)
            return float(between(math.log(ratio)))

        return loss


def power_law(steps: Sequence[int], losses: np.ndarray) -> tuple[float, float, float]:
    """E, A and α of L = E + A·T^-α by least squares, with E and A at least 0. For each α the rest is linear."""
    terms = np.array(steps, float) ** -_STEP_EXPONENTS[:, None]
    centred = terms - terms.mean(1, keepdims=True)
    scales = np.maximum(centred @ losses / np.sum(centred**2, 1), 0)
    floors = losses.mean() - scales * terms.mean(1)
    scales, floors = np.where(floors < 0, terms @ losses / np.sum(terms**2, 1), scales), np.maximum(floors, 0)
    best = np.argmin(np.sum((floors[:, None] + scales[:, None] * terms - losses) ** 2, 1))
    return floors[best], scales[best], _STEP_EXPONENTS[best]


def _loss(power_laws: np.ndarray, steps: float) -> np.ndarray:
    floor, scale, exponent = np.moveaxis(power_laws, -1, 0)
    return floor + scale * steps**-exponent


@functools.lru_cache(1024)
def _of_size(surface: Surface, parameters: float) -> np.ndarray:
    """A power law for each ratio. The sizes are joined within the sweep's steps, where their own laws agree best."""
    sizes, _, steps = surface.grid
    *terms, wanted = _size_terms(sizes, [*sizes, parameters], surface.size_exponent)
    by_ratio = np.array([_loss(surface.power_laws, each) for each in steps]).transpose(2, 0, 1)
    curves = [[wanted @ optimize.nnls(terms, of_sizes)[0] for of_sizes in by_steps] for by_steps in by_ratio]
    return np.array([power_law(steps, np.array(curve)) for curve in curves])


def _size_terms(swept: Sequence[int], sizes: Sequence[float], exponent: float) -> np.ndarray:
    """A floor, what a small model cannot learn, and the noise's norm; as many of them as the sweep has sizes."""
    relative = np.array(sizes, float)[:, None] / swept[-1]
    return (relative ** np.array([0, -exponent, 0.5]))[:, : len(swept)]
