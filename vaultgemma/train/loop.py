"""The training loop. Nothing that depends on the data leaves it, except through `releases`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from vaultgemma import hosts
from vaultgemma.data import loader
from vaultgemma.errors import RunError
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import watchdog
from vaultgemma.train import (
    debugging,
    file_times,
    memory,
    own_loss,
    profiling,
    public_steps,
    releases,
    results,
    retrying,
    start,
    stopping,
    texts,
    watching,
)
from vaultgemma.train.in_flight import InFlight
from vaultgemma.train.preflight import Options
from vaultgemma.train.releases import Paid
from vaultgemma.train.reserved import Reserved
from vaultgemma.train.results import Result
from vaultgemma.train.rows import Unpaid
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.start import Run
from vaultgemma.train.state import State, abstract_history, zeros
from vaultgemma.train.step import Loss, Stepped

TakeStep = Callable[[State, int], Stepped]  # Makes the draw of that number, and consumes the state.
Advance = Callable[..., Paid]  # `advance`, for one run.


def train(
    config: RunConfig,
    *,
    devices: Sequence[Any] | None = None,
    stop: threading.Event | None = None,
    loss: Loss | None = None,
    reserved: Reserved | None = None,
) -> Result:
    """Train until the budget is spent, `train.stop_after` is reached or `stop` is set; resume if there is a run.

    Without a `stop` event, SIGTERM and Ctrl-C ask for the stop. The run is saved in each case. After `hosts.join`,
    every host makes this same call, and a stop on any of them stops all. `loss` is a function for `train.loss`.
    """
    options = Options(devices=devices, stop=stop, loss=loss, steered=True, reserved=reserved)
    try:
        with opened(own_loss.naming(config, loss), options) as begun:
            return retrying.to_the_end(*begun)
    except public_steps.StoppedError as stopped:
        return stopped.result


@contextlib.contextmanager
def opened(config: RunConfig, options: Options) -> Iterator[tuple[Run, Paid, Advance]]:
    """A run that is ready to step, for callers that work between stretches of steps. It is saved when this ends."""
    with contextlib.ExitStack() as held:
        asked = config.train
        held.enter_context(watchdog.timeouts(asked.host_timeout, asked.step_timeout, asked.work_timeout))
        run, state = start.open_run(config, options, held)
        take_step: TakeStep = _no_step
        if run.draws or config.tracking.profile_steps:
            row = texts.row_shape(run.config.data, run.data)
            size, step = memory.compile_for_run(run.config, run.mechanism, row, run.mesh, run.options.loss, run.steady)
            state = profiling.profile(run, step, size, state)  # Before there is a secret, or any text is read.
        # After compiling, or a private step that does not fit would be found only when the public ones are over.
        if run.public and hosts.on_leader(lambda: not run.folder.saved()):
            state = public_steps.first_state(run, run.public, state)
        held.enter_context(file_times.hidden(run))
        if run.draws:
            take_step = held.enter_context(_private_steps(run, step, size, state))
        held.enter_context(run.progress)
        held.enter_context(watching.watched(run))
        held.enter_context(results.finishing(run))
        yield run, releases.begin(run, state), functools.partial(advance, run, take_step)


@watchdog.work()
def advance(run: Run, take_step: TakeStep, paid: Paid, steps: int | None, *, save: bool = True) -> Paid:
    """Make so many steps or all that are left, or fewer on a request to stop. It consumes `paid.state`.

    Guarantee: the ledger has charged every draw behind the state that it returns. A caller may therefore read that
    state, and replace it with any function of it and of public values.
    """
    settings, state, first_step = run.config.train, paid.state, int(paid.state.step)
    draws = range(paid.draws, run.draws.stop)[:steps][: max(run.last_step - first_step, 0)]
    if not draws or hosts.anyone(run.stop.is_set()):
        return paid
    unpaid, vote, sent = Unpaid([], [], {}), stopping.Vote(run.stop, run.mesh), InFlight(run.progress)
    for step, draw in enumerate(draws, first_step + 1):
        sent.resume()
        units = run.mechanism.phase(draw).batch_size  # Expected. The realised number is secret.
        tokens = units * texts.tokens_per_unit(run.config.data, run.data)
        with debugging.profiled(run, draw), watchdog.step(tokens):
            state, _, curves, statistics, signals, gradient = take_step(state, draw)
            sent.add((signals, gradient), tokens)
            if run.config.debug.profile:
                sent.wait()
        unpaid.signals.update(signals)
        if curves is not None:
            unpaid.curves.append((units, curves))
        if statistics is not None:
            unpaid.rows.append(debugging.raw_metrics(state, statistics))
        failure = debugging.failed_nan_check(run, state, statistics)
        run.saver.check()
        run.between.check()

        is_last = draw == draws[-1] or bool(failure) or vote.is_to_stop(sent.seconds)
        if is_last or _is_due(step, settings.checkpoint_every, settings.keep_every):
            sent.wait()
            paid = releases.release(run, state, draw + 1, unpaid, paid.first_loss, save=save or draw != draws[-1])
            unpaid = Unpaid([], [], {})
        elif _is_due(step, settings.log_every, settings.eval_every):
            if scored := _is_due(step, settings.eval_every):
                sent.wait()
            releases.release_curves(run, state, step, draw + 1, unpaid, scored=scored)
            unpaid = Unpaid([], [], {})
        if failure:
            raise RunError(failure)
        if is_last:
            break
    return paid._replace(gradient=gradient)


def _is_due(step: int, *intervals: int | None) -> bool:
    return any(every and step % every == 0 for every in intervals)


@contextlib.contextmanager
def _private_steps(run: Run, step: Any, microbatch_size: int, state: State) -> Iterator[TakeStep]:
    """Guarantee: each draw is made once, in order. The secret, the samples and the noise history stay in here."""
    config, mechanism, seed = run.config, run.mechanism, run.config.debug.seed
    secret = Secret() if seed is None else Secret.from_debug_seed(seed)
    secret.share(hosts.from_leader)

    row, steady = texts.row_shape(config.data, run.data), run.steady
    history = zeros(abstract_history(config.model, mechanism, run.mesh))
    if seed is not None and history is not None:
        history = debugging.replayed_history(run, step, microbatch_size, secret, state, history)
    batches = loader.batches(
        run.data,
        mechanism,
        secret,
        start=run.draws.start,
        microbatch_size=microbatch_size,
        mesh=run.mesh,
        sequences_per_unit=row[0],
        repeatable=seed is not None,
        steady=steady,
    )

    def take_step(state: State, draw: int) -> Stepped:
        nonlocal history
        sampled, batch = next(batches)
        if sampled != draw:
            return _no_step(state, draw)
        stepped = step(state, batch, secret.noise_key(draw), np.int32(draw), history)
        history = stepped.history
        return stepped._replace(history=None)

    with contextlib.closing(batches):
        yield take_step


def _no_step(_state: State, draw: int) -> Stepped:
    raise RunError(f"Draw {draw} is out of turn, as after a step that failed. Open the run again to resume.")
