"""The train state as a checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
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
        self._saving: checkpoint.Save | None = None

    def save(self, draws: int, ledger_entry: str, state: State, heldout_loss: float | None) -> None:
        """Begin to save the state that a ledger entry has paid for."""
        self._saving = self._begin(self._folder.checkpoint(draws), ledger_entry, state, heldout_loss)

    def try_saving(self, ledger: Ledger, state: State) -> None:
        """Save a state that is paid for once more, and delete it. A full disk then fails before any new charge."""
        folder, trial = self._folder, self._folder.checkpoints / "trial"

        def clear() -> None:
            checkpoint.clear_unfinished(folder.checkpoints, through=folder.checkpoint(ledger.draws_spent).name)
            files.remove(trial)

        hosts.on_leader(clear)
        self._begin(trial, ledger.head, state, None).wait()
        hosts.on_leader(clear)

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
            if hosts.is_leader():
                best = self._folder.best() if self._keeps_best else None
                checkpoint.prune(self._folder.checkpoints, self._config.train.keep_checkpoints, best)

    def _begin(self, path: Path, ledger_entry: str, state: State, heldout_loss: float | None) -> checkpoint.Save:
        record = {"step": int(state.step), "ledger_entry": ledger_entry, "heldout_loss": heldout_loss, **self._notes}
        return checkpoint.Save(path, _by_name(state._replace(frozen={})), record)


def first_state(config: ResolvedConfig, folder: RunFolder, ledger: Ledger, origin: Origin, mesh: Mesh) -> State:
    """Where this start begins: at the newest whole checkpoint, or with none at the starting weights."""
    model, optimizer = config.model, config.optimizer
    if not folder.saved():
        state = init_state(model, optimizer, mesh, config.train.seed, origins.weights(origin, config.train, mesh))
        if state.frozen:
            _save_frozen(folder, ledger, state.frozen)
        return state
    state = _restore(folder, model, optimizer, mesh)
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
    checkpoint.Save(folder.frozen, frozen, {"ledger_entry": ledger.digests[0]}).wait()


def _restore(folder: RunFolder, model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh) -> State:
    abstract = abstract_state(model, optimizer, mesh)._replace(frozen={})
    placements = {name: array.sharding for name, array in _by_name(abstract).items()}

    def load(path: Path) -> State:
        record = checkpoint.read_record(path)
        check_unchanged("model", ModelConfig(**record["model"]).architecture(), model.architecture())
        check_unchanged("optimizer", {"name": record["optimizer"]}, {"name": optimizer.name})
        if any("/anchor/" in name for name in set(placements) - set(record["arrays"])):
            check_unchanged("optimizer", {"proximal": 0}, {"proximal": optimizer.proximal})
        if not optimizer.average and any(name.startswith("average/") for name in record["arrays"]):
            _log.warning("optimizer.average is 0, so this start ignores the saved average, and its next save drops it.")
        begun = {name for name in set(placements) - set(record["arrays"]) if name.startswith(_MAY_BEGIN_LATE)}
        arrays = checkpoint.restore(path, {name: placements[name] for name in placements if name not in begun})
        for name in sorted(begun):
            weight = arrays.get(name.replace("average/", "weights/", 1))
            arrays[name] = jnp.zeros((), device=placements[name]) if weight is None else jnp.copy(weight)
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in placements])

    return folder.load_newest(load, set_aside=hosts.is_leader())


def _by_name(state: State) -> dict[str, Any]:
    """Names such as optimizer/mu/embedding.table. They leave out how optax nests its states, which may change."""
    arrays = {}
    for path, array in jax.tree.leaves_with_path(state):
        parts = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        name = "/".join(part for part in parts if not part.isdecimal() and not part.startswith("inner_state"))
        if name in arrays:
            raise ValueError(f"Two arrays of the train state are both named {name}.")
        arrays[name] = array
    return arrays
