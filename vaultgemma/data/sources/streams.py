"""From a file, compressed or not, to characters and lines, with a bound on how much is held."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from backports import zstd

from vaultgemma.data.sources.record import Cells, Fault, ReadConfig
from vaultgemma.errors import InputError

CHUNK = 2**16
READ_ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError)
_MAX_BLANK_LINES = 2_000_000  # A spreadsheet can export a million empty rows.
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open}
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"\x1f\x8b": "it is gzip data. Add .gz to its name",
    b"\x28\xb5\x2f\xfd": "it is Zstandard data. Add .zst to its name",
    b"PK\x03\x04": "it is a zip archive or an Office file. Unpack it, or save it as CSV or text",
}
# Bad bytes become a surrogate, so that their line can be named. "surrogateescape" gives up on bad UTF-16.
_MARK_BAD_BYTES = "vaultgemma.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


def inner_suffix(path: Path) -> str:
    """The suffix of the format, in lower case, without that of the compression."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def open_bytes(path: Path) -> io.BufferedReader:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


@contextmanager
def open_text(path: Path, name: str, config: ReadConfig) -> Iterator[TextIO]:
    """Every line end reads as a line feed. Pass what is read to `encoding_fault`."""
    with open_bytes(path) as file:
        start = file.peek(4)
        for magic, words in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{name} cannot be read: {words}.")
        marked = (encoding for mark, encoding in _MARKS.items() if start.startswith(mark))
        try:
            yield io.TextIOWrapper(file, next(marked, config.encoding or "utf-8"), _MARK_BAD_BYTES)
        except UnicodeError:
            raise InputError(
                f"{name} cannot be read as {config.encoding}. If it has no byte-order mark, name the byte order, "
                "as in --encoding utf-16-le."
            ) from None


def encoding_fault(text: str, line: int, config: ReadConfig) -> Fault | None:
    """The first sign that `text`, which begins on `line`, was not in the encoding that it was read in."""
    if (bad := text.find("\0")) >= 0:
        words = (
            "this holds a NUL, so it is not UTF-8 text. If it is UTF-16 without a byte-order mark, "
            "pass --encoding utf-16-le or utf-16-be; if not, remove the NUL."
        )
    elif (bad := text.find("\udcff")) < 0:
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
