"""Reads benchmarks, and finds their items in a document. The shorter an item is, the more evidence it takes."""

import collections
import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data.filters import words
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.sources import json_records
from vaultgemma.errors import InputError
from vaultgemma.storage import files
from vaultgemma.storage.text import inner_suffix, read_text

_SETTING = "--decontaminate"
_QUESTION = re.compile(
    r"question(\.stem|\.text)?|goal|ctx|query|prompt|problem|instruction|input|sentence|premise|text", re.IGNORECASE
)
_ANSWER = re.compile("answer|choice|option|ending|sol|target", re.IGNORECASE)
_STOCK_PHRASE_WORDS = 12  # A part of an item that is no longer than this can be a common phrase.
_ENOUGH_WORDS = 32
_QUESTION_WORDS = 4
_SENTENCE_WORDS = 6  # "Eat a well-balanced diet" is a PIQA item, and ordinary advice.
_ANSWER_REACH = 400  # In bytes.
_SENTENCE = re.compile(r"([^.?!:\n\"“”。？！：]++)(.?)")

_log = logging.getLogger(__name__)


class Item(NamedTuple):
    questions: list[str]
    answers: list[str]  # Right and wrong ones.
    texts: list[str]  # Every string in the record.


def read_items(paths: Sequence[str | Path]) -> Iterator[Item]:
    """The items in these files and folders: JSON records, the rows of tables, or lines of text."""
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
    name = f"{_SETTING}: {path}"
    text, suffix = read_text(path, name), inner_suffix(path)
    records: list[Any]
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        records = _records([value for _, value in json_records.values(text, name)])
    elif suffix in (".csv", ".tsv"):
        records = _rows(text, "excel" if suffix == ".csv" else "excel-tab", name)
    else:
        records = [line for line in text.split("\n") if line.strip()]
    return [_item(record) for record in records]


def _rows(text: str, dialect: str, name: str) -> list[Any]:
    """As dicts if the first row is a header that names a question, and otherwise as lists."""
    try:
        rows = list(csv.reader(io.StringIO(text), dialect))
    except csv.Error:
        raise InputError(f"{name} has a record that is too long. Remove it.") from None
    if rows and any(_QUESTION.fullmatch(cell) for cell in rows[0]):
        return [dict(zip(rows[0], row, strict=False)) for row in rows[1:] if row]
    return [row for row in rows if row]


def _records(value: Any) -> list[Any]:
    """The records in an array, in a wrapper such as {"data": [...]}, or the one that the value is."""
    if isinstance(value, list):
        return [record for inner in value for record in _records(inner)]
    if not isinstance(value, dict) or any(_QUESTION.fullmatch(key) for key in value):
        return [value]
    wrapper, wrapped = {}, []
    for key, inner in value.items():
        if isinstance(inner, list) and inner and isinstance(inner[0], dict):
            wrapped += _records(inner)
        else:
            wrapper[key] = inner
    return [wrapper, *wrapped]


def _item(record: Any) -> Item:
    strings = list(_strings(record, ""))
    texts = [text for _, text in strings]
    questions = [text for key, text in strings if _QUESTION.fullmatch(key)]
    answers = [text for key, text in strings if _ANSWER.search(key) and len(text) > 1]
    longest = sorted(texts, key=len)[-1:]
    return Item(questions or longest, answers, texts)


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Every string inside a value, after the dotted name of its field."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, key)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _strings(inner, f"{key}.{name}" if key else name)


class Index:
    """The long texts and the short questions of the items, each kept so that a document is searched at once."""

    def __init__(self, items: Iterable[Item], config: FilterConfig) -> None:
        n = config.benchmark_ngram
        long: set[bytes] = set()
        short: dict[bytes, set[bytes]] = collections.defaultdict(set)
        for item in items:
            for text in map(words.phrase, item.texts):
                if _length(text) >= n and _length(text) > _STOCK_PHRASE_WORDS:
                    long.add(text)
            for question in map(words.phrase, item.questions):
                if _length(question) >= n:
                    long.add(question)
                elif _length(question) >= (1 if item.answers else _QUESTION_WORDS):
                    short[question].update(map(words.phrase, item.answers))
        if not long and not short:
            _log.warning("The benchmark files hold no questions or passages, so nothing will match.")
        self._passages = _Passages(sorted(long), n, config.benchmark_overlap)
        self._questions = _ShortQuestions(short, n)

    def found_in(self, text: str, hashes: np.ndarray) -> bool:
        """`hashes` are those of the text's words."""
        return self._passages.found_in(hashes) or self._questions.found_in(text, hashes)


class _Lookup:
    """A list of hashes, with repeats."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys)
        self._keys = keys[self._order]
        bits = min(len(keys).bit_length() + 6, 28)
        self._shift = np.uint64(64 - bits)
        self._maybe = np.zeros(2**bits, bool)
        self._maybe[keys >> self._shift] = True

    def candidates(self, hashes: np.ndarray) -> np.ndarray:
        """Those that the list holds, and a few more."""
        return hashes[self._maybe[hashes >> self._shift]]

    def places(self, hashes: np.ndarray) -> np.ndarray:
        """Where the list holds any of these, in order."""
        hashes = np.unique(self.candidates(hashes))
        starts, ends = self._keys.searchsorted(hashes), self._keys.searchsorted(hashes, "right")
        found = [self._order[starts[hit] : ends[hit]] for hit in np.flatnonzero(ends > starts)]
        return np.sort(np.concatenate(found)) if found else self._order[:0]


class _Passages:
    """Found when n-grams of the document cover enough of one passage."""

    def __init__(self, passages: list[bytes], n: int, overlap: float) -> None:
        grams = [words.ngrams(words.hashes(passage), n) for passage in passages]
        self._n = n
        self._grams = _Lookup(np.concatenate([np.empty(0, np.uint64), *grams]))
        self._ends = np.cumsum([len(some) for some in grams])
        lengths = np.array([_length(passage) for passage in passages])
        enough = np.clip(np.ceil(overlap * lengths), _STOCK_PHRASE_WORDS + 1, _ENOUGH_WORDS)
        self._needed = np.minimum(lengths, enough)

    def found_in(self, hashes: np.ndarray) -> bool:
        places = self._grams.places(words.ngrams(hashes, self._n))
        if not len(places):
            return False
        owners = self._ends.searchsorted(places, "right")
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        new_words = np.minimum(np.diff(places, prepend=0), self._n)
        new_words[firsts] = self._n
        return bool((np.add.reduceat(new_words, firsts) >= self._needed[owners[firsts]]).any())


class _ShortQuestions:
    """Found when one is asked in full, or is followed by enough of its answers."""

    def __init__(self, answers: dict[bytes, set[bytes]], n: int) -> None:
        self._n, self._questions = n, list(answers)
        self._answers = {key: sorted(some, key=lambda text: (-len(text), text)) for key, some in answers.items()}
        self._lengths = {_length(question) for question in answers}
        keys = [words.ngrams(words.hashes(question), _length(question))[0] for question in answers]
        self._keys = _Lookup(np.array(keys, np.uint64))

    def found_in(self, text: str, hashes: np.ndarray) -> bool:
        candidates = (self._keys.candidates(words.ngrams(hashes, length)) for length in self._lengths)
        places = self._keys.places(np.concatenate([hashes[:0], *candidates]))
        if not len(places):
            return False
        questions = [self._questions[place] for place in places]
        whole = words.phrase(text)
        return any(self._answered(question, whole) for question in questions) or _asked(questions, text)

    def _answered(self, question: bytes, whole: bytes) -> bool:
        start = whole.find(question)
        while start >= 0:
            after = whole[start + len(question) - 1 : start + 2 * _ANSWER_REACH]
            evidence = _length(question)
            for answer in self._answers[question]:
                if answer in after:
                    evidence += _length(answer)
                    after = after.replace(answer, b" | ")  # Or an answer inside a longer one would count again.
            if evidence >= self._n:
                return True
            start = whole.find(question, start + _ANSWER_REACH)
        return False


def _asked(questions: list[bytes], text: str) -> bool:
    """Whether one of them is a whole sentence or line of the text, or the end of a question in it."""
    wanted = tuple(question for question in questions if _length(question) >= _QUESTION_WORDS)
    if not wanted:
        return False
    for match in _SENTENCE.finditer(text):
        sentence = words.phrase(match[1])
        if match[2] in ("?", "？") and sentence.endswith(wanted):
            return True
        if sentence in wanted and _length(sentence) >= _SENTENCE_WORDS:
            return True
    return False


def _length(phrase: bytes) -> int:
    return len(phrase.split())
