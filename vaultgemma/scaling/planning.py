"""From a budget to a config that `train` accepts, with what the law predicts for it."""

import contextlib
import dataclasses
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

from vaultgemma import config as configs
from vaultgemma.errors import InputError, check_range
from vaultgemma.model import decoder
from vaultgemma.pod import topology
from vaultgemma.privacy import accounting, calibration
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.statement import format_epsilon
from vaultgemma.scaling import recipes, search
from vaultgemma.scaling.law import CONFIDENCE, Law
from vaultgemma.scaling.search import Budget
from vaultgemma.storage import files
from vaultgemma.train.settings import DataConfig, OutputConfig, RunConfig, TrainConfig

FAR = 4  # Times the sweep's range, in size, steps or ratio.
_MORE = 4  # A plan also shows what so many times the data, the compute or the epsilon would buy.


@dataclass(frozen=True, kw_only=True)
class Run:
    predicted_loss: float
    recipe: str
    width: int
    layers: int
    parameters: int
    batch_size: int
    steps: int
    noise_multiplier: float
    bands: int
    flops: float
    outside_sweep: dict[str, float]  # How many times too large, or under 1 too small, a quantity is for the sweep.
    extrapolates_far: bool


@dataclass(frozen=True, kw_only=True)
class Planned(Run):
    interval: tuple[float, float]
    learning_rate: float
    max_batch_size: int
    epsilon: float
    budget: Budget
    recipes: dict[str, Run]  # The best run with each recipe.
    more: dict[str, Run]  # The best run with four times the data, the compute or the epsilon.
    law: str  # Its text, recipe and range, in words.
    warnings: list[str]
    config: str  # YAML.
    path: str | None


def compute(
    *,
    flops: float | None = None,
    chips: int | None = None,
    hours: float | None = None,
    chip_flops: float | None = None,
    utilization: float = 0.4,
) -> float:
    """FLOPs, as they are or from chips and hours."""
    if flops is not None and (chips, hours, chip_flops) == (None, None, None):
        return flops
    if flops is not None or chips is None or hours is None:
        raise InputError("Give the compute either as --flops, or as --chips and --hours.")
    for name, value in (("--chips", chips), ("--hours", hours), ("--chip-flops", chip_flops)):
        check_range(name, value, above=0)
    check_range("--utilization", utilization, above=0, at_most=1)
    return chips * hours * 3600 * (chip_flops or topology.V6E.operations_per_second) * utilization


def plan(
    law: Law,
    budget: Budget,
    *,
    width: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    recipe: str | None = None,
    out: str | Path | None = None,
) -> Planned:
    """The run with the lowest predicted loss within the budget.

    Args:
        width: The model's width, if it is chosen already. So are `batch_size`, `steps` and the name of one of the
            law's recipes; the search finds the rest.
        out: A new file to write the run's config to.
    """
    path = None if out is None else files.stored_path(out)
    if path and path.exists():
        raise InputError(f"{out} exists. Choose another --out, or delete it.")
    if path:
        files.check_can_create(path, "--out")
    fixed, origin = search.Fixed(width, batch_size, steps, recipe), law.origin
    choice, _ = search.best(law, budget, fixed)
    privacy = search.privacy(law, choice.recipe, budget, choice.batch_size, choice.steps)
    mechanism = calibration.plan(privacy, budget.dataset_size)
    run = _run(law, choice, mechanism)
    place = choice.place(recipes.ratio_of(mechanism, origin.bands))
    low, high = law.interval(*place)

    rate = float(f"{choice.recipe.rate_factor * law.learning_rate(*place):.3g}")
    config = RunConfig(
        run=OutputConfig(dir="runs/planned"),
        data=DataConfig(sequences_per_unit=origin.sequences_per_unit),
        model=choice.model,
        privacy=privacy,
        optimizer=choice.recipe.applied(dataclasses.replace(origin.optimizer, learning_rate=rate)),
        train=TrainConfig(loss_on=origin.loss_on, checkpoint_every=max(run.steps // 10, 1)),  # type: ignore[arg-type]
    )
    text = f"# Planned for {budget.dataset_size:,} {origin.unit}s and {budget.flops:.3g} FLOPs. Give it data.train.\n"
    if run.extrapolates_far:
        text += "# FAR OUTSIDE the sweep behind its law: this is a guess.\n"
    text += configs.dump(config)
    larger = {
        "data": dataclasses.replace(budget, dataset_size=min(_MORE * budget.dataset_size, 2**50)),
        "compute": dataclasses.replace(budget, flops=min(_MORE * budget.flops, 1e40)),
        "epsilon": dataclasses.replace(budget, epsilon=min(_MORE * budget.epsilon, 1000)),
    }
    by_recipe = {run.recipe: run}
    for other in law.recipes if recipe is None else ():
        if other != choice.recipe:
            with contextlib.suppress(InputError):  # It cannot make such a run.
                by_recipe[other.name] = _run(law, *search.best(law, budget, fixed._replace(recipe=other.name)))
    planned = Planned(
        **vars(run),
        interval=(low * (1 - choice.recipe.misfit), high * (1 + choice.recipe.misfit)),
        learning_rate=rate,
        max_batch_size=mechanism.max_batch_size,
        epsilon=accounting.epsilon(mechanism),
        budget=budget,
        recipes=by_recipe,
        more={name: _run(law, *search.best(law, more, fixed)) for name, more in larger.items()},
        law=_label(law),
        warnings=[*_warnings(law, run, budget), *law.warnings],
        config=text,
        path=str(path) if path else None,
    )
    if path:
        files.write(path, text.encode(), replace=False)
    return planned


def _run(law: Law, choice: search.Choice, mechanism: Mechanism) -> Run:
    ratio = recipes.ratio_of(mechanism, law.origin.bands)
    place = choice.place(ratio)._asdict()
    outside = {}
    ranges = law.ranges | {"steps": (law.ranges["steps"][0], law.longest(choice.size))}
    for name, (low, high) in ranges.items():
        if place[name] < low:
            outside[name] = place[name] / low
        elif place[name] > high:
            outside[name] = place[name] / high
    return Run(
        predicted_loss=choice.loss_at(ratio),
        recipe=choice.recipe.name,
        width=choice.model.width,
        layers=choice.model.layers,
        parameters=decoder.count_parameters(choice.model),
        batch_size=choice.batch_size,
        steps=choice.steps,
        noise_multiplier=mechanism.phases[0].noise_multiplier,
        bands=mechanism.bands,
        flops=float(choice.flops),
        outside_sweep=outside,
        extrapolates_far=any(abs(math.log(factor)) > math.log(FAR) for factor in outside.values()),
    )


def _label(law: Law) -> str:
    origin, model = law.origin, law.origin.family.base
    noise = "independent noise" if origin.bands == 1 else f"{origin.bands} bands"
    sizes, steps, ratios = (law.ranges[name] for name in ("parameters", "steps", "ratio"))
    return (
        f"{origin.data} ({origin.units:,} {origin.unit}s, vocabulary {model.vocab_size:,}, sequences of "
        f"{model.sequence_length:,}), with {origin.optimizer.name} and {noise} at a batch of {origin.batch_size:,}: "
        f"{sizes[0]:,} to {sizes[1]:,} parameters, {steps[0]:,} to {steps[1]:,} steps, "
        f"ratios {ratios[0]:g} to {ratios[1]:g}"
    )


def _warnings(law: Law, run: Run, budget: Budget) -> list[str]:
    names = {"parameters": "The model's size", "steps": "The number of steps", "ratio": "The noise-batch ratio"}
    warnings = []
    if run.extrapolates_far:
        warnings.append(
            "THIS PLAN EXTRAPOLATES FAR FROM THE SWEEP. Its sizes, learning rate and loss are guesses, and the "
            "interval does not cover that. Run a sweep nearer to it, on public text like yours."
        )
    verb = "is" if run.recipe == recipes.BASE else "counts with this recipe as"
    for name, factor in run.outside_sweep.items():
        if factor > 1:
            warnings.append(f"{names[name]} {verb} {factor:,.1f} times over the sweep's highest.")
        else:
            warnings.append(f"{names[name]} {verb} {1 / factor:,.1f} times under the sweep's lowest.")
    if run.batch_size < law.origin.batch_size:
        warnings.append("The batch is smaller than the sweep's, so the loss will be higher than predicted.")
    if run.flops < budget.flops / 2:
        warnings.append(f"This plan uses {run.flops / budget.flops:.2%} of the compute.")
    return warnings


def in_words(planned: Planned) -> str:
    """A plan for a terminal. It begins with its config, unless that was written to a file."""
    budget, (low, high) = planned.budget, planned.interval
    banded, spent = f" in {planned.bands} bands" if planned.bands > 1 else "", format_epsilon(planned.epsilon)
    layers = "1 layer" if planned.layers == 1 else f"{planned.layers} layers"
    lines = [] if planned.path else [planned.config]
    lines += [
        f"ε = {budget.epsilon:g}, δ = {budget.delta:g}, {budget.dataset_size:,} units and {budget.flops:.3g} FLOPs:",
        f"  recipe          {planned.recipe}",
        f"  model           {layers} of width {planned.width:,}: {planned.parameters:,} parameters",
        f"  batch           {planned.batch_size:,}, capped at {planned.max_batch_size:,}, for {planned.steps:,} steps",
        f"  noise           multiplier {planned.noise_multiplier}{banded}, which spends ε = {spent}",
        f"  learning rate   {planned.learning_rate:g}",
        f"  predicted loss  {planned.predicted_loss:.3f} ({CONFIDENCE:.0%} interval {low:.3f} to {high:.3f})",
        "",
        f"  {'':20}{'loss':>8}{'parameters':>16}{'batch':>16}{'steps':>12}",
        _row("this plan", planned),
    ]
    lines += [_row(f"recipe {name}", run) for name, run in planned.recipes.items() if name != planned.recipe]
    lines += [_row(f"{_MORE} × {name}", run) for name, run in planned.more.items()]
    lines += ["", textwrap.fill(f"The law: {planned.law}. Its losses are those of that text.", 100)]
    lines += [textwrap.fill(f"Warning: {warning}", 100) for warning in planned.warnings]
    if planned.path:
        lines += ["", f"Next: vaultgemma train {planned.path} data.train=FOLDER data.heldout=FOLDER"]
    return "\n".join(lines)


def _row(name: str, run: Run) -> str:
    row = f"  {name:20}{run.predicted_loss:8.3f}{run.parameters:16,}{run.batch_size:16,}{run.steps:12,}"
    return f"{row}  FAR OUTSIDE THE SWEEP" if run.extrapolates_far else row
