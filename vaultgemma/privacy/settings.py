"""The `privacy` section of a config: what a user asks for, before calibration makes a Mechanism of it."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from vaultgemma.errors import InputError, check_range
from vaultgemma.privacy.mechanism import Mechanism, Padding, Phase
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.options.terms import Curves

MOST_BANDS = 256
_USUAL_DELTA = 1e-5


@dataclass(frozen=True, kw_only=True)
class PrivacyConfig:
    batch_size: int  # Expected units per step.
    steps: int
    delta: float | None = None  # By default 1e-5, or one over the number of units if that is less and is not random.
    epsilon: float | None = None  # The target. Beside a noise multiplier, a limit that it must keep.
    total_epsilon: float | None = None  # The same, over this run and those behind its starting weights.
    noise_multiplier: float | None = None
    max_batch_size: int | None = None
    clip_norm: float = 1.0
    enabled: bool = True  # False trains a baseline with neither clipping nor noise.
    dataset_size: int | None = None  # Stands in where there is no data.
    # Of correlated noise. A run has fewer if it has fewer steps, or its data fewer batches.
    bands: int | Literal["auto"] = 1
    early_batch_sizes: tuple[int, ...] = ()  # Of the phases before the one with batch_size.
    early_steps: tuple[int, ...] = ()  # Their lengths, which are part of `steps`.
    curve_share: float = 0.0  # Of the clip norm, for private training curves.
    curve_max_loss: float = 16.0

    def __post_init__(self) -> None:
        check_range("privacy.batch_size", self.batch_size, at_least=1)
        check_range("privacy.steps", self.steps, at_least=1, at_most=10**8)
        check_range("privacy.delta", self.delta, at_least=1e-15, below=1)
        check_range("privacy.epsilon", self.epsilon, at_least=1e-3)
        check_range("privacy.total_epsilon", self.total_epsilon, at_least=1e-3)
        check_range("privacy.noise_multiplier", self.noise_multiplier, at_least=0, at_most=10**6)
        check_range("privacy.max_batch_size", self.max_batch_size, at_least=self.largest_batch_size)
        check_range("privacy.clip_norm", self.clip_norm, at_least=1e-8, at_most=10**8)
        check_range("privacy.dataset_size", self.dataset_size, at_least=1)
        check_range("privacy.bands", self.most_bands, at_least=1, at_most=MOST_BANDS)
        check_range("privacy.curve_share", self.curve_share, at_least=0, below=1)
        check_range("privacy.curve_max_loss", self.curve_max_loss, at_least=1e-3, at_most=10**6)
        self._check_phases()
        if self.enabled and self.bands == "auto" and self.noise_multiplier is not None:
            raise InputError(
                "privacy.bands=auto chooses the noise together with the bands, and privacy.noise_multiplier is set. "
                "Set privacy.noise_multiplier=null and give privacy.epsilon, or give a number of bands."
            )
        if self.total_epsilon is not None and not self.enabled:
            raise InputError("privacy.total_epsilon is set for a run without privacy. Set it to null.")
        if self.enabled and (self.epsilon, self.total_epsilon, self.noise_multiplier) == (None, None, None):
            raise InputError(
                "Neither privacy.epsilon nor privacy.noise_multiplier is set. "
                "Set one, or set privacy.enabled=false for a baseline without privacy."
            )

    @property
    def largest_batch_size(self) -> int:
        return max((self.batch_size, *self.early_batch_sizes))

    @property
    def most_bands(self) -> int:
        return MOST_BANDS if self.bands == "auto" else self.bands

    def alone(self) -> "PrivacyConfig":
        """For a run with none behind it, whose own ε is the total."""
        limits = [limit for limit in (self.epsilon, self.total_epsilon) if limit is not None]
        return dataclasses.replace(self, epsilon=min(limits, default=None), total_epsilon=None)

    def delta_for(self, units: int, paddings: tuple[Padding, ...] = ()) -> float:
        """Guarantee: it does not depend on a number of units that was padded at random."""
        if self.delta is not None:
            return self.delta
        if any(padding.epsilon for padding in paddings):
            return _USUAL_DELTA
        return max(min(_USUAL_DELTA, 1 / units), 1e-15)

    def schedule(self) -> list[tuple[int, int]]:
        """Each phase's expected batch size and steps."""
        early = zip(self.early_batch_sizes, self.early_steps, strict=True)
        return [*early, (self.batch_size, self.steps - sum(self.early_steps))]

    def _check_phases(self) -> None:
        for name in ("early_batch_sizes", "early_steps"):
            check_range(f"the least of privacy.{name}", min(getattr(self, name), default=None), at_least=1)
        if len(self.early_batch_sizes) != len(self.early_steps):
            raise InputError("privacy.early_batch_sizes and privacy.early_steps differ in length. Give one of each.")
        if self.steps is not None and sum(self.early_steps) >= self.steps:
            raise InputError(
                f"privacy.early_steps add up to {sum(self.early_steps)}, which leaves none of privacy.steps "
                f"({self.steps}) for privacy.batch_size. Shorten them."
            )


def uncalibrated(
    config: PrivacyConfig, dataset_size: int, unit: str = "sequence", paddings: tuple[Padding, ...] = ()
) -> Mechanism:
    """The mechanism that a config describes. It promises no ε.

    Where the config leaves them open, it has no noise, no cap, and all the bands that the steps and the data allow.
    """
    noise = (config.noise_multiplier or 0.0) if config.enabled else 0.0
    phases = tuple(
        Phase(batch_size=size, max_batch_size=config.max_batch_size, noise_multiplier=noise, steps=steps)
        for size, steps in config.schedule()
    )
    draft = Mechanism(
        unit=unit,
        dataset_size=dataset_size,
        clip_norm=config.clip_norm if config.enabled else None,
        delta=config.delta_for(dataset_size, paddings),
        phases=phases,
        paddings=paddings,
    )
    if not config.enabled:
        return draft
    curves = Curves(share=config.curve_share, max_loss=config.curve_max_loss) if config.curve_share else None
    return dataclasses.replace(banded(draft, min(config.most_bands, draft.steps)), curves=curves)


def banded(draft: Mechanism, most: int) -> Mechanism:
    """With so many bands, or fewer if a group would otherwise be smaller than a batch."""
    batches = draft.dataset_size // max(phase.batch_size for phase in draft.phases)
    return dataclasses.replace(draft, strategy=bands.strategy(min(most, batches)))
