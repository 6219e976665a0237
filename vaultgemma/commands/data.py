"""The commands that turn text into training data."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from vaultgemma.commands.output import Json, show
from vaultgemma.errors import InputError

_TextField = Annotated[str, typer.Option(help="The field of each record that holds its text.")]


def tokenizer(
    public_inputs: Annotated[list[Path], typer.Argument(help="Files or folders of text that you declare public.")],
    vocab_size: Annotated[int, typer.Option(help="Pieces, with 256 bytes and 4 special ones.")],
    out: Annotated[Path, typer.Option(help="The model file to create.")],
    text_field: _TextField = "text",
    as_json: Json = False,
) -> None:
    """Train a lossless SentencePiece tokenizer. Its pieces quote the inputs, so never give it private text."""
    from vaultgemma.data import tokenizer as tokenizers

    size = tokenizers.train(public_inputs, out, vocab_size, text_field).vocab_size
    show(as_json, {"vocab_size": size, "path": str(out)}, f"Wrote a tokenizer of {size:,} pieces to {out}.")


def prepare(
    inputs: Annotated[list[Path], typer.Argument(help="Text or JSON Lines files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder to create.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence.")],
    tokenizer: Annotated[str, typer.Option(metavar="FILE|bytes", help="From `vaultgemma tokenizer`, or plain bytes.")],
    text_field: _TextField = "text",
    no_filters: Annotated[bool, typer.Option("--no-filters", help="Keep every document, blank ones too.")] = False,
    unit: Annotated[str, typer.Option(help="The unit of privacy.")] = "sequence",
    as_json: Json = False,
) -> None:
    """Tokenize text and pack it into the sequences that `train` samples."""
    from vaultgemma.data import prepare as preparation
    from vaultgemma.data import tokenizer as tokenizers

    if unit != "sequence":
        raise InputError(f"--unit {unit} is not supported. The unit of privacy is the sequence: use --unit sequence.")
    prepared = preparation.prepare(
        inputs,
        out,
        sequence_length=seq_len,
        tokenizer=tokenizers.load(tokenizer),
        text_field=text_field,
        filters=not no_filters,
    )
    dropped = "".join(f" Dropped as {reason}: {count:,}." for reason, count in prepared.dropped.items())
    words = (
        f"Wrote {prepared.sequences:,} sequences ({prepared.tokens:,} tokens) to {out}, from "
        f"{prepared.documents_kept:,} of {prepared.documents_read:,} documents.{dropped}"
    )
    show(as_json, dataclasses.asdict(prepared), words)
