"""Which of a record's fields a user means, though its name is spelled another way."""

import functools
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from vaultgemma.data.sources.record import ABSENT, ANSWERS, MESSAGES, Cells, ReadConfig

_SPACING = re.compile(r"[\s_\-\ufeff\u200b]+")
LONGEST_NAME = 100
_BESIDE_IDS = ["labels", "token_type_ids", "special_tokens_mask"]  # Tokenizing adds them, and they name nobody.


class AmbiguousError(Exception):
    """Several fields answer to one name."""

    def __init__(self, wanted: str, place: str | None = None) -> None:
        self.wanted, self.place = wanted, place


def matches(names: Iterable[str], wanted: str) -> list[int]:
    """The positions of the name itself or, failing that, of names that differ only in case and spacing."""
    names, folded = list(names), plain(wanted)
    exact = [index for index, name in enumerate(names) if name == wanted]
    if exact or not folded:
        return exact
    longest = len(wanted) + LONGEST_NAME  # A longer one is text, which would fill the cache of `plain`.
    return [index for index, name in enumerate(names) if len(str(name)) <= longest and plain(name) == folded]


def position(names: Iterable[str], wanted: str) -> int | None:
    """The one position that matches, if any does."""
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


def cells(record: Mapping[str, Any], place: str, config: ReadConfig, outer: Mapping[str, Any] | None = None) -> Cells:
    """`outer` has the fields of what lies around the record. The record's own come first, however they are spelled."""
    if outer:
        own = set(map(plain, record))
        record = {name: value for name, value in outer.items() if plain(name) not in own} | dict(record)
    try:
        return Cells.of(place, [value(record, wanted) for _, wanted in config.fields], record)
    except AmbiguousError as error:
        raise AmbiguousError(error.wanted, place) from None


def value(record: Any, wanted: str | None) -> Any:
    """The field's value, or ABSENT."""
    if wanted is None or (keys := path_to(record, wanted)) is None:
        return ABSENT
    for key in keys:
        record = record[key]
    return record


def others(record: Mapping[str, Any], config: ReadConfig) -> list[str]:
    """The names of the record's fields that no flag names."""
    names = [wanted for _, wanted in config.fields if wanted] + (_BESIDE_IDS if config.tokens_field else [])
    paths = [path_to(record, wanted) for wanted in names]
    return list(_outside(record, [path for path in paths if path]))


def missing(wanted: str, config: ReadConfig, present: Container[str] = ()) -> str:
    flag = next(flag for flag, name in config.fields if name == wanted)
    if flag == "--text-field" and "input_ids" in present:
        return f"there is no field {wanted!r}. If 'input_ids' holds the documents, name it with --tokens-field."
    if flag == "--text-field" and not config.chat and any(name in present for name in (*MESSAGES, *ANSWERS)):
        return f"there is no field {wanted!r}. For conversations, add --chat. Else name the right one with {flag}."
    return f"there is no field {wanted!r}. Name the right one with {flag}."


@functools.lru_cache(2**12, typed=True)
def plain(name: object) -> str:
    """A name without its case and spacing."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", str(name)).casefold())


def _outside(record: Mapping[str, Any], paths: list[list[str]]) -> Iterator[str]:
    """The dotted names of the fields to which none of the paths leads."""
    for name, inner in record.items():
        rests = [path[1:] for path in paths if path[0] == name]
        if not rests:
            yield str(name)
        elif all(rests):
            yield from (f"{name}.{other}" for other in _outside(inner, rests))
