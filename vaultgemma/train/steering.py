"""Where a start begins and ends: `train.resume_from`, `optimizer.cool_down_from`, and the history of the settings.

All of it chooses among released weights or changes what is done with noisy gradients, so none of it bears on ε.
"""

import dataclasses
import json
from typing import Any, NamedTuple, Self

from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.checkpoints.rollbacks import Rollback
from vaultgemma.errors import InputError
from vaultgemma.model.settings import without_unset
from vaultgemma.storage import files
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import RunConfig, TrainConfig, check_unchanged

_SPIKE_KEYS = ("spike_rise", "spike_patience", "max_rollbacks")


class Course(NamedTuple):
    """What a start is going to do."""

    step: int  # Of the weights that it begins from.
    steps: int  # How many it will make, unless it is stopped.
    rollback: Rollback | None = None  # One that is asked for, and not yet made.
    notes: tuple[str, ...] = ()  # For the user, before anything is done.

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"rollback": dataclasses.asdict(self.rollback) if self.rollback else None}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        rollback = Rollback(**content["rollback"]) if content["rollback"] else None
        return cls(content["step"], content["steps"], rollback, tuple(content["notes"]))


def course(config: RunConfig, folder: RunFolder, charged: int) -> Course:
    """Raises for a request that this run cannot follow. It writes nothing."""
    budget, notes = config.privacy.steps, []
    step = next((record["step"] for record in folder.records(newest=2).values()), 0)
    rollback = None
    if config.train.resume_from is not None:
        if _has_rolled_back(config, folder, step, charged):
            notes.append(f"The run has gone back to step {config.train.resume_from:,} already, and does not again.")
        else:
            rollback = _asked_rollback(config, folder, step, charged)
            step = rollback.step
            notes.append(cost_of(rollback, budget))
    reach = step + budget - charged
    _check_cool_down(config, folder, step, reach)
    if (end := config.optimizer.cooled_at) is not None and step < end:
        notes.append(
            f"The learning rate cools down from step {config.optimizer.cool_down_from:,}, and the run ends at step "
            f"{min(end, reach):,}."
        )
    if (stop := config.train.stop_after) and stop < step < reach:
        notes.append(
            f"No step is made: train.stop_after={stop} names a step, and not a number of further ones, and the run is "
            f"at step {step:,}."
        )
    steps = max(min(reach, last_step(config)) - step, 0)
    if steps and not rollback:
        _check_not_given_up(config, folder, charged)
    return Course(step, steps, rollback, tuple(notes))


def last_step(config: RunConfig) -> int:
    """The step at which a start ends, if its budget lasts."""
    ends = (config.privacy.steps, config.train.stop_after, config.optimizer.cooled_at)
    return min(end for end in ends if end is not None)


def cost_of(rollback: Rollback, budget: int) -> str:
    left = budget - rollback.steps_charged
    return (
        f"Going back from step {rollback.from_step:,} to step {rollback.step:,}. The steps given up stay charged: "
        f"{left:,} of the {budget:,} are left, so the run can reach step {rollback.step + left:,}, at the same planned "
        "ε. Later checkpoints are set aside, and kept."
    )


def settings_digest(config: RunConfig) -> str:
    """Of what a user may change to get past a spike."""
    train = {name: value for name, value in vars(config.train).items() if name not in ("stop_after", "resume_from")}
    model = without_unset(vars(config.model))
    return files.digest({"model": model, "optimizer": vars(config.optimizer), "train": train})[:16]


def refuse_unsteered(train: TrainConfig, optimizer: OptimizerConfig) -> None:
    """For a silo, a sweep or an audit, which decide for themselves where their steps begin and end."""
    keys = ("resume_from", *_SPIKE_KEYS)
    changed = [f"train.{key}" for key in keys if getattr(train, key) != getattr(TrainConfig, key)]
    if optimizer.cool_down_from is not None:
        changed.append("optimizer.cool_down_from")
    if changed:
        raise InputError(f"{changed[0]} applies only to the command `train`. Leave it out.")


def note_changes(config: RunConfig, folder: RunFolder, step: int, charged: int) -> None:
    """Add a line to the history for the settings that differ from the last start's. The first line has them all."""
    before, now = _by_key(folder.last_config()), _by_key(json.loads(json.dumps(dataclasses.asdict(config))))
    lines = folder.settings.read_bytes() if folder.settings.exists() else b""
    if before and not lines:  # The run is older than its history, and the step at which it got these is not known.
        lines = _line(None, None, before)
    if changed := {key: value for key, value in now.items() if key not in before or before[key] != value}:
        files.write(folder.settings, lines + _line(step, charged, changed), replace=True)


def _line(step: int | None, charged: int | None, settings: dict[str, Any]) -> bytes:
    return (json.dumps({"step": step, "steps_charged": charged, "settings": settings}) + "\n").encode()


def _by_key(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, section in sections.items():
        keys |= {f"{name}.{key}": value for key, value in section.items()}
    return keys


def _has_rolled_back(config: RunConfig, folder: RunFolder, newest: int, charged: int) -> bool:
    """Whether this is a restart of the command that made the last rollback that was asked for."""
    asked = [made for made in folder.rollbacks().made if made.cause == "asked"]
    if not asked or asked[-1].step != config.train.resume_from:
        return False
    if asked[-1].steps_charged == charged:
        return True
    before = folder.last_config()
    if before and before.get("train", {}).get("resume_from") != config.train.resume_from:
        return False
    is_changed = any(getattr(config.optimizer, key, old) != old for key, old in before.get("optimizer", {}).items())
    if is_changed and newest != asked[-1].step:  # At that step, going on and going back again are the same.
        raise InputError(
            f"This run has gone back to step {asked[-1].step:,} before, with other optimizer settings. To go on from "
            f"step {newest:,}, leave out train.resume_from. To go back again, first run this command with "
            f"train.resume_from={newest} train.stop_after={newest}, which spends nothing."
        )
    return True


def _asked_rollback(config: RunConfig, folder: RunFolder, from_step: int, charged: int) -> Rollback:
    step = config.train.resume_from
    if not folder.saved():
        raise InputError(
            f"train.resume_from is {step}, but run.dir holds no checkpoint. To begin a new run from another's step, "
            "set train.init_from=RUN@STEP."
        )
    try:
        path = folder.at(str(step))
    except InputError as error:
        raise InputError(f"train.resume_from: {error}") from None
    if charged == config.privacy.steps:
        raise InputError(
            f"train.resume_from is {step}, but the budget is spent. To use those weights, or to begin a new run from "
            f"them, name them as {folder.path}@{step}."
        )
    return Rollback(
        cause="asked",
        from_step=from_step,
        step=checkpoint.read_record(path)["step"],
        checkpoint=path.name,
        steps_charged=charged,
        settings=settings_digest(config),
    )


def _check_cool_down(config: RunConfig, folder: RunFolder, step: int, reach: int) -> None:
    begin, end = config.optimizer.cool_down_from, config.optimizer.cooled_at
    if begin is None or end is None:
        return
    before = folder.last_config().get("optimizer", {})
    if begin == before.get("cool_down_from"):
        if step >= end:  # No step is left to use them.
            check_unchanged("optimizer", before, vars(config.optimizer), "leave out optimizer.cool_down_from to go on")
        return
    if begin < step:
        raise InputError(
            f"optimizer.cool_down_from is {begin}, and the run is at step {step} already. Set it to {step} or more, "
            "or go back with train.resume_from."
        )
    if begin >= reach:
        raise InputError(f"optimizer.cool_down_from is {begin}, but the budget ends at step {reach}. Lower it.")


def _check_not_given_up(config: RunConfig, folder: RunFolder, charged: int) -> None:
    """Or a launcher would restart a dead run until its budget was gone."""
    for last in folder.rollbacks().made[-1:]:
        if (last.cause, last.steps_charged, last.settings) == ("gave_up", charged, settings_digest(config)):
            raise InputError(
                f"With these settings, training went wrong after step {last.step:,} and stopped. Resume with a lower "
                "optimizer.learning_rate or, to try again as it was, a higher train.max_rollbacks."
            )
