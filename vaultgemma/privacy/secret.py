"""The secret behind a start's samples and noise. It lives in memory alone."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import NoReturn, Self

import numpy as np


class Secret:
    """256 bits from which a job derives all its samples and noise.

    Guarantee: it cannot be printed, pickled or copied, and each draw has one key for sampling and another for noise,
    from which neither the secret nor any other key can be computed.
    """

    __slots__ = ("_bits",)

    def __init__(self) -> None:
        self._bits = secrets.token_bytes(32)

    @classmethod
    def from_debug_seed(cls, seed: int) -> Self:
        """A repeatable stand-in. Anyone can compute it, so it gives no privacy."""
        secret = cls()
        secret._bits = hashlib.sha256(f"vaultgemma debug seed {seed}".encode()).digest()
        return secret

    def share(self, from_leader: Callable[[np.ndarray], np.ndarray]) -> None:
        """Take the leader's bits. Hosts with a secret each could sample one unit twice in a step."""
        self._bits = from_leader(np.frombuffer(self._bits, "<u4")).astype("<u4").tobytes()

    def choice_key(self, draw: int, unit: int) -> bytes:
        return self._key(f"unit {unit:d}", draw)

    def sampling_key(self, draw: int) -> bytes:
        return self._key("sampling", draw)

    def noise_key(self, draw: int) -> np.ndarray:
        """Eight words. Pass them to a jitted function as an argument: a captured key is compiled into the program."""
        return np.frombuffer(self._key("noise", draw), "<u4")

    def _key(self, stream: str, draw: int) -> bytes:
        return hmac.digest(self._bits, f"{stream} {draw:d}".encode(), "sha256")

    def __repr__(self) -> str:
        return "Secret(...)"

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise TypeError("The secret stays in this process's memory: it cannot be pickled or copied.")
