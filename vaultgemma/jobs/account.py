"""What the owner of a data set does with its account: read it, cap it, move it, and enter older runs."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vaultgemma.data import account_terms, accounts, public
from vaultgemma.data.accounts import Kept
from vaultgemma.data.sequences import Sequences, Source, normal_path
from vaultgemma.errors import InputError
from vaultgemma.privacy import if_honest, report, statement
from vaultgemma.privacy.account import Account, Item, begun_items, salvaged, total
from vaultgemma.privacy.report import AccountTotal
from vaultgemma.storage import files

_HOPS = 64  # Links, after which they must be going round.
_RECOVERED = "The account was lost or damaged, and was begun again, so earlier work may be missing."


@dataclass(frozen=True, kw_only=True)
class Line:
    """One entry of an account, taken alone."""

    kind: str
    name: str
    unit: str
    steps: int
    epsilon: float | None
    delta: float
    released: bool
    not_private_because: list[str]
    epsilon_if_honest: float | None = None

    def __str__(self) -> str:
        cost = statement.claim(self.epsilon, self.delta, private=self.epsilon is not None)
        if self.epsilon_if_honest is not None:
            cost += f"; if honest, ε = {statement.format_epsilon(self.epsilon_if_honest)}"
        return f"- {self.kind} {self.name}: {cost}{'' if self.released else ' (reserved)'}"


@dataclass(frozen=True, kw_only=True)
class DataReport(AccountTotal):
    """docs/budget.md explains each field. It names folders, and is for the data's owner."""

    account: str | None
    left: float | None
    runs: list[Line]
    counts: list[dict[str, float]]  # What each padded count has cost. That is part of the ε of the runs that use it.

    def __str__(self) -> str:
        lines = [statement.total(self, "This data set"), *statement.assumed(self)]
        if self.left is not None:
            lines.append(f"{self.left:g} of the cap is left.")
        lines += ["", *map(str, self.runs)] if self.runs else []
        for count in self.counts:
            cost = statement.claim(count["epsilon"], count["delta"])
            lines.append(f"A count with blanks has cost {cost}, once. That is within the figures above.")
        return "\n".join([*lines, "", f"The account is in {self.account}."])


def read(data: str | Path, account: str | Path | None = None) -> DataReport:
    """All that a prepared folder has spent. `account` is where its runs keep that, if the folder is read-only."""
    source = _source(data)
    place = accounts.place_within(account, source)
    if place is not None and not files.entries(place):
        raise InputError(f"There is no account in {account}. Give --account the runs' data.account.")
    found = Kept(source, place).view()
    summary = report.of_account(found, source.id)
    paddings = {padding: None for item in found.items.values() for padding in item.mechanism.paddings}
    return DataReport(
        **vars(summary),
        account=normal_path(found.folder),
        left=None if found.budget is None else accounts.left_of(found.budget, summary.planned_epsilon),
        runs=[_line(item) for item in found.items.values()],
        counts=[{"epsilon": padding.epsilon, "delta": padding.delta} for padding in paddings if padding.epsilon],
    )


def change(
    data: str | Path,
    *,
    enter: Sequence[str | Path] = (),
    same_people: bool = False,
    budget: float | None = None,
    budget_delta: float | None = None,
    keep_in: str | Path | None = None,
    moved: bool = False,
    recover: bool = False,
) -> DataReport:
    """Change a prepared folder's account, and return it. docs/budget.md explains each change."""
    terms = account_terms.Terms(budget, budget_delta, keep_in)
    terms.check()
    if same_people and not enter:
        raise InputError("--same-people is about the runs that are entered. Pass --enter too.")
    source = _source(data)
    older = [item for model in enter for item in _runs_behind(model, source, same_people)]
    if recover:
        _recover(source)
    account_terms.keep_to(data, terms, was_moved=moved)
    if older:
        Kept(source, accounts.place_within(keep_in, source)).enter(older)
    return read(data, keep_in)


def _source(data: str | Path) -> Source:
    found = Sequences(data)
    if found.source_ids:
        listed = ", ".join(str(source.folder) for source in found.sources if not public.is_public(source))
        raise InputError(f"{data} is a mix, and each private source has its own account: {listed or 'it has none'}.")
    if public.is_declared(found):
        raise InputError(f"{data} is declared public, so nothing is spent by reading it, and it keeps no account.")
    return found.sources[0]


def _line(item: Item) -> Line:
    mechanism = item.mechanism
    honest = if_honest.of_items([item], mechanism.delta) if item.is_private else {}
    return Line(
        kind=item.kind,
        name=item.name,
        unit=mechanism.unit,
        steps=mechanism.steps,
        epsilon=total([item], mechanism.delta).planned if item.is_private else None,
        delta=mechanism.delta,
        released=item.taken_by is not None,
        not_private_because=list(item.not_private),
        epsilon_if_honest=honest.get("planned_epsilon_if_honest"),
    )


def _runs_behind(model: str | Path, source: Source, same_people: bool) -> list[Item]:
    from vaultgemma import runs  # Late: it takes seconds to import JAX.

    behind = runs.read_lineage(model).runs
    name = normal_path(path) if (path := files.stored_path(model)).exists() else str(model)
    on_data = [run for run in behind if source.id in run.data_ids or (same_people and run is behind[-1])]
    if not on_data:
        fix = "Name the data that it read or, if that held the same people, pass --same-people."
        raise InputError(f"No run behind {model} read {source.folder}. {fix if behind else 'It is not a run of ours.'}")
    return [item for run in on_data for item in begun_items(run, name if run is behind[-1] else f"behind {name}")]


def _recover(source: Source) -> None:
    """Go on with what can still be read. Every later report says that something may be missing."""
    try:
        Kept(source, was_moved=True)
    except InputError:
        pass
    else:
        raise InputError(f"The account of {source.folder} is whole, so there is nothing to recover.")
    # The first account on the way that is damaged or, if the way ends at nothing, the last that is whole.
    whole: list[Account] = []
    folder, account_id = source.folder / accounts.FOLDER, None
    with contextlib.suppress(InputError):
        while (found := Account(folder).refresh()).id:
            whole.append(found)
            if not (found.link and files.entries(ahead := files.stored_path(found.link["path"]))) or len(whole) > _HOPS:
                break
            folder, account_id = ahead, found.link["id"]
    if whole and whole[-1].folder == folder:
        account_id = whole[-1].id

    aside = folder.with_name(f"{folder.name}.damaged-{secrets.token_hex(4)}")
    for name in files.entries(folder):
        files.write(aside / name, files.read_range(folder / name), replace=False)
    set_aside = [name for name in files.entries(folder.parent) if name.startswith(f"{folder.name}.damaged-")]
    saved = salvaged([folder, *(folder.parent / name for name in set_aside), *(found.folder for found in whole)])
    saved |= {"gaps": [*saved["gaps"], _RECOVERED], "budget": saved["budget"] or source.manifest.get("budget")}
    files.remove(folder)
    Account(folder).change(lambda: saved | {"account_id": account_id})
    Kept(source).settle()
