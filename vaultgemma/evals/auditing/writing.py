"""Rows of tokens as a prepared folder, each a unit by itself. See docs/formats.md."""

import dataclasses
import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vaultgemma.data import sequences, shards
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.storage import files

_DTYPE = "<i4"
_RECORDS_PER_SHARD = 2**18
_ROWS_AT_A_TIME = 1024


class Shape(NamedTuple):
    tokenizer: Tokenizer
    sequence_length: int
    unit: str
    not_private: tuple[str, ...] = ()  # A private tokenizer stays so on any text.


def write(folder: Path, shape: Shape, rows: list[np.ndarray], mixed: Sequences | None = None) -> None:
    """A prepared folder with a unit for each row, followed by the units of `mixed`."""
    folder.mkdir(0o700)
    fingerprint, lengths = hashlib.sha256(), []

    def record(row: np.ndarray) -> bytes:
        content = row.astype(_DTYPE).tobytes()
        fingerprint.update(len(row).to_bytes(4, "little") + content)
        lengths.append(len(row))
        return content

    _write_shards(folder, "sequences", map(record, itertools.chain(rows, _rows(mixed))))
    if shape.unit != "sequence":
        _write_shards(folder, "units", (np.array(span, sequences.SPAN).tobytes() for span in _spans(len(rows), mixed)))
    shape.tokenizer.save_in(folder)
    manifest = {
        "version": sequences.VERSION,
        # With the same id, a run behind or after this one is known to have spent the same data's privacy.
        "id": secrets.token_hex(16) if mixed is None else mixed.id,
        "group_key": secrets.token_hex(32) if mixed is None else mixed.group_key.hex(),  # One id, one set of groups.
        "unit": shape.unit,
        "units": len(rows) + (0 if mixed is None else mixed.units),
        "sequence_length": shape.sequence_length,
        "tokenizer": shape.tokenizer.identity,
        "dtype": _DTYPE,
        "sequences": len(lengths),
        "tokens": sum(lengths),
        "fingerprint": fingerprint.hexdigest(),
        "records_per_shard": _RECORDS_PER_SHARD,
        "not_private": list(shape.not_private),
        "has_conversations": mixed is not None and mixed.has_conversations,
        "has_prompts": mixed is not None and mixed.has_prompts,
    }
    if mixed is not None:
        paddings = [dataclasses.asdict(padding) for padding in mixed.paddings]
        manifest |= {"source_ids": mixed.source_ids, "assumptions": mixed.assumptions, "paddings": paddings}
    # With the same digests, the copy cannot pass for held-out text.
    files.write_sealed(folder / sequences.MANIFEST, manifest | ({} if mixed is None else mixed.text_digests))


def _write_shards(folder: Path, name: str, records: Iterable[bytes]) -> None:
    for shard, numbered in itertools.groupby(enumerate(records), lambda pair: pair[0] // _RECORDS_PER_SHARD):
        shards.write_shard(path := shards.path_of(folder, name, shard), (record for _, record in numbered))
        files.sync(path)


def _rows(data: Sequences | None) -> Iterator[np.ndarray]:
    if data is not None:
        for indices in _blocks(len(data)):
            yield from data.read_stored(indices)


def _spans(own: int, data: Sequences | None) -> Iterator[tuple[int, int]]:
    yield from ((row, 1) for row in range(own))
    if data is not None:
        for indices in _blocks(data.units):
            yield from ((own + span.start, len(span)) for span in data.spans(indices))


def _blocks(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _ROWS_AT_A_TIME, count)) for start in range(0, count, _ROWS_AT_A_TIME))
