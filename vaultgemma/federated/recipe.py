"""A silo's batch, its steps and its weight in the average, from public numbers alone. No guarantee rests on this file.

Silos that read their data equally often sample at one rate, and so need one noise multiplier. A silo's noise then
falls with its size, and no compute goes into a small silo's gradient that its noise would drown.
"""

import dataclasses
import statistics
from collections.abc import Mapping

from vaultgemma.errors import InputError
from vaultgemma.federated.settings import SiloConfig


def for_epochs(config: SiloConfig, units: int) -> SiloConfig:
    """The config with what silo.epochs comes to in its place. `units` is the number that the silo's report shows."""
    own, privacy = config.silo, config.privacy
    early = zip(privacy.early_batch_sizes, privacy.early_steps, strict=True)
    sampled = (own.epochs or 0) * units - sum(size * steps for size, steps in early)
    early_steps = sum(privacy.early_steps)
    if sampled <= 0:
        raise InputError(f"privacy.early_steps use up all of silo.epochs={own.epochs:g}. Raise that, or shorten them.")
    if own.local_steps == "auto":
        steps = early_steps + sampled / (privacy.batch_size or 1)
        own = dataclasses.replace(own, local_steps=max(round(steps / (own.rounds or 1)), 1))
    else:
        privacy = dataclasses.replace(privacy, steps=privacy.steps or own.local_steps * (own.rounds or 1))
        size = max(round(sampled / ((privacy.steps or 1) - early_steps)), 1)
        if size > units:
            raise InputError(
                f"silo.epochs={own.epochs:g} is more than {privacy.steps} steps can read. Lower it, or make more steps."
            )
        privacy = dataclasses.replace(privacy, batch_size=size)
    return dataclasses.replace(config, silo=dataclasses.replace(own, epochs=None), privacy=privacy)


def shares(sizes: Mapping[str, float], variances: Mapping[str, float]) -> dict[str, float]:
    """Each silo's weight, given the variance of the noise in one coordinate of its direction. They add up to 1.

    Weights by size give the pooled data's gradient, and weights by precision the least noise. These minimise the noise
    plus the χ² distance from the first, which is priced at the noise that weights by size would leave if each silo
    added as much as the median one. So without noise they are by size, and a silo that is far noisier than the rest,
    which would raise a mean, counts for next to nothing.
    """
    by_size = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    added = [share**2 * variances[name] for name, share in by_size.items() if variances[name]]
    if not added:
        return by_size
    price = len(added) * statistics.median_low(added)
    worth = {name: 1 / (1 / share + variances[name] / price) for name, share in by_size.items()}
    return {name: value / sum(worth.values()) for name, value in worth.items()}
