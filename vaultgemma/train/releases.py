"""The one way out of a run for anything that depends on its data: charge the ledger, then write.

Every host makes the same calls. Guarantee: the leader alone charges, and no host writes until that charge is durable.
"""

import dataclasses
import time
from typing import Any, NamedTuple

import jax

from vaultgemma import config as configs
from vaultgemma import hosts
from vaultgemma.privacy.report import Report
from vaultgemma.storage import files
from vaultgemma.train import health, results, rows, spikes, steering
from vaultgemma.train.health import UnhealthyError
from vaultgemma.train.metrics import finite_or_none
from vaultgemma.train.rows import Unpaid
from vaultgemma.train.start import Run
from vaultgemma.train.state import State


class Paid(NamedTuple):
    """Where a run stands. The ledger has charged for all of it."""

    state: State
    report: Report
    heldout_loss: float | None  # None also if this start has released nothing yet.
    first_loss: float | None  # What `health` judged when this start began.
    gradient: Any = None  # The last step's `Stepped.gradient`.

    @property
    def draws(self) -> int:
        return self.report.steps_charged


def begin(run: Run, state: State) -> Paid:
    """Record what this start is about to do, and prove that it can save, before any budget is at stake."""

    def record() -> dict[str, Any]:
        # A start that makes no step uses none of its debug switches.
        _pay(run, run.draws.start, run.config.debug.not_private() if run.draws else [])
        if run.draws:
            steering.note_changes(run.config, run.folder, step, run.draws.start)
            files.write(run.folder.config, configs.dump(run.config).encode(), replace=True)
        run.tokenizer.save_in(run.folder.path)
        return run.folder.write_report(run.ledger).as_dict()

    is_new, step = hosts.on_leader(lambda: not run.folder.saved()), int(state.step)
    report = Report.from_dict(hosts.on_leader(record))
    run.progress.report = report
    if is_new:
        return release(run, state, run.draws.start, Unpaid([], [], {}), None)
    first_loss = None
    if run.draws:
        run.saver.try_saving(run.ledger, state)
        first_loss = results.judged_loss(run, state, results.evaluate(run, state))
    return Paid(state, report, None, first_loss)


def gone_back(run: Run, state: State, first_loss: float | None) -> Paid:
    """Where a run stands with the state of an earlier checkpoint. Guarantee: its next draw is the first not charged."""
    report = Report.from_dict(hosts.on_leader(lambda: run.folder.write_report(run.ledger).as_dict()))
    run.progress.went_back(int(state.step))
    return Paid(state, report, None, first_loss)


def release(run: Run, state: State, draws: int, unpaid: Unpaid, first_loss: float | None, *, save: bool = True) -> Paid:
    """Pay for every draw before number `draws`. With `save`, keep the state that they led to, unless it diverged."""
    if not save:  # A checkpoint, and the ε of just these draws, each take longer than a small model's step.
        hosts.on_leader(run.between.wait)
        charged = hosts.on_leader(lambda: _charge(run, draws, as_planned=True).steps_charged)
        run.progress.report = dataclasses.replace(run.progress.report, steps_charged=charged, epsilon=None)
        return Paid(state, run.progress.report, None, first_loss)
    # What takes time comes first, and stays in memory: a crash between the charge and the save loses paid steps.
    step, began = int(state.step), time.perf_counter()
    heldout_loss = results.evaluate(run, state)
    judged = results.judged_loss(run, state, heldout_loss)
    first_loss = judged if first_loss is None else first_loss
    fault = health.fault(
        state.weights, judged, first_loss, run.config.model.vocab_size, is_on_text=heldout_loss is not None
    )
    heldout_loss = finite_or_none(heldout_loss)
    scores = {"heldout_loss": heldout_loss} | results.evaluate_sets(run, state)
    noisy = run.scores.at(state.model, draws) if run.scores and not fault else {}
    run.saver.wait()  # Or a full disk would cost the charge of a second checkpoint.
    hosts.on_leader(run.between.wait)
    marks, spike = hosts.on_leader(lambda: spikes.judge(run, step, heldout_loss))

    # Nothing below may be seen before it is paid for.
    report = Report.from_dict(hosts.on_leader(lambda: _charge(run, draws).as_dict()))
    if fault:
        raise UnhealthyError(step, fault)
    run.saver.save(draws, run.ledger, state, marks | noisy | {"heldout_loss": heldout_loss})
    hosts.on_leader(lambda: rows.write(run, step, unpaid, scores | noisy, report))
    run.progress.released(report, heldout_loss, time.perf_counter() - began, noisy)
    if spike and draws < run.mechanism.steps:
        raise UnhealthyError(step, spike)
    return Paid(state, report, heldout_loss, first_loss)


def release_curves(run: Run, state: State, step: int, draws: int, unpaid: Unpaid, *, scored: bool) -> None:
    """Pay for every draw before number `draws`, and write a row of curves, while training goes on.

    No host but the leader writes anything, so none waits for the charge.
    """
    scores: dict[str, float | None] = {"heldout_loss": None}
    if scored:
        scores = {"heldout_loss": results.evaluate(run, state)} | results.evaluate_sets(run, state)

    def pay_and_write() -> None:
        jax.block_until_ready(unpaid)  # Or a step that fails would have been paid for.
        run.progress.report = report = _charge(run, draws)
        rows.write(run, step, unpaid, scores, report)

    if hosts.is_leader():
        run.between.start(pay_and_write)


def _charge(run: Run, draws: int, *, as_planned: bool = False) -> Report:
    run.data.check_unchanged()
    run.folder.prepare_report(run.ledger, draws, as_planned=as_planned)
    _pay(run, draws, [])
    return run.folder.write_report(run.ledger, as_planned=as_planned)


def _pay(run: Run, draws: int, not_private: list[str]) -> None:
    """Guarantee: the data's accounts hold the run before its ledger holds a draw."""
    if run.entry:
        run.entry.cover(run.ledger, draws, not_private)
    run.ledger.spend(through=draws, not_private=not_private)
