"""A run's scores on private validation data keep to one plan, through stops, kills and rollbacks."""

import dataclasses

import jax
import pytest

from tests import small
from tests.running import before_draw, crash
from vaultgemma import runs
from vaultgemma.data.accounts import Kept
from vaultgemma.data.prepare import prepare
from vaultgemma.data.public import declare
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import scores
from vaultgemma.runtime import sharding
from vaultgemma.train import plot, preflight, releases, scoring, validation

OPTIONS = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "workers": 1}


@pytest.fixture
def aside(tmp_path):
    def aside(**options):
        rows = [{"user": user, "text": f"Visit {user} went well. " * (1 + user % 3)} for user in range(100)]
        prepare(rows, tmp_path / "aside", unit="user", user_field="user", **OPTIONS | options)
        return [f"data.validation={tmp_path / 'aside'}", "train.validation_scores=3", "train.validation_epsilon=8"]

    return aside


@pytest.fixture
def shares(monkeypatch):
    """The share of the budget that each score has taken."""
    taken, budget = [], scores.Budget
    monkeypatch.setattr(scores, "Budget", lambda *given: taken.append(given[1]) or budget(*given))
    return taken


def entered(tmp_path):
    return [*Kept(Sequences(tmp_path / "aside").sources[0]).view().items.values()]


def scored_at(run):
    return [row["steps_charged"] for row in run.metrics() if "validation_loss" in row]


def test_a_stopped_run_makes_its_planned_scores_as_one_entry(run, aside, shares, tmp_path):
    settings = aside()
    run.train(*settings, "train.stop_after=3")
    result = run.train(*settings)
    assert scored_at(run) == [2, 4, 6]
    assert sum(shares) == pytest.approx(1)
    assert [(item.kind, bool(item.taken_by)) for item in entered(tmp_path)] == [("score", True)]
    assert result.validation_interval[0] <= result.validation_loss <= result.validation_interval[1]
    assert 7.99 < result.validation_epsilon <= 8
    assert list(plot.read(run.path / "loss.png")[0]["validation_loss_high"]) == [2, 4, 6]

    assert run.train(*settings).validation_loss == result.validation_loss
    with pytest.raises(InputError, match="has finished"):
        run.train(*settings, "train.validation_epsilon=4")
    assert len(shares) == 3


def test_neither_a_kill_nor_a_rollback_gives_fresh_noise_for_free(run, aside, shares, tmp_path, monkeypatch):
    settings = [*aside(), "train.keep_checkpoints=9"]
    with monkeypatch.context() as patch:
        before_draw(patch, 3, crash)
        with pytest.raises(OSError, match="power"):
            run.train(*settings)
    run.train(*settings, "train.resume_from=0", "train.checkpoint_every=100")
    assert scored_at(run) == [2, 6]
    assert shares == pytest.approx([1 / 3, 2 / 3])
    assert len(entered(tmp_path)) == 1


def test_weights_that_were_trained_on_the_validation_data_are_refused(aside, tmp_path):
    aside()
    data = Sequences(tmp_path / "aside")
    seen = Spending(run_id="a", mechanism=small.mechanism(), draws=1, data_id=data.id)
    validation.check_unseen(Lineage(runs=(dataclasses.replace(seen, data_id="other"),)), data)
    with pytest.raises(InputError, match="were trained on"):
        validation.check_unseen(Lineage(runs=(seen,)), data)


def test_another_plan_is_paid_for_again(run, aside, tmp_path):
    settings = aside()
    run.train(*settings, "train.stop_after=2")
    run.train(*settings, "train.validation_scores=2")
    assert [bool(item.taken_by) for item in entered(tmp_path)] == [True, True]


@pytest.mark.parametrize("failing", ["account", "ledger"])
def test_no_score_is_shown_before_the_account_and_the_ledger_hold_it(run, aside, monkeypatch, caplog, failing):
    charge = releases._charge
    if failing == "account":
        monkeypatch.setattr(validation.Entry, "take", crash)
    else:
        monkeypatch.setattr(releases, "_charge", lambda run, draws: crash() if draws else charge(run, draws))
    with caplog.at_level("INFO"), pytest.raises(OSError, match="power"):
        run.train(*aside())
    assert (scored_at(run), run.saved()) == ([], [0])
    assert "validation loss" not in caplog.text


def test_scores_that_would_pass_the_cap_are_refused_before_the_run_begins(run, aside):
    with pytest.raises(InputError, match=r"has a cap of ε = 2.*would fit"):
        run.train(*aside(budget=2))
    assert not run.path.exists()
    with pytest.raises(InputError, match=r"of no use without data\.validation"):
        run.train("train.validation_epsilon=1")


@pytest.mark.parametrize("key", ["data.validation", "data.heldout", "data.heldout_sets"])
def test_halves_of_a_file_that_share_one_patient_are_refused(run, tmp_path, key):
    def examine(rows, name):
        prepare(rows, tmp_path / name, **users, public=key != "data.validation")
        preflight.examine(run.config(f"data.train={tmp_path}/first", f"{key}={tmp_path / name}"), preflight.Options())

    users = OPTIONS | {"unit": "user", "user_field": "patient"}
    rows = [{"patient": row // 2, "text": f"Row {row}."} for row in range(80)]
    prepare(rows[:61], tmp_path / "first", **users)
    with pytest.raises(InputError, match=rf"{key} .*shares .*users"):
        examine(rows[61:], "by-rows")
    examine(rows[62:], "by-patients")


def test_only_the_other_part_of_its_own_split_may_validate_a_run(run, tmp_path):
    rows = [
        {"text": f"Row {row}, under a heading that is long enough to be known again: {row % 7}"[-66:]}
        for row in range(99)
    ]
    for name in ("one", "two"):
        prepare(
            rows, tmp_path / name, unit="document", validation=0.3, validation_out=tmp_path / f"{name}-aside", **OPTIONS
        )
    train = Sequences(tmp_path / "one")
    assert validation.open_data(run.config(f"data.validation={tmp_path}/one-aside"), train) is not None
    for other in ("one", "two-aside"):
        with pytest.raises(InputError, match="shares its input"):
            validation.open_data(run.config(f"data.validation={tmp_path / other}"), train)
    prepare(rows[:50], tmp_path / "some", unit="document", **OPTIONS)
    with pytest.raises(InputError, match="shares documents"):
        validation.open_data(run.config(f"data.validation={tmp_path}/some"), train)
    declare(tmp_path / "some")
    for key in ("data.heldout", "data.public"):
        with pytest.raises(InputError, match=rf"{key} .* with data\.validation"):
            validation.open_data(run.config(f"data.validation={tmp_path}/one-aside", f"{key}={tmp_path}/some"), train)


@pytest.mark.slow
def test_two_hosts_make_one_set_of_scores(run, aside, tmp_path):
    processes = run.start_hosts(*aside(), "train.constant_time=true", "train.validation_epsilon=100")
    for process in processes:
        _, errors = process.communicate(timeout=900)
        assert process.returncode == 0, errors
    assert scored_at(run) == [2, 4, 6]
    assert len(entered(tmp_path)) == 1
    model, data, last = runs.load_model(run.path), Sequences(tmp_path / "aside"), run.metrics()[-1]
    mesh = sharding.make_mesh(jax.devices()[:1])
    exact = scoring.unit_losses(model.config, model.weights, data, mesh, microbatch_size=64, most=4).mean()
    assert abs(last["validation_loss"] - exact) < 2 * (last["validation_loss_high"] - last["validation_loss_low"]) < 0.1
