"""The `privacy` section of a config: what a user asks for, before calibration makes a Mechanism of it."""

from dataclasses import dataclass

from vaultgemma.errors import InputError, check_range


@dataclass(frozen=True, kw_only=True)
class PrivacyConfig:
    batch_size: int  # Expected units per step.
    steps: int
    delta: float
    epsilon: float | None = None  # The target. Beside a noise multiplier, a limit that it must keep.
    noise_multiplier: float | None = None
    max_batch_size: int | None = None
    clip_norm: float = 1.0
    enabled: bool = True  # False trains a baseline with neither clipping nor noise.
    dataset_size: int | None = None  # Stands in where there is no data.

    def __post_init__(self) -> None:
        check_range("privacy.batch_size", self.batch_size, at_least=1)
        check_range("privacy.steps", self.steps, at_least=1, at_most=10**8)
        check_range("privacy.delta", self.delta, at_least=1e-15, below=1)
        check_range("privacy.epsilon", self.epsilon, at_least=1e-3)
        check_range("privacy.noise_multiplier", self.noise_multiplier, at_least=0, at_most=10**6)
        check_range("privacy.max_batch_size", self.max_batch_size, at_least=self.batch_size)
        check_range("privacy.clip_norm", self.clip_norm, at_least=1e-8, at_most=10**8)
        check_range("privacy.dataset_size", self.dataset_size, at_least=1)
        if self.enabled and self.epsilon is None and self.noise_multiplier is None:
            raise InputError(
                "Neither privacy.epsilon nor privacy.noise_multiplier is set. "
                "Set one, or set privacy.enabled=false for a baseline without privacy."
            )
