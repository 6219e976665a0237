"""The server's state, and its numbered saves: the shared weights, the optimizer's state and the round.

There is a save for every round, so it is two plain files. A checkpoint takes longer than a small model's round.
"""

import dataclasses
import hashlib
import io
import json
import logging
import secrets
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from vaultgemma.checkpoints import checkpoint, federation
from vaultgemma.errors import InputError, RunError
from vaultgemma.federated import server_optimizer
from vaultgemma.federated.curve import Curve
from vaultgemma.federated.settings import ServerConfig
from vaultgemma.federated.shared_model import SharedModel, differences
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_KEPT = 2
_ARRAYS = "arrays.bin"


class ServerState:
    """All that a server needs in order to resume."""

    def __init__(self, folder: Path, model: SharedModel, config: ServerConfig) -> None:
        """Resume from the newest whole save in `folder`, whose weights then replace the model's, or make the first."""
        self.folder, self.shared, self._model = folder, model.shared, model
        self._identity = model.identity | {
            "train.seed": config.train.seed,
            "federation.optimizer": config.federation.optimizer,
        }
        self.id = secrets.token_hex(16)
        self.round = 0  # How many are done.
        self.attempt = 0  # At this round's masked sum.
        self.dropouts: list[str] = []  # A name for each failure to mask in this round.
        self.curve = Curve(folder.parent)
        self.last_row: dict[str, Any] = {}  # Of metrics.jsonl.
        self.rows_size = 0  # Its bytes, through that row.
        self.roster: dict[str, Any] = {}  # As last saved.
        self.weights = model.weights
        self.optimizer = server_optimizer.of(config.federation, model)
        self.digest, self.norm = "", 0.0  # Of the weights as last saved.
        self._weights_file: BinaryIO | None = None

        saves = checkpoint.finished(folder)
        self._number = int(saves[-1]) if saves else 0
        if not saves:
            self.save({})
        elif not any(self._load(folder / name) for name in reversed(saves)):
            raise InputError(f"{folder} holds no usable round. Restore it from a backup, or choose another run.dir.")

    def end_round(self, row: dict[str, Any], roster: dict[str, Any]) -> None:
        self.round += 1
        self.last_row = {"round": self.round} | row
        self.rows_size = self.curve.add([self.last_row], at=self.rows_size)
        self.save(roster)

    def save(self, roster: dict[str, Any]) -> None:
        record = {
            "version": federation.ROUND_VERSION,
            "id": self.id,
            "identity": self._identity,
            "start": dataclasses.asdict(self._model.start),
            "commits": self._model.commits,
            "heldout_id": self._model.heldout_id,
            "round": self.round,
            "attempt": self.attempt,
            "dropouts": self.dropouts,
            "last_row": self.last_row,
            "rows_size": self.rows_size,
            "roster": roster,
        }
        folder, fresh = self.folder / f"{self._number + 1:08d}", files.partial_name(self.folder / "save")
        files.remove(folder)  # What a kill left unfinished.
        for name in files.all_entries(self.folder):
            if name.startswith(files.PARTIAL):
                files.remove(self.folder / name)
        try:
            fresh.mkdir()
            record["arrays"] = _write_arrays(fresh / _ARRAYS, {"weights": self.weights} | self.optimizer.arrays())
            # Not indented, which takes Python ten times as long.
            files.write(fresh / federation.ROUND_FILE, json.dumps(files.seal(record)).encode(), replace=False)
            fresh.rename(folder)
            files.sync(self.folder)
        except OSError as error:
            raise RunError(
                f"The round {folder} could not be saved: {error.strerror}. Earlier rounds are intact. Check the free "
                "space, then run the same command to resume."
            ) from error
        self._number += 1
        self.roster = roster
        self._note_weights()
        for name in files.all_entries(self.folder):
            if name.isdecimal() and int(name) <= self._number - _KEPT:
                files.remove(self.folder / name)

    def weights_file(self) -> BinaryIO:
        """This round's weights as raw bytes. A slow silo still reads them after later rounds have changed the array."""
        if self._weights_file is None:
            self._weights_file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 (It lasts while it is used.)
            self._weights_file.write(self.weights.data)
            self._weights_file.flush()
        return self._weights_file

    def _note_weights(self) -> None:
        self.digest, self.norm = hashlib.sha256(self.weights.data).hexdigest(), float(np.linalg.norm(self.weights))
        self._weights_file = None

    def _load(self, save: Path) -> bool:
        try:
            record = federation.read_round(save)
            self._check_identity({"federation.optimizer": None} | record["identity"])
            if record["version"] < 3:
                arrays = {name: _read_raw_file(save / name, digest) for name, digest in record["arrays"].items()}
            elif record["version"] < 6:
                arrays = self._read_checkpoint(save)
            else:
                arrays = _read_arrays(save / _ARRAYS, record["arrays"])
        except (files.DamagedError, FileNotFoundError) as error:
            _log.warning("The round in %s is damaged: %s. Trying the one before it.", save, error)
            return False
        self.weights[:] = arrays.pop("weights")
        self.optimizer.restore(arrays)
        self.id, self.round, self.roster = record["id"], record["round"], record["roster"]
        self.attempt, self.dropouts = record.get("attempt", 0), record.get("dropouts", [])  # Version 1 may lack them.
        if record["version"] >= 6:
            self.last_row, self.rows_size = record["last_row"], record["rows_size"]
        elif rows := record["history"]:
            self.last_row, self.rows_size = rows[-1], self.curve.add(rows, at=0)
        self._note_weights()
        return True

    def _check_identity(self, recorded: dict[str, Any]) -> None:
        if changed := differences(recorded, self._identity):
            restore = "Restore the settings"
            if changed == ["federation.optimizer"]:
                restore = f"Resume with federation.optimizer={recorded['federation.optimizer'] or 'null'}"
            raise InputError(
                f"{', '.join(changed)} changed since this federation began. {restore}, or choose another run.dir."
            )

    def _read_checkpoint(self, save: Path) -> dict[str, np.ndarray]:
        """Versions 3 to 5. One array at a time, so that memory never holds a second copy of them all."""
        vectors = {"weights": self.weights, "velocity": np.zeros(self.weights.shape, self.weights.dtype)}
        placement = SingleDeviceSharding(jax.local_devices()[0])
        for name in checkpoint.read_record(save)["arrays"]:
            vector, _, part = name.partition("/")
            self.shared.named(vectors[vector])[part][...] = checkpoint.restore(save, {name: placement})[name]
        return vectors


def _write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """One after another, durably. Returns what `_read_arrays` needs."""
    forms = []
    with path.open("wb") as file:
        for name, array in arrays.items():
            file.write(content := np.ascontiguousarray(array).data)
            digest = hashlib.sha256(content).hexdigest()
            forms.append({"name": name, "dtype": array.dtype.str, "shape": array.shape, "sha256": digest})
    files.sync(path)
    return forms


def _read_arrays(path: Path, forms: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        return {
            form["name"]: _read_into(np.empty(form["shape"], form["dtype"]), file, form["name"], form["sha256"])
            for form in forms
        }


def _read_raw_file(path: Path, digest: str) -> np.ndarray:
    """Versions 1 and 2 have a file of float32 for each vector."""
    with path.open("rb") as file:
        return _read_into(np.empty(path.stat().st_size // 4, "<f4"), file, path.name, digest)


def _read_into(array: np.ndarray, file: io.BufferedReader, name: str, digest: str) -> np.ndarray:
    content = array.reshape(-1).data
    if file.readinto(content) != array.nbytes or hashlib.sha256(content).hexdigest() != digest:
        raise files.DamagedError(f"{name} does not match its digest")
    return array
