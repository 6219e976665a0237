"""The model, batch and steps with the lowest predicted loss for a budget."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vaultgemma.errors import InputError, check_range
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import calibration
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.scaling.law import Law

_MOST_STEPS = 10**6
_WIDEST = 64  # Times the sweep's widest model.
_BATCHES_PER_DOUBLING = 4


@dataclass(frozen=True, kw_only=True)
class Budget:
    epsilon: float
    delta: float
    dataset_size: int
    flops: float

    def __post_init__(self) -> None:
        check_range("epsilon", self.epsilon, at_least=1e-3, at_most=1000)
        check_range("delta", self.delta, at_least=1e-15, below=1)
        check_range("the data set's size", self.dataset_size, at_least=1, at_most=2**50)
        check_range("the compute", self.flops, above=0, at_most=1e40)


class Fixed(NamedTuple):
    """What the user has chosen already."""

    width: int | None = None
    batch_size: int | None = None
    steps: int | None = None


class Choice(NamedTuple):
    model: ModelConfig
    parameters: int
    batch_size: int
    steps: int
    flops: float
    loss_at: Callable[[float], float]  # By the noise-batch ratio.


def best(law: Law, budget: Budget, fixed: Fixed) -> tuple[Choice, float]:
    """The best choice, and its noise multiplier without a cap.

    Calibration takes seconds, so a formula ranks the choices, corrected by the calibration nearest to each. The first
    in that ranking is calibrated, until it is one that has been.
    """
    choices = list(_choices(law, budget, fixed))
    exact: dict[tuple[int, int], float] = {}

    def noise(choice: Choice) -> float:
        place = choice.batch_size, choice.steps
        if not exact:
            return _rough_noise(law, budget, *place)
        near = min(exact, key=lambda other: math.dist(map(math.log, place), map(math.log, other)))
        return exact[near] * _rough_noise(law, budget, *place) / _rough_noise(law, budget, *near)

    while True:
        first = min(choices, key=lambda choice: (choice.loss_at(noise(choice) / choice.batch_size), choice.flops))
        if (place := (first.batch_size, first.steps)) in exact:
            return first, exact[place]
        exact[place] = calibration.noise_without_cap(privacy(law, budget, *place), budget.dataset_size)


def privacy(law: Law, budget: Budget, batch_size: int, steps: int) -> PrivacyConfig:
    return PrivacyConfig(
        epsilon=budget.epsilon,
        delta=budget.delta,
        batch_size=batch_size,
        steps=steps,
        clip_norm=law.origin.clip_norm,
        bands=law.origin.bands,
        dataset_size=budget.dataset_size,
    )


def _choices(law: Law, budget: Budget, fixed: Fixed) -> Iterator[Choice]:
    origin, (fewest, longest) = law.origin, law.ranges["steps"]
    for name, value in fixed._asdict().items():
        check_range(name.replace("_", " "), value, at_least=1, at_most=10**8 if name != "batch_size" else None)
    # The law is blind to the sampling noise of a batch smaller than the sweep's.
    most = budget.dataset_size // origin.bands
    if (fixed.batch_size or 1) > most:
        raise InputError(f"The data allows a batch of at most {most:,}. Lower the batch size, or use more data.")
    least = min(origin.batch_size, most)
    ladder = np.geomspace(least, most, 1 + math.ceil(_BATCHES_PER_DOUBLING * math.log2(most / least)))
    batch_sizes = [fixed.batch_size] if fixed.batch_size else sorted({round(size) for size in ladder})
    shortest = fixed.steps or max(
        origin.bands, origin.optimizer.warmup_steps, 1 if fixed.batch_size else fewest // 4, 1
    )

    surface_at = functools.cache(law.surface.at)
    found, cheapest = False, math.inf
    for width in [fixed.width] if fixed.width else _widths(law):
        parameters, per_sequence = _size_and_cost(model := origin.family.at(width))
        cost = per_sequence * origin.sequences_per_unit
        cheapest = min(cheapest, cost * batch_sizes[0] * shortest)
        if cost * batch_sizes[0] * shortest > budget.flops:
            break
        filling = min(int(budget.flops / (cost * shortest)), most)
        for batch_size in {*batch_sizes, filling} if fixed.steps and not fixed.batch_size else batch_sizes:
            affordable = min(int(budget.flops / (cost * batch_size)), fixed.steps or _MOST_STEPS)
            # Every step needs more noise, so a long run may be better for leaving compute unused.
            fewer = [] if fixed.steps else [int(longest * 4**power) for power in range(8)]
            for steps in (affordable, *(each for each in fewer if each < affordable)) if affordable >= shortest else ():
                found = True
                yield Choice(
                    model, parameters, batch_size, steps, cost * batch_size * steps, surface_at(parameters, steps)
                )
    if not found:
        raise InputError(
            f"The compute is {budget.flops:.3g} FLOPs, and the smallest run needs {cheapest:.3g}. Give more."
        )


def _widths(law: Law) -> list[int]:
    """From the sweep's narrowest, about a fifth apart."""
    family = law.origin.family
    ladder = np.exp(np.arange(math.log(family.widths[0]), math.log(_WIDEST * family.widths[-1]), math.log(1.2)))
    return sorted({*family.widths, *(round(width / family.width_step) * family.width_step for width in ladder)})


@functools.cache
def _size_and_cost(model: ModelConfig) -> tuple[int, int]:
    return decoder.count_parameters(model), decoder.operations_per_token(model) * model.sequence_length


def _rough_noise(law: Law, budget: Budget, batch_size: int, steps: int) -> float:
    """From the central limit of composed draws, which errs low. It ranks plans, and no guarantee rests on it."""
    bands, tail = law.origin.bands, -math.log(budget.delta)
    shift = math.sqrt(2) * (math.sqrt(tail + budget.epsilon) - math.sqrt(tail))
    spread = batch_size * bands / budget.dataset_size * math.sqrt(math.ceil(steps / bands))
    return math.log1p((1.3 * shift / spread) ** 2) ** -0.5
