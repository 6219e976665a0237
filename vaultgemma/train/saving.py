"""The train state as a checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from vaultgemma import checkpoint, hosts
from vaultgemma.data.sequences import Sequences
from vaultgemma.model.settings import ModelConfig
from vaultgemma.runs import RunFolder
from vaultgemma.train import inputs
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import State, abstract_state


def save(path: Path, ledger_entry: str, state: State, config: RunConfig, data: Sequences) -> checkpoint.Save:
    """Begin to save the state that a ledger entry paid for."""
    record = {
        "step": int(state.step),
        "ledger_entry": ledger_entry,
        "data_id": data.id,
        "tokenizer": data.tokenizer.identity,
        "model": dataclasses.asdict(config.model),
        "optimizer": config.optimizer.name,
    }
    return checkpoint.Save(path, _by_name(state), record)


def restore(folder: RunFolder, model: ModelConfig, optimizer: OptimizerConfig, mesh: jax.sharding.Mesh) -> State:
    """The newest whole checkpoint, laid out for this mesh."""
    abstract = abstract_state(model, optimizer, mesh)
    placements = {name: array.sharding for name, array in _by_name(abstract).items()}

    def load(path: Path) -> State:
        record = checkpoint.read_record(path)
        inputs.check_unchanged("model", ModelConfig(**record["model"]).architecture(), model.architecture())
        inputs.check_unchanged("optimizer", {"name": record["optimizer"]}, {"name": optimizer.name})
        arrays = checkpoint.restore(path, placements)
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
