"""Pack, write and read fixed-length sequences: the unit of privacy. docs/formats.md describes the folder."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from vaultgemma import files
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.errors import InputError

PADDING = -1
_VERSION = 1
_MANIFEST = "manifest.json"
_SEQUENCES_PER_SHARD = 2**18


def pack(documents: Iterable[list[int]], sequence_length: int, eos_id: int) -> Iterator[list[int]]:
    """End each document with EOS and cut the stream up. No token is in two sequences; the last may be short."""
    stream = itertools.chain.from_iterable([*document, eos_id] for document in documents)
    while sequence := list(itertools.islice(stream, sequence_length)):
        yield sequence


def write(
    folder: Path, sequences: Iterable[list[int]], sequence_length: int, tokenizer: tokenizers.Tokenizer
) -> dict[str, Any]:
    """Fill an empty folder, the manifest last, and return the manifest."""
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    fingerprint, tokens = hashlib.sha256(), 0
    shards: list[dict[str, Any]] = []
    for shard, numbered in itertools.groupby(enumerate(sequences), lambda item: item[0] // _SEQUENCES_PER_SHARD):
        path, count = folder / f"sequences-{shard:05d}.array_record", 0
        # With the default options, reading one record would decompress 65,536.
        writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        try:
            for _, sequence in numbered:
                writer.write(np.array(sequence, dtype).tobytes())
                fingerprint.update(np.array([len(sequence), *sequence], "<u4").tobytes())
                count, tokens = count + 1, tokens + len(sequence)
        finally:
            writer.close()
        shards.append({"file": path.name, "sequences": count, "bytes": path.stat().st_size})
    tokenizer.save_in(folder)
    manifest = {
        "version": _VERSION,
        "id": secrets.token_hex(16),
        "unit": "sequence",
        "sequence_length": sequence_length,
        "tokenizer": tokenizer.identity,
        "dtype": dtype,
        "sequences": sum(shard["sequences"] for shard in shards),
        "tokens": tokens,
        "fingerprint": fingerprint.hexdigest(),
        "shards": shards,
    }
    files.write_sealed(folder / _MANIFEST, manifest)
    return manifest


class Sequences:
    """A prepared folder, for random reads. Only `id` and the number of sequences may leave it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = files.local_path(folder)
        try:
            manifest = files.read_sealed(self.folder / _MANIFEST, _VERSION)
        except files.DamagedError as error:
            raise InputError(f"{folder} is not prepared data: {error}. Make it with `vaultgemma prepare`.") from None
        self.id: str = manifest["id"]
        self.unit: str = manifest["unit"]
        self.sequence_length: int = manifest["sequence_length"]
        self.fingerprint: str = manifest["fingerprint"]
        self.tokenizer = tokenizers.load_saved(self.folder, manifest["tokenizer"])
        self._dtype = manifest["dtype"]
        self._paths = [self.folder / shard["file"] for shard in manifest["shards"]]
        self._starts = np.cumsum([0, *(shard["sequences"] for shard in manifest["shards"])])
        for path, shard in zip(self._paths, manifest["shards"], strict=True):
            if not path.is_file() or path.stat().st_size != shard["bytes"]:
                raise _damaged(path)
        self._readers: dict[int, ArrayRecordReader] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Tokens of shape [*indices.shape, sequence_length]. A negative index gives a row of PADDING."""
        flat = indices.ravel()
        if np.any(flat >= len(self)):
            raise IndexError(f"{self.folder} has only {len(self)} sequences.")
        tokens = np.full((len(flat), self.sequence_length), PADDING, np.int32)
        shards = np.searchsorted(self._starts, flat, side="right") - 1
        for shard in np.unique(shards[flat >= 0]):
            rows = np.flatnonzero(shards == shard)
            for row, record in zip(rows, self._records(shard, flat[rows] - self._starts[shard]), strict=True):
                sequence = np.frombuffer(record, self._dtype)
                tokens[row, : len(sequence)] = sequence
        return tokens.reshape(*indices.shape, self.sequence_length)

    def _records(self, shard: int, offsets: np.ndarray) -> list[bytes]:
        try:
            if shard not in self._readers:
                self._readers[shard] = ArrayRecordReader(str(self._paths[shard]), "readahead_buffer_size:0")
            return self._readers[shard].read(offsets.tolist())
        except (RuntimeError, IndexError):
            # The library's message has the record's offset, which would say that it was sampled.
            raise _damaged(self._paths[shard]) from None


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it from a copy, or prepare the data again.")
