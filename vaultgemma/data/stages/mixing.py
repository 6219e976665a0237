"""Mix inputs by weight, by leaving part of each out. Nothing is ever repeated."""

import logging

import numpy as np

from vaultgemma.data.stages import intake
from vaultgemma.data.stages.intake import Piece
from vaultgemma.data.stages.job import Job, partitions
from vaultgemma.data.stages.workers import Workers
from vaultgemma.errors import InputError

_log = logging.getLogger(__name__)
_MEMBER = np.dtype([("key", "<u8"), ("input", "<i8")])


def shares(workers: Workers, pieces: list[Piece]) -> list[float]:
    """How much of each input to keep, for the largest mix that has the weights' proportions.

    Guarantee: unless the sequence is the unit, this counts units and reads no text, so blanking one changes nothing.
    """
    job = workers.job
    if job.weights is None:
        return [1.0]
    if job.unit == "user":
        workers.run("Listing users", list_users, [(piece.name, piece.input) for piece in pieces])
        spans = partitions(sum(piece.documents for piece in pieces))
        counts = workers.run("Counting users", count_users, [(len(pieces), *span) for span in spans])
        sizes = np.sum(counts, axis=0)
    else:
        sizes = _sizes(job, pieces, len(job.weights))
    if not sizes.all():
        raise InputError(f"Input {np.argmin(sizes) + 1} is empty, so no mix has its weight. Leave it out.")
    wanted = np.array(job.weights) / sizes
    return (wanted / wanted.max()).tolist()


def realised(job: Job, pieces: list[Piece], wanted: list[float], chosen: list[int]) -> list[float]:
    """The shares that were kept, from each piece's chosen characters or documents."""
    kept = np.bincount([piece.input for piece in pieces], chosen, len(wanted))
    kept = kept / np.maximum(_sizes(job, pieces, len(wanted)), 1)
    for number in np.flatnonzero(np.abs(kept / wanted - 1) > 0.2) if job.weights else ():
        _log.warning(
            f"The mix keeps {kept[number]:.0%} of input {number + 1}, where its weight asks for {wanted[number]:.0%}, "
            "because it takes whole documents. Split long ones."
        )
    return kept.tolist()


def _sizes(job: Job, pieces: list[Piece], inputs: int) -> np.ndarray:
    amounts = [piece.characters if job.unit == "sequence" else piece.documents for piece in pieces]
    return np.bincount([piece.input for piece in pieces], amounts, inputs)


def is_chosen(key: int, share: float) -> bool:
    """Guarantee: all of a unit's documents in one input are chosen together."""
    return key % 2**32 < share * 2**32  # The high bits decide a unit's partition.


def list_users(job: Job, number: int, name: str, input_number: int) -> None:
    keys = {document.key for document in intake.documents_of(job, name)} - {intake.NOBODY}
    job.store("members", number, np.array([(key, input_number) for key in sorted(keys)], _MEMBER))


def count_users(job: Job, _number: int, pieces: int, first: int, last: int) -> list[int]:
    members = np.unique(job.between("members", range(pieces), _MEMBER, first, last))
    return np.bincount(members["input"], minlength=len(job.weights or ())).tolist()
