"""A run's private scores on data.validation, which share one ε that is planned before the first.

The run's draws are cut into train.validation_scores equal stretches, and each has an equal share of that ε's noise. A
checkpoint scores with the shares of the stretches that have ended since the last score. It is shown only once the
ledger has charged those draws, and no start goes back over a charged draw. So no kill, resume or rollback can use a
share twice, and nothing but the ledger need be remembered. Scores steer nothing: the weights do not depend on them.
"""

import dataclasses
from typing import Any

import numpy as np
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.accounts import Accounts, is_writable
from vaultgemma.data.sequences import Sequences, normal_path
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.privacy import accounting
from vaultgemma.privacy.account import Item
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.secret import Secret
from vaultgemma.storage import files
from vaultgemma.train import memory, scoring, texts
from vaultgemma.train.settings import ResolvedConfig, RunConfig, TrainConfig

KEY = "data.validation"
_USUAL_EPSILON = 1.0  # For a run that asks for none.


def open_data(config: RunConfig, train: Sequences) -> Sequences | None:
    """data.validation. Guarantee: it is refused if it is seen to share a unit with the run's other data."""
    if config.data.validation is None:
        for name in ("validation_epsilon", "validation_scores"):
            if getattr(config.train, name) != getattr(TrainConfig, name):
                raise InputError(f"train.{name} is of no use without {KEY}. Set both, or neither.")
        return None
    data = texts.open_like(KEY, config.data.validation, train, completions_only=config.train.loss_on == "completions")
    scoring.check_private(data)
    if shared := public.shared_units(data, train):
        raise InputError(
            f"{KEY} ({data.folder}) shares {shared} with data.train, whose ε would not count its scores. Prepare both "
            "from the whole input at once, with `--validation SHARE --validation-out DIR`."
        )
    exposed = [("data.heldout", config.data.heldout), ("data.public", config.data.public)]
    for key, folder in [*exposed, *((texts.SETS, folder) for folder in config.data.sets_by_name().values())]:
        text = None if folder is None else texts.open_like(key, folder, train, completions_only=False)
        if text is not None and public.protected_source_sharing(text, data):
            raise InputError(
                f"{key} ({folder}) shares users, documents or lines with {KEY}, and is used without noise. Leave them "
                "out of one of the two, and prepare it again."
            )
    return data


def check_unseen(start: Lineage, data: Sequences) -> None:
    """Guarantee: no run behind the starting weights read it. A score's own ε would leave out what that run shows."""
    if any(data.ids & (run.data_ids | set(run.public_ids)) for run in start.runs):
        raise InputError(
            f"The weights of train.init_from were trained on {KEY} ({data.folder}), so a score there would neither "
            "test them nor have the ε that it states. Validate on other people's data."
        )


def name_in_accounts(folder: RunFolder) -> str:
    return f"during the run {normal_path(folder.path)}"


def accounts_of(config: RunConfig, data: Sequences) -> Accounts:
    """Those of data.validation, which go to data.account only if they are read-only."""
    own = Accounts(data)
    return own if all(is_writable(kept.account.folder) for kept in own.kept) else Accounts(data, config.data.account)


class Entry:
    """The place of a run's scores in the accounts of data.validation. Only the leader has one."""

    def __init__(self, config: RunConfig, data: Sequences, folder: RunFolder) -> None:
        self._accounts = accounts_of(config, data)
        self._data, self._name = data, name_in_accounts(folder)
        asked = config.train.validation_epsilon or config.privacy.epsilon or config.privacy.total_epsilon
        self._epsilon, self._count = float(asked or _USUAL_EPSILON), config.train.validation_scores

    def check(self, ledger: Ledger | None) -> None:
        """Refuse scores that would pass a cap, or that no step is left for. It writes nothing."""
        item = self._item(ledger)
        if not ledger or ledger.draws_spent < ledger.plan.mechanism.steps:
            self._accounts.check([item], lambda epsilon: [self._planned(epsilon)], is_here=False)
        elif self._accounts.kept and not item.taken_by:
            raise InputError(
                f"This run has finished, and made no such scores on {self._data.folder}. Set {KEY}=null, and score it "
                "with `vaultgemma eval RUN --data FOLDER --epsilon E`."
            )

    def reserve(self, ledger: Ledger) -> Item:
        self._accounts.enter([item := self._item(ledger)])
        return item

    def take(self, ledger: Ledger, item: Item) -> Item:
        """Guarantee: when this returns, the accounts hold all the scores that the run can ever make with this plan."""
        self._accounts.enter([item := dataclasses.replace(item, taken_by=self._id(ledger))])
        return item

    def _item(self, ledger: Ledger | None) -> Item:
        taken = (kept.view().taken_by(self._id(ledger)) for kept in self._accounts.kept if ledger)
        return next(filter(None, taken), None) or self._planned(self._epsilon)

    def _planned(self, epsilon: float) -> Item:
        return Item(kind="score", name=self._name, mechanism=scoring.mechanism_for(self._data, epsilon))

    def _id(self, ledger: Ledger) -> str:
        """Guarantee: other data, another ε or other stretches are other scores, and are paid for again."""
        plan = {"run": ledger.own().run_id, "data": self._data.id, "epsilon": self._epsilon, "scores": self._count}
        return files.digest(plan)[:32]


class Scores:
    """Those of one start. Every host has one, and makes the same calls."""

    def __init__(
        self, config: ResolvedConfig, data: Sequences, folder: RunFolder, ledger: Ledger, mesh: Mesh, *, steady: bool
    ) -> None:
        self._config, self._data, self._ledger, self._mesh, self._steady = config, data, ledger, mesh, steady
        self._used = self._stretches(ledger.draws_spent)
        hosts.on_leader(lambda: self._reserve(folder))

    def at(self, weights: decoder.Weights, draws: int) -> dict[str, float]:
        """What a checkpoint after so many draws adds to its row, if anything. Show it only once they are charged."""
        config, ended = self._config, self._stretches(draws)
        if ended == self._used:
            return {}
        share, self._used = (ended - self._used) / config.train.validation_scores, ended
        size = memory.largest_microbatch(config.train.microbatch_size, config.model.sequence_length, self._mesh)
        most = texts.row_shape(config.data, self._data)[0]
        losses = scoring.unit_losses(
            config.model, weights, self._data, self._mesh, microbatch_size=size, most=most, steady=self._steady
        )
        return hosts.on_leader(lambda: self._with_noise(losses, share))

    def _stretches(self, draws: int) -> int:
        """How many have ended."""
        return draws * self._config.train.validation_scores // self._ledger.plan.mechanism.steps

    def _reserve(self, folder: RunFolder) -> None:
        self._entry = Entry(self._config, self._data, folder)
        self._item, self._is_taken = self._entry.reserve(self._ledger), False

    def _with_noise(self, losses: np.ndarray, share: float) -> dict[str, Any]:
        self._data.check_unchanged()
        if not self._is_taken:
            self._item, self._is_taken = self._entry.take(self._ledger, self._item), True
        mechanism = self._item.mechanism
        # Not from debug.seed, which gives up the guarantee of the training data alone.
        budget = scores.Budget(mechanism, share, Secret())
        (found,) = scores.estimates(losses[None], scoring.max_loss(self._data), budget)
        return {
            "validation_loss": found.loss,
            "validation_loss_low": found.interval[0],
            "validation_loss_high": found.interval[1],
            "validation_epsilon": accounting.epsilon(mechanism),
        }
