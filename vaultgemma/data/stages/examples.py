"""Examples that are kept whole, one in each sequence: conversations and, with --overflow, prompts with completions."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data import chat, example, passages
from vaultgemma.data.sources import conversations
from vaultgemma.data.sources.conversations import ASSISTANT, Message
from vaultgemma.data.stages.job import Job
from vaultgemma.data.templates import RefusalError
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.errors import for_caller

_log = logging.getLogger(__name__)
# In the work files one of these follows each example, so that its end is still known among its user's tokens.
_WHOLE, _TRUNCATED = -(2**31), 1 - 2**31
NO_ANSWER, REFUSED, OVERFLOW, LONG_PROMPT = "no_answer", "refused_by_template", "overflow", "prompt_too_long"
TYPED_MARKERS, LEFT_OUT = "typed markers", "left out"  # Remarks. Any other is a template's reason to refuse.


class Conversation(NamedTuple):
    """What is kept of one, or why nothing is."""

    dropped: str | None = None
    remarks: Sequence[str] = ()
    stored: Any = None  # Its tokens, as a folder holds them.
    prompt: str = ""  # What deduplication compares: all before the first answer, and the rest.
    rest: str = ""
    redactions: Mapping[str, int] = {}


def texts_of(written: str) -> list[str]:
    """The messages of a conversation that `read` stored, but for empty ones."""
    return list(filter(None, conversations.texts(json.loads(written or "[]"))))


def exchanges(written: str) -> str:
    """A line for each answer with what led to it. Unrelated chats share a system prompt or a stock reply."""
    lines = [""]
    for message in json.loads(written or "[]"):
        lines[-1] += " ".join(["", *conversations.texts([message])])
        if message["role"] == ASSISTANT:
            lines.append("")
    return "\n".join(map(passages.plain, lines))


def conversation(job: Job, written: str) -> Conversation:
    """Guarantee: it depends on this conversation and the settings alone, and a blank one adds nothing."""
    messages: list[Message] = json.loads(written)
    verdict, texts = job.chain.apply_to_parts(conversations.texts(messages))
    if verdict.dropped:
        return Conversation(verdict.dropped)
    messages = conversations.with_texts(messages, texts)
    answers = [place for place, message in enumerate(messages) if message["role"] == ASSISTANT]
    if not any(messages[place]["content"].strip() for place in answers):
        return Conversation(NO_ANSWER)
    try:
        encoded = chat.of(job.tokenizer).encode(messages)
    except RefusalError as error:
        return Conversation(REFUSED, [str(error)])
    if not encoded.is_answer.any():
        return Conversation(NO_ANSWER)
    lines = [" ".join([message["role"], *conversations.texts([message]), "\0"]) for message in messages]
    remarks = {TYPED_MARKERS: encoded.has_typed_markers, LEFT_OUT: encoded.lacks_a_message}
    return Conversation(
        remarks=[remark for remark, applies in remarks.items() if applies],
        stored=example.stored_conversation(encoded.ids, encoded.is_answer),
        prompt="".join(lines[: answers[0]]),
        rest="".join(lines[answers[0] :]),
        redactions=verdict.redactions,
    )


def fitted(job: Job, stored: np.ndarray) -> np.ndarray | str:
    """The example within one sequence, followed by the sign of its end, or the reason to drop it.

    Only its end is ever cut off, and no end token is put there: the model would learn to stop in mid-sentence.
    """
    if len(stored) <= job.sequence_length:
        return np.append(stored, np.int32(_WHOLE))
    scored = np.flatnonzero(example.is_completion(stored))
    fitting = scored[scored < job.sequence_length]
    if not len(fitting):
        return LONG_PROMPT
    is_whole = len(fitting) == len(scored)  # All that is lost comes after the last answer.
    if not is_whole and job.overflow == "drop":
        return OVERFLOW
    return np.append(stored[: fitting[-1] + 1], np.int32(_WHOLE if is_whole else _TRUNCATED))


def separated(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Of `fitted` examples in a row: their tokens alone, the place after each one's sign, and how many were cut."""
    is_sign = tokens <= _TRUNCATED
    return tokens[~is_sign], np.flatnonzero(is_sign) + 1, int(np.count_nonzero(tokens == _TRUNCATED))


def rendered_by_hand(job: Job, texts: list[str]) -> int:
    """How many plain documents hold markers of the model's chat template."""
    tokenizer = job.tokenizer
    if not isinstance(tokenizer, JsonTokenizer) or not (template := tokenizer.profile.template):
        return 0
    names = [name for name in tokenizer.markers.values() if name in template]
    return sum(any(name in text for name in names) for text in texts)


def refusals(remarks: Mapping[str, int]) -> list[str]:
    """A sentence for each of the commonest reasons."""
    reasons = sorted(remarks.keys() - {TYPED_MARKERS, LEFT_OUT}, key=lambda reason: (-remarks[reason], reason))
    return [
        f"The chat template refused {remarks[reason]:,} of the conversations, which are dropped: {reason}."
        for reason in reasons[:3]
    ]


def warn(job: Job, remarks: Mapping[str, int], dropped: Mapping[str, int], truncated: int) -> None:
    for sentence in refusals(remarks):
        _log.warning("%s Change them to suit it, or use another model.", sentence)
    if typed := remarks.get(TYPED_MARKERS):
        if job.reading.chat:
            fix = "If they are meant as turns, give each turn as a message of its own."
        else:
            fix = "To train on conversations, give them as messages, with --chat."
        words = f"The model's markers, such as those of its turns, are in {typed:,} of the texts, and stay text. {fix}"
        _log.warning(for_caller(words))
    if lacking := remarks.get(LEFT_OUT):
        _log.warning(
            "The chat template leaves a message out of %s of the conversations, as some do the system's. If the model "
            "should read it, put its text in the first question.",
            f"{lacking:,}",
        )
    if long := truncated + dropped.get(OVERFLOW, 0) + dropped.get(LONG_PROMPT, 0):
        words = (
            f"{long:,} of the examples did not fit in {job.sequence_length:,} tokens: {truncated:,} lost their end, "
            f"and {long - truncated:,} were dropped. A larger --seq-len keeps more."
        )
        _log.warning(for_caller(words))
