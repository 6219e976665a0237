"""The recipe, model, batch and steps with the lowest predicted loss for a budget."""

import dataclasses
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
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.scaling import recipes
from vaultgemma.scaling.law import Family, Law
from vaultgemma.scaling.recipes import Place, Recipe

_MOST_STEPS = 10**6
_WIDEST = 64  # Times the sweep's widest model.
_BATCHES_PER_DOUBLING = 4
_USUAL_EXPONENT = 0.6  # Of the coefficients that privacy.bands=auto takes.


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
    recipe: str | None = None


class Choice(NamedTuple):
    recipe: Recipe
    model: ModelConfig
    size: int  # In the law: the parameters that the sweep's own recipe has at this width.
    batch_size: int
    steps: int
    flops: float
    curve: Callable[[float], float]  # The law's loss at this size and length, by the ratio.

    def place(self, ratio: float) -> Place:
        return self.recipe.place(self.size, self.steps, ratio)

    def loss_at(self, ratio: float) -> float:
        return self.curve(self.place(ratio).ratio)


def best(law: Law, budget: Budget, fixed: Fixed) -> tuple[Choice, Mechanism]:
    """The best choice, and its mechanism without a cap.

    Calibration takes seconds, so a formula ranks the choices, corrected by the calibration nearest to each. The first
    in that ranking is calibrated, until it is one that has been.
    """
    choices = _of_all_recipes(law, budget, fixed)
    exact: dict[str, dict[tuple[int, int], Mechanism]] = {recipe.name: {} for recipe in law.recipes}

    @functools.cache
    def rough(recipe: Recipe, batch_size: int, steps: int) -> float:
        return _rough_ratio(privacy(law, recipe, budget, batch_size, steps), budget, law.origin.bands)

    @functools.cache
    def correction(recipe: Recipe, place: tuple[int, int]) -> float:
        return recipes.ratio_of(exact[recipe.name][place], law.origin.bands) / rough(recipe, *place)

    def rank(choice: Choice) -> tuple[float, float]:
        place = choice.batch_size, choice.steps
        ratio = rough(choice.recipe, *place)
        if known := exact[choice.recipe.name]:
            near = min(known, key=lambda other: math.dist(map(math.log, place), map(math.log, other)))
            ratio *= correction(choice.recipe, near)
        return choice.loss_at(ratio), choice.flops

    while True:
        first = min(choices, key=rank)
        place, known = (first.batch_size, first.steps), exact[first.recipe.name]
        if place in known:
            return first, known[place]
        known[place] = calibration.without_cap(privacy(law, first.recipe, budget, *place), budget.dataset_size)


def privacy(law: Law, recipe: Recipe, budget: Budget, batch_size: int, steps: int) -> PrivacyConfig:
    """The privacy settings of a run that spends the budget with this recipe."""
    return dataclasses.replace(
        _privacy(recipe, budget, law.origin.clip_norm, law.origin.bands), batch_size=batch_size, steps=steps
    )


@functools.lru_cache(64)
def _privacy(recipe: Recipe, budget: Budget, clip_norm: float, swept_bands: int) -> PrivacyConfig:
    swept = PrivacyConfig(
        epsilon=budget.epsilon,
        delta=budget.delta,
        batch_size=1,
        steps=1,
        clip_norm=clip_norm,
        bands=swept_bands,
        dataset_size=budget.dataset_size,
    )
    return recipe.applied(swept)


def _of_all_recipes(law: Law, budget: Budget, fixed: Fixed) -> list[Choice]:
    """A recipe that cannot make the run is passed over, unless none can."""
    names = [recipe.name for recipe in law.recipes]
    if fixed.recipe not in (None, *names):
        raise InputError(f"The law has no recipe {fixed.recipe!r}. Choose from: {', '.join(names)}.")
    choices: list[Choice] = []
    refusals = []
    for recipe in law.recipes:
        if fixed.recipe in (None, recipe.name):
            try:
                choices += _choices(law, recipe, budget, fixed)
            except InputError as refusal:
                refusals.append(refusal)
    if not choices:
        raise refusals[0]
    return choices


def _choices(law: Law, recipe: Recipe, budget: Budget, fixed: Fixed) -> Iterator[Choice]:
    """A ladder of widths, batch sizes and steps, as far as the compute reaches."""
    check_range("width", fixed.width, at_least=1, at_most=10**8)
    check_range("batch size", fixed.batch_size, at_least=1)
    check_range("steps", fixed.steps, at_least=1, at_most=10**8)
    asked = privacy(law, recipe, budget, 1, 1).bands
    fewest_bands = 1 if asked == "auto" else asked
    largest_batch = max(budget.dataset_size // fewest_bands, 1)
    ladder = _batch_sizes(law, fixed, largest_batch)
    fewest_steps = _fewest_steps(law, fixed, max(fewest_bands, recipe.applied(law.origin.optimizer).warmup_steps))
    family = law.origin.family.of(recipe)
    widths = [fixed.width] if fixed.width else _widths(law, family)

    def cost_of_a_unit(width: int) -> int:
        return _operations_per_sequence(family.at(width)) * law.origin.sequences_per_unit

    cheapest = cost_of_a_unit(widths[0]) * ladder[0] * fewest_steps
    if cheapest > budget.flops:
        raise InputError(
            f"The compute is {budget.flops:.3g} FLOPs, and the smallest run needs {cheapest:.3g}. Give more."
        )

    surface_at = functools.cache(law.surface.at)
    for width in widths:
        model, cost = family.at(width), cost_of_a_unit(width)
        if cost * ladder[0] * fewest_steps > budget.flops:
            return  # Every wider model costs more still.
        size = _parameters(law.origin.family.at(width))
        batch_sizes = set(ladder)
        if fixed.steps and not fixed.batch_size:  # Only the batch can then use up the compute.
            batch_sizes.add(min(int(budget.flops / (cost * fixed.steps)), largest_batch))
        for batch_size in sorted(batch_sizes):
            affordable = int(budget.flops / (cost * batch_size))
            if affordable < fewest_steps:
                break
            for steps in _step_counts(law, fixed, affordable):
                flops = cost * batch_size * steps
                curve = surface_at(size, steps * recipe.steps_factor)
                yield Choice(recipe, model, size, batch_size, steps, flops, curve)


def _batch_sizes(law: Law, fixed: Fixed, largest: int) -> list[int]:
    """In ascending order. They begin at the sweep's, since the law is blind to the sampling noise of a smaller one."""
    if (fixed.batch_size or 1) > largest:
        raise InputError(f"The data allows a batch of at most {largest:,}. Lower the batch size, or use more data.")
    if fixed.batch_size:
        return [fixed.batch_size]
    least = min(law.origin.batch_size, largest)
    count = 1 + math.ceil(_BATCHES_PER_DOUBLING * math.log2(largest / least))
    return sorted({round(size) for size in np.geomspace(least, largest, count)})


def _fewest_steps(law: Law, fixed: Fixed, fewest: int) -> int:
    """A run's bands and warm-up need the `fewest`. Unless the batch is fixed, it is not far shorter than the sweep."""
    if fixed.steps:
        return fixed.steps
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


def _widths(law: Law, family: Family) -> list[int]:
    """From the sweep's narrowest, about a fifth apart."""
    step = math.lcm(family.width_step, law.origin.family.width_step)
    ladder = np.exp(np.arange(math.log(family.widths[0]), math.log(_WIDEST * family.widths[-1]), math.log(1.2)))
    return sorted({max(round(width / step), 1) * step for width in (*family.widths, *ladder)})


@functools.cache
def _parameters(model: ModelConfig) -> int:
    return decoder.count_parameters(model)


@functools.cache
def _operations_per_sequence(model: ModelConfig) -> int:
    return decoder.operations_per_token(model) * model.sequence_length


def _rough_ratio(config: PrivacyConfig, budget: Budget, swept_bands: int) -> float:
    """From the central limit of composed draws, which errs low. It ranks plans, and no guarantee rests on it."""
    tail = -math.log(budget.delta)
    shift = math.sqrt(2) * (math.sqrt(tail + budget.epsilon) - math.sqrt(tail))
    most = min(config.most_bands, config.steps, budget.dataset_size // config.batch_size)
    counts, exponent = [most], 0.5
    if config.bands == "auto":
        counts, exponent = [2**power for power in range(most.bit_length())], _USUAL_EXPONENT
    about_steps = round(2 ** (round(2 * math.log2(config.steps)) / 2))  # So that few need working out.

    def noise(count: int) -> float:
        spread = config.batch_size * count / budget.dataset_size * math.sqrt(math.ceil(config.steps / count))
        return math.log1p((1.3 * shift / spread) ** 2) ** -0.5 * _left(count, exponent, about_steps, swept_bands)

    return min(map(noise, counts)) / config.batch_size


@functools.cache
def _left(count: int, exponent: float, steps: int, swept_bands: int) -> float:
    return recipes.noise_over_swept(bands.strategy(count, exponent), steps, swept_bands)
