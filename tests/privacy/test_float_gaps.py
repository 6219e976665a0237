"""No released float may prove that a sum was not zero, as it could if some floats were out of the noise's reach."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from tests import small
from tests.train.stepping import take_step
from vaultgemma.privacy import gradient, randomness
from vaultgemma.privacy.options import bands, curves
from vaultgemma.privacy.options.terms import Curves
from vaultgemma.privacy.schemes import History
from vaultgemma.privacy.secret import Secret

KEY = Secret.from_debug_seed(0).noise_key(0)
PLAIN = small.mechanism(batch=64, noise=1.37, clip=0.1)
PLANS = {
    "plain": PLAIN,
    "a later phase": small.mechanism(phases=[(64, 99, 0.01, 1), (50, 99, 13.7, 9)], clip=0.1),
    "bands": dataclasses.replace(PLAIN, strategy=bands.strategy(2)),
}


def released(plan, total, key=KEY):
    """The second draw. With bands, the observer even knows the noise of the first."""
    history = History(np.full((1, *total.shape), 0.3, np.float32), np.int32(1)) if plan.bands > 1 else None
    noisy_mean = jax.jit(lambda total, key, history: gradient.noisy_mean(total, plan, key, 1, history).mean)
    return np.asarray(noisy_mean(total, key, history))


@pytest.mark.parametrize("name", PLANS)
def test_every_value_that_is_released_with_a_unit_could_be_released_without_it(name, monkeypatch):
    """The observer tries every float32 from 1 to 2 as the normal, on a sum of zero."""
    monkeypatch.setattr(randomness, "normals", lambda given, *_: [given])  # The normals take the place of the key.
    plan, rng = PLANS[name], np.random.default_rng(0)
    every = np.arange(*np.float32([1, 2]).view(np.int32), dtype=np.int32).view(np.float32)
    possible = np.unique(released(plan, np.zeros_like(every), every))
    sums, normals = np.float32([rng.uniform(-0.01, 0.01, 10_000), rng.uniform(1.2, 1.8, 10_000)])
    assert np.mean(~np.isin(released(plan, sums, normals), possible)) == 0


@pytest.mark.parametrize("total", [0.0, 0.0123, 777.7])
def test_the_real_sampler_fills_each_cell_as_a_gaussian_would(total):
    deviation, cell = 1.37 * 0.1, 2.0**-12
    places = released(PLAIN, np.full(2**21, total, np.float32)).astype(float) * 64 / cell
    assert np.array_equal(places, np.round(places))
    # An even number of cells: where the floats are coarse, ties go to the even ones.
    pairs = np.floor(places / 2)
    near = np.arange(round((total - 3 * deviation) / cell / 2), round((total + 3 * deviation) / cell / 2))
    counts = np.bincount((pairs[np.isin(pairs, near)] - near[0]).astype(int), minlength=len(near))
    expected = np.diff(stats.norm.cdf((2 * np.append(near, near[-1] + 1) - 0.5) * cell, total, deviation))
    assert stats.chisquare(counts, expected * counts.sum() / expected.sum()).pvalue > 1e-3


def test_the_optimizer_and_the_curves_get_only_rounded_sums():
    plan = dataclasses.replace(small.mechanism(batch=8, noise=0.5, clip=2.0), curves=Curves(share=0.5, max_loss=10))
    stepped = take_step(plan, small.batch(small.rows(3), 4))
    update = small.flat(small.weights()) - small.flat(stepped.state.weights)
    for mean in (update, np.asarray(stepped.curves)):
        places = mean * 8 * 512
        np.testing.assert_allclose(places, np.round(places), atol=1e-3)
    assert len(stepped.curves) == curves.SIZE and len(np.unique(np.round(update * 8 * 512) % 2)) == 2
