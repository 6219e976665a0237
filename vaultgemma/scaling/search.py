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
    """What a run may spend: its (ε, δ), the units of privacy in its data, and its compute in FLOPs."""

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
    exact: dict[tuple[int, int], float] = {}  # Calibrated noise multipliers, by batch size and steps.

    def noise(choice: Choice) -> float:
        place = choice.batch_size, choice.steps
        if not exact:
            return _rough_noise(law, budget, *place)
        near = min(exact, key=lambda other: math.dist(map(math.log, place), map(math.log, other)))
        return exact[near] * _rough_noise(law, budget, *place) / _rough_noise(law, budget, *near)

    while True:
        first = min(choices, key=lambda choice: (choice.loss_at(noise(choice) / choice.batch_size), choice.flops))
        place = first.batch_size, first.steps
        if place in exact:
            return first, exact[place]
        exact[place] = calibration.noise_without_cap(privacy(law, budget, *place), budget.dataset_size)


def privacy(law: Law, budget: Budget, batch_size: int, steps: int) -> PrivacyConfig:
    """The privacy settings of a run that spends the budget with the law's recipe."""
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
    """A ladder of widths, batch sizes and steps, as far as the compute reaches."""
    check_range("width", fixed.width, at_least=1, at_most=10**8)
    check_range("batch size", fixed.batch_size, at_least=1)
    check_range("steps", fixed.steps, at_least=1, at_most=10**8)
    largest_batch = budget.dataset_size // law.origin.bands
    ladder = _batch_sizes(law, fixed, largest_batch)
    fewest_steps = _fewest_steps(law, fixed)
    widths = [fixed.width] if fixed.width else _widths(law)

    def cost_of_a_unit(width: int) -> int:
        return _operations_per_sequence(law.origin.family.at(width)) * law.origin.sequences_per_unit

    cheapest = cost_of_a_unit(widths[0]) * ladder[0] * fewest_steps
    if cheapest > budget.flops:
        raise InputError(
            f"The compute is {budget.flops:.3g} FLOPs, and the smallest run needs {cheapest:.3g}. Give more."
        )

    surface_at = functools.cache(law.surface.at)
    for width in widths:
        model, cost = law.origin.family.at(width), cost_of_a_unit(width)
        if cost * ladder[0] * fewest_steps > budget.flops:
            return  # Every wider model costs more still.
        parameters = _parameters(model)
        batch_sizes = set(ladder)
        if fixed.steps and not fixed.batch_size:  # Only the batch can then use up the compute.
            batch_sizes.add(min(int(budget.flops / (cost * fixed.steps)), largest_batch))
        for batch_size in sorted(batch_sizes):
            affordable = int(budget.flops / (cost * batch_size))
            if affordable < fewest_steps:
                break
            for steps in _step_counts(law, fixed, affordable):
                flops = cost * batch_size * steps
                yield Choice(model, parameters, batch_size, steps, flops, surface_at(parameters, steps))


def _batch_sizes(law: Law, fixed: Fixed, largest: int) -> list[int]:
    """In ascending order. They begin at the sweep's, since the law is blind to the sampling noise of a smaller one."""
    if (fixed.batch_size or 1) > largest:
        raise InputError(f"The data allows a batch of at most {largest:,}. Lower the batch size, or use more data.")
    if fixed.batch_size:
        return [fixed.batch_size]
    least = min(law.origin.batch_size, largest)
    count = 1 + math.ceil(_BATCHES_PER_DOUBLING * math.log2(largest / least))
    return sorted({round(size) for size in np.geomspace(least, largest, count)})


def _fewest_steps(law: Law, fixed: Fixed) -> int:
    """A run covers its bands and its warm-up. Unless the batch is fixed, it is also not far shorter than the sweep."""
    if fixed.steps:
        return fixed.steps
    fewest = max(law.origin.bands, law.origin.optimizer.warmup_steps, 1)
    if fixed.batch_size:
        return fewest
    shortest_swept = law.surface.grid.steps[0]
    return max(fewest, shortest_swept // 4)


def _step_counts(law: Law, fixed: Fixed, affordable: int) -> list[int]:
    """All the steps that the compute affords, and some fewer: each needs more noise, so stopping early may be best."""
    if fixed.steps:
        return [fixed.steps]
    most = min(affordable, _MOST_STEPS)
    longest_swept = law.surface.grid.steps[-1]
    ladder = [longest_swept * 4**power for power in range(8)]
    return [most, *(steps for steps in ladder if steps < most)]


def _widths(law: Law) -> list[int]:
    """From the sweep's narrowest, about a fifth apart."""
    family = law.origin.family
    ladder = np.exp(np.arange(math.log(family.widths[0]), math.log(_WIDEST * family.widths[-1]), math.log(1.2)))
    return sorted({*family.widths, *(round(width / family.width_step) * family.width_step for width in ladder)})


@functools.cache
def _parameters(model: ModelConfig) -> int:
    return decoder.count_parameters(model)


@functools.cache
def _operations_per_sequence(model: ModelConfig) -> int:
    return decoder.operations_per_token(model) * model.sequence_length


def _rough_noise(law: Law, budget: Budget, batch_size: int, steps: int) -> float:
    """From the central limit of composed draws, which errs low. It ranks plans, and no guarantee rests on it."""
    bands, tail = law.origin.bands, -math.log(budget.delta)
    shift = math.sqrt(2) * (math.sqrt(tail + budget.epsilon) - math.sqrt(tail))
    spread = batch_size * bands / budget.dataset_size * math.sqrt(math.ceil(steps / bands))
    return math.log1p((1.3 * shift / spread) ** 2) ** -0.5
