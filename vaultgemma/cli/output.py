"""A command's answer, as JSON or in words, or its error."""

import contextlib
import json
import os
import sys
import textwrap
import traceback
from collections.abc import Iterator
from typing import Annotated, Any, TextIO

import typer

from vaultgemma.errors import InputError, RunError, exit_status
from vaultgemma.runtime import markup

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]


def wrap(text: str) -> str:
    """Lines of at most 100 characters, with the items of a list indented, and paths and "ε = 2" left whole."""
    wrapped = []
    for line in text.replace("ε = ", "ε\0=\0").replace("δ = ", "δ\0=\0").split("\n"):
        indent = "  " if line.startswith("- ") else ""
        wrapped.append(
            textwrap.fill(line, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
        )
    return "\n".join(wrapped).replace("\0", " ")


def show(as_json: bool, values: dict[str, Any], words: str) -> None:
    say(json.dumps(values, allow_nan=False) if as_json else words, sys.stdout)


def say(text: str, stream: TextIO, end: str = "\n") -> None:
    """A terminal would obey control characters in a model's text or a file's name. A pipe gets them as they are."""
    print(markup.in_terminal(text) if stream.isatty() else text, file=stream, end=end, flush=True)


def explain(error: BaseException) -> int:
    """Say what went wrong, and return the exit status."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        say(f"error: {error.filename}: {error.strerror}.", sys.stderr)
    elif isinstance(error, InputError | RunError | OSError):
        say(f"error: {error}", sys.stderr)
    else:
        say("".join(traceback.format_exception(error)), sys.stderr, end="")
    return exit_status(error)


@contextlib.contextmanager
def libraries_to_standard_error() -> Iterator[None]:
    """Native libraries greet on standard output, which must hold nothing but the answer."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
