"""How inputs are read, and what comes out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vaultgemma.errors import InputError, check_range

ABSENT = object()


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    text_field: str = "text"
    user_field: str | None = None
    encoding: str | None = None  # Of the files that have no byte-order mark. None is UTF-8.
    skip_broken: bool = False
    delimiter: str | None = None  # One character, or "tab". None takes it from each table's header.
    header_line: int | None = None
    quotes: bool = True
    split: str = "train"
    max_record_chars: int = 64_000_000

    def __post_init__(self) -> None:
        for flag, name in (("--text-field", self.text_field), ("--user-field", self.user_field)):
            if name == "":
                raise InputError(f"{flag} is empty. Give the name of a field.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {self.encoding} is not a known encoding. Give one such as windows-1252 or utf-16-le."
            ) from None
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError("--delimiter must be the word tab, or one character that is not a quote or a line end.")
        check_range("--header-line", self.header_line, at_least=1)
        check_range("--max-record-chars", self.max_record_chars, at_least=1, below=2**31)


class Record(NamedTuple):
    text: str
    user: str | None = None


class Broken(NamedTuple):
    """A skipped record. `user` is set when only its text was at fault, so that its owner can still be counted."""

    reason: str
    user: str | None = None


class Cells(NamedTuple):
    """The text and the id as a format's reader found them, unchecked. Either may be ABSENT."""

    place: str
    text: Any
    user: Any


class Fault(NamedTuple):
    """A broken record. Its reader yields this if it can go on to the next one, and raises `error` if not."""

    place: str
    reason: str
    words: str

    def error(self, source: object) -> InputError:
        return InputError(f"{source}, {self.place}: {self.words}")


def too_long(place: str, config: ReadConfig) -> Fault:
    return Fault(
        place,
        "too_long",
        f"the record is longer than the limit of {config.max_record_chars:,} characters. "
        "Split it, or raise --max-record-chars.",
    )
