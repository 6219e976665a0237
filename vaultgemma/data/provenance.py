"""A small record of the documents that a tokenizer was trained on. docs/inputs.md says what it can recognise."""

import base64
import hashlib
import heapq
import itertools
import unicodedata
from collections.abc import Iterable

_PREFIX = "vaultgemma-documents-1:"
# A document matches by chance with probability 2**14 / 2**64, which is one in a million over 1e9 documents.
_MAX_DIGESTS = 2**14
_DIGEST_BYTES = 8
# Unrelated corpora share short documents, such as "No known drug allergies."
_DISTINCTIVE_CHARS = 64
_FALLBACK_CHARS, _FALLBACK_DOCUMENTS = 12, 8


class Recorder:
    def __init__(self) -> None:
        self._sources: list[list[bytes]] = []

    def add_source(self, documents: Iterable[str]) -> None:
        lengths = {_digest(plain): len(plain) for plain in map(_plain, documents) if len(plain) >= _FALLBACK_CHARS}
        digests = [digest for digest, length in lengths.items() if length >= _DISTINCTIVE_CHARS]
        # A file of nothing but short documents must still be recognised.
        digests = digests or heapq.nlargest(_FALLBACK_DOCUMENTS, lengths, key=lambda digest: (lengths[digest], digest))
        self._sources.append(heapq.nsmallest(_MAX_DIGESTS, digests))

    def note(self) -> str:
        """Half the room goes to the sources in turn, or a small one could vanish beside a large one."""
        turns = ((turn, -len(digests), digest) for digests in self._sources for turn, digest in enumerate(digests))
        kept = {digest for _, _, digest in heapq.nsmallest(_MAX_DIGESTS // 2, turns)}
        others = set(itertools.chain.from_iterable(self._sources)) - kept
        kept.update(heapq.nsmallest(_MAX_DIGESTS - len(kept), others))
        return _PREFIX + base64.b64encode(b"".join(sorted(kept))).decode()


class Provenance:
    """What a `Recorder` noted. Notes that are not its own are passed over."""

    def __init__(self, notes: Iterable[str | bytes]) -> None:
        own = (note for note in notes if isinstance(note, str) and note.startswith(_PREFIX))
        data = b"".join(base64.b64decode(note.removeprefix(_PREFIX)) for note in own)
        self._digests = {data[start : start + _DIGEST_BYTES] for start in range(0, len(data), _DIGEST_BYTES)}

    def __contains__(self, document: str) -> bool:
        return bool(self._digests) and _digest(_plain(document)) in self._digests


def _plain(document: str) -> str:
    return unicodedata.normalize("NFC", " ".join(document.split()))


def _digest(plain: str) -> bytes:
    return hashlib.sha256(plain.encode(errors="surrogatepass")).digest()[:_DIGEST_BYTES]
