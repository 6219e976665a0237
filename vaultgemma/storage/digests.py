"""Digests of arrays that do not depend on how the arrays are sharded. All the hosts that hold them call these."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from vaultgemma.storage import files


def sha256(arrays: Mapping[str, jax.Array]) -> str:
    """One SHA-256 of names, dtypes, shapes and values."""
    return files.digest(with_sha256(arrays))


def with_sha256(arrays: Mapping[str, jax.Array]) -> dict[str, dict[str, Any]]:
    """Each array's dtype, shape and SHA-256, for which every host reads all its bytes."""
    return {name: _form(arrays[name]) | {"sha256": _sha256(arrays[name])} for name in sorted(arrays)}


def with_checksums(arrays: Mapping[str, jax.Array]) -> dict[str, dict[str, Any]]:
    """Each array's dtype, shape and 64-bit checksum, which the devices compute where the shards lie."""
    sums = jax.device_get(_checksums(dict(arrays)))
    return {name: _form(arrays[name]) | {"checksum": "{:08x}{:08x}".format(*sums[name])} for name in arrays}


def _form(array: jax.Array) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape)}


def _sha256(array: jax.Array) -> str:
    if isinstance(array, np.ndarray) or array.is_fully_addressable:
        return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).hexdigest()
    digest = hashlib.sha256()
    # A layer at a time: a large model's stacked matrices would not fit on one device.
    for layer in range(len(array)) if array.ndim == 3 else [...]:
        gathered = multihost_utils.process_allgather(array[layer], tiled=True)
        digest.update(np.ascontiguousarray(gathered).view(np.uint8).data)
    return digest.hexdigest()


@jax.jit
def _checksums(arrays: dict[str, jax.Array]) -> dict[str, list[jax.Array]]:
    def checksum(array: jax.Array) -> list[jax.Array]:
        bits = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
        for axis in range(array.ndim):
            stride = np.uint32(math.prod(array.shape[axis + 1 :]) * 0x9E3779B9 % 2**32)
            bits += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * stride
        # Each step is one-to-one, so a change to a single value always changes both sums.
        return [jnp.sum(mixed := _mix(bits)), jnp.sum(_mix(mixed))]

    return jax.tree.map(checksum, arrays)


def _mix(words: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)
