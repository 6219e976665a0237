"""A silo's run on the one training loop: how many steps a round has, and the making of them.

This is the only file of the package that touches the loop. In a silo of several hosts, the leader's calls take the
other hosts along.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from vaultgemma import hosts
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import example
from vaultgemma.federated import recipe
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, SiloConfig
from vaultgemma.federated.shared_model import SharedWeights
from vaultgemma.model import decoder
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import silos
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import loop, memory, optimizer, origin, releases, texts
from vaultgemma.train.mesh import fit_mesh
from vaultgemma.train.preflight import Options, shared_ledger
from vaultgemma.train.releases import Paid
from vaultgemma.train.rows import Unpaid
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.stand_ins import stand_in_for
from vaultgemma.train.start import Run
from vaultgemma.train.state import abstract_history, init_state, zeros

_log = logging.getLogger(__name__)
_TICK_SECONDS = 2
_SHARE_FOR_STEPS = 0.8  # The rest of a round is for saving and encoding.


@contextlib.contextmanager
def opened(
    config: SiloConfig, devices: Sequence[Any] | None, stop: threading.Event, terms: SharedNoise | None = None
) -> Iterator["Trainer"]:
    """Start or resume the silo's run. Every host of the silo calls this, and then enters the trainer."""
    settings, local_steps = planned(config, devices)
    options = Options(devices=devices, stop=stop, driver=config.silo.name, shared=terms)
    with loop.opened(settings, options) as (run, paid, advance):
        run.saver.wait()
        shared = hosts.together(lambda: SharedWeights(run.config.model, config.silo.personal, "silo.personal"))
        yield Trainer(run, paid, advance, shared, local_steps)


class Trainer:
    """An open run, as the rest of the silo sees it."""

    def __init__(self, run: Run, paid: Paid, advance: loop.Advance, shared: SharedWeights, local_steps: int) -> None:
        self._run, self._paid, self._advance, self._stop = run, paid, advance, run.stop
        self.shared = shared
        self.local_steps = local_steps
        self.folder = run.folder.path
        self.units = run.data.units
        self.optimizer = run.config.optimizer
        settings = self.optimizer
        self.is_plain = settings.name == "sgd" and not (settings.momentum or settings.weight_decay or settings.proximal)
        start = run.ledger.plan.start
        start_digest = start.weights_digest if start else None
        self.identity = shared.identity(run.config.model, run.data.tokenizer.identity, start_digest)

        placements = jax.tree.map(lambda array: array.sharding, paid.state.optimizer)
        restart = functools.partial(optimizer.for_new_round, self.optimizer, decoder.declarations(run.config.model))
        self._for_new_round = jax.jit(restart, donate_argnums=0, out_shardings=placements)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if hosts.is_leader() and jax.process_count() > 1:
            self._ticker.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._ended.set()
        if self._ticker.is_alive():
            self._ticker.join()
            if error is None:  # Otherwise the others may be anywhere, and the job ends as it does for a lost host.
                self._order({"end": True})
        if error is None and not self._is_saved:
            paid = self._paid
            self._paid = releases.release(self._run, paid.state, paid.draws, Unpaid([], [], {}), paid.first_loss)

    @property
    def step(self) -> int:
        """The number of updates in the weights."""
        return int(self._paid.state.step)

    @property
    def draws(self) -> int:
        """The number of draws charged. It is ahead of `step` once a crash has lost some."""
        return self._paid.draws

    @property
    def _is_saved(self) -> bool:
        return self.draws <= max(self._run.saver.draws, self._run.draws.start)

    def spending(self) -> Spending:
        return self._run.ledger.own()

    def other_runs(self) -> tuple[Spending, ...]:
        """Those that any server has told it of, which a new server's report must count too."""
        return self._run.ledger.beside.runs

    def note_other_runs(self, others: Lineage) -> None:
        """Enter in the ledger the other runs on this silo's data, so that its report counts them."""
        if silos.note_beside(self._run.ledger, others):
            self._run.folder.write_report(self._run.ledger, as_planned=not self._is_saved)

    def train(self, start: np.ndarray | None, steps: int, *, gradient: bool = False, step: int = 0) -> np.ndarray:
        """The shared weights after so many steps from `start`, or without one from where they are.

        With `gradient`, a plain silo gives its last noisy gradient instead, free of the weights' rounding. `step` is
        the least number of updates behind `start`, for a silo whose checkpoint is older than its last round.

        Guarantee: every draw behind the result is charged, and any checkpoint of them is whole.
        """
        with self._lock:
            self._order({"restarts": start is not None, "steps": steps, "gradient": gradient, "step": step})
            return self._train(start, steps, gradient, step)

    def follow(self) -> None:
        """On a host other than the leader: join in each of the leader's calls of `train`, until it ends."""
        while "end" not in (order := self._order({})):
            if order:
                room_for_start = np.empty(self.shared.size, "<f4") if order["restarts"] else None
                self._train(room_for_start, order["steps"], order["gradient"], order["step"])

    def _order(self, order: dict[str, Any]) -> dict[str, Any]:
        """The leader's order, on every host. An empty one only spreads a request to stop."""
        if hosts.anyone(self._stop.is_set()):
            self._stop.set()
        return hosts.on_leader(lambda: order)

    def _tick(self) -> None:
        """Between rounds the other hosts wait in a collective, which would time out."""
        try:
            while not self._ended.wait(_TICK_SECONDS):
                with self._lock:
                    self._order({})
        except BaseException:
            self._stop.set()
            raise

    def _train(self, start: np.ndarray | None, steps: int, gradient: bool, step: int) -> np.ndarray:
        if start is not None:
            self._restart_from(start, step)
        self._paid = self._advance(self._paid, steps, save=self._needs_checkpoint_after(steps))
        self._run.saver.wait()
        state = self._paid.state
        arrays = self._paid.gradient or (optimizer.last_gradient(state.optimizer) if gradient else state.weights)
        self._paid = self._paid._replace(gradient=None)
        return self.shared.flat({name: _gathered(arrays[name]) for name in self.shared.shapes})

    def _needs_checkpoint_after(self, steps: int) -> bool:
        """Not if the next round's weights replace all that it would hold, and no row of metrics is due."""
        run, settings, debug = self._run, self._run.config.train, self._run.config.debug
        has_state = not self.is_plain or set(self._paid.state.weights) != set(self.shared.shapes)
        has_scores = run.heldout is not None or run.heldout_sets or run.scores or run.mechanism.curves
        intervals = settings.checkpoint_every, settings.keep_every, settings.log_every, settings.eval_every
        is_due = any(every and (self.step + steps) % every == 0 for every in intervals)
        is_last = self.draws + steps == run.mechanism.steps
        return bool(has_state or has_scores or debug.raw_metrics or debug.nan_check or is_due or is_last)

    def _restart_from(self, start: np.ndarray, step: int) -> None:
        """Put in the server's weights. The old ones are deleted, since the opening of the run still refers to them."""
        state = self._paid.state
        if step > self.step:
            state = state._replace(step=sharding.placed(np.array(step, np.int32), state.step.sharding))
        weights = dict(state.weights)
        for name, values in self.shared.named(start).items():
            weights[name] = _placed_like(state.weights[name], values)
            state.weights[name].delete()
        restarted = self._for_new_round(state.optimizer, weights)
        self._paid = self._paid._replace(state=state._replace(weights=weights, optimizer=restarted))


def _placed_like(array: jax.Array, values: np.ndarray) -> jax.Array:
    """The leader's values. They are copied, since a CPU device may use the memory that it is given."""
    values = hosts.from_leader(values)
    return jax.make_array_from_callback(array.shape, array.sharding, lambda part: values[part].copy())


def _gathered(array: jax.Array) -> Any:
    return array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)


def planned(config: SiloConfig, devices: Sequence[Any] | None) -> tuple[RunConfig, int]:
    """The silo's config as that of a run, and its steps in a round. No text is read to settle them.

    Guarantee: silos with different names get different debug seeds.
    """
    own, seed = config.silo, config.debug.seed
    if own.epochs is not None:
        data, _ = hosts.together(lambda: texts.open_data(config.data))
        config = recipe.for_epochs(config, data.units)
        own = config.silo
    steps = _steps_that_fit(config, devices) if own.local_steps == "auto" else own.local_steps
    budget = config.privacy.steps
    if budget is None:
        budget = steps * (own.rounds or 0)
    if seed is not None:
        seed = int.from_bytes(hashlib.sha256(f"{seed} {own.name}".encode()).digest()[:7])
    sections = {field.name: getattr(config, field.name) for field in dataclasses.fields(RunConfig)}
    privacy = dataclasses.replace(config.privacy, steps=budget)
    debug = dataclasses.replace(config.debug, seed=seed)
    return dataclasses.replace(RunConfig(**sections), privacy=privacy, debug=debug), steps


def _steps_that_fit(config: SiloConfig, devices: Sequence[Any] | None) -> int:
    """For silo.local_steps=auto: as many steps as silo.round_seconds has room for."""
    own, folder = config.silo, RunFolder(config.run.dir or "")
    if own.rounds and config.privacy.steps is None and not hosts.on_leader(folder.is_new):
        # The noise was calibrated for the first measurement.
        return math.ceil(hosts.together(folder.open_ledger).plan.mechanism.steps / own.rounds)
    measured = step_seconds(config, folder, devices)
    seconds = hosts.on_leader(lambda: measured)
    fitting = int(_SHARE_FOR_STEPS * (own.round_seconds or 0) / seconds)
    steps = min(max(fitting, 1), MOST_LOCAL_STEPS)
    _log.info("A full batch takes %.3g s, so the silo %s makes %d steps in a round.", seconds, own.name, steps)
    return steps


def step_seconds(config: SiloConfig, folder: RunFolder, devices: Sequence[Any] | None) -> float:
    """Timed on random tokens, with every row under the cap in use. A real batch's time tells its size."""
    data, heldout = hosts.together(lambda: texts.open_data(config.data))
    begun = shared_ledger(folder)
    start = hosts.together(lambda: origin.find(config, begun, data, heldout).start)
    resolved = texts.resolve(config, data, start)
    model = resolved.model
    privacy, row = config.privacy, texts.row_shape(config.data, data)
    mesh = hosts.together(lambda: fit_mesh(config.mesh, model, privacy.largest_batch_size, devices))
    room = hosts.on_leader(lambda: memory.available(mesh))
    if begun and privacy.bands == "auto":
        privacy = dataclasses.replace(privacy, bands=begun.plan.mechanism.bands)
    mechanism = stand_in_for(privacy, data.units, memory.most_bands(resolved, row, mesh, room))
    size, step = memory.fit_run(resolved, mechanism, row, mesh, room)

    shape, placement = sharding.batch_shape(mechanism.max_batch_size, size, mesh), NamedSharding(mesh, sharding.BATCH)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=(*shape, *row), dtype=np.int32)
    batch = Batch(example.from_tokens(tokens), np.ones(shape, bool))
    batch = jax.tree.map(lambda part: sharding.placed(part, placement), batch)
    state, key, times = init_state(model, config.optimizer, mesh, 0), Secret.from_debug_seed(0).noise_key(0), []
    history = zeros(abstract_history(model, mechanism, mesh))
    for draw in range(4):
        began = time.perf_counter()
        state, history, *_ = jax.block_until_ready(step(state, batch, key, np.int32(draw), history))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])  # The first also loads the program.
