"""Replaces personal data with typed placeholders. It is best effort, and no part of the privacy guarantee."""

import bisect
import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator

from vaultgemma.data.filters.personal import addresses, credentials, identifiers, labelled, phones, spans
from vaultgemma.data.filters.personal.names import Names
from vaultgemma.data.filters.personal.spans import Span
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.filters.words import Table

_DIGITS = re.compile(r"[0-9](?:[^0-9,]{0,4}+[0-9]){3,}+")
# Khmer has a colon of its own, and it, Thai, Lao and Burmese may part words with a space of no width.
_VARIANTS = {"İ": "I", "’": "'", "\u17d6": ":", "\u200b": " "} | dict.fromkeys("“”「」『』", '"')
_LONG_VOWEL = re.compile("[\u30fc\uff70](?<=[0-9].)(?=[0-9])")  # A Japanese keyboard types it for a hyphen.
_BEFORE, _AFTER = 64, 32  # Room for a label before the digits, and for the letters of a code after them.


def _plain_character(character: str) -> str:
    """Always one character, in lower case too, so that places in the plain text are places in the original."""
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category == "Pd" or character == "\u2212":
        return "-"
    if category == "Zs":
        return " "
    if "\uff01" <= character <= "\uff5e":  # The full-width forms of ASCII.
        return unicodedata.normalize("NFKC", character)
    return _VARIANTS.get(character, character)


_PLAIN = Table(_plain_character)


class Redactor:
    def __init__(self, config: FilterConfig) -> None:
        self._config = config
        regions = phones.parse_regions(config.phone_regions)
        finders: list[tuple[bool, Callable[[str, int, int], Iterator[Span]]]] = [
            (config.ibans, identifiers.ibans),
            (config.national_ids, identifiers.national_ids),
            (config.cards, identifiers.cards),
            (config.ip_addresses, addresses.ipv4),
            (config.phones, functools.partial(phones.phones, regions=regions)),
        ]
        self._by_shape = [find for wanted, find in finders if wanted]
        kinds = {
            "phone": config.phones,
            "card": config.cards,
            "national_id": config.national_ids,
            "record_number": config.record_numbers,
        }
        self._by_label = {kind for kind, wanted in kinds.items() if wanted}
        self._names = Names(config.names_model, config.names_threshold) if config.names else None

    def redact(self, text: str) -> tuple[str, dict[str, int]]:
        """The text with placeholders, and how many there are of each kind."""
        return spans.replace(text, self._find(text))

    def redact_parts(self, parts: list[str]) -> tuple[list[str], dict[str, int]]:
        """The same for the messages of a conversation. They are read as one text: a question can label its answer."""
        starts = [0, *itertools.accumulate(len(part) + 1 for part in parts)]
        found: list[list[Span]] = [[] for _ in parts]
        for span in self._find("\n".join(parts)):
            for place in range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.end)):
                start, end = max(span.start - starts[place], 0), min(span.end - starts[place], len(parts[place]))
                if start < end:
                    found[place].append(Span(start, end, span.kind))
        redacted = []
        counts: collections.Counter[str] = collections.Counter()
        for part, own in zip(parts, found, strict=True):
            text, replaced = spans.replace(part, own)
            redacted.append(text)
            counts.update(replaced)
        return redacted, dict(counts)

    def _find(self, text: str) -> Iterator[Span]:
        plain = text if text.isascii() else _LONG_VOWEL.sub("-", text.translate(_PLAIN))
        lower = plain.lower()
        if self._config.secrets:
            yield from credentials.secrets(text, plain, lower)
        if self._config.emails:
            yield from addresses.emails(plain)
        if self._config.ip_addresses:
            yield from addresses.ipv6(plain)
        if self._by_shape or self._by_label:
            for start, end in _around_digits(plain):
                yield from labelled.numbers(lower, start, end, kinds=self._by_label)
                for find in self._by_shape:
                    yield from find(plain, start, end)
        if self._names:
            yield from self._names.find(text)


def _around_digits(text: str) -> Iterator[tuple[int, int]]:
    """Separate stretches that hold every cluster of four or more digits. Most prose has none, and is skipped."""
    start = end = 0
    for match in _DIGITS.finditer(text):
        if match.start() - _BEFORE > end:
            if end:
                yield start, end
            start = match.start() - _BEFORE
        end = match.end() + _AFTER
    if end:
        yield start, end
