"""Read every source once, into pieces of a few megabytes that the later stages work on in parallel.

With weights, also choose what share of each input to keep. A mix only leaves out: nothing is ever repeated.
"""

import hashlib
import itertools
import json
import logging
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data.provenance import Provenance, ShortLines
from vaultgemma.data.sources import reading
from vaultgemma.data.sources.record import Broken
from vaultgemma.data.stages import examples, padding
from vaultgemma.data.stages.job import Job
from vaultgemma.data.stages.shuffle import Scattered, Shuffle, Slice
from vaultgemma.data.stages.workers import Workers
from vaultgemma.data.tokenizer import PieceTokenizer
from vaultgemma.errors import InputError, for_caller
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
NOBODY = 0  # The key of a record that is too broken to show whose it is. Real keys are odd.
_LEAST_PIECE = 2**21  # Characters.
_MOST_PIECE = 2**27
_PIECES_PER_PART = 8  # Of a large file, which is opened again for each part.
_PER_DOCUMENT = 256  # What its keys and sketch take, so that a piece of short documents is not too many.
_PER_ID = 4  # Characters.
_MEMBER = np.dtype([("key", "<u8"), ("input", "<i8")])
_ROUGH_WEIGHTS = (
    "An input is so small that the noise which hides its size moves its share by over a fifth. For closer shares, "
    "prepare again with a larger --count-epsilon, or with --public-count."
)

_Part = tuple[int, range | None]  # The number of a source, and some of its records or all.


class Document(NamedTuple):
    key: int  # 64 bits that stand for its user, or without users for its place in the inputs.
    source: int
    place: int  # Among the source's records.
    text: str  # Of a conversation, its messages as JSON.
    broken: str | None = None  # Why it was skipped. It still counts towards the number of units.
    prompt_length: int = 0
    ids: Any = None  # An array in place of the text, if it came tokenized.

    @property
    def characters(self) -> int:
        return len(self.text) if self.ids is None else _PER_ID * len(self.ids)


class Piece(NamedTuple):
    """Consecutive documents of one input."""

    name: str
    input: int
    documents: int
    characters: int
    in_tokenizer: bool  # The tokenizer names their file, or knows its short lines.


def read_all(workers: Workers) -> list[Piece]:
    has_pipe = any(source.is_pipe for source in workers.job.sources)  # No other process has its pipes and records.
    found = workers.run("Reading", read_parts, _tasks(workers.job), here=has_pipe)
    return [Piece(*piece) for pieces in found for piece in pieces]


def task_bytes(job: Job) -> int:
    """About how much a task of a shuffle holds. It takes no more memory than one that cleans a piece."""
    return 2 * _piece_size(job)


def _piece_size(job: Job) -> int:
    """A piece is a few files and requests, so those of a large corpus are larger rather than more."""
    return min(max(sum(source.size for source in job.sources) // 4096, _LEAST_PIECE), _MOST_PIECE)


def _tasks(job: Job) -> list[tuple[list[_Part], int]]:
    """The parts that each task reads, and the size of a piece. Small sources of one input share a task."""
    limit = _piece_size(job)
    spans = files.read_each(
        lambda index: reading.spans(job.sources[index], job.readings[index], limit * _PIECES_PER_PART),
        [index for index, source in enumerate(job.sources) if source.size > limit or source.format == "tfds"],
    )
    tasks: list[list[_Part]] = []
    size = limit
    for index, source in enumerate(job.sources):
        if own := spans.get(index):
            tasks += ([(index, span)] for span in own)
            size = limit
            continue
        if size >= limit or job.input_of[index] != job.input_of[index - 1]:
            tasks.append([])
            size = 0
        tasks[-1].append((index, None))
        size += source.size
    return [(parts, limit) for parts in tasks]


def read_parts(job: Job, number: int, parts: list[_Part], limit: int) -> list[Piece]:
    """Store these parts as pieces of about `limit` characters."""
    pieces: list[Piece] = []
    held: list[Document] = []
    characters, in_tokenizer = 0, False

    def store() -> None:
        name = f"{number}-{len(pieces)}"
        _store(job, name, held)
        pieces.append(Piece(name, job.input_of[parts[0][0]], len(held), characters, in_tokenizer))

    known = job.tokenizer.provenance if isinstance(job.tokenizer, PieceTokenizer) else Provenance([])
    for index, span in parts:
        if isinstance(job.tokenizer, PieceTokenizer) and job.tokenizer.names(job.sources[index].path):
            check_tokenizer_allowed(job, f"names {job.sources[index]} as its input")
            in_tokenizer = True
        short_lines = ShortLines(known)
        for document in _documents(job, index, span):
            if short_lines.wants_more:
                short_lines.add(text_of(job, document))
            held.append(document)
            characters += document.characters
            if characters + _PER_DOCUMENT * len(held) >= limit:
                store()
                held, characters = [], 0
        if short_lines.are_known():
            check_tokenizer_allowed(job, f"was trained on text in {job.sources[index]}")
            in_tokenizer = True
    if held:
        store()
    return [piece._replace(in_tokenizer=in_tokenizer) for piece in pieces]


def _store(job: Job, name: str, documents: list[Document]) -> None:
    """The documents as JSON, with the length of their ids in place of those, which follow the one line break."""
    rows = [(*document[:-1], None if document.ids is None else len(document.ids)) for document in documents]
    ids = [document.ids.astype("<i4").tobytes() for document in documents if document.ids is not None]
    content = b"".join([json.dumps(rows, ensure_ascii=False).encode(), b"\n", *ids])
    job.store("text", name, np.frombuffer(content, np.uint8))


def documents_of(job: Job, name: str) -> list[Document]:
    """Those of the piece with this name."""
    rows, _, rest = job.load("text", name, np.uint8).tobytes().partition(b"\n")
    documents, ids, start = [], np.frombuffer(rest, "<i4"), 0
    for row in json.loads(rows):
        if (length := row[-1]) is not None:
            row[-1] = ids[start : start + length]
            start += length
        documents.append(Document(*row))
    return documents


def _documents(job: Job, index: int, span: range | None) -> Iterator[Document]:
    source, config = job.sources[index], job.readings[index]
    records = reading.records(source, config, only_text=job.only_text, span=span, vocabulary=job.tokenizer)
    for place, record in enumerate(records, span.start if span else 0):
        owner = record.user if job.unit == "user" else [index, place]
        key = NOBODY if owner is None else _hash(owner)
        if isinstance(record, Broken):
            yield Document(key, index, place, "", record.reason)
        else:
            yield Document(key, index, place, record.text, None, record.prompt_length, record.ids)


def text_of(job: Job, document: Document) -> str:
    """Its text, or what its ids spell. An end token among them, as in a packed row, is read as a line break."""
    if job.reading.chat:
        return "\n".join(examples.texts_of(document.text))
    if document.ids is None:
        return document.text
    ids = document.ids.tolist()
    ends = [-1, *np.flatnonzero(document.ids == job.tokenizer.eos_id).tolist(), len(ids)]
    return "\n".join(job.tokenizer.decode(ids[end + 1 : next_end]) for end, next_end in itertools.pairwise(ends))


def exact_digest(workers: Workers) -> int:
    """The sum of every document's `exact_hash`. It reads every source, and stores nothing."""
    has_pipe = any(source.is_pipe for source in workers.job.sources)
    return sum(workers.run("Comparing", sum_hashes, _tasks(workers.job), here=has_pipe, keep=False))


def sum_hashes(job: Job, _number: int, parts: list[_Part], _limit: int) -> int:
    return sum(exact_hash(document) for part in parts for document in _documents(job, *part))


def exact_hash(document: Document) -> int:
    """Of all that was read of it, and of its place and its owner."""
    key, source, place, text, broken, prompt_length, ids = document
    digest = hashlib.sha256(f"{source} {place} {key} {broken} {prompt_length} {text}".encode())
    if ids is not None:
        digest.update(b"\xff" + ids.astype("<i4").tobytes())  # No text has that byte.
    return int.from_bytes(digest.digest())


def _hash(value: Any) -> int:
    """Guarantee: one user has one key in every source. Two who share one are merely protected together."""
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest()) | 1


def check_tokenizer_allowed(job: Job, finding: str) -> None:
    if not (job.allow_private_tokenizer or job.public):
        raise InputError(
            f"The tokenizer {finding}, and its pieces quote that text. Train one on public text, or use --tokenizer "
            "bytes. If this text is public, add --public. With --allow-private-tokenizer, a run that trains on it is "
            "not private."
        )


def wanted_shares(workers: Workers, pieces: list[Piece]) -> tuple[list[float], str]:
    """How much of each input to keep, for the largest mix that has the weights' proportions, and the coins' key.

    Guarantee: unless the sequence is the unit, this counts units and reads no text, so blanking one changes nothing.
    Where their number is hidden, removing one changes only a noisy size, which is paid for.
    """
    job = workers.job
    if job.weights is None:
        return [1.0], ""
    sizes = in_all = _sizes(job, pieces, len(job.weights))
    if job.unit == "user" or job.hiding:
        members = Shuffle.by_hash("members", _MEMBER, sum(piece.documents for piece in pieces), task_bytes(job))
        listed = workers.run("Listing units", list_units, [(members, piece.name, piece.input) for piece in pieces])
        parts = members.finish(workers, "Listing units", listed)
        sizes = np.sum(workers.run("Counting units", count_units, [(members, part) for part in parts]), axis=0)
        job.discard(members.kind)
    if not (present := in_all if job.hiding else sizes).all():
        raise InputError(f"Input {np.argmin(present) + 1} is empty, so no mix has its weight. Leave it out.")
    coins = ""
    if job.hiding:  # As a task, whose result is kept: a resumed job must not draw again.
        ((noisy, coins),) = workers.run("Weighing", draw_secrets, [(job.hiding, sizes.tolist())], here=True)
        if np.any(np.abs(np.array(noisy) - sizes) > 0.2 * sizes):
            _log.warning(for_caller(_ROUGH_WEIGHTS))
        sizes = np.array(noisy)
    wanted = np.array(job.weights) / sizes
    return (wanted / wanted.max()).tolist(), coins


def draw_secrets(job: Job, _number: int, hiding: padding.Hiding, sizes: list[int]) -> tuple[list[float], str]:
    return padding.noisy_sizes(hiding, job.unit, sizes), secrets.token_hex(32)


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


def is_chosen(key: int, share: float, coins: str) -> bool:
    """Guarantee: all of a unit's documents in one input are chosen together. With `coins`, nobody can tell whose."""
    if coins:
        key = int.from_bytes(hashlib.blake2b(key.to_bytes(8), key=bytes.fromhex(coins), digest_size=8).digest())
    return key % 2**32 < share * 2**32  # The high bits decide a unit's partition.


def list_units(job: Job, number: int, members: Shuffle, name: str, input_number: int) -> Scattered:
    keys = {document.key for document in documents_of(job, name)} - {NOBODY}
    if job.hiding and job.split:  # The other part's units have paid nothing for this part's noisy sizes.
        keys = {key for key in keys if job.split.takes(job.unit, key, "")}
    return members.scatter(job, number, np.array([(key, input_number) for key in sorted(keys)], _MEMBER))


def count_units(job: Job, _number: int, members: Shuffle, part: list[Slice]) -> list[int]:
    return np.bincount(np.unique(members.gather(job, part))["input"], minlength=len(job.weights or ())).tolist()
