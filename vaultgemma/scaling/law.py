"""A fitted law: the loss and the best learning rate for a model size, a number of steps and a noise-batch ratio."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import interpolate, optimize

from vaultgemma import files
from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig
from vaultgemma.scaling.family import Family
from vaultgemma.train.optimizer import OptimizerConfig

_VERSION = 1
_SHIPPED = Path(__file__).parent / "laws"
CONFIDENCE = 0.95


class Observation(NamedTuple):
    parameters: int
    ratio: float
    steps: int
    learning_rate: float
    loss: float | None  # None if the run diverged.


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The text and the recipe of the sweep. The law says nothing about others."""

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


@dataclass(frozen=True, eq=False)
class Surface:
    """One fit. It is parametric in steps and in size, and interpolates in the ratio."""

    sizes: tuple[int, ...]
    ratios: tuple[float, ...]
    power_laws: np.ndarray  # E, A and α of L = E + A·T^-α, for each size and ratio.
    size_exponent: float

    def in_cells(self, steps: float) -> np.ndarray:
        floor, scale, exponent = np.moveaxis(self.power_laws, -1, 0)
        return floor + scale * steps**-exponent

    def at(self, parameters: float, steps: float) -> Callable[[float], float]:
        """The loss as a function of the ratio. It never falls with more noise."""
        terms = size_terms(self.sizes, [*self.sizes, parameters], self.size_exponent)
        losses = [terms[-1] @ optimize.nnls(terms[:-1], column)[0] for column in self.in_cells(steps).T]
        losses, ratios = optimize.isotonic_regression(losses).x, np.array(self.ratios)
        between = interpolate.PchipInterpolator(np.log(ratios), losses)
        slopes = np.diff(losses) / np.diff(np.log(ratios))

        def loss(ratio: float) -> float:
            if ratio > ratios[-1]:
                return float(losses[-1] + slopes[-1] * math.log(ratio / ratios[-1]))
            if ratio < ratios[0]:  # In a straight line to no noise, so that the gain is bounded.
                return max(
                    float(losses[0] + min(between(np.log(ratios[0]), 1), slopes[0]) * (ratio / ratios[0] - 1)), 0
                )
            return float(between(math.log(ratio)))

        return loss


def size_terms(swept: tuple[int, ...], sizes: Any, exponent: float) -> np.ndarray:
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

    def loss(self, parameters: float, steps: float, ratio: float) -> float:
        """Held-out nats per token, at the best learning rate."""
        for name, value in (("parameters", parameters), ("steps", steps), ("ratio", ratio)):
            check_range(name, value, above=0)
        return self.surface.at(parameters, steps)(ratio)

    def interval(self, parameters: float, steps: float, ratio: float) -> tuple[float, float]:
        """For one run's loss, if the law's form holds there. No interval can show that it does."""
        losses = np.array([surface.at(parameters, steps)(ratio) for surface in self.replicates]) * np.exp(self.errors)
        low, high = np.quantile(losses, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        return min(low, loss := self.loss(parameters, steps, ratio)), max(high, loss)

    def learning_rate(self, parameters: float, steps: float, ratio: float) -> float:
        return math.exp(np.dot(self.rate_law, np.log([math.e, parameters, steps, ratio])))

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """What the sweep covered."""
        values = {
            name: [getattr(each, name) for each in self.observations] for name in ("parameters", "steps", "ratio")
        }
        return {name: (min(seen), max(seen)) for name, seen in values.items()}

    def save(self, path: Path) -> None:
        def stored(surface: Surface) -> dict[str, Any]:
            return {"power_laws": surface.power_laws.tolist(), "size_exponent": surface.size_exponent}

        record = {
            "version": _VERSION,
            "origin": dataclasses.asdict(self.origin),
            "ranges": self.ranges,
            "warnings": self.warnings,
            "sizes": self.surface.sizes,
            "ratios": self.surface.ratios,
            "rate_law": self.rate_law,
            "fit": stored(self.surface),
            "observations": self.observations,
            "errors": self.errors,
            "replicates": [*map(stored, self.replicates)],
        }
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in files.seal(record).items())
        files.write(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode(), replace=True)

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """From a file, a sweep's folder, or the name of a shipped law."""
        path, shipped = files.stored_path(name), {each.stem: each for each in sorted(_SHIPPED.glob("*.json"))}
        path = path / "law.json" if path.is_dir() else path
        try:
            record = files.read_sealed(path if path.is_file() else shipped.get(str(name), path), _VERSION)
            if not record.keys() >= {"origin", "rate_law", "fit"}:
                raise files.DamagedError(f"{path} is another kind of record")
        except files.DamagedError as error:
            raise InputError(
                f"{name} is not a scaling law: {error}. Give the law.json of a finished sweep, or a shipped law: "
                f"{', '.join(shipped)}."
            ) from None

        def surface(stored: dict[str, Any]) -> Surface:
            grid = tuple(record["sizes"]), tuple(record["ratios"])
            return Surface(*grid, np.array(stored["power_laws"]), stored["size_exponent"])

        origin, shapes = record["origin"], record["origin"]["family"]
        family = Family(ModelConfig(**shapes["base"]), tuple(shapes["widths"]), tuple(shapes["layers"]))
        return cls(
            origin=Origin(**origin | {"family": family, "optimizer": OptimizerConfig(**origin["optimizer"])}),
            observations=[Observation(*each) for each in record["observations"]],
            surface=surface(record["fit"]),
            replicates=[*map(surface, record["replicates"])],
            **{key: record[key] for key in ("errors", "rate_law", "warnings")},
        )
