"""Tokens back into text as they come, up to whatever ends it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import Settings
from vaultgemma.model.pretrained import Model

_REPLACEMENT = "\ufffd"  # What a tokenizer makes of the first bytes of a character.

# "stop" is an end token or a stop string. "length" is `max_tokens` or, for an answer, a full context.
FinishReason = Literal["stop", "length"]


class Piece(NamedTuple):
    prompt: int  # The index of the prompt that it continues.
    text: str
    finish_reason: FinishReason | None = None  # Only a text's last piece has one.


class Completion(NamedTuple):
    text: str
    finish_reason: FinishReason


def pieces(model: Model, prompts: list[list[int]], settings: Settings, *, as_answers: bool = False) -> Iterator[Piece]:
    """An answer is a text of its own, which begins with no space from its tokenizer and never outgrows the context."""
    texts = [TextStream(model.tokenizer, [] if as_answers else prompt, settings.stop_strings) for prompt in prompts]
    lengths, ended = [len(prompt) for prompt in prompts], set()
    finished: set[int] = set()
    for index, token in decoding.decode(model, prompts, settings, finished):
        lengths[index] += 1
        if token == model.tokenizer.eos_id or token in model.stop_ids:
            ended.add(index)
        else:
            yield Piece(index, texts[index].add(token))
        if index in ended or texts[index].is_stopped or (as_answers and lengths[index] == model.config.window):
            finished.add(index)
    for index, text in enumerate(texts):
        rest = text.finish()
        yield Piece(index, rest, "stop" if index in ended or text.is_stopped else "length")


def joined(found: Iterable[Piece], count: int) -> list[Completion]:
    completions = [Completion("", "length")] * count
    for piece in found:
        completions[piece.prompt] = Completion(
            completions[piece.prompt].text + piece.text, piece.finish_reason or "length"
        )
    return completions


class TextStream:
    """Turns the tokens that follow one prompt into text: whole characters only, and no part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self.is_stopped = False
        self._decode, self._stop = tokenizer.decode, stop
        # Tokens are decoded after some that came before. At the start of a text, SentencePiece drops a space.
        self._before = prompt
        self._pending: list[int] = []  # Tokens that end within a character.
        self._held = ""  # Text that may be the start of a stop string.

    def add(self, token: int) -> str:
        """The text that can be shown now that this token has come. It may be empty."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_REPLACEMENT):
            return ""
        if self._decode(self._pending):
            self._before = self._pending
        else:  # Alone they spell nothing, so the next token would seem to start a text.
            self._before = self._before + self._pending
        self._pending = []

        text = self._cut_at_stop(self._held + text)
        shown = len(text) if self.is_stopped else len(text) - self._begun_stop_length(text)
        self._held = text[shown:]
        return text[:shown]

    def finish(self) -> str:
        """What was held back, now that nothing follows."""
        return self._cut_at_stop(self._held + self._pending_text())

    def _pending_text(self) -> str:
        before, both = self._decode(self._before), self._decode(self._before + self._pending)
        # In a tokenizer.json, one invalid byte spoils the valid ones before it.
        return both[len(before) :] if both.startswith(before) else self._decode(self._pending)

    def _cut_at_stop(self, text: str) -> str:
        places = [text.index(stop) for stop in self._stop if stop in text]
        if not places:
            return text
        self.is_stopped = True
        return text[: min(places)]

    def _begun_stop_length(self, text: str) -> int:
        """How many characters at the end of the text could grow into a stop string."""
        longest = 0
        for stop in self._stop:
            for length in range(1, len(stop)):
                if text.endswith(stop[:length]):
                    longest = max(longest, length)
        return longest
