"""Models' losses on private data, with a guarantee. privacy/options/scores.py has the mechanism and its argument."""

import dataclasses
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, check_range
from vaultgemma.evals.loss import check_fit, microbatch_size
from vaultgemma.model.pretrained import Model
from vaultgemma.privacy import accounting
from vaultgemma.privacy.account import Item
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import scoring


@dataclass(frozen=True, kw_only=True)
class Score(scores.Estimate):
    epsilon: float  # Of all the scores that were made together.
    delta: float
    unit: str


def private_loss(
    model: Model,
    folder: str | Path,
    *,
    epsilon: float,
    delta: float | None = None,
    completions_only: bool = False,
    name: str = "of a model",
    account: str | Path | None = None,
) -> Score:
    """The model's loss on a private folder, with noise. The arguments are those of `compare`."""
    (score,) = compare(
        [model], folder, epsilon=epsilon, delta=delta, completions_only=completions_only, name=name, account=account
    )
    return score


def compare(
    models: Iterable[Model],
    folder: str | Path,
    *,
    epsilon: float,
    delta: float | None = None,
    completions_only: bool = False,
    name: str = "of several models",
    account: str | Path | None = None,
) -> list[Score]:
    """A score for each model, at one ε for all. Choose by `votes`, which tell models apart far better than `loss`.

    Args:
        models: They are taken one at a time, so a generator needs memory for only one.
        epsilon: What this costs each unit of the folder.
        delta: By default, as for a run on the folder.
        completions_only: Read the prompts, but do not score them.
        name: For the folder's account.
        account: Where that account is kept, if the folder is read-only.

    Guarantee: the scores are in the account before their noise is drawn. Each call draws, and pays, afresh.
    """
    data = Sequences(folder, completions_only=completions_only)
    accounts, item = check(data, epsilon, delta, name, account)
    item = dataclasses.replace(item, taken_by=secrets.token_hex(16))
    return compare_as(models, data, accounts, item, completions_only=completions_only)


def compare_as(
    models: Iterable[Model],
    data: Sequences,
    accounts: Accounts,
    item: Item,
    *,
    completions_only: bool,
    most: int | None = None,
) -> list[Score]:
    """`compare`, as this item. A `taken_by` is paid for once, so its caller may release only one result for it.

    `most` limits the sequences that are scored of each unit.
    """
    mesh, losses = sharding.make_mesh(jax.local_devices()), []
    for model in models:
        check_fit(model, data, completions_only)
        _check_protected(model, data)
        size = microbatch_size(data)
        losses.append(scoring.unit_losses(model.config, model.weights, data, mesh, microbatch_size=size, most=most))
    if not losses:
        raise InputError("There is no model to score. Give at least one.")
    data.check_unchanged()

    accounts.enter([item])
    mechanism = item.mechanism
    found = scores.estimates(np.stack(losses), scoring.max_loss(data), scores.Budget(mechanism, 1, Secret()))
    spent = accounting.epsilon(mechanism)
    return [Score(**vars(each), epsilon=spent, delta=mechanism.delta, unit=data.unit) for each in found]


def check(
    data: Sequences, epsilon: float, delta: float | None, name: str, account: str | Path | None = None
) -> tuple[Accounts, Item]:
    """Refuse a score that could not be entered, before any work. Returns where it would be entered, and as what."""
    check_range("--epsilon", epsilon, at_least=1e-3, at_most=10**6)
    check_range("--delta", delta, at_least=1e-15, at_most=min(10 / data.units, 1e-2))
    scoring.check_private(data)

    def work(epsilon: float) -> list[Item]:
        return [Item(kind="score", name=name, mechanism=scoring.mechanism_for(data, epsilon, delta))]

    accounts, (item,) = Accounts(data, account), work(epsilon)
    accounts.check([item], work)
    return accounts, item


def _check_protected(model: Model, data: Sequences) -> None:
    """Guarantee: no model is scored whose weights hold the folder's units without a guarantee."""
    for run in model.lineage.runs:
        if run.data_ids & data.ids and (run.not_private or run.mechanism.clip_norm is None):
            raise InputError(
                f"The model was trained on {data.folder} by a run that is not private, so no ε would hold for its "
                "score there. Score it on other data, or leave out --epsilon and keep the loss private."
            )
