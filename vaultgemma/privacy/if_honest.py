"""A total in which silos' shared noise counts: each run that shared it is replaced by what its sums are to one person.

The result goes through `lineage.total` like any other runs. Runs can be in one sum only if they have the same terms and
are of different silos. For those of m silos there are two bounds:

- Cut each sum's honest noise into m independent parts, and give each silo's draw one. The sum is a function of those
  draws, so they compose as usual, in whatever order they were planned. With one silo that is exact.
- options/mixture.py is tighter where noise is low, and takes plans that were all made before any result.

Which silos hold a person is taken as given, and not as chosen from a result. No cap is held against these figures.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from vaultgemma.privacy import account, statement
from vaultgemma.privacy.ledger import other_silos_of
from vaultgemma.privacy.lineage import Lineage, Spending, Total, total
from vaultgemma.privacy.options import shared_noise
from vaultgemma.privacy.options.terms import SharedNoise


def of_runs(runs: Sequence[Spending], delta: float, lineage: Lineage) -> dict[str, Any]:
    """The fields of a `report.IfHonest` for a unit that is in all these runs of the lineage, or none.

    Guarantee: a silo whose own weights lie behind the lineage's has only the ε with no trust, as have its partners.
    """
    shown, groups = _shown(lineage), dict[SharedNoise, list[Spending]]()
    for run in runs:
        if (terms := run.mechanism.shared) and terms not in shown:
            groups.setdefault(terms, []).append(run)
    if not groups:
        return {}
    # Not by their ids, which a server or a peer chooses, and could take from a run that it wants left out.
    others = [run for run in runs if run.mechanism.shared not in groups]
    summed = [run for group in groups.values() for run in _as_summed(group, lineage.together)]
    return _fields(total([*others, *summed], delta, lineage.together), [*groups])


def of_items(items: Sequence[account.Item], delta: float) -> dict[str, Any]:
    """The same for the entries of an account. Guarantee: two silos that read one data set share the noise of a sum."""
    silos: dict[SharedNoise | None, set[str]] = {}
    for item in items:
        silos.setdefault(item.mechanism.shared, set()).add(item.silo or item.id)
    if not (terms := [each for each in silos if each]):
        return {}
    seen = [shared_noise.if_honest(item.mechanism, len(silos[item.mechanism.shared])) for item in items]
    replaced = [dataclasses.replace(item, mechanism=mechanism) for item, mechanism in zip(items, seen, strict=True)]
    return _fields(account.total(replaced, delta), terms)


def _fields(found: Total, terms: Sequence[SharedNoise]) -> dict[str, Any]:
    assumed = "; and that ".join(dict.fromkeys(map(statement.honesty, terms)))
    return {"epsilon_if_honest": found.spent, "planned_epsilon_if_honest": found.planned, "honesty_assumed": assumed}


def _shown(lineage: Lineage) -> set[SharedNoise | None]:
    """The terms of each earlier federation of which a silo's own folder, and not the model, was trained on from."""
    foreign, last = list(lineage.foreign), lineage.runs[-1]
    if not lineage.side_by_side and foreign[-1:] == [other_silos_of(last.silo or "")]:
        foreign.pop()  # A silo's own report, whose ε if honest is for the sums.
    present = {run.mechanism.shared for run in lineage.runs[-(lineage.side_by_side or 1) :]}
    return {run.mechanism.shared for run in lineage.runs if other_silos_of(run.silo or "") in foreign} - present


def _as_summed(runs: Sequence[Spending], together: Sequence[tuple[str, ...]]) -> list[Spending]:
    """Guarantee: for runs on the same terms, the result reveals of a person in all of them no less than the sums do."""
    silos = len({run.silo for run in runs})
    in_parts = [dataclasses.replace(run, mechanism=shared_noise.if_honest(run.mechanism, silos)) for run in runs]
    own_ids = {run.run_id for run in runs}
    if silos == 1 or len(own_ids) < len(runs) or not any(own_ids <= set(ids) for ids in together):
        return in_parts
    from vaultgemma.privacy.options import mixture  # Late: it takes a second, and opening a model needs no ε.

    if (mixed := mixture.of_runs(runs)) is None:
        return in_parts
    delta = mixed.mechanism.delta
    by_mixture, by_parts = (total(each, delta, together).planned for each in ([mixed], in_parts))
    return [mixed] if by_mixture is not None and (by_parts is None or by_mixture < by_parts) else in_parts
