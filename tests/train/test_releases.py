"""Curves between checkpoints, and steps that are sent ahead."""

import jax
import numpy as np
import optax
import pytest

from tests.running import before_draw, crash
from vaultgemma import runs
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting
from vaultgemma.privacy.ledger import Ledger, LostRaceError
from vaultgemma.train import loop, plans, preflight
from vaultgemma.train.metrics import MetricsLog
from vaultgemma.train.optimizer import learning_rate

BETWEEN = ("train.log_every=1", "train.checkpoint_every=4")


def test_each_row_is_charged_before_it_is_written_and_has_its_own_epsilon(run, monkeypatch):
    write, charged = MetricsLog.write, []

    def watched(log, rows, report):
        charged.append(Ledger.open(run.folder.ledger).draws_spent)
        write(log, rows, report)

    monkeypatch.setattr(MetricsLog, "write", watched)
    run.train(*BETWEEN, "train.eval_every=3")
    rows, mechanism = run.metrics(), run.folder.open_ledger().plan.mechanism
    assert [row["step"] for row in rows] == charged == list(range(7)) and run.saved() == [0, 4, 6]
    assert [row["epsilon"] for row in rows] == [accounting.epsilon(mechanism, draws) for draws in range(7)]
    assert [row["step"] for row in rows if row["heldout_loss"]] == [0, 3, 4, 6]


def test_the_signals_are_those_of_the_released_weights_and_the_noisy_gradient(run):
    run.train("train.checkpoint_every=1", "train.stop_after=2")
    before, after = (runs.load_model(f"{run.path}@{step}").weights for step in (1, 2))
    row, size = run.metrics()[-1], sum(weight.size for weight in after.values())
    assert row["learning_rate"] == pytest.approx(float(learning_rate(run.config().optimizer, 1, 1, 6)))
    assert row["weight_norm"] == pytest.approx(float(optax.tree.norm(after)), rel=1e-5)
    assert row["update_norm"] == pytest.approx(float(optax.tree.norm(optax.tree.sub(after, before))), rel=1e-4)
    # The clipped mean is at most about 0.2 long, and the noise has 0.1 / 16 in each coordinate.
    assert row["noisy_gradient_norm"] == pytest.approx(0.1 / 16 * np.sqrt(size), rel=0.1)


def test_a_crash_costs_the_steps_whose_curves_were_seen(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 3, crash)
        run.train("train.log_every=2", "train.checkpoint_every=4")
    assert (run.charged(), run.saved(), run.metrics()[-1]["step"]) == (2, [0], 2)
    assert run.train(*BETWEEN).step == 4


def test_the_loser_of_a_race_writes_no_curves(run, monkeypatch):
    run.train(*BETWEEN, "train.stop_after=1")
    before_draw(monkeypatch, 1, lambda: Ledger.open(run.folder.ledger).spend(2))
    with pytest.raises(LostRaceError):
        run.train(*BETWEEN)
    assert (run.metrics()[-1]["step"], run.charged(), run.saved()) == (1, 2, [0, 1])


def test_a_step_is_sent_before_the_one_before_it_is_waited_for(run, monkeypatch):
    events, block = [], jax.block_until_ready
    with loop.opened(run.config("train.checkpoint_every=6"), preflight.Options(devices=jax.devices()[:1])) as opened:
        found, paid, advance = opened
        monkeypatch.setattr(jax, "block_until_ready", lambda tree: events.append("wait") or block(tree))
        loop.advance(found, lambda *given: events.append("send") or advance.args[1](*given), paid, 3)
    assert events[:6] == ["send", "send", "wait", "send", "wait", "wait"]


def test_steps_take_constant_time_wherever_others_see_them_or_it_is_nearly_free(run):
    def is_steady(*overrides, driver=None):
        found = preflight.examine(run.config(*overrides), preflight.Options(driver=driver))
        return preflight.is_steady(found, plans.new_plan(found).mechanism, driver)

    assert not is_steady() and not is_steady("privacy.max_batch_size=16", "train.constant_time=false")
    assert is_steady("train.constant_time=true") and is_steady("privacy.batch_size=500", "privacy.max_batch_size=510")
    assert is_steady(driver="a")
    with pytest.raises(InputError, match="server would see how long"):
        is_steady("train.constant_time=false", driver="a")
    assert not run.path.exists()
