"""Which unit has which place in the groups of banded noise: a secret shuffle, fixed for a data set.

Were the places the units' own indices, the weights could show in which group a known unit lies. That tells how many
units come before it, and so whether some user's id is in the data.
"""

import math

import numpy as np

from vaultgemma.privacy.sampling import KeyStream

PUBLIC_KEY = bytes(32)
_ROUNDS = 16


class Shuffle:
    """A Feistel network on the least square that holds the units. It stores about 16 √N numbers."""

    def __init__(self, key: bytes, units: int) -> None:
        self._units, self._side = units, math.isqrt(units - 1) + 1
        words = KeyStream(key).words(_ROUNDS * self._side)
        self._shifts = (words % np.uint64(self._side)).astype(np.int64).reshape(_ROUNDS, -1)

    def units_at(self, places: np.ndarray) -> np.ndarray:
        """Ascending. Guarantee: each unit has exactly one place, which depends only on the key and the count."""
        units = self._permuted(places)
        while (outside := units >= self._units).any():
            units[outside] = self._permuted(units[outside])
        return np.sort(units)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        left, right = np.divmod(numbers, self._side)
        for shifts in self._shifts:
            left, right = right, (left + shifts[right]) % self._side
        return left * self._side + right
