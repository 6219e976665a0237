"""Small inputs in every format, and what reading them gives."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from vaultgemma.data.sources.inputs import find
from vaultgemma.data.sources.reading import records, sources_for
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.errors import InputError

PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


def as_table(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), file, **options)
    return file.getvalue()


def as_arrow(rows, new=pa.ipc.new_stream, **options):
    file, table = io.BytesIO(), pa.Table.from_pylist(rows)
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 2)
    return file.getvalue()


def as_text(suffix, rows):
    if suffix == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if suffix == ".json":
        return json.dumps(rows, ensure_ascii=False, indent=2)
    return as_table(rows, delimiter={".csv": ",", ".tsv": "\t"}[suffix])


def as_bytes(suffix, rows):
    if suffix == ".feather":
        return as_arrow(rows, pa.ipc.new_file, compression="lz4")
    if suffix == ".arrow":
        return as_arrow(rows)
    return as_parquet(rows) if suffix == ".parquet" else as_text(suffix, rows).encode()


def save_to_disk(folder, rows):
    """As `datasets` does."""
    folder.mkdir(parents=True)
    (folder / "data-00000-of-00001.arrow").write_bytes(as_arrow(rows))
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": null}')
    return folder


def read_all(inputs, **options):
    config = ReadConfig(**options)
    return [record for found in sources_for(inputs, config) for source in found for record in records(source, config)]


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    (source,) = find([path])
    return list(records(source, ReadConfig(**options)))


def texts(path, content, **options):
    return [record.text for record in read(path, content, **options)]


def refused(path, content, message, **options):
    with pytest.raises(InputError, match=message) as caught:
        read(path, content, **options)
    assert path.name in str(caught.value) and "SECRET" not in str(caught.value).upper()
    assert caught.value.__cause__ is None and (caught.value.__context__ is None or caught.value.__suppress_context__)


def short(value):
    """A test id for a parameter."""
    return value[:24] if isinstance(value, str) and value.isprintable() else ""
