"""A person in several silos is behind one noise. The accountant is held to computations that share nothing with it."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy import stats

from tests.small import mechanism, sharing_silos
from vaultgemma.privacy import accounting
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options import adaptive, mixture, shared_noise
from vaultgemma.privacy.options.terms import SharedNoise

EPSILONS = np.linspace(0, 5, 11)


def with_plans(runs, *plans):
    shared = (dataclasses.replace(plan, shared=runs[0].mechanism.shared) for plan in plans)
    return [dataclasses.replace(run, mechanism=plan, draws=1) for run, plan in zip(runs, shared, strict=True)]


def deltas_of_one_sum(runs):
    return adaptive.deltas([(mixture.of_runs(runs).mechanism, 1)], EPSILONS, 1e-12)


def integrated(outcomes, variance):
    """The deltas, by the definition, where each silo has outcomes (chance, shift with the unit, shift without)."""
    outputs = np.linspace(-40, 40, 16_001)
    densities = np.zeros((2, len(outputs)))
    for joint in itertools.product(*outcomes):
        chances, *shifts = zip(*joint, strict=True)
        densities += [math.prod(chances) * stats.norm.pdf(outputs, sum(each), variance**0.5) for each in shifts]
    excess = densities[:, None] - np.exp(EPSILONS)[:, None] * densities[::-1, None]
    return np.trapezoid(np.maximum(excess, 0), outputs).max(0)


def coin(rate, shift):
    return [(rate, shift, 0), (1 - rate, 0, 0)]


def test_two_silos_have_the_librarys_mixture_and_composition_understates_it():
    runs = sharing_silos(2, honest=9, silos=9, size=10_000, batch=256, noise=1.17, steps=200)
    composed = accounting.composed([(shared_noise.if_honest(run.mechanism), 200) for run in runs], 1e-5)
    theirs = privacy_loss_distribution.from_mixture_gaussian_mechanism(
        1.17, [0, 1, 2], [*stats.binom.pmf([0, 1, 2], 2, 0.0256)], value_discretization_interval=0.01
    )
    ours = accounting.epsilon(mixture.of_runs(runs).mechanism)
    assert ours == pytest.approx(theirs.self_compose(200).get_epsilon_for_delta(1e-5), rel=2e-3)
    assert (round(composed, 1), round(ours, 1)) == (2.4, 3.8)


def test_silos_that_sample_everything_are_one_gaussian():
    found = mixture.of_runs(sharing_silos(4, honest=4, batch=1000, noise=20.0, steps=9)).mechanism
    expected = accounting.epsilon(mechanism(batch=1000, noise=20 / 4 / 3, steps=1))
    assert accounting.epsilon(found) == pytest.approx(expected, rel=2e-3)


def test_a_sum_has_the_worst_deltas_of_any_cohort():
    """Five silos have more shift than two, and more noise, and each is the worse at some ε."""
    ours = deltas_of_one_sum(sharing_silos(5, honest=2, batch=20, noise=0.8))
    by_cohort = np.array([integrated([coin(0.02, 2**0.5 / 0.8)] * count, max(count, 2)) for count in range(1, 6)])
    assert {1, 4} <= set(by_cohort.argmax(0))
    assert np.all(ours >= by_cohort.max(0) * (1 - 1e-4)) and ours == pytest.approx(by_cohort.max(0), rel=0.01)


def test_unlike_silos_count_with_their_worst_phases():
    plans = (
        mechanism(batch=300, noise=0.9),
        mechanism(phases=[(10, None, 0.5, 1), (100, None, 0.5, 1)]),
        mechanism(batch=30, noise=0.61),
    )
    ours = deltas_of_one_sum(with_plans(sharing_silos(3, honest=2), *plans))
    coins = coin(0.3, 1 / 0.9), coin(0.1, 1 / 0.5), coin(0.03, 1 / 0.61)
    for cohort in (*itertools.combinations(coins, 2), coins):
        assert np.all(ours >= integrated(cohort, len(cohort)))
    out_of_step = deltas_of_one_sum(with_plans(sharing_silos(2, honest=2), plans[1], plans[1]))
    assert out_of_step == pytest.approx(integrated([coins[1]] * 2, 2), rel=0.01)


def test_a_unit_that_displaces_another_in_a_full_batch_is_paid_for():
    """The displaced unit points the other way, and the others' sample is known."""
    ours = deltas_of_one_sum(sharing_silos(2, honest=2, batch=20, cap=20, noise=1.0))
    full, shift = stats.binom.sf(19, 999, 0.02), 2**0.5
    kept = stats.binom.sf(20, 1000, 0.02) * 20 / full / 1000
    displacing = [(kept, 2 * shift, shift), (1 - kept, 0, 0)]
    cases = (1 - full, coin(0.02, shift)), (full, displacing)
    real = sum(p * q * integrated([one, other], 2) for (p, one), (q, other) in itertools.product(cases, repeat=2))
    assert np.all(ours >= real) and np.any(real > 2 * integrated([coin(0.02, shift)] * 2, 2))


@pytest.mark.parametrize(("honest", "least"), [(4, 4), (2, 4), (2, 3), (1, 2)])
def test_no_server_opens_more_sums_than_are_counted(honest, least):
    terms = SharedNoise(honest_silos=honest, least_cohort=least, silos=4, id="")

    @functools.cache
    def most(left, fewest):
        """By trying every order of cohorts."""
        able = [silo for silo, draws in enumerate(left) if draws]
        cohorts = itertools.combinations(able, fewest)
        return max(
            (1 + most(tuple(n - (at in used) for at, n in enumerate(left)), fewest) for used in cohorts), default=0
        )

    for draws in ((4, 4, 4, 4), (5, 3, 2, 1), (3, 3)):
        counts = range(max(len(draws) - (least - honest), 1), len(draws) + 1)
        groups = [group for count in counts for group in itertools.combinations(draws, count)]
        real = max(most(group, max(len(group) - (4 - least), 1)) for group in groups)
        assert mixture.most_sums(draws, terms) >= real
        assert mixture.most_sums(draws, terms) == real or len(set(draws)) > 1


def test_each_silos_padded_count_is_paid_for():
    runs = sharing_silos(2, honest=2)
    padded = (dataclasses.replace(runs[0].mechanism, paddings=(Padding(name, 0.25, 0),)) for name in "ab")
    with_counts, without = (mixture.of_runs(each).mechanism for each in (with_plans(runs, *padded), runs))
    assert accounting.epsilon(with_counts) == pytest.approx(accounting.epsilon(without) + 0.5, abs=1e-5)
