"""Where the account of a prepared folder is, and entering work in the accounts of all that some data reads.

Each private folder has an account of its own inside it. That may link to another, which is then kept in its place, and
a copy of a folder goes by its original for as long as that can be reached. privacy/account.py is the account itself.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vaultgemma.data import public
from vaultgemma.data.sequences import Preparation, Sequences, is_prepared, normal_path
from vaultgemma.errors import InputError
from vaultgemma.privacy import headroom, report
from vaultgemma.privacy.account import Account, Item, OverBudgetError, damaged
from vaultgemma.privacy.statement import format_delta, format_epsilon
from vaultgemma.storage import files

FOLDER = "account"
OPENED = "opened-account.json"  # In a folder whose manifest is older than its account, or was public.
_OLDER = "The data is older than its account. Earlier runs are in it only if they were entered by name."
OUT_OF_REACH = "An account that this one shared was out of reach, so work that was entered there since may be missing."
_READ_ONLY = "The account is kept apart from its read-only data. Work that named another place for it is not in it."
_WAS_PUBLIC = "The data was declared public for a time, and nothing was entered while it was."
_NOT_WRITTEN = "An account that this one shares cannot be written from here, and lacks what was entered here."
_COPIED = "The data is a copy of a folder that is out of reach. Work on any other copy is not in its account."
Remake = Callable[[float], Sequence[Item]]  # The same work, planned for another ε.


class Kept:
    """The account that is kept for one prepared folder, and those that lead to it. Opening it enters nothing."""

    def __init__(self, source: Preparation, elsewhere: Path | None = None, *, was_moved: bool = False) -> None:
        """`elsewhere` is the account that a run names. `was_moved` declares that no other copy will be used."""
        self.source, self._was_moved = source, was_moved
        self.own = Account(source.folder / FOLDER).refresh()
        was_prepared_with_it = source.manifest.get("has_account", False)
        if not self.own.id and (was_prepared_with_it or (source.folder / OPENED).exists()):
            raise damaged(self.own.folder, "it has no entries")
        self.gaps = [] if was_prepared_with_it else [_OLDER]
        self.others, self.account = self._followed(self.own)  # All that the others hold counts in the one.
        self._moves: Account | None = None
        if elsewhere is not None:
            self._go_to(elsewhere)
        self._link = self.account.link

    def view(self) -> Account:
        """The account as `settle` would leave it, in memory alone."""
        account = self.account.refresh()
        for other in self.others:
            account = account.as_if(functools.partial(Account.missing_from, other=other))
        return account.as_if(lambda _: {"gaps": self.gaps})

    def settle(self) -> Account:
        """The account, once it holds all that the others do. Guarantee: raises unless it can be written."""
        account = self.account
        with self._writing(account):
            for other in self.others:
                account.change(functools.partial(account.missing_from, other))
            account.change(lambda: {"gaps": self.gaps} | _home(account))
        if self._moves:
            with self._writing(self._moves):
                link(self._moves, account, is_needed=True)
        if not self.source.manifest.get("has_account") and not (self.source.folder / OPENED).exists():
            with contextlib.suppress(OSError):
                if self.own.refresh().id:
                    files.write_sealed(self.source.folder / OPENED, {"version": 1})
        return account

    def enter(self, work: Sequence[Item]) -> None:
        account = self.settle()
        with self._writing(account):
            account.enter(work, self._link)
        if account is not self.own and self.own.id and seems_writable(self.own.folder):
            with contextlib.suppress(OSError):  # A record for the day when the other account is out of reach.
                self.own.change(lambda: self.own.missing_from(account) | {"gaps": []})

    def check_writable(self) -> None:
        if not seems_writable(self.account.folder):
            raise self._unwritable(self.account, "it is read-only")

    def _followed(self, first: Account) -> tuple[list[Account], Account]:
        """Guarantee: a cap is never judged on an account whose work another one may have taken over."""
        chain, kept = [first], first
        while target := (last := chain[-1]).link or _original_of(last):
            found = _reach(last, target)
            if found and normal_path(found.folder) in (normal_path(account.folder) for account in chain):
                break
            is_capped = any(account.budget is not None for account in (*chain, found or last))
            is_needed = is_capped or target.get("is_needed", False)
            if not found:
                self._do_without(last, target, is_needed=is_needed)
                break
            chain.append(found)
            if is_needed or is_writable(found.folder):
                kept = found
        if kept is not chain[-1]:
            self.gaps.append(_NOT_WRITTEN)
        return [account for account in chain if account is not kept], kept

    def _do_without(self, last: Account, target: dict[str, Any], *, is_needed: bool) -> None:
        if last.link and is_needed:
            raise damaged(Path(target["path"]), f"{last.folder} leads there, and does not find it")
        if last.link:
            self.gaps.append(OUT_OF_REACH)
        elif self._was_moved or (target["inode"] and target["inode"] == _inode(last.folder)):
            return
        elif is_needed:
            raise InputError(
                f"{last.folder} has a cap, and is a copy of {target['path']}, which is out of reach. Each copy would "
                f"give out the whole budget. If no other will be used again, run: `vaultgemma account "
                f"{self.source.folder} --moved`. Otherwise keep the original's account where all can reach it."
            )
        else:
            self.gaps.append(_COPIED)

    def _go_to(self, place: Path) -> None:
        before, named = self._followed(Account(place).refresh())
        last = self.account
        if named.id and named.id == last.id:
            return
        if is_writable(last.folder):
            self._moves = last
        elif last.budget is not None:
            raise InputError(
                f"The account in {last.folder} has a cap and is read-only. A second one in {place} would give out that "
                f"budget again. Where the data can be written, run: `vaultgemma account {self.source.folder} "
                f"--keep-in {place}`"
            )
        else:
            self.gaps.append(_READ_ONLY)
        self.others, self.account = [*self.others, last, *before], named

    @contextlib.contextmanager
    def _writing(self, account: Account) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unwritable(account, error.strerror or str(error)) from None

    def _unwritable(self, account: Account, cause: str) -> InputError:
        return InputError(
            f"The account in {account.folder} cannot be written ({cause}), and all work on {self.source.folder} must "
            "be entered there. Let this user write to it or, for read-only data, name another place with "
            "data.account=FOLDER, or for a score with `eval --account`."
        )


class Accounts:
    """Those of every private folder that some data reads. Guarantee: work on a mix is entered for each source."""

    def __init__(self, data: Sequences, elsewhere: str | Path | None = None) -> None:
        private = [source for source in data.sources if not public.is_public(source)]
        self.kept = [Kept(source, place_within(elsewhere, source)) for source in private]
        if elsewhere is not None and not self.kept:
            raise InputError(f"{data.folder} is declared public, and so has no account. Set data.account=null.")

    @property
    def is_capped(self) -> bool:
        return any(kept.view().budget is not None for kept in self.kept)

    def check(self, work: Sequence[Item], remake: Remake | None = None, *, is_here: bool = True) -> None:
        """Raise what `enter` would, on this machine or another. With `remake`, a refusal says which ε would fit."""
        for kept in self.kept:
            if is_here:
                kept.check_writable()
            with self._explaining(kept, work, remake):
                kept.view().check(work)

    def enter(self, work: Sequence[Item], remake: Remake | None = None) -> None:
        """Reserve places for the work or, for items with `taken_by`, take them. Release nothing unless this returns."""
        self.check(work, remake)  # All first, or one refusal would leave the work in the other sources' accounts.
        for kept in self.kept:
            with self._explaining(kept, work, remake):
                kept.enter(work)

    def totals(self) -> list[report.AccountTotal]:
        return [report.of_account(kept.view(), kept.source.id) for kept in self.kept]

    @contextlib.contextmanager
    def _explaining(self, kept: Kept, work: Sequence[Item], remake: Remake | None) -> Iterator[None]:
        try:
            yield
        except OverBudgetError as error:
            account = kept.view()
            budget, used = account.budget or 0.0, account.planned_with([])
            cause = str(error) or f"This would bring it to {format_epsilon(account.planned_with(work))}."
            advice = "" if str(error) or not remake else self._what_fits(account, remake)
            if any(item.mechanism.shared for item in work):
                advice += "A cap counts the ε that trusts nobody, which privacy.total_epsilon limits in such a silo. "
            raise OverBudgetError(
                f"{kept.source.folder} has a cap of ε = {budget:g} at δ = {format_delta(account.delta_with(work))}. "
                f"Its total is {format_epsilon(used)}, so {left_of(budget, used):g} is left. {cause} {advice}"
                f"`vaultgemma report {kept.source.folder}` lists what was spent."
            ) from None

    def _what_fits(self, refusing: Account, remake: Remake) -> str:
        capped = [account for account in (kept.view() for kept in self.kept) if account.budget is not None]

        def worst_share(work: Sequence[Item]) -> float:
            return max(account.planned_with(work) / (account.budget or 1) for account in capped)

        most = refusing.budget or 0.0
        fits = headroom.largest_epsilon(lambda epsilon: worst_share(remake(epsilon)), 1, worst_share([]), most)
        if fits is None:
            return "No useful ε would fit. "
        return f"With the other settings as they are, an ε of {fits:g} would fit: ε does not simply add up. "


def left_of(budget: float, total: float | None) -> float:
    return 0.0 if total is None else math.floor(max(budget - total, 0) * 1000) / 1000


def note_declared_public(source: Preparation) -> None:
    """Guarantee: a cap is not escaped by a declaration, and an account says that it saw nothing while one stood."""
    if not (source.folder / FOLDER).exists() and not source.manifest.get("has_account"):
        return
    kept = Kept(source)
    if (budget := kept.view().budget) is not None:
        raise InputError(f"{source.folder} has a cap of ε = {budget:g}, and so cannot be declared public.")
    kept.own.change(lambda: {"gaps": [_WAS_PUBLIC]})


def place_of(name: str | Path) -> Path:
    """The account that a user names: a prepared folder's, one that is kept apart, or an empty place for one."""
    path = files.stored_path(name)
    if is_prepared(path):
        (source, *more) = Sequences(path).sources
        if more or source.folder != path or public.is_public(source):
            raise InputError(f"{name} is a mix or is public, and has no account of its own. Name a private folder.")
        return Kept(source).account.folder
    if path.is_file() or (files.entries(path) and not Account(path).refresh().id):
        raise InputError(f"{name} is neither an account nor prepared data. Name one of those, or a new folder.")
    return path


def place_within(name: str | Path | None, source: Preparation) -> Path | None:
    """What data.account names: one account, or a folder that holds one for each data set, under its id."""
    if name is None:
        return None
    path = files.stored_path(name)
    return place_of(path if is_prepared(path) or Account(path).refresh().id else path / source.id)


def link(account: Account, kept_instead: Account, *, is_needed: bool) -> None:
    """Have all later work entered in another account. Guarantee: that one first learns all that this one holds."""
    if normal_path(account.folder) == normal_path(kept_instead.folder):
        return

    def change() -> dict[str, Any]:
        kept_instead.change(lambda: kept_instead.missing_from(account) | _home(kept_instead))
        found = _link_to(kept_instead, (account.home or location(account))["path"], is_needed=is_needed)
        return {} if found == account.link else account.missing_from(kept_instead) | {"link": found}

    account.change(change)


def last_of(account: Account) -> Account:
    """The account that is kept in this one's place, as far as the links can be followed."""
    chain = [account.refresh()]
    while (target := chain[-1].link) and (found := _reach(chain[-1], target)):
        if found.id in (known.id for known in chain):
            break
        chain.append(found)
    return chain[-1]


def whereabouts(account: Account) -> dict[str, str]:
    return {"id": account.id, "path": normal_path(account.folder)}


def at(place: dict[str, str]) -> Account:
    """The inverse of `whereabouts`. Raises if that account is no longer there."""
    account = Account(files.stored_path(place["path"])).refresh()
    if account.id != place["id"]:
        raise damaged(account.folder, "it is not there")
    return account


def location(account: Account) -> dict[str, Any]:
    return {"path": normal_path(account.folder), "inode": _inode(account.folder)}


def _inode(folder: Path) -> int | None:
    """A folder keeps it when it is renamed, and a copy has another."""
    return None if files.is_remote(folder) or not folder.exists() else folder.stat().st_ino


def _home(account: Account) -> dict[str, Any]:
    files.make_folder(account.folder)
    return {} if account.home and not _original_of(account) else {"home": location(account)}


def _original_of(account: Account) -> dict[str, Any] | None:
    """Where the account came from, if it was moved or copied."""
    if account.home is None or account.home["path"] == normal_path(account.folder):
        return None
    return account.home | {"id": account.id, "relative": None}


def _link_to(target: Account, start: str, *, is_needed: bool) -> dict[str, Any]:
    path = normal_path(target.folder)
    is_near = path.startswith("gs://") == start.startswith("gs://")
    relative = os.path.relpath(path.removeprefix("gs:/"), start.removeprefix("gs:/")) if is_near else None
    return whereabouts(target) | {"relative": relative, "is_needed": is_needed}


def _reach(account: Account, target: dict[str, Any]) -> Account | None:
    """The account with that id, where it was or else at the same place beside this one."""
    places = [target["path"], *([normal_path(account.folder, target["relative"])] if target["relative"] else [])]
    for place in places:
        try:
            folder = files.stored_path(place)
            has_entries = bool(files.entries(folder))
        except (InputError, PermissionError, NotADirectoryError):
            continue
        if has_entries and (found := Account(folder).refresh()).id == target["id"]:
            return found
    return None


def is_writable(folder: Path) -> bool:
    """In a bucket, this writes an empty object and removes it."""
    if not files.is_remote(folder):
        return seems_writable(folder)
    try:
        files.write(trial := files.partial_name(folder / "trial"), b"", replace=False)
        files.remove(trial)
    except PermissionError:
        return False
    return True


def seems_writable(folder: Path) -> bool:
    """A bucket tells only when it is written to."""
    if files.is_remote(folder):
        return True
    return os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK)
