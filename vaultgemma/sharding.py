"""The mesh, its axis name, and the one table of partition specs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DATA = "data"

# A batch is [microbatches, rows, ...]: each device takes its own rows of every microbatch.
BATCH = P(None, DATA)

# Master weights, noise and optimizer state. Anything that is not listed is replicated. Block weights lead with a
# layer axis, which stays whole, and so does the last axis, which noise fills from blocks of eight.
_WEIGHTS = {
    "embedding.table": P(DATA, None),
    "blocks.attention.query.kernel": P(None, DATA, None),
    "blocks.attention.key.kernel": P(None, DATA, None),
    "blocks.attention.value.kernel": P(None, DATA, None),
    "blocks.attention.output.kernel": P(None, DATA, None),
    "blocks.mlp.gate.kernel": P(None, DATA, None),
    "blocks.mlp.up.kernel": P(None, DATA, None),
    "blocks.mlp.down.kernel": P(None, DATA, None),
}


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """One data axis over the given devices, or over all of them."""
    return Mesh(np.array(devices or jax.devices()), (DATA,), axis_types=(AxisType.Auto,))


def platform(mesh: Mesh) -> str:
    """Such as cpu, gpu or tpu."""
    return mesh.devices.flat[0].platform


def shardings(tree: Any, mesh: Mesh) -> Any:
    """Where each array of a tree lives. An array that is keyed by a weight's name is laid out like that weight."""

    def place(path: tuple[Any, ...], array: Any) -> NamedSharding:
        spec = _WEIGHTS.get(getattr(path[-1], "key", ""), P())
        divides = all(size % mesh.shape[axis] == 0 for size, axis in zip(array.shape, spec, strict=False) if axis)
        return NamedSharding(mesh, spec if divides else P())

    return jax.tree.map_with_path(place, tree)


def batch_shape(units: int, microbatch_size: int, mesh: Mesh) -> tuple[int, int]:
    """The fewest microbatches that hold `units`, and their rows: up to `microbatch_size` on each device."""
    rows = min(microbatch_size, -(-units // mesh.size)) * mesh.size
    return -(-units // rows), rows
