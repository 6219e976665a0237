"""Text files: each as one document, or a line at a time for JSON and tables, with a bound on how much is held."""

from collections.abc import Iterator
from typing import TextIO

from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import Cells, Fault, ReadConfig, too_long
from vaultgemma.errors import InputError
from vaultgemma.storage.text import BAD_BYTE, open_text

CHUNK = 2**16  # Characters.
_MAX_BLANK_LINES = 2_000_000  # A spreadsheet can export a million empty rows.


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    """The whole file as one record."""
    with open_text(source.path, source.name, config.encoding) as file:
        if config.user_field is not None:
            if not file.read(1):  # Such as the _SUCCESS file that Spark leaves among its tables.
                return
            raise InputError(
                f"{source} is plain text, so it has no field {config.user_field!r} to say whose it is. "
                "Put the text and its owner's id in a table or in JSON, or drop --user-field and use --unit document."
            )
        # In chunks, because `read(n)` sets aside n bytes however short the file is.
        chunks, length = [], 0
        while length <= config.max_record_chars and (chunk := file.read(CHUNK)):
            chunks.append(chunk)
            length += len(chunk)
    if length > config.max_record_chars:
        yield too_long("line 1", config)
    else:
        text = "".join(chunks)
        chunks.clear()
        yield encoding_fault(text, 1, config) or Cells.of_text("line 1", text, config)


def encoding_fault(text: str, line: int, config: ReadConfig) -> Fault | None:
    """The first sign that `text`, which begins on `line`, was not in the encoding that it was read in."""
    if (bad := text.find("\0")) >= 0:
        words = (
            "this holds a NUL, so it is not UTF-8 text. If it is UTF-16 without a byte-order mark, "
            "pass --encoding utf-16-le or utf-16-be; if not, remove the NUL."
        )
    elif (bad := text.find(BAD_BYTE)) < 0:
        return None
    elif config.encoding:
        words = f"this is not {config.encoding} text, or not what its byte-order mark says. Correct --encoding."
    else:
        words = (
            "this is not UTF-8 text. Excel and older Windows programs save Western text as Windows-1252: "
            "pass --encoding windows-1252 or the file's own encoding, or save it as UTF-8."
        )
    line += text.count("\n", 0, bad)
    return Fault(f"line {line}", "encoding", words)


def with_owner(fault: Fault, cells: Cells | Fault, config: ReadConfig) -> Cells | Fault:
    """An encoding fault as its record's text, if the id is sound: a bad byte must not take its owner out of N."""
    if isinstance(cells, Cells) and config.skip_broken and not encoding_fault(str(cells.user), 1, config):
        return cells._replace(text=fault)
    return fault


def lines(file: TextIO, name: str, config: ReadConfig) -> Iterator[str | None]:
    """Each line with its end, or None for one over the limit, whose rest is read only if the caller goes on."""
    limit = config.max_record_chars
    number, blanks = 0, Blanks(name, config)
    while line := file.readline(limit + 1):
        number += 1
        if len(line) > limit and not line.endswith("\n"):
            blanks.end()
            yield None
            while line and not line.endswith("\n"):
                line = file.readline(CHUNK)
            continue
        if line.isspace():
            blanks.add(number, len(line))
        else:
            blanks.end()
        yield line


class Blanks:
    """Blank lines or rows that follow one another. A small archive can hold more than could be read in a day."""

    def __init__(self, name: str, config: ReadConfig) -> None:
        self._name, self._limit = name, config.max_record_chars
        self._first = self._chars = 0

    def add(self, line: int, chars: int) -> None:
        self._first = self._first or line
        self._chars += chars
        if line - self._first >= _MAX_BLANK_LINES or self._chars > self._limit:
            raise too_blank(self._name, self._first)

    def end(self) -> None:
        self._first = self._chars = 0


def too_blank(name: str, line: int) -> InputError:
    return InputError(f"{name}, line {line}: the blank space that begins here is over the limit. Remove it.")
