"""Read every source once, into pieces of a few megabytes that the later stages work on in parallel."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vaultgemma.data.sources.reading import records
from vaultgemma.data.sources.record import Broken
from vaultgemma.data.stages.job import Job
from vaultgemma.data.stages.workers import Workers
from vaultgemma.data.tokenizer import PieceTokenizer
from vaultgemma.errors import InputError
from vaultgemma.storage import files

NOBODY = 0  # The key of a record that is too broken to show whose it is. Real keys are odd.
_LEAST_PIECE = 2**21  # Characters.
_MOST_PIECE = 2**27
_PER_DOCUMENT = 256  # What its keys and sketch take, so that a piece of short documents is not too many.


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


def read_all(workers: Workers) -> list[Piece]:
    job = workers.job
    # Later stages read a slice of every piece, so the pieces of a large corpus are larger rather than more.
    limit = min(max(sum(source.size for source in job.sources) // 4096, _LEAST_PIECE), _MOST_PIECE)
    starts, size = [0], 0
    for index, source in enumerate(job.sources):
        if size >= limit or job.input_of[index] != job.input_of[starts[-1]]:
            starts, size = [*starts, index], 0
        size += source.size
    groups = [(first, stop, limit) for first, stop in zip(starts, [*starts[1:], len(job.sources)], strict=True)]
    has_pipe = not all(source.path.is_file() or source.path.is_dir() for source in job.sources)
    found = workers.run("Reading", read_sources, groups, here=has_pipe)  # No other process has its pipes and records.
    return [Piece(*piece) for pieces in found for piece in pieces]


def read_sources(job: Job, number: int, first: int, stop: int, limit: int) -> list[Piece]:
    pieces: list[Piece] = []
    held: list[Document] = []
    characters, in_tokenizer = 0, False

    def store() -> None:
        name = f"{number}-{len(pieces)}"
        files.write(job.path("text", name), json.dumps(held, ensure_ascii=False).encode(), replace=True)
        digests = _digest(each.text for each in held), _digest(fields(job, each)[-1] for each in held)
        pieces.append(Piece(name, job.input_of[first], len(held), characters, in_tokenizer, *digests))

    for index in range(first, stop):
        if isinstance(job.tokenizer, PieceTokenizer) and job.tokenizer.names(job.sources[index].path):
            in_tokenizer = _allowed(job, f"names {job.sources[index]} as its input")
        for document in _documents(job, index):
            if any(map(job.tokenizer.was_trained_on, {document.text, *fields(job, document)})):
                in_tokenizer = _allowed(job, f"was trained on text in {job.sources[index]}")
            held.append(document)
            characters += len(document.text)
            if characters + _PER_DOCUMENT * len(held) >= limit:
                store()
                held, characters = [], 0
    if held:
        store()
    return pieces


def documents_of(job: Job, name: str) -> list[Document]:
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


def _hash(value: Any) -> int:
    """Guarantee: one user has one key in every source. Two who share one are merely protected together."""
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest()) | 1


def _allowed(job: Job, finding: str) -> bool:
    if not (job.allow_private_tokenizer or job.public):
        raise InputError(
            f"The tokenizer {finding}, and its pieces quote that text. Train one on public text, or use --tokenizer "
            "bytes. If this text is public, add --public. With --allow-private-tokenizer, a run that trains on it is "
            "not private."
        )
    return True
