"""Digests of a text's documents and lines, and of its users, which show whether two folders share any."""

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np

FILE_NAME = "passages.bin"
PASSAGE = np.dtype([("digest", "<u8"), ("characters", "<u4"), ("is_document", "?"), ("is_line", "?")])
MOST = 2**21  # A folder keeps those with the smallest digests, so two folders keep the same ones of what they share.
DISTINCTIVE_CHARS = 64  # Unrelated corpora share shorter passages, such as "No known drug allergies."
LEAST_CHARS = 12
# Of the held-out text, in lines that are distinctive and in any lines. Unrelated texts share a letterhead or a quote.
_MOST_IN_DISTINCTIVE_LINES, _MOST_IN_ANY_LINES = 0.02, 0.5
_MOST_OF_THE_PRIVATE_TEXT = 0.2


def plain(text: str) -> str:
    """The same for any line ends, spacing or composition of accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def lines_of(document: str) -> list[str]:
    return [line for line in map(plain, document.splitlines()) if line]


def table(documents: Iterable[str], users: Iterable[tuple[str, int]] = ()) -> np.ndarray:
    """A row for each distinct document and line that is not very short, sorted by digest.

    Each of the `users`, a field's name and a key, gets a row of no characters. Unrelated data sets number their people
    alike, so only those under one name count as the same.
    """
    rows = []
    for document in documents:
        lines = lines_of(document)
        if len(lines) == 1:
            rows.append(_row(lines[0], is_document=True, is_line=True))
        else:
            rows.append(_row(" ".join(lines), is_document=True, is_line=False))
            rows += (_row(line, is_document=False, is_line=True) for line in lines)
    found = np.array(rows, PASSAGE)
    people = np.array([_row(f"\n{name} {key}", is_document=False, is_line=False) for name, key in users], PASSAGE)
    people["characters"] = 0
    return merged(np.concatenate([found[found["characters"] >= LEAST_CHARS], people]))


def users_in(table: np.ndarray) -> np.ndarray:
    return table["digest"][table["characters"] == 0]


def share_a_user(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(len(np.intersect1d(users_in(first), users_in(second), assume_unique=True)))


def merged(rows: np.ndarray) -> np.ndarray:
    """Each passage once, sorted by digest."""
    digests, firsts = np.unique(rows["digest"], return_index=True)
    distinct = rows[firsts]
    for kind in ("is_document", "is_line"):
        distinct[kind] = np.isin(digests, rows["digest"][rows[kind]])
    return distinct[:MOST]


def overlap(heldout: np.ndarray, private: np.ndarray) -> bool:
    """Whether they share a distinctive document, or more lines than unrelated texts do."""
    _, ours, theirs = np.intersect1d(heldout["digest"], private["digest"], assume_unique=True, return_indices=True)
    shared = heldout[ours]
    is_distinctive = shared["characters"] >= DISTINCTIVE_CHARS
    if np.any(is_distinctive & (shared["is_document"] | private["is_document"][theirs])):
        return True
    if len(private) > MOST // 2:  # It may be a sample, in which no larger digest could be found.
        heldout = heldout[heldout["digest"] <= private["digest"][-1]]
    total = _in_lines(heldout)
    return (
        _in_lines(shared[is_distinctive]) > _MOST_IN_DISTINCTIVE_LINES * total
        or _in_lines(shared) > _MOST_IN_ANY_LINES * total
        or _in_lines(shared) > _MOST_OF_THE_PRIVATE_TEXT * _in_lines(private)
    )


def shared_share(first: np.ndarray, second: np.ndarray) -> float:
    """Of the distinctive passages of the smaller text, the share that the other has too, by characters."""
    # A large folder notes only its smallest digests, so larger ones cannot be compared.
    last = min([table["digest"][-1] for table in (first, second) if len(table) > MOST // 2], default=2**64 - 1)
    tables = (
        table[(table["digest"] <= last) & (table["characters"] >= DISTINCTIVE_CHARS)] for table in (first, second)
    )
    smaller, larger = sorted(tables, key=lambda table: table["characters"].sum())
    if not len(smaller):
        return 0.0
    nearest = np.searchsorted(larger["digest"], smaller["digest"]).clip(max=len(larger) - 1)
    is_shared = larger["digest"][nearest] == smaller["digest"]
    return float(smaller["characters"].sum(where=is_shared) / smaller["characters"].sum())


def _in_lines(rows: np.ndarray) -> int:
    return int(rows["characters"].sum(where=rows["is_line"]))


def _row(passage: str, *, is_document: bool, is_line: bool) -> tuple[int, int, bool, bool]:
    digest = hashlib.blake2b(passage.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest), len(passage), is_document, is_line
