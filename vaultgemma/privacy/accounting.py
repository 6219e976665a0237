"""A mechanism's epsilon, from dp-accounting's privacy loss distributions (PLDs)."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dp_accounting import NeighboringRelation
from dp_accounting.pld import common, pld_pmf, privacy_loss_distribution
from scipy import fft, optimize, special, stats

from vaultgemma.privacy.mechanism import Mechanism, Phase

_DECIMALS = 6
_LEAST_NOISE = 0.02  # Below this the losses overflow float64's exponent, and epsilon is in the thousands anyway.
_OUTSIDE_WINDOW = 1e-16


class _Losses(NamedTuple):
    """One draw's privacy loss in one direction: `(first + i) * grid` with probability `probabilities[i]`."""

    first: int
    probabilities: np.ndarray
    infinite: float


def epsilon(mechanism: Mechanism, draws: int | None = None) -> float:
    """Epsilon at the mechanism's delta after its first `draws` draws, or after all of them. Infinite without noise.

    Guarantee: never under the true value. Each approximation errs upwards: the grid, the cut tails, the round-off of
    the composition and the final rounding.
    """
    return composed([(mechanism, mechanism.steps if draws is None else draws)], mechanism.delta)


def composed(runs: Sequence[tuple[Mechanism, int]], delta: float) -> float:
    """Epsilon for a unit that is in the data of several mechanisms, after so many draws of each.

    Guarantee: as `epsilon`.
    """
    counts = [(phase, run.group_size, count) for run, draws in runs for phase, count in run.draws_of_a_unit(draws)]
    if not counts:
        return 0.0
    if any(phase.noise_multiplier < _LEAST_NOISE for phase, _, _ in counts):
        return math.inf
    grid = min(_grid(phase, run.group_size) for run, _ in runs for phase in run.phases)
    negligible = 1e-5 * delta / sum(run.steps for run, _ in runs)
    one_draw = [_one_draw(phase, dataset_size, grid, negligible) for phase, dataset_size, _ in counts]
    repeats = [count for _, _, count in counts]
    # The real data set against the blanked one, and the blanked one against the real.
    worst = max(_compose(direction, repeats, grid, delta) for direction in zip(*one_draw, strict=True))
    return round_up(worst, _DECIMALS)


def round_up(value: float, decimals: int) -> float:
    """Guarantee: the result is never under `value`."""
    if not math.isfinite(value):
        return math.inf
    nearest = round(value, decimals)
    return nearest if nearest >= value else round(nearest + 10.0**-decimals, decimals)


def _grid(phase: Phase, dataset_size: int) -> float:
    """A spacing of at most a tenth of one draw's spread of losses, but coarse enough to cover their range quickly.

    Every spacing gives an upper bound; this only trades tightness against time.
    """
    rate, shift = phase.batch_size / dataset_size, 1 / max(phase.noise_multiplier, _LEAST_NOISE)
    spread = min(rate * math.sqrt(math.expm1(min(shift**2, 100))), math.sqrt(rate) * shift)
    reach = shift**2 / 2 + 10 * shift
    return 2.0 ** math.floor(math.log2(max(0.1 * spread, reach / 1e5, 2e-6)))


@functools.lru_cache(maxsize=16)
def _one_draw(phase: Phase, dataset_size: int, grid: float, negligible: float) -> tuple[_Losses, ...]:
    """Both directions of one draw. Events rarer than `negligible` count as a total loss instead of being modelled."""
    rate, cap = phase.batch_size / dataset_size, phase.max_batch_size or dataset_size
    overflow = stats.binom.sf(cap - 1, dataset_size - 1, rate)
    distribution = privacy_loss_distribution.from_truncated_subsampled_gaussian_mechanism(
        dataset_size=dataset_size,
        sampling_probability=rate,
        truncated_batch_size=cap if overflow > negligible else dataset_size,
        noise_multiplier=phase.noise_multiplier,
        value_discretization_interval=grid,
        log_mass_truncation_bound=math.log(negligible),
        neighboring_relation=NeighboringRelation.REPLACE_SPECIAL,
    )
    directions = []
    for pmf in (distribution._pmf_remove.to_dense_pmf(), distribution._pmf_add.to_dense_pmf()):
        kept = np.cumsum(pmf._probs[::-1])[::-1] > negligible
        # Once for an ignored overflow, and once for the highest losses, which are not kept.
        directions.append(_Losses(pmf._lower_loss, pmf._probs[kept], pmf._infinity_mass + 2 * negligible))
    return tuple(directions)


def _compose(phases: tuple[_Losses, ...], repeats: list[int], grid: float, delta: float) -> float:
    """Epsilon of the summed losses.

    An FFT's round-off is relative to the distribution's peak, and after 100,000 draws it is as large as the tail that
    decides a delta of 1e-10. So each probability is first multiplied by exp(tilt * loss), which commutes with
    convolution and lifts that tail towards the peak, and the factor is divided out afterwards. Any tilt gives an upper
    bound; the one that minimises the Chernoff bound gives a tight one.
    """

    def tilted_logs(tilt: float) -> list[np.ndarray]:
        return [
            np.log(np.maximum(phase.probabilities, 1e-300)) + tilt * grid * np.arange(len(phase.probabilities))
            for phase in phases
        ]

    def log_scale(tilt: float) -> float:
        return float(np.dot(repeats, [special.logsumexp(logs) for logs in tilted_logs(tilt)]))

    def chernoff_bound(log_tilt: float) -> float:
        return (log_scale(math.exp(log_tilt)) - math.log(delta)) / math.exp(log_tilt)

    search = optimize.minimize_scalar(chernoff_bound, bounds=(-16, -math.log(grid)), options={"xatol": 0.02})
    tilt = math.exp(search.x)
    start, tilted = _convolve([special.softmax(logs) for logs in tilted_logs(tilt)], repeats)
    log_untilt = log_scale(tilt) - tilt * grid * (start + np.arange(len(tilted)))
    probabilities = np.exp(np.minimum(np.log(tilted) + log_untilt, 0))

    first = start + sum(count * phase.first for phase, count in zip(phases, repeats, strict=True))
    infinite = sum(count * phase.infinite for phase, count in zip(phases, repeats, strict=True))
    infinite += _OUTSIDE_WINDOW * math.exp(min(log_untilt[-1], -math.log(_OUTSIDE_WINDOW)))
    pmf = pld_pmf.DensePLDPmf(grid, first, probabilities, infinite, pessimistic_estimate=True)
    # Losses above the window were counted as infinite, and those below it matter to no epsilon inside it.
    with np.errstate(over="ignore", divide="ignore"):  # An epsilon over 700 comes out infinite.
        return float(max(pmf.get_epsilon_for_delta(delta), first * grid, 0))


def _convolve(distributions: list[np.ndarray], repeats: list[int]) -> tuple[int, np.ndarray]:
    """The first index of a window that holds the sum but for _OUTSIDE_WINDOW, and upper bounds on its probabilities.

    What lies outside wraps around into the window, which only adds to it.
    """
    with np.errstate(over="ignore"):  # The library skips a Chernoff bound that overflows.
        windows = [
            common.compute_self_convolve_bounds(distribution, count, _OUTSIDE_WINDOW / len(repeats))
            for distribution, count in zip(distributions, repeats, strict=True)
        ]
    start, end = map(sum, zip(*windows, strict=True))
    size = fft.next_fast_len(max(end - start + 1, *map(len, distributions)), real=True)
    # A Fourier coefficient is off by a few ulps per butterfly stage. Carry a bound on that through the powers.
    error = 4 * np.finfo(float).eps * math.log2(2 * size)
    spectrum, magnitude, relative_error = np.ones(1, complex), np.ones(1), np.full(1, error)
    for distribution, count in zip(distributions, repeats, strict=True):
        coefficients = fft.rfft(distribution, size)
        bound = np.abs(coefficients) + error
        spectrum, magnitude = spectrum * coefficients**count, magnitude * bound**count
        relative_error = relative_error + count * error / bound
    round_off = 2 * np.sum(magnitude * relative_error) / size
    return start, np.maximum(np.roll(fft.irfft(spectrum, size), -start), 0) + round_off
