"""Cut tokens into sequences, and write them as a prepared folder. docs/formats.md describes it."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vaultgemma import files
from vaultgemma.data import sequences as stored
from vaultgemma.data import shards
from vaultgemma.data.tokenizer import Tokenizer

_RECORDS_PER_SHARD = 2**18


def pack(documents: Iterable[list[int]], sequence_length: int, eos_id: int) -> Iterator[list[int]]:
    """End each document with EOS and cut the stream up. No token is in two sequences; the last may be short."""
    stream = itertools.chain.from_iterable([*document, eos_id] for document in documents)
    while sequence := list(itertools.islice(stream, sequence_length)):
        yield sequence


def write(
    folder: Path,
    sequences: Iterable[list[int]],
    sequence_length: int,
    tokenizer: Tokenizer,
    *,
    unit: str = "sequence",
    counts: Sequence[int] = (),
    not_private: Sequence[str] = (),
) -> dict[str, Any]:
    """Fill an empty folder, the manifest last, and return the manifest.

    Unless the sequence is the unit, `counts` says how many consecutive sequences each unit owns.
    """
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    fingerprint, written, tokens = hashlib.sha256(), 0, 0

    def record(sequence: list[int]) -> bytes:
        nonlocal written, tokens
        written, tokens = written + 1, tokens + len(sequence)
        fingerprint.update(np.array([len(sequence), *sequence], "<u4").tobytes())
        return np.array(sequence, dtype).tobytes()

    shards.write(folder, "sequences", map(record, sequences), _RECORDS_PER_SHARD)
    spans = zip(itertools.accumulate(counts, initial=0), counts, strict=False)
    shards.write(folder, "units", (np.array(span, stored.SPAN).tobytes() for span in spans), _RECORDS_PER_SHARD)
    tokenizer.save_in(folder)
    manifest = {
        "version": stored.VERSION,
        "id": secrets.token_hex(16),
        "unit": unit,
        "units": written if unit == "sequence" else len(counts),
        "sequence_length": sequence_length,
        "tokenizer": tokenizer.identity,
        "dtype": dtype,
        "sequences": written,
        "tokens": tokens,
        "fingerprint": fingerprint.hexdigest(),
        "records_per_shard": _RECORDS_PER_SHARD,
        "not_private": list(not_private),
    }
    files.write_sealed(folder / stored.MANIFEST, manifest)
    return manifest
