"""The records of a source, checked in the same way whatever its format."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vaultgemma.data.sources import (
    conversations,
    fields,
    ids,
    in_memory,
    json_records,
    megatron,
    plain_text,
    tables,
    tfds,
    users,
)
from vaultgemma.data.sources.ids import Vocabulary
from vaultgemma.data.sources.inputs import Inputs, Source, find_by_input
from vaultgemma.data.sources.record import ABSENT, Broken, Cells, Fault, ReadConfig, Record, too_long
from vaultgemma.errors import InputError
from vaultgemma.storage.text import refusing_damage

_log = logging.getLogger(__name__)
_HOLD_LISTS = ("json", "columns", "array_record", "tfds", "memory")
_MOST_LISTED, _LONGEST_LISTED = 20, 40
_LAYOUT = "Write one object for each record, on lines or in one array, as pandas' to_json(orient='records') does."


def sources_for(inputs: Inputs, config: ReadConfig) -> list[list[Source]]:
    """Each input's sources. A setting that none of them would use is refused."""
    found = find_by_input(inputs, config.split)
    refuse_unused(config, list(itertools.chain.from_iterable(found)))
    return found


def refuse_unused(config: ReadConfig, sources: list[Source], configs: Sequence[ReadConfig] | None = None) -> None:
    """`configs` has one for each source, where some have fields of their own in place of those in `config`."""
    pairs = list(zip(sources, configs or [config] * len(sources), strict=True))
    if config.encoding and not any(source.format in ("text", "json", "table") for source in sources):
        raise InputError("--encoding is for text, JSON and CSV files, and no input is one. Leave it out.")
    if config.tokens_field and not any(
        source.format in _HOLD_LISTS and own.tokens_field == config.tokens_field for source, own in pairs
    ):
        raise InputError(
            f"--tokens-field does not apply to {sources[0]}{' or to any other input' if len(sources) > 1 else ''}. It "
            "names a list in JSON, Parquet, Arrow, ArrayRecord or TFDS. Leave it out."
        )
    only_for_tables = {
        "--delimiter": config.delimiter,
        "--header-line": config.header_line,
        "--no-quotes": not config.quotes,
    }
    texts = [(source, own) for source, own in pairs if not is_tokenized(source, own)]
    if config.text_field != ReadConfig.text_field and all(own.text_field != config.text_field for _, own in texts):
        raise InputError("--text-field applies to no input: each holds ids, or has a field of its own. Leave it out.")
    if all(source.format == "text" for source, _ in texts):  # These have no fields, unless they are tables.
        only_for_tables["--text-field"] = config.text_field != ReadConfig.text_field
        only_for_tables["--prompt-field"] = bool(config.prompt_fields)
    given = [flag for flag, value in only_for_tables.items() if value]
    if given and not any(tables.is_table(source, own) for source, own in texts):
        others = " or to any other input" if len(sources) > 1 else ""
        raise InputError(
            f"{given[0]} does not apply to {sources[0]}{others}. Leave it out. A text file is read as a table only if "
            f"--delimiter is given and its header has the column {config.text_field!r}."
        )


def is_tokenized(source: Source, config: ReadConfig) -> bool:
    return source.format == "megatron" or (config.tokens_field is not None and source.format in _HOLD_LISTS)


def spans(source: Source, config: ReadConfig, size: int) -> list[range] | None:
    """The source's records in parts of about `size` bytes, or TFDS's by shard. None if it can only be read whole."""
    with refusing_damage(source.name):
        if source.format == "tfds":
            counts: list[int] | None = tfds.shard_sizes(source.path, source.name, config)
            bounds = [0, *itertools.accumulate(counts or ())]
        elif source.size <= size or source.format not in ("megatron", "array_record", "columns"):
            return None
        elif source.format == "columns":
            if (counts := _reader_of(source).group_sizes(source)) is None:
                return None
            edges = [0, *itertools.accumulate(counts)]
            bounds = [*edges[:: max(len(counts) * size // source.size, 1)], edges[-1]]
        else:
            count, parts = _reader_of(source).count(source), -(-source.size // size)
            bounds = [count * part // parts for part in range(parts + 1)]
    return [range(*ends) for ends in itertools.pairwise(bounds) if ends[0] < ends[1]] or None


def records(
    source: Source,
    config: ReadConfig,
    *,
    only_text: bool = False,
    span: range | None = None,
    vocabulary: Vocabulary | None = None,
) -> Iterator[Record | Broken]:
    """A source's records, in order. A broken one is refused, or with `skip_broken` comes as a `Broken`.

    With `only_text`, a record is refused if it has a field that no flag names, since that may say whose it is.
    `span` is one of the source's `spans`. Ids are read only with the `vocabulary` to check them against.

    Guarantee: with a user field, every Record has its owner's id; `skip_broken` never excuses a missing one.
    """
    is_empty, checked_fields = True, None
    if config.chat:
        _check_holds_conversations(source, config)
    if not is_tokenized(source, config):
        config, vocabulary = dataclasses.replace(config, tokens_field=None), None
    elif vocabulary is None:
        raise InputError(f"{source} holds ids, and this needs text. Give the text that they were made from.")
    elif config.has_prompts:
        raise InputError(f"--prompt-field and --prompt-end apply to text, and {source} holds ids. Leave one out.")
    try:
        with refusing_damage(source.name):
            for found in _read(source, config, span, vocabulary):
                is_empty = False
                if isinstance(found, Fault):
                    yield _skipped(found, None, source, config)
                    continue
                if only_text and found.fields is not checked_fields and _is_a_record(found, config):
                    _check_only_text(found, source, config)
                    checked_fields = found.fields  # The rows of a table share theirs.
                user = _user(found, source, config)
                if config.chat:
                    record = conversations.record(found, user, config)
                elif vocabulary is None:
                    record = _record(found, user, config)
                else:
                    own = ids.of(found, source, config, vocabulary)
                    record = own if isinstance(own, Fault) else Record("", user, ids=own)
                yield record if isinstance(record, Record) else _skipped(record, user, source, config)
    except fields.AmbiguousError as error:
        where = f"{source}, {error.place}" if error.place else source
        raise InputError(f"{where}: several fields could be {error.wanted!r}. Rename all but one.") from None
    if is_empty and source.format != "text":
        _log.warning("%s holds no records. Check that its export finished.", source)


def documents(
    sources: Sequence[Source], text_field: str | None = None, config: ReadConfig | None = None
) -> Iterator[str]:
    """The texts alone."""
    config = (config or ReadConfig()).with_fields(text_field=text_field)
    for source in sources:
        yield from (record.text for record in records(source, config) if isinstance(record, Record))


def _read(
    source: Source, config: ReadConfig, span: range | None, vocabulary: Vocabulary | None
) -> Iterator[Cells | Fault]:
    if source.format == "tfds":
        return tfds.read(source.path, source.name, config, span)
    if source.format == "megatron" and vocabulary:
        return megatron.read(source, config, span, vocabulary.eos_id)
    if source.format in ("columns", "array_record"):
        return _reader_of(source).read(source, config, span)
    if tables.is_table(source, config):
        return tables.read(source, config)
    readers = {"text": plain_text.read, "json": json_records.read, "memory": in_memory.read}
    return readers[source.format](source, config)


def _reader_of(source: Source) -> Any:
    """Late, or Arrow and protobuf would cost every worker time and memory."""
    if source.format == "columns":
        from vaultgemma.data.sources import parquet

        return parquet
    from vaultgemma.data.sources import array_records

    return array_records if source.format == "array_record" else megatron


def _skipped(fault: Fault, user: str | None, source: Source, config: ReadConfig) -> Broken:
    if not config.skip_broken:
        raise fault._replace(words=f"{fault.words} To skip such records, pass --skip-broken.").error(source)
    return Broken(fault.reason, user)


def _check_holds_conversations(source: Source, config: ReadConfig) -> None:
    if source.format in _HOLD_LISTS or (tables.is_table(source, config) and not config.finds_chat_fields):
        return
    raise InputError(
        f"Conversations are read from JSON and Parquet, and {source} is neither. For a table, give `vaultgemma "
        "prepare` --chat and the columns: the user's with --prompt-field and the assistant's with --text-field."
    )


def _is_a_record(cells: Cells, config: ReadConfig) -> bool:
    """If not, that is the fault to report."""
    if config.finds_chat_fields:
        return any(fields.path_to(cells.fields, name) for name in config.telling_fields)
    return cells.text is not ABSENT


def _check_only_text(cells: Cells, source: Source, config: ReadConfig) -> None:
    if not (others := fields.others(cells.fields, config)):
        return
    otherwise = "--unit sequence protects only runs of --seq-len tokens. For public text, pass --public."
    if config.chat:  # `finetune` says this too, and has neither flag.
        otherwise = "For public text, run `vaultgemma prepare` with --public."
    listed = [repr(name) for name in others if len(name) <= _LONGEST_LISTED][:_MOST_LISTED]  # A longer one may be text.
    if len(listed) < len(others):
        listed.append(f"{len(others) - len(listed):,} not shown")
    raise InputError(
        f"{source}, {cells.place}: the record has other fields ({', '.join(listed)}), so choose what ε protects. "
        "If one says whose the record is, pass --unit user --user-field NAME. If no person has two records, pass "
        f"--unit document. {otherwise}"
    )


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
        if config.prompt_end and config.prompt_end in text:
            return Record(text, user, text.index(config.prompt_end) + len(config.prompt_end))
        return Record(text, user)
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
    """The value of `field`, which `flag` names, as a string that is valid Unicode and within the limit."""
    place = cells.place
    if isinstance(text, Fault):
        return text
    if text is ABSENT:
        words = fields.missing(field, config, cells.fields)
        if any(isinstance(value, Mapping | list) for value in cells.fields.values()):
            words += f" A name such as a.b reaches into an object, but not into lists or objects of records. {_LAYOUT}"
        return Fault(place, "no_text_field", words)
    if isinstance(text, list | np.ndarray) and len(text) and isinstance(text[0], int | np.integer):
        words = f"the field {field!r} is not a string but a list of numbers. If they are ids, use --tokens-field."
        return Fault(place, "not_a_string", words)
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
