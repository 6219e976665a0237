"""Banded noise: its groups, its covariance and its epsilon."""

import dataclasses
import functools

import dp_accounting
import jax
import numpy as np
import pytest
from jax_privacy.experimental import accounting as their_accounting
from scipy import linalg

from tests import small
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, calibration, gradient
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.schemes import History
from vaultgemma.privacy.secret import Secret
from vaultgemma.privacy.settings import PrivacyConfig, uncalibrated

SECRET = Secret.from_debug_seed(0)
VALUES = 200_000


def banded(count, **settings):
    return dataclasses.replace(small.mechanism(**settings), strategy=bands.strategy(count))


def matrix(strategy, steps):
    return linalg.toeplitz(np.pad(strategy, (0, steps))[:steps], np.zeros(steps))


def noise(plan, draws):
    """A row for each draw, from a new history, and the variances that the optimizer is told."""
    add = jax.jit(functools.partial(gradient.noisy_mean, {"a": np.zeros(VALUES, np.float32)}, plan))
    history = History({"a": np.zeros((plan.bands - 1, VALUES), np.float32)}, np.int32(0))
    rows, variances = [], []
    for draw in draws:
        mean, variance, history = add(SECRET.noise_key(draw), np.int32(draw), history)
        rows.append(np.asarray(mean["a"], float))
        variances.append(float(variance))
    return np.array(rows), variances


@pytest.mark.parametrize("count", [2, 3, 8, 64, 256])
def test_the_strategy_is_the_banded_square_root_with_a_norm_just_under_one(count):
    strategy = bands.strategy(count)
    square = np.linalg.matrix_power(matrix(strategy, count) / strategy[0], 2)
    np.testing.assert_allclose(square, np.tril(np.ones((count, count))), atol=1e-3)
    assert 1 - 1e-4 < np.linalg.norm(np.float32(strategy).astype(float)) <= 1


@pytest.mark.parametrize("strategy", [(0.8, 0.7), (1.01,), (0.5,), (0.0, 1.0), (), (0.5, float("nan")), [1.0]])
def test_a_strategy_that_the_accountant_does_not_cover_is_refused(strategy):
    with pytest.raises(InputError, match="strategy"):
        dataclasses.replace(small.mechanism(), strategy=strategy)


@pytest.mark.parametrize("first", [0, 5])
def test_the_noise_has_the_covariance_of_the_inverse_strategy(first):
    plan = banded(4, batch=50, noise=0.7, clip=3.0)
    rows, variances = noise(plan, range(first, first + 11))
    inverse = np.linalg.inv(matrix(plan.strategy, 11))
    expected = inverse @ inverse.T * (0.7 * 3 / 50) ** 2
    np.testing.assert_allclose(np.cov(rows), expected, atol=0.015 * expected.max())
    np.testing.assert_allclose(variances, np.diag(expected), rtol=1e-4)


@pytest.mark.usefixtures("unrounded")
def test_the_strategy_turns_each_phases_noise_back_into_that_of_plain_dp_sgd():
    phases = [(10, 20, 1.0, 4), (40, 60, 3.0, 5)]
    plan, deviations = banded(3, phases=phases), np.repeat([1 / 10, 3 / 40], [4, 5])[:, None]
    fresh = noise(small.mechanism(phases=phases), range(9))[0] / deviations
    np.testing.assert_allclose(matrix(plan.strategy, 9) @ (noise(plan, range(9))[0] / deviations), fresh, atol=1e-5)


def test_a_unit_joins_only_its_groups_draws_and_there_at_the_accounted_rate():
    plan, joined = banded(4, size=103, batch=13, steps=4000), np.zeros((4, 103))
    for draw in range(4000):
        joined[draw % 4, bands.Banded(plan).places(SECRET, draw)] += 1
    own = np.arange(103) % 4 == np.arange(4)[:, None]
    assert not joined[~own].any()
    assert np.abs(joined[own] / 1000 - 13 / 26).max() < 4 * 0.5 / np.sqrt(1000)


@pytest.mark.parametrize("size", [1, 2, 10, 17, 1000, 10_001])
def test_every_unit_has_one_place(size):
    assert bands.Shuffle(b"k" * 32, size).units_at(np.arange(size)).tolist() == list(range(size))


def test_a_group_shows_nothing_of_the_order_of_the_units():
    keys = (number.to_bytes(32) for number in range(3000))
    members = np.array([np.isin(range(50), bands.Shuffle(key, 50).units_at(np.arange(0, 50, 2))) for key in keys])
    assert np.abs(members.mean(0) - 0.5).max() < 4 * 0.5 / np.sqrt(3000)
    assert np.abs(np.corrcoef(members.T)[np.triu_indices(50, 1)] + 1 / 49).max() < 4.5 / np.sqrt(3000)


def test_the_blank_of_a_short_group_keeps_its_place_under_the_cap():
    whole, short = (banded(4, size=size, batch=20, cap=20, steps=200) for size in (104, 101))
    for draw in range(200):
        units = bands.Banded(whole).places(SECRET, draw)
        assert bands.Banded(short).places(SECRET, draw).tolist() == units[units < 101].tolist()


@pytest.mark.parametrize(
    ("size", "count", "steps", "cap"), [(100_000, 8, 200, None), (100_003, 8, 203, 570), (20_000, 16, 1000, 590)]
)
def test_epsilon_is_jax_privacys(size, count, steps, cap):
    group = -(-size // count)
    settings = {"num_bands": count, "sampling_prob": 512 / group}
    if cap:
        settings |= {"largest_group_size": group, "truncated_batch_size": cap}
    make = their_accounting.truncated_amplified_bandmf_event if cap else their_accounting.amplified_bandmf_event
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_SPECIAL, 1e-3)
    theirs = accountant.compose(make(2.0, steps, **settings)).get_epsilon(1e-5)
    ours = accounting.epsilon(banded(count, size=size, batch=512, cap=cap, noise=2.0, steps=steps))
    assert ours == pytest.approx(theirs, rel=2e-3)


def test_every_group_is_charged_for_all_its_draws_in_every_phase():
    plan = banded(4, phases=[(10, 20, 1.0, 5), (20, 40, 2.0, 6), (30, 50, 1.0, 3)])
    for draws in range(15):
        charged = {event.phase: event.repeats for event in bands.Banded(plan).events(draws)}
        for group in range(4):
            met = [plan.phase(draw) for draw in range(group, draws, 4)]
            assert all(met.count(phase) <= charged[phase] for phase in met)


def test_the_epsilon_of_a_run_that_stopped_in_its_first_cycle_can_be_checked():
    asked = {"batch_size": 100, "max_batch_size": 200, "delta": 1e-5, "noise_multiplier": 1, "bands": 64}
    spent = accounting.epsilon(calibration.plan(PrivacyConfig(steps=640, **asked), 10_000), 10)
    assert calibration.solve(dataset_size=10_000, steps=10, **asked).epsilon == pytest.approx(spent, abs=1e-4)


def test_one_band_is_plain_dp_sgd():
    asked = PrivacyConfig(batch_size=32, steps=20, delta=1e-5, noise_multiplier=1, max_batch_size=60, bands=1)
    plain = small.mechanism(batch=32, cap=60, steps=20)
    assert calibration.plan(asked, 1000) == plain
    # With a second band that weighs nothing, the recurrence must give the independent noise itself.
    idle = dataclasses.replace(plain, strategy=(1.0, 0.0))
    np.testing.assert_array_equal(noise(idle, range(3))[0], noise(plain, range(3))[0])


def test_calibration_keeps_the_target_over_bands_and_phases():
    phases = {"early_batch_sizes": (64, 512), "early_steps": (30, 10)}
    plan = calibration.plan(PrivacyConfig(batch_size=256, steps=100, delta=1e-5, epsilon=2, bands=8, **phases), 50_000)
    assert [(phase.batch_size, phase.steps) for phase in plan.phases] == [(64, 30), (512, 10), (256, 60)]
    assert plan.bands == 8 and 512 < plan.max_batch_size < 700
    assert 1.96 <= accounting.epsilon(plan) <= 2


@pytest.mark.parametrize(("size", "steps", "expected"), [(1000, 100, 8), (100, 100, 3), (1000, 5, 5), (40, 100, 1)])
def test_a_run_has_no_more_bands_than_steps_or_batches(size, steps, expected):
    asked = PrivacyConfig(batch_size=32, steps=steps, delta=1e-5, noise_multiplier=1, bands=8)
    assert uncalibrated(asked, size).bands == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"early_batch_sizes": (8,)}, "differ in length"),
        ({"early_batch_sizes": (8, 8), "early_steps": (5, 5)}, "leaves none"),
        ({"early_batch_sizes": (0,), "early_steps": (5,)}, "early_batch_sizes is 0"),
        ({"early_batch_sizes": (64,), "early_steps": (5,), "max_batch_size": 48}, "at least 64"),
        ({"bands": 0}, "privacy.bands"),
        ({"curve_share": 1}, "privacy.curve_share"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        PrivacyConfig(batch_size=32, steps=10, delta=1e-5, epsilon=1, **settings)
