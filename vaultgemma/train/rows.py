"""The rows of metrics that steps give rise to. Only `releases` writes them, once it has paid for those steps."""

from typing import Any, NamedTuple

import jax

from vaultgemma.privacy.options import curves
from vaultgemma.privacy.report import Report
from vaultgemma.train.start import Run


class Unpaid(NamedTuple):
    """What steps have produced beside the state. It waits for the next release, and may still be on its way."""

    curves: list[tuple[int, jax.Array]]  # Each step's expected batch size and noisy means.
    rows: list[dict[str, Any]]  # Of raw metrics.
    signals: dict[str, jax.Array]  # The last step's.


def write(run: Run, step: int, unpaid: Unpaid, scores: dict[str, Any], report: Report) -> None:
    row: dict[str, Any] = {"step": step, "steps_charged": report.steps_charged, **scores}
    row |= {name: float(value) for name, value in unpaid.signals.items()}
    if unpaid.curves and run.mechanism.curves:
        begun = run.draws.start if run.config.debug.seed is None else 0  # A seed's noise is drawn again from the start.
        row |= curves.row(unpaid.curves, run.mechanism, range(begun, report.steps_charged))
    row |= {"epsilon": report.epsilon, "private": report.private}
    run.metrics.write([*unpaid.rows, row], report)
