"""A list of messages from any common layout: `messages`, ShareGPT, Alpaca, or a prompt and its completion."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from vaultgemma.data.sources import fields
from vaultgemma.data.sources.record import (
    ABSENT,
    ANSWERS,
    CHAT_FIELDS,
    MESSAGES,
    QUESTIONS,
    Cells,
    Fault,
    ReadConfig,
    Record,
    too_long,
)

Message = dict[str, str]  # It has a "role" and a "content", and may have REASONING.
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
REASONING = "reasoning_content"
_ROLES = {
    **dict.fromkeys(["system", "developer"], SYSTEM),
    **dict.fromkeys(["user", "human"], USER),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"], ASSISTANT),
}
_TOOL_ROLES = ("tool", "function", "function_call", "function_response", "observation", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file", "document": "a file"}
_LAYOUTS = (
    "Give each record `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and `output`, or `prompt` and "
    "`completion`. `vaultgemma prepare` also takes another list of messages with --text-field, or two fields with "
    "--prompt-field and --text-field."
)


class UnfitError(Exception):
    """What is wrong with a conversation. It quotes nothing of it, not even a role, which could be a person's name."""

    def __init__(self, reason: str, words: str) -> None:
        self.reason, self.words = reason, words


def record(cells: Cells, user: str | None, config: ReadConfig) -> Record | Fault:
    try:
        messages = _of_record(cells, config)
    except UnfitError as error:
        return Fault(cells.place, error.reason, error.words)
    if sum(len(text) for text in texts(messages)) > config.max_record_chars:
        return too_long(cells.place, config)
    return Record(json.dumps(messages, ensure_ascii=False), user)


def texts(messages: list[Message]) -> list[str]:
    """All that people or the assistant wrote, in order."""
    return [message[key] for message in messages for key in (REASONING, "content") if key in message]


def with_texts(messages: list[Message], replacements: list[str]) -> list[Message]:
    """The messages with others in place of their `texts`."""
    rest = iter(replacements)
    return [message | {key: next(rest) for key in (REASONING, "content") if key in message} for message in messages]


def checked(messages: Any) -> list[Message]:
    """A list of messages in any of the spellings, with each one's parts joined."""
    if isinstance(messages, str | bytes):  # As a table's cell holds one.
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError):
            messages = None
    columns = list(messages.values()) if isinstance(messages, Mapping) else []  # As `datasets` stores a Sequence.
    if all(map(_is_list, columns)) and len(set(map(len, columns))) == 1:
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]
    if not _is_list(messages):
        raise UnfitError("not_a_conversation", f"the messages are not a list. {_LAYOUTS}")
    return [_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _of_record(cells: Cells, config: ReadConfig) -> list[Message]:
    values = [cells.text, *cells.prompts]
    for value in values:
        if isinstance(value, Fault):
            raise UnfitError(value.reason, value.words)
    named, known = values[: -len(CHAT_FIELDS)], dict(zip(CHAT_FIELDS, values[-len(CHAT_FIELDS) :], strict=True))
    # A table has every column in every row, and a null where a record lacks the field.
    given = {name: value for name, value in known.items() if _is_given(value)}
    for name in ("tools", "functions"):
        if name in given and not _is_nothing(given[name]):
            raise _has_tools("the record")
    for name, words in (("image", "an image"), ("images", "an image"), ("audio", "audio"), ("video", "a video")):
        if name in given and not _is_nothing(given[name]):
            raise _not_text("the record", words)
    messages = (
        _of_known(given | {MESSAGES[0]: cells.text}, cells) if config.finds_chat_fields else _of_named(named, config)
    )
    system = _content(given.get("system", given.get("system_prompt", "")), "the field 'system'")
    if system.strip() and messages and messages[0]["role"] != SYSTEM:
        return [{"role": SYSTEM, "content": system}, *messages]
    return messages


def _of_named(values: list[Any], config: ReadConfig) -> list[Message]:
    for value, name in zip(values, [config.text_field, *config.prompt_fields], strict=True):
        if value is ABSENT:
            raise UnfitError("no_text_field", fields.missing(name, config))
    answer, *prompts = (value if _is_given(value) else "" for value in values)
    if not prompts:
        return [] if _is_nothing(answer) else checked(answer)
    return _exchange(prompts, answer, "\n")


def _of_known(given: dict[str, Any], cells: Cells) -> list[Message]:
    for name in MESSAGES:
        if _is_given(given.get(name)) and not _is_nothing(given[name]):
            return checked(given[name])
    has_question, has_answer, has_messages = (
        any(fields.path_to(cells.fields, name) for name in names) for names in (QUESTIONS, ANSWERS, MESSAGES)
    )
    if has_question and has_answer:
        question, answer = (
            next((given[name] for name in names if name in given), "") for names in (QUESTIONS, ANSWERS)
        )
        beside = [given[name] for name in ("input", "context") if name in given and not _is_nothing(given[name])]
        return _history(given.get("history")) + _exchange([question, *beside], answer, "\n\n")
    if has_messages:
        return []  # It is blank, and its unit is still counted.
    raise UnfitError("not_a_conversation", f"the record holds no conversation. {_LAYOUTS}")


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns."""
    if pairs is None or _is_nothing(pairs):
        return []
    if not _is_list(pairs) or not all(_is_list(pair) and len(pair) == 2 for pair in pairs):
        raise UnfitError("not_a_conversation", "the field 'history' is not a list of questions with their answers.")
    return [message for question, answer in pairs for message in _exchange([question], answer, "")]


def _exchange(prompts: list[Any], answer: Any, separator: str) -> list[Message]:
    """A prompt and its completion, each of which is a text or a list of messages."""
    if len(prompts) == 1 and _is_messages(prompts[0]):
        before = checked(prompts[0])
    else:
        parts = [_content(prompt, "the prompt") for prompt in prompts]
        before = [{"role": USER, "content": separator.join(filter(None, parts))}]
    if _is_messages(answer):
        return before + checked(answer)
    return [*before, {"role": ASSISTANT, "content": _content(answer, "the answer")}]


def _message(message: Any, place: str) -> Message:
    if not isinstance(message, Mapping):
        raise UnfitError(
            "not_a_conversation", f'{place} is not an object. Write it as {{"role": ..., "content": ...}}.'
        )
    given = {key: value for key, value in message.items() if _is_given(value)}
    role = given.get("role", given.get("from"))
    role = role.strip().lower() if isinstance(role, str) else None
    if role in _TOOL_ROLES or any(not _is_nothing(given.get(key, "")) for key in ("tool_calls", "function_call")):
        raise _has_tools(place)
    if role not in _ROLES:
        words = f"{place} has no role, or one that is not system, user or assistant (or human or gpt). Rename it."
        raise UnfitError("unknown_role", words)
    if any(not _is_nothing(given.get(key, "")) for key in ("image", "images")):
        raise _not_text(place, "an image")
    if isinstance(weight := given.get("weight"), int | float) and not weight and _ROLES[role] == ASSISTANT:
        words = f"{place} has the weight 0, but every answer is trained on. Remove the turn or its weight."
        raise UnfitError("weighted_turn", words)
    if "content" not in given and "value" not in given:
        raise UnfitError("not_a_conversation", f"{place} has no content. Give it a `content`, or ShareGPT's `value`.")
    found = {"role": _ROLES[role], "content": _content(given.get("content", given.get("value")), place)}
    reasoning = next((given[key] for key in (REASONING, "thinking", "reasoning") if key in given), "")
    if found["role"] == ASSISTANT and (reasoning := _content(reasoning, place)).strip():
        found[REASONING] = reasoning
    return found


def _content(content: Any, place: str) -> str:
    """Parts are joined before anything looks at them, so that a marker or an address cannot hide across two."""
    parts = content if _is_list(content) else [content]
    try:
        joined = "".join(_part(part, place) for part in parts)
        joined.encode()  # JSON can escape half of a surrogate pair.
    except UnicodeError:
        raise UnfitError("encoding", f"{place} is not valid Unicode. Correct the record.") from None
    return joined


def _part(part: Any, place: str) -> str:
    if isinstance(part, Mapping):
        kind = "text" if part.get("type") is None else part["type"]
        if str(kind) not in _TEXT_PARTS:
            if "tool" in str(kind) or "function" in str(kind):
                raise _has_tools(place)
            words = next((words for name, words in _MEDIA.items() if name in str(kind)), "a part that is not text")
            raise _not_text(place, words)
        part = part.get("text")
    if not isinstance(part, str | bytes):
        raise UnfitError("not_a_string", f"{place} is neither a string nor a list of text parts. Correct it.")
    return part if isinstance(part, str) else part.decode()


def _has_tools(place: str) -> UnfitError:
    words = f"{place} has tools, a tool call or its result, which cannot be trained on. Write it as a turn of text."
    return UnfitError("tool_call", words)


def _not_text(place: str, what: str) -> UnfitError:
    return UnfitError("not_text", f"{place} holds {what}, and only text can be trained on. Remove it.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_messages(value: Any) -> bool:
    return _is_list(value) and any(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in value)


def _is_given(value: Any) -> bool:
    return not (value is None or value is ABSENT or (isinstance(value, float) and np.isnan(value)))


def _is_nothing(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return value.strip() in ("", b"", "[]", b"[]")
    return _is_list(value) and not len(value)
