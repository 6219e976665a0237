"""The one way out of a run for anything that depends on its data: charge the ledger, then write.

Every host makes the same calls. Guarantee: the leader alone charges, and no host writes until that charge is durable.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vaultgemma import config as configs
from vaultgemma import hosts
from vaultgemma.errors import DivergedError, RunError
from vaultgemma.privacy import report as reports
from vaultgemma.privacy.options import curves
from vaultgemma.privacy.report import Report
from vaultgemma.storage import files
from vaultgemma.train import health, results
from vaultgemma.train.metrics import finite_or_none
from vaultgemma.train.start import Run
from vaultgemma.train.state import State

_log = logging.getLogger(__name__)


class Paid(NamedTuple):
    """Where a run stands. The ledger has charged for all of it."""

    state: State
    report: Report
    heldout_loss: float | None  # None also if this start has released nothing yet.
    first_loss: float | None  # What `health` judged when this start began.

    @property
    def draws(self) -> int:
        return self.report.steps_charged


class Unpaid(NamedTuple):
    """What steps have produced beside the state. It waits for the next release."""

    curves: list[np.ndarray]  # Each step's noisy sums.
    rows: list[dict[str, Any]]  # Of raw metrics.


def begin(run: Run, state: State) -> Paid:
    """Record what this start is about to do, and prove that it can save, before any budget is at stake."""

    def record() -> dict[str, Any]:
        # A start that makes no step uses none of its debug switches.
        run.ledger.spend(through=run.draws.start, not_private=run.config.debug.not_private() if run.draws else [])
        if run.draws:
            files.write(run.folder.config, configs.dump(run.config).encode(), replace=True)
        run.data.tokenizer.save_in(run.folder.path)
        return run.folder.write_report(run.ledger).as_dict()

    is_new = not run.folder.saved()
    report = Report.from_dict(hosts.on_leader(record))
    run.progress.report = report
    if is_new:
        return release(run, state, run.draws.start, Unpaid([], []), None)
    first_loss = None
    if run.draws:
        run.saver.try_saving(run.ledger, state)
        first_loss = results.judged_loss(run, state, results.evaluate(run, state))
    return Paid(state, report, None, first_loss)


def release(run: Run, state: State, draws: int, unpaid: Unpaid, first_loss: float | None) -> Paid:
    """Pay for every draw before number `draws`, and save the state that they led to, unless it has diverged."""
    # What takes time comes first, and stays in memory: a crash between the charge and the save loses paid steps.
    began = time.perf_counter()
    heldout_loss = results.evaluate(run, state)
    judged = results.judged_loss(run, state, heldout_loss)
    first_loss = judged if first_loss is None else first_loss
    fault = health.fault(
        state.weights, judged, first_loss, run.config.model.vocab_size, is_on_text=heldout_loss is not None
    )
    run.saver.wait()  # Or a full disk would cost the charge of a second checkpoint.

    content, entry = hosts.on_leader(lambda: _charge(run, draws))  # Nothing below may be seen before it is paid for.
    report = Report.from_dict(content)
    if fault:
        raise DivergedError(
            f"Training diverged by step {int(state.step)}: {fault}. It stops before it spends more, and has kept its "
            "earlier checkpoints. Resume from the last with a lower optimizer.learning_rate."
        )
    heldout_loss = finite_or_none(heldout_loss)
    run.saver.save(draws, entry, state, heldout_loss)
    row: dict[str, Any] = {"step": int(state.step), "steps_charged": draws, "heldout_loss": heldout_loss}
    if unpaid.curves and run.mechanism.curves:
        row |= curves.read(np.sum(unpaid.curves, axis=0), run.mechanism.curves)
    row |= {"epsilon": report.epsilon, "private": report.private}
    hosts.on_leader(lambda: run.metrics.write([*unpaid.rows, row], report))
    run.progress.released(report, heldout_loss, time.perf_counter() - began)
    return Paid(state, report, heldout_loss, first_loss)


def _charge(run: Run, draws: int) -> tuple[dict[str, Any], str]:
    """The new report, and the digest of the entry that paid."""
    run.data.check_unchanged()
    # The accountant remembers its answers, so this spares the seconds after the charge, in which a kill loses steps.
    lineage = run.ledger.lineage()
    charged = dataclasses.replace(run.ledger.own(), draws=draws)
    reports.of_lineage(dataclasses.replace(lineage, runs=(*lineage.runs[:-1], charged)))

    run.ledger.spend(through=draws)
    return run.folder.write_report(run.ledger).as_dict(), run.ledger.head


@contextlib.contextmanager
def finishing(run: Run) -> Iterator[None]:
    """A context that ends only when the last checkpoint is whole. Its steps are paid for, whatever went wrong since."""
    with contextlib.closing(run.metrics):
        try:
            yield
        except Exception as error:
            if not hosts.is_lost(error):
                try:
                    run.saver.finish()
                    run.metrics.update_plot()
                except (RunError, OSError) as second:
                    _log.warning("%s", second)
            raise
        run.saver.wait()
        hosts.on_leader(run.metrics.update_plot)
