"""Stretches of a text that hold personal data, and their replacement."""

import collections
from collections.abc import Iterable
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    kind: str


def replace(text: str, spans: Iterable[Span]) -> tuple[str, dict[str, int]]:
    """Spans that overlap become one placeholder, named for the earliest, or of equals the first given."""
    parts, end = [], 0
    counts: collections.Counter[str] = collections.Counter()
    for span in sorted(spans, key=lambda span: span.start):
        if span.start >= end:
            parts += [text[end : span.start], f"[{span.kind.upper()}]"]
            counts[span.kind] += 1
        end = max(end, span.end)
    return "".join([*parts, text[end:]]), dict(counts)
