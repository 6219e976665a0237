"""The server's state in its folder: the shared weights and their velocity, the round, and the roster."""

import hashlib
import logging
import secrets
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.federated.shared_model import SharedWeights
from vaultgemma.privacy.federation import ROUND, ROUND_VERSION
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_KEPT = 2
_ARRAYS = ("weights", "velocity")


class Store:
    """Each save is a numbered folder, which appears whole or not at all."""

    def __init__(
        self, folder: Path, layout: SharedWeights, identity: dict[str, Any], first: np.ndarray, **notes: Any
    ) -> None:
        """Resume, or begin at the weights `first`. A resume reads into that array. Each save records the `notes`."""
        self._notes = notes
        self.folder, self.layout, self._identity = folder, layout, identity
        self.weights, self.velocity = first, np.zeros(first.shape, first.dtype)  # Takes no memory until used.
        self.id, self.round, self.digest = secrets.token_hex(16), 0, ""
        self.roster: dict[str, Any] = {}
        self.history: list[dict[str, Any]] = []
        self.norm = 0.0  # Of the weights as saved.
        self.attempt = 0  # At this round's masked sum.
        self.dropouts: list[str] = []  # A name for each failure to mask in this round.
        saves = [name for name in files.entries(folder) if name.isdecimal()]
        self._number = int(saves[-1]) if saves else 0
        if not any(self._load(folder / name) for name in reversed(saves)):
            if saves:
                raise InputError(
                    f"{folder} holds no usable round. Restore it from a backup, or choose another run.dir."
                )
            self.save({})

    def save(self, roster: dict[str, Any]) -> None:
        partial = files.partial_name(self.folder / "round")
        for name in _ARRAYS:
            if name == "weights" or self.velocity.any():
                files.write(partial / name, getattr(self, name).data, replace=False)
        sums = {name: _sha256(getattr(self, name)) for name in files.entries(partial)}
        record = {"id": self.id, "round": self.round, "identity": self._identity, "history": self.history}
        record |= {"attempt": self.attempt, "dropouts": self.dropouts, **self._notes}
        files.write_sealed(partial / ROUND, {"version": ROUND_VERSION, **record, "roster": roster, "arrays": sums})
        self._number, self.roster, self.norm = self._number + 1, roster, float(np.linalg.norm(self.weights))
        self._path, self.digest = partial.rename(self.folder / f"{self._number:08d}"), sums["weights"]
        files.sync(self.folder)
        for name in files.all_entries(self.folder):
            if name.startswith(files.PARTIAL) or (name.isdecimal() and int(name) <= self._number - _KEPT):
                files.remove(self.folder / name)

    def open_weights(self) -> BinaryIO:
        """The file stays readable after later rounds have removed it, which a slow silo needs."""
        return (self._path / "weights").open("rb")

    def _load(self, path: Path) -> bool:
        try:
            record = files.read_sealed(path / ROUND, ROUND_VERSION)
            if changed := [name for name, value in record["identity"].items() if self._identity.get(name) != value]:
                raise InputError(
                    f"{', '.join(changed)} changed since this federation began. Restore the settings, or choose "
                    "another run.dir."
                )
            self.velocity = np.zeros(self.weights.shape, self.weights.dtype)
            for name, digest in record["arrays"].items():
                with (path / name).open("rb") as file:
                    file.readinto(getattr(self, name).data)
                if _sha256(getattr(self, name)) != digest:
                    raise files.DamagedError(f"{name} does not match its digest")
        except (files.DamagedError, FileNotFoundError) as error:
            _log.warning("The round in %s is damaged: %s. Trying the one before it.", path, error)
            return False
        self.id, self.round, self.history, self.roster = (record[key] for key in ("id", "round", "history", "roster"))
        self.attempt, self.dropouts = record.get("attempt", 0), record.get("dropouts", [])
        self._path, self.digest, self.norm = path, record["arrays"]["weights"], float(np.linalg.norm(self.weights))
        return True


def _sha256(array: np.ndarray) -> str:
    return hashlib.sha256(array.data).hexdigest()
