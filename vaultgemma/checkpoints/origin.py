"""What a run's exports keep of its starting weights, even once those are gone. No ε depends on it."""

import dataclasses
import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError
from vaultgemma.model.lora import Adapter, Base
from vaultgemma.model.pretrained import Packaging
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.storage import files

_RECORD, _ARRAYS = "origin.json", "origin.npz"
_PIECES = "tokenizer.model"
_VERSION = 1


class Origin(NamedTuple):
    packaging: Packaging
    adapter: Adapter  # That the run's own comes on top of. It has no weights unless the start was itself adapted.


def is_noted(folder: RunFolder) -> bool:
    return (folder.path / _RECORD).exists()


def note(folder: RunFolder, ledger: Ledger, origin: Origin) -> None:
    packaging, arrays, digest = dataclasses.asdict(origin.packaging), dict(origin.adapter.weights), None
    if pieces := packaging.pop("pieces"):
        arrays[_PIECES] = np.frombuffer(pieces, np.uint8)
    if arrays:
        np.savez(content := io.BytesIO(), **arrays)
        files.write(folder.path / _ARRAYS, content.getvalue(), replace=True)
        digest = hashlib.sha256(content.getvalue()).hexdigest()
    record = {"version": _VERSION, "ledger": ledger.first, "packaging": packaging, "arrays": digest}
    record |= {"base": dataclasses.asdict(origin.adapter.base), "alpha": origin.adapter.alpha}
    files.write_sealed(folder.path / _RECORD, record, replace=True)


def read(folder: RunFolder, ledger: Ledger | None) -> Origin | None:
    """None for a run from random weights, and for one that is older than these files."""
    if not is_noted(folder):
        return None
    try:
        record = files.read_sealed(folder.path / _RECORD, _VERSION)
        if ledger and record["ledger"] != ledger.first:
            raise files.DamagedError(f"{folder.path / _RECORD} is another run's")
        arrays = _read_arrays(folder.path / _ARRAYS, record["arrays"]) if record["arrays"] else {}
    except files.DamagedError as error:
        raise InputError(
            f"{error}. Restore it, or delete {_RECORD}: exports are then in float32, and lack the starting model's "
            "generation settings."
        ) from None
    pieces = arrays.pop(_PIECES).tobytes() if _PIECES in arrays else b""
    packaging = Packaging(**record["packaging"], pieces=pieces)
    return Origin(packaging, Adapter(arrays, record["alpha"], Base(**record["base"])))


def _read_arrays(path: Path, digest: str) -> dict[str, np.ndarray]:
    if not path.exists() or hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
        raise files.DamagedError(f"{path} is missing, or does not match its digest")
    return dict(np.load(io.BytesIO(content), allow_pickle=False))
