"""What a silo keeps about its rounds across a crash: the task that it has begun, and its last update.

The two files are packed like messages, with a version of their own.
"""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vaultgemma.errors import InputError
from vaultgemma.federated.transport import messages
from vaultgemma.federated.transport.messages import Count, Stretch
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Begun(messages.Message):
    kind: Literal["begun"] = "begun"
    version: int = _VERSION
    task: str  # Its digest. Empty once its update is stored.
    turn: Count
    stretch: Stretch


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """What an update was masked for."""

    key: str  # The silo's public key.
    asked: str  # A digest of the request.


@dataclass(frozen=True, kw_only=True)
class Stored(messages.Message):
    """The payload is the update and then the residual. In two files, a crash could send a part twice, or never."""

    kind: Literal["stored"] = "stored"
    version: int = _VERSION
    task: str
    stretch: Stretch
    cohort: Cohort | None  # None until the update is masked.
    length: Count  # Of the update, in bytes.

    @property
    def update(self) -> memoryview:
        return memoryview(self.payload)[: self.length]

    @property
    def residual(self) -> np.ndarray:
        """What compression has left out so far. Empty for nothing."""
        return np.frombuffer(self.payload, "<f4", offset=self.length)


class Journal:
    def __init__(self, folder: Path) -> None:
        self._begun_path, self._stored_path = folder / "task.bin", folder / "reply.bin"
        self.begun: Begun = _read(self._begun_path, Begun) or Begun(task="", turn=0, stretch=Stretch(0, 0, 0))
        self.stored: Stored | None = _read(self._stored_path, Stored)

    def begin(self, begun: Begun) -> None:
        files.write(self._begun_path, messages.pack(begun), replace=True)
        self.begun = begun

    def hold(self, task: str, stretch: Stretch, update: bytes) -> Stored:
        """As `store`, but in memory alone. Guarantee: no restart, and no copy of the folder, brings the update back."""
        self.stored = Stored(task=task, stretch=stretch, cohort=None, length=len(update), payload=update)
        return self.stored

    def store(
        self, task: str, stretch: Stretch, update: bytes, residual: np.ndarray, cohort: Cohort | None = None
    ) -> Stored:
        payload = update + residual.tobytes()
        stored = Stored(task=task, stretch=stretch, cohort=cohort, length=len(update), payload=payload)
        files.write(self._stored_path, messages.pack(stored), replace=True)
        self.stored = stored
        # Or the loss of that file would let the checkpoint yield this update again, for another cohort.
        self.begin(dataclasses.replace(self.begun, task=""))
        return stored


def _read(path: Path, kind: type[messages.Message]) -> Any:
    try:
        return messages.unpack(path.read_bytes(), kind, _VERSION)
    except FileNotFoundError:
        return None
    except messages.VersionError:
        raise InputError(f"{path} was written by a newer release. Upgrade vaultgemma.") from None
    except messages.ProtocolError:
        _log.warning("%s is damaged. If the server repeats its last request, that round is paid for again.", path)
        return None
