"""Private training curves: a unit's bound with them, their noise, and what they read."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import linalg

from tests import small
from tests.small import MODEL, flat
from tests.train.stepping import take_step
from vaultgemma.model import decoder
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.options import bands, curves
from vaultgemma.privacy.options.terms import Curves

SETTINGS = Curves(share=0.6, max_loss=10.0)


@functools.cache
def compiled():
    def total(batch, clip_norm):
        return small.clipped_sum(MODEL, "auto", small.mesh(1), clip_norm, small.weights(), batch, curves=SETTINGS)

    return jax.jit(total)


def summed(tokens, clip_norm):
    return compiled()(small.batch(tokens, 4, capacity=8), clip_norm)


def test_a_units_gradient_and_curves_together_move_the_sum_by_at_most_the_clip_norm():
    tokens = small.rows(6)
    moved = small.distance(summed(tokens, 0.01), summed(tokens[:5], 0.01))
    assert 0.9 * 0.01 < moved <= 0.01 * (1 + 1e-5)
    blanked = np.where(np.arange(6)[:, None] == 5, -1, tokens)
    np.testing.assert_array_equal(flat(summed(blanked, 0.01)), flat(summed(tokens[:5], 0.01)))


@pytest.mark.parametrize("loss", [1e-9, 5.0, 10.0, 1e30, -1e30, np.inf, np.nan])
def test_no_loss_takes_more_than_the_share(loss):
    added = curves.summed(np.float32([loss, 3]), np.array([True, True]), np.array([True, False]), 2.0, SETTINGS)
    assert np.linalg.norm(added) <= 0.6 * 2 * (1 + 1e-6)
    assert np.any(added) == np.isfinite(loss)


def test_without_noise_the_curves_are_the_mean_loss_and_the_share_clipped():
    tokens = small.rows(7)
    loss_of_each = jax.jit(jax.vmap(functools.partial(decoder.unit_loss, MODEL), (None, 0)))
    losses = loss_of_each(small.weights(), small.examples(tokens))
    norms = np.sort([np.linalg.norm(flat(small.gradient_of(MODEL)(small.weights(), row))) for row in tokens])
    read = curves.read(np.asarray(summed(tokens, (norms[3] + norms[4]) / 2 / 0.8)[curves.NAME]), SETTINGS)
    assert read == pytest.approx({"train_loss": float(losses.mean()), "clipped_share": 3 / 7}, rel=1e-5)


def test_the_curves_leave_the_step_with_the_full_noise():
    plan = dataclasses.replace(small.mechanism(batch=10, noise=1e4, clip=2.0), curves=SETTINGS)
    noisy = [take_step(plan, small.batch(small.rows(3), 4), draw=draw).curves for draw in range(100)]
    assert np.std(noisy) == pytest.approx(1e4 * 2 / 10, rel=0.15)


def test_a_reading_stays_in_its_range_or_is_absent():
    assert curves.read(np.array([1.0, 5, -5]), SETTINGS) == {"train_loss": 10, "clipped_share": 0}
    assert curves.read(np.array([-1.0, 0, 0]), SETTINGS) == {"train_loss": None, "clipped_share": None}


@pytest.mark.parametrize(("band_count", "earlier", "steps"), [(1, 0, 6), (8, 0, 6), (8, 24, 1), (8, 10, 20)])
def test_the_intervals_cover_95_in_100(band_count, earlier, steps):
    phases = tuple(Phase(batch_size=200, max_batch_size=None, noise_multiplier=noise, steps=15) for noise in (2, 5))
    plan = Mechanism(unit="user", dataset_size=10**4, clip_norm=0.5, delta=1e-5, phases=phases, curves=SETTINGS)
    plan = dataclasses.replace(plan, strategy=bands.strategy(band_count))
    draws, trials = range(earlier + steps), 1000
    strategy = linalg.toeplitz(np.pad(plan.strategy, (0, 30))[: len(draws)], np.zeros(len(draws)))
    noise = np.linalg.solve(strategy, np.random.default_rng(0).normal(size=(trials, len(draws), curves.SIZE)))
    noise *= [[plan.phase(draw).noise_multiplier * 0.5] for draw in draws]
    exact = np.asarray(curves.summed(np.full(200, 2.0), np.arange(200) < 120, np.ones(200, bool), 0.5, SETTINGS))
    rows = [curves.row([(200, sums / 200) for sums in exact + own[earlier:]], plan, draws) for own in noise]
    for name, truth in (("train_loss", 2.0), ("clipped_share", 0.6)):
        assert 0.93 <= np.mean([row[f"{name}_low"] <= truth <= row[f"{name}_high"] for row in rows]) <= 0.97
