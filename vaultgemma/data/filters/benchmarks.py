"""Reads benchmark files into questions, answers and passages."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vaultgemma.data.filters import textfile
from vaultgemma.errors import InputError
from vaultgemma.storage import files

_SETTING = "--decontaminate"
_QUESTION = re.compile(
    r"question(\.stem|\.text)?|goal|ctx|query|prompt|problem|instruction|input|sentence|premise|text", re.IGNORECASE
)
_ANSWER = re.compile("answer|choice|option|ending|sol|target", re.IGNORECASE)


class Item(NamedTuple):
    questions: list[str]
    answers: list[str]  # Right and wrong ones.
    texts: list[str]  # Every string in the record.


def read(paths: Sequence[str | Path]) -> Iterator[Item]:
    for given in paths:
        items = [item for path in _files(files.local_path(given)) for item in _read_file(path)]
        if not items:
            raise InputError(f"{_SETTING}: {given} is empty. Give a benchmark's file, or a folder of them.")
        yield from items


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        inside = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"{_SETTING}: cannot list {path} ({error.strerror}). Give a folder you can read.") from None
    return [file for entry in inside for file in _files(entry)]


def _read_file(path: Path) -> list[Item]:
    text = textfile.read(path, _SETTING)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
            return [_item(record) for value in _json_values(text) for record in _records(value)]
        if suffix in (".csv", ".tsv"):
            header, *rows = [*csv.reader(io.StringIO(text), "excel" if suffix == ".csv" else "excel-tab")] or [[]]
            if any(_QUESTION.fullmatch(name) for name in header):
                return [_item(dict(zip(header, row, strict=False))) for row in rows if row]
            return [_item(row) for row in (header, *rows) if row]
    except json.JSONDecodeError as error:
        raise InputError(f"{_SETTING}: {path}, line {error.lineno} is not valid JSON. Correct or remove it.") from None
    except (csv.Error, RecursionError, ValueError):
        raise InputError(f"{_SETTING}: {path} has a record that is too long or too deep. Remove it.") from None
    return [_item(line) for line in text.split("\n") if line.strip()]


def _json_values(text: str) -> Iterator[Any]:
    decoder, visible, end = json.JSONDecoder(), re.compile(r"\S"), 0
    while start := visible.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _records(value: Any) -> list[Any]:
    """The records in an array, in a wrapper such as {"data": [...]}, or the one that the value is."""
    if isinstance(value, dict) and not any(_QUESTION.fullmatch(key) for key in value):
        lists = [inner for inner in value.values() if inner and isinstance(inner, list) and isinstance(inner[0], dict)]
        rest = {key: inner for key, inner in value.items() if not any(inner is found for found in lists)}
        return [rest, *(record for inner in lists for record in _records(inner))]
    if isinstance(value, list):
        return [record for inner in value for record in _records(inner)]
    return [value]


def _item(record: Any) -> Item:
    strings = list(_strings(record, ""))
    texts = [text for _, text in strings]
    questions = [text for key, text in strings if _QUESTION.fullmatch(key)]
    answers = [text for key, text in strings if _ANSWER.search(key) and len(text) > 1]
    return Item(questions or sorted(texts, key=len)[-1:], answers, texts)


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, key)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _strings(inner, f"{key}.{name}" if key else name)
