"""The server's state, and its saves: numbered checkpoints of the shared weights, their velocity and the round."""

import dataclasses
import hashlib
import logging
import secrets
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from vaultgemma.checkpoints import checkpoint, federation
from vaultgemma.errors import InputError
from vaultgemma.federated.shared_model import SharedModel, differences
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_KEPT = 2


class ServerState:
    """All that a server needs in order to resume."""

    def __init__(self, folder: Path, model: SharedModel, seed: int) -> None:
        """Resume from the newest whole save in `folder`, whose weights then replace the model's, or make the first."""
        self.folder, self.shared, self._model = folder, model.shared, model
        self._identity = model.identity | {"train.seed": seed}
        self.id = secrets.token_hex(16)
        self.round = 0  # How many are done.
        self.attempt = 0  # At this round's masked sum.
        self.dropouts: list[str] = []  # A name for each failure to mask in this round.
        self.history: list[dict[str, Any]] = []  # The lines of metrics.jsonl.
        self.roster: dict[str, Any] = {}  # As last saved.
        self.weights = model.weights
        self.velocity = np.zeros(self.weights.shape, self.weights.dtype)  # Unlike zeros_like, no memory until used.
        self.digest, self.norm = "", 0.0  # Of the weights as last saved.
        self._weights_file: BinaryIO | None = None

        saves = checkpoint.finished(folder)
        self._number = int(saves[-1]) if saves else 0
        if not saves:
            self.save({})
        elif not any(self._load(folder / name) for name in reversed(saves)):
            raise InputError(f"{folder} holds no usable round. Restore it from a backup, or choose another run.dir.")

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
            "history": self.history,
            "roster": roster,
        }
        arrays = self._views("weights")
        if self.velocity.any():
            arrays |= self._views("velocity")
        checkpoint.Save(self.folder / f"{self._number + 1:08d}", arrays, {federation.ROUND: record}).wait()
        self._number += 1
        self.roster = roster
        self._note_weights()
        for name in files.all_entries(self.folder):
            is_old = name.isdecimal() and int(name) <= self._number - _KEPT
            if is_old or name.startswith(files.PARTIAL):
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

    def _views(self, vector: str) -> dict[str, Any]:
        """The parts of "weights" or "velocity", under their names in a checkpoint."""
        return {f"{vector}/{name}": part for name, part in self.shared.named(getattr(self, vector)).items()}

    def _load(self, save: Path) -> bool:
        try:
            record = federation.read_round(save)
            changed = differences(record["identity"], self._identity)
            if changed:
                raise InputError(
                    f"{', '.join(changed)} changed since this federation began. Restore the settings, or choose "
                    "another run.dir."
                )
            self.velocity = np.zeros(self.weights.shape, self.weights.dtype)  # A damaged save may have filled it.
            if record["version"] < 3:
                self._read_raw_files(save, record["arrays"])
            else:
                self._read_checkpoint(save)
        except (files.DamagedError, FileNotFoundError) as error:
            _log.warning("The round in %s is damaged: %s. Trying the one before it.", save, error)
            return False
        self.id, self.round = record["id"], record["round"]
        self.history, self.roster = record["history"], record["roster"]
        self.attempt, self.dropouts = record.get("attempt", 0), record.get("dropouts", [])  # Version 1 may lack them.
        self._note_weights()
        return True

    def _read_checkpoint(self, save: Path) -> None:
        """One array at a time, so that memory never holds a second copy of them all."""
        views = self._views("weights") | self._views("velocity")
        placement = SingleDeviceSharding(jax.local_devices()[0])
        for name in checkpoint.read_record(save)["arrays"]:
            views[name][...] = checkpoint.restore(save, {name: placement})[name]

    def _read_raw_files(self, save: Path, digests: dict[str, str]) -> None:
        """Versions 1 and 2 have a file of float32 for each vector."""
        for name, digest in digests.items():
            vector = getattr(self, name)
            with (save / name).open("rb") as file:
                file.readinto(vector.data)
            if hashlib.sha256(vector.data).hexdigest() != digest:
                raise files.DamagedError(f"{name} does not match its digest")
