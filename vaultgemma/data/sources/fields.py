"""Which of a record's fields a user means, though its name is spelled another way."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from vaultgemma.data.sources.record import ABSENT, Cells, ReadConfig

_SPACING = re.compile(r"[\s_\-\ufeff\u200b]+")


class AmbiguousError(Exception):
    """Several fields answer to one name."""

    def __init__(self, wanted: str, place: str | None = None) -> None:
        self.wanted, self.place = wanted, place


def matches(names: Iterable[str], wanted: str) -> list[int]:
    """The positions of the name itself or, failing that, of names that differ only in case and spacing."""
    names, plain = list(names), _plain(wanted)
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if plain and _plain(name) == plain]


def position(names: Iterable[str], wanted: str) -> int | None:
    found = matches(names, wanted)
    if len(found) > 1:
        raise AmbiguousError(wanted)
    return found[0] if found else None


def path_to(record: Any, wanted: str) -> list[str] | None:
    """The keys that lead to a field. `a.b` is a field of that name or, failing that, `b` inside `a`."""
    if not isinstance(record, Mapping):
        return None
    if wanted in record:
        return [wanted]
    names = list(record)
    if (index := position(names, wanted)) is not None:
        return [names[index]]
    outer, dot, inner = wanted.partition(".")
    if dot and (index := position(names, outer)) is not None and (rest := path_to(record[names[index]], inner)):
        return [names[index], *rest]
    return None


def cells(record: Any, place: str, config: ReadConfig) -> Cells:
    try:
        return Cells(place, *(_value(record, wanted) for wanted in config.fields.values()))
    except AmbiguousError as error:
        raise AmbiguousError(error.wanted, place) from None


def missing(wanted: str, config: ReadConfig) -> str:
    flag = next(flag for flag, name in config.fields.items() if name == wanted)
    return f"there is no field {wanted!r}. Name the right one with {flag}."


def _value(record: Any, wanted: str | None) -> Any:
    if wanted is None or (keys := path_to(record, wanted)) is None:
        return ABSENT
    for key in keys:
        record = record[key]
    return record


def _plain(name: str) -> str:
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())
