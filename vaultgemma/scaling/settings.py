"""The config of a sweep. docs/configuration.md lists its keys."""

import re
from dataclasses import dataclass, field

from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.settings import MOST_BANDS
from vaultgemma.runtime.sharding import MeshConfig
from vaultgemma.scaling import recipes
from vaultgemma.scaling.law import Family
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import DataConfig, OutputConfig, TrainConfig

_FEWEST = {"widths": 1, "ratios": 2, "learning_rates": 1, "steps": 3}


@dataclass(frozen=True, kw_only=True)
class GridConfig:
    widths: tuple[int, ...]
    layers: tuple[int, ...] = ()  # One for each width. By default all have model.layers.
    ratios: tuple[float, ...]  # Noise multiplier over batch size.
    learning_rates: tuple[float, ...]  # To search among, and beyond.
    steps: tuple[int, ...]
    batch_size: int
    large_from: int | None = None  # The width from which runs are cheaper, by the next two.
    large_steps: tuple[int, ...] = ()
    large_batch_sizes: tuple[int, ...] = ()  # One for each ratio. Under more noise, a smaller batch does as well.
    clip_norm: float = 1.0
    bands: int = 1
    label: str | None = None  # The text, in words, for the law. By default its folder's name.

    def __post_init__(self) -> None:
        for name, fewest in _FEWEST.items():
            _check_ascending(f"sweep.{name}", getattr(self, name), fewest)
        self._check_large()
        if self.layers and (len(self.layers) != len(self.widths) or list(self.layers) != sorted(self.layers)):
            raise InputError("sweep.layers must have one value for each of sweep.widths, and must not fall.")
        check_range("the least of sweep.layers", min(self.layers, default=None), at_least=1)
        check_range("the last of sweep.steps", self.steps[-1], at_most=10**8)
        check_range("sweep.batch_size", self.batch_size, at_least=1)
        check_range("the last of sweep.ratios", self.ratios[-1], at_most=10**6 / self.batch_size)
        check_range("sweep.clip_norm", self.clip_norm, at_least=1e-8, at_most=10**8)
        check_range("sweep.bands", self.bands, at_least=1, at_most=min(MOST_BANDS, self.steps[0], *self.large_steps))

    def _check_large(self) -> None:
        if (self.large_from is None) == bool(self.large_steps or self.large_batch_sizes):
            raise InputError(
                "sweep.large_from goes with sweep.large_steps or sweep.large_batch_sizes. Set it and one of those, or "
                "none."
            )
        check_range("sweep.large_from", self.large_from, above=self.widths[0], at_most=self.widths[-1])
        if self.large_steps:
            _check_ascending("sweep.large_steps", self.large_steps, _FEWEST["steps"])
            check_range("the last of sweep.large_steps", self.large_steps[-1], at_most=self.steps[-1])
        if len(self.large_batch_sizes) not in (0, len(self.ratios)):
            raise InputError("sweep.large_batch_sizes must have one value for each of sweep.ratios.")
        for size in self.large_batch_sizes:
            check_range("each of sweep.large_batch_sizes", size, at_least=1, at_most=self.batch_size)


@dataclass(frozen=True, kw_only=True)
class RecipeConfig:
    """Another way to train, and the shapes of the runs that measure it."""

    settings: tuple[str, ...]  # Each key=value.
    epsilon: float
    widths: tuple[int, ...]  # These three have one value for each shape.
    batch_sizes: tuple[int, ...]
    steps: tuple[int, ...]
    learning_rates: tuple[float, ...] = ()  # By default the sweep's.

    def __post_init__(self) -> None:
        recipes.check_settings(self.settings)
        check_range("epsilon", self.epsilon, at_least=1e-3)
        shapes = set(zip(self.widths, self.batch_sizes, self.steps, strict=False))
        if not len(self.widths) == len(self.batch_sizes) == len(self.steps) == len(shapes) >= 2:
            raise InputError("widths, batch_sizes and steps must each have one value for each of two or more shapes.")
        for name in ("widths", "batch_sizes", "steps"):
            check_range(f"the least of {name}", min(getattr(self, name)), at_least=1)
        if self.learning_rates:
            _check_ascending("learning_rates", self.learning_rates, 1)


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    run: OutputConfig
    data: DataConfig
    model: ModelConfig  # Its proportions hold at every width.
    sweep: GridConfig
    recipes: dict[str, RecipeConfig] = field(default_factory=dict)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        needed = {"run.dir": self.run.dir, "data.train": self.data.train, "data.heldout": self.data.heldout}
        for key, value in needed.items():
            if not value:
                raise InputError(f"{key} is not set, and a sweep needs it. Pass {key}=FOLDER.")
        refused = {
            "train.init_from=null": self.train.init_from,
            "data.public=null": self.data.public is not None,
            "train.stop_after=null": self.train.stop_after is not None,
            "model.lora_rank=0": self.model.lora_rank,
        }
        for fix, applies in refused.items():
            if applies:
                raise InputError(f"A sweep trains whole models from random weights to its last step. Set {fix}.")
        for name in self.recipes:
            if name == recipes.BASE or not re.fullmatch(r"\w{1,32}", name, re.ASCII):
                raise InputError(
                    f"recipes.{name} needs another name: up to 32 letters, digits and underscores, and not "
                    f"{recipes.BASE}, which is the sweep's own."
                )

    @property
    def family(self) -> Family:
        widths = self.sweep.widths
        return Family(self.model, widths, self.sweep.layers or (self.model.layers,) * len(widths))


def _check_ascending(key: str, values: tuple[float, ...], fewest: int) -> None:
    if len(values) < fewest or list(values) != sorted(set(values)):
        raise InputError(f"{key} is {list(values)}; give {fewest} or more values, in ascending order.")
    check_range(f"the least of {key}", values[0], above=0)
