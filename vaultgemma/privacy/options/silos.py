"""A silo's run, which must also count the other runs that its server says have read its data."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage, Spending


def note_beside(ledger: Ledger, told: Lineage) -> bool:
    """Record those runs in the silo's ledger, and return whether any of that is news.

    Guarantee: nothing is ever taken back, so a server can raise the reported ε and never lower it.
    """
    others = (run for run in told.runs if run.run_id != ledger.own().run_id)
    runs = furthest(ledger.beside.runs, others)
    if runs == ledger.beside.runs:
        return False
    ledger.set_beside(Lineage(runs=runs, together=ledger.beside.together or told.together[:1]))
    return True


def as_planned(ledger: Ledger) -> Lineage:
    """Guarantee: the silo's lineage with no count of draws under the true one, now or after any later charge."""
    lineage, going_on = ledger.lineage(), {run.run_id for run in (*ledger.beside.runs, ledger.own())}
    runs = [
        dataclasses.replace(run, draws=run.mechanism.steps) if run.run_id in going_on else run for run in lineage.runs
    ]
    return dataclasses.replace(lineage, runs=tuple(runs))


def with_brought(known: Sequence[Spending], brought: Iterable[Spending]) -> list[Spending]:
    """A server's runs, after those that silos told it of. Guarantee: one that is among both counts once."""
    ids = {run.run_id for run in known}
    return [*(run for run in brought if run.run_id not in ids), *known]


def furthest(*records: Iterable[Spending]) -> tuple[Spending, ...]:
    """Each run once, with the most draws that any record gives it, and every reason why it is not private."""
    found: dict[str, Spending] = {}
    for run in itertools.chain(*records):
        known = found.get(run.run_id, run)
        reasons = tuple(dict.fromkeys((*known.not_private, *run.not_private)))
        draws = min(max(known.draws, run.draws), known.mechanism.steps)
        found[run.run_id] = dataclasses.replace(known, draws=draws, not_private=reasons)
    return tuple(found.values())
