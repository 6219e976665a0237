"""The mesh, its axis names, and where each weight lies on it."""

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
from vaultgemma.runtime.declarations import Declaration, Declarations

DATA = "data"  # Copies of the whole train state. Only this axis needs to cross slices.
FSDP = "fsdp"  # Splits the master weights, the noise and the optimizer's state. The step gathers the weights over it.
MODEL = "model"  # Splits every matrix during the step too. Devices along it work on the same rows.
ROWS = (DATA, FSDP)

# A batch is [microbatches, rows, ...]: each device takes its own rows of every microbatch.
BATCH = P(None, ROWS)

# MODEL splits these axes. A block's matrices come in pairs with one of them in between, so a pair needs only one sum.
_SPLIT_BY_MODEL = ("vocabulary", "heads", "kv_heads", "mlp")


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: int | Literal["auto"] = "auto"
    fsdp: int | Literal["auto"] = "auto"
    model: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            check_range(f"mesh.{name}", None if size == "auto" else size, at_least=1)


def make_mesh(devices: Sequence[Any] | None = None, shape: tuple[int, int, int] | None = None) -> Mesh:
    """A mesh whose `shape` is the sizes of (data, fsdp, model). By default, FSDP over all the devices."""
    devices = list(devices or jax.devices())
    data, fsdp, model = shape or (1, len(devices), 1)
    per_slice = slice_size(devices)
    # The model axis needs the fastest links, so it lies within a slice. FSDP takes what is left of one, and then data.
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


def placed(array: np.ndarray, placement: jax.sharding.Sharding) -> jax.Array:
    """An array that every host holds, on the devices. Unlike `device_put`, this sends nothing between the hosts."""
    return jax.make_array_from_callback(array.shape, placement, array.__getitem__)


def own_rows(rows: int, mesh: Mesh) -> np.ndarray:
    """Which of a microbatch's rows lie on this host's devices, in ascending order."""
    parts = NamedSharding(mesh, P(ROWS)).addressable_devices_indices_map((rows,))
    return np.unique([np.arange(rows)[part] for part in parts.values()])


def lanes(mesh: Mesh) -> int:
    """How many devices, or groups of them along the model axis, each take rows of their own."""
    return mesh.shape[DATA] * mesh.shape[FSDP]


def shardings(tree: Any, declared: Declarations, mesh: Mesh, *, gathered: bool = False) -> Any:
    """Where each array of a tree lives, or with `gathered` where the step needs it.

    An array whose key is among the `declared` weights is laid out like that weight, as Adam's moments are. Every device
    has a copy of any other.
    """

    def place(path: tuple[Any, ...], array: Any) -> NamedSharding:
        declaration = declared.get(getattr(path[-1], "key", ""))
        return NamedSharding(mesh, _spec(declaration, array.shape, mesh, gathered=gathered))

    return jax.tree.map_with_path(place, tree)


def add_lanes(sums: dict[str, jax.Array], declared: Declarations, mesh: Mesh) -> dict[str, jax.Array]:
    """Add up gradients that lead with an axis of lanes, into the layout of the master weights."""

    def laid_out(array: jax.Array, *spec: Any) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, P(*spec)))

    totals = {}
    for name, by_lane in sums.items():
        shape = by_lane.shape[1:]
        gathered = _spec(declared.get(name), shape, mesh, gathered=True)
        master = _spec(declared.get(name), shape, mesh, gathered=False)
        grid = laid_out(by_lane.reshape(mesh.shape[DATA], -1, *shape), DATA, FSDP, *gathered)
        # FSDP first, so that only a device's shard of the sum crosses the slow network between slices.
        by_copy = laid_out(grid.sum(1), DATA, *master)
        totals[name] = laid_out(by_copy.sum(0), *master)
    return totals


def batch_shape(units: int, microbatch_size: int, mesh: Mesh) -> tuple[int, int]:
    """The fewest microbatches that hold `units`, and their rows: up to `microbatch_size` in each lane."""
    rows_in_a_lane = min(microbatch_size, math.ceil(units / lanes(mesh)))
    rows = rows_in_a_lane * lanes(mesh)
    return -(-units // rows), rows


def lanes_by_host(mesh: Mesh) -> np.ndarray:
    """The lanes, ordered so that each host's come together."""
    return np.argsort([device.process_index for device in mesh.devices[:, :, 0].flat], kind="stable")


def _spec(declaration: Declaration | None, shape: tuple[int, ...], mesh: Mesh, *, gathered: bool) -> P:
    """The mesh axes that split each axis of a weight. Adapters are small, and stay whole."""
    if declaration is None or declaration.is_adapter:
        return P()
    wanted = [[MODEL] if axis in _SPLIT_BY_MODEL else [] for axis in declaration.axes]
    if declaration.is_vector and not any(wanted):
        return P()
    if not declaration.is_vector and not gathered:
        # The rows, because noise fills the last axis from blocks of eight.
        wanted[-2].append(FSDP)

    spec = []
    for size, mesh_axes in zip(shape, wanted, strict=True):
        while size % math.prod(mesh.shape[axis] for axis in mesh_axes):
            mesh_axes.pop()
        spec.append(tuple(mesh_axes) or None)
    return P(*spec)
