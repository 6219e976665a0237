"""A private score is of each unit's own loss, and is in the folder's account before anyone sees it."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from tests.evals.byte_model import MODEL, STORED
from tests.running import crash
from vaultgemma.data.accounts import Accounts, Kept
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.evals.loss import evaluate_loss
from vaultgemma.evals.scores import compare, private_loss
from vaultgemma.runtime import sharding
from vaultgemma.train import scoring

ROWS = [{"user": user, "text": f"Note {user}. " * (1 + user % 5)} for user in range(40)]


@pytest.fixture
def folder(tmp_path):
    def folder(rows=ROWS, name="users", **options):
        options = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "workers": 1} | options
        prepare(rows, tmp_path / name, unit="user", user_field="user", **options)
        return tmp_path / name

    return folder


def entered(path):
    return [*Kept(Sequences(path).sources[0]).view().items.values()]


def unit_losses(path, **options):
    mesh = sharding.make_mesh(jax.local_devices())
    return scoring.unit_losses(MODEL.config, MODEL.weights, Sequences(path), mesh, microbatch_size=64, **options)


def test_a_units_loss_is_what_it_would_be_alone(folder):
    alone = [evaluate_loss(MODEL, folder([row], f"alone-{row['user']}")).loss for row in ROWS[2:5]]
    together = folder([*ROWS[2:5], {"user": "blank", "text": ""}])
    assert sorted(unit_losses(together)) == pytest.approx(sorted(alone), rel=1e-5)
    assert unit_losses(together, most=2, steady=True) == pytest.approx(unit_losses(together, most=2))


def test_the_sequences_chosen_of_a_long_unit_are_its_own_and_favour_no_place():
    chosen = {length: scoring._spaced(range(50, 50 + length), 4) - 50 for length in range(1, 200)}
    for length, own in chosen.items():
        assert len(set(own) & set(range(length))) == min(length, 4)
        assert (own == scoring._spaced(range(length), 4)).all()
    assert np.mean([(own.mean() + 0.5) / length for length, own in chosen.items()]) == pytest.approx(0.5, abs=0.01)


def test_each_score_is_entered_with_the_epsilon_of_its_gaussian(folder):
    users = folder()
    first, second = (private_loss(MODEL, users, epsilon=8) for _ in range(2))
    assert first.loss != second.loss
    assert first.interval[0] <= first.loss <= first.interval[1]
    items = entered(users)
    assert [(item.kind, bool(item.taken_by)) for item in items] == [("score", True)] * 2

    mechanism = items[0].mechanism
    assert (mechanism.dataset_size, mechanism.paddings) == (Sequences(users).units, Sequences(users).paddings)
    noise, epsilon = mechanism.phases[0].noise_multiplier, first.epsilon - sum(p.epsilon for p in mechanism.paddings)
    delta = stats.norm.cdf(0.5 / noise - epsilon * noise) - np.exp(epsilon) * stats.norm.cdf(
        -0.5 / noise - epsilon * noise
    )
    assert 0.9 * first.delta < delta <= first.delta
    assert 7.99 < first.epsilon <= 8


def test_several_models_cost_one_entry_and_the_broken_one_loses(folder):
    users = folder()
    broken = dataclasses.replace(MODEL, weights=jax.tree.map(lambda weight: weight * np.nan, MODEL.weights))
    bad, good = compare(iter([broken, MODEL]), users, epsilon=8)
    assert good.votes > bad.votes
    assert len(entered(users)) == 1


def test_no_score_is_returned_that_the_account_did_not_take(folder, monkeypatch):
    monkeypatch.setattr(Accounts, "enter", crash)
    with pytest.raises(OSError, match="power"):
        private_loss(MODEL, folder(), epsilon=8)


def test_a_cap_refuses_an_exact_loss_and_a_score_too_many(folder):
    users = folder(budget=9)
    with pytest.raises(InputError, match=r"a loss without noise would pass.*epsilon"):
        evaluate_loss(MODEL, users)
    private_loss(MODEL, users, epsilon=8)
    with pytest.raises(InputError, match="has a cap of ε = 9"):
        private_loss(MODEL, users, epsilon=8)
    assert len(entered(users)) == 1


def test_the_command_shows_no_count_and_marks_an_exact_loss(folder, ask, call):
    run = STORED / "adamw"
    users = folder(tokenizer=run, sequence_length=8)
    shown = ask(f"eval {run} --data {users} --epsilon 8")
    assert set(shown) == {"loss", "interval", "clipped_to", "epsilon", "delta", "unit"}
    assert "as private as the text" in call(f"eval {run} --data {users}")[1]
    for flags in (
        "--epsilon 0",
        "--epsilon 0.05",
        "--epsilon nan",
        "--epsilon 1 --limit 3",
        "--delta 1e-6",
        "--epsilon 1 --delta 0.5",
    ):
        assert call(f"eval {run} --data {users} {flags}")[0] == 2
    assert len(entered(users)) == 1
