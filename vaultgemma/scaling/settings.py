"""The config of a sweep. docs/configuration.md lists its keys."""

from dataclasses import dataclass, field

from vaultgemma.errors import InputError, check_range
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.settings import MOST_BANDS
from vaultgemma.runtime.sharding import MeshConfig
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import DataConfig, OutputConfig, TrainConfig

_FEWEST = {"widths": 1, "ratios": 2, "learning_rates": 1, "steps": 3}


@dataclass(frozen=True, kw_only=True)
class GridConfig:
    widths: tuple[int, ...]
    layers: tuple[int, ...] = ()  # One for each width. By default all have model.layers.
    ratios: tuple[float, ...]  # Noise multiplier over batch size.
    learning_rates: tuple[float, ...]
    steps: tuple[int, ...]
    batch_size: int
    clip_norm: float = 1.0
    bands: int = 1
    label: str | None = None  # The text, in words, for the law. By default its folder's name.

    def __post_init__(self) -> None:
        for name, fewest in _FEWEST.items():
            values = getattr(self, name)
            if len(values) < fewest or list(values) != sorted(set(values)):
                raise InputError(f"sweep.{name} is {list(values)}; give {fewest} or more values, in ascending order.")
            check_range(f"the least of sweep.{name}", values[0], above=0)
        if self.layers and (len(self.layers) != len(self.widths) or list(self.layers) != sorted(self.layers)):
            raise InputError("sweep.layers must have one value for each of sweep.widths, and must not fall.")
        check_range("the least of sweep.layers", min(self.layers, default=None), at_least=1)
        check_range("the last of sweep.steps", self.steps[-1], at_most=10**8)
        check_range("sweep.batch_size", self.batch_size, at_least=1)
        check_range("the last of sweep.ratios", self.ratios[-1], at_most=10**6 / self.batch_size)
        check_range("sweep.clip_norm", self.clip_norm, at_least=1e-8, at_most=10**8)
        check_range("sweep.bands", self.bands, at_least=1, at_most=min(MOST_BANDS, self.steps[0]))


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    run: OutputConfig
    data: DataConfig
    model: ModelConfig  # Its proportions hold at every width.
    sweep: GridConfig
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
            "train.stop_after=null": self.train.stop_after is not None,
            "model.lora_rank=0": self.model.lora_rank,
        }
        for fix, applies in refused.items():
            if applies:
                raise InputError(f"A sweep trains whole models from random weights to its last step. Set {fix}.")
