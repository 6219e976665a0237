"""A grid of short runs on public text, at one small batch, with the noise scaled to each ratio."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vaultgemma.data import public, speeches
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.model import decoder
from vaultgemma.model.settings import with_unset, without_unset
from vaultgemma.runtime import signals
from vaultgemma.scaling import fitting, rates, recipes, trials
from vaultgemma.scaling.law import Law, Origin
from vaultgemma.scaling.recipes import Observation, Recipe
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.scaling.trials import Curve, Outcome, Results, Trial
from vaultgemma.storage import files
from vaultgemma.train import loop, steering, texts
from vaultgemma.train.preflight import Options
from vaultgemma.train.settings import RunConfig, check_unchanged

_log = logging.getLogger(__name__)
_VERSION = 2  # A sweep of version 1 tries every rate that is listed, and no other.
NOTICE = (
    "A sweep has no privacy guarantee, so its text must be public. Tuning on private text would spend privacy that no "
    "ledger counts, and the law and every plan made from it would reveal something of that text."
)


@dataclass(frozen=True, kw_only=True)
class Swept:
    law: str | None  # The file, once every run is done.
    plot: str | None
    runs: int  # Those done and those known to be needed. The search for rates may add some.
    runs_done: int
    warnings: list[str]
    notice: str = NOTICE


def sweep(
    config: SweepConfig,
    *,
    share: tuple[int, int] = (1, 1),
    devices: Sequence[Any] | None = None,
    stop: threading.Event | None = None,
) -> Swept:
    """Make the runs that are not done yet. Once all are done, fit the law and plot it.

    Args:
        share: With (K, N), tune only every N-th cell from the K-th, so that N machines can divide a sweep.
        devices: The JAX devices to train on, by default all.
        stop: An event that, once set, saves the current run and returns.
    """
    if not 1 <= share[0] <= share[1]:
        raise InputError(f"The share is {share[0]}/{share[1]}; write K/N, with K from 1 to N.")
    out = files.stored_path(config.run.dir or "")
    with signals.stop_requests(stop) as stop:
        config, data, record = _open(config, out)
        curves, results = trials.curves(config), Results(out, record["recipe"])

        def wanted(curve: Curve) -> list[Trial]:
            return _wanted(curve, curves, results, searches=record["version"] > 1)

        for curve in curves[share[0] - 1 :: share[1]]:
            while not stop.is_set() and (needed := wanted(curve)):
                _log.info("Cell %d of %d: %s.", curves.index(curve) + 1, len(curves), needed[0].name)
                settings = trials.run_config(config, needed[0], out, data.units)
                if outcome := _train(settings, needed[0], config.sweep.bands, devices, stop):
                    results.write(needed[0], outcome)

    outcomes = {curve: results.of(curve) for curve in curves}
    done, left = sum(map(len, outcomes.values())), sum(len(wanted(curve)) for curve in curves)
    if left:
        return Swept(law=None, plot=None, runs=done + left, runs_done=done, warnings=[])
    law = _fit(config, data, outcomes)
    path, picture = out / "law.json", out / "law.png"
    law.save(path)
    files.write(picture, fitting.plot(law), replace=True)
    return Swept(law=str(path), plot=str(picture), runs=done, runs_done=done, warnings=law.warnings)


def _wanted(curve: Curve, curves: list[Curve], results: Results, *, searches: bool) -> list[Trial]:
    """The runs that a curve is known to need. Its search begins at the best rate of the last one before it."""
    tried = trials.tried(curve, results.of(curve))
    if not searches:
        missing = [rate for rate in curve.rates if any(rate not in losses for losses in tried.values())]
        return [Trial(curve, rate, curve.steps[-1]) for rate in missing]
    first = curve.rates[(len(curve.rates) - 1) // 2]
    earlier = [each for each in curves[: curves.index(curve)] if each.recipe == curve.recipe]
    for other in reversed([] if any(tried.values()) else earlier):
        if losses := trials.tried(other, results.of(other))[other.steps[-1]]:
            first = rates.best(losses)
            break
    return [Trial(curve, *each) for each in rates.wanted(rates.ladder(curve.rates), first, tried).items()]


def _fit(config: SweepConfig, data: Sequences, outcomes: dict[Curve, dict[Trial, Outcome]]) -> Law:
    observations: dict[Recipe, list[Observation]] = {}
    for curve, found in outcomes.items():
        size = decoder.count_parameters(config.family.at(curve.width))
        ratio = curve.ratio or min(outcome.ratio or math.inf for outcome in found.values())
        for steps, losses in trials.tried(curve, found).items():
            seen = [
                Observation(size, ratio, steps, rate, None if math.isinf(loss) else loss)
                for rate, loss in losses.items()
            ]
            observations.setdefault(curve.recipe, []).extend(seen)
    origin = Origin(
        data=config.sweep.label or data.folder.name,
        unit=data.unit,
        units=data.units,
        sequences_per_unit=texts.row_shape(config.data, data)[0],
        batch_size=config.sweep.batch_size,
        clip_norm=config.sweep.clip_norm,
        bands=config.sweep.bands,
        loss_on=config.train.loss_on,
        family=config.family,
        optimizer=config.optimizer,
    )
    own = observations.pop(Recipe())
    others = [dataclasses.replace(recipe, observations=tuple(seen)) for recipe, seen in observations.items()]
    return fitting.fit(own, origin, others)


def _open(config: SweepConfig, out: Path) -> tuple[SweepConfig, Sequences, dict[str, Any]]:
    """The config with its real folders and vocabulary, the text, and the record of all that its runs must share."""
    if out.is_file() or set(files.entries(out)) - {"sweep.json", "text", "runs", "results", "law.json", "law.png"}:
        raise InputError(f"{out} holds files that are not a sweep's. Choose another run.dir.")
    steering.refuse_unsteered(config.train, config.optimizer)  # Or the recipe would hold the sweep to such a setting.
    shape = config.model.vocab_size, config.model.sequence_length
    names = config.data.train, config.data.heldout
    train, heldout = (speeches.folder(name, out / "text", *shape, all_public=True) for name in names)
    folders = dataclasses.replace(config.data, train=train, heldout=heldout)
    data, held = texts.open_data(folders, completions_only=config.train.loss_on == "completions")
    if not (out / "sweep.json").exists():  # A begun sweep is held to its text below.
        for key, text in (("data.train", data), ("data.heldout", held)):
            if text is not None:
                public.check_declared(key, text, "a sweep has no privacy guarantee")
    config = dataclasses.replace(config, data=folders, model=config.model.resolved(**texts.fixed_by(data)))
    grid = config.sweep
    # This refuses widths that do not all hold a whole number of heads.
    config.family.at(math.gcd(*grid.widths))
    if grid.batch_size * grid.bands > data.units:
        raise InputError(f"data.train has only {data.units:,} {data.unit}s. Lower sweep.batch_size or sweep.bands.")
    for curve in trials.curves(config):
        if curve.batch_size > data.units:
            raise InputError(
                f"data.train has only {data.units:,} {data.unit}s. Lower recipes.{curve.recipe.name}.batch_sizes."
            )
        trials.run_config(
            config, Trial(curve, curve.rates[0], curve.steps[-1]), out, data.units
        )  # Or it would be refused hours from now.

    sections: dict[str, dict[str, Any]] = {
        "data": {
            "train": data.fingerprint,
            "heldout": None if held is None else held.fingerprint,
            "unit": data.unit,
            "sequences_per_unit": texts.row_shape(folders, data)[0],
        },
        "model": config.model.architecture() | {"dtype": config.model.dtype, "z_loss": config.model.z_loss},
        "optimizer": {name: value for name, value in vars(config.optimizer).items() if name != "learning_rate"},
        "sweep": {name: getattr(grid, name) for name in ("batch_size", "clip_norm", "bands")},
        "train": {name: getattr(config.train, name) for name in ("seed", "loss_on", "loss", "heldout_sequences")},
    }
    with contextlib.suppress(FileExistsError):
        # Results carry its digest, and may be gathered from a folder that an earlier release began.
        stored = sections | {"model": without_unset(sections["model"])}
        files.write_sealed(out / "sweep.json", {"version": _VERSION, "recipe": stored})
    record = trials.read_sealed(out / "sweep.json", _VERSION)
    recipe = record["recipe"]
    if any(recipe["data"][part] != sections["data"][part] for part in ("train", "heldout", "unit")):
        raise InputError(f"The sweep in {out} began with other text. Name that text, or choose another run.dir.")
    for name, recorded in recipe.items():
        check_unchanged(name, with_unset(recorded) if name == "model" else recorded, sections[name])
    return config, data, record


def _train(
    config: RunConfig, trial: Trial, swept_bands: int, devices: Sequence[Any] | None, stop: threading.Event
) -> Outcome | None:
    """Nothing if it was stopped."""
    path = files.stored_path(config.run.dir or "")
    try:
        with loop.opened(config, Options(devices=devices, stop=stop, all_public=True)) as (run, paid, advance):
            # A crash can lose charged steps, and sweep.steps can gain a point that this run has passed.
            passed = {step for step in trial.steps if step <= paid.draws}
            usable = int(paid.state.step) == paid.draws and passed <= set(run.metrics.losses)
            if usable:
                for step in sorted(set(trial.steps) - passed):
                    paid = advance(paid, step - paid.draws)
                    if paid.draws < step:
                        return None
    except DivergedError:
        _log.warning("The run %s diverged.", trial.name)
    if not usable:
        files.remove(path)
        return _train(config, trial, swept_bands, devices, stop)
    losses = {str(step): run.metrics.losses.get(step) for step in trial.steps}
    return Outcome(losses, None if trial.curve.ratio else recipes.ratio_of(run.mechanism, swept_bands))
