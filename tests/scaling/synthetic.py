"""A known law, and what a sweep would see of it."""

import functools
import itertools
import math

import numpy as np

from vaultgemma import config
from vaultgemma.model import decoder
from vaultgemma.scaling import fitting
from vaultgemma.scaling.law import Family, Origin
from vaultgemma.scaling.recipes import Observation, Recipe
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import RunConfig

FAMILY = Family(config.load(RunConfig, "tiny").model.resolved(), (16, 32, 64, 128), (2, 2, 2, 2))
SIZES = [decoder.count_parameters(FAMILY.at(width)) for width in FAMILY.widths]
RATIOS, STEPS, RATES = (1e-4, 4e-4, 1.6e-3, 6.4e-3), (100, 200, 400, 800, 1600), (0.001, 0.004, 0.016, 0.064)
ORIGIN = Origin(
    data="nothing real",
    unit="sequence",
    units=10**5,
    sequences_per_unit=1,
    batch_size=64,
    clip_norm=0.1,
    bands=1,
    loss_on="all",
    family=FAMILY,
    optimizer=OptimizerConfig(warmup_steps=10),
)


def true_loss(size, steps, ratio):
    """Not of the fit's own form in size, and with an exponent in steps that moves with the noise."""
    return 2 + 30 * size**-0.35 + 2.5 * ratio**0.4 * size**0.1 + 7 * steps ** -(0.3 + 0.01 * math.log(ratio / 1e-3))


def true_rate(size, steps, ratio):
    return 0.008 * (size / 1e5) ** -0.1 * (steps / 400) ** -0.2 * (ratio / 1e-3) ** -0.1


def observe(*, noise=0.0, rates=RATES, sizes=SIZES, seed=0):
    """All the losses of one size and ratio share a part of their error, as they share a seed in a sweep."""
    rng, seen = np.random.default_rng(seed), []
    for size, ratio in itertools.product(sizes, RATIOS):
        shared = rng.normal()
        for steps, rate in itertools.product(STEPS, rates):
            loss = true_loss(size, steps, ratio) + 0.05 * math.log(rate / true_rate(size, steps, ratio)) ** 2
            seen.append(Observation(size, ratio, steps, rate, loss * (1 + noise * (0.8 * shared + 0.6 * rng.normal()))))
    return seen


def recipe(name, settings, *, noise=1.0, steps=1.0, rate=1.0):
    """One that truly has these factors, as its runs in three shapes would show it."""
    seen = []
    for size, length, ratio in ((SIZES[1], 600, 3e-3), (SIZES[2], 150, 4e-4), (SIZES[1], 200, 1e-3)):
        place = size, steps * length, noise * ratio
        for each in RATES:
            loss = true_loss(*place) + 0.05 * math.log(each / (rate * true_rate(*place))) ** 2
            seen.append(Observation(size, ratio, length, each, loss))
    return Recipe(name=name, settings=tuple(settings.split()), observations=tuple(seen))


@functools.cache
def law(noise=0.0):
    return fitting.fit(observe(noise=noise), ORIGIN)
