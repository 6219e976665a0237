"""Records that a Python program holds: dicts, or a data frame."""

from collections.abc import Iterator, Mapping
from typing import Any

from vaultgemma.data.sources import fields
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import Cells, Fault, ReadConfig


def read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    rows = source.rows
    if hasattr(rows, "iloc"):
        yield from _pandas(rows, config)
    elif hasattr(rows, "__arrow_c_stream__"):
        from vaultgemma.data.sources import parquet  # Arrow costs time and memory.

        yield from parquet.read_frame(rows, source, config)
    else:
        for number, record in enumerate(rows, 1):
            if isinstance(record, Mapping):
                yield fields.cells(record, f"record {number}", config)
            else:
                words = f'not a dict. Give each record as {{"{config.document_field}": "..."}}.'
                yield Fault(f"record {number}", "not_an_object", words)


def _pandas(frame: Any, config: ReadConfig) -> Iterator[Cells]:
    """Not by way of Arrow, which refuses a column that holds both 17 and "17"."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = list(frame.columns)
    for _, wanted in config.fields:
        if wanted:
            fields.position(names, wanted)  # Refuses a repeated name, which a dict would hide.
    # As NumPy's own numbers: as Python floats, ids that float32 has rounded would look exact.
    columns = [frame.iloc[:, index].array for index in range(len(names))]
    for number, (*values, nulls) in enumerate(zip(*columns, frame.isna().to_numpy(), strict=True), 1):
        record = {name: None if null else value for name, value, null in zip(names, values, nulls, strict=True)}
        cells = fields.cells(record, f"row {number}", config)
        yield cells._replace(text="") if cells.text is None else cells  # A null is an empty document, as in Parquet.
