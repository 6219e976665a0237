"""Keys that are equal for copies of a text, and MinHash sketches that are alike for near copies."""

import hashlib

import numpy as np

from vaultgemma.data.filters import words
from vaultgemma.data.filters.settings import FilterConfig

SKETCH_BYTES = 256
BANDS = SKETCH_BYTES // 8
SHINGLE_WORDS = 3
_MIN_WORDS = 20
_BLOCK = 120  # Shingles at a time. A larger product leaves the cache, and malloc maps fresh pages for it.
_CONSTANTS = np.frombuffer(hashlib.shake_128(b"vaultgemma sketch").digest(4 * SKETCH_BYTES), "<u4")
_MULTIPLIERS = _CONSTANTS | np.uint32(1)
_BAND_SALTS = _CONSTANTS.view("<u8")[:BANDS]


def exact_key(text: str) -> bytes:
    """16 bytes, equal for texts that differ only in white space. Case and signs count: Mg is not mg."""
    return hashlib.blake2b(_spaced(text), digest_size=16).digest()


def sketch(text: str) -> np.ndarray:
    """SKETCH_BYTES uint8 values. Two texts agree on each about as often as their sets of shingles overlap."""
    hashes = words.hashes(words.fold(text))
    if len(hashes) < _MIN_WORDS:
        # Words leave out signs, which can be all that tells two short notes apart: "HIV +" and "HIV -".
        return np.frombuffer(hashlib.shake_128(_spaced(text.casefold())).digest(SKETCH_BYTES), np.uint8)
    shingles = (words.ngrams(hashes, SHINGLE_WORDS) >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    least = np.full(SKETCH_BYTES, 2**32 - 1, np.uint32)
    for start in range(0, len(shingles), _BLOCK):
        np.minimum(least, (shingles[start : start + _BLOCK, None] * _MULTIPLIERS).min(axis=0), out=least)
    # A minimum's own top byte is nearly always zero.
    return ((least * _MULTIPLIERS) >> np.uint32(24)).astype(np.uint8)


def sketch_after(prompt: str, completion: str) -> np.ndarray:
    """Alike only for near copies of a completion after the same prompt, whose words would otherwise outweigh it."""
    salt = np.frombuffer(hashlib.shake_128(_spaced(prompt)).digest(SKETCH_BYTES), np.uint8)
    return sketch(completion) ^ salt if prompt else sketch(completion)


def band_keys(sketches: np.ndarray) -> np.ndarray:
    """[documents, BANDS] uint64. Near copies very likely share a key. Bands are salted, so they can share one sort."""
    bands = np.ascontiguousarray(sketches, np.uint8).reshape(-1, SKETCH_BYTES).view("<u8")
    return bands ^ _BAND_SALTS


def are_near(first: np.ndarray, second: np.ndarray, config: FilterConfig) -> np.ndarray:
    """For each pair of rows, whether the estimated Jaccard similarity is at least `near_similarity`."""
    by_chance = (1 - config.near_similarity) / 256
    return (first == second).sum(axis=-1) >= (config.near_similarity + by_chance) * SKETCH_BYTES


def _spaced(text: str) -> bytes:
    return " ".join(text.split()).encode(errors="surrogatepass")
