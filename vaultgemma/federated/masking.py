"""Secure aggregation: fixed-point vectors under pairwise masks, which cancel in the sum of a whole cohort.

It hides single updates from a server that follows the protocol. No guarantee of differential privacy rests on it.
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

WORD = np.dtype("<u8")
RESOLUTION = 2.0**-44
_LARGEST = 2.0**18  # Shares add up to 1, so a sum stays within ±2**62 times the resolution.


class Masker:
    """A key pair for one update. It is never stored."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw().hex()

    def mask(self, values: np.ndarray, share: float, name: str, cohort: dict[str, str], task: str) -> bytes:
        """`share` times the values, masked for a cohort of names and public keys."""
        if cohort.get(name) != self.public or len(cohort) < 2 or not 0 < share <= 1:
            raise ProtocolError("the cohort must hold this silo's key and another's")
        if not np.abs(values).max() < _LARGEST:
            raise ProtocolError("its update is too large for fixed point")
        words = np.rint(values * (share / RESOLUTION)).astype("<i8").view(WORD)
        context = json.dumps([task, cohort], sort_keys=True).encode()
        for other in cohort.keys() - {name}:
            key = HKDF(hashes.SHA256(), 32, None, context).derive(_agree(self._key, cohort[other]))
            for number, block in enumerate(blocks(len(words))):
                nonce = bytes(4) + number.to_bytes(12, "little")  # The first four bytes are ChaCha20's counter.
                stream = Cipher(algorithms.ChaCha20(key, nonce), None).encryptor().update(bytes(words[block].nbytes))
                if name < other:
                    words[block] += np.frombuffer(stream, WORD)
                else:
                    words[block] -= np.frombuffer(stream, WORD)
        return words.tobytes()


def checked_key(public: str) -> str:
    """The exchange also refuses the points of low order, whose shared secret anyone knows."""
    _agree(X25519PrivateKey.generate(), public)
    return public


def _agree(private: X25519PrivateKey, public: str) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))
    except (ValueError, TypeError):
        raise ProtocolError("a key for the cohort is malformed") from None


def summed(cohort: Collection[BinaryIO], size: int) -> np.ndarray:
    """The sum of the masked vectors in these files, a block at a time."""
    total = np.empty(size, np.float32)
    for file in cohort:
        file.seek(0)
    for block in blocks(size):
        words = [np.frombuffer(file.read(WORD.itemsize * (block.stop - block.start)), WORD) for file in cohort]
        total[block] = revealed(np.sum(words, axis=0))
    return total


def revealed(total: np.ndarray) -> np.ndarray:
    """The values behind the sum of a cohort's words."""
    return total.view("<i8") * RESOLUTION
