"""How inputs are read, and what comes out."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from vaultgemma.errors import InputError, check_range

ABSENT = object()
_CHARS_PER_PART = 16
MASK_FIELD = "attention_mask"  # Beside ids, it is 0 at their padding.
FIELD_SETTINGS = ("text_field", "tokens_field", "user_field", "prompt_field")  # Each input can have its own.
MESSAGES = ("messages", "conversations", "conversation")
QUESTIONS, ANSWERS = ("instruction", "prompt"), ("completion", "output", "response")
# With `chat`, each of these is read if a record has it. Those of the last line are read to be refused.
CHAT_FIELDS = (
    *(*MESSAGES[1:], *QUESTIONS, *ANSWERS, "input", "context", "history", "system", "system_prompt"),
    *("tools", "functions", "image", "images", "audio", "video"),
)


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """Which fields of a record to read, and how to read the files. Each setting is a flag of `prepare`."""

    text_field: str = "text"
    tokens_field: str | None = None  # It holds a list of ids, which is read in place of a text.
    user_field: str | None = None
    encoding: str | None = None  # Of the files that have no byte-order mark. None is UTF-8.
    skip_broken: bool = False
    delimiter: str | None = None  # One character, or "tab". None takes it from each table's header.
    header_line: int | None = None
    quotes: bool = True
    split: str | None = None  # None is "train" for a data set, and everything for other inputs.
    max_record_chars: int = 64_000_000
    prompt_field: str | Sequence[str] | None = None  # Their values, one to a line, and `prompt_end` precede the text.
    prompt_end: str | None = None  # After the field, a line break by default. Without one, it is sought in the text.
    chat: bool = False  # Each record is a conversation.

    def __post_init__(self) -> None:
        if self.chat and (self.tokens_field is not None or self.prompt_end is not None):
            flag = "--prompt-end" if self.tokens_field is None else "--tokens-field"
            raise InputError(f"{flag} does not apply to --chat, where the template writes the messages. Leave one out.")
        for flag, name in self.fields:
            if name == "" or not isinstance(name, str | None):
                raise InputError(f"{flag} is empty, or is not one name. Give the name of a field.")
        if self.tokens_field and self.has_prompts:
            raise InputError("--prompt-field and --prompt-end apply to text, not to ids. Prepare from the text.")
        if self.text_field in self.prompt_fields:
            raise InputError("--prompt-field is the same as --text-field. To split one field, use --prompt-end alone.")
        if len(set(self.prompt_fields)) < len(self.prompt_fields):
            raise InputError("--prompt-field names one field twice. Name each field once.")
        if self.split == "":
            raise InputError("--split is empty. Give the name of a split, such as train.")
        if self.prompt_end == "" and not self.prompt_fields:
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

    @classmethod
    def of(cls, given: "ReadConfig | Mapping[str, Any] | None") -> "ReadConfig":
        """From what a caller gave: these settings, a dict of some of them, or None for the defaults."""
        if isinstance(given, ReadConfig):
            return given
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given or {} if name not in known]:
            raise InputError(f"reading has the unknown key {unknown[0]!r}. Choose from {', '.join(known)}.")
        return cls(**(given or {}))

    @property
    def prompt_fields(self) -> tuple[str, ...]:
        return (self.prompt_field,) if isinstance(self.prompt_field, str) else tuple(self.prompt_field or ())

    @property
    def fields(self) -> list[tuple[str, str | None]]:
        """Each flag and the field that it names, in the order that `Cells.of` takes."""
        if self.tokens_field is not None:
            return [("--tokens-field", self.tokens_field), ("--user-field", self.user_field), ("", MASK_FIELD)]
        prompts = [("--prompt-field", name) for name in self.prompt_fields]
        optional = [("", name) for name in CHAT_FIELDS if self.chat]
        return [("--text-field", self.document_field), ("--user-field", self.user_field), *prompts, *optional]

    @property
    def document_field(self) -> str:
        return MESSAGES[0] if self.finds_chat_fields else self.tokens_field or self.text_field

    @property
    def finds_chat_fields(self) -> bool:
        """Whether a conversation's fields are known by their usual names, since no flag names them."""
        return self.chat and self.text_field == ReadConfig.text_field and not self.prompt_fields

    @property
    def telling_fields(self) -> tuple[str, ...]:
        """What has one of these is a record."""
        return (*MESSAGES, *ANSWERS) if self.finds_chat_fields else (self.document_field,)

    def is_optional(self, field: str) -> bool:
        if field == self.user_field:
            return False
        if field == self.document_field:
            return self.finds_chat_fields
        return ("", field) in self.fields and field not in self.prompt_fields

    @property
    def list_fields(self) -> tuple[str, ...]:
        return (self.tokens_field, MASK_FIELD) if self.tokens_field else ()

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt_fields) or self.prompt_end is not None or self.chat

    @property
    def seeks_prompt_end(self) -> bool:
        return self.prompt_end is not None and not self.prompt_fields

    @property
    def max_record_parts(self) -> int:
        """Of a row's cells or a JSON record's values, each of which takes far more memory than a character."""
        return max(self.max_record_chars, ReadConfig.max_record_chars) // _CHARS_PER_PART

    def with_fields(self, **names: str | None) -> Self:
        """These settings, and the fields that a caller was given beside them. None stands for one not given."""
        given: dict[str, Any] = {key: name for key, name in names.items() if name is not None}
        for key, name in given.items():
            if getattr(self, key) not in (name, getattr(ReadConfig, key)):
                raise InputError(f"{key} is {name!r}, but reading.{key} is {getattr(self, key)!r}. Give only one.")
        return replace(self, **given)


class Record(NamedTuple):
    text: str  # Of a conversation, its messages as JSON.
    user: str | None = None
    prompt_length: int = 0  # The characters of the text that are its prompt.
    ids: Any = None  # An array, if the record is already tokenized. The text is then empty.


class Broken(NamedTuple):
    """A skipped record. `user` is set when only its text was at fault, so that its owner can still be counted."""

    reason: str
    user: str | None = None


class Cells(NamedTuple):
    """The text, the id and the prompts as a format's reader found them, unchecked. Each may be ABSENT.

    Of a record that is already tokenized, `text` has the ids and `prompts` their mask.
    """

    place: str
    text: Any
    user: Any
    prompts: Sequence[Any]
    fields: Mapping[str, Any]  # Its keys are the names of all the record's fields, nested as they are.

    @classmethod
    def of(cls, place: str, values: Sequence[Any], fields: Mapping[str, Any]) -> "Cells":
        return cls(place, values[0], values[1], values[2:], fields)

    @classmethod
    def of_text(cls, place: str, text: Any, config: ReadConfig) -> "Cells":
        return cls(place, text, ABSENT, [ABSENT] * len(config.prompt_fields), {})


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


def too_many(place: str, parts: str, config: ReadConfig) -> Fault:
    words = f"the record has more {parts} than the limit of {config.max_record_parts:,}. "
    return Fault(place, "too_long", f"{words}Split it, or raise --max-record-chars.")
