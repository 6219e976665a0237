"""What lies behind a set of weights: our runs, with what each has spent, and training by others."""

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

    def protected(self) -> tuple[Spending, ...]:
        """The runs whose data no later run has declared public."""
        first = max((index for index, run in enumerate(self.runs) if run.earlier_data == "public"), default=0)
        return self.runs[first:]

    def composed(self) -> tuple[Spending, ...]:
        """The runs that a unit of the last one may have been in."""
        return self.sharing(self.runs[-1].data_id)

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
        return cls(tuple(record["foreign"]), tuple(Spending(**run) for run in runs), record.get("side_by_side", 0))
