"""Secure aggregation: vectors of words under pairwise masks, which cancel in the sum of a whole cohort.

By itself it hides single updates only from a server that follows the protocol, and the ε that trusts nobody does not
rest on it. shared_sum.py adds what a hostile server calls for.
"""

import json
from collections.abc import Collection
from typing import BinaryIO

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from vaultgemma.federated.compression import blocks
from vaultgemma.federated.transport.messages import ProtocolError

WORD = np.dtype("<i8")  # Of fixed point.
RESOLUTION = 2.0**-44
_LARGEST = 2.0**18  # Shares add up to 1, so a sum stays within ±2**62 times the resolution.


class Masker:
    """A key pair for one update. It is never stored."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw().hex()

    def mask(self, words: np.ndarray, name: str, cohort: dict[str, str], task: str) -> bytes:
        """Integers, which wrap, masked for a cohort of names and public keys. It consumes the array.

        Guarantee: a mask cancels only against that of the silo it is for, made for the same task and the same cohort.
        """
        if cohort.get(name) != self.public or len(cohort) < 2:
            raise ProtocolError("the cohort must hold this silo's key and another's")
        for other in cohort.keys() - {name}:
            # Without the pair's names, a silo that gave another's key as its own would cancel that other's mask.
            context = json.dumps([task, cohort, sorted([name, other])], sort_keys=True).encode()
            key = HKDF(hashes.SHA256(), 32, None, context).derive(_agree(self._key, cohort[other]))
            for number, block in enumerate(blocks(len(words))):
                nonce = bytes(4) + number.to_bytes(12, "little")  # The first four bytes are ChaCha20's counter.
                stream = Cipher(algorithms.ChaCha20(key, nonce), None).encryptor().update(bytes(words[block].nbytes))
                if name < other:
                    words[block] += np.frombuffer(stream, words.dtype)
                else:
                    words[block] -= np.frombuffer(stream, words.dtype)
        return words.tobytes()


def fixed_point(values: np.ndarray, share: float) -> np.ndarray:
    """`share` times the values, in steps of RESOLUTION."""
    if not 0 < share <= 1:
        raise ProtocolError("its share of the cohort must be above 0 and at most 1")
    if not np.abs(values).max() < _LARGEST:
        raise ProtocolError("its update is too large for fixed point")
    return np.rint(values * (share / RESOLUTION)).astype(WORD)


def checked_key(public: str) -> str:
    """The exchange also refuses the points of low order, whose shared secret anyone knows."""
    _agree(X25519PrivateKey.generate(), public)
    return public


def _agree(private: X25519PrivateKey, public: str) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
    except (ValueError, TypeError):
        raise ProtocolError("a key for the cohort is malformed") from None


def summed(cohort: Collection[BinaryIO], size: int, word: np.dtype, step: float) -> np.ndarray:
    """`step` times the sum of the masked vectors in these files, a block at a time."""
    total = np.empty(size, np.float32)
    for file in cohort:
        file.seek(0)
    for block in blocks(size):
        words = [np.frombuffer(file.read(word.itemsize * (block.stop - block.start)), word) for file in cohort]
        total[block] = np.sum(words, axis=0, dtype=word) * step
    return total
