"""The privacy loss distribution of one draw, as dp-accounting defines it for a truncated subsampled Gaussian.

The library inverts the privacy loss in Python, one grid point at a time, and that takes seconds. Here the inverse is
computed for the whole grid at once. The rest is the library's, and a test holds the result to the library's own.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from scipy import stats

from vaultgemma.privacy.mechanism import Phase


class Losses(NamedTuple):
    """One draw's privacy loss in one direction: `(first + i) * grid` with probability `probabilities[i]`."""

    first: int
    probabilities: np.ndarray
    infinite: float


@functools.singledispatch  # options/mixture.py has a draw of another kind.
@functools.lru_cache(maxsize=16)
def of_one_draw(phase: Phase, dataset_size: int, grid: float, negligible: float) -> tuple[Losses, ...]:
    """Both directions of one draw. Events rarer than `negligible` count as a total loss instead of being modelled.

    Guarantee: at no epsilon is the delta of these losses under that of the draw.
    """
    noise, rate, cap = phase.noise_multiplier, phase.batch_size / dataset_size, phase.max_batch_size or dataset_size
    pmfs = [_gaussian(noise, rate, side, grid, negligible) for side in (AdjacencyType.REMOVE, AdjacencyType.ADD)]

    # When the other units fill the batch, this one can only take the place of one of them.
    overflow = stats.binom.sf(cap - 1, dataset_size - 1, rate)
    if overflow > negligible:
        rate_when_full = stats.binom.sf(cap, dataset_size, rate) * cap / overflow / dataset_size
        replacing = _gaussian(noise / 2, rate_when_full, AdjacencyType.REPLACE, grid, negligible)
        pmfs = [replacing.compute_mixture(pmf, overflow) for pmf in pmfs]

    directions = []
    for pmf in pmfs:
        kept = np.cumsum(pmf._probs[::-1])[::-1] > negligible
        # Once for an ignored overflow, and once for the highest losses, which are not kept.
        directions.append(Losses(pmf._lower_loss, pmf._probs[kept], pmf._infinity_mass + 2 * negligible))
    return tuple(directions)


@functools.lru_cache(maxsize=8)  # A search for the cap changes only the part for a full batch.
def _gaussian(noise: float, rate: float, side: AdjacencyType, grid: float, negligible: float) -> pld_pmf.DensePLDPmf:
    """A subsampled Gaussian of sensitivity 1, on the grid by the pessimistic connect-the-dots method."""
    loss = GaussianPrivacyLoss(
        noise, log_mass_truncation_bound=math.log(negligible), sampling_prob=rate, adjacency_type=side
    )
    bounds = loss.connect_dots_bounds()
    first, last = math.floor(bounds.epsilon_lower / grid), math.ceil(bounds.epsilon_upper / grid)
    epsilons = np.arange(first, last + 1) * grid
    outputs = _outputs_with_loss(epsilons, noise, rate, side)
    deltas = loss.mu_upper_cdf(outputs) - np.exp(epsilons + loss.mu_lower_log_cdf(outputs))
    return with_deltas(deltas, first, grid)


def with_deltas(deltas: np.ndarray, first: int, grid: float) -> pld_pmf.DensePLDPmf:
    """The worst losses that have these deltas at the epsilons from `first * grid` on."""
    last = first + len(deltas) - 1
    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grid, first, last, deltas.clip(0, 1)).to_dense_pmf()


def _outputs_with_loss(losses: np.ndarray, noise: float, rate: float, side: AdjacencyType) -> np.ndarray:
    """The library's `inverse_privacy_loss`: every output below the result has a greater loss. It may be infinite."""
    if side == AdjacencyType.ADD:
        return -_outputs_with_loss(-losses, noise, rate, AdjacencyType.REMOVE)
    # All in logarithms, since with little noise the exponential of a loss overflows. The log of zero is meant.
    with np.errstate(divide="ignore"):
        log_unsampled = np.log1p(-rate)
        if side == AdjacencyType.REMOVE:
            log_excess = losses + np.log(-np.expm1(np.minimum(log_unsampled - losses, 0)))
            return -0.5 - noise**2 * (log_excess - math.log(rate))
        log_sinh = np.abs(losses) / 2 + np.log(-np.expm1(-np.abs(losses)) / 2)
    log_term = log_sinh + 0.5 / noise**2 + log_unsampled - math.log(rate)
    asinh = np.logaddexp(log_term, np.logaddexp(0, 2 * log_term) / 2)
    return -(noise**2) * (np.sign(losses) * asinh + losses / 2)
