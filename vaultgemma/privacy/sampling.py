"""Truncated Poisson sampling: a draw number in, the indices of its units out."""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.randomness import Secret

NO_UNIT = -1


class _KeyStream:
    """ChaCha20's output, 64 bits at a time. Each key is used once, so the nonce can be zero."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")


def sample(mechanism: Mechanism, secret: Secret, draw: int) -> np.ndarray:
    """The indices of a draw's units, ascending. They are as secret as the noise.

    Guarantee: each unit joins independently with probability batch_size / dataset_size, and a batch over the cap loses
    a uniformly random subset. An empty batch is returned as it is. The result depends on the arguments alone, and
    costs time in proportion to the batch, not the data set.
    """
    phase = mechanism.phase(draw)
    stream = _KeyStream(secret.sampling_key(draw))
    indices = _poisson(stream, mechanism.dataset_size, phase.batch_size)
    if phase.max_batch_size is not None and len(indices) > phase.max_batch_size:
        shuffled = np.argsort(stream.words(len(indices)), kind="stable")
        indices = indices[np.sort(shuffled[: phase.max_batch_size])]
    return indices


def padded(indices: np.ndarray, rows: int) -> np.ndarray:
    """Guarantee: the same indices, followed by NO_UNIT up to `rows`. Fitting a shape never drops a unit."""
    return np.concatenate([indices, np.full(rows - len(indices), NO_UNIT, np.int64)])


def _poisson(stream: _KeyStream, dataset_size: int, batch_size: int) -> np.ndarray:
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
