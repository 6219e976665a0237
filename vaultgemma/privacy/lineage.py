"""What lies behind a set of weights: our runs, with what each has spent, and training by others."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from vaultgemma.errors import InputError
from vaultgemma.privacy.mechanism import Mechanism

# What the user declares about the data of the runs before a run: that it may share units with this run's, that it
# shares none, or that it needs no protection.
EarlierData = Literal["overlapping", "disjoint", "public"]


@dataclass(frozen=True, kw_only=True)
class Spending:
    """One run, as its ledger stood."""

    run_id: str
    mechanism: Mechanism
    draws: int
    data_id: str
    not_private: tuple[str, ...] = ()
    earlier_data: EarlierData = "overlapping"
    silo: str | None = None  # Its name, if the run was part of a federation.

    def __post_init__(self) -> None:
        self.mechanism.draws_by_phase(self.draws)
        if self.earlier_data not in get_args(EarlierData):
            raise InputError(f"earlier_data is {self.earlier_data!r}; set it to {' or '.join(get_args(EarlierData))}.")


@dataclass(frozen=True)
class Lineage:
    foreign: tuple[str, ...] = ()  # Names of weights whose training no ledger of ours saw.
    runs: tuple[Spending, ...] = ()  # Oldest first.
    side_by_side: int = 0  # In a federation's model, how many of the last runs are its silos.
    declared: tuple[EarlierData, ...] = ()  # What each of those silos said of the runs before the federation.
    together: tuple[tuple[str, ...], ...] = ()  # Sets of runs, by id, that were all planned before any made a step.

    def followed_by(self, runs: Sequence[Spending], together: Iterable[tuple[str, ...]] = ()) -> "Lineage":
        """With runs that all began from these weights.

        Guarantee: they compose. A run's `earlier_data` is about these weights and not about the runs beside it, and it
        counts only if they all say the same.
        """
        said = {run.earlier_data for run in runs}
        first = said.pop() if len(said) == 1 else "overlapping"
        beside = (dataclasses.replace(run, earlier_data="overlapping" if i else first) for i, run in enumerate(runs))
        return Lineage(self.foreign, (*self.runs, *beside), together=tuple(dict.fromkeys((*self.together, *together))))

    def federated(self, silos: Sequence[Spending], together: Iterable[tuple[str, ...]] = ()) -> "Lineage":
        """That of a federation's model, which began from these weights."""
        declared = tuple(run.earlier_data for run in silos)
        return dataclasses.replace(self.followed_by(silos, together), side_by_side=len(silos), declared=declared)

    def parts(self) -> tuple["Lineage", tuple[Spending, ...]]:
        """The inverse of `federated`: the starting weights' lineage, and the silos' runs as their ledgers have them."""
        count = len(self.runs) - self.side_by_side
        silos = self.runs[count:]
        # Exports before version 3 keep only what all the silos agreed on.
        said = self.declared or [run.earlier_data for run in silos[:1]] * len(silos)
        silos = tuple(dataclasses.replace(run, earlier_data=own) for run, own in zip(silos, said, strict=True))
        return Lineage(self.foreign, self.runs[:count], together=self.together), silos

    def of_silo(self, name: str) -> "Lineage":
        """The runs of a federation that count for one silo's units, with its own newest run last."""
        start, silos = self.parts()
        return start.followed_by(sorted(related(silos, name), key=lambda run: run.silo == name))

    def protected(self) -> tuple[Spending, ...]:
        """The runs whose data no later run has declared public."""
        first = max((index for index, run in enumerate(self.runs) if run.earlier_data == "public"), default=0)
        return self.runs[first:]

    def composed(self) -> tuple[Spending, ...]:
        """The runs that a unit of the last one, or of every silo, may have been in."""
        if not self.side_by_side:
            return self.sharing(self.runs[-1].data_id)
        start, silos = self.parts()
        met = {run.run_id for silo in silos for run in start.followed_by([silo]).composed()}
        return tuple(run for run in self.runs if run.run_id in met)

    def of_data(self, data_id: str) -> tuple[Spending, ...]:
        """The runs that a unit of any protected run's data may have been in, whether before that run or after it."""
        start, silos = self.parts()
        views = [Lineage(runs=start.runs[:end]) for end in range(1, len(start.runs) + 1)]
        met: set[str] = set()
        for view in [*views, *(start.followed_by([silo]) for silo in silos)]:
            if view.runs[-1].data_id == data_id:
                met.update(run.run_id for run in view.composed())
            elif any(run.data_id == data_id for run in view.composed()):
                met.add(view.runs[-1].run_id)
        return tuple(run for run in self.protected() if run.run_id in met)

    def sharing(self, data_id: str) -> tuple[Spending, ...]:
        """The runs that a unit of this data may have been in.

        Guarantee: a declaration of disjoint data counts only for the data that it was made about, and only until a
        run on other data follows.
        """
        protected = self.protected()
        for index in reversed(range(len(protected))):
            if protected[index].data_id != data_id:
                break
            if protected[index].earlier_data == "disjoint":
                return protected[index:]
        return protected

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        runs = (
            run | {"mechanism": Mechanism.from_dict(run["mechanism"]), "not_private": tuple(run["not_private"])}
            for run in record["runs"]
        )
        return cls(
            tuple(record["foreign"]),
            tuple(Spending(**run) for run in runs),
            record.get("side_by_side", 0),
            tuple(record.get("declared", ())),
            tuple(map(tuple, record.get("together", ()))),
        )


def related(runs: Sequence[Spending], silo: str) -> list[Spending]:
    """Among a federation's runs, those of one silo and those of any other on the same data."""
    own = {run.data_id for run in runs if run.silo == silo}
    return [run for run in runs if run.data_id in own]


def furthest(*records: Iterable[Spending]) -> tuple[Spending, ...]:
    """Each run once, with the most draws that any record gives it, and every reason why it is not private."""
    found: dict[str, Spending] = {}
    for run in (run for record in records for run in record):
        known = found.get(run.run_id, run)
        reasons = tuple(dict.fromkeys((*known.not_private, *run.not_private)))
        draws = min(max(known.draws, run.draws), known.mechanism.steps)
        found[run.run_id] = dataclasses.replace(known, draws=draws, not_private=reasons)
    return tuple(found.values())
