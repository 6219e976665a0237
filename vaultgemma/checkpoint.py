"""Save and restore a flat dict of arrays with a JSON record, checking every byte against a digest."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vaultgemma import files
from vaultgemma.errors import RunError

_VERSION = 1
_RECORD = "checkpoint.json"
_ARRAYS = "arrays"


def digest(arrays: Mapping[str, jax.Array]) -> str:
    """One SHA-256 of names, dtypes, shapes and values. It does not depend on how the arrays are sharded."""
    return files.digest({name: _describe(array) for name, array in arrays.items()})


def save(folder: Path, arrays: Mapping[str, jax.Array], record: dict[str, Any]) -> None:
    """Write a new checkpoint. The folder gets its name only once it is whole."""
    described = {name: _describe(array) for name, array in arrays.items()}
    try:
        with files.new_folder(folder.absolute()) as partial:
            with ocp.PyTreeCheckpointer() as checkpointer:
                checkpointer.save(partial / _ARRAYS, dict(arrays))
            files.write_sealed(partial / _RECORD, {"version": _VERSION, **record, "arrays": described})
    except Exception as error:  # Orbax passes on whatever its storage layer raised.
        raise RunError(
            f"The checkpoint {folder} could not be saved: {_first_line(error)}. Earlier checkpoints are intact, and "
            "charged steps stay spent. Check the free space, then run the same command to resume."
        ) from error


def read_record(folder: Path) -> dict[str, Any]:
    """The record that was saved, with each array's dtype, shape and digest under "arrays"."""
    return files.read_sealed(folder / _RECORD, _VERSION)


def restore(folder: Path, placements: Mapping[str, jax.sharding.Sharding]) -> dict[str, jax.Array]:
    """The named arrays, on any devices. Raises DamagedError unless each is exactly what was saved."""
    described = read_record(folder)["arrays"]
    target = {
        name: jax.ShapeDtypeStruct(tuple(described[name]["shape"]), described[name]["dtype"], sharding=placement)
        for name, placement in placements.items()
    }
    arguments = ocp.args.PyTreeRestore(
        target, restore_args=ocp.checkpoint_utils.construct_restore_args(target), partial_restore=True
    )
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore(folder.absolute() / _ARRAYS, args=arguments)
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise  # The machine's trouble must not get a good checkpoint set aside.
    except Exception as error:
        raise files.DamagedError(f"its arrays cannot be read ({_first_line(error)})") from error
    for name in placements:
        # Orbax itself restores a flipped bit without a word.
        if not isinstance(arrays[name], jax.Array) or _describe(arrays[name]) != described[name]:
            raise files.DamagedError(f"{name} does not match its digest")
    return arrays


def _describe(array: jax.Array) -> dict[str, Any]:
    content = np.ascontiguousarray(array).view(np.uint8).data
    return {"dtype": str(array.dtype), "shape": list(array.shape), "sha256": hashlib.sha256(content).hexdigest()}


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
