"""A fitted law: the loss and the best learning rate for a model size, a number of steps and a noise-batch ratio."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import interpolate, optimize

from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig
from vaultgemma.scaling.recipes import Observation, Recipe
from vaultgemma.storage import files
from vaultgemma.train.optimizer import OptimizerConfig

_VERSION = 2
_SHIPPED = Path(__file__).parent / "laws"
CONFIDENCE = 0.95
DIGITS = 6  # That a law's file keeps.
_STEP_EXPONENTS = np.geomspace(0.02, 2, 400)
_SIZE_EXPONENTS = np.geomspace(0.1, 2, 14)


@dataclass(frozen=True)
class Family:
    """The models that a law is about: one set of proportions, at any width."""

    base: ModelConfig
    widths: tuple[int, ...]  # Those of the sweep, and their layers.
    layers: tuple[int, ...]

    @property
    def width_step(self) -> int:
        """Widths are multiples of this, so that the heads keep their size and their share of the width."""
        return self.base.width // math.gcd(self.base.width, self.base.heads // self.base.kv_heads)

    def of(self, recipe: Recipe) -> "Family":
        """With a recipe's model settings, which are proportions at the base's width."""
        base = recipe.applied(self.base)
        return Family(
            base, self.widths, tuple(max(round(each * base.layers / self.base.layers), 1) for each in self.layers)
        )

    def at(self, width: int) -> ModelConfig:
        base = self.base
        if width < 1 or width % self.width_step:
            raise InputError(
                f"A width of {width} does not hold a whole number of heads, at {base.heads} for a width of "
                f"{base.width}. Choose a multiple of {self.width_step}."
            )
        heads, mlp_width = base.heads * width // base.width, max(base.mlp_width * width // base.width, 1)
        return dataclasses.replace(base, width=width, heads=heads, mlp_width=mlp_width, layers=self._layers(width))

    def _layers(self, width: int) -> int:
        """Interpolated in logarithms, and outside the sweep continued at its overall slope."""
        widths, layers, wanted = np.log(self.widths), np.log(self.layers), math.log(width)
        slope = (layers[-1] - layers[0]) / (widths[-1] - widths[0]) if len(widths) > 1 else 0
        outside = wanted - np.clip(wanted, widths[0], widths[-1])
        return max(round(math.exp(np.interp(wanted, widths, layers) + slope * outside)), 1)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The text and the recipe of the sweep. The law says nothing about other text."""

    data: str
    unit: str
    units: int
    sequences_per_unit: int
    batch_size: int
    clip_norm: float
    bands: int
    loss_on: str
    family: Family
    optimizer: OptimizerConfig


class Grid(NamedTuple):
    """The values that a sweep tried, in ascending order. A size is a number of parameters."""

    sizes: tuple[int, ...]
    ratios: tuple[float, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Surface:
    """The loss over size, steps and ratio: parametric in the first two, and interpolated in the third."""

    grid: Grid
    power_laws: np.ndarray  # E, A and α of L = E + A·T^-α, for each size and ratio.
    size_exponent: float

    @classmethod
    def fit(cls, grid: Grid, losses: np.ndarray) -> Self:
        """To the loss at each size, ratio and number of steps. It is NaN where a size was not run to that length."""
        power_laws = np.empty((len(grid.sizes), len(grid.ratios), 3))
        for size_and_ratio in np.ndindex(power_laws.shape[:2]):
            known = ~np.isnan(losses[size_and_ratio])
            power_laws[size_and_ratio] = power_law(np.array(grid.steps)[known].tolist(), losses[size_and_ratio][known])
        continued = np.stack([_loss(power_laws, steps) for steps in grid.steps], axis=-1)
        losses = np.where(np.isnan(losses), continued, losses)

        def misfit(exponent: float) -> float:
            terms = _size_terms(grid.sizes, grid.sizes, exponent)
            squares = sum(optimize.nnls(terms, column)[1] ** 2 for column in losses.reshape(len(grid.sizes), -1).T)
            # Three sizes fit almost any exponent, and a half then decides.
            return squares + 1e-6 * math.log(2 * exponent) ** 2

        size_exponent = float(min(_SIZE_EXPONENTS, key=misfit))
        return cls(grid, power_laws.round(DIGITS), round(size_exponent, DIGITS))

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
    # Where the floor would be negative, it is zero and the scale is fitted alone.
    scales = np.where(floors < 0, terms @ losses / np.sum(terms**2, 1), scales)
    floors = np.maximum(floors, 0)
    residuals = floors[:, None] + scales[:, None] * terms - losses
    best = np.argmin(np.sum(residuals**2, 1))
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
    power_laws = []
    for by_steps in by_ratio:
        curve = [wanted @ optimize.nnls(terms, by_size)[0] for by_size in by_steps]
        power_laws.append(power_law(steps, np.array(curve)))
    return np.array(power_laws)


def _size_terms(swept: Sequence[int], sizes: Sequence[float], exponent: float) -> np.ndarray:
    """A floor, what a small model cannot learn, and the noise's norm; as many of them as the sweep has sizes."""
    relative = np.array(sizes, float)[:, None] / swept[-1]
    return (relative ** np.array([0, -exponent, 0.5]))[:, : len(swept)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Law:
    origin: Origin
    observations: list[Observation]
    surface: Surface
    replicates: list[Surface]  # Fits to resampled losses.
    errors: list[float]  # A resampled error of one run, relative to its loss, for each of them.
    rate_law: list[float]  # The log of the best learning rate is linear in 1 and the logs of size, steps and ratio.
    warnings: list[str]
    recipes: tuple[Recipe, ...] = (Recipe(),)  # The sweep's own is the first. The methods below are about that one.

    def loss(self, parameters: float, steps: float, ratio: float) -> float:
        """Held-out nats per token, at the best learning rate."""
        for name, value in (("parameters", parameters), ("steps", steps), ("ratio", ratio)):
            check_range(name, value, above=0)
        return self.surface.at(parameters, steps)(ratio)

    def interval(self, parameters: float, steps: float, ratio: float) -> tuple[float, float]:
        """For one run's loss, if the law's form holds there. No interval can show that it does."""
        losses = np.array([surface.at(parameters, steps)(ratio) for surface in self.replicates]) * np.exp(self.errors)
        low, high = np.quantile(losses, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        loss = self.loss(parameters, steps, ratio)
        return min(low, loss), max(high, loss)

    def learning_rate(self, parameters: float, steps: float, ratio: float) -> float:
        """The one that gives the lowest loss."""
        return math.exp(np.dot(self.rate_law, np.log([math.e, parameters, steps, ratio])))

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest of the parameters, the steps and the ratio in the sweep."""
        ranges = {}
        for name in ("parameters", "steps", "ratio"):
            seen = [getattr(observation, name) for observation in self.observations]
            ranges[name] = min(seen), max(seen)
        return ranges

    def longest(self, parameters: float) -> float:
        """The most steps that the sweep made near this size."""
        sizes = self.surface.grid.sizes
        steps = [max(each.steps for each in self.observations if each.parameters == size) for size in sizes]
        return round(math.exp(np.interp(math.log(parameters), np.log(sizes), np.log(steps))))

    def save(self, path: Path) -> None:
        def stored(surface: Surface) -> dict[str, Any]:
            return {"power_laws": surface.power_laws.tolist(), "size_exponent": surface.size_exponent}

        record = {
            "version": _VERSION,
            "origin": dataclasses.asdict(self.origin),
            "ranges": self.ranges,
            "warnings": self.warnings,
            "grid": self.surface.grid._asdict(),
            "rate_law": self.rate_law,
            "recipes": [dataclasses.asdict(recipe) for recipe in self.recipes[1:]],
            "fit": stored(self.surface),
            "observations": self.observations,
            "errors": self.errors,
            "replicates": [stored(replicate) for replicate in self.replicates],
        }
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in files.seal(record).items())
        files.write(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode(), replace=True)

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """From a file, a sweep's folder, or the name of a shipped law."""
        shipped = {each.stem: each for each in sorted(_SHIPPED.glob("*.json"))}
        path = files.stored_path(name)
        if path.is_dir():
            path = path / "law.json"
        if not path.is_file():
            path = shipped.get(str(name), path)
        try:
            record = files.read_sealed(path, _VERSION)
            if not record.keys() >= {"origin", "rate_law", "fit"}:
                raise files.DamagedError(f"{path} is another kind of record")
        except files.DamagedError as error:
            raise InputError(
                f"{name} is not a scaling law: {error}. Give the law.json of a finished sweep, or a shipped law: "
                f"{', '.join(shipped)}."
            ) from None

        def surface(stored: dict[str, Any]) -> Surface:
            grid = Grid(**{name: tuple(values) for name, values in record["grid"].items()})
            return Surface(grid, np.array(stored["power_laws"]), stored["size_exponent"])

        origin, shapes = record["origin"], record["origin"]["family"]
        family = Family(ModelConfig(**shapes["base"]), tuple(shapes["widths"]), tuple(shapes["layers"]))
        return cls(
            origin=Origin(**origin | {"family": family, "optimizer": OptimizerConfig(**origin["optimizer"])}),
            observations=[Observation(*each) for each in record["observations"]],
            surface=surface(record["fit"]),
            replicates=[surface(replicate) for replicate in record["replicates"]],
            errors=record["errors"],
            rate_law=record["rate_law"],
            warnings=record["warnings"],
            recipes=(Recipe(), *map(Recipe.from_dict, record.get("recipes", ()))),
        )
