"""The records of a source, checked in the same way whatever its format."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from vaultgemma.data.sources import fields, json_records, streams, tables, tfds, users
from vaultgemma.data.sources.inputs import Source
from vaultgemma.data.sources.record import ABSENT, Broken, Cells, Fault, ReadConfig, Record, too_long
from vaultgemma.errors import InputError

_log = logging.getLogger(__name__)


def records(source: Source, config: ReadConfig) -> Iterator[Record | Broken]:
    """Guarantee: with a user field, every Record has its owner's id; `skip_broken` never excuses a missing one."""
    item = None
    try:
        for item in _read(source, config):
            user = _user(item, source, config) if isinstance(item, Cells) else None
            record = _record(item, user, config) if isinstance(item, Cells) else item
            if isinstance(record, Record):
                yield record
            elif config.skip_broken:
                yield Broken(record.reason, user)
            else:
                raise record._replace(words=f"{record.words} To skip such records, pass --skip-broken.").error(source)
    except fields.AmbiguousError as error:
        where = f"{source}, {error.place}" if error.place else source
        raise InputError(f"{where}: several fields could be {error.wanted!r}. Rename all but one.") from None
    except streams.READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or "it is cut short, or is not what its name says"
        raise InputError(f"{source} cannot be read: {cause}. Repair it or leave it out.") from None
    if item is None and source.format != "text":
        _log.warning("%s holds no records. Check that its export finished.", source)


def documents(sources: Sequence[Source], text_field: str = "text", config: ReadConfig | None = None) -> Iterator[str]:
    """The texts alone. `config` gives the settings other than the fields."""
    config = dataclasses.replace(config or ReadConfig(), text_field=text_field, user_field=None)
    for source in sources:
        yield from (record.text for record in records(source, config) if isinstance(record, Record))


def _read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    if source.format == "tfds":
        return tfds.read(source.path, source.name, config)
    if source.format == "parquet":
        from vaultgemma.data.sources import parquet  # Arrow costs every worker time and memory.

        return parquet.read(source, config)
    return {"text": _whole_file, "json": json_records.read, "table": tables.read}[source.format](source, config)


def _whole_file(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    with streams.open_text(source.path, source.name, config) as file:
        if config.user_field is not None:
            if not file.read(1):  # Such as the _SUCCESS file that Spark leaves among its tables.
                return
            raise InputError(
                f"{source} is plain text, so it has no field {config.user_field!r} to say whose it is. "
                "Put the text and its owner's id in a table or in JSON, or drop --user-field and use --unit document."
            )
        # In chunks, because `read(n)` sets aside n bytes however short the file is.
        chunks, length = [], 0
        while length <= config.max_record_chars and (chunk := file.read(streams.CHUNK)):
            chunks.append(chunk)
            length += len(chunk)
    if length > config.max_record_chars:
        yield too_long("line 1", config)
    else:
        text = "".join(chunks)
        chunks.clear()
        yield streams.encoding_fault(text, 1, config) or Cells("line 1", text, ABSENT)


def _user(cells: Cells, source: Source, config: ReadConfig) -> str | None:
    if config.user_field is None:
        return None
    if cells.user is ABSENT:
        raise InputError(f"{source}, {cells.place}: {fields.missing(config.user_field, config)}")
    try:
        return users.canonical(cells.user)
    except users.BadIdError as error:
        raise InputError(f"{source}, {cells.place}: the user id in {config.user_field!r} {error}.") from None


def _record(cells: Cells, user: str | None, config: ReadConfig) -> Record | Fault:
    if isinstance(text := _text(cells.text, "--text-field", cells.place, config), Fault):
        return text
    if config.prompt_field is None:
        end = config.prompt_end
        return Record(text, user, text.index(end) + len(end) if end and end in text else 0)
    if isinstance(prompt := _text(cells.prompt, "--prompt-field", cells.place, config), Fault):
        return prompt
    if prompt:  # Or a blanked record would not be empty.
        prompt += "\n" if config.prompt_end is None else config.prompt_end
    return Record(prompt + text, user, len(prompt))


def _text(text: Any, flag: str, place: str, config: ReadConfig) -> str | Fault:
    field = config.fields[flag] or ""
    if isinstance(text, Fault):
        return text
    if text is ABSENT:
        return Fault(place, "no_text_field", fields.missing(field, config))
    if not isinstance(text, str | bytes):
        return Fault(place, "not_a_string", f"the field {field!r} is not a string. Correct it or {flag}.")
    try:
        if isinstance(text, bytes):
            text = text.decode()
        elif not text.isascii():
            text.encode()  # JSON can escape half of a surrogate pair.
    except UnicodeError:
        return Fault(place, "encoding", f"the field {field!r} is not valid Unicode. Correct the record.")
    return too_long(place, config) if len(text) > config.max_record_chars else text
