"""Numbered records in ArrayRecord files of equal length, so that finding a record needs no table of files."""

import collections
import itertools
import resource
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from vaultgemma.errors import InputError, RunError
from vaultgemma.storage import files

_MOST_OPEN = 4096  # Each holds a file descriptor, and 8 bytes for each of its records.
_CHECKED_AT_START = 4
_REMOTE_THREADS = 64


class ChangedError(RunError):
    """A shard is no longer the file that was first read."""


def path_of(folder: Path, name: str, shard: int) -> Path:
    return folder / f"{name}-{shard:05d}.array_record"


def write_shard(path: Path, records: Iterable[bytes]) -> None:
    # With the default options, reading one record would decompress 65,536.
    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
    try:
        for record in records:
            writer.write(record)
    finally:
        writer.close()


class Shards:
    """Random reads, in memory and start-up time that do not depend on the number of records."""

    def __init__(self, folder: Path, name: str, records: int, per_shard: int, file_share: float) -> None:
        """Open the files NAME-NNNNN.array_record of a folder.

        Args:
            records: How many records all the files hold together.
            per_shard: How many each file holds, except the last.
            file_share: How much of the process's limit on open files this may use.
        """
        self._folder, self._name, self._records, self._per_shard = folder, name, records, per_shard
        self._readers: collections.OrderedDict[int, ArrayRecordReader] = collections.OrderedDict()
        self._stamps: dict[int, tuple[int, int]] = {}  # Each local shard's size and time, when it was first read.
        self._lock = threading.Lock()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = min(_MOST_OPEN, int(descriptors * file_share)) if descriptors > 0 else _MOST_OPEN
        # The last and a few others, which finds most unfinished copies before any budget is at stake.
        for shard in np.unique(np.linspace(0, records - 1, _CHECKED_AT_START, dtype=np.int64) // per_shard):
            self._read_shard(int(shard), [])

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The records in the order of `indices`, with one read of each shard. Threads may call this side by side."""
        if np.any((indices < 0) | (indices >= self._records)):
            raise IndexError(f"{self._folder} has only {self._records} {self._name}.")
        order = np.argsort(indices, kind="stable")
        shards, offsets = np.divmod(indices[order], self._per_shard)
        numbers, firsts = np.unique(shards, return_index=True)
        offsets_by_shard = [part.tolist() for part in np.split(offsets, firsts)[1:]]
        if files.is_remote(self._folder):
            try:
                with ThreadPoolExecutor(_REMOTE_THREADS) as pool:  # Each record is a request.
                    found = list(pool.map(self._read_shard, numbers.tolist(), offsets_by_shard))
            except InputError as error:  # ArrayRecord fails in the same way during an outage, which a restart cures.
                raise RunError(f"Cloud Storage may be unavailable: run the command again. If not, {error}") from None
        else:
            found = list(map(self._read_shard, numbers.tolist(), offsets_by_shard))
        records = list(itertools.chain.from_iterable(found))
        return [records[place] for place in np.argsort(order)]

    def _read_shard(self, shard: int, offsets: list[int]) -> list[bytes]:
        with self._lock:  # The reader is taken out while it is in use, so that no two threads share one.
            reader = self._readers.pop(shard, None)
        try:
            if reader is None:
                self._check_stamp(shard)
                reader = self._open(shard)
            records = reader.read(offsets) if offsets else []
        except (RuntimeError, IndexError):
            # The library's message has the record's offset, which would say that it was sampled.
            raise self._damaged(shard) from None
        finally:
            self._check_stamp(shard)
        with self._lock:
            self._readers[shard] = reader
            if len(self._readers) > self._most_open:
                self._readers.popitem(last=False)
        return records

    def _check_stamp(self, shard: int) -> None:
        """`cp` writes into the very file that a reader holds open, and may reach the manifest much later."""
        if files.is_remote(self._folder):
            return
        try:
            found = path_of(self._folder, self._name, shard).stat()
        except OSError:
            raise self._damaged(shard) from None
        stamp = found.st_size, found.st_mtime_ns
        if self._stamps.setdefault(shard, stamp) != stamp:
            raise ChangedError(f"{self._folder} is being written to. Run the command again once it is whole.")

    def _open(self, shard: int) -> ArrayRecordReader:
        path, options = path_of(self._folder, self._name, shard), "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(str(path), options, file_reader_buffer_size=2**13)
        expected = min(self._per_shard, self._records - shard * self._per_shard)
        if not reader.ok() or reader.num_records() != expected:
            raise self._damaged(shard)
        return reader

    def _damaged(self, shard: int) -> InputError:
        return InputError(
            f"{path_of(self._folder, self._name, shard)} is missing, unreadable or damaged. Restore it from a copy. "
            "With none, prepare the same inputs in the same way into another folder and, if the two manifests have "
            "one fingerprint, copy that file from there. A begun run needs this folder's own manifest."
        )
