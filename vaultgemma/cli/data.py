"""The commands that turn text into training data."""

import collections
import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from vaultgemma.cli.output import Json, show
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.errors import InputError


def _reading(*names: str, **options: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Reading", **options)


_FIELD = "[INPUT=]FIELD"
_Public = Annotated[bool, typer.Option("--public", help="Declare that nothing in the inputs needs protection.")]
_TextField = Annotated[str, _reading(help="The field of each record that holds its text.")]
_Encoding = Annotated[str | None, _reading(help="Of files without a byte-order mark, if not UTF-8.")]
_SkipBroken = Annotated[bool, _reading("--skip-broken", help="Skip and count broken records instead of stopping.")]
_Delimiter = Annotated[str | None, _reading(help="Of a table, if its header does not show it: a character, or tab.")]
_HeaderLine = Annotated[int | None, _reading(help="The line of a table's header, if it cannot be found.")]
_NoQuotes = Annotated[bool, _reading("--no-quotes", help="In a table, quotes are ordinary characters.")]
_Split = Annotated[
    str | None, _reading(help="Of a data set (by default train), or of files that are named for theirs.")
]
_MaxRecordChars = Annotated[int, _reading(help="Longer records and text files are refused.")]
# `finetune` has these flags too.
DeclaredUnits = Annotated[
    int | None, typer.Option(help="Hide who is present at no cost in ε: pad to this bound, known without the data.")
]
CountEpsilon = Annotated[
    float | None, typer.Option(help="The ε of the random padding that hides who is present. For users, 0.1.")
]
PublicCount = Annotated[
    bool, typer.Option("--public-count", help="Disclose the exact number of users, and so who is present.")
]
Budget = Annotated[float | None, typer.Option(help="A cap on the total ε of all runs on this data.")]
Account = Annotated[
    str | None,
    typer.Option(metavar="DATA|DIR", help="Share the account of a folder with the same people, or keep it there."),
]


def tokenizer(
    public_inputs: Annotated[list[str], typer.Argument(help="Files or folders of text that you declare public.")],
    vocab_size: Annotated[int, typer.Option(help="Pieces, with 256 bytes and 4 special ones.")],
    out: Annotated[Path, typer.Option(help="The model file to create.")],
    public: _Public = False,
    text_field: _TextField = "text",
    encoding: _Encoding = None,
    skip_broken: _SkipBroken = False,
    delimiter: _Delimiter = None,
    header_line: _HeaderLine = None,
    no_quotes: _NoQuotes = False,
    split: _Split = None,
    max_record_chars: _MaxRecordChars = ReadConfig.max_record_chars,
    as_json: Json = False,
) -> None:
    """Train a lossless SentencePiece tokenizer. Its pieces quote the inputs, so never give it private text."""
    from vaultgemma.data import tokenizer as tokenizers

    reading = _read_config(encoding, skip_broken, delimiter, header_line, no_quotes, split, max_record_chars)
    size = tokenizers.train(public_inputs, out, vocab_size, text_field, public=public, reading=reading).vocab_size
    show(as_json, {"vocab_size": size, "path": str(out)}, f"Wrote a tokenizer of {size:,} pieces to {out}.")


def prepare(
    inputs: Annotated[list[str], typer.Argument(help="Files of text or ids, folders, gs:// URLs, or tfds:NAME.")],
    out: Annotated[str, typer.Option(help="The folder or gs:// URL to create.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence.")],
    tokenizer: Annotated[
        str, typer.Option(metavar="FILE|MODEL|bytes", help="A .model, a tokenizer.json, a model's, or plain bytes.")
    ],
    unit: Annotated[
        str | None,
        typer.Option(
            metavar="sequence|document|user", help="The unit of privacy. Needed if the records have other fields."
        ),
    ] = None,
    user_field: Annotated[
        list[str] | None, typer.Option(metavar=_FIELD, help="With --unit user: the field that holds a user's id.")
    ] = None,
    public: _Public = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Read conversations, and write them with the template of --tokenizer MODEL.")
    ] = False,
    overflow: Annotated[
        str | None,
        typer.Option(
            metavar="truncate|drop",
            help="Keep each example whole, and do this if it is too long. With --chat, truncate by default.",
        ),
    ] = None,
    prompt_field: Annotated[
        list[str] | None, typer.Option(metavar=_FIELD, help="A field that holds a prompt, or a part of one.")
    ] = None,
    prompt_end: Annotated[
        str | None,
        typer.Option(help=r"What ends a prompt, such as \n: put after --prompt-field, or sought in the text."),
    ] = None,
    filter: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Change a filter's setting.")] = None,
    no_filters: Annotated[bool, typer.Option("--no-filters", help="Keep every document as it is.")] = False,
    decontaminate: Annotated[list[Path] | None, typer.Option(help="Drop text from this benchmark file.")] = None,
    weight: Annotated[list[float] | None, typer.Option(help="Once for each input: its share of the mix.")] = None,
    allow_private_tokenizer: Annotated[
        bool, typer.Option("--allow-private-tokenizer", help="Accept one that was trained on the inputs. NOT PRIVATE.")
    ] = False,
    declared_units: DeclaredUnits = None,
    count_epsilon: CountEpsilon = None,
    public_count: PublicCount = False,
    budget: Budget = None,
    budget_delta: Annotated[
        float | None, typer.Option(help="The cap's δ. By default the first run's, and at most 1e-5.")
    ] = None,
    account: Account = None,
    validation: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Set this share of the units aside, for private scores.")
    ] = None,
    validation_out: Annotated[str | None, typer.Option(help="The folder or gs:// URL for those units.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes to use. By default, one for each core.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS|auto", help="Run on this Ray cluster instead.")] = None,
    scratch: Annotated[
        str | None,
        typer.Option(help="A folder or gs:// URL for the work, which holds the text. By default with --out."),
    ] = None,
    text_field: Annotated[
        list[str] | None, _reading(metavar=_FIELD, help="The field that holds a record's text, by default text.")
    ] = None,
    tokens_field: Annotated[
        list[str] | None, _reading(metavar=_FIELD, help="The field that holds a list of ids, to read in place of text.")
    ] = None,
    encoding: _Encoding = None,
    skip_broken: _SkipBroken = False,
    delimiter: _Delimiter = None,
    header_line: _HeaderLine = None,
    no_quotes: _NoQuotes = False,
    split: _Split = None,
    max_record_chars: _MaxRecordChars = ReadConfig.max_record_chars,
    as_json: Json = False,
) -> None:
    """Filter, redact and tokenize text, and pack it into the units that `train` samples."""
    from vaultgemma.data import prepare as preparation
    from vaultgemma.data.sequences import read_manifest
    from vaultgemma.data.stages import padding
    from vaultgemma.data.stages.card import CARD_NAME
    from vaultgemma.storage import files

    reading = _read_config(encoding, skip_broken, delimiter, header_line, no_quotes, split, max_record_chars)
    if prompt_end:
        prompt_end = prompt_end.replace(r"\n", "\n").replace(r"\t", "\t")
    for_all, for_one = _fields(
        inputs, text_field=text_field, tokens_field=tokens_field, user_field=user_field, prompt_field=prompt_field
    )
    prepared = preparation.prepare(
        inputs,
        out,
        sequence_length=seq_len,
        tokenizer=tokenizer,
        chat=chat,
        overflow=overflow,
        filters=filter_config(no_filters, filter or []),
        unit=unit,
        fields=for_one,
        reading=dataclasses.replace(reading, prompt_end=prompt_end, **for_all),
        decontaminate=decontaminate or (),
        weights=weight or None,
        allow_private_tokenizer=allow_private_tokenizer,
        public=public,
        declared_units=declared_units,
        count_epsilon=count_epsilon,
        public_count=public_count,
        budget=budget,
        budget_delta=budget_delta,
        account=account,
        validation=validation,
        validation_out=validation_out,
        workers=workers,
        ray_address=ray,
        scratch=scratch,
    )
    owners = "" if prepared.unit == "sequence" else f" of {prepared.units:,} {prepared.unit}s"
    lines = [
        f"Wrote {prepared.sequences:,} sequences ({prepared.tokens:,} tokens){owners} to {out}, from "
        f"{prepared.documents_kept:,} of {prepared.documents_read:,} documents."
    ]
    dropped = {reason: count for reason, count in prepared.dropped.items() if reason != "for_validation"}
    for title, counts in (("Dropped", dropped), ("Redacted", prepared.redactions)):
        if counts:
            listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
            lines.append(f"{title}: {listed}.")
    if prepared.truncated:
        lines.append(f"Truncated: {prepared.truncated:,}.")
    if aside := prepared.validation:
        lines.append(f"Set {aside.units:,} {aside.unit}s ({aside.tokens:,} tokens) aside, in {validation_out}.")
    if declared_units or count_epsilon or public_count or (unit == "user" and not public):
        lines.append(padding.in_words(read_manifest(files.stored_path(out))))
    lines.append(f"The data card is {out.rstrip('/')}/{CARD_NAME}.")
    show(as_json, dataclasses.asdict(prepared), "\n".join(lines))


def mix(
    data: Annotated[list[str], typer.Argument(help="Prepared folders, or mixes, with one tokenizer, length and unit.")],
    out: Annotated[str, typer.Option(help="The folder to create. It names the sources, which must stay.")],
    weights: Annotated[
        str | None, typer.Option(metavar="5,3,2", help="Each folder's share. Without them, all of each is taken.")
    ] = None,
    tokens: Annotated[
        float | None, typer.Option(help="The size of the mix, such as 1e12. By default, the most that fits.")
    ] = None,
    weigh: Annotated[
        str | None,
        typer.Option(
            metavar="tokens|units",
            help="What the weights are shares of: tokens, but for private documents or users you must choose.",
        ),
    ] = None,
    disjoint_users: Annotated[
        bool, typer.Option("--disjoint-users", help="Declare that no person is a user in two of the folders.")
    ] = False,
    allow_overlap: Annotated[
        bool, typer.Option("--allow-overlap", help="Accept private folders that share much of their text.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Mix prepared folders in given shares, without copying or repeating any tokens."""
    from vaultgemma.data import mixing

    try:
        shares = None if weights is None else [float(weight) for weight in weights.split(",")]
    except ValueError:
        raise InputError(f"--weights is {weights!r}. Give a number for each folder, as in 5,3,2.") from None
    mixed = mixing.mix(
        data,
        out,
        weights=shares,
        tokens=tokens,
        weigh=weigh,
        disjoint_users=disjoint_users,
        allow_overlap=allow_overlap,
    )
    show(as_json, dataclasses.asdict(mixed), mixed.in_words())


def declare_public(
    folder: Annotated[str, typer.Argument(help="A prepared folder in which nothing needs protection.")],
    as_json: Json = False,
) -> None:
    """Declare prepared data public where it lies, as `prepare --public` would have."""
    from vaultgemma.data import public

    public.declare(folder)
    words = f"{folder} is declared public. It can be held-out data, or the text of a sweep."
    show(as_json, {"path": folder, "public": True}, words)


def _fields(inputs: list[str], **given: list[str] | None) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """The fields that are named for all inputs, and by its number those that are named for one, as INPUT=FIELD."""
    numbers = {os.path.normpath(name): number for number, name in enumerate(inputs, 1)}
    named: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for key, values in given.items():
        for value in values or ():
            name, _, field = value.rpartition("=")
            number = numbers.get(os.path.normpath(name), 0) if name else 0
            field, own = field if number else value, named[number]
            if key == "prompt_field":
                own.setdefault(key, []).append(field)
            elif own.setdefault(key, field) != field:
                raise InputError(
                    f"--{key.replace('_', '-')} is given more than once, and takes one value. To name the field of one "
                    "input, write INPUT=FIELD with its path as you gave it."
                )
    return named.pop(0, {}), dict(named)


def filter_config(no_filters: bool, changes: list[str]) -> Any:
    from vaultgemma import config as configs
    from vaultgemma.data.filters.settings import FilterConfig

    keys = [change.partition("=")[0].strip() for change in set(changes)]
    if repeated := sorted(key for key in keys if keys.count(key) > 1):
        raise InputError(f"--filter gives {repeated[0]} more than one value. Give it once.")
    return configs.changed(FilterConfig.none() if no_filters else FilterConfig(), changes)


def _read_config(
    encoding: str | None,
    skip: bool,
    delimiter: str | None,
    header: int | None,
    no_quotes: bool,
    split: str | None,
    limit: int,
) -> ReadConfig:
    return ReadConfig(
        encoding=encoding,
        skip_broken=skip,
        delimiter=delimiter,
        header_line=header,
        quotes=not no_quotes,
        split=split,
        max_record_chars=limit,
    )


COMMANDS = (tokenizer, prepare, mix, declare_public)
