"""A fitted law: the loss and the best learning rate for a model size, a number of steps and a noise-batch ratio."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig
from vaultgemma.scaling.family import Family
from vaultgemma.scaling.surface import Grid, Surface
from vaultgemma.storage import files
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
            "grid": self.surface.grid._asdict(),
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
            grid = Grid(**{name: tuple(values) for name, values in record["grid"].items()})
            return Surface(grid, np.array(stored["power_laws"]), stored["size_exponent"])

        origin, shapes = record["origin"], record["origin"]["family"]
        family = Family(ModelConfig(**shapes["base"]), tuple(shapes["widths"]), tuple(shapes["layers"]))
        return cls(
            origin=Origin(**origin | {"family": family, "optimizer": OptimizerConfig(**origin["optimizer"])}),
            observations=[Observation(*each) for each in record["observations"]],
            surface=surface(record["fit"]),
            replicates=[*map(surface, record["replicates"])],
            **{key: record[key] for key in ("errors", "rate_law", "warnings")},
        )
