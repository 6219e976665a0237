"""Write the runs as a prepared folder: its shards in parallel, and its manifest last. See docs/formats.md."""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vaultgemma.data import passages, sequences, shards
from vaultgemma.data.stages.grouping import Run
from vaultgemma.data.stages.job import Job
from vaultgemma.data.stages.workers import Workers
from vaultgemma.errors import RunError
from vaultgemma.storage import files

_RECORDS_PER_SHARD = 2**18
_TOKENS_AT_A_TIME = 2**20


class _Runs:
    """The runs as one stream of tokens, one of sequences and one of units."""

    def __init__(self, job: Job, runs: list[Run]) -> None:
        self._job = job
        self._offsets = dict(zip(Run._fields, np.cumsum([(0, 0, 0, 0), *runs], axis=0).T, strict=True))
        self.tokens, self.sequences, self.units = (int(self._offsets[kind][-1]) for kind in Run._fields[:3])
        if job.unit == "sequence":
            self.sequences = self.units = -(-self.tokens // job.sequence_length)

    def blocks(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The tokens of those sequences, some at a time, with the place of each one's start and of the last's end."""
        length = self._job.sequence_length
        for first in range(start, stop, step := max(_TOKENS_AT_A_TIME // length, 1)):
            last = min(first + step, stop)
            if self._job.unit == "sequence":
                bounds = np.minimum(np.arange(first, last + 1) * length, self.tokens)
            else:
                bounds = self._bounds("sequences", "tokens", first, last)
            tokens = np.concatenate([part for _, part in self._read("tokens", self._job.dtype, bounds[0], bounds[-1])])
            yield tokens, bounds - bounds[0]

    def spans(self, start: int, stop: int) -> np.ndarray:
        bounds, spans = self._bounds("units", "sequences", start, stop), np.zeros(stop - start, sequences.SPAN)
        spans["first"], spans["count"] = bounds[:-1], np.diff(bounds)
        return spans

    def _bounds(self, kind: str, inner: str, start: int, stop: int) -> np.ndarray:
        """Where each of those items begins among the `inner` ones, and where the last ends."""
        parts = [part + self._offsets[inner][run] for run, part in self._read(kind, "<i8", start, stop + 1)]
        return np.concatenate([*parts, self._offsets[inner][-1:]])[: stop - start + 1]

    def _read(self, kind: str, dtype: str, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        offsets = self._offsets[kind]
        for run in np.flatnonzero((offsets[1:] > start) & (offsets[:-1] < stop)).tolist():
            first, last = max(start, offsets[run]) - offsets[run], min(stop, offsets[run + 1]) - offsets[run]
            yield run, self._job.load(f"run_{kind}", run, dtype, int(first), int(last))


def folder_of(job: Job) -> Path:
    return job.work / "prepared"


def write_all(workers: Workers, runs: list[Run], digests: dict[str, str], not_private: list[str]) -> dict[str, Any]:
    """Fill `folder_of(job)`, and return its manifest."""
    job, per_shard, whole = workers.job, _RECORDS_PER_SHARD, _Runs(workers.job, runs)
    folder_of(job).mkdir(0o700, exist_ok=True)
    counts = {"sequences": whole.sequences, "units": whole.units * (job.unit != "sequence")}
    tasks = [
        (runs, kind, start // per_shard, start, min(start + per_shard, count))
        for kind, count in counts.items()
        for start in range(0, count, per_shard)
    ]
    fingerprint, *_ = workers.run("Writing", write_part, [(runs, "fingerprint", 0, 0, whole.sequences), *tasks])
    job.tokenizer.save_in(folder_of(job))
    manifest = {
        "version": sequences.VERSION,
        "id": secrets.token_hex(16),
        "group_key": secrets.token_hex(32),
        "unit": job.unit,
        "units": whole.units,
        "sequence_length": job.sequence_length,
        "tokenizer": job.tokenizer.identity,
        "dtype": job.dtype,
        "has_prompts": job.reading.has_prompts,
        "sequences": whole.sequences,
        "tokens": whole.tokens,
        "fingerprint": fingerprint,
        **digests,
        "records_per_shard": per_shard,
        "not_private": not_private,
    }
    files.remove(folder_of(job) / sequences.MANIFEST)  # An interrupted job may have come this far.
    files.write_sealed(folder_of(job) / sequences.MANIFEST, manifest)
    return manifest


def write_passages(job: Job, pieces: int) -> None:
    """Of many passages, each piece gives only those whose digests are small enough to be kept."""
    rows = sum(job.path("passages", piece).stat().st_size for piece in range(pieces)) // passages.PASSAGE.itemsize
    last = min(2**64 * passages.MOST // max(rows, 1), 2**64 - 1)
    table = passages.merged(job.between("passages", range(pieces), passages.PASSAGE, 0, last))
    files.write(folder_of(job) / passages.FILE_NAME, table.tobytes(), replace=True)


def write_part(job: Job, _number: int, runs: list[Run], kind: str, shard: int, start: int, stop: int) -> str | None:
    whole = _Runs(job, runs)
    if kind == "fingerprint":
        digest = hashlib.sha256()
        for tokens, bounds in whole.blocks(start, stop):
            digest.update(np.insert(tokens.astype("<u4"), bounds[:-1], np.diff(bounds)).data)
        return digest.hexdigest()
    if kind == "units":
        records = (span.tobytes() for span in whole.spans(start, stop))
    else:
        records = (
            tokens[first:last].tobytes()
            for tokens, bounds in whole.blocks(start, stop)
            for first, last in itertools.pairwise(bounds.tolist())
        )
    partial = files.partial_name(job.record)
    try:
        shards.write_shard(partial, records)
        files.sync(partial)
        partial.replace(shards.path_of(folder_of(job), kind, shard))
    except RuntimeError as error:  # ArrayRecord has no other type.
        raise RunError(f"A shard cannot be written in {job.work}: {error}. Check the free space.") from None
    finally:
        partial.unlink(missing_ok=True)
    return None
