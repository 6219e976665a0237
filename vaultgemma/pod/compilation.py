"""Compile a config's real training step for a topology, and say what it would need and about how long it would take."""

import collections
import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.pod import collectives, kernels, machines, topology
from vaultgemma.privacy import calibration
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.runtime import sharding
from vaultgemma.storage import files
from vaultgemma.train import clipping, memory, origin, own_loss, public_text, texts
from vaultgemma.train import mesh as meshes
from vaultgemma.train.mesh import for_mesh
from vaultgemma.train.settings import ResolvedConfig, RunConfig
from vaultgemma.train.stand_ins import stand_in_for
from vaultgemma.train.state import abstract_history

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """The fields after `fits` are None for a step that does not fit, which the compiler does not finish."""

    chips: int
    mesh: dict[str, int]
    parameters: int
    attention: str
    clipping: str
    max_batch_size: int
    microbatch_size: int
    microbatches: int
    hbm_gib_per_chip: float | None
    hbm_gib_available: float
    fits: bool
    collectives_in_microbatch_loop: int | None = None
    collectives_per_step: dict[str, int] | None = None
    ici_bytes_per_step: int | None = None  # Sent by one chip within its slice.
    dcn_bytes_per_step: int | None = None  # And to other slices.
    estimated_seconds: dict[str, float] | None = None  # Of a step, were this resource its only cost.
    estimated_step_seconds: float | None = None
    estimated_run_seconds: float | None = None
    bands: int = 1
    noise_history_gib_per_chip: float = 0.0  # Part of hbm_gib_per_chip, and known whether or not the step fits.
    hlo: str | None = None  # The file that holds the optimised program, if one was asked for.

    def __str__(self) -> str:
        needed = "more than" if self.hbm_gib_per_chip is None else f"{self.hbm_gib_per_chip:.1f} GiB of"
        lines = [
            f"{self.parameters:,} parameters on {self.chips:,} chips: {meshes.as_overrides((*self.mesh.values(),))}",
            f"  batch        up to {self.max_batch_size:,}, as {self.microbatches:,} microbatches of "
            f"{self.microbatch_size} on each chip; {self.attention} attention, {self.clipping} clipping",
            f"  memory       {needed} a chip's {self.hbm_gib_available:.4g} GiB: "
            + ("it fits" if self.fits else f"it DOES NOT FIT. {memory.FIX}"),
        ]
        if self.noise_history_gib_per_chip:
            lines.append(
                f"               {self.noise_history_gib_per_chip:.3g} GiB of it is the banded noise's history, "
                f"for {self.bands} bands"
            )
        if self.estimated_seconds and self.collectives_per_step is not None:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.collectives_per_step.items()) or "none"
            parts = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in self.estimated_seconds.items())
            lines += [
                f"  collectives  {self.collectives_in_microbatch_loop} in the microbatch loop; in a step: {kinds}",
                f"  bytes sent   {(self.ici_bytes_per_step or 0) / 1e9:.3g} GB within a slice and "
                f"{(self.dcn_bytes_per_step or 0) / 1e9:.3g} GB between slices, by each chip in a step",
                f"  ESTIMATE     {self.estimated_step_seconds:.3g} s a step at best ({parts}), and "
                f"{(self.estimated_run_seconds or 0) / 3600:,.1f} hours for the run",
                "               That is a roofline from the chip's peak rates. Nothing was run.",
            ]
        if self.hlo:
            lines.append(f"  program      {self.hlo}")
        return "\n".join(lines)


def compile_for(config: RunConfig, topology_name: str, slices: int = 1, hlo: str | Path | None = None) -> Compiled:
    """Compile the step for `slices` slices of a topology such as "v6e-256" or "h100-8".

    With `data.train` set, its manifest gives the shapes, and no text is read. Otherwise the config gives them. The
    optimised program of a step that fits is written to the file `hlo`.
    """
    target = topology.named(topology_name, slices)
    hlo = None if hlo is None else _hlo_path(hlo)
    data = texts.open_data(config.data)[0] if config.data.train else None
    resolved = origin.resolve(config, **(texts.fixed_by(data) if data is not None else {}))
    model = _without_cudnn(resolved.model) if target.chip.platform == "gpu" else resolved.model
    resolved = dataclasses.replace(resolved, model=model)
    row = (1, model.sequence_length) if data is None else texts.row_shape(config.data, data)
    # From the topology, because GPUs that are not attached do not say which of them share a host.
    hosts = machines.named(topology_name, slices)
    fitted = meshes.fit_machines(config.mesh, model, config.privacy.largest_batch_size, hosts)
    data_axis, fsdp, model_axis = fitted.axis_sizes
    clipping.check(config.train.clipping, model, model_axis, target.chip.platform)
    mesh = sharding.make_mesh(topology.devices(topology_name, slices), (data_axis, fsdp, model_axis))
    attention, method = for_mesh(model, mesh).attention, config.train.clipping
    mechanism = _mechanism(resolved, data, memory.most_bands(resolved, row, mesh, target.chip.hbm_bytes))
    if mechanism.clip_norm is not None:
        method = clipping.settled(method, model, mesh)
    resolved = dataclasses.replace(resolved, train=dataclasses.replace(resolved.train, clipping=method))

    _log.info("Compiling for %d × %s. A large model takes minutes.", slices, topology_name)
    chip, cap = target.chip, mechanism.max_batch_size
    compiled, needed = None, None
    try:
        size, compiled = memory.fit_run(
            resolved, mechanism, row, mesh, chip.hbm_bytes, own_loss.find(resolved, row), options=chip.compiler_options
        )
        needed = memory.peak(compiled)
        if config.data.public is not None:
            needed = max(needed, _public_step_bytes(resolved, mesh, chip.hbm_bytes, chip.compiler_options))
    except memory.DoesNotFitError as refusal:
        compiled, size, needed = None, refusal.microbatch_size, refusal.needed
    microbatches, _ = sharding.batch_shape(cap, size, mesh)
    result = Compiled(
        chips=mesh.size,
        mesh=dict(mesh.shape),
        parameters=decoder.count_parameters(model),
        attention=attention,
        clipping=method,
        max_batch_size=cap,
        microbatch_size=size,
        microbatches=microbatches,
        hbm_gib_per_chip=None if needed is None else needed / 2**30,
        hbm_gib_available=chip.hbm_bytes / 2**30,
        fits=compiled is not None,
        bands=mechanism.bands,
        noise_history_gib_per_chip=_history_bytes(model, mechanism, mesh) / 2**30,
    )
    if compiled is None:
        if hlo:
            _log.warning("%s is not written, because the step does not fit.", hlo)
        return result
    program = compiled.as_text()
    if hlo:
        files.make_folder(hlo.parent)
        files.write(hlo, program.encode(), replace=True)
        result = dataclasses.replace(result, hlo=str(hlo))
    return _with_costs(result, program, resolved, math.prod(row), mesh, target)


def _without_cudnn(model: ModelConfig) -> ModelConfig:
    """For GPUs that are not attached. cuDNN builds its attention kernels on the device."""
    if model.attention == "cudnn":
        raise InputError("model.attention=cudnn cannot be compiled without a GPU. Set it to auto, which is then plain.")
    return dataclasses.replace(model, attention="plain") if model.attention == "auto" else model


def _hlo_path(path: str | Path) -> Path:
    """Refused now, and not after minutes of compiling. Only an earlier program is ever written over."""
    path = files.local_path(path)
    files.check_can_create(path, "--hlo")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(b"HloModule")) in (b"", b"HloModule"):
                return path
    if path.exists():
        raise InputError(f"--hlo is {path}, which exists and is not a compiled program. Name a new file.")
    return path


def _with_costs(
    result: Compiled, hlo: str, config: ResolvedConfig, tokens_per_row: int, mesh: Mesh, target: topology.Topology
) -> Compiled:
    """The result with the collectives of its program, and the time that the chip's peak rates allow."""
    # Unless its time is to be constant, a step skips microbatches of only padding, and so runs the expected batch.
    typical = sum(units * steps for units, steps in config.privacy.schedule()) // config.privacy.steps
    rows = result.max_batch_size if config.train.constant_time is True else typical
    used, _ = sharding.batch_shape(rows, result.microbatch_size, mesh)
    found = collectives.find(hlo, used, target.chips_per_slice, target.slices)
    counts: collections.Counter[str] = collections.Counter()
    ici = dcn = 0
    for collective in found:
        if collective.across_slices:
            counts[f"{collective.kind} across slices"] += collective.runs
            dcn += collective.runs * collective.bytes_sent
        else:
            counts[collective.kind] += collective.runs
            ici += collective.runs * collective.bytes_sent

    chip = target.chip
    if chip.platform == "gpu":
        launched = kernels.find(hlo, used)
        matmuls = sum(each.runs * each.matmul_operations for each in launched) / chip.operations_per_second
        hbm = sum(each.runs * each.bytes_moved for each in launched) / chip.hbm_bytes_per_second
        on_chip = sum(each.seconds(chip) for each in launched)
    else:
        of_microbatch = _microbatch_seconds(config.model, result.microbatch_size, tokens_per_row, mesh, chip)
        matmuls, hbm = (used * seconds for seconds in of_microbatch)
        on_chip = max(matmuls, hbm)
    network = {"ici": ici / chip.ici_bytes_per_second, "dcn": dcn / chip.dcn_bytes_per_second}
    seconds = on_chip + sum(network.values())
    return dataclasses.replace(
        result,
        collectives_in_microbatch_loop=sum(each.in_microbatch_loop for each in found),
        collectives_per_step=dict(counts),
        ici_bytes_per_step=ici,
        dcn_bytes_per_step=dcn,
        estimated_seconds={"matmuls": matmuls, "hbm": hbm, **network},
        estimated_step_seconds=seconds,
        estimated_run_seconds=seconds * config.privacy.steps,
    )


def _public_step_bytes(config: ResolvedConfig, mesh: Mesh, room: int, options: dict[str, Any] | None) -> int:
    _log.info("Compiling the step on data.public too. It counts in the memory, and in no other figure.")
    step_config, mechanism = public_text.for_step(config, config.public.steps or 1, "sequence")
    row = (1, config.model.sequence_length)
    return memory.peak(memory.fit_run(step_config, mechanism, row, mesh, room, options=options)[1])


def _mechanism(config: RunConfig, data: Sequences | None, most_bands: int) -> Mechanism:
    """The size of the noise does not shape the step, so calibration is needed only to find a cap."""
    privacy = config.privacy
    units = privacy.dataset_size if data is None else data.units
    if units and not privacy.max_batch_size:
        return calibration.plan(privacy, units, paddings=() if data is None else data.paddings, most_bands=most_bands)
    return stand_in_for(privacy, units, most_bands)


def _history_bytes(model: ModelConfig, mechanism: Mechanism, mesh: Mesh) -> int:
    """On each chip."""
    arrays = jax.tree.leaves(abstract_history(model, mechanism, mesh))
    return sum(array.dtype.itemsize * math.prod(array.sharding.shard_shape(array.shape)) for array in arrays)


def _microbatch_seconds(
    model: ModelConfig, rows: int, tokens_per_row: int, mesh: Mesh, chip: topology.Chip
) -> tuple[float, float]:
    """The time of one TPU's matmuls, and of moving weights and gradients to and from its memory."""
    parts = mesh.shape[sharding.MODEL]
    passes = 4 if model.remat else 3  # Of matmuls: one forward, two backward, and with remat the forward one again.
    value_bytes = 2 if model.dtype == "bfloat16" else 4
    operations = rows * tokens_per_row * decoder.operations_per_token(model) * passes / 3
    # All passes but the one that forms gradients read the weights. Each row's gradient is written, then read for its
    # norm and for the sum, which is read and written in float32.
    moved = decoder.count_parameters(model) * (value_bytes * (passes - 1) + 3 * value_bytes * rows + 8)
    return operations / parts / chip.operations_per_second, moved / parts / chip.hbm_bytes_per_second
