"""A command's answer, as JSON or in words."""

import json
import textwrap
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]


def wrap(text: str) -> str:
    return "\n".join(
        textwrap.fill(
            line, 100, subsequent_indent="  " * line.startswith("- "), break_long_words=False, break_on_hyphens=False
        )
        for line in text.split("\n")
    )


def show(as_json: bool, values: dict[str, Any], words: str) -> None:
    print(json.dumps(values, allow_nan=False) if as_json else words)
