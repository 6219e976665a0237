"""Parquet, a few rows at a time, from only the columns that are asked for."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vaultgemma.data.sources import fields, streams
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Cells, Fault, ReadConfig, too_long
from vaultgemma.errors import InputError

_MAGIC = b"PAR1"
_MAX_RATIO = 100  # Prose packs to a third or a tenth.
_BYTES_PER_CHAR = 4
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    number = 0
    with _seekable(source, config) as file:
        try:
            # Without a buffer size, a whole column of a row group is read at once.
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            wanted = config.fields.values()
            paths = [None if name is None else _path(table.schema_arrow, name, source, config) for name in wanted]
            columns = list(dict.fromkeys(".".join(path) for path in paths if path))
            for group in range(table.num_row_groups):
                size = _batch_size(table.metadata.row_group(group), number + 1, source, config)
                for batch in table.iter_batches(size, [group], columns, use_threads=False):
                    values = (_values(batch, path) if path else itertools.repeat(ABSENT) for path in paths)
                    for text, user, prompt in zip(*values, strict=False):
                        number += 1
                        yield Cells(
                            f"row {number}", "" if text is None else text, user, "" if prompt is None else prompt
                        )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError):
                raise
            # The library's messages can quote values and column names.
            where = f" after row {number}" if number else ""
            raise InputError(
                f"{source} cannot be read{where}: it is cut short, damaged, encrypted or not Parquet. Export it again."
            ) from None


@contextmanager
def _seekable(source: Source, config: ReadConfig) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a compressed file is unpacked into a temporary file that has no name."""
    with source.path.open("rb") as file:
        # Writers also name a file .parquet.gz when only its pages are compressed.
        if not streams.is_compressed(source.path) or file.peek(4).startswith(_MAGIC):
            yield file
            return
    with streams.open_bytes(source.path) as packed, tempfile.TemporaryFile() as file:
        while chunk := packed.read(streams.CHUNK):
            file.write(chunk)
            if _is_bomb(file.tell(), source.size, config):
                raise _bomb("row 1", config).error(source)
            if file.tell() == len(chunk) and not chunk.startswith(_MAGIC):
                break
        yield file


def _path(schema: pa.Schema, wanted: str, source: Source, config: ReadConfig) -> list[str]:
    def tree(parts: Any) -> dict[str, Any]:
        return {part.name: tree(part.type) if pa.types.is_struct(part.type) else part.type for part in parts}

    fields.position(schema.names, wanted)  # Refuses a repeated name, which the tree would hide.
    kind: Any = tree(schema)
    if (path := fields.path_to(kind, wanted)) is None:
        raise InputError(f"{source}: {fields.missing(wanted, config)}")
    for name in path:
        kind = kind[name]
    if isinstance(kind, dict) or pa.types.is_nested(kind) or pa.types.is_temporal(kind):
        raise InputError(f"{source}: the column {wanted!r} holds lists, records or dates. Name a column of text.")
    return path


def _batch_size(group: pq.RowGroupMetaData, row: int, source: Source, config: ReadConfig) -> int:
    """Rows to read at once. The library unpacks whole pages, so a giant value must be refused by the metadata."""
    # Not the sizes from `group.column`, which aborts the whole process when the metadata is damaged.
    unpacked, allowed = group.total_byte_size, _allowed_bytes(config)
    if unpacked > allowed * max(group.num_rows, 1):
        raise too_long(f"row {row} or a later one in its group", config).error(source)
    if _is_bomb(unpacked, source.size, config):
        raise _bomb(f"row {row}", config).error(source)
    # One value of a dictionary can be nearly as large as the whole column, and stand in every row.
    return min(max(allowed // max(unpacked, 1), 4), 256)


def _values(batch: pa.RecordBatch, path: list[str]) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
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
