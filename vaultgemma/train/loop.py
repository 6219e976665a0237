"""Start or resume a run, then loop. Nothing that depends on the data leaves except through `Releases`."""

import contextlib
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import decoder
from vaultgemma.privacy.ledger import Ledger, Start
from vaultgemma.runtime import signals
from vaultgemma.storage import digests
from vaultgemma.train import health, inputs, layout, memory, metrics, noise_checks, saving
from vaultgemma.train.heldout import heldout_loss, random_loss
from vaultgemma.train.progress import Progress
from vaultgemma.train.releases import Releases
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.starting import Origin
from vaultgemma.train.step import Loss, State, for_mesh
from vaultgemma.train.stepper import Stepper

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Result:
    step: int  # Updates in the weights.
    steps_charged: int
    finished: bool  # The budget is spent.
    private: bool
    epsilon: float | None  # Spent. None without noise.
    planned_epsilon: float | None
    delta: float
    heldout_loss: float | None
    best_step: int | None  # Of the kept checkpoint with the lowest held-out loss.
    tokens_per_second: float | None  # None if this start made no step.
    weights_digest: str
    run_dir: str


def train(config: RunConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None) -> Result:
    """Train until the budget is spent, `train.stop_after` is reached or `stop` is set; resume if there is a run.

    Without a `stop` event, SIGTERM and Ctrl-C ask for the stop. The run is saved in each case. After `hosts.join`,
    every host makes this same call, and a stop on any of them stops all.
    """
    with opened(config, devices=devices, stop=stop) as job:
        job.advance()
        return job.result()


@contextlib.contextmanager
def opened(
    config: RunConfig,
    *,
    devices: Sequence[Any] | None = None,
    stop: threading.Event | None = None,
    loss: Loss | None = None,
    silo: str | None = None,
    all_public: bool = False,
) -> Iterator["Job"]:
    """A run that is ready to step, for callers that work between stretches of steps. It is saved when this ends.

    A caller that puts in weights from a federation must give the `silo`'s name, for the ledger to record. With
    `all_public`, the caller has seen to it that the training and the held-out text are both public.
    """
    if not (path := config.run.dir):
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    with signals.stop_requests(stop) as stop, hosts.explaining_loss(), contextlib.ExitStack() as held:
        folder = hosts.together(lambda: RunFolder(path))
        completions_only = config.train.loss_on == "completions"
        data, heldout = hosts.together(lambda: inputs.open_data(config.data, completions_only=completions_only))
        origin = hosts.together(lambda: Origin(config, folder, data, heldout))
        config = dataclasses.replace(config, model=inputs.fit_model(config.model, data, origin.start))
        hosts.check_agreement(inputs.shared_by_hosts(config, data, heldout))
        is_scored = heldout is None or all_public or hosts.on_leader(lambda: inputs.may_score(heldout, data, folder))
        texts = inputs.Texts(data, heldout if is_scored else None, None if heldout is None else heldout.id)
        mesh = hosts.together(lambda: _fit_devices(config, devices))
        noise_checks.before_training(mesh)
        hosts.on_leader(lambda: _claim(folder, config, data, origin.start, silo, held))
        hosts.check_shared(folder.path)
        ledger = hosts.together(folder.open_ledger)
        hosts.check_agreement({"the ledger": ledger.head, "the checkpoints": [path.name for path in folder.saved()]})
        hosts.together(lambda: inputs.check_resume(ledger.plan, config.privacy, data, origin.start, silo))
        is_finished = ledger.draws_spent == ledger.plan.mechanism.steps
        hosts.together(lambda: inputs.check_used(config, folder, is_finished=is_finished))
        with memory.explaining_exhaustion(), contextlib.ExitStack() as running:
            yield Job(config, folder, ledger, origin, texts, mesh, stop, loss, running)


class Job:
    """One start of a run: its state, and the stepper that holds its secrets.

    Guarantee: outside `advance`, the ledger has charged every draw behind `state`. A caller may therefore read the
    state, and replace it with any function of it and of public values.
    """

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        ledger: Ledger,
        origin: Origin,
        texts: inputs.Texts,
        mesh: Mesh,
        stop: threading.Event,
        loss: Loss | None,
        running: contextlib.ExitStack,
    ) -> None:
        self.config, self.folder, self.ledger, self.mesh, self._stop = config, folder, ledger, mesh, stop
        self.data, self._heldout = texts.train, texts.heldout
        resumed, mechanism = bool(folder.saved()), ledger.plan.mechanism
        self.state = state = saving.first_state(config, folder, ledger, origin, mesh)
        self.draws = start = ledger.draws_spent  # Not the checkpoint's step: charged draws stay spent.
        self._end = mechanism.steps
        if config.train.stop_after is not None:
            self._end = min(self._end, start + max(config.train.stop_after - int(state.step), 0))
        self._second_draw = min(start + 1, self._end - 1)
        _announce(config, ledger, state, mesh)

        self._tokens_per_unit = math.prod(inputs.row_shape(config.data, self.data))
        if start < self._end:
            stepper = Stepper(config, mechanism, self.data, mesh, loss, start, steady=bool(ledger.plan.silo))
            self._stepper = running.enter_context(contextlib.closing(stepper))
        self.releases = Releases(config, folder, ledger, texts)
        self.releases.begin(will_step=start < self._end)
        span = {"draws": start, "budget": mechanism.steps, "end": self._end, "every": config.train.checkpoint_every}
        self._progress = Progress(**span, guarantee=self.releases.guarantee)
        if not ledger.plan.silo:  # A process may hold many silos, and a terminal only one bar.
            running.enter_context(self._progress)
        running.enter_context(self.releases)
        self.heldout_loss: float | None = None  # At the last release.
        self._first_loss: float | None = None
        self._trains_decoder = loss in (None, decoder.unit_loss)  # Another loss ruins the decoder's by design.
        if not resumed:
            self._release(state)  # Finds a full disk before any budget is at stake.
        elif start < self._end:
            self.releases.try_saving(state)
            self._first_loss = self._judged_loss(state, self.evaluate(state))

    def advance(self, steps: int | None = None) -> None:
        """Make so many steps or all that are left, or fewer on a request to stop. Then charge for them, and save."""
        config, mechanism = self.config, self.ledger.plan.mechanism
        end = self._end if steps is None else min(self._end, self.draws + steps)
        state = self.state
        del self.state  # The step consumes it. After an error there must be no state that is not paid for.
        stopping = self.draws >= end or hosts.anyone(self._stop.is_set())
        while not stopping:
            began, draw = time.perf_counter(), self.draws
            with _profiled(self.folder, config.debug.profile and draw == self._second_draw):
                state, _, curves, statistics = self._stepper.step(state, draw)
            self.draws = draw + 1
            units = mechanism.phase(draw).batch_size
            self._progress.stepped(units * self._tokens_per_unit, time.perf_counter() - began)
            if curves is not None:
                self.releases.hold_curves(units * np.asarray(curves, float))
            if statistics is not None:
                self.releases.hold({"step": int(state.step), **metrics.raw(statistics)})
            failed = int(statistics.non_finite) if statistics and config.debug.nan_check else 0
            self.releases.check()
            stopping = self.draws == end or bool(failed) or hosts.anyone(self._stop.is_set())
            if stopping or self.draws % config.train.checkpoint_every == 0:
                self._release(state)
            if failed:
                raise RunError(
                    f"debug.nan_check: step {int(state.step)} left out {failed} {self.data.unit}s "
                    "whose gradients were not finite. The run is saved. Try model.dtype=float32 or a lower rate."
                )
        self.state = state

    def evaluate(self, state: State) -> float | None:
        """The held-out loss, if there is held-out data."""
        if self._heldout is None:
            return None
        model, settings, weights = self.config.model, self.config.train, state.model
        size = memory.largest_microbatch(settings.microbatch_size, model.sequence_length, self.mesh)
        limit = settings.heldout_sequences
        return heldout_loss(model, weights, self._heldout, self.mesh, microbatch_size=size, limit=limit)

    def result(self) -> Result:
        self.releases.settle()
        guarantee, mechanism, loss = self.releases.guarantee, self.ledger.plan.mechanism, self.heldout_loss
        return Result(
            step=int(self.state.step),
            steps_charged=guarantee["steps_charged"],
            finished=guarantee["steps_charged"] == mechanism.steps,
            private=guarantee["private"],
            epsilon=guarantee["epsilon"],
            planned_epsilon=guarantee["planned_epsilon"],
            best_step=hosts.on_leader(self._best_step),
            delta=mechanism.delta,
            heldout_loss=metrics.finite_or_none(self.evaluate(self.state) if loss is None else loss),
            tokens_per_second=self._progress.tokens_per_second,
            weights_digest=digests.sha256(self.state.model),
            run_dir=str(self.folder.path),
        )

    def _best_step(self) -> int | None:
        return checkpoint.read_record(best)["step"] if (best := self.folder.best()) else None

    def _judged_loss(self, state: State, heldout_loss: float | None) -> float | None:
        """What shows divergence. A silo leaves that to its server, which chooses the weights."""
        if self.ledger.plan.silo or not self._trains_decoder:
            return None
        return random_loss(self.config.model, state.model, self.mesh) if heldout_loss is None else heldout_loss

    def _release(self, state: State) -> None:
        began = time.perf_counter()
        loss = self.evaluate(state)  # Before the charge: a crash between the charge and the save loses paid steps.
        judged, vocab_size = self._judged_loss(state, loss), self.config.model.vocab_size
        self._first_loss = judged if self._first_loss is None else self._first_loss
        fault = health.fault(state.weights, judged, self._first_loss, vocab_size, is_on_text=loss is not None)
        self.releases.release(state, self.draws, loss := metrics.finite_or_none(loss), fault)
        self.heldout_loss = loss
        self._progress.released(self.releases.guarantee, loss, time.perf_counter() - began)


def _fit_devices(config: RunConfig, devices: Sequence[Any] | None) -> Mesh:
    mesh = layout.fit_mesh(config.mesh, config.model, config.privacy.largest_batch_size, devices)
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise InputError("`devices` leaves out one of the job's hosts. Give every host's devices, or none.")
    memory.check_state_fits(config.model, config.optimizer, mesh)
    for_mesh(config.model, mesh)
    return mesh


def _claim(
    folder: RunFolder,
    config: RunConfig,
    data: Sequences,
    start: Start | None,
    silo: str | None,
    held: contextlib.ExitStack,
) -> None:
    """Take the folder for this job, and begin its ledger if the run is new."""
    plan = inputs.make_plan(config.privacy, data, start, silo) if folder.is_new() else None
    held.enter_context(folder.claim())
    if plan and folder.is_new():
        Ledger.create(folder.ledger, plan, [*data.not_private, *config.debug.not_private()])


def _profiled(folder: RunFolder, wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.profiler.trace(str(folder.path / "tensorboard")) if wanted else contextlib.nullcontext()


def _announce(config: RunConfig, ledger: Ledger, state: State, mesh: Mesh) -> None:
    model, mechanism, step = config.model, ledger.plan.mechanism, int(state.step)
    sizes, phase = ", then ".join(f"{phase.batch_size:,}" for phase in mechanism.phases), mechanism.phases[0]
    banded = f" in {mechanism.bands} bands" * (mechanism.bands > 1)
    split = f" ({layout.as_overrides(mesh.devices.shape)})" if mesh.size > 1 else ""
    _log.info(
        f"{decoder.count_parameters(model):,} parameters, vocabulary {model.vocab_size:,}, sequences of "
        f"{model.sequence_length:,}, on {mesh.size} × {mesh.devices.flat[0].device_kind}{split}. Expected batch "
        f"{sizes}, cap {phase.max_batch_size:,}, noise multiplier {phase.noise_multiplier}{banded}."
    )
    if mechanism.clip_norm and mechanism.bands < ledger.plan.settings.get("bands", 1):
        _log.info("That is fewer than privacy.bands: each band needs a step, and a batch of units of its own.")
    if start := ledger.plan.start:
        trained = sum(weight.size for weight in state.weights.values())
        _log.info(f"The shape and the starting weights are those of {start.source}; {trained:,} parameters train.")
        if len(ledger.lineage().composed()) > 1:
            _log.info("privacy.epsilon is this run's own budget. The ε that is shown includes the earlier runs.")
    if ledger.draws_spent:
        _log.info("Resuming from step %d.", step)
    if ledger.draws_spent > step:
        _log.warning("%d charged steps are in no usable checkpoint. They stay spent.", ledger.draws_spent - step)
