"""A Hugging Face `tokenizer.json`, set up so that what people wrote is encoded as text and nothing else."""

import functools
import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from vaultgemma.data.tokenizer_profile import Profile
from vaultgemma.errors import InputError
from vaultgemma.storage import files

FILE_NAME = "tokenizer.json"
# The file does not say which of its special tokens plays which part.
_EOS = ("<eos>", "</s>", "<|end_of_text|>", "<|endoftext|>", "<｜end▁of▁sentence｜>", "<|eos|>", "[EOS]", "[SEP]")
_BOS = ("<bos>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>", "<|bos|>", "[BOS]", "[CLS]")
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Gemma adds these tokens to spell web pages with.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup|table"
    r"|tbody|td|tfoot|th|thead|tr|u|ul)>"
)

_Result = TypeVar("_Result")


class Token(NamedTuple):
    id: int
    start: int  # The characters of the text that it stands for.
    stop: int


class JsonTokenizer:
    def __init__(self, content: bytes, profile: Profile | None = None) -> None:
        self._content, self.profile = content, profile or Profile()
        self.identity = hashlib.sha256(content).hexdigest()
        self._inner = inner = _parsed(content)
        self._added = added = inner.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        id_of = self.added_ids
        eos = next((id_of[name] for name in _EOS if name in id_of), None)
        bos = next((id_of[name] for name in _BOS if name in id_of), None)
        named = [index for index in (eos, bos, self.profile.eos_id) if index is not None]
        markers = {index: added[index].content for index in named if index in added}
        inner.add_special_tokens([name for index, name in markers.items() if not added[index].special])
        inner.encode_special_tokens = True  # So that a literal "<eos>" stays text.
        size = max(inner.get_vocab().values(), default=-1) + 1
        self.eos_id: int = next(index for index in (self.profile.eos_id, eos, size) if index is not None)
        self.bos_id: int = next(index for index in (bos, eos, self.eos_id) if index is not None)
        self.vocab_size: int = max(size, self.eos_id + 1)

        # A Unigram model also holds the special tokens as ordinary pieces, and would pick them for their literals.
        model = json.loads(content)["model"]
        unknown = model.get("unk_id", id_of.get(model.get("unk_token")))
        special = {index: token.content for index, token in added.items() if token.special and index != unknown}
        self._special = special | markers

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickle forgets `encode_special_tokens`.
        return JsonTokenizer, (self._content, self.profile)

    def with_profile(self, profile: Profile) -> "JsonTokenizer":
        return self if profile == self.profile else JsonTokenizer(self._content, profile)

    def with_an_end(self) -> "JsonTokenizer":
        """For a file without its model. If no token of it ends a text, one that ends a turn does."""
        ends = [self.added_ids[name] for name in _TURN_ENDS if name in self.added_ids]
        return self.with_profile(Profile(eos_id=ends[0])) if ends and self.eos_id not in self._added else self

    def encode(self, text: str) -> list[int]:
        # Only the call for batches can leave out each token's offsets, which take a quarter of the time.
        ids: list[int] = _quietly(lambda: self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        if self._special.keys().isdisjoint(ids):
            return ids
        spelled = []
        for token in ids:
            spelled += self._spell(token) if token in self._special else [token]
        return spelled

    @functools.cached_property
    def markers(self) -> dict[int, str]:
        """The added tokens that give a conversation its structure. Not all are called special: Qwen's <think> is not.

        The others, such as runs of spaces, are ordinary vocabulary.
        """
        found = dict(self._special)
        for index, token in self._added.items():
            is_tag = _BRACKETED.fullmatch(token.content) and not _HTML.fullmatch(token.content)
            is_in_template = not token.content.isalnum() and token.content in (self.profile.template or "")
            is_space = not token.content.strip(" \t\r\n▁")
            if not token.special and not is_space and (is_tag or is_in_template or index in self.profile.stop_ids):
                found[index] = token.content
        return found

    def with_markers(self, text: str) -> list[Token]:
        """As transformers encodes it, with a token for every marker. Only for text that a template wrote."""
        return _tokens(self._reading_markers, text)

    def without_markers(self, text: str, *, follows_a_marker: bool) -> list[Token]:
        """With every marker spelled out. Some tokenizers put a space before a text, but not after a marker."""
        inner, anchor = self._spelling_markers
        skipped = len(anchor) if follows_a_marker else 0
        found = []
        for token in _tokens(inner, anchor[:skipped] + text)[bool(skipped) :]:
            ids = self._spell(token.id) if token.id in self.markers else [token.id]
            found += [Token(index, token.start - skipped, token.stop - skipped) for index in ids]
        return found

    @functools.cached_property
    def _reading_markers(self) -> Any:
        return _parsed(self._content)

    @functools.cached_property
    def _spelling_markers(self) -> tuple[Any, str]:
        """A tokenizer that knows no marker, and a token that it has gained to stand in for one."""
        inner, anchor = _parsed(self._content), secrets.token_hex(16)
        inner.add_special_tokens([name for index, name in self.markers.items() if not self._added[index].special])
        inner.add_tokens([_library().AddedToken(anchor, normalized=False)])
        inner.encode_special_tokens = True
        return inner, anchor

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=True)

    def prefix(self) -> list[int]:
        """The ids, such as BOS, that the file asks for before each text. `encode` never adds them."""
        encoded = self._inner.encode("a")
        leading = list(itertools.takewhile(bool, encoded.special_tokens_mask))
        return encoded.ids[: len(leading)]

    def ids_in_use(self) -> int:
        """`vocab_size` without the special tokens at its end that no text and no sequence of ours holds."""
        spare = self._special.keys() - {self.eos_id, self.bos_id}
        return next(size for size in range(self.vocab_size, 0, -1) if size - 1 not in spare)

    def description(self) -> dict[str, Any]:
        """The file's content as it is set up here."""
        return json.loads(self._inner.to_str())

    def was_trained_on(self, text: str) -> bool:
        return False

    def save_in(self, folder: Path) -> None:
        files.write(folder / FILE_NAME, self._content, replace=True)
        self.profile.save_in(folder)

    def _spell(self, token: int) -> list[int]:
        """The ordinary tokens that spell a special one, a character at a time."""
        ids = []
        for character in self._added[token].content:
            ids += [part.id for part in self._inner.model.tokenize(character) if part.id not in self._special]
        return ids


def _library() -> Any:
    import tokenizers  # Late, so that other tokenizers do not load it.

    return tokenizers


def _parsed(content: bytes) -> Any:
    tokenizers = _library()
    try:
        inner = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises plain Exceptions.
        raise ValueError("This is not a tokenizer.json.") from error
    # The file can ask for each of these, which would cut, pad or randomise the documents.
    inner.no_truncation()
    inner.no_padding()
    if isinstance(inner.model, tokenizers.models.BPE):
        inner.model.dropout = None
    return inner


def _tokens(inner: Any, text: str) -> list[Token]:
    encoded = _quietly(lambda: inner.encode(text, add_special_tokens=False))
    return [Token(index, *offsets) for index, offsets in zip(encoded.ids, encoded.offsets, strict=True)]


def _quietly(encode: Callable[[], _Result]) -> _Result:
    try:
        return encode()
    except MemoryError:
        raise
    except Exception:  # Its message could quote the text.
        raise InputError(
            "The tokenizer cannot encode the text, most likely for want of an unknown token. Use another."
        ) from None
