"""Whole runs with banded noise, batch-size phases, private curves and averaged weights."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import small
from tests.running import before_draw, crash, prepare_text, snapshot
from vaultgemma import runs
from vaultgemma.checkpoints import checkpoint
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.privacy import accounting, report, sampling
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.secret import Secret
from vaultgemma.storage import digests
from vaultgemma.train import loop, memory
from vaultgemma.train.preflight import Options
from vaultgemma.train.state import abstract_history

ON_ONE = Options(devices=jax.devices()[:1])
ALL = (
    "privacy.bands=4 privacy.early_batch_sizes=8 privacy.early_steps=3 privacy.curve_share=0.5 optimizer.average=0.9 "
    "optimizer.subtract_noise=true train.checkpoint_every=3"
).split()


@pytest.fixture
def histories(monkeypatch):
    """The history that each step was given."""
    seen, compile_for_run = [], memory.compile_for_run

    def watched(*settings):
        size, step = compile_for_run(*settings)
        return size, lambda *given: seen.append(jax.tree.map(np.array, given[-1])) or step(*given)

    monkeypatch.setattr(memory, "compile_for_run", watched)
    return seen


def test_a_resume_begins_a_new_history_keeps_the_cycle_and_saves_no_noise(run, histories, monkeypatch):
    read, sampled, data = loader.read_units, {}, Sequences(run.corpus / "train")

    def watched(data, units, most, secret, draw, steady):
        sampled.setdefault(draw, set()).update(units[units != sampling.NO_UNIT].tolist())
        return read(data, units, most, secret, draw, steady)

    monkeypatch.setattr(loader, "read_units", watched)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 5, crash)
        run.train(*ALL)
    result = run.train(*ALL)
    assert [int(history.age) for history in histories] == [0, 1, 2, 3, 4, 0, 1, 2]
    assert small.flat(histories[4].noise).all() and not small.flat(histories[5].noise).any()
    shuffle = bands.Shuffle(data.group_key, data.units)
    assert all(seen <= {*shuffle.units_at(np.arange(draw % 4, data.units, 4))} for draw, seen in sampled.items())
    assert sampled[5] and data.group_key.hex().encode() not in b"".join(snapshot(run.path).values())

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


def test_each_preparation_of_a_text_has_a_secret_shuffle_of_its_own(tmp_path):
    def first_group(name, **options):
        prepare_text("".join(f"{number:016d}" for number in range(64)), tmp_path / name)
        data = Sequences(tmp_path / name)
        plan = dataclasses.replace(
            small.mechanism(size=data.units, batch=-(-data.units // 2), cap=40), strategy=(0.8, 0.5)
        )
        _, batch = next(loader.batches(data, plan, Secret(), start=0, microbatch_size=8, mesh=small.mesh(1), **options))
        return np.asarray(batch.examples.tokens).tolist()

    assert first_group("a") != first_group("b")
    assert first_group("c", repeatable=True) == first_group("d", repeatable=True)


def test_users_that_were_prepared_without_a_key_are_refused(run):
    with pytest.raises(InputError, match="Prepare it again"):
        run.train(f"data.train={Path(__file__).parents[1]}/stored/version_2/train", "data.heldout=null", *ALL)


def test_a_step_hands_out_no_history_and_no_draw_is_made_twice(run):
    with loop.opened(run.config(*ALL), ON_ONE) as (_, paid, advance):
        _, take_step = advance.args
        stepped = take_step(paid.state, 0)
        assert stepped.history is None
        with pytest.raises(RunError, match="Open the run again"):
            advance(paid._replace(state=stepped.state), 1)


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


@pytest.mark.slow
def test_an_average_may_begin_at_a_resume_and_is_then_the_model(run):
    run.train("train.stop_after=2")
    with loop.opened(run.config("optimizer.average=0.1", "optimizer.subtract_noise=true"), ON_ONE) as (
        _,
        paid,
        advance,
    ):
        before = small.flat(paid.state.weights)
        expected = 0.1 * before + 0.9 * small.flat(advance(paid, 1).state.weights)
    np.testing.assert_allclose(small.flat(runs.load_model(run.path).weights), expected, atol=1e-6)
    assert json.loads(run.folder.report.read_text())["mechanism"]["strategy"] == [1.0]
