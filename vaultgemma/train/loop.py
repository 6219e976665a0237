"""Start or resume a run, then loop. Nothing that depends on the data leaves except through `Releases`."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vaultgemma import digests, hosts, signals
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import decoder
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.randomness import Secret
from vaultgemma.runs import RunFolder
from vaultgemma.train import inputs, layout, memory, metrics, saving
from vaultgemma.train.heldout import heldout_loss
from vaultgemma.train.progress import Progress
from vaultgemma.train.releases import Releases
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import State, abstract_state, for_mesh, init_state, make_step

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Result:
    step: int  # Updates in the weights.
    steps_charged: int
    finished: bool  # The budget is spent.
    private: bool
    epsilon: float | None  # None without noise.
    delta: float
    heldout_loss: float | None
    tokens_per_second: float | None  # None if this start made no step.
    weights_digest: str
    run_dir: str


def train(config: RunConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None) -> Result:
    """Train until the budget is spent, `train.stop_after` is reached or `stop` is set; resume if there is a run.

    Without a `stop` event, SIGTERM and Ctrl-C ask for the stop. The run is saved in each case. After `hosts.join`,
    every host makes this same call, and a stop on any of them stops all.
    """
    if not (path := config.run.dir):
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    with signals.stop_requests(stop) as stop, hosts.explaining_loss(), contextlib.ExitStack() as held:
        folder, (data, heldout) = hosts.together(lambda: (RunFolder(path), inputs.open_data(config.data)))
        config = dataclasses.replace(config, model=inputs.fit_model(config.model, data))
        hosts.check_agreement(inputs.shared_by_hosts(config, data, heldout))
        mesh = hosts.together(lambda: _fit_devices(config, devices))
        hosts.on_leader(lambda: _claim(folder, config, data, held))
        hosts.check_shared(folder.path)
        ledger = hosts.together(folder.open_ledger)
        hosts.check_agreement({"the ledger": ledger.head, "the checkpoints": [path.name for path in folder.saved()]})
        hosts.together(lambda: inputs.check_resume(ledger.plan, config.privacy, data))
        with memory.explaining_exhaustion():
            return _loop(config, folder, ledger, data, heldout, mesh, stop)


def _fit_devices(config: RunConfig, devices: Sequence[Any] | None) -> Mesh:
    mesh = layout.fit_mesh(config.mesh, config.model, config.privacy.batch_size, devices)
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise InputError("`devices` leaves out one of the job's hosts. Give every host's devices, or none.")
    memory.check_state_fits(config.model, config.optimizer, mesh)
    for_mesh(config.model, mesh)
    return mesh


def _claim(folder: RunFolder, config: RunConfig, data: Sequences, held: contextlib.ExitStack) -> None:
    """Take the folder for this job, and begin its ledger if the run is new."""
    plan = inputs.make_plan(config.privacy, data) if folder.is_new() else None
    held.enter_context(folder.claim())
    if plan and folder.is_new():
        Ledger.create(folder.ledger, plan, [*data.not_private, *config.debug.not_private()])


def _loop(
    config: RunConfig,
    folder: RunFolder,
    ledger: Ledger,
    data: Sequences,
    heldout: Sequences | None,
    mesh: Mesh,
    stop: threading.Event,
) -> Result:
    model, optimizer, settings, mechanism = config.model, config.optimizer, config.train, ledger.plan.mechanism
    resumed = bool(folder.saved())
    state = (
        saving.restore(folder, model, optimizer, mesh) if resumed else init_state(model, optimizer, mesh, settings.seed)
    )
    start = ledger.draws_spent  # Not the checkpoint's step: charged draws stay spent.
    end = mechanism.steps
    if settings.stop_after is not None:
        end = min(end, start + max(settings.stop_after - int(state.step), 0))
    _announce(config, ledger, int(state.step), mesh)

    secret = Secret() if config.debug.seed is None else Secret.from_debug_seed(config.debug.seed)
    secret.share(hosts.from_leader)
    row = inputs.row_shape(config.data, data)
    step: Any
    size, step = _compile(config, mechanism, row, mesh) if start < end else (1, None)
    batches = loader.batches(
        data, mechanism, secret, start=start, microbatch_size=size, mesh=mesh, sequences_per_unit=row[0]
    )
    releases = Releases(config, folder, ledger, data)
    releases.begin(will_step=start < end)
    progress = Progress(draws=start, budget=mechanism.steps, end=end, guarantee=releases.guarantee)

    def evaluate(state: State) -> float | None:
        if heldout is None:
            return None
        size = memory.largest_microbatch(settings.microbatch_size, model.sequence_length, mesh)
        return heldout_loss(model, state.weights, heldout, mesh, microbatch_size=size, limit=settings.heldout_sequences)

    def release(state: State, draws: int) -> float | None:
        loss = evaluate(state)  # Before the charge: a crash between the charge and the save loses paid steps.
        releases.release(state, draws, loss)
        progress.released(releases.guarantee, loss)
        return loss

    with progress, contextlib.closing(batches), releases:
        loss = None if resumed else release(state, start)  # Finds a full disk before any budget is at stake.
        stopping = start == end or hosts.anyone(stop.is_set())
        while not stopping:
            began = time.perf_counter()
            draw, batch = next(batches)
            with _profiled(folder, config.debug.profile and draw == min(start + 1, end - 1)):
                state, statistics = jax.block_until_ready(step(state, batch, secret.noise_key(draw), np.int32(draw)))
            progress.stepped(mechanism.phase(draw).batch_size * math.prod(row), time.perf_counter() - began)
            if statistics is not None:
                releases.hold({"step": int(state.step), **metrics.raw(statistics)})
            failed = config.debug.nan_check and bool(statistics.non_finite)
            releases.check()
            stopping = draw + 1 == end or failed or hosts.anyone(stop.is_set())
            if stopping or (draw + 1) % settings.checkpoint_every == 0:
                loss = release(state, draw + 1)
            if failed:
                raise RunError(
                    f"debug.nan_check: step {int(state.step)} left out {int(statistics.non_finite)} {data.unit}s "
                    "whose gradients were not finite. The run is saved. Try model.dtype=float32 or a lower rate."
                )

    guarantee = releases.guarantee
    return Result(
        step=int(state.step),
        steps_charged=guarantee["steps_charged"],
        finished=guarantee["steps_charged"] == mechanism.steps,
        private=guarantee["private"],
        epsilon=guarantee["epsilon"],
        delta=mechanism.delta,
        heldout_loss=metrics.finite_or_none(evaluate(state) if loss is None else loss),
        tokens_per_second=progress.tokens_per_second,
        weights_digest=digests.sha256(state.weights),
        run_dir=str(folder.path),
    )


def _compile(config: RunConfig, mechanism: Mechanism, row: tuple[int, int], mesh: Mesh) -> tuple[int, Any]:
    """The microbatch size and the step. A compiled step refuses other shapes, so it is compiled once."""
    model, optimizer, raw = config.model, config.optimizer, config.debug.raw_metrics or config.debug.nan_check
    step = make_step(model, optimizer, mechanism, mesh, method=config.train.clipping, raw_statistics=raw)
    state, requested = abstract_state(model, optimizer, mesh), config.train.microbatch_size
    room = hosts.on_leader(lambda: memory.available(mesh))  # Or hosts could choose different microbatch sizes.
    _log.info("Compiling the step.")
    size, compiled = memory.fit(step, state, mechanism.max_batch_size, row, requested, mesh, room)
    _log.info("Microbatches of %d need %.3g GiB on each device.", size, memory.peak(compiled) / 2**30)
    return size, compiled


def _profiled(folder: RunFolder, wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.profiler.trace(str(folder.path / "tensorboard")) if wanted else contextlib.nullcontext()


def _announce(config: RunConfig, ledger: Ledger, step: int, mesh: Mesh) -> None:
    model, phase = config.model, ledger.plan.mechanism.phases[0]
    split = f" ({layout.as_overrides(mesh.devices.shape)})" if mesh.size > 1 else ""
    _log.info(
        f"{decoder.count_parameters(model):,} parameters, vocabulary {model.vocab_size:,}, sequences of "
        f"{model.sequence_length:,}, on {mesh.size} × {mesh.devices.flat[0].device_kind}{split}. Expected batch "
        f"{phase.batch_size:,}, cap {phase.max_batch_size:,}, noise multiplier {phase.noise_multiplier}."
    )
    if ledger.draws_spent:
        _log.info("Resuming from step %d.", step)
    if ledger.draws_spent > step:
        _log.warning("%d charged steps are in no usable checkpoint. They stay spent.", ledger.draws_spent - step)
