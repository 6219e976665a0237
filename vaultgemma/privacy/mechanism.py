"""Every number that the guarantee depends on.

Two data sets are neighbours when one unit is blanked: it keeps its index and its place under the batch cap, and adds
nothing. One draw of the mechanism

1. takes each of the `dataset_size` units with probability `batch_size / dataset_size`, and keeps a uniformly random
   `max_batch_size` of them if there are more (sampling.py);
2. sums their gradients, each clipped to `clip_norm`, so that blanking a unit moves the sum by at most that much, and
   adds Gaussian noise of deviation `noise_multiplier * clip_norm` to every coordinate (gradient.py).

That is the truncated subsampled Gaussian mechanism. Everything a run releases is computed from these noisy sums and
public inputs, so its privacy loss is at most that of the draws composed (accounting.py), which the ledger counts.

schemes.py ties those parts together. Two options change them, and each has its own argument: a `strategy` of several
bands (options/bands.py), and `curves` (options/curves.py). `paddings` extend the claim to adding or removing a user
(options/presence.py). `shared` adds a second ε, which trusts other silos (options/shared_noise.py).
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from vaultgemma.errors import InputError, check_range
from vaultgemma.privacy.options.terms import Curves, SharedNoise


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A stretch of draws that share their sampling rate, cap and noise."""

    batch_size: int  # Expected, in units.
    max_batch_size: int | None  # None is plain Poisson sampling, which can be accounted for but not trained with.
    noise_multiplier: float
    steps: int

    def __post_init__(self) -> None:
        check_range("batch_size", self.batch_size, at_least=1)
        check_range("max_batch_size", self.max_batch_size, at_least=self.batch_size, below=2**63)
        check_range("noise_multiplier", self.noise_multiplier, at_least=0, at_most=10**6)
        check_range("steps", self.steps, at_least=1, at_most=10**8)


@dataclass(frozen=True)
class Padding:
    """The blank units that hide one prepared folder's number of users, and what showing the padded number costs."""

    id: str  # Random. Runs that have the same one pay for it once.
    epsilon: float
    delta: float  # Zero for a bound that was declared beforehand.

    def __post_init__(self) -> None:
        check_range("a padding's epsilon", self.epsilon, at_least=0)
        check_range("a padding's delta", self.delta, at_least=0)


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """Guarantee: sampler, noise and accountant read this object and no other setting, and it cannot change."""

    unit: str
    dataset_size: int
    clip_norm: float | None  # None is the non-private baseline.
    delta: float
    phases: tuple[Phase, ...]
    strategy: tuple[float, ...] = (1.0,)  # A coefficient for each band. One band is plain DP-SGD.
    curves: Curves | None = None
    paddings: tuple[Padding, ...] = ()  # One for each private source. With none, `dataset_size` shows who is present.
    shared: SharedNoise | None = None

    def __post_init__(self) -> None:
        check_range("dataset_size", self.dataset_size, at_least=1, at_most=2**50)
        # Outside this range, squares of gradients that matter to the norm leave the range of float32.
        check_range("clip_norm", self.clip_norm, at_least=1e-8, at_most=10**8)
        check_range("delta", self.delta, at_least=1e-15, below=1)
        if not isinstance(self.phases, tuple) or not self.phases:
            raise InputError("phases must be a tuple of at least one Phase.")
        if not isinstance(self.strategy, tuple) or not self.strategy or not self.strategy[0] > 0:
            raise InputError("strategy must be a tuple of numbers, the first of them positive.")
        if not math.hypot(*self.strategy) <= 1 or (self.bands == 1 and self.strategy != (1,)):
            raise InputError("The strategy's norm must be at most 1, and that of one band exactly 1. Scale it.")
        if self.curves and self.clip_norm is None:
            raise InputError("Private curves take a part of the clip norm. Set clip_norm.")
        if self.shared and (self.bands > 1 or self.clip_norm is None):
            raise InputError("Shared noise is proved for plain DP-SGD. Set privacy.bands=1 and privacy.enabled=true.")
        for phase in self.phases:
            if phase.batch_size > self.group_size:
                each = f" for each of {self.bands} bands" if self.bands > 1 else ""
                raise InputError(
                    f"batch_size is {phase.batch_size}, but the data set has only {self.group_size} {self.unit}s{each}"
                    ". Lower the batch size, or use more data."
                )
            if self.clip_norm is None and phase.noise_multiplier:
                raise InputError("Noise without clipping protects nothing. Set clip_norm.")

    @property
    def steps(self) -> int:
        """The budget: how many draws the run may ever release."""
        return sum(phase.steps for phase in self.phases)

    @property
    def bands(self) -> int:
        return len(self.strategy)

    @property
    def group_size(self) -> int:
        """The units that a draw samples from. A group that is one short ends in a blank."""
        return -(-self.dataset_size // self.bands)

    @property
    def max_batch_size(self) -> int:
        """The most units that any draw can hold."""
        return min(self.group_size, max(phase.max_batch_size or self.group_size for phase in self.phases))

    def draws_by_phase(self, draws: int) -> list[tuple[Phase, int]]:
        """Guarantee: each of the first `draws` draws is counted once, in its own phase; none exists past the budget."""
        check_range("the number of draws", draws, at_least=0, at_most=self.steps)
        counts = []
        for phase in self.phases:
            if count := min(draws, phase.steps):
                counts.append((phase, count))
            draws -= count
        return counts

    def phase(self, draw: int) -> Phase:
        """The phase of a draw. Draws are numbered from 0."""
        check_range("the draw number", draw, at_least=0, below=self.steps)
        return self.draws_by_phase(draw + 1)[-1][0]

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        phases = tuple(Phase(**phase) for phase in record["phases"])
        curves = None if record.get("curves") is None else Curves(**record["curves"])
        strategy = tuple(record.get("strategy", (1.0,)))
        paddings = tuple(Padding(**padding) for padding in record.get("paddings", ()))
        record = record | {"phases": phases, "strategy": strategy, "curves": curves, "paddings": paddings}
        record["shared"] = None if record.get("shared") is None else SharedNoise(**record["shared"])
        return cls(**record)
