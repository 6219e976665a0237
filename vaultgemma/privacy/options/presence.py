"""Hide whether a user is in the data at all, by padding the N users with blanks to a number M that may be shown.

The core's neighbours have the same number of places. Data without one user, padded to M, is the data with that user,
padded to M, in which that user's place has become a blank, up to the order of the places. So for each M a run keeps its
(ε, δ) between the two, provided that

- no user's sequences, nor whether they are kept, depend on any other user (data/stages);
- the order of the places does not matter. Poisson sampling and the cap treat all alike, and whatever does not, as bands
  and a mix's thinning, goes by a uniformly random order;
- the run sees M, and never N.

M is N plus a discrete Laplace number of blanks, cut off where its tails have the probability δ₀. Between N and N - 1,
each M is at most e^ε₀ times likelier, but for one, which has that probability. Summing over M gives (ε₀ + ε, δ₀ + δ).
A bound that was declared beforehand is the same M for both, and costs nothing.
"""

import math
import secrets

import numpy as np

from vaultgemma.privacy import sampling

EPSILON, DELTA = 0.1, 1e-12
_SCALE = 2**53


def blanks(epsilon: float) -> int:
    """From 0 to twice `mean_blanks`, by the operating system's coins.

    Guarantee: added to a count that one unit moves by 1, it is (epsilon, DELTA)-private.
    """
    mean = mean_blanks(epsilon)
    while abs(noise := laplace(epsilon)) > mean:
        pass
    return mean + noise


def mean_blanks(epsilon: float) -> int:
    """Guarantee: the probability of no blank, which is also that of the most, is under DELTA."""
    ratio = _ratio(epsilon) / _SCALE
    # That probability is ratio^mean (1 - ratio) / (1 + ratio - 2 ratio^(mean + 1)). The margin covers the last term.
    return math.ceil(math.log(0.999 * DELTA * (1 + ratio) / (1 - ratio)) / math.log(ratio))


def laplace(epsilon: float) -> int:
    """Guarantee: no integer is over e^epsilon times likelier than its neighbour. It draws only integers."""
    ratio = _ratio(epsilon)

    def geometric() -> int:
        count = 0
        while secrets.randbelow(_SCALE) < ratio:
            count += 1
        return count

    return geometric() - geometric()


def _ratio(epsilon: float) -> int:
    """At least e^-epsilon, in parts of _SCALE."""
    return math.ceil(math.exp(-epsilon) * _SCALE) + 2


def order(key: bytes, places: int) -> np.ndarray:
    """A permutation of the places. Storing the key stores it.

    Guarantee: every one is as likely as any other, to whoever lacks the key. Each place draws 128 bits, so none tie.
    """
    return np.lexsort(sampling.KeyStream(key).words(2 * places).reshape(2, places))
