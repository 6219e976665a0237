"""The one reader of JSON records: JSON Lines, arrays, indented objects one after another, and a wrapped array.

`read` streams an input of `prepare`. `values` reads a small file that is already in memory, such as a benchmark.
"""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from vaultgemma.data.sources import fields, plain_text
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Cells, Fault, ReadConfig, too_long, too_many
from vaultgemma.storage.text import inner_suffix, open_text

MAX_DEPTH = 200
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # Files that were joined keep their byte-order marks.
_SPANS_LINES = re.compile(r'\s*(\[\s*\{|\{\s*\n\s+")')
_PART = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<opening>[\[{])|(?P<closing>[\]}])|,', re.DOTALL)
_PARTS = "strings, commas and brackets"
_WRAPPER_DEPTH = 4
# The decoder blames the start of a token that is cut short, and `-Infinity` or an escaped pair is shorter than this.
_LONGEST_TOKEN = 16
_STRAYS = {
    ("```",): "a Markdown code fence",
    ("//", "/*", "#"): "a comment",
    ("'",): "single quotes",
    ("]", "}"): "a comma before a closing bracket, or a bracket out of place",
}


def values(content: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each of the values that follow one another in `content`, after the number of its first line."""
    window = _Window(io.StringIO(content), name, ReadConfig(max_record_chars=2**31 - 1))
    number = 0
    while not window.at_end():
        number += 1
        value, text, line = window.value(number)
        if _is_too_deep(value, text):
            raise _too_deep(f"line {line}").error(name)
        yield line, value


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    """The file's records or, if it is one object around one list of records, those of that list."""
    items = _items(source, config)
    if (first := next(items, None)) is None:
        return
    wrapped = []
    if isinstance(first, Cells) and first.text is ABSENT:
        wrapped = list(itertools.islice(_lists(first.fields, config), 2))
    # In a file of many such objects each may be one conversation, whose turns are not documents of their own.
    rest = list(itertools.islice(items, 1)) if len(wrapped) == 1 else []
    if len(wrapped) != 1 or rest:
        yield from itertools.chain([first], rest, items)
        return
    outer, records = wrapped[0]
    for number, record in enumerate(records, 1):
        yield _cells(record, "", f"record {number}", config, source.folder_fields | outer)


def _lists(wrapper: Any, config: ReadConfig, depth: int = 1) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """Each list of records inside an object, with the fields around it."""
    names = config.telling_fields
    for key, inner in wrapper.items():
        found: Iterable[tuple[dict[str, Any], list[Any]]] = []
        if isinstance(inner, list) and any(fields.path_to(*pair) for pair in itertools.product(inner, names)):
            found = [({}, inner)]
        elif isinstance(inner, dict) and depth < _WRAPPER_DEPTH:
            found = _lists(inner, config, depth + 1)
        for nearer, records in found:
            yield {name: value for name, value in wrapper.items() if name != key} | nearer, records


def _items(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    """The content decides between the layouts, because both .json and .jsonl are used for each."""
    spans_lines = inner_suffix(source.path) == ".json"
    if not source.is_pipe:  # That cannot be read twice.
        with open_text(source.path, source.name, config.encoding) as file:
            start = file.read(plain_text.CHUNK)
        if _SPANS_LINES.match(start):
            spans_lines = True
        elif start.lstrip().startswith("{"):
            spans_lines = False
    with open_text(source.path, source.name, config.encoding) as file:
        yield from (_across_lines if spans_lines else _line_by_line)(file, source, config)


def _line_by_line(file: TextIO, source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    for number, line in enumerate(plain_text.lines(file, source.name, config), 1):
        place = f"line {number}"
        if line is None:
            yield too_long(place, config)
        elif _has_too_many_parts(line, 0, config):
            yield too_many(place, _PARTS, config)
        elif (line := line.lstrip("\ufeff")).strip():  # Files that were joined keep their byte-order marks.
            try:
                cells = _cells(_DECODER.decode(line), line, place, config, source.folder_fields)
            except (ValueError, RecursionError) as error:
                cells = _invalid(place, error, "Write one JSON object on each line.")
            fault = plain_text.encoding_fault(line, number, config)
            yield plain_text.with_owner(fault, cells, config) if fault else cells


def _across_lines(file: TextIO, source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    window = _Window(file, source.name, config)
    in_array = window.take("[")
    number = 0
    while not (window.take("]") if in_array else window.at_end()):
        if in_array and number and not window.take(","):
            raise window.refusal("a comma or the array's closing bracket is missing")
        number += 1
        record, text, line = window.value(number)
        place = f"line {line}, record {number}"
        if in_array and isinstance(record, str):
            record = {ReadConfig.text_field: record}
        cells = _cells(record, text, place, config, source.folder_fields)
        fault = plain_text.encoding_fault(text, line, config)
        yield plain_text.with_owner(fault, cells, config) if fault else cells
    if not window.at_end():
        raise window.refusal("there is more after the array's closing bracket")


class _Window:
    """The part of a file that holds the next value. After a syntax error, nothing says where a record begins."""

    def __init__(self, file: TextIO, name: str, config: ReadConfig) -> None:
        self._file, self._name, self._config = file, name, config
        self._text, self._position, self._line = "", 0, 1

    def at_end(self) -> bool:
        """Pass over blank space, and say whether the file ends there."""
        line, skipped = self._line, 0
        while skipped <= self._config.max_record_chars:
            space = _SPACE.match(self._text, self._position)
            skipped += len(self._advance(space.end() if space else self._position))
            if self._position < len(self._text):
                return False
            if not self._grow():
                return True
        raise plain_text.too_blank(self._name, line)

    def take(self, mark: str) -> bool:
        """Pass over this character, if it comes next."""
        if found := not self.at_end() and self._text[self._position] == mark:
            self._position += 1
        return found

    def value(self, number: int) -> tuple[Any, str, int]:
        """The next value, its text and its first line."""
        self.at_end()
        line, limit = self._line, self._config.max_record_chars
        place = f"line {line}, record {number}"
        while True:
            failure: Exception | None = None
            if _has_too_many_parts(self._text, self._position, self._config):
                raise too_many(place, _PARTS, self._config).error(self._name)
            try:
                record, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                failure = error
                end = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError) as error:
                raise _invalid(place, error, "Correct it.").error(self._name) from None
            if end - self._position > limit:
                raise too_long(place, self._config).error(self._name)
            if end + _LONGEST_TOKEN < len(self._text) or not self._grow():
                break
        if isinstance(failure, json.JSONDecodeError):
            self._advance(failure.pos)
            raise self.refusal(_cause(failure))
        return record, self._advance(end), line

    def refusal(self, cause: str) -> Exception:
        nearby = self._text[self._position : self._position + _LONGEST_TOKEN]
        words = f"not valid JSON ({cause}). Correct it: the records after this point cannot be told apart."
        fault = plain_text.encoding_fault(nearby, self._line, self._config) or Fault(
            f"line {self._line}", "syntax", words
        )
        return fault.error(self._name)

    def _advance(self, end: int) -> str:
        passed, self._position = self._text[self._position : end], end
        self._line += passed.count("\n")
        return passed

    def _grow(self) -> bool:
        # By a multiple of what is held, or decoding a long record again and again would take quadratic time.
        held = len(self._text) - self._position
        if more := self._file.read(max(plain_text.CHUNK, min(3 * held, self._config.max_record_chars + 1 - held))):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _has_too_many_parts(text: str, start: int, config: ReadConfig) -> bool:
    """Of the value at `start`. Decoded, a list of empty objects takes 25 bytes for each character."""
    if len(text) - start <= config.max_record_parts:
        return False
    depth = 0
    for count, part in enumerate(_PART.finditer(text, start), 1):
        if part.lastgroup == "opening":
            depth += 1
        elif part.lastgroup == "closing":
            depth -= 1
        if depth <= 0:
            return False
        if count > config.max_record_parts:
            return True
    return False


def _cells(record: Any, text: str, place: str, config: ReadConfig, outer: dict[str, Any]) -> Cells | Fault:
    if _is_too_deep(record, text):
        return _too_deep(place)
    if not isinstance(record, dict):
        return Fault(place, "not_an_object", f'not an object. Write each record as {{"{config.document_field}": ...}}.')
    return fields.cells(record, place, config, outer)


def _is_too_deep(record: Any, text: str) -> bool:
    """Where the decoder's own limit lies depends on the Python version and on the caller's stack."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    level = [record] if isinstance(record, dict | list) else []
    for _ in range(MAX_DEPTH):
        deeper = []
        for container in level:
            inside = container.values() if isinstance(container, dict) else container
            deeper += [value for value in inside if isinstance(value, dict | list)]
        level = deeper
    return bool(level)


def _too_deep(place: str) -> Fault:
    return Fault(place, "too_deep", f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _invalid(place: str, error: Exception, fix: str) -> Fault:
    if isinstance(error, RecursionError):
        return _too_deep(place)
    return Fault(place, "syntax", f"not valid JSON ({_cause(error)}). {fix}")


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long"
    if error.msg.startswith("Expecting"):
        for starts, cause in _STRAYS.items():
            if error.doc.startswith(starts, error.pos):
                return cause
    return error.msg.removesuffix(" at").removesuffix(" starting")
