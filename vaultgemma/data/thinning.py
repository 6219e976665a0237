"""How many units a mix takes of each folder, and which. docs/corpus.md explains the choices."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from vaultgemma.data.sequences import STRETCH, Source
from vaultgemma.privacy.options import presence

_STEPS_IN_A_DOUBLING = 16  # A private mean length is rounded to one of these, which lie 4.4% apart.
_MOST_STRETCHES, _FEWEST_STRETCHES = 256, 32
_SHARDS_IN_A_STRETCH = 8  # At least, in a large source. A host fetches whole shards, and a stretch ends inside two.
_MOST_COUNTED = 2**16  # Sequences. The tokens of more are estimated, so that mixing takes seconds.


def units_in(stretches: np.ndarray) -> int:
    return int(stretches["units"]["count"].sum())


def tokens_per_unit(source: Source, *, is_public: bool) -> float:
    """What a unit of the source weighs.

    Guarantee: of private units that are not packed, it shows no more than their mean length, rounded. The number of
    units in a mix follows from these figures, and is disclosed.
    """
    if source.is_packed:
        return source.manifest["sequence_length"]
    mean = source.manifest["tokens"] / source.units
    if is_public:
        return mean
    return 2 ** (round(math.log2(mean) * _STEPS_IN_A_DOUBLING) / _STEPS_IN_A_DOUBLING)


def largest(sizes: Sequence[Fraction], shares: Sequence[Fraction]) -> Fraction:
    """The size of the largest mix in these shares that repeats nothing."""
    return min(size / share for size, share in zip(sizes, shares, strict=True))


def thinned(source: Source, count: int) -> np.ndarray:
    """Stretches that hold `count` of the units that are taken of the source now.

    Guarantee: no unit is in two stretches, and which units they hold depends on no text.
    """
    if count == units_in(source.stretches):
        return source.stretches
    firsts, sizes = _at_random(source, count) if source.manifest.get("paddings") else _evenly(source, count)
    stretches = np.zeros(len(firsts), STRETCH)
    units, sequences = stretches["units"], stretches["sequences"]
    units["first"], units["count"] = firsts, sizes
    last = source.spans(units["first"] + units["count"] - 1)
    sequences["first"] = source.spans(units["first"])["first"]
    sequences["count"] = last["first"] + last["count"] - sequences["first"]
    return stretches


def _at_random(source: Source, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Guarantee: any `count` places are as likely as any others. By their order, one user would decide on the next."""
    is_taken = np.zeros(source.units, bool)
    for first, size in source.stretches["units"].tolist():
        is_taken[first : first + size] = True
    order = presence.order(bytes.fromhex(source.manifest["group_key"]), source.units)
    is_taken[order[is_taken[order]][count:]] = False
    edges = np.flatnonzero(np.diff(is_taken, prepend=False, append=False))
    return edges[::2], edges[1::2] - edges[::2]


def _evenly(source: Source, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first unit and the size of each of a few long stretches."""
    whole = units_in(source.stretches)
    parts = max(min(_stretches_for(source, count), count) // len(source.stretches), 1)
    firsts, sizes = [], []
    for first, size in source.stretches["units"].tolist():
        for start, stop in itertools.pairwise(first + size * part // parts for part in range(parts + 1)):
            firsts.append(start)
            sizes.append(stop - start)
    taken = np.diff([before * count // whole for before in itertools.accumulate(sizes, initial=0)])
    return np.array(firsts)[taken > 0], taken[taken > 0]


def tokens_in(source: Source, stretches: np.ndarray, *, may_read: bool) -> tuple[int, bool]:
    """Their tokens, and whether that figure is an estimate."""
    manifest, spans = source.manifest, stretches["sequences"]
    count, tokens = int(spans["count"].sum()), manifest["tokens"]
    if count == manifest["sequences"]:
        return tokens, False
    if source.is_packed:  # Only the source's last one can be short.
        has_last = spans["first"][-1] + spans["count"][-1] == manifest["sequences"]
        padding = manifest["sequences"] * manifest["sequence_length"] - tokens if has_last else 0
        return count * manifest["sequence_length"] - padding, False
    if not may_read or count > _MOST_COUNTED:
        return tokens * count // manifest["sequences"], True
    rows = np.concatenate([np.arange(first, first + size) for first, size in spans.tolist()])
    return sum(len(row) for some in np.array_split(rows, _MOST_STRETCHES) for row in source.rows(some)), False


def _stretches_for(source: Source, count: int) -> int:
    per_shard = source.manifest["records_per_shard"]
    if source.units <= _FEWEST_STRETCHES * per_shard:
        return _MOST_STRETCHES
    return min(max(count // (_SHARDS_IN_A_STRETCH * per_shard), _FEWEST_STRETCHES), _MOST_STRETCHES)
