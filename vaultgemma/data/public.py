"""Prepared data that its owner has declared public, and the checks that it must pass to be used without noise."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vaultgemma.data import passages
from vaultgemma.data.sequences import Preparation, Sequences, Source, is_same_text
from vaultgemma.data.validation import are_two_parts
from vaultgemma.errors import InputError
from vaultgemma.privacy import statement
from vaultgemma.storage import files

_NAME = "public.json"
_VERSION = 1
_MOST_TOKENS_DECODED = 2**22
_MOST_SHARED_BY_OTHERS = 0.2  # Of the text. Different users share forms and quotations.


def declare(folder: str | Path) -> None:
    """Record in a prepared folder that its text needs no protection. Deleting its public.json withdraws that."""
    data = Sequences(folder)
    if is_declared(data):
        return
    if data.sources[0].folder != data.folder:
        private = ", ".join(str(source.folder) for source in data.sources if not is_public(source))
        raise InputError(f"{folder} is a mix, which is public only if its sources are. Declare each of {private}.")
    from vaultgemma.data import accounts  # Late: it builds on this module.

    accounts.note_declared_public(data.sources[0])
    files.remove(data.folder / _NAME)  # It would be another folder's.
    with contextlib.suppress(FileExistsError):
        files.write_sealed(data.folder / _NAME, {"version": _VERSION, "data_id": data.id})


def is_declared(data: Sequences) -> bool:
    """Guarantee: a mix is public only while all its sources are."""
    return all(map(is_public, data.sources))


def is_public(source: Preparation) -> bool:
    """A declaration is about one preparation, and not about whatever is copied into its folder."""
    try:
        return bool(files.read_sealed(source.folder / _NAME, _VERSION).get("data_id") == source.id)
    except files.DamagedError:
        return False


def protected(sources: Sequence[Source]) -> list[Source]:
    """Those that a run's ε is about: the private ones or, where all are declared public, all."""
    return [source for source in sources if not is_public(source)] or list(sources)


def not_private(reasons: Sequence[str], sources: Sequence[Source]) -> list[str]:
    """Of a manifest's reasons, those that hold. Guarantee: a tokenizer is excused only for quoting a public source."""
    own = {reason for source in protected(sources) for reason in source.manifest["not_private"]}
    return [reason for reason in reasons if reason in own or not statement.is_about_tokenizer(reason)]


def check_declared(key: str, data: Sequences, reason: str) -> None:
    if is_declared(data):
        return
    fix = (
        "If nothing in its text needs protection, prepare it with --public, or run: "
        f"vaultgemma declare-public {data.folder}"
    )
    if any(source.manifest.get("budget") for source in data.sources):
        fix = "It was prepared with --budget, and so stays private. Name other data, prepared with --public."
    raise InputError(f"{key} ({data.folder}) is not declared public, and {reason}. {fix}")


def check_still_declared(data: Sequences) -> None:
    """Guarantee: no source is protected in a mix that spared it the checks of private text, or used its lengths."""
    for source in data.sources:
        if source.is_mixed_as_public and not is_public(source):
            raise InputError(
                f"{source.folder} is no longer declared public, as it was when the mix {data.folder} was made. Mix "
                f"again or, if nothing in its text needs protection, run: vaultgemma declare-public {source.folder}"
            )


def check_heldout(heldout: Sequences) -> None:
    check_declared("data.heldout", heldout, "its loss is released without noise")


def shares_text(heldout: Sequences, private: Sequences) -> bool:
    """Whether a source of each has the same documents, or shares a distinctive one, many lines or a user."""
    if heldout.has_text_of(private):
        return True
    held = {source: passages_of(source) for source in heldout.sources}
    for source in private.sources:
        theirs, is_protected = passages_of(source), not is_public(source)
        for own, ours in held.items():
            if is_protected and passages.share_a_user(ours, theirs):
                return True
            if (is_protected or not are_two_parts(own.manifest, source.manifest)) and passages.overlap(ours, theirs):
                return True
    return False


def shared_units(validation: Sequences, training: Sequences) -> str | None:
    """What shows that two private folders have a unit in common, in words, if anything does."""
    if validation.has_text_of(training):
        return "its input"
    for own, source in itertools.product(validation.sources, training.sources):
        if are_two_parts(own.manifest, source.manifest):
            continue
        ours, theirs = passages_of(own), passages_of(source)
        if passages.share_a_user(ours, theirs):
            return "users"
        if len(passages.users_in(ours)) and len(passages.users_in(theirs)):
            if passages.shared_share(ours, theirs) > _MOST_SHARED_BY_OTHERS:
                return "much of its text"
        elif passages.overlap(ours, theirs):
            return "documents or lines"
    return None


def protected_source_sharing(text: Sequences, data: Sequences) -> Source | None:
    """A protected source of the data that has some of this text. Either of the two may be much the larger."""
    tables = [(source, passages_of(source)) for source in text.sources]
    for source in protected(data.sources):
        theirs = passages_of(source)
        for own, ours in tables:
            is_same = own.id == source.id or is_same_text(own.manifest, source.manifest)
            is_shared = passages.share_a_user(ours, theirs) or passages.overlap(ours, theirs)
            if is_same or is_shared or passages.overlap(theirs, ours):
                return source
    return None


def passages_of(source: Source) -> np.ndarray:
    """As `prepare` noted them or, in a folder without that note, as its first tokens spell them."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return np.frombuffer((source.folder / passages.FILE_NAME).read_bytes(), passages.PASSAGE)
    data = Sequences(source.folder)
    first = data.read(np.arange(min(len(data), _MOST_TOKENS_DECODED // data.sequence_length)))
    tokens = first.tokens[~first.is_padding]
    documents = np.split(tokens, np.flatnonzero(tokens == data.tokenizer.eos_id) + 1)
    return passages.table(data.tokenizer.decode(document[:-1].tolist()) for document in documents)
