"""The guarantee of a federation's model: each silo's total, and one for a person who is in them all.

Its silos are the last runs of its lineage, side by side. A run that starts from the model takes them for a chain.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from vaultgemma.privacy import if_honest, report, schemes, statement
from vaultgemma.privacy.ledger import other_silos_of
from vaultgemma.privacy.lineage import Lineage, Spending, total
from vaultgemma.privacy.report import IfHonest, Report, RunSummary


@dataclass(frozen=True, kw_only=True)
class SiloSummary(RunSummary, IfHonest):
    """One run of a silo. What a `RunSummary` lacks, but for the mechanism, is the silo's total as in its own report."""

    mechanism: dict[str, Any]
    epsilon: float | None = None
    planned_epsilon: float | None = None
    private: bool = True
    total_delta: float | None = None
    presence_protected: bool = False

    @property
    def claim(self) -> str:
        return statement.claim(self.planned_epsilon, self.total_delta or self.delta, private=self.private)


@dataclass(frozen=True, kw_only=True)
class FederationReport(Report):
    silos: list[SiloSummary] = field(default_factory=list)
    federation: dict[str, Any] | None = None  # For a federation's folder: its rounds, and those of its stored model.

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_dict().items() if key != "federation" or value}

    def in_words(self) -> str:
        lines = self._silos_in_words() if self.private else [super().in_words()]
        if self.federation:
            lines += ["", _about_rounds(**self.federation)]
        return "\n".join(lines)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return super().from_dict(content | {"silos": [SiloSummary(**run) for run in content["silos"]]})

    def _silos_in_words(self) -> list[str]:
        by_silo = collections.defaultdict(list)
        for run in self.silos:
            by_silo[run.silo].append(run)
        lines = [
            f"This model was trained across silos, by {(self.mechanism or {})['name']}. Each has its own guarantee, "
            "under zero-out adjacency, which counts every run on its data:"
        ]
        for name, runs in by_silo.items():
            last, steps = runs[-1], sum(run.steps for run in runs)
            spent = statement.format_epsilon(last.epsilon)
            own = f"- {name}: {last.claim} for each {last.unit}. After {steps:,} steps it has spent ε = {spent}."
            lines.append(" ".join([own, *statement.if_honest(last)]))
        lines += ["", *assumed] if (assumed := statement.assumed(self, *self.silos, *self.data_sets)) else []
        in_all = f"{statement.SILOS} With one {self.unit} in every silo it is {self.claim}."
        in_all = " ".join([in_all, *statement.if_honest(self)])
        lines += ["", self.covers or statement.covers(self.unit), in_all, statement.spent(self), ""]
        return lines + statement.limits(self, {each for run in self.silos for each in (run.data_id, *run.sources)})


def joined(start: Lineage, silos: Sequence[Spending], together: Iterable[tuple[str, ...]] = ()) -> Lineage:
    """The lineage of a model that these silos' runs trained from the `start`."""
    declared = tuple(run.earlier_data for run in silos)
    return dataclasses.replace(start.followed_by(silos, together), side_by_side=len(silos), declared=declared)


def parts(lineage: Lineage) -> tuple[Lineage, list[Spending]]:
    """The inverse of `joined`: the start, and the silos' runs as their own ledgers have them."""
    count = len(lineage.runs) - lineage.side_by_side
    silos, declared = lineage.runs[count:], lineage.declared
    if not declared:  # Exports before version 3 keep only what all the silos agreed on, in the first.
        declared = tuple(silos[0].earlier_data for _ in silos)
    as_declared = [dataclasses.replace(run, earlier_data=said) for run, said in zip(silos, declared, strict=True)]
    return Lineage(lineage.foreign, lineage.runs[:count], together=lineage.together), as_declared


def last_runs(lineage: Lineage) -> tuple[Spending, ...]:
    """Those that made the weights: a federation's silos, or else one run, or none."""
    return lineage.runs[-(lineage.side_by_side or 1) :]


def related(runs: Sequence[Spending], silo: str | None) -> list[Spending]:
    """Among a federation's runs, those of one silo and those of any other on the same data, or on a part of it."""
    own = {data_id for run in runs if run.silo == silo for data_id in run.data_ids}
    return [run for run in runs if run.data_ids & own]


def met_by_all(lineage: Lineage) -> list[Spending]:
    """The runs that a person who is in every silo may have been in."""
    start, silos = parts(lineage)
    met = {run.run_id for silo in silos for run in start.followed_by([silo]).composed()}
    return [run for run in lineage.runs if run.run_id in met]


def report_of(lineage: Lineage) -> FederationReport:
    """Guarantee: epsilon is for a person who has one unit in every silo, whatever each silo takes for a unit."""
    start, silos = parts(lineage)
    histories = [start.followed_by([silo]) for silo in silos]
    composed = met_by_all(lineage)
    unit = " or ".join(sorted({run.mechanism.unit for run in composed}))
    delta = max(run.mechanism.delta for run in silos)
    spent, planned = total(composed, delta, lineage.together)
    methods = " or ".join(sorted({schemes.of(run.mechanism).name for run in silos}))
    earlier = [report.summary(run, lineage, composed) for run in start.runs]

    # The runs taken as a chain, with one name for their units, give the verdict and the limits.
    alike = [dataclasses.replace(run, mechanism=dataclasses.replace(run.mechanism, unit=unit)) for run in lineage.runs]
    return FederationReport(
        **report.verdict(Lineage(runs=tuple(alike)), planned),
        **if_honest.of_runs(composed, delta, lineage),
        epsilon=spent,
        planned_epsilon=planned,
        own_epsilon=total(silos, delta, lineage.together).spent,
        delta=delta,
        unit=unit,
        steps_charged=sum(run.draws for run in silos),
        steps_planned=sum(run.mechanism.steps for run in silos),
        mechanism={"name": f"{methods}, in each silo"},
        public_ids=sorted(lineage.public_ids),
        earlier_runs=earlier,
        data_sets=report.data_totals(lineage, report.histories(start) + histories),
        starting_weights=statement.about_starting_weights(lineage.foreign, earlier, unit),
        silos=[_silo_summary(run, lineage, composed) for run in lineage.runs[len(start.runs) :]],
    )


def _silo_summary(run: Spending, lineage: Lineage, composed: Sequence[Spending]) -> SiloSummary:
    start, silos = parts(lineage)
    own_last = sorted(related(silos, run.silo), key=lambda other: other.silo == run.silo)
    start = dataclasses.replace(start, foreign=(*start.foreign, other_silos_of(run.silo or "")))  # As its ledger says.
    own = report.of_lineage(start.followed_by(own_last))
    return SiloSummary(
        **vars(report.summary(run, lineage, composed)),
        mechanism=dataclasses.asdict(run.mechanism),
        epsilon=own.epsilon,
        planned_epsilon=own.planned_epsilon,
        **IfHonest.among(vars(own)),
        private=own.private,
        total_delta=own.delta,
        presence_protected=own.presence_protected,
    )


def _about_rounds(rounds: int | None, model_round: int | None, has_model: bool) -> str:
    stored = "from a round that it does not record" if model_round is None else f"from round {model_round:,}"
    model = f"The stored model is {stored}." if has_model else "No model is stored yet."
    return f"These figures count all that the silos are known to have spent, in {rounds or 0:,} rounds. {model}"
