"""The mesh, its axis names, and the one table of partition specs."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma.errors import check_range

DATA = "data"  # Copies of the whole train state. Only this axis needs to cross slices.
FSDP = "fsdp"  # Splits the master weights, the noise and the optimizer's state. The step gathers the weights over it.
MODEL = "model"  # Splits every matrix during the step too. Devices along it work on the same rows.
ROWS = (DATA, FSDP)

# A batch is [microbatches, rows, ...]: each device takes its own rows of every microbatch.
BATCH = P(None, ROWS)

# Anything that is not listed is replicated. Block weights lead with a layer axis, which stays whole. FSDP leaves the
# last axis whole too, because noise fills it from blocks of eight.
_WEIGHTS: dict[str, tuple[tuple[str, ...], ...]] = {
    "embedding.table": ((MODEL, FSDP), ()),
    "head.table": ((MODEL, FSDP), ()),
    "blocks.attention.query.kernel": ((), (FSDP,), (MODEL,)),
    "blocks.attention.key.kernel": ((), (FSDP,), (MODEL,)),
    "blocks.attention.value.kernel": ((), (FSDP,), (MODEL,)),
    "blocks.attention.output.kernel": ((), (MODEL, FSDP), ()),
    "blocks.mlp.gate.kernel": ((), (FSDP,), (MODEL,)),
    "blocks.mlp.up.kernel": ((), (FSDP,), (MODEL,)),
    "blocks.mlp.down.kernel": ((), (MODEL, FSDP), ()),
}


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: int | Literal["auto"] = "auto"
    fsdp: int | Literal["auto"] = "auto"
    model: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            check_range(f"mesh.{name}", None if size == "auto" else size, at_least=1)


def make_mesh(devices: Sequence[Any] | None = None, shape: tuple[int, int, int] | None = None) -> Mesh:
    """Axes of the given sizes over the given devices. By default, FSDP over all of them."""
    devices = list(devices or jax.devices())
    data, fsdp, model = shape or (1, len(devices), 1)
    per_slice = slice_size(devices)
    fsdp_within = math.gcd(fsdp, per_slice // model)
    within = (per_slice // (fsdp_within * model), fsdp_within, model)
    if per_slice == len(devices):
        grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    else:
        across = (data // within[0], fsdp // fsdp_within, 1)
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, (DATA, FSDP, MODEL), axis_types=(AxisType.Auto,) * 3)


def slice_size(devices: Sequence[Any]) -> int:
    """How many of the devices share a fast interconnect: a TPU slice, or a host's GPUs."""
    return min(collections.Counter(getattr(device, "slice_index", 0) for device in devices).values())


def platform(mesh: Mesh) -> str:
    """Such as cpu, gpu or tpu."""
    return mesh.devices.flat[0].platform


def is_accelerator(mesh: Mesh) -> bool:
    return platform(mesh) != "cpu"


def placed(array: np.ndarray, placement: NamedSharding) -> jax.Array:
    """An array that every host holds, on the devices. Unlike `device_put`, this sends nothing between the hosts."""
    return jax.make_array_from_callback(array.shape, placement, array.__getitem__)


def lanes(mesh: Mesh) -> int:
    """How many devices, or groups of them along the model axis, each take rows of their own."""
    return mesh.shape[DATA] * mesh.shape[FSDP]


def shardings(tree: Any, mesh: Mesh, *, gathered: bool = False) -> Any:
    """Where each array of a tree lives, or with `gathered` where the step needs it.

    An array that is keyed by a weight's name is laid out like that weight.
    """

    def place(path: tuple[Any, ...], array: Any) -> NamedSharding:
        return NamedSharding(mesh, P(*_split_by(getattr(path[-1], "key", ""), array.shape, mesh, gathered)))

    return jax.tree.map_with_path(place, tree)


def add_lanes(sums: dict[str, jax.Array], mesh: Mesh) -> dict[str, jax.Array]:
    """Add up gradients that lead with an axis of lanes, into the layout of the master weights."""

    def add(name: str, by_lane: jax.Array) -> jax.Array:
        def placed(array: jax.Array, *leading: str, gathered: bool = False) -> jax.Array:
            spec = P(*leading, *_split_by(name, by_lane.shape[1:], mesh, gathered))
            return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

        # FSDP first, so that only a device's shard of the sum crosses the slow network between slices.
        grid = placed(by_lane.reshape(mesh.shape[DATA], -1, *by_lane.shape[1:]), DATA, FSDP, gathered=True)
        return placed(placed(grid.sum(1), DATA).sum(0))

    return {name: add(name, by_lane) for name, by_lane in sums.items()}


def batch_shape(units: int, microbatch_size: int, mesh: Mesh) -> tuple[int, int]:
    """The fewest microbatches that hold `units`, and their rows: up to `microbatch_size` in each lane."""
    rows = min(microbatch_size, -(-units // lanes(mesh))) * lanes(mesh)
    return -(-units // rows), rows


def lanes_by_host(mesh: Mesh) -> np.ndarray:
    """The lanes, ordered so that each host's come together."""
    return np.argsort([device.process_index for device in mesh.devices[:, :, 0].flat], kind="stable")


def _split_by(name: str, shape: tuple[int, ...], mesh: Mesh, gathered: bool) -> list[tuple[str, ...] | None]:
    def fitting(size: int, axes: tuple[str, ...]) -> tuple[str, ...] | None:
        axes = tuple(axis for axis in axes if not (gathered and axis == FSDP))
        while size % math.prod(mesh.shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes or None

    return [fitting(size, axes) for size, axes in zip(shape, _WEIGHTS.get(name, ()), strict=False)]
