"""Whole runs with banded noise, batch-size phases, private curves and averaged weights."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from tests import small
from tests.running import snapshot
from tests.train.test_loop import before_draw, crash
from vaultgemma import checkpoint, digests, runs
from vaultgemma.data import loader
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, bands, report, sampling
from vaultgemma.train import loop
from vaultgemma.train.step import abstract_history
from vaultgemma.train.stepper import Stepper

ALL = (
    "privacy.bands=4 privacy.early_batch_sizes=8 privacy.early_steps=3 privacy.curve_share=0.5 optimizer.average=0.9 "
    "optimizer.subtract_noise=true train.checkpoint_every=3"
).split()


@pytest.fixture
def histories(monkeypatch):
    """The history that each step was given."""
    seen, make = [], Stepper._make

    def watched(stepper, *arguments):
        seen.append(jax.tree.map(np.array, stepper._history))
        assert (stepped := make(stepper, *arguments)).history is None
        return stepped

    monkeypatch.setattr(Stepper, "_make", watched)
    return seen


def test_a_resume_begins_a_new_history_keeps_the_cycle_and_saves_no_noise(run, histories, monkeypatch):
    read, groups = loader.read_units, {}

    def watched(data, units, most, secret, draw):
        groups.setdefault(draw, set()).update(units[units != sampling.NO_UNIT] % 4)
        return read(data, units, most, secret, draw)

    monkeypatch.setattr(loader, "read_units", watched)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 5, crash)
        run.train(*ALL)
    result = run.train(*ALL)
    assert [int(history.age) for history in histories] == [0, 1, 2, 3, 4, 0, 1, 2]
    assert small.flat(histories[4].noise).all() and not small.flat(histories[5].noise).any()
    assert all(seen <= {draw % 4} for draw, seen in groups.items()) and groups[3] == {3}

    saved = checkpoint.read_record(run.folder.saved()[0])["arrays"]
    assert {name.split("/")[0] for name in saved} == {"step", "weights", "average", "optimizer"}
    assert {name.split("/")[1] for name in saved if "optimizer" in name} == {"count", "mu", "nu", "noise_variance"}
    by_group = small.mechanism(size=251, phases=[(8, 48, 1, 1), (16, 48, 1, 5)])
    assert result.private and result.epsilon == accounting.epsilon(by_group, 2)  # One draw of each phase.
    words = report.in_words(run.report())
    assert "4 bands" in words and "0.5 of the clip norm" in words and "3 steps with an expected batch of 8" in words

    assert digests.sha256(runs.load_model(run.path).weights) == result.weights_digest
    assert [set(row) >= {"train_loss", "clipped_share"} for row in run.metrics()] == [False, True, True]
    before = snapshot(run.path)
    for change, fix in (("bands=2", "bands=4"), ("early_steps=2", "early_steps=3"), ("curve_share=0", "share=0.5")):
        with pytest.raises(InputError, match=f"Resume with .*{fix}"):
            run.train(*ALL, f"privacy.{change}")
    assert snapshot(run.path) == before


def test_with_a_debug_seed_a_resume_draws_the_history_again(run):
    run.train(*ALL, "debug.seed=1", "train.stop_after=2")
    assert (
        run.train(*ALL, "debug.seed=1").weights_digest == run.beside("whole").train(*ALL, "debug.seed=1").weights_digest
    )


def test_the_history_is_sharded_like_the_weights():
    plan = dataclasses.replace(small.mechanism(), strategy=bands.strategy(5))
    noise = abstract_history(small.MODEL, plan, small.mesh(8)).noise
    assert noise["embedding.table"].sharding.shard_shape((4, 40, 24)) == (4, 5, 24)
    assert noise["blocks.mlp.up.kernel"].sharding.shard_shape((4, 2, 24, 48)) == (4, 2, 3, 48)


def test_an_average_may_begin_at_a_resume_and_is_then_the_model(run):
    run.train("train.stop_after=2")
    with loop.opened(
        run.config("optimizer.average=0.1", "optimizer.subtract_noise=true"), devices=jax.devices()[:1]
    ) as job:
        before = small.flat(job.state.weights)
        job.advance(1)
        expected = 0.1 * before + 0.9 * small.flat(job.state.weights)
    np.testing.assert_allclose(small.flat(runs.load_model(run.path).weights), expected, atol=1e-6)
    assert json.loads(run.folder.report.read_text())["mechanism"]["strategy"] == [1.0]
