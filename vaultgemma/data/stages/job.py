"""What every worker knows about a preparation, and the work folder through which its stages talk."""

import bisect
import contextlib
import dataclasses
import functools
import json
import logging
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vaultgemma.data.filters.chain import Filters
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
_LAYOUT = 4  # Raise it when a stage's files or a filter's verdicts change, so that older work is done again.
_ROWS_PER_PARTITION = 2**18
_MOST_ROWS_PER_PARTITION = 2**24
_MANY_PARTITIONS = 256  # Each reads a slice of every piece's table, so past this they grow larger rather than more.


@dataclass(frozen=True, kw_only=True)
class Job:
    work: Path
    sources: tuple[Source, ...]
    input_of: tuple[int, ...]  # For each source, the number of the input that named it; without weights, 0.
    weights: tuple[float, ...] | None
    reading: ReadConfig
    filters: FilterConfig
    benchmarks: tuple[Path, ...]
    tokenizer: Tokenizer
    allow_private_tokenizer: bool
    public: bool
    unit: str
    only_text: bool  # No unit was chosen, so a record with other fields is refused.
    sequence_length: int

    @functools.cached_property
    def chain(self) -> Filters:
        return Filters(self.filters, self.benchmarks)

    @property
    def dtype(self) -> str:
        if self.reading.has_prompts:
            return "<i4"
        return "<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4"

    @property
    def record(self) -> Path:
        return self.work / "job.json"

    def __getstate__(self) -> dict[str, Any]:
        """Each worker builds its own chain, which may hold a model."""
        return {name: value for name, value in vars(self).items() if name != "chain"}

    def path(self, kind: str, name: int | str) -> Path:
        return self.work / kind / str(name)

    def store(self, kind: str, name: int | str, array: np.ndarray) -> None:
        files.write(self.path(kind, name), array.tobytes(), replace=True)

    def load(self, kind: str, name: int | str, dtype: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
        count = -1 if stop is None else stop - start
        return np.fromfile(self.path(kind, name), dtype, count, offset=start * np.dtype(dtype).itemsize)

    def mapped(self, kind: str, name: int | str, dtype: Any) -> np.ndarray:
        """For reading a few scattered rows."""
        path = self.path(kind, name)
        return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)

    def between(self, kind: str, names: range, dtype: np.dtype, first: int, last: int) -> np.ndarray:
        """From tables that are sorted by their first field, the rows in which it is from `first` to `last`."""
        parts = [np.zeros(0, dtype)]
        for name in names:
            column = self.mapped(kind, name, dtype)[(dtype.names or ())[0]]
            # np.searchsorted would first copy the whole column.
            start, stop = bisect.bisect_left(column, first, key=int), bisect.bisect_right(column, last, key=int)
            parts.append(self.load(kind, name, dtype, start, stop))
        return np.concatenate(parts)


def partitions(rows: int) -> list[tuple[int, int]]:
    """The first and last of the 64-bit hashes in each partition, so that a task holds few rows at a time."""
    count = max(min(rows // _ROWS_PER_PARTITION + 1, _MANY_PARTITIONS), rows // _MOST_ROWS_PER_PARTITION)
    return [(part * 2**64 // count, (part + 1) * 2**64 // count - 1) for part in range(count)]


@contextlib.contextmanager
def working(job: Job, result: Path, out: Path) -> Iterator[None]:
    """Hold the work folder, and at the end move `result` out of it. Only bad input to a fresh job discards the work."""
    files.make_folder(job.work.parent)
    job.work.mkdir(0o700, exist_ok=True)
    with files.claimed(job.work, "Another job is preparing the same folder. Stop it, or change --out."):
        wanted = _identity(job)
        resumed = job.record.exists() and job.record.read_bytes() == wanted
        if resumed:
            _log.info("Resuming from the work in %s.", job.work)
        else:
            if job.record.exists():
                _log.info("Starting again: the work in %s is of other inputs, settings or release.", job.work)
            files.remove(job.record)
            for stale in job.work.iterdir():
                files.remove(stale)
            files.write(job.work / ".gitignore", b"*\n", replace=True)
            files.write(job.record, wanted, replace=True)
        try:
            yield
        except BaseException as error:
            if isinstance(error, InputError) and not resumed:
                files.remove(job.record)
                shutil.rmtree(job.work, ignore_errors=True)
            else:
                _log.warning("%s holds unredacted text. Run the same command to resume, or delete it.", job.work)
            raise
        files.remove(job.record)  # First, or a later job could take the marks of finished tasks for their shards.
        result.rename(out)
        files.remove(job.work)


def _identity(job: Job) -> bytes:
    """All that the result depends on."""
    lists = [*job.benchmarks, *([Path(job.filters.unsafe_words)] if job.filters.unsafe_words else [])]
    hook = sys.modules.get((job.filters.classifier or "").partition(":")[0])
    names_model = job.filters.names_model if job.filters.names else None
    lists += [Path(name) for name in (getattr(hook, "__file__", None), names_model) if name and Path(name).exists()]
    identity = vars(job) | {
        "layout": _LAYOUT,
        "sources": [source.stamp for source in job.sources],
        "reading": dataclasses.asdict(job.reading),
        "filters": dataclasses.asdict(job.filters),
        "tokenizer": job.tokenizer.identity,
        "chain": [[path, path.stat().st_mtime_ns] for top in lists for path in [top, *sorted(top.rglob("*"))]],
    }
    return json.dumps(identity, default=str, sort_keys=True).encode()
