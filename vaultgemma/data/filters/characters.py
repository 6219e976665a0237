"""Tables for `str.translate` over all of Unicode, and the scripts in which no space ends a word."""

from collections.abc import Callable

# For a pattern's square brackets: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# All that can touch a Latin word or a number and be no part of it: also Korean, and CJK punctuation and variant forms.
ADJOINING = f"{UNSPACED}\uac00-\ud7af\u3001-\u303f\u3100-\u312f\uf900-\ufaff\uff61-\uff9f"


class Table(dict[int, str]):
    """Applies a rule to one character at a time, and remembers the answer.

    `unicodedata.normalize` on a whole text takes quadratic time on a run of combining marks; this cannot.
    """

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]
