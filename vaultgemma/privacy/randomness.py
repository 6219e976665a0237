"""The in-memory secret, and the Gaussian noise that ChaCha20 (RFC 8439) makes of it."""

from __future__ import annotations

import functools
import hashlib
import hmac
import math
import secrets
from collections.abc import Callable, Sequence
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
_MOST_BLOCKS_PER_CHUNK = 8192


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


def normals(key: UInt32[Array, "8"], shapes: Sequence[tuple[int, ...]]) -> list[Float32[Array, "..."]]:
    """Standard normal noise, an array for each shape.

    Guarantee: every pair of values comes from key stream bits of its own: the nonce is the array's number, and the
    counter follows the place in the whole array, whichever device computes it.
    """
    if any(math.prod(shape[:-1]) * -(-math.prod(shape[-1:]) // _NORMALS_PER_BLOCK) > 2**31 for shape in shapes):
        raise ValueError("A weight of over 2**34 values could exhaust ChaCha20's counter. Split it.")
    return jax.lax.platform_dependent(
        key, cpu=functools.partial(_in_chunks, shapes), default=functools.partial(_by_row, shapes)
    )


def chacha20_block(key: UInt32[Array, "8"], position: tuple[Any, Any, Any, Any]) -> list[Array]:
    """The 16 words of each block. `position` is the counter and three nonce words, which broadcast together.

    Guarantee: equal to the block function of RFC 8439, section 2.3.
    """
    initial = jnp.broadcast_arrays(*(jnp.asarray(word, jnp.uint32) for word in (*_CONSTANTS, *key, *position)))

    def double_round(_: int, words: list[Array]) -> list[Array]:
        x = list(words)
        for a, b, c, d in _COLUMNS + _DIAGONALS:
            x[a], x[b], x[c], x[d] = _quarter_round(x[a], x[b], x[c], x[d])
        return x

    # Unrolled, the rounds stall XLA's CPU backend.
    final = jax.lax.fori_loop(0, 10, double_round, list(initial))
    return [before + after for before, after in zip(initial, final, strict=True)]


@jax.jit  # Traced once for a block, instead of four times.
def box_muller(high: Array, middle: Array, low: Array, turn: Array) -> tuple[Array, Array]:
    """Two independent standard normals from four random words.

    Guarantee: finite for every input. The radius comes from 96 bits, so the tails reach 11.6 deviations.
    """
    high, middle, low, rest = (word.astype(jnp.float32) for word in (high, middle, low, ~high))
    uniform = high * 2.0**-32 + middle * 2.0**-64 + (low + 0.5) * 2.0**-96
    # Near 1 the uniform would round to 1, and one pair in 2**25 would get no noise at all.
    log = jnp.where(uniform < 0.5, jnp.log(uniform), jnp.log1p((rest + 0.5) * -(2.0**-32)))
    radius = jnp.sqrt(-2 * log) * jnp.where(turn & 1, -1, 1)
    cos, sin = _cos_sin(((turn >> 1).astype(jnp.float32) * 2.0**-31 - 0.5) * math.pi)
    return radius * cos, radius * sin


def _cos_sin(angle: Array) -> tuple[Array, Array]:
    """Taylor series, exact to float32 within a quarter turn of zero. On a CPU, JAX 0.10's own are not vectorised."""
    cos = sin = jnp.ones_like(angle)
    for power in range(14, 0, -2):
        cos = 1 - cos * (angle * angle) * (1 / (power * (power - 1)))
        sin = 1 - sin * (angle * angle) * (1 / (power * (power + 1)))
    return cos, sin * angle


@jax.jit  # Traced once for a block, instead of eight times.
def _quarter_round(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    for first, second in ((16, 12), (8, 7)):
        a = a + b
        d = ((d ^ a) << first) | ((d ^ a) >> (32 - first))
        c = c + d
        b = ((b ^ c) << second) | ((b ^ c) >> (32 - second))
    return a, b, c, d


@jax.jit  # Traced once for each shape, instead of for each weight.
def _normal_blocks(key: Array, counters: Array, stream: Any) -> list[Array]:
    """The eight values of each block, as eight arrays. Interleaving them would cost more than generating them."""
    words = chacha20_block(key, (counters, stream, 0, 0))
    return [values for first in range(0, 16, 4) for values in box_muller(*words[first : first + 4])]


def _by_row(shapes: Sequence[tuple[int, ...]], key: Array) -> list[Array]:
    """In the weights' own shapes, so that each device of an accelerator generates only its shard."""
    noise = []
    for stream, shape in enumerate(shapes):
        *rows, width = shape or (1,)
        grid = (*rows, -(-width // _NORMALS_PER_BLOCK))
        counters = jnp.arange(math.prod(grid), dtype=jnp.uint32).reshape(grid)
        noise.append(jnp.concatenate(_normal_blocks(key, counters, stream), axis=-1)[..., :width].reshape(shape))
    return noise


def _in_chunks(shapes: Sequence[tuple[int, ...]], key: Array) -> list[Array]:
    """From one loop over chunks that fit a CPU's cache: quicker both to compile and to run."""
    sizes = [-(-math.prod(shape) // _NORMALS_PER_BLOCK) for shape in shapes]
    blocks = min(-(-max(sizes) // 4), _MOST_BLOCKS_PER_CHUNK)  # Small arrays are padded to a whole chunk.
    counts = [-(-size // blocks) for size in sizes]
    places = np.array([(stream, chunk) for stream, count in enumerate(counts) for chunk in range(count)], np.uint32)
    offsets = jnp.arange(blocks, dtype=jnp.uint32)
    runs = jax.lax.map(lambda place: _normal_blocks(key, place[1] * blocks + offsets, place[0]), places)
    return [
        jnp.concatenate([run[end - count : end] for run in runs]).ravel()[: math.prod(shape)].reshape(shape)
        for shape, count, end in zip(shapes, counts, np.cumsum(counts), strict=True)
    ]
