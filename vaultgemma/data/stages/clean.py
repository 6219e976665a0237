"""Filter, redact and tokenize one piece, and note what deduplication and grouping need of each document."""

import collections
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data import passages
from vaultgemma.data.stages import deduplicate, examples, read
from vaultgemma.data.stages.job import Job
from vaultgemma.storage import files

DOCUMENT = np.dtype([("key", "<u8"), ("tokens", "<i8")])
NO_PROMPT_END = "no_prompt_end"
# A piece's passages are stored in shares that begin at these digests, since a large folder keeps only the smallest.
_DIGEST_BOUNDS = np.array([2**bits for bits in range(44, 64, 2)], np.uint64)


class Kept(NamedTuple):
    text: str  # Redacted. With ids, it is only what deduplication compares.
    prompt: str = ""
    ids: np.ndarray | None = None
    redactions: Mapping[str, int] = {}
    fitted: np.ndarray | None = None  # The tokens of an example that is kept whole.


def clean(job: Job, number: int, name: str, share: float, coins: str, in_all: int) -> dict[str, Any]:
    """Store the tokens of the piece `name`, of which mixing keeps `share` by `coins`, and return its counts.

    `in_all` is the number of documents in all the pieces.

    Each kind of work goes through the whole piece in turn, or each would push the others out of the processor's cache.

    Guarantee: a document that a filter drops keeps its row, with no tokens, so that its unit is still counted.
    """
    documents = read.documents_of(job, name)
    texts = [read.text_of(job, document) for document in documents]
    split, is_own = job.split, [True] * len(documents)
    cuts_documents = split is not None and job.packs and split.cuts_documents(job.unit, in_all)
    if split and not cuts_documents:
        is_own = [split.takes(job.unit, document.key, text) for document, text in zip(documents, texts, strict=True)]
    noted = _note_as_read(job, number, documents, texts, is_own)

    dropped: collections.Counter[str] = collections.Counter()
    redactions: collections.Counter[str] = collections.Counter()
    remarks: collections.Counter[str] = collections.Counter()
    keys: list[int] = []  # For each row.
    kept: dict[int, Kept] = {}  # By row.
    chosen = 0  # By mixing: characters where the sequence is the unit, and otherwise documents.
    for document, text, is_taken in zip(documents, texts, is_own, strict=True):
        if document.key == read.NOBODY:
            dropped[f"broken_{document.broken}"] += 1
            continue
        if not read.is_chosen(document.key, share, coins):
            dropped["mixing"] += 1
            continue
        chosen += document.characters if job.unit == "sequence" else 1
        if split and not is_taken:
            dropped[f"for_{split.other_part}"] += 1
            continue
        if document.broken:
            dropped[f"broken_{document.broken}"] += 1
        elif isinstance(found := _kept(job, document, text, remarks), str):
            dropped[found] += 1
        elif found.text or job.unit == "sequence":  # A blanked unit must add nothing, not even the end of a text.
            if found.redactions:
                redactions.update(found.redactions)
            kept[len(keys)] = found
        keys.append(document.key)

    marks = deduplicate.Marks(job)
    for row, found in list(kept.items()):
        if not marks.add(number << 32 | row, keys[row], found.text, len(found.prompt)):
            dropped[deduplicate.EXACT] += 1
            del kept[row]

    if not job.reading.chat:
        written = [found.text for found in kept.values() if found.ids is None]
        remarks[examples.TYPED_MARKERS] = examples.rendered_by_hand(job, written)
    encoded = [_tokens(job, found) if found.fitted is None else found.fitted for found in kept.values()]
    if split and cuts_documents:
        ends = np.cumsum([0, *map(len, encoded)])
        taken = np.split(split.takes_tokens(number, int(ends[-1]), job.sequence_length), ends[1:])
        encoded = [tokens[mask] for tokens, mask in zip(encoded, taken, strict=False)]
    table = np.zeros(len(keys), DOCUMENT)
    table["key"] = np.array(keys, np.uint64)
    table["tokens"][list(kept)] = list(map(len, encoded))
    job.store("tokens", number, np.concatenate([np.zeros(0, job.dtype), *encoded]))
    job.store("documents", number, table)
    counts = {"documents": len(keys), "tokens": sum(map(len, encoded)), "marks": marks.store(number), "chosen": chosen}
    return counts | noted | {"dropped": dropped, "redactions": redactions, "remarks": remarks}


def _kept(job: Job, document: read.Document, text: str, remarks: collections.Counter[str]) -> Kept | str:
    """What is kept of the document, or the reason to drop it."""
    if job.reading.chat:
        chat = examples.conversation(job, document.text)
        remarks.update(chat.remarks)
        if chat.dropped:
            return chat.dropped
        kept, stored = Kept(chat.prompt + chat.rest, chat.prompt, None, chat.redactions), chat.stored
    elif isinstance(found := _filtered(job, document, text), str) or not job.overflow:
        return found
    else:
        kept, stored = found, _tokens(job, found)
    # Before deduplication, which would count a long example's copies as dropped twice.
    return fitted if isinstance(fitted := examples.fitted(job, stored), str) else kept._replace(fitted=fitted)


def _filtered(job: Job, document: read.Document, text: str) -> Kept | str:
    if document.ids is not None:
        return _filtered_ids(job, document.ids, text)
    if job.readings[document.source].seeks_prompt_end and text and not document.prompt_length:
        return NO_PROMPT_END  # Or the loss would be taken on all of it, prompt and all.
    if (verdict := job.chain.apply(text)).dropped:
        return verdict.dropped
    prompt = text[: document.prompt_length]
    if verdict.redactions and prompt:
        prompt = job.chain.redact(prompt)
    return Kept(verdict.text, prompt, None, verdict.redactions)


def _filtered_ids(job: Job, ids: np.ndarray, text: str) -> Kept | str:
    if job.filters.empty and not len(ids):
        return "empty"
    if reason := job.chain.judge_decoded(text):
        return reason
    if not text.strip() or "\ufffd" in text:  # Other ids could spell the same.
        text = " ".join(map(str, ids.tolist()))
    return Kept(text, ids=ids)


def _tokens(job: Job, kept: Kept) -> np.ndarray:
    """With the token that ends a text."""
    if kept.ids is not None:
        return np.append(kept.ids, job.tokenizer.eos_id).astype(job.dtype)
    ids = job.tokenizer.encode(kept.text)
    ids.append(job.tokenizer.eos_id)
    tokens = np.fromiter(ids, job.dtype, len(ids))
    if kept.prompt:
        _mark_prompt(job, tokens, kept.prompt)
    return tokens


def _note_as_read(
    job: Job, number: int, documents: list[read.Document], texts: list[str], is_own: list[bool]
) -> dict[str, Any]:
    """Look for the documents in the tokenizer, and take the digests by which other commands will know them.

    Both parts of a split have the digest of the whole input, and so are known to share people with any folder of it.
    """
    in_tokenizer = False
    digest, unprompted_digest = 0, 0  # Sums, which depend on neither the documents' order nor their units.
    forms: list[str] = []  # Each document, and also its text field alone if a prompt field precedes that.
    users: set[tuple[str, int]] = set()
    for document, text, is_taken in zip(documents, texts, is_own, strict=True):
        fields = _fields(job, document, text)
        if any(map(job.tokenizer.was_trained_on, {text, *fields})):
            read.check_tokenizer_allowed(job, f"was trained on text in {job.sources[document.source]}")
            in_tokenizer = True
        whole = _digest(text)
        digest += whole
        unprompted_digest += _digest(fields[-1]) if len(fields) > 1 else whole
        if is_taken:
            forms += [examples.exchanges(document.text)] if job.reading.chat else {text, fields[-1]}
            if (user_field := job.readings[document.source].user_field) and document.key != read.NOBODY:
                users.add((user_field, document.key))
    table = passages.table(forms, users)
    ends = job.store("passages", number, *np.split(table, table["digest"].searchsorted(_DIGEST_BOUNDS)))[1:]
    return {
        "digest": digest,
        "unprompted_digest": unprompted_digest,
        "exact_digest": sum(map(read.exact_hash, documents)),
        "in_tokenizer": in_tokenizer,
        "passages": len(table),
        "passages_ends": ends,
    }


def noted_passages(job: Job, cleaned: list[dict[str, Any]]) -> np.ndarray:
    """The folder's table. Of many passages, each piece gives only those whose digests are small enough to be kept."""
    rows = sum(part["passages"] for part in cleaned)
    last = np.uint64(min(2**64 * passages.MOST // max(rows, 1), 2**64 - 1))
    share = _DIGEST_BOUNDS.searchsorted(last, "right")

    def load(piece: int) -> np.ndarray:
        table = job.load("passages", piece, passages.PASSAGE, 0, cleaned[piece]["passages_ends"][share])
        return table[table["digest"] <= last]

    return passages.merged(np.concatenate(list(files.read_each(load, range(len(cleaned))).values())))


def _fields(job: Job, document: read.Document, text: str) -> list[str]:
    """The prompt field, if there is one, and the text field, as another command would have read each alone.

    Of a conversation, each message and then all of them.
    """
    config = job.readings[document.source]
    if config.chat:
        return [*examples.texts_of(document.text), text]
    if not config.prompt_fields:
        return [text]
    return [text[: document.prompt_length].removesuffix(config.prompt_end or ""), text[document.prompt_length :]]


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()) if text.strip() else 0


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
