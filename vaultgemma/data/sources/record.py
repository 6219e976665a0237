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
    prompt_field: str | None = None  # Its value and `prompt_end` go before the text.
    prompt_end: str | None = None  # After the field, a line break by default. Without one, it is sought in the text.

    def __post_init__(self) -> None:
        for flag, name in self.fields.items():
            if name == "":
                raise InputError(f"{flag} is empty. Give the name of a field.")
        if self.prompt_field == self.text_field:
            raise InputError("--prompt-field is the same as --text-field. To split one field, use --prompt-end alone.")
        if self.prompt_end == "" and self.prompt_field is None:
            raise InputError("--prompt-end is empty. Give the text that ends each prompt, or a --prompt-field.")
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

    @property
    def fields(self) -> dict[str, str | None]:
        """By flag, in the order of Cells."""
        return {"--text-field": self.text_field, "--user-field": self.user_field, "--prompt-field": self.prompt_field}

    @property
    def has_prompts(self) -> bool:
        return self.prompt_field is not None or self.prompt_end is not None


class Record(NamedTuple):
    text: str
    user: str | None = None
    prompt_length: int = 0  # The characters of the text that are its prompt.


class Broken(NamedTuple):
    """A skipped record. `user` is set when only its text was at fault, so that its owner can still be counted."""

    reason: str
    user: str | None = None


class Cells(NamedTuple):
    """The text, the id and the prompt as a format's reader found them, unchecked. Each may be ABSENT."""

    place: str
    text: Any
    user: Any
    prompt: Any = ABSENT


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
