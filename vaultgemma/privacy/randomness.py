"""The in-memory secret, and the Gaussian noise that ChaCha20 (RFC 8439) makes of it."""

from __future__ import annotations

import functools
import hashlib
import hmac
import math
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float32, UInt32

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_NORMALS_PER_BLOCK = 8
_BLOCKS_PER_CHUNK = 2048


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


def normals(key: UInt32[Array, "8"], shapes: Sequence[tuple[int, ...]]) -> list[Float32[Array, "..."]]:
    """Standard normal noise, an array for each shape.

    Guarantee: every pair of values comes from key stream bits of its own: the nonce is the array's number, and the
    counter is the place in the whole array, whichever device computes it.
    """
    grids = [(*shape[:-1], -(-(shape or (1,))[-1] // _NORMALS_PER_BLOCK)) for shape in shapes]
    if max(map(math.prod, grids)) > 2**31:
        raise ValueError("A weight of over 2**34 values would exhaust ChaCha20's counter. Split it.")
    blocks = jax.lax.platform_dependent(
        key, cpu=functools.partial(_in_chunks, grids), default=functools.partial(_at_once, grids)
    )
    return [
        values.reshape(*shape[:-1], -1)[..., : (shape or (1,))[-1]].reshape(shape)
        for values, shape in zip(blocks, shapes, strict=True)
    ]


def chacha20_block(key: UInt32[Array, "8"], position: tuple[Any, Any, Any, Any]) -> list[UInt32[Array, "4 ..."]]:
    """The four rows of each block. `position` is the counter and three nonce words, which broadcast together.

    Guarantee: equal to the block function of RFC 8439, section 2.3.
    """
    words = jnp.broadcast_arrays(*(jnp.asarray(word, jnp.uint32) for word in (*_CONSTANTS, *key, *position)))
    initial = [jnp.stack(words[first : first + 4]) for first in range(0, 16, 4)]

    def double_round(_: int, rows: list[Array]) -> list[Array]:
        for direction in (-1, 1):  # Columns; then, with row i shifted by i, diagonals; then shifted back.
            rows = [jnp.roll(row, direction * index, axis=0) for index, row in enumerate(_quarter_round(*rows))]
        return rows

    # Unrolled, the rounds stall XLA's CPU backend.
    final = jax.lax.fori_loop(0, 10, double_round, initial)
    return [before + after for before, after in zip(initial, final, strict=True)]


def box_muller(high: Array, middle: Array, low: Array, turn: Array) -> tuple[Array, Array]:
    """Two independent standard normals from four random words.

    Guarantee: finite for every input. The radius comes from 96 bits, so the tails reach 11.6 deviations.
    """
    high, middle, low, turn, rest = (word.astype(jnp.float32) for word in (high, middle, low, turn, ~high))
    uniform = high * 2.0**-32 + middle * 2.0**-64 + (low + 0.5) * 2.0**-96
    # Near 1 the uniform would round to 1, and one pair in 2**25 would get no noise at all.
    log = jnp.where(uniform < 0.5, jnp.log(uniform), jnp.log1p((rest + 0.5) * -(2.0**-32)))
    radius, angle = jnp.sqrt(-2 * log), (turn * 2.0**-31 - 1) * math.pi
    return radius * jnp.cos(angle), radius * jnp.sin(angle)


def _quarter_round(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = ((d ^ a) << first) | ((d ^ a) >> (32 - first))
        c = c + d
        b = ((b ^ c) << second) | ((b ^ c) >> (32 - second))
    return a, b, c, d


def _normal_blocks(key: Array, counters: UInt32[Array, "*N"], stream: Any) -> Float32[Array, "*N 8"]:
    return jnp.moveaxis(jnp.concatenate(box_muller(*chacha20_block(key, (counters, stream, 0, 0)))), 0, -1)


def _at_once(grids: list[tuple[int, ...]], key: Array) -> list[Array]:
    """In the weights' own shapes, so that each device of an accelerator generates only its shard."""
    counters = [jnp.arange(math.prod(grid), dtype=jnp.uint32).reshape(grid) for grid in grids]
    return [_normal_blocks(key, counter, stream) for stream, counter in enumerate(counters)]


def _in_chunks(grids: list[tuple[int, ...]], key: Array) -> list[Array]:
    """The same values from one loop over chunks that fit a CPU's cache: quicker both to compile and to run."""
    sizes = [math.prod(grid) for grid in grids]
    starts = [range(0, size, _BLOCKS_PER_CHUNK) for size in sizes]
    places = np.array([(stream, start) for stream, each in enumerate(starts) for start in each], np.uint32)
    offsets = jnp.arange(_BLOCKS_PER_CHUNK, dtype=jnp.uint32)
    chunks = jax.lax.map(lambda place: _normal_blocks(key, place[1] + offsets, place[0]), places)
    pieces = jnp.split(chunks, np.cumsum([len(each) for each in starts[:-1]]))
    return [
        piece.reshape(-1, _NORMALS_PER_BLOCK)[:size].reshape(*grid, -1)
        for piece, size, grid in zip(pieces, sizes, grids, strict=True)
    ]
