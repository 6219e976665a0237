"""Filter, redact and tokenize one piece, and note what deduplication and grouping need of each document."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from vaultgemma.data import passages
from vaultgemma.data.stages import deduplicate, read
from vaultgemma.data.stages.workers import Job

# A document's id is its piece's number times 2**32, plus its place in that piece.
DOCUMENT = np.dtype([("key", "<u8"), ("id", "<i8"), ("start", "<i8"), ("tokens", "<i8")])
NO_PROMPT_END = "no_prompt_end"


def clean(job: Job, number: int, name: str, share: float) -> dict[str, Any]:
    """Store the tokens of the piece `name`, of which mixing keeps `share`, and return its counts.

    Guarantee: a document that a filter drops keeps its row, with no tokens, so that its unit is still counted.
    """
    documents = read.documents_of(job, name)
    job.store("passages", number, passages.table(_texts(job, documents)))

    dropped: collections.Counter[str] = collections.Counter()
    redactions: collections.Counter[str] = collections.Counter()
    rows: list[tuple[int, int, int, int]] = []
    encoded, marks = [np.zeros(0, job.dtype)], deduplicate.Marks(job)
    end = 0  # Of the tokens so far.
    chosen = 0  # By mixing: characters where the sequence is the unit, and otherwise documents.
    for key, text, broken, prompt_length in documents:
        if key == read.NOBODY:
            dropped[f"broken_{broken}"] += 1
            continue
        if not read.is_chosen(key, share):
            dropped["mixing"] += 1
            continue
        chosen += len(text) if job.unit == "sequence" else 1
        identity, start = number << 32 | len(rows), end
        if broken:
            dropped[f"broken_{broken}"] += 1
        elif job.reading.seeks_prompt_end and text and not prompt_length:
            dropped[NO_PROMPT_END] += 1  # Or the loss would be taken on all of it, prompt and all.
        elif (verdict := job.chain.apply(text)).dropped:
            dropped[verdict.dropped] += 1
        elif verdict.text or job.unit == "sequence":  # A blanked unit must add nothing, not even the end of a text.
            redactions.update(verdict.redactions)
            prompt = job.chain.redact(text[:prompt_length]) if verdict.redactions else text[:prompt_length]
            marks.add(identity, key, verdict.text, len(prompt))
            tokens = np.array([*job.tokenizer.encode(verdict.text), job.tokenizer.eos_id], job.dtype)
            if prompt_length:
                _mark_prompt(job, tokens, prompt)
            encoded.append(tokens)
            end += len(tokens)
        rows.append((key, identity, start, end - start))

    table = np.array(rows, DOCUMENT)
    if job.unit == "user":  # Grouping reads a range of keys from each table.
        table = table[np.argsort(table["key"], kind="stable")]
    job.store("tokens", number, np.concatenate(encoded))
    job.store("documents", number, table)
    keys = marks.store(number, len(rows))
    counts = {"documents": len(rows), "tokens": end, "keys": keys, "chosen": chosen}
    return counts | {"dropped": dropped, "redactions": redactions}


def _texts(job: Job, documents: list[read.Document]) -> Iterator[str]:
    """Each document, and also its text field alone if a prompt field precedes that."""
    for document in documents:
        yield from {document.text, read.fields(job, document)[-1]}


def _mark_prompt(job: Job, tokens: np.ndarray, prompt: str) -> None:
    """Write each token t that is wholly the prompt's as -2 - t.

    The document is redacted and tokenized whole: a cue in the prompt can reveal a value in the completion.
    """
    alone = job.tokenizer.encode(prompt)
    length = 0
    for in_prompt, in_whole in zip(alone, tokens[:-1].tolist(), strict=False):
        if in_prompt != in_whole:
            break
        length += 1
    tokens[:length] = -2 - tokens[:length]
