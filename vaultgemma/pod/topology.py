"""TPU v6e slices as the compiler sees them, and the chip's published limits."""

import importlib.util
import os
from typing import Any

from jax.experimental import topologies

from vaultgemma.errors import InputError, check_range

OPERATIONS_PER_SECOND = 918e12  # In bfloat16.
HBM_BYTES = int(31.25 * 2**30)  # Of 32 GiB, what the compiler lets a program use.
HBM_BYTES_PER_SECOND = 1638e9
ICI_BYTES_PER_SECOND = 400e9  # Outwards from a chip, over all four links.
DCN_BYTES_PER_SECOND = 12.5e9  # Between slices: an assumed 100 Gbit/s for each chip.

_GRIDS = {"v6e-1": "1x1", "v6e-4": "2x2", "v6e-8": "2x4", "v6e-16": "4x4", "v6e-32": "4x8"}
_GRIDS |= {"v6e-64": "8x8", "v6e-128": "8x16", "v6e-256": "16x16"}
_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",  # Or the library asks the cloud's metadata service for the rest.
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def devices(topology: str, slices: int) -> list[Any]:
    """Devices that can be compiled for, and cannot run anything."""
    if topology not in _GRIDS:
        raise InputError(f"--topology is {topology!r}; choose one of {', '.join(_GRIDS)}.")
    check_range("--slices", slices, at_least=1, at_most=256)
    if not importlib.util.find_spec("libtpu"):
        raise InputError("The TPU compiler is not installed. Install the `tpu` extra: `tools/run --extra tpu` does.")
    os.environ.update({name: value for name, value in _ENVIRONMENT.items() if name not in os.environ})
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"v6e:{_GRIDS[topology]}",
        chip_config_name="default",
        chips_per_host_bounds=(1, 1, 1) if topology == "v6e-1" else (2, 2, 1),
        num_slices=slices,
    ).devices
