"""Put the kept tokens in their final order, as runs that follow one another, and cut each unit into sequences."""

from typing import NamedTuple

import numpy as np

from vaultgemma.data.stages import deduplicate, examples
from vaultgemma.data.stages.clean import DOCUMENT
from vaultgemma.data.stages.job import Job
from vaultgemma.data.stages.shuffle import Scattered, Shuffle, Slice
from vaultgemma.data.stages.workers import Workers

_TOKENS_PER_ROW = 32  # A shuffle moves rows of one size, so a user's documents travel in rows of so many tokens.


class Run(NamedTuple):
    """Where the job packs, a run has only tokens: sequences pass from one run into the next."""

    tokens: int
    sequences: int
    units: int
    empty_units: int
    truncated: int = 0


def group_all(workers: Workers, have_copies: list[bool], documents: int, tokens: int, task_bytes: int) -> list[Run]:
    job = workers.job
    if job.unit == "user":
        row = np.dtype([("key", "<u8"), ("count", job.dtype), ("tokens", job.dtype, (_TOKENS_PER_ROW,))])
        users = Shuffle.by_hash("users", row, documents + tokens // _TOKENS_PER_ROW, task_bytes)
        scattered = workers.run("Grouping by user", send_to_users, [(users, has) for has in have_copies])
        job.discard("tokens", "documents", "copies")
        parts = users.finish(workers, "Grouping by user", scattered)
        runs = workers.run("Packing", group_users, [(users, part) for part in parts])
        job.discard(users.kind)
    else:
        runs = workers.run("Packing", group_piece, [(has,) for has in have_copies])
        job.discard("tokens", "documents", "copies")
    return [Run(*run) for run in runs]


def group_piece(job: Job, number: int, has_copies: bool) -> Run:
    _, lengths, tokens = _kept(job, number, has_copies)
    return _store_run(job, number, tokens, lengths)


def send_to_users(job: Job, number: int, users: Shuffle, has_copies: bool) -> Scattered:
    """Guarantee: a document with no tokens still has a row, so that its user is still a unit."""
    keys, lengths, tokens = _kept(job, number, has_copies)
    counts = np.maximum(-(-lengths // _TOKENS_PER_ROW), 1)
    rows = np.zeros(counts.sum(), users.dtype)
    rows["key"], rows["count"] = np.repeat(keys, counts), _cut(lengths, counts, _TOKENS_PER_ROW)
    rows["tokens"][_filled(rows)] = tokens
    return users.scatter(job, number, rows)


def group_users(job: Job, number: int, users: Shuffle, part: list[Slice]) -> Run:
    """Guarantee: a user's documents, from every source and piece, become one unit."""
    rows = users.gather(job, part)
    rows = rows.take(np.argsort(rows["key"], kind="stable"))  # Each user's stay in the order of the inputs.
    owned = np.bincount(np.unique(rows["key"], return_inverse=True)[1], rows["count"]).astype(np.int64)
    return _store_run(job, number, rows["tokens"][_filled(rows)], owned)


def tokens_of(job: Job, run: int) -> np.ndarray:
    return job.load("run_tokens", run, job.dtype)


def sequences_of_units(job: Job, run: int) -> np.ndarray:
    """How many each of the run's units has."""
    if job.overflow:
        return job.load("run_counts", run, "<i8")
    return -(-job.load("run_units", run, "<i8") // job.sequence_length)


def sequence_lengths(job: Job, run: int) -> np.ndarray:
    """Guarantee: no sequence holds tokens of two units."""
    if job.overflow:
        return job.load("run_lengths", run, "<i8")
    owned = job.load("run_units", run, "<i8")
    return _cut(owned, -(-owned // job.sequence_length), job.sequence_length)


def _kept(job: Job, piece: int, has_copies: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each document's key and number of tokens, and those tokens. A duplicate has none."""
    documents, tokens = job.load("documents", piece, DOCUMENT), job.load("tokens", piece, job.dtype)
    if not has_copies:
        return documents["key"], documents["tokens"], tokens
    is_kept = np.ones(len(documents), bool)
    is_kept[deduplicate.copies_in(job, piece)] = False
    return documents["key"], np.where(is_kept, documents["tokens"], 0), tokens[np.repeat(is_kept, documents["tokens"])]


def _store_run(job: Job, number: int, tokens: np.ndarray, owned: np.ndarray) -> Run:
    """`owned` says how many of the tokens each unit has, in order. One with none is still a unit."""
    if job.overflow:
        return _store_examples(job, number, tokens, owned)
    job.store("run_tokens", number, tokens)
    if job.unit == "sequence":
        return Run(len(tokens), 0, 0, 0)
    job.store("run_units", number, owned.astype("<i8"))
    return Run(len(tokens), int(np.sum(-(-owned // job.sequence_length))), len(owned), int(np.sum(owned == 0)))


def _store_examples(job: Job, number: int, tokens: np.ndarray, owned: np.ndarray) -> Run:
    """Guarantee: each example is one sequence, and a unit has its own examples and no others."""
    tokens, ends, truncated = examples.separated(tokens)
    job.store("run_tokens", number, tokens)
    job.store("run_lengths", number, (np.diff(ends, prepend=0) - 1).astype("<i8"))
    if job.unit == "sequence":
        return Run(len(tokens), len(ends), len(ends), 0, truncated)
    counts = np.diff(ends.searchsorted(np.cumsum(owned), "right"), prepend=0)
    job.store("run_counts", number, counts.astype("<i8"))
    return Run(len(tokens), len(ends), len(owned), int(np.sum(counts == 0)), truncated)


def _cut(totals: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """Each total as its count of lengths, of which all but the last are `most`."""
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.minimum(np.repeat(totals, counts) - within * most, most)


def _filled(rows: np.ndarray) -> np.ndarray:
    return np.arange(_TOKENS_PER_ROW, dtype=rows["count"].dtype) < rows["count"][:, None]
