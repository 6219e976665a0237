"""Other ways to train than a sweep's own, each measured by a few runs instead of a sweep of its own.

A recipe is taken to reach the loss that the sweep's would reach at the same width, with some multiple of the noise and
of the steps. What banded noise cancels is calculated, and so is no part of that multiple.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from vaultgemma import config as configs
from vaultgemma.errors import InputError
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import band_choice
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.train.optimizer import OptimizerConfig

BASE = "base"  # The name of the sweep's own.
_Section = TypeVar("_Section", ModelConfig, PrivacyConfig, OptimizerConfig)
_SECTIONS = {ModelConfig: "model", PrivacyConfig: "privacy", OptimizerConfig: "optimizer"}
# What a plan chooses, or its data fixes.
_NOT_A_RECIPES = (
    *("model.width", "model.vocab_size", "model.sequence_length", "model.bos_id", "model.lora_"),
    *("optimizer.learning_rate", "optimizer.cool_down_"),
    *("privacy.batch_size", "privacy.steps", "privacy.epsilon", "privacy.total_epsilon", "privacy.delta"),
    *("privacy.noise_multiplier", "privacy.max_batch_size", "privacy.enabled", "privacy.dataset_size"),
    "privacy.early_",
)


class Place(NamedTuple):
    """Where a run stands in a law."""

    parameters: float
    steps: float
    ratio: float


class Observation(NamedTuple):
    """The held-out loss of one run of a sweep, after so many steps."""

    parameters: int
    ratio: float
    steps: int
    learning_rate: float
    loss: float | None  # None if the run diverged.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str = BASE
    settings: tuple[str, ...] = ()  # Each `key=value`, over the sweep's.
    noise_factor: float = 1.0
    steps_factor: float = 1.0
    rate_factor: float = 1.0  # Its best learning rate over the law's.
    misfit: float = 0.0  # The largest share by which the law then misses the loss of one of its shapes.
    observations: tuple[Observation, ...] = ()

    def place(self, parameters: float, steps: float, ratio: float) -> Place:
        """At which the sweep's own recipe has the loss that this one has here."""
        return Place(parameters, steps * self.steps_factor, ratio * self.noise_factor)

    def applied(self, section: _Section) -> _Section:
        prefix = f"{_SECTIONS[type(section)]}."
        own = [setting.removeprefix(prefix) for setting in self.settings if setting.startswith(prefix)]
        try:
            return configs.changed(section, own) if own else section
        except InputError as error:
            raise InputError(f"In the recipe {self.name}, under {prefix[:-1]}: {error}") from None

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        observations = tuple(Observation(*each) for each in record["observations"])
        return dataclasses.replace(cls(**record), settings=tuple(record["settings"]), observations=observations)


def check_settings(settings: Sequence[str]) -> None:
    for setting in settings:
        if setting.partition(".")[0] not in _SECTIONS.values() or setting.startswith(_NOT_A_RECIPES):
            raise InputError(
                f"settings has {setting!r}. Give key=value for keys of model, privacy and optimizer, other than the "
                "width, the budget and the learning rate, which a plan chooses."
            )


def ratio_of(mechanism: Mechanism, swept_bands: int) -> float:
    """The σ/B at which a sweep in so many bands leaves as much noise in the weights as this mechanism."""
    (phase,) = mechanism.phases
    return phase.noise_multiplier / phase.batch_size * noise_over_swept(mechanism.strategy, phase.steps, swept_bands)


def noise_over_swept(strategy: tuple[float, ...], steps: int, swept_bands: int) -> float:
    return band_choice.noise_left(strategy, steps) / band_choice.noise_left(bands.strategy(swept_bands), steps)
