"""A text as words, whatever its case, accents, punctuation and spacing; and hashes of their n-grams."""

import hashlib
import itertools
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator

import numpy as np

# For a pattern's square brackets: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# All that can touch a Latin word or a number and be no part of it: also Korean, and CJK punctuation and variant forms.
ADJOINING = f"{UNSPACED}\uac00-\ud7af\u3001-\u303f\u3100-\u312f\uf900-\ufaff\uff61-\uff9f"
_UNSPACED = re.compile(f"[{UNSPACED}]")  # Each such character counts as a word.
_ACCENT = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")
_PIECE = re.compile(rb".{1,262144}[^ ]*", re.DOTALL)
MAX_NGRAM = 32
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"vaultgemma n-grams").digest(8 * MAX_NGRAM), "<u8")


class Table(dict[int, str]):
    """Applies a rule to one character at a time, and remembers the answer.

    `unicodedata.normalize` on a whole text takes quadratic time on a run of combining marks; this cannot.
    """

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]


def _fold_character(character: str) -> str:
    folded = ""
    for part in unicodedata.normalize("NFKD", character).casefold():
        category = unicodedata.category(part)
        if category == "Cf" or _ACCENT.match(part):
            continue
        if category[0] not in "LMN":
            folded += " "
        else:
            folded += f" {part} " if _UNSPACED.match(part) else part
    return folded


_FOLD = Table(_fold_character)


def fold(text: str) -> bytes:
    """The words in lower case, with one or more spaces between them."""
    return text.translate(_FOLD).encode()


def split(folded: bytes) -> Iterator[bytes]:
    """In pieces, because a list of all the words of a huge document takes many times its memory."""
    return itertools.chain.from_iterable(piece[0].split() for piece in _PIECE.finditer(folded))


def phrase(text: str) -> bytes:
    """The words with exactly one space around each, so that `in` matches whole words."""
    return b" %b " % b" ".join(split(fold(text)))


def hashes(folded: bytes) -> np.ndarray:
    """One uint64 for each word, the same in every process."""
    return np.fromiter(map(zlib.crc32, split(folded)), np.uint64)


def ngrams(words: np.ndarray, n: int) -> np.ndarray:
    """One uint64 for each run of n words."""
    # Given fewer words than weights, np.correlate would swap its arguments.
    return np.correlate(words, _WEIGHTS[:n]) if len(words) >= n else words[:0]
