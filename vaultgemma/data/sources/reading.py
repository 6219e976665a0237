"""The records of a source, checked in the same way whatever its format."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vaultgemma.data.sources import fields, in_memory, json_records, streams, tables, tfds, users
from vaultgemma.data.sources.inputs import Inputs, Source, find_by_input
from vaultgemma.data.sources.record import ABSENT, Broken, Cells, Fault, ReadConfig, Record, too_long
from vaultgemma.errors import InputError

_log = logging.getLogger(__name__)
_MOST_LISTED, _LONGEST_LISTED = 20, 40
_LAYOUT = "Write one object for each record, on lines or in one array, as pandas' to_json(orient='records') does."


def sources_for(inputs: Inputs, config: ReadConfig) -> list[list[Source]]:
    """Each input's sources. A setting that none of them would use is refused."""
    found = find_by_input(inputs, config.split)
    sources = [source for named in found for source in named]
    if config.encoding and not any(source.format in ("text", "json", "table") for source in sources):
        raise InputError("--encoding is for text, JSON and CSV files, and no input is one. Leave it out.")
    for_tables = {
        "--delimiter": config.delimiter,
        "--header-line": config.header_line,
        "--no-quotes": not config.quotes,
    }
    flags = [flag for flag, value in for_tables.items() if value]
    if all(source.format == "text" for source in sources):
        flags += ["--text-field"] if config.text_field != ReadConfig.text_field else []
        flags += ["--prompt-field"] if config.prompt_fields else []
    if flags and not any(_is_table(source, config) for source in sources):
        raise InputError(
            f"{flags[0]} does not apply to {sources[0]}{' or to any other input' if sources[1:] else ''}. Leave it "
            f"out. A text file is read as a table only if --delimiter is given and its header has the column "
            f"{config.text_field!r}."
        )
    return found


def records(source: Source, config: ReadConfig, *, only_text: bool = False) -> Iterator[Record | Broken]:
    """Guarantee: with a user field, every Record has its owner's id; `skip_broken` never excuses a missing one.

    With `only_text`, a record is refused if it has a field that no flag names, since that may say whose it is.
    """
    item, checked = None, None
    try:
        for item in _read(source, config):
            if only_text and isinstance(item, Cells) and item.text is not ABSENT and item.fields is not checked:
                _check_only_text(item, source, config)
                checked = item.fields  # The rows of a table share theirs.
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
        raise _unreadable(source, error) from None
    if item is None and source.format != "text":
        _log.warning("%s holds no records. Check that its export finished.", source)


def documents(
    sources: Sequence[Source], text_field: str | None = None, config: ReadConfig | None = None
) -> Iterator[str]:
    """The texts alone."""
    config = (config or ReadConfig()).with_fields(text_field=text_field)
    for source in sources:
        yield from (record.text for record in records(source, config) if isinstance(record, Record))


def _read(source: Source, config: ReadConfig) -> Iterator[Cells | Fault]:
    if source.format == "tfds":
        return tfds.read(source.path, source.name, config)
    if source.format == "columns":
        from vaultgemma.data.sources import parquet  # Arrow costs every worker time and memory.

        return parquet.read(source, config)
    if tables.is_table(source, config):
        return tables.read(source, config)
    return {"text": _whole_file, "json": json_records.read, "memory": in_memory.read}[source.format](source, config)


def _is_table(source: Source, config: ReadConfig) -> bool:
    try:
        return tables.is_table(source, config)
    except streams.READ_ERRORS as error:
        raise _unreadable(source, error) from None


def _unreadable(source: Source, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or "it is cut short, or is not what its name says"
    return InputError(f"{source} cannot be read: {cause}. Repair it or leave it out.")


def _check_only_text(cells: Cells, source: Source, config: ReadConfig) -> None:
    if not (others := fields.others(cells.fields, config)):
        return
    listed = [repr(name) for name in others if len(name) <= _LONGEST_LISTED][:_MOST_LISTED]  # A longer one may be text.
    if len(listed) < len(others):
        listed.append(f"{len(others) - len(listed):,} not shown")
    raise InputError(
        f"{source}, {cells.place}: the record has other fields ({', '.join(listed)}), so choose what ε protects. "
        "If one says whose the record is, pass --unit user --user-field NAME. If no person has two records, pass "
        "--unit document. --unit sequence protects only runs of --seq-len tokens. For public text, pass --public."
    )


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
        yield streams.encoding_fault(text, 1, config) or Cells.of_text("line 1", text, config)


def _user(cells: Cells, source: Source, config: ReadConfig) -> str | None:
    if config.user_field is None:
        return None
    if cells.user is ABSENT:
        raise InputError(f"{source}, {cells.place}: {fields.missing(config.user_field, config)}")
    if _is_header(cells, config):
        raise InputError(
            f"{source}, {cells.place}: its id and its text are names of fields, as where tables with their columns in "
            "different orders were joined. Join them by the columns' names, or give each as a file of its own."
        )
    try:
        return users.canonical(cells.user)
    except users.BadIdError as error:
        raise InputError(f"{source}, {cells.place}: the user id in {config.user_field!r} {error}.") from None


def _is_header(cells: Cells, config: ReadConfig) -> bool:
    """A joined table keeps its second header as a record when it is converted to another format."""
    values = [cells.text, cells.user]
    if not all(isinstance(value, str | bytes) and 0 < len(value) <= fields.LONGEST_NAME for value in values):
        return False
    text, user = (fields.plain(value if isinstance(value, str) else value.decode(errors="replace")) for value in values)
    in_place = (text, user) == (fields.plain(config.text_field), fields.plain(config.user_field))
    return not in_place and {text, user} <= set(map(fields.plain, cells.fields))


def _record(cells: Cells, user: str | None, config: ReadConfig) -> Record | Fault:
    if isinstance(text := _text(cells.text, "--text-field", config.text_field, cells, config), Fault):
        return text
    if not config.prompt_fields:
        end = config.prompt_end
        return Record(text, user, text.index(end) + len(end) if end and end in text else 0)
    parts = []
    for field, value in zip(config.prompt_fields, cells.prompts, strict=True):
        is_null = value is None or (isinstance(value, float) and math.isnan(value))
        if isinstance(part := _text("" if is_null else value, "--prompt-field", field, cells, config), Fault):
            return part
        parts.append(part)
    if prompt := "\n".join(filter(None, parts)):  # Or a blanked record would not be empty.
        prompt += "\n" if config.prompt_end is None else config.prompt_end
    return Record(prompt + text, user, len(prompt))


def _text(text: Any, flag: str, field: str, cells: Cells, config: ReadConfig) -> str | Fault:
    place = cells.place
    if isinstance(text, Fault):
        return text
    if text is ABSENT:
        words = fields.missing(field, config)
        if any(isinstance(value, Mapping | list) for value in cells.fields.values()):
            words += f" A name such as a.b reaches into an object, but not into lists or objects of records. {_LAYOUT}"
        return Fault(place, "no_text_field", words)
    if isinstance(text, Mapping | list):
        words = f"the field {field!r} is not a string but a list or an object, as in a table saved by columns."
        return Fault(place, "not_a_string", f"{words} {_LAYOUT}")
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
