"""The mechanism that a config describes, before calibration. It needs no accountant, and promises no epsilon."""

import dataclasses

import numpy as np

from vaultgemma.privacy.mechanism import Curves, Mechanism, Phase
from vaultgemma.privacy.settings import PrivacyConfig


def uncalibrated(config: PrivacyConfig, dataset_size: int, unit: str = "sequence") -> Mechanism:
    """With no noise or no cap where the config leaves them open. All phases share the noise multiplier and the cap."""
    noise = (config.noise_multiplier or 0.0) if config.enabled else 0.0
    phases = tuple(
        Phase(batch_size=size, max_batch_size=config.max_batch_size, noise_multiplier=noise, steps=steps)
        for size, steps in config.schedule()
    )
    draft = Mechanism(
        unit=unit,
        dataset_size=dataset_size,
        clip_norm=config.clip_norm if config.enabled else None,
        delta=config.delta_for(dataset_size),
        phases=phases,
    )
    if not config.enabled:
        return draft
    curves = Curves(share=config.curve_share, max_loss=config.curve_max_loss) if config.curve_share else None
    return dataclasses.replace(banded(draft, min(config.bands, draft.steps)), curves=curves)


def banded(draft: Mechanism, most: int) -> Mechanism:
    """With so many bands, or fewer if a group would otherwise be smaller than a batch."""
    batches = draft.dataset_size // max(phase.batch_size for phase in draft.phases)
    return dataclasses.replace(draft, strategy=strategy(min(most, batches)))


def strategy(bands: int) -> tuple[float, ...]:
    """The first coefficients of the square root of the prefix-sum matrix, scaled to a column norm of 1.

    Guarantee: their norm is at most 1, in float32 too.
    """
    if bands == 1:
        return (1.0,)
    root = np.cumprod([1, *(1 - 0.5 / np.arange(1, bands))])
    return tuple((np.trunc(root / np.linalg.norm(root) * (1e6 - 1)) / 1e6).tolist())
