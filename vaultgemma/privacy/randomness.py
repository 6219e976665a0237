"""The in-memory secret, and the Gaussian noise that ChaCha20 (RFC 8439) makes of it."""

from __future__ import annotations

import hashlib
import hmac
import math
import secrets
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float32, UInt32

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
_NORMALS_PER_BLOCK = 8


class Secret:
    """256 bits from which a process derives all its samples and noise.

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


def chacha20_block(key: UInt32[Array, "8"], position: tuple[Any, Any, Any, Any]) -> list[Array]:
    """The 16 words of each block. `position` is the counter and three nonce words, which broadcast together.

    Guarantee: equal to the block function of RFC 8439, section 2.3.
    """
    initial = jnp.broadcast_arrays(*(jnp.asarray(word, jnp.uint32) for word in (*_CONSTANTS, *key, *position)))

    def double_round(_: int, words: list[Array]) -> list[Array]:
        x = list(words)
        for a, b, c, d in _COLUMNS + _DIAGONALS:
            for total, addend, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
                x[total] = x[total] + x[addend]
                flipped = x[mixed] ^ x[total]
                x[mixed] = (flipped << bits) | (flipped >> (32 - bits))
        return x

    # Unrolled, the rounds stall XLA's CPU backend.
    final = jax.lax.fori_loop(0, 10, double_round, list(initial))
    return [before + after for before, after in zip(initial, final, strict=True)]


def box_muller(high: Array, middle: Array, low: Array, turn: Array) -> tuple[Array, Array]:
    """Two independent standard normals from four random words.

    Guarantee: finite for every input. The radius comes from 96 bits, so the tails reach 11.6 deviations.
    """
    high, middle, low, turn = (word.astype(jnp.float32) for word in (high, middle, low, turn))
    uniform = high * 2.0**-32 + middle * 2.0**-64 + (low + 0.5) * 2.0**-96
    radius = jnp.sqrt(jnp.maximum(-2 * jnp.log(uniform), 0))
    angle = (turn * 2.0**-31 - 1) * math.pi
    return radius * jnp.cos(angle), radius * jnp.sin(angle)


def normal(key: UInt32[Array, "8"], stream: int, shape: tuple[int, ...]) -> Float32[Array, "..."]:
    """Standard normal noise.

    Guarantee: every value comes from key stream bits that no other value, of this stream or another, uses. It depends
    on its place in the whole array and not on the device that computes it.
    """
    *leading, width = shape or (1,)
    blocks = -(-width // _NORMALS_PER_BLOCK)
    if max(math.prod(leading), blocks) > 2**32:
        raise ValueError(f"An array of shape {shape} would reuse ChaCha20 positions. Split it.")
    row = jnp.arange(math.prod(leading), dtype=jnp.uint32).reshape(*leading, 1)
    words = chacha20_block(key, (jnp.arange(blocks, dtype=jnp.uint32), row, stream, 0))
    values = [value for first in range(0, 16, 4) for value in box_muller(*words[first : first + 4])]
    return jnp.stack(values, axis=-1).reshape(*leading, -1)[..., :width].reshape(shape)
