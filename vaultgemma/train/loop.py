"""Start or resume a run, then loop. Nothing that depends on the data leaves except through `release`."""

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
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vaultgemma import checkpoint, files, sharding, signals
from vaultgemma import config as configs
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import attention, decoder
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.randomness import Secret
from vaultgemma.runs import RunFolder
from vaultgemma.train import inputs, memory, metrics, saving
from vaultgemma.train.heldout import heldout_loss
from vaultgemma.train.progress import Progress
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import State, abstract_state, init_state, make_step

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

    Without a `stop` event, SIGTERM and Ctrl-C ask for the stop. The run is saved in each case.
    """
    if not config.run.dir:
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    if jax.process_count() > 1:
        # Each process would draw with a secret of its own, which is not the mechanism that is accounted for.
        raise InputError("Training across several JAX processes is not supported. Run one process, on one host.")
    with signals.stop_requests(stop) as stop:
        folder, mesh = RunFolder(config.run.dir), sharding.make_mesh(devices)
        data, heldout = inputs.open_data(config.data)
        config = dataclasses.replace(config, model=inputs.fit_model(config.model, data))
        memory.check_state_fits(config.model, config.optimizer, mesh)
        attention.choose(config.model, sharding.platform(mesh))
        plan = inputs.make_plan(config.privacy, data) if folder.is_new() else None
        with folder.claim():
            if plan and folder.is_new():
                Ledger.create(folder.ledger, plan, config.debug.not_private())
            ledger = folder.open_ledger()
            inputs.check_resume(ledger.plan, config.privacy, data)
            with memory.explaining_exhaustion():
                return _loop(config, folder, ledger, data, heldout, mesh, stop)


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
    step: Any
    size, step = _compile(config, mechanism, mesh) if start < end else (1, None)
    batches = loader.batches(data, mechanism, secret, start=start, microbatch_size=size, mesh=mesh)
    log = metrics.MetricsLog(folder.metrics)
    rows: list[dict[str, Any]] = []  # Held back until they are paid for.

    def evaluate(state: State) -> float | None:
        if heldout is None:
            return None
        size = memory.largest_microbatch(settings.microbatch_size, model.sequence_length, mesh)
        return heldout_loss(model, state.weights, heldout, mesh, microbatch_size=size, limit=settings.heldout_sequences)

    def release(state: State, draws: int) -> tuple[dict[str, Any], float | None]:
        loss = evaluate(state)  # Before the charge: a crash between the charge and the save loses paid steps.
        ledger.spend(through=draws)  # Durable on return. Nothing below may be seen before it is paid for.
        guarantee = folder.write_report(ledger)
        if not (math.isfinite(loss or 0) and _is_finite(state.weights)):
            raise RunError(
                f"Training diverged by step {int(state.step)}, and stops before it spends more. Resume from the last "
                "checkpoint with a lower optimizer.learning_rate."
            )
        saving.save(folder, ledger, state, config, data)
        row = {"step": int(state.step), "steps_charged": draws, "heldout_loss": loss}
        log.write([*rows, row | {"epsilon": guarantee["epsilon"], "private": guarantee["private"]}], guarantee)
        rows.clear()
        progress.released(guarantee, loss)
        folder.prune(settings.keep_checkpoints)
        return guarantee, loss

    if start < end:
        ledger.spend(through=start, not_private=config.debug.not_private())
        files.write(folder.path / "config.yaml", configs.dump(config).encode(), replace=True)
    data.tokenizer.save_in(folder.path)
    guarantee, loss = folder.write_report(ledger), None
    progress = Progress(draws=start, budget=mechanism.steps, end=end, guarantee=guarantee)

    with progress, contextlib.closing(batches), contextlib.closing(log):
        if not resumed:
            guarantee, loss = release(state, start)  # Finds a full disk before any budget is at stake.
        stopping = start == end or stop.is_set()
        while not stopping:
            began = time.perf_counter()
            draw, batch = next(batches)
            with _profiled(folder, config.debug.profile and draw == min(start + 1, end - 1)):
                state, statistics = jax.block_until_ready(step(state, batch, secret.noise_key(draw), np.int32(draw)))
            progress.stepped(mechanism.phase(draw).batch_size * model.sequence_length, time.perf_counter() - began)
            if statistics is not None:
                rows.append({"step": int(state.step), **metrics.raw(statistics)})
            failed = config.debug.nan_check and bool(statistics.non_finite)
            stopping = draw + 1 == end or stop.is_set() or failed
            if stopping or (draw + 1) % settings.checkpoint_every == 0:
                guarantee, loss = release(state, draw + 1)
            if failed:
                raise RunError(
                    f"debug.nan_check: step {int(state.step)} left out {int(statistics.non_finite)} sequences whose "
                    "gradients were not finite. The run is saved. Try model.dtype=float32 or a lower learning rate."
                )

    return Result(
        step=int(state.step),
        steps_charged=ledger.draws_spent,
        finished=ledger.draws_spent == mechanism.steps,
        private=guarantee["private"],
        epsilon=guarantee["epsilon"],
        delta=mechanism.delta,
        heldout_loss=metrics.finite_or_none(evaluate(state) if loss is None else loss),
        tokens_per_second=progress.tokens_per_second,
        weights_digest=checkpoint.digest(state.weights),
        run_dir=str(folder.path),
    )


def _compile(config: RunConfig, mechanism: Mechanism, mesh: Mesh) -> tuple[int, Any]:
    """The microbatch size and the step. A compiled step refuses other shapes, so it is compiled once."""
    model, optimizer, raw = config.model, config.optimizer, config.debug.raw_metrics or config.debug.nan_check
    step = make_step(model, optimizer, mechanism, mesh, method=config.train.clipping, raw_statistics=raw)
    state, requested = abstract_state(model, optimizer, mesh), config.train.microbatch_size
    _log.info("Compiling the step.")
    size, compiled = memory.fit(step, state, mechanism.max_batch_size, model.sequence_length, requested, mesh)
    _log.info("Microbatches of %d need %.3g GiB on each device.", size, memory.peak(compiled) / 2**30)
    return size, compiled


def _profiled(folder: RunFolder, wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.profiler.trace(folder.path / "tensorboard") if wanted else contextlib.nullcontext()


@jax.jit
def _is_finite(weights: decoder.Weights) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(weight).all() for weight in weights.values()]))


def _announce(config: RunConfig, ledger: Ledger, step: int, mesh: Mesh) -> None:
    model, phase = config.model, ledger.plan.mechanism.phases[0]
    _log.info(
        f"{decoder.count_parameters(model):,} parameters, vocabulary {model.vocab_size:,}, sequences of "
        f"{model.sequence_length:,}, on {mesh.size} × {mesh.devices.flat[0].device_kind}. Expected batch "
        f"{phase.batch_size:,}, cap {phase.max_batch_size:,}, noise multiplier {phase.noise_multiplier}."
    )
    if ledger.draws_spent:
        _log.info("Resuming from step %d.", step)
    if ledger.draws_spent > step:
        _log.warning("%d charged steps are in no usable checkpoint. They stay spent.", ledger.draws_spent - step)
