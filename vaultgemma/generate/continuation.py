"""Tokens into text as they come: whole characters only, and no part of a stop string."""

from collections.abc import Sequence

from vaultgemma.data.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # What a tokenizer makes of the first bytes of a character.


class Continuation:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self.is_stopped = False
        self._decode, self._stop = tokenizer.decode, stop
        # Tokens are decoded after some that came before. At the start of a text, SentencePiece drops a space.
        self._before = prompt
        self._pending: list[int] = []  # They end within a character.
        self._held = ""  # It may be the start of a stop string.

    def add(self, token: int) -> str:
        """The text that this token settles."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_REPLACEMENT):
            return ""
        self._before = self._pending if self._decode(self._pending) else self._before + self._pending
        self._pending = []
        text = self._cut(self._held + text)
        begun = (size for stop in self._stop for size in range(len(stop)) if text.endswith(stop[:size]))
        shown = len(text) - (0 if self.is_stopped else max(begun, default=0))
        self._held = text[shown:]
        return text[:shown]

    def finish(self) -> str:
        """What was held back, now that nothing follows."""
        return self._cut(self._held + self._pending_text())

    def _pending_text(self) -> str:
        before, both = self._decode(self._before), self._decode(self._before + self._pending)
        # In a tokenizer.json, one invalid byte spoils the valid ones before it.
        return both[len(before) :] if both.startswith(before) else self._decode(self._pending)

    def _cut(self, text: str) -> str:
        end = min((text.index(stop) for stop in self._stop if stop in text), default=None)
        self.is_stopped |= end is not None
        return text[:end]
