"""The train state as a checkpoint."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import Records, RunFolder
from vaultgemma.errors import InputError
from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.storage import files
from vaultgemma.train import origin as origins
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.origin import Origin
from vaultgemma.train.settings import ResolvedConfig, check_unchanged
from vaultgemma.train.state import State, abstract_state, init_state

_log = logging.getLogger(__name__)
_MAY_BEGIN_LATE = ("average/", "optimizer/noise_variance")  # A resume may turn these on.


class Saver:
    """Writes a run's checkpoints in the background, one at a time, and retires old ones. Every host calls it alike."""

    def __init__(self, folder: RunFolder, config: ResolvedConfig, notes: dict[str, Any], *, keeps_best: bool) -> None:
        """Every checkpoint's record holds the `notes`."""
        self._folder, self._config, self._keeps_best = folder, config, keeps_best
        self._notes = notes | {"model": dataclasses.asdict(config.model), "optimizer": config.optimizer.name}
        # A change to any of these can move the held-out loss at once, and is no spike.
        scoring = {"loss_on": config.train.loss_on, "loss": config.train.loss, "average": config.optimizer.average}
        self._notes["scoring_digest"] = files.digest(scoring)[:16]
        if config.data.public is not None:
            self._notes["public"] = config.public.recipe()
        self._saving: checkpoint.Save | None = None
        self.draws = 0  # Behind this start's last checkpoint.
        self.followers: list[Callable[[Records], None]] = []  # The leader's get the records after each whole save.
        self._known: Records = {}  # Or each checkpoint would read the record of every milestone.

    def save(self, draws: int, ledger: Ledger, state: State, marks: dict[str, Any]) -> None:
        """Begin to save the state that the ledger's last entry has paid for. The `marks` go into its record."""
        record = self._record(ledger, state) | marks
        if hosts.is_leader():  # Each record hands it on, since the checkpoint of step 0 is soon deleted.
            record["loss_at_step_0"] = self.first_loss() if record["step"] else record.get("heldout_loss")
        self._saving = checkpoint.Save(self._folder.checkpoint(draws), _saved_arrays(state), record, self._prune)
        self.draws = draws

    def try_saving(self, ledger: Ledger, state: State) -> None:
        """Save a state that is paid for once more, and delete it. A full disk then fails before any new charge."""
        folder, trial = self._folder, self._folder.checkpoints / "trial"

        def clear() -> None:
            checkpoint.clear_unfinished(folder.checkpoints, through=folder.checkpoint(ledger.draws_spent).name)
            files.remove(trial)

        hosts.on_leader(clear)
        checkpoint.Save(trial, _saved_arrays(state), self._record(ledger, state)).wait()
        hosts.on_leader(clear)

    def records(self, newest: int | None = None) -> Records:
        records = self._folder.records(newest=newest, known=self._known)
        self._known = records if newest is None else self._known | records
        return records

    def last_sound(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is not in a loss spike, and its record."""
        for newest in (1, None):  # Training waits for this, and so seldom for the records of all the milestones.
            for path, record in self.records(newest).items():
                if not record.get("is_spiked"):
                    return path, record
        return None

    def first_loss(self) -> float | None:
        """The held-out loss at step 0, unless the text or the way of scoring has changed since."""
        newest = self.records(newest=1).values()
        return next((record.get("loss_at_step_0") for record in newest if self.is_scored_alike(record)), None)

    def is_scored_alike(self, record: dict[str, Any]) -> bool:
        """Whether that checkpoint has a held-out loss which can be compared with this start's."""
        names = ("heldout_id", "heldout_sequences", "scoring_digest")
        is_alike = all(record.get(name) == self._notes[name] for name in names)
        return is_alike and record.get("heldout_loss") is not None

    def check(self) -> None:
        """Raise now if the save in the background has failed, instead of training on until the next one."""
        if self._saving and self._saving.done():
            self.finish()

    def wait(self) -> None:
        """Return once the last checkpoint is whole."""
        # Not inside `together`: a host whose save failed would wait there for hosts that wait for its save.
        self.finish()
        hosts.anyone(False)

    def finish(self) -> None:
        """This host's part of `wait`."""
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def _prune(self) -> None:
        settings, records = self._config.train, self.records()
        spared = [path for path, record in records.items() if self.is_milestone(record)]
        spared += [path for path in self._folder.saved() if path not in records]  # Damaged, and perhaps milestones.
        if sound := self.last_sound():
            spared.append(sound[0])
        if self._keeps_best and (best := self._folder.best(records)):
            spared.append(best)
        set_aside = self._folder.rollbacks().set_aside
        checkpoint.prune(self._folder.checkpoints, settings.keep_checkpoints, spared, set_aside)
        for follower in self.followers:
            follower(records)

    def is_milestone(self, record: dict[str, Any]) -> bool:
        """One that was saved as a milestone stays one, whatever train.keep_every becomes."""
        return record.get("is_milestone") or self._config.train.is_milestone(record["step"])

    def _record(self, ledger: Ledger, state: State) -> dict[str, Any]:
        step = int(state.step)
        return self._notes | {
            "step": step,
            "is_milestone": self._config.train.is_milestone(step) or step == self._config.optimizer.cooled_at,
            "ledger_entry": ledger.head,  # Only the leader writes the record, so only its ledger need be current.
            "ledger_number": ledger.length - 1,
        }


def first_state(
    config: ResolvedConfig, folder: RunFolder, ledger: Ledger, origin: Origin, mesh: Mesh, at: Path | None = None
) -> State:
    """Where steps begin: `at` a checkpoint, or at the newest whole one, or with none at the starting weights."""
    model, optimizer = config.model, config.optimizer
    if not folder.saved():
        state = init_state(model, optimizer, mesh, config.train.seed, origins.weights(origin, config.train, mesh))
        if state.frozen:
            _save_frozen(folder, ledger, state.frozen)
        return state
    state = _restore(folder, ledger, model, optimizer, mesh, at)
    if not (shapes := abstract_state(model, optimizer, mesh).frozen):
        return state
    try:
        hosts.together(lambda: folder.check_frozen(ledger))
        frozen = checkpoint.restore(folder.frozen, {name: shape.sharding for name, shape in shapes.items()})
    except files.DamagedError as error:
        _log.warning("The frozen weights are damaged: %s. Reading train.init_from again.", error)
        _save_frozen(folder, ledger, frozen := lora.split(model, origins.weights(origin, config.train, mesh))[1])
    return state._replace(frozen=frozen)


def _save_frozen(folder: RunFolder, ledger: Ledger, frozen: decoder.Weights) -> None:
    """They depend on none of this run's data, so they need no charge."""
    hosts.on_leader(lambda: files.remove(folder.frozen))
    checkpoint.Save(folder.frozen, frozen, {"ledger_entry": ledger.first}).wait()


def _restore(
    folder: RunFolder, ledger: Ledger, model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh, at: Path | None
) -> State:
    abstract = abstract_state(model, optimizer, mesh)._replace(frozen={})
    placements = {name: array.sharding for name, array in by_name(abstract).items()}

    def load(path: Path) -> State:
        record = hosts.on_leader(lambda: _paid_record(folder, ledger, path))
        check_resumable(record, model, optimizer)
        if not optimizer.average and any(name.startswith("average/") for name in record["arrays"]):
            _log.warning("optimizer.average is 0, so this start ignores the saved average, and its next save drops it.")
        begun = {name for name in set(placements) - set(record["arrays"]) if name.startswith(_MAY_BEGIN_LATE)}
        arrays = checkpoint.restore(path, {name: placements[name] for name in placements if name not in begun})
        for name in sorted(begun):
            weight = arrays.get(name.replace("average/", "weights/", 1))
            arrays[name] = jnp.zeros((), device=placements[name]) if weight is None else jnp.copy(weight)
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in placements])

    if at is None:
        # A file server may not yet show the other hosts the rollback that the leader has just recorded.
        names = hosts.on_leader(lambda: [path.name for path in folder.saved()])
        among = [folder.checkpoints / name for name in names]
        return folder.load_newest(load, set_aside=hosts.is_leader(), among=among)
    try:
        return load(at)
    except files.DamagedError as error:
        raise InputError(f"The checkpoint {at} is damaged: {error}. Set train.resume_from to another step.") from None


def check_resumable(record: dict[str, Any], model: ModelConfig, optimizer: OptimizerConfig) -> None:
    """Refuse settings whose state is not the one that a checkpoint holds."""
    check_unchanged("model", ModelConfig(**record["model"]).architecture(), model.architecture())
    check_unchanged("optimizer", {"name": record["optimizer"]}, {"name": optimizer.name})
    if not any("/anchor/" in name for name in record["arrays"]):
        check_unchanged("optimizer", {"proximal": 0}, {"proximal": optimizer.proximal})


def _paid_record(folder: RunFolder, ledger: Ledger, path: Path) -> dict[str, Any]:
    record = checkpoint.read_record(path)
    folder.check_paid(ledger, path, record)
    return record


def _saved_arrays(state: State) -> dict[str, Any]:
    return by_name(state._replace(frozen={}))


def by_name(state: State | dict[str, Any]) -> dict[str, Any]:
    """Names such as optimizer/mu/embedding.table. They leave out how optax nests its states, which may change."""
    arrays = {}
    for path, array in jax.tree.leaves_with_path(state):
        parts = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        name = "/".join(part for part in parts if not part.isdecimal() and not part.startswith("inner_state"))
        if name in arrays:
            raise ValueError(f"Two arrays of the train state are both named {name}.")
        arrays[name] = array
    return arrays
