"""The record of draws spent: one file per charge, never rewritten. A checkpoint restore does not rewind it.

Each entry repeats all that the ones before it said, but for the plan. Opening a ledger therefore reads the first entry
and the last few, however long the run.
"""

import dataclasses
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy.lineage import EarlierData, Lineage, Spending
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options.selection import Search
from vaultgemma.storage import files

_VERSION = 7
_READ_LAST = 8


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
    commit: str | None = None  # On the hub, if they came from there.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run commits to before its first draw."""

    mechanism: Mechanism
    data_id: str  # Random. A fingerprint would let anyone test a guess at the text.
    settings: dict[str, Any]  # The request that the mechanism was calibrated from.
    start: Start | None = None
    silo: str | None = None  # Its name in a federation, whose server replaces the weights between rounds.
    sources: tuple[str, ...] = ()  # These four are as in a `Spending`.
    assumptions: tuple[str, ...] = ()
    public_ids: tuple[str, ...] = ()
    search: Search | None = None

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        if start := record.get("start"):
            start = Start(**start | {"lineage": Lineage.from_dict(start["lineage"])})
        lists = {name: tuple(record.get(name, ())) for name in ("sources", "assumptions", "public_ids")}
        mechanism, search = Mechanism.from_dict(record["mechanism"]), Search.from_dict(record.get("search"))
        return cls(**{**record, **lists, "mechanism": mechanism, "search": search, "start": start})


class Ledger:
    """Guarantee: `draws_spent` never falls or passes the budget, and a reason in `not_private` is never withdrawn."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        """Use `create` or `open`."""
        self.folder, self.plan = folder, plan
        self.draws_spent = 0
        self.not_private: tuple[str, ...] = ()
        self.beside = Lineage()  # A silo's earlier runs in its federation, and other silos' on the same data.
        self.entries: dict[int, dict[str, Any]] = {}  # By number: all that `of_entries` needs to make a copy.
        self.length = 0

    @classmethod
    def create(cls, folder: Path, plan: Plan, not_private: Iterable[str] = ()) -> Self:
        ledger = cls(folder, plan)
        ledger._append(0, not_private, Lineage(), plan=dataclasses.asdict(plan))
        return ledger

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Guarantee: raises if an entry is missing, or if one that the result rests on is damaged."""
        names = files.entries(folder)
        if stray := [name for name in names if not re.fullmatch(r"\d{8,}\.json", name)]:
            raise InputError(f"{folder / stray[0]} is not a ledger entry. Move it out of that folder.")
        numbers = range(max(len(names), 1))
        if missing := set(numbers) - {int(name.removesuffix(".json")) for name in names}:
            raise damaged(folder, f"{_path(folder, min(missing))} is missing")
        entries = _read(folder, {0, *numbers[-_READ_LAST:]})
        if entries[numbers[-1]]["version"] < 5:  # It says only what was new.
            entries |= _read(folder, set(numbers) - set(entries))
        return cls.of_entries(folder, entries)

    @classmethod
    def of_entries(cls, folder: Path, entries: dict[int, dict[str, Any]]) -> Self:
        """The ledger that has these `entries`. Guarantee: raises unless each is chained to the one before it."""
        if "plan" not in entries[0]:
            raise damaged(folder, f"{_path(folder, 0)} holds no plan")
        ledger = cls(folder, Plan.from_dict(entries[0]["plan"]))
        for number, entry in sorted(entries.items()):
            follows = number > ledger.length or entry["previous"] == ledger.head
            belongs = entry.get("first", ledger.first) == ledger.first
            if not (follows and belongs and ledger._may_reach(entry["draws"])):
                raise damaged(folder, f"{_path(folder, number)} does not follow from the entries before it")
            ledger._advance(number, entry)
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
            self._append(through, reasons, self.beside)
        else:
            self.check_current()

    def check_current(self) -> None:
        if _path(self.folder, self.length).exists():
            raise self._lost_race()

    def holds(self, digest: str, number: int | None) -> bool:
        """Whether this is one of its entries. Older checkpoints do not say the number of the one that paid for them."""
        if digest in map(files.digest, list(self.entries.values())):
            return True
        numbers = range(self.length) if number is None else range(self.length)[number : number + 1]
        return digest in map(files.digest, _read(self.folder, numbers).values())

    def set_beside(self, beside: Lineage) -> None:
        self._append(self.draws_spent, (), beside)

    def own(self) -> Spending:
        """This run, with all that it has been charged."""
        plan = self.plan
        return Spending(
            run_id=self.first[:32],
            mechanism=plan.mechanism,
            draws=self.draws_spent,
            data_id=plan.data_id,
            not_private=self.not_private,
            earlier_data=plan.start.earlier_data if plan.start else "overlapping",
            silo=plan.silo,
            sources=plan.sources,
            assumptions=plan.assumptions,
            public_ids=plan.public_ids,
            search=plan.search,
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
    def first(self) -> str:
        """The digest of the entry that holds the plan."""
        return files.digest(self.entries[0]) if self.entries else ""

    @property
    def head(self) -> str:
        """The digest of the last entry."""
        return files.digest(self.entries[self.length - 1]) if self.entries else ""

    def _may_reach(self, draws: int) -> bool:
        return self.draws_spent <= draws <= self.plan.mechanism.steps

    def _append(self, draws: int, not_private: Iterable[str], beside: Lineage, **more: Any) -> None:
        entry = {
            "version": _VERSION,
            "id": secrets.token_hex(16),  # Or two runs with equal settings could pass for each other.
            "previous": self.head,
            "first": self.first,
            "draws": draws,
            "not_private": [*self.not_private, *not_private],
            **more,
        }
        if beside.runs:
            entry["beside"] = dataclasses.asdict(beside)
        if self.entries:
            self._check_still_there()
        try:
            files.write_sealed(_path(self.folder, self.length), entry)
        except FileExistsError:
            raise self._lost_race() from None
        self._advance(self.length, entry)

    def _lost_race(self) -> LostRaceError:
        return LostRaceError(
            f"Another process has written to {self.folder}, so this one stops and releases nothing more. "
            "Run one job per run folder."
        )

    def _check_still_there(self) -> None:
        last = self.length - 1
        if files.digest(_read(self.folder, [last])[last]) != self.head:
            raise damaged(self.folder, "it was replaced while this job ran")

    def _advance(self, number: int, entry: dict[str, Any]) -> None:
        self.draws_spent = entry["draws"]
        self.not_private = tuple(dict.fromkeys([*self.not_private, *entry["not_private"]]))
        if "beside" in entry:
            self.beside = Lineage.from_dict(entry["beside"])
        if entry["version"] >= 5:  # Until one repeats them all, a copy made from fewer entries would lose reasons.
            self.entries = {n: kept for n, kept in self.entries.items() if n == 0 or n > number - _READ_LAST}
        self.entries[number], self.length = entry, number + 1


def _read(folder: Path, numbers: Iterable[int]) -> dict[int, dict[str, Any]]:
    try:
        return files.read_each(lambda number: files.read_sealed(_path(folder, number), _VERSION), numbers)
    except files.DamagedError as error:
        raise damaged(folder, str(error)) from None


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
