"""`privacy.bands=auto`: the bands and coefficients that leave the least noise in the weights at a given ε.

More bands cancel more of the noise, but sample from smaller groups and so need a larger multiplier. The choice reads
only public numbers, and is calibrated afterwards like any other, so no guarantee rests on this file.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
from scipy import optimize, signal

from vaultgemma.privacy import accounting
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bands

# Later gradients repair earlier noise, at a speed that follows the learning rate, whose best value falls with the root
# of the run's length. Noise is taken to fade within so many steps times that root.
_FADING = 30
# Some directions are repaired far sooner. Coefficients that are made for the slow ones add more noise to each single
# step, and train worse.
_FAST_FADING = 3.5
_EXPONENTS = (0.1, 0.9)
_WORTH_IT = 0.99  # Twice the bands take twice the memory, and must leave at most this share of the noise.
_LONGEST = 2**17  # Steps. A longer run is judged as one of this length.
_CYCLES = 32  # After which a step's noise has no more effect on later steps'.
_NOISE_RANGE = (0.1, 1e5)


def best(draft: Mechanism, epsilon: float, most: int) -> Mechanism:
    """The draft with the best strategy of at most so many bands. Its noise is still to be calibrated."""
    ladder = sorted({most, *(2**power for power in range(most.bit_length()))})
    noise = 1.0

    @functools.cache
    def cost(place: int) -> float:
        nonlocal noise
        strategy = best_strategy(ladder[place], draft.steps)
        noise = _noise_near(dataclasses.replace(draft, strategy=strategy), epsilon, noise)
        return noise * noise_left(strategy, draft.steps) / _WORTH_IT ** math.log2(ladder[place])

    place = min(len(ladder) - 1, 4)
    for direction in (1, -1):  # The cost falls to one lowest point and then rises.
        while 0 <= place + direction < len(ladder) and cost(place) > cost(place + direction):
            place += direction
    return dataclasses.replace(draft, strategy=best_strategy(ladder[place], draft.steps))


@functools.lru_cache(maxsize=1024)
def best_strategy(count: int, steps: int) -> tuple[float, ...]:
    """The coefficients for so many bands in a run of so many steps."""
    if count == 1:
        return bands.strategy(1)
    found = optimize.minimize_scalar(
        lambda exponent: _summed_variance(bands.strategy(count, exponent), min(steps, _LONGEST), 0, _FAST_FADING),
        bounds=_EXPONENTS,
        options={"xatol": 0.005},
    )
    return bands.strategy(count, round(found.x, 2))


def noise_left(strategy: tuple[float, ...], steps: int, resumes: int = 0) -> float:
    """The noise in the weights over a run, as a share of what independent noise of the same multiplier would leave.

    A resume forgets the noise so far, which then is never cancelled. The resumes are taken to be evenly spaced.
    """
    steps = min(steps, _LONGEST)
    return math.sqrt(_summed_variance(strategy, steps, resumes) / _summed_variance((1.0,), steps, 0))


def resume_cost(mechanism: Mechanism, resumes: int = 1) -> float:
    """The share by which so many resumes raise the noise in the weights. They cost no ε."""
    strategy, steps = mechanism.strategy, mechanism.steps
    return noise_left(strategy, steps, min(resumes, steps - 1)) / noise_left(strategy, steps) - 1


def resumes_in_words(mechanism: Mechanism) -> str:
    one, ten = resume_cost(mechanism), resume_cost(mechanism, 10)
    return (
        f"A resume costs no ε, but leaves some noise uncancelled: one adds about {one:.1%} to the noise in the "
        f"weights, and ten add {ten:.1%}."
    )


def _summed_variance(strategy: tuple[float, ...], steps: int, resumes: int, fading: float = _FADING) -> float:
    """Of the weights, over all steps, for fresh noise of variance 1."""
    kept = math.exp(-1 / (fading * math.sqrt(steps)))
    echo = signal.lfilter([1], strategy, signal.unit_impulse(min(steps, _CYCLES * len(strategy))))
    # What is left in the weights of one step's fresh noise, by its age.
    squares = signal.lfilter([1], [1, -kept], np.pad(echo, (0, steps - len(echo)))) ** 2
    until_age, total = np.cumsum(squares), 0.0
    for start, end in itertools.pairwise(np.linspace(0, steps, resumes + 2).round().astype(int)):
        afterwards = kept**2 * (1 - kept ** (2 * (steps - end))) / (1 - kept**2)
        total += until_age[: end - start].sum() + afterwards * squares[: end - start].sum()
    return float(total)


def _noise_near(draft: Mechanism, epsilon: float, guess: float) -> float:
    """The multiplier for this ε without a cap, to about half a percent, in a third of a calibration's time."""

    @functools.cache
    def excess(log_noise: float) -> float:
        noise = math.exp(log_noise)
        phases = tuple(dataclasses.replace(each, noise_multiplier=noise, max_batch_size=None) for each in draft.phases)
        spent = accounting.epsilon(dataclasses.replace(draft, phases=phases))
        return math.log(min(max(spent, 1e-12), 1e12) / epsilon)

    least, most = map(math.log, _NOISE_RANGE)
    near = far = math.log(guess)
    while excess(near) * excess(far) > 0:
        stride = math.copysign(min(0.02 + abs(excess(far)) / 2, 1), excess(far))
        near, far = far, min(max(far + stride, least), most)
        if near == far:
            return math.exp(far)
    return math.exp(optimize.brentq(excess, near, far, xtol=0.005))
