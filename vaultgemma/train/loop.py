"""The training loop. Nothing that depends on the data leaves it, except through `releases`."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from vaultgemma import hosts
from vaultgemma.data import loader
from vaultgemma.errors import RunError
from vaultgemma.privacy.secret import Secret
from vaultgemma.train import debugging, memory, releases, results, start, texts
from vaultgemma.train.releases import Paid, Unpaid
from vaultgemma.train.results import Result
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.start import Options, Run
from vaultgemma.train.state import State, abstract_history, zeros
from vaultgemma.train.step import Stepped

TakeStep = Callable[[State, int], Stepped]  # Makes the draw of that number, and consumes the state.
Advance = Callable[[Paid, int | None], Paid]  # `advance`, for one run.


def train(config: RunConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None) -> Result:
    """Train until the budget is spent, `train.stop_after` is reached or `stop` is set; resume if there is a run.

    Without a `stop` event, SIGTERM and Ctrl-C ask for the stop. The run is saved in each case. After `hosts.join`,
    every host makes this same call, and a stop on any of them stops all.
    """
    with opened(config, Options(devices=devices, stop=stop)) as (run, paid, advance):
        paid = advance(paid, None)
        return results.of(run, paid.state, paid.report, paid.heldout_loss)


@contextlib.contextmanager
def opened(config: RunConfig, options: Options) -> Iterator[tuple[Run, Paid, Advance]]:
    """A run that is ready to step, for callers that work between stretches of steps. It is saved when this ends."""
    with contextlib.ExitStack() as held:
        run, state = start.open_run(config, options, held)
        take_step = held.enter_context(_private_steps(run, state)) if run.draws else _no_step
        held.enter_context(run.progress)
        held.enter_context(releases.finishing(run))
        yield run, releases.begin(run, state), functools.partial(advance, run, take_step)


def advance(run: Run, take_step: TakeStep, paid: Paid, steps: int | None) -> Paid:
    """Make so many steps or all that are left, or fewer on a request to stop. It consumes `paid.state`.

    Guarantee: the ledger has charged every draw behind the state that it returns. A caller may therefore read that
    state, and replace it with any function of it and of public values.
    """
    draws = range(paid.draws, run.draws.stop)[:steps]
    if not draws or hosts.anyone(run.stop.is_set()):
        return paid
    state, unpaid = paid.state, Unpaid([], [])
    for draw in draws:
        began = time.perf_counter()
        with debugging.profiled(run, draw):
            state, _, curves, statistics = take_step(state, draw)
        units = run.mechanism.phase(draw).batch_size  # Expected. The realised number is secret.
        run.progress.stepped(units * texts.tokens_per_unit(run.config.data, run.data), time.perf_counter() - began)
        if curves is not None:
            unpaid.curves.append(units * np.asarray(curves, float))
        if statistics is not None:
            unpaid.rows.append(debugging.raw_metrics(state, statistics))
        failure = debugging.failed_nan_check(run, state, statistics)
        run.saver.check()

        is_last = draw == draws[-1] or bool(failure) or hosts.anyone(run.stop.is_set())
        if is_last or (draw + 1) % run.config.train.checkpoint_every == 0:
            paid = releases.release(run, state, draw + 1, unpaid, paid.first_loss)
            unpaid = Unpaid([], [])
        if failure:
            raise RunError(failure)
        if is_last:
            break
    return paid


@contextlib.contextmanager
def _private_steps(run: Run, state: State) -> Iterator[TakeStep]:
    """Guarantee: each draw is made once, in order. The secret, the samples and the noise history stay in here."""
    config, mechanism, seed = run.config, run.mechanism, run.config.debug.seed
    secret = Secret() if seed is None else Secret.from_debug_seed(seed)
    secret.share(hosts.from_leader)

    row, steady = texts.row_shape(config.data, run.data), run.options.driver is not None
    microbatch_size, step = memory.compile_for_run(config, mechanism, row, run.mesh, run.options.loss, steady)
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
        stepped = jax.block_until_ready(step(state, batch, secret.noise_key(draw), np.int32(draw), history))
        history = stepped.history
        return stepped._replace(history=None)

    with contextlib.closing(batches):
        yield take_step


def _no_step(_state: State, draw: int) -> Stepped:
    raise RunError(f"Draw {draw} is out of turn, as after a step that failed. Open the run again to resume.")
