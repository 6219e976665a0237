import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.small import mechanism
from vaultgemma.errors import InputError
from vaultgemma.privacy import sampling, schemes
from vaultgemma.privacy.secret import Secret

SECRET = Secret.from_debug_seed(0)


def membership(plan):
    joined = np.zeros((plan.steps, plan.dataset_size), bool)
    for draw in range(plan.steps):
        joined[draw, schemes.of(plan).sample(SECRET, draw)] = True
    return joined


def test_units_join_independently_at_the_accounted_rate():
    joined = membership(mechanism(size=1000, batch=300, steps=2000))
    assert abs(joined.mean() - 0.3) < 4 * np.sqrt(0.21 / joined.size)
    assert np.abs(joined.mean(0) - 0.3).max() < 4.5 * np.sqrt(0.21 / 2000)
    for first, second in ((joined[:, 1:], joined[:, :-1]), (joined[1:], joined[:-1])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(joined.size)


def test_batch_sizes_follow_the_capped_binomial():
    sizes = membership(mechanism(size=1000, batch=300, cap=315, steps=2000)).sum(1)
    assert sizes.max() == 315
    edges = np.arange(274, 315, 5)
    expected = np.diff([0, *stats.binom.cdf(edges, 1000, 0.3), 1]) * 2000
    assert stats.chisquare(np.bincount(np.searchsorted(edges, sizes)), expected).pvalue > 0.01


def test_truncation_favours_no_unit():
    joined = membership(mechanism(size=20, batch=10, cap=10, steps=4000))
    rate = stats.binom.expect(lambda count: np.minimum(count, 10), (20, 0.5)) / 20
    assert np.abs(joined.mean(0) - rate).max() < 4 * np.sqrt(rate * (1 - rate) / 4000)


def test_empty_batches_are_not_redrawn():
    empty = ~membership(mechanism(size=100, batch=1, steps=2000)).any(1)
    assert stats.binomtest(int(empty.sum()), 2000, 0.99**100).pvalue > 0.01


def test_published_scale_needs_memory_for_the_batch_only():
    size = 12_695_312_500
    indices = schemes.of(mechanism(size=size, batch=517_989, cap=524_288)).sample(SECRET, 0)
    assert abs(len(indices) - 517_989) < 4 * np.sqrt(517_989)
    assert stats.kstest(indices / size, "uniform").pvalue > 0.01
    assert stats.chisquare(np.bincount(indices % 256)).pvalue > 0.01


def test_each_phase_samples_at_its_own_rate_and_none_past_the_budget():
    plan = mechanism(size=10_000, phases=[(10, 30, 1.0, 2), (1000, 1200, 1.0, 2)])
    assert [len(schemes.of(plan).sample(SECRET, draw)) > 500 for draw in range(4)] == [False, False, True, True]
    with pytest.raises(InputError):
        schemes.of(plan).sample(SECRET, 4)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(1, 2**45), st.integers(1, 500), st.integers(0, 30), st.integers(0, 99), st.integers(0, 2**40))
def test_any_draw_is_a_repeatable_set_of_units_within_the_cap(size, batch, spare, draw, seed):
    batch = min(batch, size)
    plan = mechanism(size=size, batch=batch, cap=batch + spare)
    indices = schemes.of(plan).sample(Secret.from_debug_seed(seed), draw)
    assert len(indices) <= batch + spare
    assert np.all(np.diff(indices) > 0) and np.all((indices >= 0) & (indices < size))
    assert np.array_equal(indices, schemes.of(plan).sample(Secret.from_debug_seed(seed), draw))
    shares = sampling.dealt(indices, lanes := spare + 1, -(-(batch + spare) // lanes))
    assert shares[shares >= 0].tolist() == indices.tolist() and np.ptp(np.sum(shares >= 0, axis=1)) <= 1
