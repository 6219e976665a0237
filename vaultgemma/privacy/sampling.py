"""Truncated Poisson sampling: a draw number in, the indices of its units out."""

import math

import numpy as np

from vaultgemma.privacy.mechanism import Phase
from vaultgemma.privacy.secret import Secret

NO_UNIT = -1


class KeyStream:
    """ChaCha20's output, 64 bits at a time. Each key is used once, so the nonce can be zero."""

    def __init__(self, key: bytes) -> None:
        # Late, because `bench` and `check` import this module through the step, and run without this library.
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")


def sample(phase: Phase, population: int, secret: Secret, draw: int) -> np.ndarray:
    """The indices under `population` that a draw takes, ascending.

    Guarantee: each joins independently with probability batch_size / population. A batch over the cap loses a
    uniformly random subset. An empty batch is returned as it is. The result depends on the arguments alone, and costs
    time in proportion to the batch, not the data set.
    """
    stream = KeyStream(secret.sampling_key(draw))
    indices = _poisson(stream, population, phase.batch_size)
    if phase.max_batch_size is not None and len(indices) > phase.max_batch_size:
        shuffled = np.argsort(stream.words(len(indices)), kind="stable")
        indices = indices[np.sort(shuffled[: phase.max_batch_size])]
    return indices


def dealt(indices: np.ndarray, lanes: int, places: int) -> np.ndarray:
    """A row of `places` for each lane: an even share of the indices, in order, and then NO_UNIT.

    Guarantee: each index appears exactly once. Fitting a shape never drops a unit.
    """
    bounds = np.arange(lanes + 1) * len(indices) // lanes
    shares = np.full((lanes, places), NO_UNIT, np.int64)
    shares[np.arange(places) < np.diff(bounds)[:, None]] = indices
    return shares


def choose(owned: range, most: int, secret: Secret, draw: int, unit: int) -> list[int]:
    """A uniformly random `most` of a unit's sequences, or all of them.

    Guarantee: the choice depends on no other unit, nor on whether any other was sampled.
    """
    if len(owned) <= most:
        return list(owned)
    chosen: set[int] = set()
    # Floyd's algorithm, which needs one word for each choice however many there are to choose from.
    for last, word in enumerate(KeyStream(secret.choice_key(draw, unit)).words(most).tolist(), len(owned) - most):
        chosen.add(last if word % (last + 1) in chosen else word % (last + 1))
    return [owned[place] for place in sorted(chosen)]


def _poisson(stream: KeyStream, dataset_size: int, batch_size: int) -> np.ndarray:
    if batch_size == dataset_size:
        return np.arange(dataset_size, dtype=np.int64)
    # The gaps between the successes of independent coin flips are geometric, so only the successes cost anything.
    log_miss = math.log1p(-batch_size / dataset_size)
    pieces, last = [], -1
    while last < dataset_size:
        uniform = (stream.words(batch_size // 4 + 16) + 0.5) * 2.0**-64
        gaps = np.floor(np.log(uniform) / log_miss).astype(np.int64) + 1
        pieces.append(last + np.cumsum(gaps))
        last = int(pieces[-1][-1])
    indices = np.concatenate(pieces)
    return indices[indices < dataset_size]
