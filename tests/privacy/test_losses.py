"""The quick arithmetic of the accountant, against dp-accounting's own."""

import math

import numpy as np
import pytest
from dp_accounting import NeighboringRelation
from dp_accounting.pld import common, pld_pmf, privacy_loss_distribution
from scipy import stats

from vaultgemma.privacy import accounting, losses
from vaultgemma.privacy.mechanism import Phase

NEGLIGIBLE = 1e-14


@pytest.mark.parametrize(
    ("batch", "cap", "noise", "grid"),
    [
        (10, None, 1.0, 2**-8),
        (10, 12, 0.6, 2**-6),
        (1, 1, 0.02, 8.0),
        (300, 305, 2.0, 2**-8),
        (999, 999, 0.3, 2**-4),
        (1000, 1000, 5.0, 2**-8),
        (50, 60, 1e4, 2**-18),
    ],
)
def test_one_draw_has_the_librarys_deltas(batch, cap, noise, grid):
    theirs = privacy_loss_distribution.from_truncated_subsampled_gaussian_mechanism(
        1000, batch / 1000, cap or 1000, noise, grid, math.log(NEGLIGIBLE), True, NeighboringRelation.REPLACE_SPECIAL
    )
    phase = Phase(batch_size=batch, max_batch_size=cap, noise_multiplier=noise, steps=1)
    directions = losses.of_one_draw(phase, 1000, grid, NEGLIGIBLE)
    for ours, pmf in zip(directions, (theirs._pmf_remove, theirs._pmf_add), strict=True):
        epsilons = np.linspace(ours.first, ours.first + len(ours.probabilities) + 10, 40) * grid
        found, expected = (
            [each.get_delta_for_epsilon(float(epsilon)) for epsilon in epsilons]
            for each in (pld_pmf.DensePLDPmf(grid, *ours, True), pmf)
        )
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=3 * NEGLIGIBLE)


@pytest.mark.parametrize("first", [-3000, -900, 0, 500, 90_000])
@pytest.mark.parametrize("delta", [0.9, 1e-3, 1e-10, 1e-13])
def test_the_least_epsilon_is_the_librarys(first, delta):
    probabilities = np.exp(-0.5 * np.linspace(-8, 8, 2000) ** 2)
    total = losses.Losses(first, probabilities / probabilities.sum(), 1e-12)
    expected = pld_pmf.DensePLDPmf(0.01, *total, True).get_epsilon_for_delta(delta)
    assert accounting._least_epsilon(total, 0.01, delta) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("count", [1, 7, 100_000])
def test_the_window_is_the_librarys(count):
    distribution = np.random.default_rng(0).dirichlet(np.full(300, 0.1))
    assert accounting._window([(distribution, count)]) == common.compute_self_convolve_bounds(
        distribution, count, 1e-16
    )


def test_the_window_of_unlike_phases_holds_their_sum():
    phases = [(stats.binom.pmf(range(size + 1), size, rate), 40) for size, rate in ((30, 0.1), (9, 0.1), (60, 0.1))]
    start, end = accounting._window(phases)
    assert stats.binom.cdf(start - 1, 99 * 40, 0.1) + stats.binom.sf(end, 99 * 40, 0.1) <= 1e-16
    assert end - start < 0.7 * sum(np.ptp(accounting._window([phase])) for phase in phases)
