"""Text from a model. This file turns prompts into tokens, and tokens back into text as they come.

Read it first. decoding.py runs the model with a key-value cache, and sampling.py draws each token.
"""

from collections.abc import Iterator, Sequence

from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import BATCH_SIZE, Settings
from vaultgemma.model.pretrained import Model

_REPLACEMENT = "\ufffd"  # What a tokenizer makes of the first bytes of a character.


def generate(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> str:
    """The continuation of a prompt, up to the end of a document or a stop string.

    When the context is full, the older half of it is dropped.

    Args:
        max_tokens: The most tokens to add.
        temperature: What the logits are divided by. At 0, the likeliest token is always taken.
        top_k: Sample only among so many of the likeliest tokens.
        top_p: Sample only among the fewest likeliest tokens whose probabilities add up to this.
        stop: Strings that end the text, and are left out of it.
        seed: The same seed gives the same text. Without one, each call samples afresh.
    """
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed)
    return "".join(piece for _, piece in _pieces(model, _encode(model, [prompt]), settings))


def stream(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
) -> Iterator[str]:
    """The text of `generate` as it comes, in pieces of whole characters. Bad input is refused at the call."""
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed)
    return (piece for _, piece in _pieces(model, _encode(model, [prompt]), settings) if piece)


def generate_batch(
    model: Model,
    prompts: Sequence[str],
    *,
    max_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
    batch_size: int = BATCH_SIZE,
) -> list[str]:
    """`generate` for each prompt, `batch_size` at a time. Each is sampled independently, whatever the batch size."""
    if isinstance(prompts, str):
        raise InputError("generate_batch takes a list of prompts. For one, call generate.")
    settings = Settings(max_tokens, temperature, top_k, top_p, stop, seed, batch_size)
    texts = [""] * len(prompts)
    for index, piece in _pieces(model, _encode(model, prompts), settings):
        texts[index] += piece
    return texts


def _encode(model: Model, prompts: Sequence[str]) -> list[list[int]]:
    try:
        return [model.tokenizer.encode(prompt.encode().decode()) for prompt in prompts]
    except UnicodeError:
        raise InputError("--prompt is not valid Unicode. Pass it as UTF-8.") from None


def _pieces(model: Model, prompts: list[list[int]], settings: Settings) -> Iterator[tuple[int, str]]:
    """Pieces of text, each after the index of the prompt that it continues."""
    texts = [TextStream(model.tokenizer, prompt, settings.stop_strings) for prompt in prompts]
    finished: set[int] = set()
    for index, token in decoding.decode(model, prompts, settings, finished):
        is_end = token == model.tokenizer.eos_id or token in model.stop_ids
        if not is_end:
            yield index, texts[index].add(token)
        if is_end or texts[index].is_stopped:
            finished.add(index)
    yield from enumerate(text.finish() for text in texts)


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
