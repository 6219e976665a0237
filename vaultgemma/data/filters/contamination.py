"""Finds benchmark items in a document. The shorter an item is, the more evidence it takes."""

import collections
import logging
import re
from collections.abc import Iterable

import numpy as np

from vaultgemma.data.filters import words
from vaultgemma.data.filters.benchmarks import Item
from vaultgemma.data.filters.settings import FilterConfig

_STOCK_PHRASE_WORDS = 12  # A part of an item that is no longer than this can be a common phrase.
_ENOUGH_WORDS = 32
_QUESTION_WORDS = 4
_SENTENCE_WORDS = 6  # "Eat a well-balanced diet" is a PIQA item, and ordinary advice.
_ANSWER_REACH = 400  # In bytes.
_SENTENCE = re.compile(r"([^.?!:\n\"“”。？！：]++)(.?)")

_log = logging.getLogger(__name__)


class Index:
    def __init__(self, items: Iterable[Item], config: FilterConfig) -> None:
        n = config.benchmark_ngram
        long: set[bytes] = set()
        short: dict[bytes, set[bytes]] = collections.defaultdict(set)
        for item in items:
            long.update(
                text for text in map(words.phrase, item.texts) if _length(text) >= max(n, _STOCK_PHRASE_WORDS + 1)
            )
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
    for match in _SENTENCE.finditer(text) if wanted else ():
        sentence = words.phrase(match[1])
        if match[2] in ("?", "？") and sentence.endswith(wanted):
            return True
        if sentence in wanted and _length(sentence) >= _SENTENCE_WORDS:
            return True
    return False


def _length(phrase: bytes) -> int:
    return len(phrase.split())
