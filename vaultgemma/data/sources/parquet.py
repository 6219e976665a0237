"""Parquet and Arrow, a few rows at a time, from only the columns that are asked for. Owns pyarrow."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vaultgemma.data.sources import fields
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Cells, Fault, ReadConfig, too_long
from vaultgemma.errors import InputError
from vaultgemma.storage import files
from vaultgemma.storage.text import is_packed, open_bytes

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff" * 4
_MAGIC = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_FRAMES = (0x184D2204, 0xFD2FB528)  # The first four bytes of LZ4 and of Zstandard.
_MAX_RATIO = 100  # Prose packs to a third or a tenth.
_BYTES_PER_CHAR = 4
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

_Rows = Iterator[tuple[list[Any], dict[str, Any]]]  # For each row, what `Cells.of` takes.


def group_sizes(source: Source) -> list[int] | None:
    """The rows in each row group. None for a file that can be read only from its start, or that `read` will refuse."""
    with files.open_read(source.path) as file:
        try:
            metadata = pq.ParquetFile(file).metadata
            return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        except (pa.ArrowException, OSError, UnicodeError, MemoryError):
            return None


def read(source: Source, config: ReadConfig, span: range | None = None) -> Iterator[Cells | Fault]:
    """All the rows, or a span of whole row groups."""
    number = span.start if span else 0
    with _seekable(source, config) as file:
        try:
            file.seek(0)
            is_arrow = file.read(4) in (_ARROW_FILE, _ARROW_STREAM)
            rows = _arrow_rows(file, source, config) if is_arrow else _parquet_rows(file, source, config, span)
            for values, names in rows:
                number += 1
                yield Cells.of(f"row {number}", values, names)
        except (pa.ArrowException, OSError, UnicodeError, MemoryError):
            # The library's messages can quote values and column names.
            where = f" after row {number}" if number else ""
            raise InputError(
                f"{source} cannot be read{where}: it is cut short, damaged, encrypted, too large for memory, or "
                "neither Parquet nor Arrow. Export it again."
            ) from None


def read_frame(frame: Any, source: Source, config: ReadConfig) -> Iterator[Cells]:
    """A table in memory that speaks Arrow, as those of Polars and pyarrow do."""
    reader = pa.RecordBatchReader.from_stream(frame)
    for number, (values, names) in enumerate(_batch_rows(reader.schema, reader, source, config), 1):
        yield Cells.of(f"row {number}", values, names)


def _parquet_rows(file: IO[bytes], source: Source, config: ReadConfig, span: range | None) -> _Rows:
    # Without a buffer size, a whole column of a row group is read at once.
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    columns, first = _Columns(table.schema_arrow, source, config), 1
    wanted = list(dict.fromkeys(".".join(path) for path in columns.paths if path))
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if span is None or first - 1 in span:
            size = _batch_size(group, first, source, config)
            for batch in table.iter_batches(size, [index], wanted, use_threads=False):
                yield from columns.rows(batch)
        first += group.num_rows


def _arrow_rows(file: IO[bytes], source: Source, config: ReadConfig) -> _Rows:
    if _is_bomb(_unpacked_bytes(file), source.size, config):
        raise _bomb("row 1", config).error(source)
    file.seek(0)
    is_stream, options = file.read(4) == _ARROW_STREAM, pa.ipc.IpcReadOptions(use_threads=False)
    file.seek(0)
    if is_stream:
        batches = reader = pa.ipc.open_stream(file, options=options)
    else:
        reader = pa.ipc.open_file(file, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return _batch_rows(reader.schema, batches, source, config)


def _batch_rows(schema: pa.Schema, batches: Iterable[pa.RecordBatch], source: Source, config: ReadConfig) -> _Rows:
    columns = _Columns(schema, source, config)
    for batch in batches:
        batch.validate(full=True)  # The library trusts offsets, and a damaged one would end the process.
        size = _rows_at_a_time(batch.nbytes, config)
        for start in range(0, batch.num_rows, size):
            yield from columns.rows(batch.slice(start, size))


class _Columns:
    """Where the fields that the flags name are in a schema."""

    def __init__(self, schema: pa.Schema, source: Source, config: ReadConfig) -> None:
        self.paths = [None if name is None else _path(schema, name, source, config) for _, name in config.fields]
        self._defaults = [fields.value(source.folder_fields, name) for _, name in config.fields]
        self._names = source.folder_fields | _tree(schema)

    def rows(self, batch: pa.RecordBatch) -> _Rows:
        columns = []
        for path, default in zip(self.paths, self._defaults, strict=True):
            columns.append(_values(batch, path) if path else itertools.repeat(default, batch.num_rows))
        for text, *rest in zip(*columns, strict=True):
            yield ["" if text is None else text, *rest], self._names


@contextmanager
def _seekable(source: Source, config: ReadConfig) -> Iterator[IO[bytes]]:
    """These formats are read from their end, so a compressed file is unpacked into a nameless temporary file."""
    with files.open_read(source.path) as file:
        # Writers also name a file .parquet.gz when only its pages are compressed.
        if not is_packed(source.path) or file.read(4) in _MAGIC:
            yield file
            return
    with open_bytes(source.path, source.name) as packed, tempfile.TemporaryFile() as file:
        while chunk := packed.read(2**16):
            file.write(chunk)
            if _is_bomb(file.tell(), source.size, config):
                raise _bomb("row 1", config).error(source)
            if file.tell() == len(chunk) and not chunk.startswith(_MAGIC):
                break
        yield file


def _tree(parts: Any) -> dict[str, Any]:
    """A schema as nested dicts of types, in which a field is found as in a record."""
    return {part.name: _tree(part.type) if pa.types.is_struct(part.type) else part.type for part in parts}


def _path(schema: pa.Schema, wanted: str, source: Source, config: ReadConfig) -> list[str] | None:
    """None if the field is in the name of a folder, where a partitioned table keeps it."""
    fields.position(schema.names, wanted)  # Refuses a repeated name, which the tree would hide.
    kind: Any = _tree(schema)
    if (path := fields.path_to(kind, wanted)) is None:
        if fields.value(source.folder_fields, wanted) is not ABSENT or config.is_optional(wanted):
            return None
        raise InputError(f"{source}: {fields.missing(wanted, config, kind)}")
    for name in path:
        kind = kind[name]
    if config.chat and wanted != config.user_field:
        return path  # Each value is checked, as in JSON.
    if wanted in config.list_fields:
        if not (isinstance(kind, _LISTS) and pa.types.is_integer(kind.value_type)):
            raise InputError(
                f"{source}: the column {wanted!r} does not hold lists of whole numbers. Correct --tokens-field."
            )
    elif isinstance(kind, dict) or pa.types.is_nested(kind) or pa.types.is_temporal(kind):
        raise InputError(
            f"{source}: the column {wanted!r} holds lists, records or dates. Name a column of text, or one of ids "
            "with --tokens-field."
        )
    return path


def _batch_size(group: pq.RowGroupMetaData, row: int, source: Source, config: ReadConfig) -> int:
    """Rows to read at once. The library unpacks whole pages, so a giant value must be refused by the metadata."""
    # Not the sizes from `group.column`, which aborts the whole process when the metadata is damaged.
    unpacked, allowed = group.total_byte_size, _allowed_bytes(config)
    if unpacked > allowed * max(group.num_rows, 1):
        raise too_long(f"row {row} or a later one in its group", config).error(source)
    if _is_bomb(unpacked, source.size, config):
        raise _bomb(f"row {row}", config).error(source)
    return _rows_at_a_time(unpacked, config)


def _rows_at_a_time(unpacked: int, config: ReadConfig) -> int:
    """One value of a dictionary can be nearly as large as the whole column, and stand in every row."""
    return min(max(_allowed_bytes(config) // max(unpacked, 1), 4), 256)


def _unpacked_bytes(file: IO[bytes]) -> int:
    """Of an Arrow file's compressed buffers, which the library unpacks before it says how large they are.

    Each is aligned to 8 bytes, and is its length followed by a frame.
    """
    file.seek(0)
    total, previous = 0, b""
    while chunk := file.read(2**20):
        words = np.frombuffer(previous + chunk, "<u8", (len(previous) + len(chunk)) // 8)
        lengths = words[:-1][np.isin(words[1:] & np.uint64(2**32 - 1), _FRAMES)]
        total += sum(lengths[lengths < 2**40].tolist())  # A larger one is text or compressed data that looks alike.
        previous = chunk[-8:]
    return total


def _values(batch: pa.RecordBatch, path: list[str]) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    if pa.types.is_dictionary(column.type):
        # Polars keeps categories as string views, which the library cannot decode.
        is_view = column.type.value_type == pa.string_view()
        dictionary = column.dictionary.cast(pa.large_string()) if is_view else column.dictionary
        column = dictionary.take(column.indices)
    if isinstance(column.type, _LISTS) and pa.types.is_integer(column.type.value_type):
        return column.to_numpy(zero_copy_only=False)  # An array for each row.
    if column.type in (pa.float16(), pa.float32()):
        return column.to_numpy(zero_copy_only=False)  # As Python floats, rounded ids would look exact.
    # As bytes, one value that is not UTF-8 does not take its neighbours with it.
    return (column.cast(pa.large_binary()) if column.type in _STRINGS else column).to_pylist()


def _allowed_bytes(config: ReadConfig) -> int:
    return max(_BYTES_PER_CHAR * config.max_record_chars, 2**20)


def _is_bomb(unpacked: int, packed: int, config: ReadConfig) -> bool:
    return unpacked > max(_allowed_bytes(config), _MAX_RATIO * packed)


def _bomb(place: str, config: ReadConfig) -> Fault:
    words = (
        f"what begins here unpacks to over {_MAX_RATIO} times the file's size, and past the limit of "
        f"{_allowed_bytes(config):,} bytes. If that is as it should be, raise --max-record-chars."
    )
    return Fault(place, "too_long", words)
