"""Prepared data that its owner has declared public, and the checks that held-out data must pass."""

import contextlib
from pathlib import Path

import numpy as np

from vaultgemma.data import passages
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_NAME = "public.json"
_VERSION = 1
_MOST_TOKENS_DECODED = 2**22


def declare(folder: str | Path) -> None:
    """Record in a prepared folder that its text needs no protection. Deleting its public.json withdraws that."""
    data = Sequences(folder)
    if not is_declared(data):
        files.remove(data.folder / _NAME)  # It would be another folder's.
        with contextlib.suppress(FileExistsError):
            files.write_sealed(data.folder / _NAME, {"version": _VERSION, "data_id": data.id})


def is_declared(data: Sequences) -> bool:
    """A declaration is about one preparation, and not about whatever is copied into its folder."""
    try:
        return bool(files.read_sealed(data.folder / _NAME, _VERSION).get("data_id") == data.id)
    except files.DamagedError:
        return False


def check_declared(key: str, data: Sequences, reason: str) -> None:
    if not is_declared(data):
        raise InputError(
            f"{key} ({data.folder}) is not declared public, and {reason}. If nothing in its text needs protection, "
            f"prepare it with --public, or run: vaultgemma declare-public {data.folder}"
        )


def check_heldout(heldout: Sequences) -> None:
    check_declared("data.heldout", heldout, "its loss is released without noise")


def shares_text(heldout: Sequences, private: Sequences) -> bool:
    """Whether the two were prepared from the same documents, or share a distinctive document or many lines."""
    return heldout.has_text_of(private) or passages.overlap(_passages(heldout), _passages(private))


def _passages(data: Sequences) -> np.ndarray:
    """As `prepare` noted them or, in a folder without that note, as its first tokens spell them."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return np.frombuffer((data.folder / passages.FILE_NAME).read_bytes(), passages.PASSAGE)
    first = data.read(np.arange(min(len(data), _MOST_TOKENS_DECODED // data.sequence_length)))
    tokens = first.tokens[~first.is_padding]
    documents = np.split(tokens, np.flatnonzero(tokens == data.tokenizer.eos_id) + 1)
    return passages.table(data.tokenizer.decode(document[:-1].tolist()) for document in documents)
