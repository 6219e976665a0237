"""Lossless tokenizers: plain bytes, or SentencePiece trained on text that is declared public."""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import sentencepiece

from vaultgemma import files
from vaultgemma.data import sources
from vaultgemma.errors import InputError, check_range

BYTES = "bytes"
_FILE_NAME = "tokenizer.model"
_SPACE_MARK = "▁"
# The trainer silently skips a line over 4,192 bytes, and a character takes up to 4.
_TRAINING_LINE = re.compile(r"[^\n]{1,1000}(?=[ \n]|\Z)|[^\n]{1,1000}")
_PROBE = "  BP:  120/80\t5 µg ½ ▁\n\n<eos> \U0001f9ea "


class ByteTokenizer:
    """UTF-8 bytes after Gemma's four special ids. It was trained on nothing, so it can leak nothing."""

    identity = BYTES
    eos_id, bos_id, vocab_size = 1, 2, 260

    def encode(self, text: str) -> list[int]:
        return [byte + 4 for byte in text.encode()]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 4 for token in ids if token >= 4).decode(errors="replace")

    def save_in(self, folder: Path) -> None:
        """There is nothing to save."""


class PieceTokenizer:
    def __init__(self, model: bytes) -> None:
        if not model:
            raise ValueError("SentencePiece would take an empty model for none.")
        self._model = model
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._space_mark = [self._pieces.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        self.identity = hashlib.sha256(model).hexdigest()
        self.eos_id: int = self._pieces.eos_id()
        self.bos_id: int = self._pieces.bos_id()
        self.vocab_size: int = self._pieces.vocab_size()

    def encode(self, text: str) -> list[int]:
        # SentencePiece writes a space as U+2581, so a real U+2581 would come back as a space.
        first, *rest = text.split(_SPACE_MARK)
        ids: list[int] = self._pieces.encode(first)
        for part in rest:
            ids += self._space_mark + self._pieces.encode(part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids))

    def save_in(self, folder: Path) -> None:
        files.write(folder / _FILE_NAME, self._model, replace=True)


Tokenizer = ByteTokenizer | PieceTokenizer


def load(name: str | Path) -> Tokenizer:
    """A SentencePiece model file, or "bytes"."""
    if name == BYTES:
        return ByteTokenizer()
    fix = "Give a file made by `vaultgemma tokenizer`, or the word bytes."
    try:
        tokenizer = PieceTokenizer(Path(name).expanduser().read_bytes())
        lossless = tokenizer.decode(tokenizer.encode(_PROBE)) == _PROBE
    except OSError as error:
        raise InputError(f"The tokenizer {name} cannot be read: {error.strerror}. {fix}") from None
    except (RuntimeError, ValueError):
        raise InputError(f"{name} is not a SentencePiece model. {fix}") from None
    if not lossless or min(tokenizer.bos_id, tokenizer.eos_id) < 0:
        raise InputError(f"The tokenizer {name} changes the text that it encodes, or lacks BOS or EOS. {fix}")
    return tokenizer


def load_saved(folder: Path, identity: str) -> Tokenizer:
    """The tokenizer that `save_in` left in a folder, which must be the one that `identity` names."""
    if identity == BYTES:
        return ByteTokenizer()
    path = folder / _FILE_NAME
    if not path.is_file() or hashlib.sha256(model := path.read_bytes()).hexdigest() != identity:
        raise InputError(f"{path} is missing or has changed. Copy the tokenizer that prepared the data to that path.")
    return PieceTokenizer(model)


def train(public_inputs: Sequence[str | Path], out: str | Path, vocab_size: int, text_field: str = "text") -> Tokenizer:
    """Train byte-pair encoding and save it as `out`. Its pieces quote the inputs, so they must be public."""
    out = files.local_path(out)
    check_range("--vocab-size", vocab_size, above=ByteTokenizer.vocab_size, at_most=2**20)
    if out.exists():
        raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    files.check_can_create(out, "--out")
    # Read here: an error raised inside the trainer's own iteration would lose its type.
    lines = list(_training_lines(sources.documents(sources.find(public_inputs), text_field)))
    if not any(line.strip() for line in lines):
        raise InputError("The inputs hold no text. Give the tokenizer some public text to learn from.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            # Without a piece for the space, as in Chinese text, it would come back as U+2581.
            sentence_iterator=iter([*lines, " "]),
            required_chars=_SPACE_MARK,
            model_writer=model,
            vocab_size=vocab_size,
            model_type="bpe",
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            eos_piece="<eos>",
            bos_piece="<bos>",
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            raise InputError(f"This text yields at most {most[1]} pieces. Lower --vocab-size, or add text.") from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(f"This text's alphabet needs {least[1]} pieces. Raise --vocab-size.") from None
        raise
    files.write(out, model.getvalue(), replace=False)
    return load(out)


def _training_lines(documents: Iterable[str]) -> Iterator[str]:
    for document in documents:
        yield from _TRAINING_LINE.findall(document)
