"""Unsafe content, as the user defines it: a list of words and phrases, or a classifier."""

import collections
import math
import pkgutil
import re

from vaultgemma.data.filters import words
from vaultgemma.data.filters.words import UNSPACED
from vaultgemma.errors import InputError, RunError
from vaultgemma.storage import files
from vaultgemma.storage.text import read_text

_IN_WORD = rf"[^\W{UNSPACED}]"
_JOINERS = re.compile(r"(?<=\w)[-'’](?=\w)")


class WordList:
    def __init__(self, path: str) -> None:
        lines = map(str.strip, read_text(files.local_path(path), f"unsafe_words: {path}").split("\n"))
        entries = [line for line in lines if line and not line.startswith("#")]
        if not entries:
            raise InputError(f"unsafe_words: {path} has no entries. Write one word or phrase on each line.")
        self._phrases: dict[bytes, set[bytes]] = collections.defaultdict(set)
        spelled = set()
        for entry in entries:
            # As words, "a$$" would be "a", and would match nearly every document.
            if _has_symbols(entry):
                spelled.add(entry.casefold())
            else:
                phrase = words.phrase(entry)
                self._phrases[phrase.split()[0]].add(phrase)
        self._spelled = [(entry, _standing_alone(entry)) for entry in spelled]

    def matches(self, text: str) -> int:
        """How many different entries the text holds."""
        count = 0
        if first_words := self._phrases.keys() & words.split(words.fold(text)):
            whole = words.phrase(text)
            count += sum(phrase in whole for word in first_words for phrase in self._phrases[word])
        lower = text.casefold()
        return count + sum(entry in lower and bool(pattern.search(lower)) for entry, pattern in self._spelled)


def _has_symbols(entry: str) -> bool:
    characters = "".join(_JOINERS.sub("", entry).split())
    return not words.fold(entry).strip() or any(words.fold(character).isspace() for character in characters)


def _standing_alone(entry: str) -> re.Pattern[str]:
    start = f"(?<!{_IN_WORD})" if re.match(_IN_WORD, entry[0]) else ""
    end = f"(?!{_IN_WORD})" if re.match(_IN_WORD, entry[-1]) else ""
    return re.compile(start + re.escape(entry) + end)


class Classifier:
    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._function = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"classifier: cannot load {name} ({type(error).__name__}: {error}). "
                "Check the name, and install its module or add its folder to PYTHONPATH."
            ) from None
        if not callable(self._function):
            raise InputError(f"classifier: {name} is not a function. Name one that takes a text and returns a score.")

    def score(self, text: str) -> float:
        try:
            result = self._function(text)
            if hasattr(result, "__float__") and not math.isnan(score := float(result)):
                return score
            problem = f"returned a {type(result).__name__} that is not a number"
        except (Exception, SystemExit) as error:
            problem = f"raised {type(error).__name__}, whose message is withheld because it may quote the text"
        # Raised inside the handler, this error would carry the hook's own as its context, even with `from None`.
        raise RunError(f"The classifier {self._name} {problem}. It must return a score or a bool for any text.")
