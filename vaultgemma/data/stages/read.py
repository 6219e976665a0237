"""Read every source once, into pieces of a few megabytes that the later stages work on in parallel.

With weights, also choose what share of each input to keep. A mix only leaves out: nothing is ever repeated.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data.provenance import Provenance, ShortLines
from vaultgemma.data.sources.reading import records
from vaultgemma.data.sources.record import Broken
from vaultgemma.data.stages.workers import Job, Workers, partitions
from vaultgemma.data.tokenizer import PieceTokenizer
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
NOBODY = 0  # The key of a record that is too broken to show whose it is. Real keys are odd.
_LEAST_PIECE = 2**21  # Characters.
_MOST_PIECE = 2**27
_PER_DOCUMENT = 256  # What its keys and sketch take, so that a piece of short documents is not too many.
_MEMBER = np.dtype([("key", "<u8"), ("input", "<i8")])


class Document(NamedTuple):
    key: int  # 64 bits that stand for its user, or without users for its place in the inputs.
    text: str
    broken: str | None  # Why it was skipped. It still counts towards the number of units.
    prompt_length: int = 0


class Piece(NamedTuple):
    """Consecutive documents of one input."""

    name: str
    input: int
    documents: int
    characters: int
    in_tokenizer: bool  # The tokenizer was trained on one of them.
    digest: int  # The sum of their hashes, which does not depend on their order or their units.
    unprompted_digest: int  # The same without the prompt field.
    exact_digest: int = 0  # The same with each one's place and owner. If it is unknown, the folder is never reused.


def read_all(workers: Workers) -> list[Piece]:
    job = workers.job
    # Later stages read a slice of every piece, so the pieces of a large corpus are larger rather than more.
    limit = min(max(sum(source.size for source in job.sources) // 4096, _LEAST_PIECE), _MOST_PIECE)
    starts, size = [0], 0  # A task reads from one start to the next: small sources of one input share a task.
    for index, source in enumerate(job.sources):
        if size >= limit or job.input_of[index] != job.input_of[starts[-1]]:
            starts.append(index)
            size = 0
        size += source.size
    groups = [(first, stop, limit) for first, stop in itertools.pairwise([*starts, len(job.sources)])]
    has_pipe = not all(source.path.is_file() or source.path.is_dir() for source in job.sources)
    found = workers.run("Reading", read_sources, groups, here=has_pipe)  # No other process has its pipes and records.
    return [Piece(*piece) for pieces in found for piece in pieces]


def read_sources(job: Job, number: int, first: int, stop: int, limit: int) -> list[Piece]:
    """Store the sources from `first` to before `stop` as pieces of about `limit` characters."""
    pieces: list[Piece] = []
    held: list[Document] = []
    characters, exact, in_tokenizer = 0, 0, False

    def store() -> None:
        name = f"{number}-{len(pieces)}"
        files.write(job.path("text", name), json.dumps(held, ensure_ascii=False).encode(), replace=True)
        digest = _digest(each.text for each in held)
        unprompted = _digest(fields(job, each)[-1] for each in held)
        pieces.append(Piece(name, job.input_of[first], len(held), characters, in_tokenizer, digest, unprompted, exact))

    known = job.tokenizer.provenance if isinstance(job.tokenizer, PieceTokenizer) else Provenance([])
    for index in range(first, stop):
        if isinstance(job.tokenizer, PieceTokenizer) and job.tokenizer.names(job.sources[index].path):
            _check_tokenizer_allowed(job, f"names {job.sources[index]} as its input")
            in_tokenizer = True
        short_lines = ShortLines(known)
        for place, document in enumerate(_documents(job, index)):
            short_lines.add(document.text)
            if any(map(job.tokenizer.was_trained_on, {document.text, *fields(job, document)})):
                _check_tokenizer_allowed(job, f"was trained on text in {job.sources[index]}")
                in_tokenizer = True
            held.append(document)
            characters += len(document.text)
            exact += _exact_hash(index, place, document)
            if characters + _PER_DOCUMENT * len(held) >= limit:
                store()
                held, characters, exact = [], 0, 0
        if short_lines.are_known():
            _check_tokenizer_allowed(job, f"was trained on text in {job.sources[index]}")
            in_tokenizer = True
    if held:
        store()
    return [piece._replace(in_tokenizer=in_tokenizer) for piece in pieces]


def exact_digest(job: Job) -> int:
    """What the pieces' `exact_digest` would add up to. It reads every source, and stores nothing."""
    total = 0
    for index in range(len(job.sources)):
        for place, document in enumerate(_documents(job, index)):
            total += _exact_hash(index, place, document)
    return total


def documents_of(job: Job, name: str) -> list[Document]:
    """Those of the piece with this name."""
    return [Document(*row) for row in json.loads(job.path("text", name).read_bytes())]


def _documents(job: Job, index: int) -> Iterator[Document]:
    for place, record in enumerate(records(job.sources[index], job.reading, only_text=job.only_text)):
        owner = record.user if job.unit == "user" else [index, place]
        key = NOBODY if owner is None else _hash(owner)
        if isinstance(record, Broken):
            yield Document(key, "", record.reason)
        else:
            yield Document(key, record.text, None, record.prompt_length)


def fields(job: Job, document: Document) -> list[str]:
    """The prompt field, if there is one, and the text field, as another command would have read each alone."""
    if not job.reading.prompt_fields:
        return [document.text]
    prompt, text = document.text[: document.prompt_length], document.text[document.prompt_length :]
    return [prompt.removesuffix(job.reading.prompt_end or ""), text]


def _digest(texts: Iterable[str]) -> int:
    return sum(int.from_bytes(hashlib.sha256(text.encode()).digest()) for text in texts if text.strip())


def _exact_hash(source: int, place: int, document: Document) -> int:
    written = f"{source} {place} {document.key} {document.broken} {document.prompt_length} {document.text}"
    return int.from_bytes(hashlib.sha256(written.encode()).digest())


def _hash(value: Any) -> int:
    """Guarantee: one user has one key in every source. Two who share one are merely protected together."""
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest()) | 1


def _check_tokenizer_allowed(job: Job, finding: str) -> None:
    if not (job.allow_private_tokenizer or job.public):
        raise InputError(
            f"The tokenizer {finding}, and its pieces quote that text. Train one on public text, or use --tokenizer "
            "bytes. If this text is public, add --public. With --allow-private-tokenizer, a run that trains on it is "
            "not private."
        )


def wanted_shares(workers: Workers, pieces: list[Piece]) -> list[float]:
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


def kept_shares(job: Job, pieces: list[Piece], wanted: list[float], chosen: list[int]) -> list[float]:
    """The shares that were kept, from each piece's chosen characters or documents."""
    kept = np.bincount([piece.input for piece in pieces], chosen, len(wanted))
    kept = kept / np.maximum(_sizes(job, pieces, len(wanted)), 1)
    if not job.weights:
        return kept.tolist()
    for number in np.flatnonzero(np.abs(kept / wanted - 1) > 0.2):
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
    keys = {document.key for document in documents_of(job, name)} - {NOBODY}
    job.store("members", number, np.array([(key, input_number) for key in sorted(keys)], _MEMBER))


def count_users(job: Job, _number: int, pieces: int, first: int, last: int) -> list[int]:
    members = np.unique(job.between("members", range(pieces), _MEMBER, first, last))
    return np.bincount(members["input"], minlength=len(job.weights or ())).tolist()
