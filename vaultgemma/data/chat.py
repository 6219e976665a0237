"""From messages to ids, by the model's own template, and which of those ids the assistant wrote.

A template may trim a message, move it into another, or write a turn differently once it is no longer the last. So the
turns are found by rendering the conversation a second time, with a sign at each end of every message. The signs must
change nothing else.
"""

import bisect
import datetime
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vaultgemma.data.sources import conversations
from vaultgemma.data.sources.conversations import ASSISTANT, REASONING, Message
from vaultgemma.data.templates import RefusalError, Template
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.data.tokenizer_json import JsonTokenizer, Token
from vaultgemma.errors import InputError

# What a template that writes the date is told in training, so that any day prepares the same data. Llama 3's default.
TRAINING_DATE = datetime.datetime(2024, 7, 26)
_PROBE = [{"role": "user", "content": "Question"}, {"role": ASSISTANT, "content": "Answer"}]
_PRIVATE_USE = range(0xF0000, 0xFFFFE)
# As a thinking model writes its answer, and as data sets keep it. These two markers are the model's, and not typed.
_THOUGHT = re.compile(r"(\s*<think>)(.*?)(</think>)(.*)", re.DOTALL)


class Encoded(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray  # For each id, whether it is of an assistant's turn or is the token that ends one.
    has_typed_markers: bool
    lacks_a_message: bool  # Mistral's template writes the system's only into a question that is still unanswered.


class _Span(NamedTuple):
    """Where the text of a message lies in the rendered conversation, without the space around it."""

    message: int
    start: int
    stop: int


def encode(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True
) -> list[int]:
    """The ids of `apply_chat_template`, with the template's own start token, but with typed markers left as text."""
    try:
        checked = conversations.checked(messages)
    except conversations.UnfitError as error:
        raise InputError(f"In the conversation, {error.words}") from None
    try:
        return of(tokenizer).encode(checked, add_generation_prompt, datetime.datetime.now()).ids.tolist()
    except RefusalError as error:
        raise InputError(f"The model's chat template does not take these messages: {error}. Change them.") from None


def stop_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Every token that ends an answer: those that the model lists, and the one with which its template ends a turn."""
    try:
        return of(tokenizer).ends
    except InputError:  # A model whose template cannot be used still continues a text.
        return tuple(dict.fromkeys([tokenizer.eos_id, *tokenizer.profile.stop_ids]))


@functools.lru_cache(2)
def of(tokenizer: Tokenizer) -> "Format":
    if not tokenizer.profile.template:
        raise InputError(
            "--chat needs a chat template, and this tokenizer has none. Name a chat model by its folder or hub name, "
            "and not by its tokenizer's file, or put a chat_template.jinja in the model's folder."
        )
    if not isinstance(tokenizer, JsonTokenizer):
        raise InputError("--chat needs the model's tokenizer.json. Save one in its folder with save_pretrained.")
    return Format(tokenizer, tokenizer.profile.template)


class Format:
    """How one model writes conversations."""

    def __init__(self, tokenizer: JsonTokenizer, source: str) -> None:
        self._tokenizer, self._markers = tokenizer, tokenizer.markers
        self._template = Template(source, tokenizer.profile.special_tokens)
        self._in_template = set(source).union(*tokenizer.profile.special_tokens.values())
        names = sorted(self._markers.values(), key=len, reverse=True)
        self._typed = re.compile("|".join(map(re.escape, names)) or "(?!)")
        try:
            asked, questions = self._render(_PROBE[:1], True, TRAINING_DATE)
            answered, spans = self._render(_PROBE, False, TRAINING_DATE)
            if not questions or [span.message for span in spans[-1:]] != [1]:
                raise RefusalError("it leaves out their text")
        except RefusalError as error:
            raise InputError(
                f"The chat template cannot write a question and its answer: {error}. Restore the model's own, or use "
                "another model."
            ) from None
        self._cue = asked[questions[-1].stop :]  # After this, the model speaks.
        after = [token.id for token in tokenizer.with_markers(answered) if token.stop > spans[-1].stop]
        self.turn_end = next((index for index in after if index in self._markers), None)
        ends = [tokenizer.eos_id, *tokenizer.profile.stop_ids, self.turn_end]
        self.ends = tuple(index for index in dict.fromkeys(ends) if index is not None)

    def encode(
        self, messages: list[Message], add_generation_prompt: bool = False, now: datetime.datetime = TRAINING_DATE
    ) -> Encoded:
        """Raises RefusalError if the template does not take these messages."""
        text, spans = self._render(messages, add_generation_prompt, now)
        tokens = self._tokenizer.with_markers(text)
        if typed := self._typed_among(tokens, spans):
            tokens = list(self._spelled(tokens, typed, text))
        # Of any other type or layout, each search would copy its array.
        ids, starts, stops = np.array(tokens, np.int64).reshape(-1, 3).T.copy()
        is_answer = np.zeros(len(ids), bool)
        for start, stop, limit in self._answers(messages, text, spans):
            # A tokenizer may leave a space out of a token's place, which can then be empty.
            first = min(stops.searchsorted(start, "right"), starts.searchsorted(start))
            after = max(starts.searchsorted(stop), first)
            following = range(after, starts.searchsorted(limit))
            last = next((place for place in following if ids[place] in self.ends), after - 1)
            is_answer[first : last + 1] = True
        is_answer[:1] = False  # Nothing comes before it to predict it from.
        said = {number for number, message in enumerate(messages) if message["content"].strip()}
        return Encoded(ids, is_answer, bool(typed), bool(said - {span.message for span in spans}))

    def _render(
        self, messages: list[Message], add_generation_prompt: bool, now: datetime.datetime
    ) -> tuple[str, list[_Span]]:
        used = self._in_template.union(*(text for message in messages for text in message.values()))
        signs = list(itertools.islice((sign for sign in map(chr, _PRIVATE_USE) if sign not in used), 3))
        if len(signs) < 3:
            raise RefusalError("the text has every private-use character")
        opening, closing, splitter = signs

        def shielded(text: str) -> str:
            """A template that looks for a marker, as Qwen3's does for </think>, must not find a typed one."""
            return self._typed.sub(lambda found: found[0][0] + splitter + found[0][1:], text)

        def signed(number: int, text: str, is_answer: bool) -> str:
            if not (core := text.strip()) and not is_answer:
                return text
            start = text.index(core) if core else len(text)
            return f"{text[:start]}{opening}{number}{opening}{core}{closing}{text[start + len(core) :]}"

        plain, marked = [], []
        for number, message in enumerate(messages):
            is_answer = message["role"] == ASSISTANT
            texts = {key: shielded(message[key]) for key in ("content", REASONING) if key in message}
            with_signs = {key: signed(number, text, is_answer) for key, text in texts.items()}
            if is_answer and (thinking := _THOUGHT.fullmatch(message["content"])):
                thought, said = shielded(thinking[2]), shielded(thinking[4])
                texts["content"] = thinking[1] + thought + thinking[3] + said
                with_signs["content"] = (
                    thinking[1] + signed(number, thought, False) + thinking[3] + signed(number, said, True)
                )
            plain.append(message | texts)
            marked.append(message | with_signs)
        render = functools.partial(self._template.render, add_generation_prompt=add_generation_prompt, now=now)
        text = render(plain).replace(splitter, "")
        found = re.split(f"{opening}([0-9]{{1,9}}){opening}(.*?){closing}", render(marked), flags=re.DOTALL)
        parts = [part.replace(splitter, "") for part in found]
        pieces, spans, length = [parts[0]], [], len(parts[0])
        for digits, core, between in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            spans.append(_Span(int(digits), length, length + len(core)))
            pieces += [core, between]
            length += len(core) + len(between)
        if "".join(pieces) != text or any(span.message >= len(messages) for span in spans):
            raise RefusalError("it rewrites a message so that its text cannot be found")
        return text, spans

    def _typed_among(self, tokens: list[Token], spans: list[_Span]) -> set[int]:
        """The places of the markers that have any character from a message, such as one that a normalizer formed."""
        written = [span for span in spans if span.start < span.stop]
        typed, stops = set(), [span.stop for span in written]
        for place, token in enumerate(tokens):
            if token.id in self._markers:
                following = bisect.bisect_right(stops, token.start)
                if following < len(written) and written[following].start < token.stop:
                    typed.add(place)
        return typed

    def _spelled(self, tokens: list[Token], typed: set[int], text: str) -> Iterator[Token]:
        """The tokens, with each stretch between the template's own markers encoded anew if it holds a typed one."""
        own = [place for place, token in enumerate(tokens) if token.id in self._markers and place not in typed]
        for before, after in itertools.pairwise([-1, *own, len(tokens)]):
            if typed.isdisjoint(range(before + 1, after)):
                yield from tokens[before + 1 : after]
            else:
                start = tokens[before].stop if before >= 0 else 0
                stop = tokens[after].start if after < len(tokens) else len(text)
                for token in self._tokenizer.without_markers(text[start:stop], follows_a_marker=before >= 0):
                    yield Token(token.id, start + token.start, start + token.stop)
            yield from tokens[after : after + 1]

    def _answers(self, messages: list[Message], text: str, spans: list[_Span]) -> Iterator[tuple[int, int, int]]:
        """Where each of the assistant's turns begins, where its text ends, and where the next message's begins.

        It begins where the model would begin to write, and so with the <think> that Qwen3's template puts first.
        """
        turns = [list(group) for _, group in itertools.groupby(spans, lambda span: span.message)]
        for place, turn in enumerate(turns):
            message, start = messages[turn[0].message], turn[0].start
            if message["role"] != ASSISTANT:
                continue
            cue = text.rfind(self._cue, turns[place - 1][-1].stop if place else 0, start) if self._cue else -1
            if cue >= 0:
                start = cue + len(self._cue)
            yield start, turn[-1].stop, turns[place + 1][0].start if place + 1 < len(turns) else len(text)
