"""Tokenizers: plain bytes, SentencePiece trained here on text that is declared public, or an existing file."""

import functools
import hashlib
import io
import itertools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from vaultgemma.data import tokenizer_json, tokenizer_profile
from vaultgemma.data.provenance import Provenance, Recorder
from vaultgemma.data.sources.inputs import Inputs
from vaultgemma.data.sources.reading import documents, sources_for
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.tokenizer_json import JsonTokenizer
from vaultgemma.data.tokenizer_profile import Profile
from vaultgemma.errors import InputError, check_range
from vaultgemma.storage import files

_log = logging.getLogger(__name__)
BYTES = "bytes"
FILE_NAME = "tokenizer.model"
SPACE_MARK = "▁"
# The trainer silently skips a line over 4,192 bytes, and a character takes up to 4.
_TRAINING_LINE = re.compile(r"[^\n]{1,1000}(?=[ \n]|\Z)|[^\n]{1,1000}")
PROBE = "  BP:  120/80\t5 µg ½ ▁\n\n<eos> \U0001f9ea 表 e\u0301\r\n" + "".join(map(chr, range(1, 128))) + " "
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


class ByteTokenizer:
    """UTF-8 bytes after Gemma's four special ids. It was trained on nothing, so it can leak nothing."""

    identity = BYTES
    eos_id, bos_id, vocab_size = 1, 2, 260
    profile = Profile()

    def encode(self, text: str) -> list[int]:
        return np.add(np.frombuffer(text.encode(), np.uint8), 4, dtype=np.uint16).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 4 for token in ids if 4 <= token < self.vocab_size).decode(errors="replace")

    def was_trained_on(self, text: str) -> bool:
        return False

    def save_in(self, folder: Path) -> None:
        """There is nothing to save."""

    def with_profile(self, profile: Profile) -> "ByteTokenizer":
        """No model has more to say about bytes."""
        return self


class PieceTokenizer:
    """A SentencePiece model, from the content of its file."""

    def __init__(self, model: bytes, profile: Profile | None = None) -> None:
        if not model:
            raise ValueError("SentencePiece would take an empty model for none.")
        self._model, self.profile = model, profile or Profile()
        self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._space_mark = [pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        self._has_bytes = all(map(pieces.is_byte, self._space_mark))
        self.identity = hashlib.sha256(model).hexdigest()
        self.eos_id: int = pieces.eos_id() if pieces.eos_id() >= 0 else len(pieces)
        self.bos_id: int = pieces.bos_id() if pieces.bos_id() >= 0 else self.eos_id
        self.vocab_size: int = max(len(pieces), self.eos_id + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return PieceTokenizer, (self._model, self.profile)

    def encode(self, text: str) -> list[int]:
        # SentencePiece writes a space as U+2581, so a real U+2581 would come back as a space.
        first, *rest = text.split(SPACE_MARK) if self._has_bytes else [text]
        ids: list[int] = self._pieces.encode(first)
        for part in rest:
            ids += self._space_mark + self._without_prefix.encode(part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        # A model's vocabulary may be larger than its tokenizer's.
        return self._pieces.decode([token for token in ids if token != self.eos_id and token < self.vocab_size])

    def was_trained_on(self, text: str) -> bool:
        """Whether `train` noted this document, or its lines. Of a large corpus it notes a sample."""
        return text in self.provenance

    def names(self, path: Path) -> bool:
        """Whether SentencePiece's own trainer recorded this file as an input, by a full or a relative path."""
        pairs = itertools.product((path, path.resolve()), self._inputs)
        return any(whole.parts[-len(tail) :] == tail for whole, tail in pairs)

    def save_in(self, folder: Path) -> None:
        files.write(folder / FILE_NAME, self._model, replace=True)
        self.profile.save_in(folder)

    def with_profile(self, profile: Profile) -> "PieceTokenizer":
        return PieceTokenizer(self._model, profile)

    def parsed(self) -> Any:
        """The file's content, as SentencePiece's protocol buffer."""
        return _parsed(self._model)

    def without_paths(self) -> bytes:
        """The file's content, less the names of the files that it was trained on and written to."""
        model = self.parsed()
        model.trainer_spec.ClearField("input")
        model.trainer_spec.ClearField("model_prefix")
        model.normalizer_spec.ClearField("normalization_rule_tsv")
        return bytes(model.SerializeToString())

    def names_files(self) -> bool:
        """Whether the file holds paths, as SentencePiece's own trainer leaves them. `train` leaves none."""
        return bool(self.parsed().trainer_spec.model_prefix)

    @functools.cached_property
    def _inputs(self) -> set[tuple[str, ...]]:
        names = map(os.fsdecode, self.parsed().trainer_spec.input)
        return {tuple(part for part in Path(name).parts if part != "..") for name in names}

    @functools.cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.parsed().trainer_spec.input)

    @functools.cached_property
    def _without_prefix(self) -> sentencepiece.SentencePieceProcessor:
        """Many models put a space before what they encode, which must not happen in the middle of a text."""
        model = self.parsed()
        if not model.normalizer_spec.add_dummy_prefix:
            return self._pieces
        model.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())


Tokenizer = ByteTokenizer | PieceTokenizer | JsonTokenizer


def load(name: str | Path) -> Tokenizer:
    """A SentencePiece model, a Hugging Face `tokenizer.json`, or "bytes". One that loses text gets a warning."""
    if name == BYTES:
        return ByteTokenizer()
    fix = "Give a SentencePiece .model file, a tokenizer.json, or the word bytes."
    path = files.local_path(name)
    # The copy in a prepared folder or a run's keeps the end token and the template that lie beside it.
    profile = tokenizer_profile.saved_in(path.parent) if path.name in (FILE_NAME, tokenizer_json.FILE_NAME) else None
    try:
        tokenizer = of_content(path.read_bytes(), profile)
        if isinstance(tokenizer, JsonTokenizer) and not profile:
            tokenizer = tokenizer.with_an_end()
        lossless = is_lossless(tokenizer)
    except OSError as error:
        raise InputError(f"The tokenizer {name} cannot be read: {error.strerror}. {fix}") from None
    except (RuntimeError, ValueError):
        raise InputError(f"{name} is not a tokenizer that can encode any text. {fix}") from None
    if not lossless:
        _log.warning(
            "The tokenizer %s changes some text, such as spacing or rare characters, and the model will learn the "
            "changed text. One from `vaultgemma tokenizer` changes none.",
            name,
        )
    return tokenizer


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Whether a probe of spacing, control characters and several scripts comes back exactly."""
    return tokenizer.decode(tokenizer.encode(PROBE)) == PROBE


def load_saved(folder: Path, identity: str) -> Tokenizer:
    """The tokenizer that `save_in` left in a folder, which must be the one that `identity` names."""
    if identity == BYTES:
        return ByteTokenizer()
    paths = [folder / FILE_NAME, folder / tokenizer_json.FILE_NAME]
    for path in paths:
        if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == identity:
            return of_content(content, tokenizer_profile.saved_in(folder))
    raise InputError(
        f"{paths[0]} (or {tokenizer_json.FILE_NAME}) is missing or has changed. "
        "Copy the tokenizer that prepared the data to that path."
    )


def train(
    public_inputs: Inputs,
    out: str | Path,
    vocab_size: int,
    text_field: str | None = None,
    *,
    public: bool = False,
    reading: ReadConfig | Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Train byte-pair encoding and save it as `out`. Its pieces quote the inputs, which `public` declares public.

    The inputs, `text_field` and `reading` are as for `prepare`. `vocab_size` counts 256 bytes and 4 special pieces.
    If `out` already holds the very tokenizer that this call makes, it is left as it is; any other file is refused.
    """
    if not public:
        raise InputError(
            "A tokenizer's pieces quote its text, names included, and it is published with the model. If nothing in "
            "the inputs needs protection, add --public. If all your text is private, give "
            "`prepare` the tokenizer of a public model, or --tokenizer bytes."
        )
    out = files.local_path(out)
    check_range("--vocab-size", vocab_size, above=ByteTokenizer.vocab_size, at_most=2**20)
    exists = out.exists()
    if not exists:
        files.check_can_create(out, "--out")
    # Read here: an error raised inside the trainer's own iteration would lose its type.
    lines, notes = _training_text(public_inputs, ReadConfig.of(reading).with_fields(text_field=text_field))
    if not any(line.strip() for line in lines):
        raise InputError("The inputs hold no text. Give the tokenizer some public text to learn from.")
    if not exists:
        files.write(out, _trained(lines, vocab_size, notes), replace=False)
    elif _holds(out, lines, vocab_size, notes):
        _log.info("%s already holds this tokenizer. It is left as it is.", out)
    else:
        raise InputError(f"{out} already exists, and is not this tokenizer. Choose another --out, or remove it.")
    return load(out)


def _holds(path: Path, lines: list[str], vocab_size: int, notes: list[str]) -> bool:
    """The notes have only a sample of the text. That rules most files out, and training again settles the rest."""
    content = path.read_bytes() if path.is_file() else b""
    return notes[0].encode() in content and content == _trained(lines, vocab_size, notes)


def _trained(lines: list[str], vocab_size: int, notes: list[str]) -> bytes:
    """The file's content, which is the same whenever the arguments are."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            # Without a piece for the space, as in Chinese text, it would come back as U+2581.
            sentence_iterator=iter([*lines, " "]),
            required_chars=SPACE_MARK,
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
    noted = _parsed(model.getvalue())
    noted.trainer_spec.input.extend(notes)
    return noted.SerializeToString()


def _training_text(inputs: Inputs, reading: ReadConfig) -> tuple[list[str], list[str]]:
    """The trainer's lines, and the notes of the documents that they came from."""
    lines: list[str] = []
    recorder = Recorder()
    for source in itertools.chain(*sources_for(inputs, reading)):
        texts = list(documents([source], config=reading))
        recorder.add_source(texts)
        for text in texts:
            lines += _TRAINING_LINE.findall(text)
    return lines, recorder.notes()


def of_content(content: bytes, profile: Profile | None = None) -> Tokenizer:
    return JsonTokenizer(content, profile) if _JSON_START.match(content) else PieceTokenizer(content, profile)


def _parsed(model: bytes) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
