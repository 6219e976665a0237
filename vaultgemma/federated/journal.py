"""What a silo keeps about its rounds across a crash: the task that it has begun, and its last reply."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.federated.status import Stretch
from vaultgemma.federated.transport import messages as wire
from vaultgemma.storage import files

_log = logging.getLogger(__name__)


class Begun(NamedTuple):
    task: str  # Its digest.
    turn: int
    stretch: Stretch


class Stored(NamedTuple):
    task: str
    stretch: Stretch
    update: bytes
    residual: np.ndarray  # What compression has left out so far. Empty for nothing.
    cohort: dict[str, Any] | None = None  # Once the update is masked: the silo's key and a digest of the request.


class Journal:
    def __init__(self, folder: Path) -> None:
        self._begun_path, self._stored_path = folder / "task.bin", folder / "reply.bin"
        self.begun, self.stored = Begun("", 0, Stretch(0, 0, 0)), None
        if found := _read(self._begun_path):
            self.begun = Begun(found.header["task"], found.header["turn"], Stretch(*found.header["stretch"]))
        if found := _read(self._stored_path):
            header, end = found.header, found.header["length"]
            update, residual = bytes(found.payload[:end]), np.frombuffer(bytes(found.payload[end:]), "<f4")
            self.stored = Stored(header["task"], Stretch(*header["stretch"]), update, residual, header["cohort"])

    def begin(self, begun: Begun) -> None:
        files.write(self._begun_path, wire.pack("begun", **begun._asdict()), replace=True)
        self.begun = begun

    def store(self, stored: Stored) -> None:
        """In one file with the residual, so that no crash can send a part of an update twice, or never."""
        header = {"task": stored.task, "stretch": stored.stretch, "cohort": stored.cohort, "length": len(stored.update)}
        content = wire.pack("stored", stored.update + stored.residual.tobytes(), **header)
        files.write(self._stored_path, content, replace=True)
        self.stored = stored
        # Or the loss of that file would let the checkpoint yield this update again, for another cohort.
        self.begin(self.begun._replace(task=""))


def _read(path: Path) -> wire.Message | None:
    try:
        return wire.unpack(path.read_bytes())
    except FileNotFoundError:
        return None
    except wire.VersionError:
        raise InputError(f"{path} was written by a newer release. Upgrade vaultgemma.") from None
    except wire.ProtocolError:
        _log.warning("%s is damaged. If the server repeats its last request, that round is paid for again.", path)
        return None
