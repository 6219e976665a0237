"""The guarantee of a set of weights as a record, which is the content of privacy.json. statement.py words it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from vaultgemma.privacy import if_honest, schemes, statement
from vaultgemma.privacy.account import Account
from vaultgemma.privacy.lineage import EarlierData, Lineage, Spending, total


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run behind the weights, taken alone."""

    data_id: str
    silo: str | None = None
    unit: str
    steps: int
    own_epsilon: float | None
    delta: float
    data: EarlierData  # How its data stands to that of the report.
    sources: list[str] = field(default_factory=list)  # If that data is a mix.
    own_epsilon_if_honest: float | None = None


@dataclass(frozen=True, kw_only=True)
class IfHonest:
    """The figures that silos' shared noise gives, beside those that trust nobody. All are None where none is shared."""

    epsilon_if_honest: float | None = None
    planned_epsilon_if_honest: float | None = None
    honesty_assumed: str | None = None

    @staticmethod
    def among(fields: dict[str, Any]) -> dict[str, Any]:
        """These three of a report's fields."""
        return {name: fields[name] for name in vars(IfHonest())}


@dataclass(frozen=True, kw_only=True)
class DataTotal(IfHonest):
    """One data set's guarantee, over every run that may have read it."""

    data_id: str
    unit: str
    runs: int
    delta: float
    epsilon: float | None
    planned_epsilon: float | None


@dataclass(frozen=True, kw_only=True)
class AccountTotal(IfHonest):
    """A data set's guarantee over all that its account holds, whether or not that lies behind these weights."""

    data_id: str
    unit: str | None
    entries: int
    delta: float
    epsilon: float | None  # Of the whole plans, had they all been fixed beforehand.
    planned_epsilon: float | None  # However they were chosen. The cap is held against this.
    budget: float | None
    notes: list[str]
    presence_protected: bool = False  # As in a `Report`, for every entry.


@dataclass(frozen=True, kw_only=True)
class SearchSummary:
    """The search that chose a run's settings. The report's ε counts it."""

    keys: list[str]
    trials: int
    trial_mechanism: dict[str, Any]
    training_epsilon: float | None  # Of the trials and the run's whole plan.
    validation_epsilon: float | None  # Of the score. None if public text decided.
    is_split: bool  # No unit bears both, so the larger counts.


@dataclass(frozen=True, kw_only=True)
class Report(IfHonest):
    """docs/formats.md explains each field. An ε of None is not finite. The defaults are for weights of no run."""

    version: int = 1
    private: bool = False
    not_private_because: list[str] = field(default_factory=lambda: [statement.UNSEEN])
    epsilon: float | None = None
    planned_epsilon: float | None = None
    own_epsilon: float | None = None
    delta: float | None = None
    unit: str | None = None
    adjacency: str = "zero-out"
    covers: str | None = None
    presence_protected: bool = False  # Whether ε is also for adding or removing a unit.
    steps_charged: int = 0
    steps_planned: int = 0
    mechanism: dict[str, Any] | None = None
    accountant: str = "privacy loss distributions (dp-accounting)"
    data_id: str | None = None
    sources: list[str] = field(default_factory=list)
    public_ids: list[str] = field(default_factory=list)  # Of the text that any run behind these had as data.public.
    search: SearchSummary | None = None
    earlier_runs: list[RunSummary] = field(default_factory=list)
    data_sets: list[DataTotal] = field(default_factory=list)
    accounts: list[AccountTotal] = field(default_factory=list)  # As they stood when this report was made.
    starting_weights: list[str] = field(default_factory=list)
    stopping: str = statement.STOPPING
    silo: str | None = None
    outside_the_guarantee: list[str] = field(default_factory=list)

    @property
    def claim(self) -> str:
        return statement.claim(self.planned_epsilon, self.delta, private=self.private)

    def in_words(self) -> str:
        return statement.in_words(self)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """The inverse of `as_dict`. An older privacy.json lacks some keys."""
        parts: dict[str, Any] = {
            "earlier_runs": [RunSummary(**run) for run in content.get("earlier_runs", ())],
            "search": SearchSummary(**content["search"]) if content.get("search") else None,
            "data_sets": [DataTotal(**data) for data in content.get("data_sets", ())],
            "accounts": [AccountTotal(**found) for found in content.get("accounts", ())],
        }
        return cls(**(content | parts))


def in_words(report: dict[str, Any]) -> str:
    """What `runs.read_report` returns or a privacy.json holds, for a reader. Each paragraph is one line."""
    return from_dict(report).in_words()


def from_dict(report: dict[str, Any]) -> Report:
    """A run's or a federation's."""
    from vaultgemma.privacy.federation import FederationReport  # Late: it builds on this module.

    return (FederationReport if "silos" in report else Report).from_dict(report)


def of_lineage(lineage: Lineage) -> Report:
    """The guarantee that weights give the units of the last run in a chain.

    Guarantee: epsilon is composed over every run that such a unit may have been in. `private` is true only if it is
    finite and no start of any run broke a rule.
    """
    *earlier, own = lineage.runs
    mechanism, composed = own.mechanism, lineage.composed()
    spent, planned = total(composed, mechanism.delta, lineage.together)
    summaries = [summary(run, lineage, composed) for run in earlier]
    about_start = statement.about_starting_weights(lineage.foreign, summaries, mechanism.unit)
    if any(run.silo for run in lineage.runs):
        about_start.append(statement.SILOS)
    return Report(
        **verdict(lineage, planned),
        **if_honest.of_runs(composed, mechanism.delta, lineage),
        epsilon=spent,
        planned_epsilon=planned,
        own_epsilon=total([dataclasses.replace(own, search=None)], mechanism.delta).spent,
        delta=mechanism.delta,
        unit=mechanism.unit,
        steps_charged=own.draws,
        steps_planned=mechanism.steps,
        mechanism={"name": schemes.of(mechanism).name, "bands": mechanism.bands, **dataclasses.asdict(mechanism)},
        data_id=own.data_id,
        sources=list(own.sources),
        public_ids=sorted(lineage.public_ids),
        search=_search_summary(own),
        earlier_runs=summaries,
        data_sets=data_totals(lineage, histories(lineage)),
        starting_weights=about_start,
        silo=own.silo,
    )


def verdict(lineage: Lineage, planned_epsilon: float | None) -> dict[str, Any]:
    """The fields of a chain's `Report` that say whether there is a guarantee, and what it covers."""
    unit, reasons = lineage.runs[-1].mechanism.unit, _why_not_private(lineage)
    if planned_epsilon is None and not reasons:
        reasons.append("Together with the earlier runs, the noise is too little for a finite ε.")
    padded = [bool(run.mechanism.paddings) for run in lineage.protected()]
    padded += [bool(run.search.score.paddings) for run in lineage.protected() if run.search and run.search.score]
    outside = [*dict.fromkeys(assumption for run in lineage.protected() for assumption in run.assumptions)]
    outside += statement.outside_the_guarantee(unit)
    if any(run.silo for run in lineage.runs):
        outside.append(statement.REPLY_TIMES)
    return {
        "private": not reasons,
        "not_private_because": reasons,
        "covers": statement.covers(unit, padded),
        "presence_protected": all(padded) and not reasons,
        "outside_the_guarantee": outside,
    }


def _search_summary(run: Spending) -> SearchSummary | None:
    if (search := run.search) is None:
        return None
    delta, unscored = run.mechanism.delta, dataclasses.replace(search, score=None)
    score = search.score and dataclasses.replace(run, mechanism=search.score, draws=1, search=None)
    return SearchSummary(
        keys=list(search.keys),
        trials=len(search.trial_ids),
        trial_mechanism=dataclasses.asdict(search.trial),
        training_epsilon=total([dataclasses.replace(run, search=unscored)], delta).planned,
        validation_epsilon=total([score], delta).planned if score else None,
        is_split=search.is_split,
    )


def of_account(account: Account, data_id: str) -> AccountTotal:
    """Guarantee: an account that holds anything without a guarantee has no finite total."""
    items = account.items.values()
    units = sorted({item.mechanism.unit for item in items})
    exposing = sum(not item.is_private for item in items)
    notes = [*account.gaps]
    if exposing:
        notes.append(statement.without_exposing(exposing, len(items), account.total.planned))
    if len(units) > 1:
        notes.append(statement.SEVERAL_UNITS)
    elif units == ["sequence"] and len({item.mechanism.dataset_size for item in items}) > 1:
        notes.append(statement.OTHER_SEQUENCES)
    if len(padded := {bool(item.mechanism.paddings) for item in items}) > 1:
        notes.append(statement.PARTLY_PADDED)
    spent, planned = (None, None) if exposing else account.total
    if account.budget is not None and (planned is None or planned > account.budget):
        notes.insert(0, statement.OVER_ITS_CAP)
    return AccountTotal(
        **({} if exposing else if_honest.of_items([*items], account.delta)),
        data_id=data_id,
        unit=" or ".join(units) or None,
        entries=len(items),
        delta=account.delta,
        epsilon=spent,
        planned_epsilon=planned,
        budget=account.budget,
        presence_protected=padded == {True} and not exposing and not account.gaps,
        notes=notes,
    )


def summary(run: Spending, lineage: Lineage, composed: Sequence[Spending]) -> RunSummary:
    """`composed` are the runs that the report's own ε counts."""
    data: EarlierData = "public"
    if run in composed:
        data = "overlapping"
    elif run in lineage.protected():
        data = "disjoint"
    mechanism = run.mechanism
    return RunSummary(
        data_id=run.data_id,
        silo=run.silo,
        unit=mechanism.unit,
        steps=run.draws,
        own_epsilon=total([run], mechanism.delta).spent,
        delta=mechanism.delta,
        data=data,
        sources=list(run.sources),
        own_epsilon_if_honest=if_honest.of_runs([run], mechanism.delta, lineage).get("epsilon_if_honest"),
    )


def histories(lineage: Lineage) -> list[Lineage]:
    """For each run of a chain, the lineage that ends with it."""
    return [Lineage(runs=lineage.runs[:end]) for end in range(1, len(lineage.runs) + 1)]


def data_totals(lineage: Lineage, histories: Sequence[Lineage]) -> list[DataTotal]:
    """Each protected data set's total, at the delta of its last run. `histories` has one for each run.

    Guarantee: it counts the runs before one on that data, and those after, unless a declaration sets them apart. A mix
    stands for each of its sources, but for those that a run declared public.
    """
    totals = []
    last_runs = {data_id: run for run in lineage.protected() for data_id in run.sources or [run.data_id]}
    public = {data_id for run in lineage.runs if run not in lineage.protected() for data_id in run.data_ids}
    for data_id, last in last_runs.items():
        if last.sources and data_id in public | lineage.public_ids:
            continue
        met: set[str] = set()
        for history in histories:
            if data_id in history.runs[-1].data_ids:
                met.update(run.run_id for run in history.composed())
            elif any(data_id in run.data_ids for run in history.composed()):
                met.add(history.runs[-1].run_id)
        runs = [run for run in lineage.protected() if run.run_id in met]
        unit, delta = last.mechanism.unit, last.mechanism.delta
        spent, planned = total(runs, delta, lineage.together)
        figures: dict[str, Any] = {"epsilon": spent, "planned_epsilon": planned}
        figures |= if_honest.of_runs(runs, delta, lineage)
        totals.append(DataTotal(data_id=data_id, unit=unit, runs=len(runs), delta=delta, **figures))
    return totals


def _why_not_private(lineage: Lineage) -> list[str]:
    *earlier, own = lineage.runs
    reasons = [*own.not_private, *_lack_of_noise(own)]
    for run in earlier:
        inherited = list(run.not_private)
        if run in lineage.protected():
            inherited += _lack_of_noise(run)
        else:  # What the tokenizer quotes of that run's text is public. It is checked anew against each later text.
            inherited = [reason for reason in inherited if not statement.is_about_tokenizer(reason)]
        place = f"the silo {run.silo}" if run.silo else "an earlier run behind the starting weights"
        reasons += [f"In {place}: {reason}" for reason in inherited]
    units = sorted({run.mechanism.unit for run in lineage.composed()})
    if len(units) > 1:
        reasons.append(f"Its runs protect different units ({', '.join(units)}), so they do not compose.")
    return reasons


def _lack_of_noise(run: Spending) -> list[str]:
    if run.mechanism.clip_norm is None:
        return ["privacy.enabled is false: this is a baseline with neither clipping nor noise."]
    if total([run], run.mechanism.delta).planned is None:
        return ["The noise is absent, or too little for a finite ε."]
    return []
