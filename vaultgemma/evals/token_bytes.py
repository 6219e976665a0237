"""How many bytes of UTF-8 text tokens stand for. Decoding a sequence would miscount a character that its end cuts."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from vaultgemma.data import tokenizer_json
from vaultgemma.data.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._size = functools.cache(self._measure)
        # Many tokenizers put a space before a text and drop it in decoding, so a later token is decoded after this.
        self._lead = tokenizer.encode("a")
        spelled = tokenizer.encode(_REPLACEMENT)
        self._real_replacement = spelled[-1:] if len(spelled) < len(_REPLACEMENT.encode()) else []

    def count(self, tokens: np.ndarray, *, first: bool) -> int:
        """The sum over tokens that each begin a text, or that each follow another."""
        distinct, counts = np.unique(tokens, return_counts=True)
        return int(counts @ np.array([self._size(token, first) for token in distinct.tolist()], int))

    def _measure(self, token: int, first: bool) -> int:
        if token == self._tokenizer.eos_id:
            return 0
        lead = [] if first else self._lead
        text = self._tokenizer.decode([*lead, token]).removeprefix(self._tokenizer.decode(lead))
        if _REPLACEMENT in text and token in self._byte_level_sizes:
            return self._byte_level_sizes[token]
        # Alone, a byte of a longer character decodes to the replacement character, as that character's own piece does.
        is_byte = self._tokenizer.decode([token]) == _REPLACEMENT and token not in self._real_replacement
        return 1 if is_byte else len(text.encode())

    @functools.cached_property
    def _byte_level_sizes(self) -> dict[int, int]:
        """Byte-level pieces can hold several bytes of a cut character. Their names have one letter for each byte."""
        if not isinstance(self._tokenizer, tokenizer_json.JsonTokenizer):
            return {}
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer.save_in(Path(folder))
            content = json.loads((Path(folder) / tokenizer_json.FILE_NAME).read_bytes())
        if '"ByteLevel"' not in json.dumps(content["decoder"]):
            return {}
        pieces = content["model"]["vocab"]  # Unigram lists names with scores; the others map names to ids.
        ids = pieces if isinstance(pieces, dict) else {name: token for token, (name, _) in enumerate(pieces)}
        return {token: len(name) for name, token in ids.items()}
