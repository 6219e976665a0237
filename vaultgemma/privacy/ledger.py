"""The record of draws spent: one file per charge, never rewritten. A checkpoint restore does not rewind it."""

import dataclasses
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy.lineage import EarlierData, Lineage, Spending, furthest
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.storage import files

_VERSION = 4


class LostRaceError(RunError):
    """Another process wrote to this ledger first."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """The weights that a run starts from, where they are not random."""

    source: str  # As the user named it.
    weights_digest: str
    model: dict[str, Any]  # The settings that came with the weights.
    stop_ids: list[int]
    lineage: Lineage
    earlier_data: EarlierData


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run commits to before its first draw."""

    mechanism: Mechanism
    data_id: str  # Random. A fingerprint would let anyone test a guess at the text.
    settings: dict[str, Any]  # The request that the mechanism was calibrated from.
    start: Start | None = None
    silo: str | None = None  # Its name in a federation, whose server replaces the weights between rounds.

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        if start := record.get("start"):
            start = Start(**start | {"lineage": Lineage.from_dict(start["lineage"])})
        return cls(**{**record, "mechanism": Mechanism.from_dict(record["mechanism"]), "start": start})


class Ledger:
    """Guarantee: `draws_spent` never falls or passes the budget, and a reason in `not_private` is never withdrawn."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        """Use `create` or `open`."""
        self.folder, self.plan = folder, plan
        self.draws_spent = 0
        self.not_private: tuple[str, ...] = ()
        self.beside = Lineage()  # A silo's earlier runs in its federation, and other silos' on the same data.
        self.digests: list[str] = []  # Of the entries. A checkpoint names the one that paid for it.

    @classmethod
    def create(cls, folder: Path, plan: Plan, not_private: Iterable[str] = ()) -> Self:
        ledger = cls(folder, plan)
        ledger._append(0, not_private, plan=dataclasses.asdict(plan))
        return ledger

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Guarantee: raises unless the entries are whole, consecutive and each chained to the one before."""
        try:
            names = files.entries(folder)
            if stray := [name for name in names if not re.fullmatch(r"\d{8,}\.json", name)]:
                raise InputError(f"{folder / stray[0]} is not a ledger entry. Move it out of that folder.")
            entries = [files.read_sealed(_path(folder, index), _VERSION) for index in range(max(len(names), 1))]
            if "plan" not in entries[0]:
                raise files.DamagedError(f"{_path(folder, 0)} holds no plan")
            ledger = cls(folder, Plan.from_dict(entries[0]["plan"]))
            for index, entry in enumerate(entries):
                if entry["previous"] != ledger.head or not ledger._may_reach(entry["draws"]):
                    raise files.DamagedError(f"{_path(folder, index)} does not follow from the entry before it")
                ledger._advance(entry)
        except files.DamagedError as error:
            raise damaged(folder, str(error)) from None
        return ledger

    def spend(self, through: int, not_private: Iterable[str] = ()) -> None:
        """Charge every draw before number `through`, and record any reasons why the run is not private.

        Guarantee: the charge is on disk when this returns. If anyone else has charged since this object read the
        ledger, it raises LostRaceError, and the caller must release nothing.
        """
        if not self._may_reach(through):
            raise ValueError(
                f"Cannot charge through draw {through}: {self.draws_spent} of {self.plan.mechanism.steps} are spent."
            )
        reasons = [reason for reason in not_private if reason not in self.not_private]
        if through > self.draws_spent or reasons:
            self._append(through, reasons)
        else:
            self.check_current()

    def check_current(self) -> None:
        if _path(self.folder, len(self.digests)).exists():
            raise self._lost_race()

    def note_beside(self, told: Lineage) -> bool:
        """Record runs that a silo's server says have read its data too, and return whether any of that is news.

        Guarantee: nothing is ever taken back, so a server can raise the reported ε and never lower it.
        """
        others = (run for run in told.runs if run.run_id != self.own().run_id)
        runs = furthest(self.beside.runs, others)
        if runs == self.beside.runs:
            return False
        beside = Lineage(runs=runs, together=self.beside.together or told.together[:1])
        self._append(self.draws_spent, (), beside=dataclasses.asdict(beside))
        return True

    def own(self) -> Spending:
        """This run, with all that it has been charged."""
        plan = self.plan
        return Spending(
            run_id=self.digests[0][:32],
            mechanism=plan.mechanism,
            draws=self.draws_spent,
            data_id=plan.data_id,
            not_private=self.not_private,
            earlier_data=plan.start.earlier_data if plan.start else "overlapping",
            silo=plan.silo,
        )

    def lineage(self) -> Lineage:
        """Guarantee: every run behind the starting weights, those beside this one on its data, and then this one.

        A silo's weights also descend from whatever its server sent, and the lineage says so.
        """
        plan = self.plan
        before = plan.start.lineage if plan.start else Lineage()
        lineage = before.followed_by([*self.beside.runs, self.own()], self.beside.together)
        others = (other_silos_of(plan.silo),) if plan.silo else ()
        return dataclasses.replace(lineage, foreign=(*before.foreign, *others))

    @property
    def head(self) -> str:
        """The digest of the last entry."""
        return self.digests[-1] if self.digests else ""

    def _may_reach(self, draws: int) -> bool:
        return self.draws_spent <= draws <= self.plan.mechanism.steps

    def _append(self, draws: int, not_private: Iterable[str], **more: Any) -> None:
        entry = {
            "version": _VERSION,
            "id": secrets.token_hex(16),  # Or two runs with equal settings could pass for each other.
            "previous": self.head,
            "draws": draws,
            "not_private": [*not_private],
            **more,
        }
        if self.digests:
            self._check_still_there()
        try:
            files.write_sealed(_path(self.folder, len(self.digests)), entry)
        except FileExistsError:
            raise self._lost_race() from None
        self._advance(entry)

    def _lost_race(self) -> LostRaceError:
        return LostRaceError(
            f"Another process has written to {self.folder}, so this one stops and releases nothing more. "
            "Run one job per run folder."
        )

    def _check_still_there(self) -> None:
        try:
            if files.digest(files.read_sealed(_path(self.folder, len(self.digests) - 1), _VERSION)) != self.head:
                raise files.DamagedError("it was replaced while this job ran")
        except files.DamagedError as error:
            raise damaged(self.folder, str(error)) from None

    def _advance(self, entry: dict[str, Any]) -> None:
        self.draws_spent = entry["draws"]
        self.not_private += tuple(entry["not_private"])
        if "beside" in entry:
            self.beside = Lineage.from_dict(entry["beside"])
        self.digests.append(files.digest(entry))


def other_silos_of(silo: str) -> str:
    """The foreign weights that a silo's own lineage names."""
    return f"the other silos of {silo}'s federation"


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"The ledger in {folder} is missing or damaged: {cause}. Without it the privacy spent is unknown. "
        "Restore the whole ledger from a current backup, or start a new run in an empty folder."
    )


def _path(folder: Path, index: int) -> Path:
    return folder / f"{index:08d}.json"
