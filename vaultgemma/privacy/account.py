"""A data set's account: every run and score that has read it, each with its whole plan, and the cap on their total.

It is a chain of files, as a ledger is, and a change creates the next one only if it is absent. Work first reserves a
place, and takes that place before its first release. Nothing that was taken is given back. data/accounts.py finds the
accounts of prepared folders, and docs/budget.md has the argument.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vaultgemma.errors import InputError
from vaultgemma.privacy import lineage
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.storage import files

_VERSION = 2
_USUAL_DELTA = 1e-5
Change = dict[str, Any]


class OverBudgetError(InputError):
    """The work would pass a cap, and was not entered."""


@dataclass(frozen=True, kw_only=True)
class Item:
    """One run or score."""

    kind: str  # Such as "run", "silo", "trial" or "score".
    name: str  # Such as a run's folder. It stays in the account.
    mechanism: Mechanism
    not_private: tuple[str, ...] = ()
    taken_by: str | None = None  # The run's id. Until there is one, nothing has been released.
    is_late: bool = False  # It had begun before it was entered here, so its place in the order says nothing.
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    group: str | None = None  # The same for items that were all planned before any of them began.
    silo: str | None = None  # Its name in a federation.

    @property
    def is_private(self) -> bool:
        return not self.not_private and all(phase.noise_multiplier for phase in self.mechanism.phases)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        mechanism = Mechanism.from_dict(record["mechanism"])
        return cls(**{**record, "mechanism": mechanism, "not_private": tuple(record["not_private"])})


class Account:
    """Guarantee: of writers that race, each sees what the others wrote before its own change is judged."""

    def __init__(self, folder: Path) -> None:
        """An account that is not stored yet. Its first change stores it."""
        self.folder = folder
        self.id = ""
        self.items: dict[str, Item] = {}  # By id, oldest first.
        self.budget: float | None = None
        self.gaps: list[str] = []  # Why some work may be missing.
        self.home: dict[str, Any] | None = None  # Where it was last written. Anywhere else it is moved, or a copy.
        self.link: dict[str, Any] | None = None  # The account that is kept in its place.
        self.total = lineage.Total(0.0, 0.0)  # Of the private items, as computed by whoever last changed them.
        self._budget_delta: float | None = None
        self._length, self._head = 0, ""

    def refresh(self) -> Self:
        """Read what is new. Guarantee: raises if an entry is missing, damaged or replaced."""
        names = [name for name in files.entries(self.folder) if re.fullmatch(r"\d{8,}\.json", name)]
        numbers = range(max(self._length - 1, 0), max(len(names), self._length))
        try:
            entries = files.read_each(lambda number: files.read_sealed(self._path(number), _VERSION), numbers)
        except files.DamagedError as error:
            raise damaged(self.folder, str(error)) from None
        for number, entry in entries.items():
            is_new = number == self._length
            if (entry["previous"] if is_new else files.digest(entry)) != self._head:
                raise damaged(self.folder, f"{self._path(number)} does not follow from the entries before it")
            if is_new:
                self._advance(entry)
        return self

    @property
    def delta(self) -> float:
        """That of the cap, or else of the first plan, which no result can have influenced."""
        return self.delta_with([])

    def delta_with(self, work: Sequence[Item]) -> float:
        items = self._with(self._placed(work))
        first = next((item.mechanism.delta for item in items if item.is_private), _USUAL_DELTA)
        return self._budget_delta or (first if self.budget is None else min(first, _USUAL_DELTA))

    def taken_by(self, run_id: str) -> Item | None:
        return next((item for item in self.items.values() if item.taken_by == run_id), None)

    def planned_with(self, work: Sequence[Item]) -> float:
        """The total that the cap is held against, were this work entered."""
        items = self._with(self._placed(work))
        if not all(item.is_private for item in items):
            return math.inf
        planned = total(items, self.delta_with(work), plain=False).planned
        return math.inf if planned is None else planned

    def check(self, work: Sequence[Item]) -> None:
        """Guarantee: raises unless the total stays within the cap. Work that had begun before cannot be undone."""
        costly = [item for item in self._placed(work) if self._costs(item)]
        if self.budget is None or not costly:
            return
        if reasons := [reason for item in costly for reason in item.not_private]:
            raise OverBudgetError(f"This is not private, and so passes any cap. {reasons[0]}")
        if len(units := {item.mechanism.unit for item in self._with(costly)}) > 1:
            raise OverBudgetError(f"Its runs would protect different units ({', '.join(sorted(units))}).")
        if self.planned_with(work) > self.budget:
            raise OverBudgetError("")

    def enter(self, work: Sequence[Item], link: dict[str, Any] | None = None) -> None:
        """Reserve places, or with `taken_by` take them. What is there already costs nothing more.

        Guarantee: the work is on disk when this returns, and the cap was checked against everything before it.
        It raises if the account has another link than the caller saw, and so is no longer the one that is kept.
        """

        def change() -> Change:
            if self.link != link:
                raise InputError(f"The account in {self.folder} was moved just now. Run the command again.")
            self.check(work)
            return {"items": self._placed(work)}

        self.change(change)

    def missing_from(self, other: "Account") -> Change:
        """The change that adds all that another account knows. The lower of two caps holds."""
        is_behind = [*other.items][: len(self.items)] == [*self.items]
        items = []
        for item in other.items.values():
            known = (item.taken_by and self.taken_by(item.taken_by)) or self.items.get(item.id)
            if known is None:
                items.append(dataclasses.replace(item, is_late=item.is_late or not is_behind))
            elif item.taken_by and (known.taken_by or item.taken_by, known.mechanism) != (
                item.taken_by,
                item.mechanism,
            ):
                # Each of two copies gave this place to a run of its own.
                items.append(dataclasses.replace(item, id=item.taken_by, group=None, is_late=True))
            elif item.taken_by and (merged := _merged(known, item)) != known:
                items.append(merged)
        has_delta = other.budget is not None and (other.items or other._budget_delta or self._budget_delta)
        return {"items": items, "gaps": other.gaps, "budget": other.budget, "budget_delta": has_delta and other.delta}

    def change(self, make: Callable[[], Change]) -> None:
        """Store what `make` returns for the account as it now is. If another writer was sooner, it is asked again."""
        while True:
            self.refresh()
            if not (change := self._news(make())) and self._length:
                return
            entry = self._entry(change)
            try:
                files.write_sealed(self._path(self._length), entry)
            except FileExistsError:
                if not self._path(self._length).exists():  # A file stands where the folder should be.
                    raise
                continue
            self._advance(entry)
            return

    def as_if(self, make: Callable[["Account"], Change]) -> "Account":
        """The account as a change would leave it, in memory alone."""
        after = copy.copy(self)
        if change := self._news(make(self)):
            after._advance(self._entry(change))
        return after

    def _placed(self, work: Sequence[Item]) -> list[Item]:
        """The items to store for this work: each in the place that it has, or in one reserved for it, or as new."""
        groups, placed = {item.group for item in self.items.values()}, []
        for item in work:
            if item.group and item.group in groups:
                continue
            free = [place for place in self.items.values() if place.name == item.name and not place.taken_by]
            fitting = [place for place in free if _costs_alike(place.mechanism, item.mechanism) and not item.group]
            if known := item.taken_by and self.taken_by(item.taken_by):
                item = _merged(known, item)
            elif fitting:  # A reason that it was reserved with was about a run that released nothing.
                item = dataclasses.replace(
                    fitting[0], taken_by=item.taken_by, not_private=item.not_private, silo=item.silo
                )
            elif unused := [place for place in free if self._may_replace(place, item)]:
                item = dataclasses.replace(item, id=unused[0].id)
            if item != self.items.get(item.id):
                placed.append(item)
        return placed

    def _may_replace(self, unused: Item, item: Item) -> bool:
        """A run that released nothing, and whose folder was cleared. The first plan may follow from no result."""
        is_first = unused.id == next(iter(self.items))
        if unused.group or item.group or item.is_late or (is_first and len(self.items) > 1):
            return False
        return unused.mechanism.paddings == item.mechanism.paddings

    def _costs(self, item: Item) -> bool:
        known = self.items.get(item.id)
        if known is None:
            return not item.is_late
        return (known.mechanism, known.not_private) != (item.mechanism, item.not_private)

    def _with(self, changed: Iterable[Item]) -> list[Item]:
        return [*(self.items | {item.id: item for item in changed}).values()]

    def _news(self, change: Change) -> Change:
        """Without what is known already. Guarantee: a cap and its delta can only fall."""
        change = change | {"gaps": [gap for gap in change.get("gaps", ()) if gap not in self.gaps]}
        for name, limit in (("budget", self.budget), ("budget_delta", self.budget and self.delta)):
            if limit is not None and (change.get(name) or limit) >= limit:
                change[name] = None
        return {name: value for name, value in change.items() if value}

    def _entry(self, change: Change) -> dict[str, Any]:
        entry = change | {"version": _VERSION, "id": secrets.token_hex(16), "previous": self._head}
        entry["items"] = [dataclasses.asdict(item) for item in change.get("items", ())]
        after = copy.copy(self)
        after._advance(entry | {"total": self.total})
        is_same = after._basis() == self._basis()
        return entry | {"total": self.total if is_same else total(after._private(), after.delta)}

    def _private(self) -> list[Item]:
        return [item for item in self.items.values() if item.is_private]

    def _basis(self) -> object:
        return self.delta, [(item.mechanism, item.group, item.is_late) for item in self._private()]

    def _advance(self, entry: dict[str, Any]) -> None:
        self.id = self.id or entry.get("account_id", entry["id"])
        self.items = self.items | {record["id"]: Item.from_dict(record) for record in entry["items"]}
        self.budget = entry.get("budget", self.budget)
        self._budget_delta = entry.get("budget_delta", self._budget_delta)
        self.gaps = [*self.gaps, *entry.get("gaps", ())]
        self.home = entry.get("home", self.home)
        self.link = entry.get("link", self.link)
        self.total = lineage.Total(*entry["total"])
        self._length, self._head = self._length + 1, files.digest(entry)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:08d}.json"


def total(items: Sequence[Item], delta: float, *, plain: bool = True) -> lineage.Total:
    """Guarantee: it counts the whole plan of every item, released or not, for a unit that is in them all."""
    choices: dict[str, tuple[Mechanism, ...]] = {}
    for item in items:
        choice = item.group or item.id
        choices[choice] = (*choices.get(choice, ()), item.mechanism)
    is_in_order = not any(item.is_late for item in items[1:])
    charged = [(item.mechanism, item.mechanism.steps) for item in items if plain]
    try:
        return lineage.of_choices([*choices.values()], charged, delta, is_in_order)
    except InputError:  # The accountant cannot follow them all. That must not close data that has no cap.
        return lineage.Total(None, None)


def begun_items(run: lineage.Spending, name: str) -> list[Item]:
    """For a run that may have released something already, and the trials of the search that chose its settings."""
    begun = functools.partial(Item, name=name, is_late=True, taken_by=run.run_id)
    own = begun(kind="silo" if run.silo else "run", mechanism=run.mechanism, not_private=run.not_private)
    own = dataclasses.replace(own, silo=run.silo)
    if (search := run.search) is None:
        return [own]
    return [*(begun(kind="trial", mechanism=search.trial, taken_by=run_id) for run_id in search.trial_ids), own]


def salvaged(folders: Sequence[Path]) -> Change:
    """The change that brings back what the whole entries of a damaged account say, but for its link."""
    known = Account(folders[0])
    for folder in folders:
        found = Account(folder)
        for name in files.entries(folder):
            with contextlib.suppress(files.DamagedError, KeyError):
                found._advance(files.read_sealed(folder / name, _VERSION))
        known = known.as_if(functools.partial(Account.missing_from, other=found))
    return Account(folders[0]).missing_from(known)


def _costs_alike(one: Mechanism, other: Mechanism) -> bool:
    """The noise scales with the clip norm, which a search may therefore choose after its places are reserved."""
    return vars(one) | {"clip_norm": None} == vars(other) | {"clip_norm": None}


def _merged(known: Item, item: Item) -> Item:
    reasons = tuple(dict.fromkeys((*known.not_private, *item.not_private)))
    return dataclasses.replace(known, taken_by=known.taken_by or item.taken_by, not_private=reasons)


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"The account in {folder} is missing or damaged: {cause}. Without it, what the data set has spent is unknown. "
        "Restore it from a current backup. If it is gone for good, see `vaultgemma account --help` on recovering."
    )
