import dataclasses
import math

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats

from tests.small import mechanism
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting

# Composed in 80-bit floats; the uncapped ones agree with prv-accountant. A phase is (batch, cap, noise, steps).
REFERENCE = {
    "laptop": (10_000, [(256, None, 1.0, 200)], 1e-05, 2.3839),
    "laptop_safe_cap": (10_000, [(256, 384, 1.0, 200)], 1e-05, 2.3839),
    "laptop_cap_2sd": (10_000, [(256, 288, 1.0, 200)], 1e-05, 5.94158),
    "one_gpu": (1_000_000, [(4096, None, 0.8, 5000)], 1e-06, 2.9789),
    "one_gpu_cap_3sd": (1_000_000, [(4096, 4288, 0.8, 5000)], 1e-06, 7.47484),
    "two_phase": (1_000_000, [(2048, None, 0.8, 2500), (8192, None, 1.2, 2500)], 1e-06, 2.16422),
    "paper_13T": (12_695_312_500, [(517989, None, 0.614, 100000)], 1.1e-10, 1.71055),
    "paper_N_9.6e9": (9_600_000_000, [(517989, None, 0.614, 100000)], 1.1e-10, 2.00844),
    "paper_N_9.6e9_cap_2e19": (9_600_000_000, [(517989, 524288, 0.614, 100000)], 1.1e-10, 2.00843),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_epsilons(name):
    size, phases, delta, expected = REFERENCE[name]
    assert -0.0005 <= accounting.epsilon(mechanism(size=size, phases=phases, delta=delta)) - expected <= 0.02


@pytest.mark.parametrize("delta", [1e-3, 1e-10, 1e-15])
@pytest.mark.parametrize(("noise", "steps"), [(0.5, 1), (5, 10), (30, 1000), (1000, 100_000)])
def test_never_under_the_closed_form_for_full_batches(noise, steps, delta):
    shift = math.sqrt(steps) / noise

    def excess(epsilon):
        above, below = (stats.norm.cdf(sign * shift / 2 - epsilon / shift) for sign in (1, -1))
        return above - math.exp(epsilon) * below - delta

    exact = optimize.brentq(excess, 0, 100)
    assert (
        exact <= accounting.epsilon(mechanism(size=8, batch=8, noise=noise, steps=steps, delta=delta)) <= exact * 1.005
    )


@pytest.mark.parametrize(("batch", "cap", "noise", "steps"), [(1, 9, 0.6, 1), (300, 305, 2.0, 40), (20, 20, 1.5, 300)])
def test_agrees_with_the_librarys_accountant_where_round_off_is_harmless(batch, cap, noise, steps):
    theirs = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_SPECIAL, 5e-4)
    theirs.compose(dp_accounting.TruncatedSubsampledGaussianDpEvent(1000, batch / 1000, cap, noise), steps)
    ours = accounting.epsilon(mechanism(batch=batch, cap=cap, noise=noise, steps=steps))
    assert ours == pytest.approx(theirs.get_epsilon(1e-5), rel=2e-3)


def test_epsilon_grows_with_every_draw_across_phases():
    plan = mechanism(phases=[(10, 40, 1.0, 4), (100, 150, 2.0, 4)])
    spent = [accounting.epsilon(plan, draws) for draws in range(9)]
    assert spent[0] == 0 and spent[-1] == accounting.epsilon(plan)
    assert spent == sorted(set(spent))
    with pytest.raises(InputError):
        accounting.epsilon(plan, 9)


def test_no_noise_is_no_privacy():
    assert accounting.epsilon(mechanism(noise=0)) == math.inf
    assert accounting.epsilon(mechanism(phases=[(10, 40, 1.0, 4), (10, 40, 0.0, 1)])) == math.inf


def test_rounding_goes_up():
    assert [accounting.round_up(value, 3) for value in (1.9990001, 2.0, 0.0, 0.1 + 0.2)] == [2.0, 2.0, 0.0, 0.301]


def test_mechanism_is_frozen():
    plan = mechanism()
    for target, name in ((plan, "clip_norm"), (plan.phases[0], "noise_multiplier")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(target, name, 0.5)


@pytest.mark.parametrize(
    "wrong",
    [{"batch": 1001}, {"cap": 31}, {"noise": -1}, {"noise": math.nan}, {"delta": 1}, {"clip": 0}, {"clip": None}],
)
def test_impossible_mechanisms_are_refused(wrong):
    with pytest.raises(InputError):
        mechanism(**wrong)


def test_round_off_bound_keeps_every_composed_probability_above_the_exact_one():
    start, bounds = accounting._convolve([np.array([0.75, 0.25])] * 2, [60_000, 40_000])
    exact = stats.binom.pmf(start + np.arange(len(bounds)), 100_000, 0.25)
    assert np.all(exact <= bounds) and np.all(bounds < exact + 1e-10)
    assert exact.sum() == pytest.approx(1, abs=1e-12)
