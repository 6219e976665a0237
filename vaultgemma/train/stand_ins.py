"""Mechanisms that stand in for a run's own, for timing or compiling its step without data. They promise no ε."""

import dataclasses
import math

from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.settings import MOST_BANDS, PrivacyConfig, uncalibrated


def stand_in_mechanism(batch_size: int, clip_norm: float | None, cap: int | None = None) -> Mechanism:
    """By default the cap is five deviations above the mean."""
    cap = cap or batch_size + math.ceil(5 * math.sqrt(batch_size))
    phase = Phase(batch_size=batch_size, max_batch_size=cap, noise_multiplier=float(bool(clip_norm)), steps=10**6)
    return Mechanism(unit="sequence", dataset_size=2**50, clip_norm=clip_norm, delta=1e-15, phases=(phase,))


def stand_in_for(config: PrivacyConfig, units: int | None, most_bands: int = MOST_BANDS) -> Mechanism:
    """The same, with all of a config that shapes its step. Without a number of units it has every band asked for."""
    config = with_bands_settled(config, units, most_bands)
    cap = stand_in_mechanism(config.largest_batch_size, None, config.max_batch_size).max_batch_size
    settings = dataclasses.replace(config, noise_multiplier=1.0, max_batch_size=cap, steps=config.steps or 10**6)
    return uncalibrated(settings, units or 2**50)


def with_bands_settled(config: PrivacyConfig, units: int | None, most: int) -> PrivacyConfig:
    """With a number of bands in place of "auto": a run's, or the most that it could take if its size is not known."""
    if config.bands != "auto":
        return config
    if units and config.steps:
        from vaultgemma.privacy import calibration  # Late: `bench` and `check` must run without dp-accounting.

        most = calibration.with_best_bands(uncalibrated(config, units), config, most).bands
    return dataclasses.replace(config, bands=min(most, config.steps or most))
