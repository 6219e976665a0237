"""CSV and TSV. The header is the row that names the text field, and its delimiter is the file's."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vaultgemma.data.sources import fields, plain_text
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Cells, Fault, ReadConfig, too_long, too_many
from vaultgemma.errors import InputError
from vaultgemma.storage.text import inner_suffix, open_text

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
    follows_data: bool  # A row above it has as many cells, so this may be a row of data that holds the field's name.


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    with open_text(source.path, source.name, config.encoding) as file:
        lines = plain_text.lines(file, source.name, config)
        skipped = _skip_titles(lines, config)
        top = _top(lines, skipped, source, config)
        if not skipped and all(line and line.isspace() for line in itertools.chain(top, lines)):
            return  # The file is blank.
        header = _header(top, skipped, source, config)
        rest = itertools.chain(top[header.last_line - skipped :], lines)
        yield from _cells(_Rows(rest, header, source, config), header, source, config)


def is_table(source: Source, config: ReadConfig) -> bool:
    """Also a text file that begins with a header, as Excel's "Unicode Text" does, or has one that the flags imply."""
    if source.format != "text":
        return source.format == "table"
    described = bool(config.delimiter or config.header_line or config.user_field or config.prompt_fields)
    if source.is_pipe:  # It cannot be read twice.
        return described
    with open_text(source.path, source.name, config.encoding) as file:
        if not described:
            first = file.readline(plain_text.CHUNK)
            return any(_is_plainly_a_header(first, delimiter, config) for delimiter in "\t,;")
        lines = plain_text.lines(file, source.name, config)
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
    """Pass over the lines above `header_line`, and return how many there were."""
    return sum(1 for _ in itertools.islice(lines, (config.header_line or 1) - 1))


def _top(lines: Iterator[str | None], skipped: int, source: Source, config: ReadConfig) -> list[str]:
    """The first lines, among which the header is sought."""
    top: list[str] = []
    for line in lines:
        if line is None:
            raise too_long(f"line {skipped + len(top) + 1}", config).error(source)
        top.append(line)
        if len(top) == _HEADER_LINES or sum(map(len, top)) >= _HEADER_CHARS:
            break
    return top


def _headers(top: list[str], skipped: int, source: Source, config: ReadConfig) -> list[_Header]:
    """Every row that names the text field, under every delimiter that the file may have."""
    usual = ",;\t|" if inner_suffix(source.path) == ".csv" else "\t,;|"
    announced = re.findall(r'\Asep=([^"\n])$', "".join(top[:1]))  # Excel's way to name it.
    delimiters = config.delimiter or [*announced, *usual]
    short = [line for line in top if len(line) <= _HEADER_CHARS]  # Only the last can be longer.
    return [header for delimiter in delimiters for header in _candidates(short, skipped, delimiter, config)]


def _header(top: list[str], skipped: int, source: Source, config: ReadConfig) -> _Header:
    if not (found := _headers(top, skipped, source, config)):
        if fault := plain_text.encoding_fault("".join(top), skipped + 1, config):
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
    header = min(found, key=_doubt)
    if header.follows_data:
        raise InputError(
            f"{source}, line {header.line}: this row holds {config.text_field!r}, but a row above it is too full "
            f"for a title. If this is the header, pass --header-line {header.line}; if not, correct --text-field."
        )
    return header


def _doubt(header: _Header) -> tuple[bool, bool, int]:
    """What counts against a row being the header, with the weightiest first."""
    may_be_a_title = _filled(header.names) == 1  # Such as "Notes" above "id,notes".
    return header.follows_data, may_be_a_title, header.line


def _candidates(top: list[str], skipped: int, delimiter: str, config: ReadConfig) -> Iterator[_Header]:
    """The rows that name the text field when they are split at this delimiter."""
    rows = _reader(top, delimiter, config, skip_spaces=True)
    line, most_cells_above = skipped + 1, 0
    for row in rows:
        last_line = skipped + rows.line_num
        if fields.matches(row, config.text_field):
            yield _Header(
                names=row,
                line=line,
                last_line=last_line,
                delimiter=delimiter,
                padded=_is_padded(top[line - skipped - 1], delimiter),
                follows_data=most_cells_above >= max(_filled(row), 2),
            )
        if config.header_line:
            return  # The user has said that the header is this row.
        if row and not row[0].startswith("# "):  # A comment is no data, however many commas it has.
            most_cells_above = max(most_cells_above, _filled(row))
        line = last_line + 1


def _is_padded(line: str, delimiter: str) -> bool:
    line = line.rstrip().rstrip(delimiter)
    return delimiter in line and line.count(delimiter) == line.count(delimiter + " ")


def _cells(rows: "_Rows", header: _Header, source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    columns = _Columns(header, source, config)
    later_headers = _LaterHeaders(header.names, columns.user, source)
    for line, row, encoding_fault in rows:
        place = f"line {line}"
        if isinstance(row, Fault):
            yield encoding_fault or row
            continue
        if later_headers.is_repeat(row, place):
            continue
        if not encoding_fault:
            columns.learn_width(row)
        if columns.fit(row):
            cells = columns.cells(row, place)
            yield plain_text.with_owner(encoding_fault, cells, config) if encoding_fault else cells
        elif encoding_fault:
            yield encoding_fault
        elif columns.user is not None and len(row) <= columns.user:
            yield Cells(place, ABSENT, None, [], {})  # A missing id, which may not be skipped.
        else:
            words = (
                f"the header has {len(header.names)} cells and this row has {len(row)}. Remove it if it is not data; "
                "otherwise quote each cell that holds the delimiter or a line break, or pass --delimiter."
            )
            # Its neighbours may be pieces of the same note, with text in place of an id.
            if columns.user is not None:
                raise Fault(place, "cell_count", words).error(source)
            yield Fault(place, "cell_count", words)


class _Columns:
    """Where the fields that the flags name are in a row, and how many cells a row has."""

    def __init__(self, header: _Header, source: Source, config: ReadConfig) -> None:
        self._count = len(header.names)
        self._indices = [_column(header, wanted, source, config) for _, wanted in config.fields]
        self._from_folders = [fields.value(source.folder_fields, wanted) for _, wanted in config.fields]
        self.user = self._indices[1]
        self._fields = source.folder_fields | {name: None for name in header.names if name.strip()}
        self._unnamed = [index for index, name in enumerate(header.names) if not name.strip()]
        self._up_to_last_name = max(count for count, name in enumerate(header.names, 1) if name.strip())
        self._row_width: int | None = None

    def learn_width(self, row: list[str]) -> None:
        """From the first sound row. Some programs end each row but the header with a delimiter, or the reverse."""
        if self._row_width is None:
            self._row_width = max(len(row), self._up_to_last_name)

    def fit(self, row: list[str]) -> bool:
        return len(row) in (self._count, self._row_width) and not _filled(row[self._count :])

    def cells(self, row: list[str], place: str) -> Cells:
        values = []
        for index, from_folder in zip(self._indices, self._from_folders, strict=True):
            values.append(from_folder if index is None else row[index])
        names = self._fields
        for index in self._unnamed:
            if index < len(row) and row[index].strip():  # A column with no name can still say whose the row is.
                names = names | {f"column {index + 1}": None}
        return Cells.of(place, values, names)


def _column(header: _Header, wanted: str | None, source: Source, config: ReadConfig) -> int | None:
    if wanted is None:
        return None
    index = fields.position(header.names, wanted)
    if index is None and fields.value(source.folder_fields, wanted) is ABSENT and not config.is_optional(wanted):
        fault = plain_text.encoding_fault("".join(header.names), header.line, config)
        raise (fault or Fault(f"line {header.line}", "no_field", fields.missing(wanted, config))).error(source)
    return index


class _LaterHeaders:
    """Finds where another table was joined to this one."""

    def __init__(self, names: list[str], user: int | None, source: Source) -> None:
        self._names, self._user, self._source = _as_names([name.strip() for name in names]), user, source
        self._known = set(self._names) - {""}
        self._ids_have_digits = user is not None
        self._rows = 0

    def is_repeat(self, row: list[str], place: str) -> bool:
        """Whether the row is the header again. Any other header is refused.

        Guarantee: no row is read by the header of a table whose columns are in other places.
        """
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
            self._ids_have_digits = self._id_has_digit(row)
        return False

    def _is_header(self, cells: list[str]) -> bool:
        """A row of data can hold names too, as 17,patient,text,Hello does below patient,sender,kind,text."""
        if not (shared := self._known.intersection(cells)):
            return False
        if shared == self._known:
            return True
        if any(cell[:1].isdigit() for cell in cells):
            return False
        is_mostly_names = 2 * len(shared) > min(len(self._known), len(cells))
        if len(shared) > 1 and is_mostly_names:
            return True
        # Every id so far had a digit, and this row has a word in that place.
        return self._rows > 0 and self._ids_have_digits and not self._id_has_digit(cells)

    def _id_has_digit(self, row: list[str]) -> bool:
        return self._user is not None and self._user < len(row) and bool(_DIGIT.search(row[self._user]))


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
        rows = _reader(self._feed(), self._header.delimiter, self._config, skip_spaces=self._header.padded, strict=True)
        blanks = plain_text.Blanks(self._source.name, self._config)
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
                yield self._line, row, plain_text.encoding_fault("".join(self._taken), self._line, self._config)
            else:
                blanks.add(self._line, self._chars)
            self._line += len(self._taken)
            self._taken, self._chars, self._delimiters = [], 0, 0

    def _feed(self) -> Iterator[str]:
        """The lines for the parser, which would itself hold a row of any size."""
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


def _reader(
    lines: Iterable[str], delimiter: str, config: ReadConfig, *, skip_spaces: bool, strict: bool = False
) -> Any:
    csv.field_size_limit(2**31 - 1)  # The module's own limit is global and small. `_Rows` applies ours.
    skip_spaces = skip_spaces and delimiter != " "
    quoting: Any = csv.QUOTE_MINIMAL if config.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=skip_spaces, strict=strict)


def _filled(row: list[str]) -> int:
    """How many cells are not blank."""
    return sum(1 for cell in row if cell and not cell.isspace())
