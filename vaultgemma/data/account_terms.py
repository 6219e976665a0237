"""What an owner asks of a folder's account, when it is prepared or later: a cap, and which account it shares."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vaultgemma.data import accounts, public
from vaultgemma.data.accounts import FOLDER, OUT_OF_REACH, Kept
from vaultgemma.data.sequences import Preparation, Sequences, is_same_text, normal_path, read_manifest
from vaultgemma.errors import InputError, check_range
from vaultgemma.privacy import report
from vaultgemma.privacy.account import Account
from vaultgemma.privacy.statement import format_delta, format_epsilon, total
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
INSIDE_A_JOB = "private_data"  # The name under which `finetune` keeps its prepared folder.
_REMADE = "The folder was lost and prepared again, so work on the earlier one is not in its account."


class Terms(NamedTuple):
    """What an owner asks of an account."""

    budget: float | None = None
    budget_delta: float | None = None
    place: str | Path | None = None
    replaces_lost: bool = False  # The folder is made again, of the units of one that is gone with its account.

    def check(self, *, is_public: bool = False) -> None:
        check_range("--budget", self.budget, at_least=1e-3, at_most=10**6)
        check_range("--budget-delta", self.budget_delta, at_least=1e-15, at_most=1e-2)
        if self.budget_delta is not None and self.budget is None:
            raise InputError("--budget-delta is the δ of a cap, and there is none. Pass --budget too.")
        if is_public and (self.budget is not None or self.place is not None):
            raise InputError("Public data keeps no account. Leave out --public, or --budget and --account.")
        if self.place is not None and not accounts.seems_writable(accounts.place_of(self.place)):
            raise InputError(f"The account in {self.place} cannot be written. Let this user write to it.")

    @property
    def cap(self) -> dict[str, float | None]:
        return {"budget": self.budget, "budget_delta": self.budget_delta}


def keep_to(folder: str | Path, terms: Terms, *, was_moved: bool = False) -> None:
    """Cap or move the account of a folder that is prepared already. Guarantee: a cap is never raised."""
    if (terms.budget, terms.place) == (None, None) and not was_moved:
        return
    kept = Kept(
        Sequences(folder).sources[0], accounts.place_of(terms.place) if terms.place else None, was_moved=was_moved
    )
    now = kept.view()
    if now.budget is not None and ((terms.budget or 0) > now.budget or (terms.budget_delta or 0) > now.delta):
        raise InputError(
            f"{folder} has a cap of ε = {now.budget:g} at δ = {format_delta(now.delta)}. A cap that is raised after "
            "results were seen bounds nothing, so --budget and --budget-delta can only lower it."
        )
    if terms.budget not in (None, now.budget) and (spent := now.total.planned or 0) > (terms.budget or 0):
        raise InputError(
            f"{folder} has a total of ε = {format_epsilon(spent)} already, so a cap of {terms.budget:g} would not be "
            "true. To allow no more work, give that total as --budget."
        )
    kept.check_writable()
    kept.settle().change(lambda: terms.cap)
    kept.enter([])


def open_new(folder: Path, out: Path, manifest: dict[str, Any], terms: Terms) -> None:
    """Give `folder`, which is about to become `out`, its account: a shared one, if one is named or found beside it."""
    manifest["budget"] = terms.budget  # In case the whole account is lost.
    files.remove(folder / FOLDER)  # A stopped job may have left one.
    if terms.replaces_lost and terms.budget is not None:
        _log.warning("%s was lost with its account. Restore that, or run `vaultgemma account --recover`.", out)
        return
    files.make_folder(folder / FOLDER)
    own, shared = Account(folder / FOLDER), terms.place
    home = accounts.location(own) | {"path": normal_path(out / FOLDER)}
    own.change(lambda: {"home": home, "gaps": [_REMADE] if terms.replaces_lost else []} | terms.cap)
    others = [] if shared is None else [accounts.last_of(Account(accounts.place_of(shared)))]
    for sibling in _siblings(out, manifest):
        if other := _to_share(sibling, own):
            others.append(other)
            _log.info("%s holds the same text, so the two share one account.", sibling.folder)
    for other in others[1:]:
        accounts.link(accounts.last_of(other), accounts.last_of(others[0]), is_needed=shared is not None)
    if others:
        accounts.link(own, others[0], is_needed=shared is not None)
    if any(other.items for other in others):
        _log.warning(total(report.of_account(own, manifest["id"]), "The shared account"))
    if terms.budget is not None and own.budget != terms.budget:
        _log.warning("That account has a cap of ε = %g already, and a cap is never raised.", own.budget)


def _to_share(sibling: Preparation, own: Account) -> Account | None:
    """Its account. If that cannot be shared and has no cap, `own` learns what it can of it."""
    known = Account(own.folder)
    try:
        kept = Kept(sibling)
        known = kept.view()
        if accounts.is_writable(kept.account.folder):
            return kept.settle()
    except InputError as error:
        _log.warning("%s", error)
    if known.budget is not None or sibling.manifest.get("budget"):
        raise InputError(
            f"{sibling.folder} holds the same text and has a cap, but its account is lost or read-only, and so cannot "
            "be shared. Mend that, and run the command again."
        )
    own.change(lambda: own.missing_from(known) | {"gaps": [*known.gaps, OUT_OF_REACH]})
    return None


def _siblings(out: Path, manifest: dict[str, Any]) -> Iterator[Preparation]:
    """The private folders beside `out` that hold its people, as far as that can be seen.

    Guarantee: data inside the folder of a `finetune` counts as lying where that folder does.
    """
    own = out.parent if out.name == INSIDE_A_JOB else out
    places = dict.fromkeys([out, own])  # Anyone may give a folder that name, and it keeps its own neighbours.
    beside = [place.parent / name for place in places for name in files.entries(place.parent) if name != place.name]

    def manifest_of(folder: Path) -> dict[str, Any] | None:
        with contextlib.suppress(InputError, OSError, KeyError):
            return read_manifest(folder)
        return None

    for folder, theirs in files.read_each(manifest_of, [*beside, *(each / INSIDE_A_JOB for each in beside)]).items():
        if theirs and "sources" not in theirs and is_same_text(manifest, theirs):
            source = Preparation(folder, theirs)
            if not public.is_public(source):
                yield source
