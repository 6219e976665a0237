"""Put the kept tokens in their final order, as runs that follow one another, and cut each unit into sequences."""

from typing import NamedTuple

import numpy as np

from vaultgemma.data.stages import deduplicate
from vaultgemma.data.stages.clean import DOCUMENT
from vaultgemma.data.stages.workers import Job, Workers, partitions

_TOKENS_PER_ROW = 64  # A run of users holds a partition's worth of rows, or this many times as many tokens.


class Run(NamedTuple):
    """Where the sequence is the unit, a run has only tokens: sequences pass from one run into the next."""

    tokens: int
    sequences: int
    units: int
    empty_units: int


def group_all(workers: Workers, pieces: int, documents: int, tokens: int) -> list[Run]:
    if workers.job.unit == "user":
        spans = partitions(max(documents, tokens // _TOKENS_PER_ROW))
        runs = workers.run("Grouping by user", group_users, [(pieces, *span) for span in spans])
    else:
        runs = workers.run("Packing", group_piece, [()] * pieces)
    return [Run(*run) for run in runs]


def group_piece(job: Job, number: int) -> Run:
    documents = job.load("documents", number, DOCUMENT)
    return _store_run(job, number, documents, np.arange(len(documents)))


def group_users(job: Job, number: int, pieces: int, first: int, last: int) -> Run:
    """Guarantee: a user's documents, from every source and piece, become one unit."""
    documents = job.between("documents", range(pieces), DOCUMENT, first, last)
    documents = documents[np.lexsort((documents["id"], documents["key"]))]
    return _store_run(job, number, documents, np.unique(documents["key"], return_inverse=True)[1])


def _store_run(job: Job, number: int, documents: np.ndarray, owners: np.ndarray) -> Run:
    """Store the documents' tokens in this order, without duplicates. `owners` numbers each one's unit, from 0 up.

    Guarantee: no sequence holds tokens of two owners, and an owner with no tokens is still a unit.
    """
    pieces, lengths = documents["id"] >> 32, documents["tokens"].copy()
    for piece in np.unique(pieces).tolist():
        rows = np.flatnonzero(pieces == piece)
        lengths[rows[np.isin(documents["id"][rows], deduplicate.copies_in(job, piece))]] = 0
    tokens, places = np.zeros(lengths.sum(), job.dtype), np.cumsum(lengths) - lengths
    for piece in np.unique(pieces).tolist():
        source, rows = np.asarray(job.mapped("tokens", piece, job.dtype)), pieces == piece
        for place, start, length in zip(places[rows], documents["start"][rows], lengths[rows], strict=True):
            tokens[place : place + length] = source[start : start + length]
    job.store("run_tokens", number, tokens)
    if job.unit == "sequence":
        return Run(len(tokens), 0, 0, 0)

    # For each unit: its tokens, its sequences, and the number of its first sequence.
    owned = np.bincount(owners, lengths).astype(np.int64)
    counts = -(-owned // job.sequence_length)
    firsts = np.cumsum(counts) - counts
    # For each sequence: its place within its unit, and its first token.
    within = np.arange(counts.sum()) - np.repeat(firsts, counts)
    starts = np.repeat(np.cumsum(owned) - owned, counts) + within * job.sequence_length
    job.store("run_units", number, firsts)
    job.store("run_sequences", number, starts)
    return Run(len(tokens), int(counts.sum()), len(counts), int(np.sum(counts == 0)))
