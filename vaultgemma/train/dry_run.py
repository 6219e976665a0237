"""What a start would do. It makes the checks of a real one, up to the compiler's, and writes nothing."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.data import cache
from vaultgemma.errors import InputError
from vaultgemma.huggingface import source
from vaultgemma.model import attention, decoder
from vaultgemma.privacy import band_choice, statement
from vaultgemma.privacy import report as reports
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.storage import buckets, files
from vaultgemma.train import clipping, memory, plans, preflight, saving
from vaultgemma.train import mesh as meshes
from vaultgemma.train.mesh import Machines
from vaultgemma.train.settings import ResolvedConfig, RunConfig
from vaultgemma.train.state import abstract_state

_PATHS = (
    "run.dir",
    "data.train",
    "data.heldout",
    "data.account",
    "data.public",
    "public.dir",
    "data.validation",
    "train.init_from",
    "tracking.benchmark_files",
)
_ANY_ROOM = 2**62  # Bytes, for devices whose memory is not known.


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """docs/launching.md explains each field."""

    run_dir: str
    is_new: bool
    step: int
    steps_to_make: int
    public_steps_to_make: int
    steps: int
    steps_charged: int
    private: bool
    epsilon: float | None
    planned_epsilon: float | None
    delta: float | None
    unit: str | None
    bands: int
    resume_cost: float
    parameters: int
    hosts: int
    mesh: dict[str, int]
    constant_time: bool
    sees_spikes: bool
    checkpoint_every: int
    charged_between_checkpoints: int
    checkpoints_kept: int
    milestones: int
    checkpoint_bytes: int
    notes: list[str]

    def __str__(self) -> str:
        claim = statement.claim(self.planned_epsilon, self.delta, private=self.private)
        if self.private:
            claim += f" for each {self.unit}, with ε = {statement.format_epsilon(self.epsilon)} spent"
        devices = _count(math.prod(self.mesh.values()), "device")
        lines = [
            f"Steps: {self.steps_to_make:,} to make, from step {self.step:,}. Of the budget's {self.steps:,}, "
            f"{self.steps_charged:,} are charged.",
            f"Privacy: {claim}.",
            f"Model: {self.parameters:,} parameters, on {devices} in {_count(self.hosts, 'host')} "
            f"({meshes.as_overrides(tuple(self.mesh.values()))}).",
            *(self._outlook() if self.steps_to_make else ()),
            *self.notes,
        ]
        # The launchers know a new run by these first words.
        heading = f"A new run in {self.run_dir}" if self.is_new else f"A resume of the run in {self.run_dir}"
        return "\n".join([f"{heading}:", *(f"- {line}" for line in lines), "Nothing was written."])

    def _outlook(self) -> Iterator[str]:
        every, charged = self.checkpoint_every, self.charged_between_checkpoints
        milestones = _count(self.milestones, "more milestone") if self.milestones else "no milestone (train.keep_every)"
        yield (
            f"Checkpoints: one every {_count(every, 'step')}, of {self.checkpoint_bytes / 2**30:.3g} GiB. The newest "
            f"{self.checkpoints_kept:,} stay, and {milestones}."
        )
        yield (
            f"A crash between checkpoints loses up to {_count(every, 'step')} of work, of which "
            f"{f'up to {charged:,} stay' if charged else 'none is'} charged. One during a save can lose {every:,} "
            "charged ones."
        )
        if self.sees_spikes:
            yield "A spike in the held-out loss is seen at checkpoints, and undone if it lasts."
        else:
            yield "Loss spikes are not seen: that takes data.heldout and train.spike_rise. Only divergence is."
        if self.constant_time:
            yield "Steps take constant time, so their times may be shared."
        else:
            yield "Steps do not take constant time (train.constant_time), so their times stay on this console."


def dry_run(config: RunConfig, machines: Machines | None = None, shared: Sequence[str] = ()) -> DryRun:
    """Raises what `train` would raise before it compiles, on `machines` or by default on the devices at hand.

    `shared` holds the folders that the hosts see as this machine does. If it has any, or `machines` has several hosts,
    every path must lie in one of them or in a bucket.
    """
    if shared or (machines and machines.hosts > 1):
        hosts.together(lambda: _check_shared(config, shared))
    found = preflight.examine(config, preflight.Options(steered=True))
    mesh = hosts.together(lambda: _fit(found.config, machines))
    hosts.together(lambda: _check_folder(found))
    room = (machines.memory or _ANY_ROOM) if machines else hosts.on_leader(lambda: memory.available(mesh))
    ledger = hosts.together(lambda: _ledger_at_start(found, plans.most_bands(found, mesh, room), is_here=not machines))
    banding = plans.notes_on_bands(ledger)
    if room == _ANY_ROOM and not found.ledger and found.config.privacy.bands == "auto":
        banding.append("The memory of those devices is not known here. The start takes fewer bands if it lacks room.")
    report = reports.of_lineage(ledger.lineage())

    settings, step, steps = found.config.train, found.course.step, found.course.steps
    every = min(settings.checkpoint_every, settings.keep_every or settings.checkpoint_every)
    is_charged_between = any(rows and rows % every for rows in (settings.log_every, settings.eval_every))
    state = abstract_state(found.config.model, found.config.optimizer, mesh)._replace(frozen={})
    host_count = machines.hosts if machines else jax.process_count()
    copying = cache.outlook(found.config.data.local_cache, found.data, host_count) if steps else []
    public_steps, about_public = hosts.on_leader(lambda: _public_outlook(found))
    return DryRun(
        run_dir=str(found.folder.path),
        is_new=found.ledger is None,
        step=step,
        steps_to_make=steps,
        steps=report.steps_planned,
        steps_charged=report.steps_charged,
        private=report.private,
        epsilon=report.epsilon,
        planned_epsilon=report.planned_epsilon,
        delta=report.delta,
        unit=report.unit,
        bands=ledger.plan.mechanism.bands,
        resume_cost=band_choice.resume_cost(ledger.plan.mechanism),
        parameters=decoder.count_parameters(found.config.model),
        hosts=host_count,
        mesh=dict(mesh.shape),
        constant_time=preflight.is_steady(found, ledger.plan.mechanism, None),
        sees_spikes=found.heldout is not None and found.is_scored and settings.spike_rise is not None,
        checkpoint_every=every,
        charged_between_checkpoints=every - 1 if is_charged_between else 0,
        checkpoints_kept=settings.keep_checkpoints,
        milestones=(step + steps) // settings.keep_every - step // settings.keep_every if settings.keep_every else 0,
        checkpoint_bytes=sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state)),
        public_steps_to_make=public_steps,
        notes=[*about_public, *found.course.notes, *banding, *copying, *report.not_private_because],
    )


def ledger_at_start(config: RunConfig, options: preflight.Options) -> Ledger:
    """For a run that a driver steps, after the same checks, on the devices at hand."""
    found = preflight.examine(config, options)
    mesh = hosts.together(lambda: preflight.fit_devices(found.config, options.devices))
    hosts.together(lambda: _check_folder(found))
    most_bands = plans.most_bands(found, mesh, hosts.on_leader(lambda: memory.available(mesh)))
    return hosts.together(lambda: _ledger_at_start(found, most_bands, options.driver, is_here=True))


def _public_outlook(found: preflight.Examined) -> tuple[int, list[str]]:
    if not found.public or found.folder.saved():
        return 0, []
    made = found.public.steps_made()
    kept = f" {made:,} of them are in {found.public.folder} already." if made else ""
    return found.public.mechanism.steps - made, [found.public.in_words() + kept]


def _check_shared(config: RunConfig, shared: Sequence[str]) -> None:
    folders = [_absolute(folder) for folder in shared if not folder.startswith("gs://")]
    for key, path in _named_paths(config):
        is_on_hub = key == "train.init_from" and source.is_on_hub(path)
        if path.startswith("gs://") or is_on_hub or any(_absolute(path).is_relative_to(folder) for folder in folders):
            continue
        raise InputError(
            f"{key} is {path}, a path of this machine, which the job's hosts do not share. Give a gs:// one or, if "
            "every host has its folder mounted, name that folder with --shared; to a launcher, with `--disk`."
        )


def _named_paths(config: RunConfig) -> Iterator[tuple[str, str]]:
    for key in _PATHS:
        section, name = key.split(".")
        if (path := getattr(getattr(config, section), name)) is not None:
            yield key, path
    for path in config.data.sets_by_name().values():
        yield "data.heldout_sets", path


def _absolute(path: str) -> Path:
    """Links stay as they are, since the hosts will follow their own."""
    return Path(os.path.normpath(files.local_path(path).absolute()))


def _fit(config: ResolvedConfig, machines: Machines | None) -> Any:
    if machines is None:
        return preflight.fit_devices(config, None)
    mesh: Any = meshes.fit_machines(config.mesh, config.model, config.privacy.largest_batch_size, machines)
    if machines.memory:
        memory.check_state_fits(config.model, config.optimizer, mesh, machines.memory)
    attention.choose(config.model, machines.platform, config.mesh.model, tries=False)
    clipping.check(config.train.clipping, config.model, config.mesh.model, machines.platform)
    return mesh


def _check_folder(found: preflight.Examined) -> None:
    """What a start finds out when it first writes, and when it restores."""
    folder, rollback = found.folder, found.course.rollback
    if files.is_remote(folder.path):
        buckets.check_whole_writes(folder.path)
    if folder.saved():
        if rollback:
            record = checkpoint.read_record(folder.checkpoints / rollback.checkpoint)
        else:
            record = folder.load_newest(checkpoint.read_record)
        saving.check_resumable(record, found.config.model, found.config.optimizer)


def _ledger_at_start(found: preflight.Examined, most_bands: int, driver: str | None = None, *, is_here: bool) -> Ledger:
    """As the start would leave it before its first step, in memory alone."""
    entry = plans.entry_of(found, is_here=is_here)
    if found.ledger:
        ledger, reasons = found.ledger, found.config.debug.not_private() if found.course.steps else []
        entry.check_resume(ledger, reasons)
    else:
        ledger = Ledger(found.folder.ledger, plans.new_plan(found, driver, most_bands))
        reasons = found.not_private
        entry.check(ledger.plan, reasons, functools.partial(plans.at_epsilon, found, most_bands))
    ledger.not_private = tuple(dict.fromkeys([*ledger.not_private, *reasons]))
    return ledger


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
