"""A mechanism's epsilon, from dp-accounting's privacy loss distributions (PLDs)."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import fft, optimize

from vaultgemma.errors import InputError
from vaultgemma.privacy import losses, schemes
from vaultgemma.privacy.losses import Losses
from vaultgemma.privacy.mechanism import Mechanism, Phase

_DECIMALS = 6
_LEAST_NOISE = 0.02  # Below this the losses overflow float64's exponent, and epsilon is in the thousands anyway.
_OUTSIDE_WINDOW = 1e-16
_WIDE_WINDOW, _WIDEST_WINDOW = 2**22, 2**25  # Points. The widest takes 2 GB and some seconds.
_VANISHING = 1e-100  # A Fourier coefficient under this is left out, and counted as round-off.


def epsilon(mechanism: Mechanism, draws: int | None = None) -> float:
    """Epsilon at the mechanism's delta after its first `draws` draws, or after all of them. Infinite without noise.

    Guarantee: never under the true value. Each approximation errs upwards: the grid, the cut tails, the round-off of
    the composition and the final rounding.
    """
    return composed([(mechanism, mechanism.steps if draws is None else draws)], mechanism.delta)


def composed(runs: Sequence[tuple[Mechanism, int]], delta: float) -> float:
    """Epsilon for a unit that is in the data of several mechanisms, after so many draws of each.

    Guarantee: as `epsilon`. The padded counts are included, even before the first draw.
    """
    count_epsilon, count_delta = of_paddings(run for run, _ in runs)
    if delta <= count_delta:
        return math.inf
    return round_up(count_epsilon + _composed(tuple(runs), delta - count_delta), _DECIMALS)


def of_paddings(mechanisms: Iterable[Mechanism]) -> tuple[float, float]:
    """The epsilon and the delta of their padded counts. Guarantee: each distinct padding is counted, once."""
    paddings = {padding for mechanism in mechanisms for padding in mechanism.paddings}
    return math.fsum(each.epsilon for each in paddings), math.fsum(each.delta for each in paddings)


@functools.lru_cache(maxsize=256)  # Calibration, every report and every checkpoint ask for the planned epsilon.
def _composed(runs: tuple[tuple[Mechanism, int], ...], delta: float) -> float:
    if not any(draws for _, draws in runs):
        return 0.0
    if (found := losses_of(runs, delta)) is None:
        return math.inf
    directions, repeats, grid = found
    totals = [compose(direction, repeats, grid, delta) for direction in directions]
    # Losses above the window were counted as infinite, and those below it matter to no epsilon inside it.
    return round_up(max(max(_least_epsilon(total, grid, delta), total.first * grid) for total in totals), _DECIMALS)


def losses_of(
    runs: tuple[tuple[Mechanism, int], ...], delta: float
) -> tuple[list[tuple[Losses, ...]], list[int], float] | None:
    """Each phase's losses in both directions, how often each is drawn, and their grid. None for too little noise."""
    repeats: dict[tuple[Phase, int], int] = {}  # Equal runs share one FFT, or a long account would take minutes.
    for phase, population, count in (event for run, draws in runs for event in schemes.of(run).events(draws)):
        repeats[phase, population] = repeats.get((phase, population), 0) + count
    if any(phase.noise_multiplier < _LEAST_NOISE for phase, _ in repeats):
        return None
    planned = [event for run, _ in runs for event in schemes.of(run).events(run.steps)]
    wanted, least = zip(*(_grids(event.phase, event.population) for event in planned), strict=True)
    grid = 2.0 ** math.floor(math.log2(max(min(wanted), *least)))
    negligible = 1e-5 * delta / sum(run.steps for run, _ in runs)
    one_draw = [losses.of_one_draw(phase, population, grid, negligible) for phase, population in repeats]
    # The real data set against the blanked one, and the blanked one against the real.
    return list(zip(*one_draw, strict=True)), [*repeats.values()], grid


def round_up(value: float, decimals: int) -> float:
    """Guarantee: the result is never under `value`."""
    if not math.isfinite(value):
        return math.inf
    nearest = round(value, decimals)
    return nearest if nearest >= value else round(nearest + 10.0**-decimals, decimals)


def _grids(phase: Phase, dataset_size: int) -> tuple[float, float]:
    """The spacing that a draw wants, a tenth of its losses' spread, and the least that covers their range quickly.

    Every spacing gives an upper bound; this only trades tightness against time.
    """
    rate, shift = phase.batch_size / dataset_size, 1 / max(phase.noise_multiplier, _LEAST_NOISE)
    spread = min(rate * math.sqrt(math.expm1(min(shift**2, 100))), math.sqrt(rate) * shift)
    reach = shift**2 / 2 + 10 * shift
    return 0.1 * spread, max(reach / 1e5, 2e-6)


def compose(phases: tuple[Losses, ...], repeats: list[int], grid: float, delta: float) -> Losses:
    """Upper bounds on the summed losses' probabilities, in a window about the tail that decides this delta.

    An FFT's round-off is relative to the distribution's peak, and after 100,000 draws it is as large as the tail that
    decides a delta of 1e-10. So each probability is first multiplied by exp(tilt * loss), which commutes with
    convolution and lifts that tail towards the peak, and the factor is divided out afterwards. Any tilt gives an upper
    bound; the one that minimises the Chernoff bound gives a tight one.
    """
    log_probabilities = [np.log(np.maximum(phase.probabilities, 1e-300)) for phase in phases]

    def tilted(tilt: float) -> tuple[list[np.ndarray], float]:
        """Each phase's distribution, and the log of the factor by which their composition was scaled to sum to 1."""
        distributions, log_scale = [], 0.0
        for logs, count in zip(log_probabilities, repeats, strict=True):
            logs = logs + tilt * grid * np.arange(len(logs))
            weights = np.exp(logs - logs.max())
            distributions.append(weights / weights.sum())
            log_scale += count * (logs.max() + math.log(weights.sum()))
        return distributions, log_scale

    def chernoff_bound(log_tilt: float) -> float:
        return (tilted(math.exp(log_tilt))[1] - math.log(delta)) / math.exp(log_tilt)

    search = optimize.minimize_scalar(chernoff_bound, bounds=(-16, -math.log(grid)), options={"xatol": 0.02})
    tilt = math.exp(search.x)
    distributions, log_scale = tilted(tilt)
    start, summed = _convolve(distributions, repeats)
    log_untilt = log_scale - tilt * grid * (start + np.arange(len(summed)))
    probabilities = np.exp(np.minimum(np.log(summed) + log_untilt, 0))

    first = start + sum(count * phase.first for phase, count in zip(phases, repeats, strict=True))
    infinite = sum(count * phase.infinite for phase, count in zip(phases, repeats, strict=True))
    infinite += _OUTSIDE_WINDOW * math.exp(min(log_untilt[-1], -math.log(_OUTSIDE_WINDOW)))
    return Losses(first, probabilities, infinite)


def _least_epsilon(total: Losses, grid: float, delta: float) -> float:
    """The least epsilon, from 0, at which no set of outputs is likelier than e^epsilon times its twin, plus delta.

    The worst sets hold all the outputs from some loss upwards, so each loss gives one candidate.
    """
    if total.infinite > delta:
        return math.inf
    count = max(min(len(total.probabilities), total.first + len(total.probabilities) - 1), 0)  # Of positive losses.
    descending = (total.first + len(total.probabilities) - 1 - np.arange(count)) * grid
    probabilities = total.probabilities[::-1][:count]
    excess = total.infinite + np.cumsum(probabilities) - delta
    twins = np.cumsum(probabilities * np.exp(-descending))
    binding = excess > 0
    with np.errstate(over="ignore", divide="ignore"):
        candidates = np.log(excess[binding] / twins[binding])
    # No candidate that matters exceeds its own loss, which therefore stands in where e^-loss underflows.
    return float(np.minimum(candidates, descending[binding]).max(initial=0))


def _convolve(distributions: list[np.ndarray], repeats: list[int]) -> tuple[int, np.ndarray]:
    """The first index of a window that holds the sum but for _OUTSIDE_WINDOW, and upper bounds on its probabilities.

    What lies outside wraps around into the window, which only adds to it.
    """
    phases = list(zip(distributions, repeats, strict=True))
    start, end = _window(phases)
    if end - start > _WIDEST_WINDOW:
        raise InputError(f"The accountant cannot follow {sum(repeats):,} steps with this noise. Plan fewer steps.")
    size = fft.next_fast_len(max(end - start + 1, *map(len, distributions)), real=True)
    # A Fourier coefficient is off by a few ulps per butterfly stage. Carry a bound on that through the powers.
    error = 4 * np.finfo(float).eps * math.log2(2 * size)
    transforms = [(fft.rfft(distribution, size), count) for distribution, count in phases]
    # After many draws nearly all coefficients vanish, and their powers would take most of the time.
    log_magnitude = np.sum([count * np.log(np.abs(coefficients) + error) for coefficients, count in transforms], axis=0)
    kept = np.flatnonzero(log_magnitude > math.log(_VANISHING))
    product, relative_error = np.ones(len(kept), complex), np.full(len(kept), error)
    for coefficients, count in transforms:
        product *= coefficients[kept] ** count
        relative_error += count * error / (np.abs(coefficients[kept]) + error)
    round_off = 2 * np.sum(np.exp(log_magnitude[kept]) * relative_error) / size + _VANISHING
    spectrum = np.zeros(size // 2 + 1, complex)
    spectrum[kept] = product
    return start, np.maximum(np.roll(fft.irfft(spectrum, size), -start), 0) + round_off


def _window(phases: list[tuple[np.ndarray, int]]) -> tuple[int, int]:
    """Indices between which the sum of all the draws lies, but for the probability _OUTSIDE_WINDOW, by Chernoff bounds.

    A window for each phase, added up, would be as many times wider as there are phases.
    """
    length, margin = max(len(each) for each, _ in phases), math.log(2 / _OUTSIDE_WINDOW)
    start, end = 0, sum((len(each) - 1) * count for each, count in phases)
    for order in (*range(1, 21), *2.0 ** -np.arange(1, 16)):
        # The sum of millions of draws is narrow beside its range, and only that needs the far smaller orders.
        if order == 0.5 and end - start <= _WIDE_WINDOW:
            break
        rising = np.exp(order / length * np.arange(length))
        up, down = (sum(n * math.log(p @ side[: len(p)]) for p, n in phases) for side in (rising, 1 / rising))
        end = min(end, math.ceil((up + margin) * length / order))
        start = max(start, math.floor((down + margin) * length / -order))
    return start, end
