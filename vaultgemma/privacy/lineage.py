"""What lies behind a set of weights: our runs, with what each has spent, and the total that follows for a unit."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

from vaultgemma.errors import InputError
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import selection

# What the user declares about the data of the runs before a run: that it may share units with this run's, that it
# shares none, or that it needs no protection.
EarlierData = Literal["overlapping", "disjoint", "public"]
_LISTS = ("not_private", "sources", "assumptions", "public_ids")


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
    sources: tuple[str, ...] = ()  # If the data is a mix, the ids of the prepared folders in it.
    assumptions: tuple[str, ...] = ()  # What that mix takes as given.
    public_ids: tuple[str, ...] = ()  # Of the folders that it first trained on without noise, as declared public.
    search: selection.Search | None = None  # That chose its settings.

    @property
    def data_ids(self) -> frozenset[str]:
        """Guarantee: a run on a mix is a run on each of its sources."""
        return frozenset(self.sources or [self.data_id])

    def __post_init__(self) -> None:
        self.mechanism.draws_by_phase(self.draws)
        if self.earlier_data not in get_args(EarlierData):
            raise InputError(f"earlier_data is {self.earlier_data!r}; set it to {' or '.join(get_args(EarlierData))}.")


@dataclass(frozen=True)
class Lineage:
    foreign: tuple[str, ...] = ()  # Names of weights whose training no ledger of ours saw.
    runs: tuple[Spending, ...] = ()  # Oldest first.
    side_by_side: int = 0  # How many of the last runs trained the weights at once. federation.py reads them.
    declared: tuple[EarlierData, ...] = ()  # What each of those said of the runs before them.
    together: tuple[tuple[str, ...], ...] = ()  # Sets of runs, by id, that were all planned before any made a step.

    def followed_by(self, runs: Sequence[Spending], together: Iterable[tuple[str, ...]] = ()) -> "Lineage":
        """With runs that all began from these weights.

        Guarantee: they compose. A run's `earlier_data` is about these weights and not about the runs beside it, and it
        counts only if they all say the same.
        """
        said = {run.earlier_data for run in runs}
        first = said.pop() if len(said) == 1 else "overlapping"
        beside = [dataclasses.replace(run, earlier_data=first) for run in runs[:1]]
        beside += [dataclasses.replace(run, earlier_data="overlapping") for run in runs[1:]]
        done = {run.run_id for run in self.runs}  # No later plan was made with these, whatever a server says.
        sets = (*self.together, *(tuple(each for each in ids if each not in done) for ids in together))
        return Lineage(self.foreign, (*self.runs, *beside), together=tuple(dict.fromkeys(sets)))

    @property
    def public_ids(self) -> frozenset[str]:
        return frozenset(data_id for run in self.runs for data_id in run.public_ids)

    def protected(self) -> tuple[Spending, ...]:
        """The runs whose data no later run has declared public."""
        first = max((index for index, run in enumerate(self.runs) if run.earlier_data == "public"), default=0)
        return self.runs[first:]

    def composed(self) -> tuple[Spending, ...]:
        """The runs that a unit of the last one may have been in."""
        return self.sharing(self.runs[-1].data_ids)

    def sharing(self, data_ids: frozenset[str]) -> tuple[Spending, ...]:
        """The runs that a unit of this data may have been in.

        Guarantee: a declaration of disjoint data counts only for the data that it was made about, and only until a
        run follows that leaves out any of it.
        """
        protected = self.protected()
        for index in reversed(range(len(protected))):
            if not data_ids <= protected[index].data_ids:
                break
            if protected[index].earlier_data == "disjoint":
                return protected[index:]
        return protected

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        runs = []
        for run in record["runs"]:
            lists = {name: tuple(run.get(name, ())) for name in _LISTS}
            mechanism, search = Mechanism.from_dict(run["mechanism"]), selection.Search.from_dict(run.get("search"))
            runs.append(Spending(**run | lists | {"mechanism": mechanism, "search": search}))
        return cls(
            tuple(record["foreign"]),
            tuple(runs),
            record.get("side_by_side", 0),
            tuple(record.get("declared", ())),
            tuple(map(tuple, record.get("together", ()))),
        )


class Total(NamedTuple):
    """None stands for no finite ε."""

    spent: float | None  # Of the charged steps. It holds only if no stop and no setting was chosen from a result.
    planned: float | None  # Of the whole plans. It holds however they were.


def total(runs: Sequence[Spending], delta: float, together: Sequence[tuple[str, ...]] = ()) -> Total:
    """Guarantee: it is for a unit that is in all these runs, oldest first. Only `together` were planned at once."""
    is_in_order = not any(run.silo for run in runs)  # A server tells a silo of other runs in any order.
    by_id = sorted(range(len(runs)), key=lambda at: runs[at].run_id)  # Or the last digit could depend on who asks.
    totals = []
    for read in itertools.product(*(selection.cases(run.mechanism, run.draws, run.search) for run in runs)):
        choices: dict[object, tuple[Mechanism, ...]] = {}
        for at in range(len(runs)) if is_in_order else by_id:
            choice = next((ids for ids in together if runs[at].run_id in ids), at)
            choices[choice] = (*choices.get(choice, ()), *(mechanism for mechanism, _ in read[at]))
        totals.append(of_choices([*choices.values()], [each for at in by_id for each in read[at]], delta, is_in_order))
    return Total(*(None if None in figures else max(figures) for figures in zip(*totals, strict=True)))


def of_choices(
    choices: list[tuple[Mechanism, ...]], charged: list[tuple[Mechanism, int]], delta: float, is_in_order: bool
) -> Total:
    """The one source of every ε that is stated for data that was read. Each choice holds plans made at one time."""
    from vaultgemma.privacy import accounting  # Late: it takes a second, and opening a model needs no ε.
    from vaultgemma.privacy.options import adaptive

    planned = adaptive.total(choices, delta, is_in_order=is_in_order)
    return Total(None, None) if math.isinf(planned) else Total(accounting.composed(charged, delta), planned)
