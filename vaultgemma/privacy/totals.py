"""The one source of every ε that is stated for data that was trained on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vaultgemma.privacy.lineage import Spending


class Total(NamedTuple):
    """None stands for no finite ε."""

    spent: float | None  # Of the charged steps. It holds only if no stop and no setting was chosen from a result.
    planned: float | None  # Of the whole plans. It holds however they were.


def total(runs: Sequence[Spending], delta: float, together: Sequence[tuple[str, ...]] = ()) -> Total:
    """Guarantee: for a unit that is in all these runs. Only those in one set of `together` count as planned at once."""
    from vaultgemma.privacy import accounting, adaptive  # Late: they take a second, and opening a model needs no ε.

    runs = sorted(runs, key=lambda run: run.run_id)  # Or the last digit could depend on who asks.
    choices: dict[object, list[Spending]] = {}
    for place, run in enumerate(runs):
        choices.setdefault(next((ids for ids in together if run.run_id in ids), place), []).append(run)
    planned = adaptive.total([tuple(run.mechanism for run in choice) for choice in choices.values()], delta)
    if math.isinf(planned):
        return Total(None, None)
    return Total(accounting.composed([(run.mechanism, run.draws) for run in runs], delta), planned)
