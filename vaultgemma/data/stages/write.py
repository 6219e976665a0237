"""Write the runs as a prepared folder: its shards in parallel, and at last its manifest. See docs/formats.md."""

import dataclasses
import hashlib
import itertools
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data import passages, sequences, shards
from vaultgemma.data.stages import clean, group, padding
from vaultgemma.data.stages.group import Run
from vaultgemma.data.stages.job import Job
from vaultgemma.data.stages.workers import Workers
from vaultgemma.errors import RunError
from vaultgemma.privacy import statement
from vaultgemma.storage import buckets, files

_RECORDS_PER_SHARD = 2**18
_SEQUENCES_PER_DIGEST = 2**22  # One SHA-256 of trillions of tokens would take a single task many hours.
_TOKENS_AT_A_TIME = 2**20


class Stretch(NamedTuple):
    """Consecutive units or sequences or, where sequences pass from one run into the next, tokens."""

    runs: list[tuple[int, int, int]]  # The number of each run, and the first of its items and that after the last.
    first_sequence: int  # Of the first of those runs.


def write_all(workers: Workers, runs: list[Run], cleaned: list[dict[str, Any]], in_tokenizer: bool) -> dict[str, Any]:
    """Write all of `job.result` that holds data, and return the manifest for `seal`."""
    job = workers.job
    if not files.is_remote(job.result):
        job.result.mkdir(0o700, exist_ok=True)
    tokens, count, units, *_ = np.sum(runs, axis=0).tolist()
    if job.packs:
        count = units = -(-tokens // job.sequence_length)
    counted = padding.padded(job.hiding, job.unit, units, has_weights=job.weights is not None)
    tasks = [("digest", 0, stretch) for stretch in _stretches(job, runs, "sequences", _SEQUENCES_PER_DIGEST)]
    for kind in ["sequences"] if job.unit == "sequence" else ["sequences", "units"]:
        tasks += [(kind, *shard) for shard in enumerate(_stretches(job, runs, kind, _RECORDS_PER_SHARD))]
    digests = list(filter(None, workers.run("Writing", write_part, tasks)))
    job.check_held(job.home)
    job.tokenizer.save_in(job.result)
    table = clean.noted_passages(job, cleaned)
    files.write(job.result / passages.FILE_NAME, table.tobytes(), replace=True)
    return {
        "version": sequences.VERSION,
        "id": secrets.token_hex(16),
        "group_key": secrets.token_hex(32),
        "has_account": not job.public,
        "unit": job.unit,
        **counted,
        "sequence_length": job.sequence_length,
        "tokenizer": job.tokenizer.identity,
        "tokenizer_profile": job.tokenizer.profile.digest,
        "dtype": job.dtype,
        "has_prompts": job.has_prompts,
        "has_conversations": job.reading.chat,
        "overflow": job.overflow,
        "sequences": count,
        "tokens": tokens,
        "fingerprint": digests[0] if len(digests) == 1 else hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest(),
        "text_digest": f"{sum(part['digest'] for part in cleaned) % 2**256:064x}",
        "unprompted_digest": f"{sum(part['unprompted_digest'] for part in cleaned) % 2**256:064x}",
        "records_per_shard": _RECORDS_PER_SHARD,
        "split": dataclasses.asdict(job.split) if job.split else None,
        "not_private": [statement.PRIVATE_TOKENIZER] if in_tokenizer else [],
    }


def seal(job: Job, manifest: dict[str, Any]) -> None:
    """In a bucket, this is what makes the folder prepared data. Only on a disk can a resumed job find one there."""
    job.check_held(job.home)
    files.write_sealed(job.result / sequences.MANIFEST, manifest, replace=not files.is_remote(job.result))


def _stretches(job: Job, runs: list[Run], kind: str, length: int) -> Iterator[Stretch]:
    """All the "sequences" or "units", `length` at a time. A task is told only of its own runs."""
    if job.packs:
        kind, length = "tokens", length * job.sequence_length
    offsets = np.cumsum([0, *(getattr(run, kind) for run in runs)])
    first_sequences = np.cumsum([0, *(run.sequences for run in runs)])
    for start in range(0, offsets[-1], length):
        stop = min(start + length, offsets[-1])
        own = []
        for run in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop)):
            first, last = max(start, offsets[run]) - offsets[run], min(stop, offsets[run + 1]) - offsets[run]
            if first < last:
                own.append((run, int(first), int(last)))
        yield Stretch(own, int(first_sequences[own[0][0]]))


def write_part(job: Job, _number: int, kind: str, shard: int, stretch: Stretch) -> str | None:
    """Write one shard of "sequences" or of "units", or return the "digest" of some sequences."""
    if kind == "digest":
        digest = hashlib.sha256()
        for tokens, bounds in _blocks(job, stretch):
            digest.update(np.insert(tokens.astype("<u4"), bounds[:-1], np.diff(bounds)).data)
        return digest.hexdigest()
    records = _unit_records(job, stretch) if kind == "units" else _sequence_records(job, stretch)
    if files.is_remote(job.result):
        _upload_shard(job, kind, shard, records)
    else:
        _write_shard(job, kind, shard, records)
    return None


def _write_shard(job: Job, kind: str, shard: int, records: Iterator[bytes]) -> None:
    job.check_held(job.home)
    partial = files.partial_name(job.result)
    try:
        _write_records(partial, records, str(job.home))
        files.sync(partial)
        partial.replace(shards.path_of(job.result, kind, shard))
        files.sync(job.result)
    finally:
        partial.unlink(missing_ok=True)


def _upload_shard(job: Job, kind: str, shard: int, records: Iterator[bytes]) -> None:
    with tempfile.TemporaryFile() as file:  # It has no name, so a killed worker leaves no tokens on its disk.
        local = f"/dev/fd/{file.fileno()}"
        _write_records(local, records, tempfile.gettempdir())
        file.seek(0)
        job.check_held(job.home)
        buckets.upload(local, shards.path_of(job.result, kind, shard))


def _write_records(path: Any, records: Iterator[bytes], folder: str) -> None:
    try:
        shards.write_shard(path, records)
    except RunError:
        raise
    except RuntimeError as error:  # ArrayRecord has no other type.
        raise RunError(f"A shard cannot be written in {folder}: {error}. Check the free space.") from None


def _sequence_records(job: Job, stretch: Stretch) -> Iterator[bytes]:
    for tokens, bounds in _blocks(job, stretch):
        for first, last in itertools.pairwise(bounds.tolist()):
            yield tokens[first:last].tobytes()


def _unit_records(job: Job, stretch: Stretch) -> Iterator[bytes]:
    """The first sequence of each of those units, and how many it has."""
    before = stretch.first_sequence
    for run, first, last in stretch.runs:
        counts = group.sequences_of_units(job, run)
        spans = np.zeros(len(counts), sequences.SPAN)
        spans["first"], spans["count"] = before + np.cumsum(counts) - counts, counts
        yield from (span.tobytes() for span in spans[first:last])
        before += int(counts.sum())


def _blocks(job: Job, stretch: Stretch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The tokens of those sequences, some at a time, with the place of each one's start and of the last's end."""
    length, rest = job.sequence_length, np.zeros(0, job.dtype)
    step = max(_TOKENS_AT_A_TIME // length, 1)
    for run, first, last in stretch.runs:
        tokens = group.tokens_of(job, run)
        if job.packs:
            tokens = np.concatenate([rest, tokens[first:last]])
            bounds = np.arange(0, len(tokens) + 1, length)
            rest = tokens[bounds[-1] :]
        else:
            bounds = np.cumsum(np.append(0, group.sequence_lengths(job, run)))[first : last + 1]
        for start in range(0, len(bounds) - 1, step):
            some = bounds[start : start + step + 1]
            yield tokens[some[0] : some[-1]], some - some[0]
    if len(rest):
        yield rest, np.array([0, len(rest)])
