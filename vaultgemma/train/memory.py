"""What fits on a device: the state, the bands of `privacy.bands: auto`, and by the compiler's figure a microbatch."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from vaultgemma import hosts
from vaultgemma.data import example
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.schemes import History
from vaultgemma.privacy.settings import MOST_BANDS
from vaultgemma.runtime import sharding
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import ResolvedConfig
from vaultgemma.train.shapes import ENOUGH_TOKENS
from vaultgemma.train.state import State, abstract_history, abstract_state
from vaultgemma.train.step import Loss, make_step

_log = logging.getLogger(__name__)
_AUTO_SHARE = 0.85  # The rest is for batches read ahead, the held-out loss and fragmentation.
_HISTORY_SHARE = 1 / 3  # Of the free memory. The rest is for a larger microbatch, and for the estimate's error.
FIX = (
    "Lower train.microbatch_size (for documents or users, data.sequences_per_unit too), set model.remat=true and "
    "model.dtype=bfloat16, raise mesh.model, or in a new run lower privacy.bands."
)


class DoesNotFitError(InputError):
    """The settings need more memory than a device has."""

    def __init__(self, message: str, microbatch_size: int = 1, needed: int | None = None) -> None:
        super().__init__(message)
        self.microbatch_size, self.needed = microbatch_size, needed


def available(mesh: Mesh) -> int:
    """Bytes on each device. CPU devices share the host's memory."""
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(mesh.local_devices)


def peak(compiled: Any) -> int:
    """Bytes on each device while a compiled step runs: the state, the batch and the temporaries."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


def check_state_fits(model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh, room: int | None = None) -> None:
    """Refuse, without compiling, a model whose state and one gradient sum cannot fit a device, or its `room`."""
    room = room or available(mesh)
    if (needed := _least_bytes(abstract_state(model, optimizer, mesh), mesh)) > room:
        raise DoesNotFitError(
            f"This model needs over {needed / 2**30:,.1f} GiB on each device, which has "
            f"{room / 2**30:,.1f}. Raise mesh.model, or lower model.layers, model.width or model.mlp_width."
        )


def most_bands(config: ResolvedConfig, row: tuple[int, int], mesh: Mesh, room: int | None = None) -> int:
    """As many as have room for their noise history beside the step, on a device or in its `room`.

    The ledger fixes the bands before the step is compiled, so the step's needs are estimated.
    """
    model, asked = config.model, config.train.microbatch_size
    state, parts = abstract_state(model, config.optimizer, mesh), mesh.shape[sharding.MODEL]
    value_bytes, tokens = jnp.dtype(model.dtype).itemsize, math.prod(row)
    trained, frozen = (sum(weight.size for weight in part.values()) // parts for part in (state.weights, state.frozen))

    of_a_layer = tokens * decoder.activations_per_token(model, parts)
    activations = of_a_layer + tokens * model.width * model.layers if model.remat else of_a_layer * model.layers
    logits = min(tokens * model.vocab_size // parts, model.max_logits)
    of_a_row = value_bytes * max(trained, activations) + 4 * logits  # Its gradient grows as its activations are freed.
    step = _least_bytes(state, mesh) + value_bytes * (trained + frozen) + of_a_row * (1 if asked == "auto" else asked)

    free = max(_AUTO_SHARE * (room or available(mesh)) - step, 0)
    return min(1 + int(_HISTORY_SHARE * free / _bytes_on_a_device(state.weights)), MOST_BANDS)


def _least_bytes(state: State, mesh: Mesh) -> int:
    """Of the state and one gradient sum, on each device."""
    trained = sum(weight.size for weight in state.weights.values())
    return _bytes_on_a_device(state) + 4 * (trained // mesh.shape[sharding.MODEL])


def _bytes_on_a_device(arrays: Any) -> int:
    return 4 * sum(math.prod(array.sharding.shard_shape(array.shape)) for array in jax.tree.leaves(arrays))


def largest_microbatch(requested: int | str, tokens_per_row: int, mesh: Mesh) -> int:
    """The size that was asked for; for "auto", the largest that is of any use."""
    if isinstance(requested, int):
        return requested
    return max(ENOUGH_TOKENS.get(sharding.platform(mesh), 0) // tokens_per_row, 1)


def compile_for_run(
    config: ResolvedConfig, mechanism: Mechanism, row: tuple[int, int], mesh: Mesh, loss: Loss | None, steady: bool
) -> tuple[int, Any]:
    """The microbatch size and the compiled step of a job, on which all its hosts agree."""
    room = hosts.on_leader(lambda: available(mesh))
    _log.info("Compiling the step.")
    size, step = fit_run(config, mechanism, row, mesh, room, loss, steady)
    _log.info("Microbatches of %d need %.3g GiB on each device.", size, peak(step) / 2**30)
    return size, step


def fit_run(
    config: ResolvedConfig,
    mechanism: Mechanism,
    row: tuple[int, int],
    mesh: Mesh,
    room: int,
    loss: Loss | None = None,
    steady: bool = False,
    options: dict[str, Any] | None = None,
) -> tuple[int, Any]:
    """`fit` for a run's own step. A compiled step refuses other shapes, so it is compiled once."""
    model, optimizer, raw = config.model, config.optimizer, config.debug.raw_metrics or config.debug.nan_check
    step = make_step(
        model, optimizer, mechanism, mesh, method=config.train.clipping, raw_statistics=raw, loss=loss, steady=steady
    )
    state, history = abstract_state(model, optimizer, mesh), abstract_history(model, mechanism, mesh)
    return fit(step, state, mechanism.max_batch_size, row, config.train.microbatch_size, mesh, room, history, options)


def fit(
    step: Any,
    state: State,
    units: int,
    row: tuple[int, ...],
    requested: int | str,
    mesh: Mesh,
    room: int | None = None,
    history: History | None = None,
    options: dict[str, Any] | None = None,
) -> tuple[int, Any]:
    """The microbatch size, and the step compiled for it. For "auto", the size is halved until the step fits.

    `row` is the shape of a unit's tokens, and `room` a device's bytes, if it cannot be asked. `options` are XLA's.
    """
    size = min(largest_microbatch(requested, math.prod(row), mesh), -(-units // sharding.lanes(mesh)))
    limit = (room or available(mesh)) * (_AUTO_SHARE if requested == "auto" else 1)
    needed: int | None
    while True:
        try:
            compiled = compile_step(step, state, units, row, size, mesh, history, options)
            if (needed := peak(compiled)) <= limit:
                return size, compiled
        except jax.errors.JaxRuntimeError as error:
            if not _is_exhaustion(error):  # A TPU's compiler refuses a program that cannot fit.
                raise
            used = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
            needed = int(float(used[1]) * 2**30) if used else None
        if requested != "auto" or size == 1:
            message = f"A microbatch of {size} does not fit in a device's {limit / 2**30:.1f} GiB. {FIX}"
            raise DoesNotFitError(message, size, needed)
        size //= 2


def compile_step(
    step: Any,
    state: State,
    units: int,
    row: tuple[int, ...],
    microbatch_size: int,
    mesh: Mesh,
    history: History | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """The step compiled for batches of up to `units`. It needs shapes only, so the devices need not be attached."""
    key, draw = jax.ShapeDtypeStruct((8,), jnp.uint32), jax.ShapeDtypeStruct((), jnp.int32)
    return step.lower(state, abstract_batch(units, row, microbatch_size, mesh), key, draw, history).compile(options)


def abstract_batch(units: int, row: tuple[int, ...], microbatch_size: int, mesh: Mesh) -> Batch:
    shape, placement = sharding.batch_shape(units, microbatch_size, mesh), NamedSharding(mesh, sharding.BATCH)
    return Batch(
        example.abstract((*shape, *row), placement),
        jax.ShapeDtypeStruct(shape, jnp.bool, sharding=placement),
    )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_exhaustion(error):
            raise
        raise RunError(f"The devices are out of memory. {FIX} {str(error).splitlines()[0]}") from error


def _is_exhaustion(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
