"""CSV and TSV. The header is the row that names the text field, and its delimiter is the file's."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vaultgemma.data.sources import fields, streams
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Cells, Fault, ReadConfig, too_long, too_many
from vaultgemma.errors import InputError

_DIGIT = re.compile(r"\d")
_HEADER_LINES = 50
_HEADER_CHARS = 2**20
_MAX_ROW_LINES = 500_000  # Short lines would take minutes and gigabytes to reach the limit on characters.
_BAD_QUOTES = (
    "a quoted cell does not end where it should. Close it and double each quote inside it, "
    "or pass --no-quotes if this file does not quote its cells."
)


class _Header(NamedTuple):
    names: list[str]
    line: int
    last_line: int
    delimiter: str
    padded: bool  # With a space after each delimiter, which is then no part of a cell.
    follows_data: bool


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    with streams.open_text(source.path, source.name, config) as file:
        lines = streams.lines(file, source.name, config)
        skipped = _skip_titles(lines, config)
        top = _top(lines, skipped, source, config)
        if not skipped and all(line and line.isspace() for line in itertools.chain(top, lines)):
            return
        header = _header(top, skipped, source, config)
        rest = itertools.chain(top[header.last_line - skipped :], lines)
        yield from _cells(_Rows(rest, header, source, config), header, source, config)


def is_table(source: Source, config: ReadConfig) -> bool:
    """Also a text file that begins with a header, as Excel's "Unicode Text" does, or has one that the flags imply."""
    if source.format != "text":
        return source.format == "table"
    described = bool(config.delimiter or config.header_line or config.user_field or config.prompt_fields)
    if not source.path.is_file():  # A pipe cannot be read twice.
        return described
    with streams.open_text(source.path, source.name, config) as file:
        if not described:
            first = file.readline(streams.CHUNK)
            return any(_is_plainly_a_header(first, delimiter, config) for delimiter in "\t,;")
        lines = streams.lines(file, source.name, config)
        skipped = _skip_titles(lines, config)
        top = _top(itertools.takewhile(bool, lines), skipped, source, config)
        return bool(_headers(top, skipped, source, config))


def _is_plainly_a_header(line: str, delimiter: str, config: ReadConfig) -> bool:
    """Prose has a space after its commas."""
    if delimiter not in line or delimiter + " " in line:
        return False
    names = [name.strip('"\n') for name in line.split(delimiter)]
    return _filled(names) > 1 and bool(fields.matches(names, config.text_field))


def _skip_titles(lines: Iterator[str | None], config: ReadConfig) -> int:
    return sum(1 for _ in itertools.islice(lines, (config.header_line or 1) - 1))


def _top(lines: Iterator[str | None], skipped: int, source: Source, config: ReadConfig) -> list[str]:
    top: list[str] = []
    while len(top) < _HEADER_LINES and sum(map(len, top)) < _HEADER_CHARS and (line := next(lines, "")) != "":
        if line is None:
            raise too_long(f"line {skipped + len(top) + 1}", config).error(source)
        top.append(line)
    return top


def _headers(top: list[str], skipped: int, source: Source, config: ReadConfig) -> list[_Header]:
    usual = ",;\t|" if streams.inner_suffix(source.path) == ".csv" else "\t,;|"
    announced = re.findall(r'\Asep=([^"\n])$', "".join(top[:1]))
    delimiters = config.delimiter or [*announced, *usual]
    short = [line for line in top if len(line) <= _HEADER_CHARS]  # Only the last can be longer.
    return [header for delimiter in delimiters for header in _candidates(short, skipped, delimiter, config)]


def _header(top: list[str], skipped: int, source: Source, config: ReadConfig) -> _Header:
    if not (found := _headers(top, skipped, source, config)):
        if fault := streams.encoding_fault("".join(top), skipped + 1, config):
            raise fault.error(source)
        if top and len(top[-1]) > _HEADER_CHARS:
            raise InputError(
                f"{source}, line {skipped + len(top)}: no line above this one has the column {config.text_field!r}, "
                f"and it is over a header's limit of {_HEADER_CHARS:,} characters. Correct --text-field or the header."
            )
        where = "that line" if config.header_line else f"its first {_HEADER_LINES} lines"
        raise InputError(
            f"{source}, line {skipped + 1}: there is no column {config.text_field!r} in {where}. Name the right one "
            "with --text-field, add a header if there is none, or pass --delimiter or --header-line."
        )
    # A row with only the one name may be a title, such as "Notes" above "id,notes".
    header = min(found, key=lambda header: (header.follows_data, _filled(header.names) == 1, header.line))
    if header.follows_data:
        raise InputError(
            f"{source}, line {header.line}: this row holds {config.text_field!r}, but a row above it is too full "
            f"for a title. If this is the header, pass --header-line {header.line}; if not, correct --text-field."
        )
    return header


def _candidates(top: list[str], skipped: int, delimiter: str, config: ReadConfig) -> Iterator[_Header]:
    rows = _reader(top, delimiter, config, skipinitialspace=True)
    line, fullest = skipped + 1, 0
    for row in itertools.islice(rows, 1 if config.header_line else None):
        if fields.matches(row, config.text_field):
            written = top[line - skipped - 1].rstrip().rstrip(delimiter)
            padded = 0 < written.count(delimiter) == written.count(delimiter + " ")
            yield _Header(row, line, skipped + rows.line_num, delimiter, padded, fullest >= max(_filled(row), 2))
        if row and not row[0].startswith("# "):
            fullest = max(fullest, _filled(row))
        line = skipped + rows.line_num + 1


def _cells(rows: "_Rows", header: _Header, source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    names = [name.strip() for name in header.names]
    columns = [_column(header, wanted, source, config) for _, wanted in config.fields]
    defaults = [fields.value(source.folder_fields, wanted) for _, wanted in config.fields]
    user = columns[1]
    named = max(index for index, name in enumerate(names, 1) if name)
    named_fields = source.folder_fields | {name: None for name in header.names if name.strip()}
    unnamed = [index for index, name in enumerate(names) if not name]
    later_headers = _LaterHeaders(names, user, source)
    widths: set[int] = set()
    for line, row, fault in rows:
        place = f"line {line}"
        if isinstance(row, Fault):
            yield fault or row
        elif not later_headers.is_repeat(row, place):
            # Some programs end each row but the header with a delimiter, or the reverse.
            widths = widths or (set() if fault else {len(names), max(len(row), named)})
            if len(row) in (widths or {len(names)}) and not _filled(row[len(names) :]):
                values = [default if at is None else row[at] for at, default in zip(columns, defaults, strict=True)]
                filled = {f"column {index + 1}": None for index in unnamed if _filled(row[index : index + 1])}
                cells = Cells.of(place, values, named_fields | filled if filled else named_fields)
                yield streams.with_owner(fault, cells, config) if fault else cells
            elif fault:
                yield fault
            elif user is not None and len(row) <= user:
                yield Cells(place, ABSENT, None, [], {})  # A missing id, which may not be skipped.
            else:
                words = (
                    f"the header has {len(names)} cells and this row has {len(row)}. Remove it if it is not data; "
                    "otherwise quote each cell that holds the delimiter or a line break, or pass --delimiter."
                )
                if user is not None:  # Its neighbours may be pieces of the same note, with text in place of an id.
                    raise Fault(place, "cell_count", words).error(source)
                yield Fault(place, "cell_count", words)


def _column(header: _Header, wanted: str | None, source: Source, config: ReadConfig) -> int | None:
    if wanted is None:
        return None
    index = fields.position(header.names, wanted)
    if index is None and fields.value(source.folder_fields, wanted) is ABSENT:
        fault = streams.encoding_fault("".join(header.names), header.line, config)
        raise (fault or Fault(f"line {header.line}", "no_field", fields.missing(wanted, config))).error(source)
    return index


class _LaterHeaders:
    """Finds where another table was joined to this one."""

    def __init__(self, names: list[str], user: int | None, source: Source) -> None:
        self._names, self._user, self._source = _as_names(names), user, source
        self._known = set(self._names) - {""}
        self._ids_have_digits = user is not None
        self._rows = 0

    def is_repeat(self, row: list[str], place: str) -> bool:
        """Guarantee: no row is read by the header of a table whose columns are in other places."""
        cells = _as_names(row)
        if cells == self._names:
            return True
        if self._is_header(cells):
            raise InputError(
                f"{self._source}, {place}: this is a second header, with other columns or in another order. Give each "
                "table as a file of its own. If it is data, rename the columns whose names it holds."
            )
        self._rows += 1
        if self._ids_have_digits:
            self._ids_have_digits = any(map(_DIGIT.search, row[self._user :][:1]))
        return False

    def _is_header(self, cells: list[str]) -> bool:
        """A row of data can hold names too, as 17,patient,text,Hello does below patient,sender,kind,text."""
        if not (shared := self._known.intersection(cells)):
            return False
        if shared == self._known:
            return True
        if any(cell[:1].isdigit() for cell in cells):
            return False
        if len(shared) > 1 and 2 * len(shared) > min(len(self._known), len(cells)):
            return True
        return self._rows > 0 and self._ids_have_digits and not any(map(_DIGIT.search, cells[self._user :][:1]))


def _as_names(row: list[str]) -> list[str]:
    """Without empty cells at the end. A joined file's byte-order mark hides its first quote from the parser."""
    names = [fields.plain(cell).strip('"') if len(cell) <= fields.LONGEST_NAME else cell for cell in row]
    while names and not names[-1]:
        names.pop()
    return names


class _Rows:
    """The rows below a header that are not blank, each with its first line and any fault in its encoding."""

    def __init__(self, lines: Iterable[str | None], header: _Header, source: Source, config: ReadConfig) -> None:
        self._lines, self._header, self._source, self._config = lines, header, source, config
        self._line = header.last_line + 1
        self._taken: list[str] = []
        self._chars = self._delimiters = 0

    def __iter__(self) -> Iterator[tuple[int, list[str] | Fault, Fault | None]]:
        rows = _reader(
            self._feed(), self._header.delimiter, self._config, strict=True, skipinitialspace=self._header.padded
        )
        blanks = streams.Blanks(self._source.name, self._config)
        while True:
            row: list[str] | Fault | None
            try:
                if (row := next(rows, None)) is None:
                    return
            except csv.Error:
                row = Fault(f"line {self._line}", "syntax", _BAD_QUOTES)
                # Going on from inside a cell could take a piece of one person's text for another's id.
                if len(self._taken) > 1 or self._taken[0].count('"') % 2:
                    raise row.error(self._source) from None
            # With one column, a quoted blank is a document and no blank row.
            if isinstance(row, Fault) or "".join(row).strip() or len(row) == len(self._header.names) == 1:
                blanks.end()
                yield self._line, row, streams.encoding_fault("".join(self._taken), self._line, self._config)
            else:
                blanks.add(self._line, self._chars)
            self._line += len(self._taken)
            self._taken, self._chars, self._delimiters = [], 0, 0

    def _feed(self) -> Iterator[str]:
        for line in self._lines:
            if line is None or self._chars + len(line) > self._config.max_record_chars + 1:
                fault = too_long(f"line {self._line}", self._config)
                hint = " A quote that is never closed has the same effect." if self._taken else ""
                raise fault._replace(words=fault.words + hint).error(self._source)
            if len(self._taken) == _MAX_ROW_LINES:
                words = f"the row is longer than the limit of {_MAX_ROW_LINES:,} lines. Close its quote, or split it."
                raise Fault(f"line {self._line}", "too_long", words).error(self._source)
            self._delimiters += line.count(self._header.delimiter)
            if self._delimiters > self._config.max_record_parts:
                raise too_many(f"line {self._line}", "delimiters", self._config).error(self._source)
            self._taken.append(line)
            self._chars += len(line)
            yield line


def _reader(lines: Iterable[str], delimiter: str, config: ReadConfig, **options: Any) -> Any:
    csv.field_size_limit(2**31 - 1)  # The module's own limit is global and small. `_Rows` applies ours.
    options["skipinitialspace"] &= delimiter != " "
    quoting: Any = csv.QUOTE_MINIMAL if config.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell and not cell.isspace())
