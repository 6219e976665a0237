"""Tables for `str.translate` over all of Unicode."""

from collections.abc import Callable


class Table(dict[int, str]):
    """Applies a rule to one character at a time, and remembers the answer.

    `unicodedata.normalize` on a whole text takes quadratic time on a run of combining marks; this cannot.
    """

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]
