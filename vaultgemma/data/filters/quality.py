"""Rules for text that is not writing, or that repeats itself. None of them depends on the language."""

import re
import unicodedata

import numpy as np

from vaultgemma.data.filters import words
from vaultgemma.data.filters.settings import FilterConfig
from vaultgemma.data.filters.words import Table

# A share means little in a shorter text: "++" is a whole clinical finding.
_MIN_CHARACTERS = 200
_MIN_LINES = 20
_MIN_WORDS = 100
_PHRASE_WORDS = 10
_RULING = re.compile("[-_=.*|+:\u2010-\u2015\u2026\u2500-\u257f]")  # Draws tables and the blanks of forms.
_RUN = 500
_UNBROKEN = re.compile(f"(?<![!-~])[!-~]{{{_RUN},}}")


def _kind(character: str) -> str:
    """w for a part of a word, s for a symbol, g for garbage, and a space for anything that is not counted."""
    category = unicodedata.category(character)
    if character.isspace() or category == "Cf" or _RULING.match(character):
        return " "
    if category in ("Cc", "Cs", "Co") or character == "\ufffd":
        return "g"
    return "w" if category[0] in "LMN" else "s"


_KINDS = Table(_kind)


def flaw(text: str, config: FilterConfig) -> str | None:
    """The reason, if the text is not writing."""
    kinds = text.translate(_KINDS)
    # One stray character, such as a word processor's bullet, must not cost a short note.
    if kinds.count("g") > max(config.max_garbled * len(text), 3):
        return "garbled"
    if len(text) < _MIN_CHARACTERS or text.isspace():
        return None
    letters, symbols = kinds.count("w"), kinds.count("s")
    share_of_symbols = symbols / (letters + symbols) if letters else 1
    if share_of_symbols > config.max_symbols:
        return "symbols"
    if _unbroken(text) > config.max_unbroken * len(text):
        return "unbroken"
    return None


def _unbroken(text: str) -> int:
    """How many characters are in long runs with no space, as in base64. Most texts are cleared without the pattern."""
    step = _RUN // 2
    if all(" " in text[start : start + step] for start in range(0, len(text) - step + 1, step)):
        return 0
    return sum(map(len, _UNBROKEN.findall(text)))


def repetition(text: str, hashes: np.ndarray, config: FilterConfig) -> str | None:
    """The reason, if too much of the text repeats an earlier part of it. `hashes` are those of its words."""
    if len(hashes) < _MIN_WORDS:
        return None
    if text.count("\n") >= _MIN_LINES:
        lines = [line for line in map(str.strip, text.split("\n")) if "w" in line.translate(_KINDS)]
        total = sum(map(len, lines))
        if total - sum(map(len, set(lines))) > config.max_repeated_lines * total:
            return "repeated_lines"
    phrases = np.sort(words.ngrams(hashes, _PHRASE_WORDS))
    if np.count_nonzero(phrases[1:] == phrases[:-1]) > config.max_repeated_phrases * len(phrases):
        return "repeated_phrases"
    return None
