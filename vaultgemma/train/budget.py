"""A run within wider limits: the accounts of its data, and privacy.total_epsilon over its starting weights."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import accounts
from vaultgemma.data.accounts import Accounts, Kept
from vaultgemma.data.sequences import Sequences, normal_path
from vaultgemma.errors import InputError
from vaultgemma.privacy import headroom, lineage
from vaultgemma.privacy.account import Item, begun_items, damaged
from vaultgemma.privacy.ledger import Ledger, Plan, Start
from vaultgemma.privacy.lineage import Spending
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.privacy.statement import format_epsilon

_log = logging.getLogger(__name__)
_CUT_SHORT = "A run that had been entered was found missing and entered again, so others may be missing too."
Remake = Callable[[float], Mechanism]
Calibrate = Callable[[PrivacyConfig], Mechanism]


class Entry:
    """A run's place in the accounts of its data. Only the leader has one. Opening it writes nothing."""

    def __init__(self, of_data: Accounts, folder: RunFolder, begun: Ledger | None, *, is_here: bool = True) -> None:
        """Unless the run `is_here`, its hosts may be able to write where this machine cannot."""
        self._accounts, self._folder, self._is_here = of_data, folder, is_here
        self._taken: tuple[str, ...] | None = None  # With these reasons why the run is not private.
        if begun and begun.draws_spent:
            self._accounts.kept = [kept for kept in self._accounts.kept if self._may_enter(kept, begun)]

    def check(self, plan: Plan, not_private: Sequence[str], remake: Remake) -> None:
        """For a run that has no ledger yet. `remake` plans it for another ε, so that a refusal can say what fits."""
        self._accounts.check([self._item(plan, not_private)], self._remade(plan, remake), is_here=self._is_here)

    def reserve(self, plan: Plan, not_private: Sequence[str], remake: Remake) -> None:
        """Guarantee: the whole plan is in every account, within its cap, before the run's folder shows any of it."""
        self._enter_earlier(plan)
        self._accounts.enter([self._item(plan, not_private)], self._remade(plan, remake))

    def check_resume(self, ledger: Ledger, not_private: Sequence[str]) -> None:
        """Guarantee: a run that is older than a cap makes no more steps unless its whole plan fits."""
        own = self._resumed(ledger, not_private, ledger.draws_spent)
        is_finished = ledger.draws_spent == ledger.plan.mechanism.steps
        self._accounts.check([dataclasses.replace(own, is_late=is_finished)], is_here=self._is_here)

    def cover(self, ledger: Ledger, draws: int, not_private: Sequence[str] = ()) -> None:
        """Guarantee: when this returns, the accounts hold the run and every reason why it is not private."""
        reasons = tuple(dict.fromkeys([*ledger.not_private, *not_private]))
        if reasons == self._taken:  # Its whole plan is paid for, so an account that fails now costs the run nothing.
            return
        self._enter_earlier(ledger.plan)
        self._accounts.enter([self._resumed(ledger, reasons, draws)])
        if self._accounts.kept:
            self._folder.note_entered({kept.source.id: kept.account for kept in self._accounts.kept})
        self._taken = reasons if draws else None

    def _resumed(self, ledger: Ledger, not_private: Sequence[str], draws: int) -> Item:
        own = self._item(ledger.plan, [*dict.fromkeys([*ledger.not_private, *not_private])])
        run_id = ledger.own().run_id
        # A kill can have come between taking the place and the ledger's first charge.
        takes = draws or any(kept.view().taken_by(run_id) for kept in self._accounts.kept)
        return dataclasses.replace(own, taken_by=run_id if takes else None, is_late=ledger.draws_spent > 0)

    def _enter_earlier(self, plan: Plan) -> None:
        """The runs behind the starting weights, which may be older than the accounts."""
        name, behind = f"behind {normal_path(self._folder.path)}", plan.start.lineage.runs if plan.start else ()
        for kept in self._accounts.kept:
            if earlier := [item for run in behind if kept.source.id in run.data_ids for item in begun_items(run, name)]:
                kept.enter(earlier)

    def _remade(self, plan: Plan, remake: Remake) -> accounts.Remake:
        return lambda epsilon: [self._item(dataclasses.replace(plan, mechanism=remake(epsilon)), ())]

    def _item(self, plan: Plan, not_private: Sequence[str]) -> Item:
        kind, name = "silo" if plan.silo else "run", normal_path(self._folder.path)
        return Item(kind=kind, name=name, mechanism=plan.mechanism, not_private=tuple(not_private), silo=plan.silo)

    def _may_enter(self, kept: Kept, begun: Ledger) -> bool:
        """Guarantee: under a cap, a run does not resume on an account that has lost it."""
        if kept.source.id not in self._folder.entered_in():  # The run is older than the account.
            if not (is_writable := accounts.is_writable(kept.account.folder)):
                _log.warning("This run is in no account, as %s is read-only. Set data.account.", kept.source.folder)
            return is_writable or kept.view().budget is not None
        if not kept.account.id:
            raise damaged(kept.account.folder, "it has no entries")
        account = kept.view()
        if not account.taken_by(begun.own().run_id):
            if account.budget is not None:
                raise damaged(account.folder, f"it does not hold the run {self._folder.path}, which was entered")
            kept.gaps.append(_CUT_SHORT)
        return True


def within_total(
    config: PrivacyConfig, calibrate: Calibrate, data: Sequences, start: Start | None, *, is_shared: bool = False
) -> Mechanism:
    """Guarantee: the report's planned ε, over the runs behind the starting weights too, keeps privacy.total_epsilon."""
    limit = config.total_epsilon
    earlier = start.lineage.sharing(data.ids) if start and start.earlier_data == "overlapping" else ()
    if limit is None or start is None or not earlier:
        return calibrate(config)
    planned: dict[float, Mechanism] = {}

    def total_of(runs: Sequence[Spending], delta: float) -> float:
        found = lineage.total(runs, delta, start.lineage.together).planned
        return math.inf if found is None else found

    def total_at(epsilon: float) -> float:
        # Where noise is shared, privacy.epsilon is the ε if honest, and only total_epsilon is the one that counts here.
        asked = config if config.noise_multiplier else dataclasses.replace(config, total_epsilon=epsilon)
        mechanism = planned[epsilon] = calibrate(asked)
        own = Spending(run_id="", mechanism=mechanism, draws=0, data_id=data.id)
        return total_of([*earlier, own], mechanism.delta)

    most = limit if is_shared else min(limit, config.epsilon or limit)
    if config.noise_multiplier:
        if (found := total_at(most)) <= limit:
            return planned[most]
        raise InputError(
            f"With the runs behind train.init_from, privacy.noise_multiplier={config.noise_multiplier} gives ε = "
            f"{format_epsilon(found)}, over privacy.total_epsilon={limit}. Set privacy.noise_multiplier=null."
        )
    before = total_of(earlier, config.delta or earlier[-1].mechanism.delta)
    if (epsilon := headroom.largest_epsilon(total_at, limit, before, most)) is None:
        raise InputError(
            f"The runs behind train.init_from have ε = {format_epsilon(before)} already, which leaves nothing useful "
            f"of privacy.total_epsilon={limit}. Raise it, or start from other weights."
        )
    binding = "privacy.epsilon" if epsilon == config.epsilon else "privacy.total_epsilon"
    _log.info("%s lets this run spend ε = %g, after the earlier runs' %s.", binding, epsilon, format_epsilon(before))
    return planned[epsilon]
