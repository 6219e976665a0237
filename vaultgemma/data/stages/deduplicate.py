"""Find the documents that repeat an earlier one, a partition of their keys at a time.

Guarantee: unless the sequence is the unit, a document is compared only with those of its own unit.
"""

import numpy as np

from vaultgemma.data.filters import duplicates
from vaultgemma.data.stages.workers import Job, Workers, partitions

REASONS = ("exact_duplicate", "near_duplicate")
_EXACT, _NEAR = range(len(REASONS))
# `scope` is the user within whom documents are compared, or 0 for all.
_KEY = np.dtype([("key", "<u8"), ("scope", "<u8"), ("id", "<i8")])
_MARK = np.dtype([("exact", "<u8", 2), ("sketch", "u1", duplicates.SKETCH_BYTES)])
_COPY = np.dtype([("id", "<i8"), ("reason", "<i8")])
_PAIRS_AT_A_TIME = 2**14


class Marks:
    """The keys and sketches of one piece."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._wanted = job.unit != "document" and (job.filters.exact_duplicates or job.filters.near_duplicates)
        self._rows: list[tuple[int, int, int]] = []
        self._marks = bytearray()

    def add(self, identity: int, key: int, text: str, prompt_length: int) -> None:
        if self._wanted:
            self._rows.append((0, key if self._job.unit == "user" else 0, identity))
            self._marks += duplicates.exact_key(text)
            if self._job.filters.near_duplicates:
                self._marks += duplicates.sketch_after(text[:prompt_length], text[prompt_length:]).tobytes()
            else:
                self._marks += bytes(duplicates.SKETCH_BYTES)

    def store(self, number: int, documents: int) -> int:
        """Returns the number of keys."""
        if not self._wanted:
            return 0
        rows, marks = np.array(self._rows, _KEY), np.frombuffer(self._marks, _MARK)
        keys = marks["exact"][:, :1]
        if self._job.filters.near_duplicates:
            keys = np.hstack([keys, duplicates.band_keys(marks["sketch"])])
        table = np.repeat(rows, keys.shape[1])
        table["key"] = keys.ravel() ^ table["scope"]  # Or a text that many users share would fill one partition.
        by_place = np.zeros(documents, _MARK)
        by_place[rows["id"] % 2**32] = marks
        self._job.store("keys", number, table[np.argsort(table["key"])])
        self._job.store("marks", number, by_place)
        return len(table)


def find_all(workers: Workers, pieces: int, keys: int) -> list[dict[str, int]]:
    """Each piece's count of duplicates, by reason. `copies_in` then gives their ids."""
    if not keys:
        return []
    spans = partitions(keys)
    workers.run("Finding duplicates", find_copies, [(pieces, *span) for span in spans])
    return workers.run("Dropping duplicates", drop_copies, [(len(spans),)] * pieces)


def find_copies(job: Job, number: int, pieces: int, first: int, last: int) -> None:
    """List the documents that share a key from `first` to `last` with an earlier one, and are copies of it."""
    table = job.between("keys", range(pieces), _KEY, first, last)
    table = table[np.lexsort((table["id"], table["scope"], table["key"]))]
    leads = np.ones(len(table), bool)  # Whether a row is the first with its key and scope.
    leads[1:] = (table["key"][1:] != table["key"][:-1]) | (table["scope"][1:] != table["scope"][:-1])
    earliest = table["id"][np.flatnonzero(leads)[np.cumsum(leads) - 1]]
    pairs = np.unique(np.column_stack([table["id"], earliest])[table["id"] != earliest], axis=0)
    found = [np.zeros(0, _COPY)]
    for start in range(0, len(pairs), _PAIRS_AT_A_TIME):
        later_ids, earlier_ids = pairs[start : start + _PAIRS_AT_A_TIME].T
        later, earlier = _marks_of(job, later_ids), _marks_of(job, earlier_ids)
        exact = (later["exact"] == earlier["exact"]).all(axis=1) & bool(job.filters.exact_duplicates)
        near = duplicates.are_near(later["sketch"], earlier["sketch"], job.filters) & bool(job.filters.near_duplicates)
        copies = np.zeros(len(later), _COPY)
        copies["id"], copies["reason"] = later_ids, np.where(exact, _EXACT, _NEAR)
        found.append(copies[exact | near])
    job.store("copies", number, np.concatenate(found))


def drop_copies(job: Job, number: int, tables: int) -> dict[str, int]:
    """List a piece's duplicates for `copies_in`, and count them. One that is both exact and near is exact."""
    first_id = number << 32
    copies = np.sort(job.between("copies", range(tables), _COPY, first_id, first_id + 2**32 - 1))
    ids, firsts = np.unique(copies["id"], return_index=True)
    job.store("dropped", number, ids)
    return dict(zip(REASONS, np.bincount(copies["reason"][firsts], minlength=2).tolist(), strict=True))


def copies_in(job: Job, piece: int) -> np.ndarray:
    """The ids of the piece's documents that are dropped as duplicates."""
    return job.load("dropped", piece, "<i8") if job.path("dropped", piece).exists() else np.zeros(0, np.int64)


def _marks_of(job: Job, ids: np.ndarray) -> np.ndarray:
    marks, (pieces, places) = np.zeros(len(ids), _MARK), np.divmod(ids, 2**32)
    for piece in np.unique(pieces).tolist():
        marks[pieces == piece] = job.mapped("marks", piece, _MARK)[places[pieces == piece]]
    return marks
