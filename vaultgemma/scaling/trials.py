"""A sweep's runs: what each is, its config, and the file that keeps its losses."""

import dataclasses
import itertools
import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from vaultgemma.errors import InputError
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.scaling import rates
from vaultgemma.scaling.recipes import Recipe
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.storage import files
from vaultgemma.train.settings import DebugConfig, OutputConfig, RunConfig
from vaultgemma.train.stand_ins import stand_in_mechanism

_VERSION = 1


class Curve(NamedTuple):
    """Runs that differ only in their learning rate, and in how far they go."""

    name: str
    width: int
    batch_size: int
    steps: tuple[int, ...]  # At which the loss is taken.
    rates: tuple[float, ...]  # As they were listed.
    ratio: float | None = None  # Of the grid. A recipe's runs are calibrated to an epsilon instead.
    epsilon: float | None = None
    recipe: Recipe = Recipe()


class Trial(NamedTuple):
    curve: Curve
    learning_rate: float
    last_step: int

    @property
    def name(self) -> str:
        return f"{self.curve.name}-rate{self.learning_rate!r}-steps{self.last_step}"

    @property
    def steps(self) -> list[int]:
        return [step for step in self.curve.steps if step <= self.last_step]


class Outcome(NamedTuple):
    losses: dict[str, float | None]  # By step, and None from where the run diverged.
    ratio: float | None = None  # Of a recipe's run.


def curves(config: SweepConfig) -> list[Curve]:
    """Without a decay a run does not depend on its length, so one run serves for all the lengths."""
    grid, family, found = config.sweep, config.family, []
    for width in grid.widths:
        steps, batch_sizes = grid.steps, dict.fromkeys(grid.ratios, grid.batch_size)
        if grid.large_from and width >= grid.large_from:
            steps = grid.large_steps or steps
            batch_sizes.update(zip(grid.ratios, grid.large_batch_sizes, strict=False))
        lengths = [steps] if config.optimizer.decay == "none" else [(each,) for each in steps]
        for length, (ratio, batch_size) in itertools.product(lengths, batch_sizes.items()):
            batch = "" if batch_size == grid.batch_size else f"-batch{batch_size}"
            name = f"{family.at(width).layers}x{width}{batch}-ratio{ratio!r}"
            found.append(Curve(name, width, batch_size, length, grid.learning_rates, ratio))
    for name, asked in config.recipes.items():
        recipe, listed = Recipe(name=name, settings=asked.settings), asked.learning_rates or grid.learning_rates
        # With this in their names, the runs of a recipe that was changed are made anew.
        mark = zlib.crc32(json.dumps([sorted(asked.settings), asked.epsilon]).encode())
        for width, batch_size, last in zip(asked.widths, asked.batch_sizes, asked.steps, strict=True):
            shape = f"{name}-{mark:08x}-width{width}-batch{batch_size}"
            found.append(Curve(shape, width, batch_size, (last,), listed, epsilon=asked.epsilon, recipe=recipe))
    return found


def run_config(config: SweepConfig, trial: Trial, out: Path, units: int) -> RunConfig:
    grid, curve = config.sweep, trial.curve
    noise: dict[str, Any] = {"epsilon": curve.epsilon}
    if curve.ratio is not None:
        cap = stand_in_mechanism(curve.batch_size, None).max_batch_size
        noise = {"noise_multiplier": curve.ratio * curve.batch_size, "max_batch_size": cap, "delta": 0.5 / units}
    privacy = PrivacyConfig(
        batch_size=curve.batch_size, steps=trial.last_step, clip_norm=grid.clip_norm, bands=grid.bands, **noise
    )
    # Learning rates meet the same weights, samples and noise, so that their curve is smooth. Cells do not, so that
    # the bootstrap sees how much a seed matters.
    seed = zlib.crc32(f"{config.train.seed} {curve.width} {curve.ratio!r}".encode())
    return RunConfig(
        run=OutputConfig(dir=str(out / "runs" / trial.name)),
        data=config.data,
        model=config.family.of(curve.recipe).at(curve.width),
        privacy=curve.recipe.applied(privacy),
        optimizer=curve.recipe.applied(dataclasses.replace(config.optimizer, learning_rate=trial.learning_rate)),
        train=dataclasses.replace(config.train, seed=seed),
        debug=DebugConfig(seed=seed),
        mesh=config.mesh,
    )


class Results:
    """The folder of the runs that are done. Other machines may be adding to it."""

    def __init__(self, out: Path, shared: dict[str, Any]) -> None:
        """`shared` is all that the sweep's runs must have in common."""
        self._folder, self._digest = out / "results", files.digest(shared)

    def write(self, trial: Trial, outcome: Outcome) -> None:
        record = {"version": _VERSION, "recipe": self._digest, **outcome._asdict()}
        files.write(self._folder / f"{trial.name}.json", json.dumps(files.seal(record)).encode(), replace=True)

    def of(self, curve: Curve) -> dict[Trial, Outcome]:
        present, found = set(files.entries(self._folder)), {}
        for rate, last_step in itertools.product(rates.ladder(curve.rates), curve.steps):
            trial = Trial(curve, rate, last_step)
            if (name := f"{trial.name}.json") not in present:
                continue
            record = read_sealed(self._folder / name, _VERSION)
            if record["recipe"] != self._digest:
                raise InputError(
                    f"{self._folder / name} comes from a sweep with other text or settings. Move it out of that folder."
                )
            found[trial] = Outcome(record["losses"], record.get("ratio"))
        return found


def tried(curve: Curve, outcomes: dict[Trial, Outcome]) -> rates.Tried:
    losses: rates.Tried = {step: {} for step in curve.steps}
    for trial, outcome in outcomes.items():
        for step in trial.steps:
            if str(step) in outcome.losses:  # The list of steps may have gained a point since.
                losses[step][trial.learning_rate] = outcome.losses[str(step)] or math.inf
    return losses


def read_sealed(path: Path, version: int) -> dict[str, Any]:
    try:
        return files.read_sealed(path, version)
    except files.DamagedError as error:
        raise InputError(f"{error}. Delete it, and run the sweep again to have it made anew.") from None
