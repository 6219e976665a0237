"""A model's loss on a prepared folder, per token and per byte of text."""

import functools
import json
import logging
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from vaultgemma.data import public, tokenizer_json
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.model.pretrained import Model
from vaultgemma.runtime import sharding
from vaultgemma.train.heldout import evenly_spaced, heldout_loss

_log = logging.getLogger(__name__)
_TOKENS_PER_MICROBATCH = 1024
_TOKENS_PER_READ = 2**20
_REPLACEMENT = "\ufffd"  # What a tokenizer makes of a part of a character.


@dataclass(frozen=True, kw_only=True)
class Loss:
    loss: float  # Nats per token.
    bits_per_byte: float | None  # None if the tokens stand for no text.
    sequences: int
    tokens: int
    bytes: int
    training_data: bool | None  # Whether a run behind the model trained on this folder. None if no run is known.
    as_private_as_text: bool = False  # The folder is not declared public.


def evaluate_loss(
    model: Model, folder: str | Path, *, limit: int | None = None, completions_only: bool = False
) -> Loss:
    """The model's loss on a prepared folder.

    No noise is added, so a figure from a private folder is marked, and as private as the text. See `evals.scores`.

    Args:
        limit: Score only so many evenly spaced sequences.
        completions_only: Read the prompts, but do not score them.
    """
    check_range("--limit", limit, at_least=1)
    data = Sequences(folder, completions_only=completions_only)
    check_fit(model, data, completions_only)
    is_private = check_exact(data)
    chosen = evenly_spaced(data, limit)
    tokens, size = _tokens_and_bytes(data, chosen)
    if not tokens:
        raise InputError(f"The chosen sequences of {folder} hold only prompts. Raise --limit.")
    training_data = any(run.data_ids & data.ids for run in model.lineage.runs)
    if training_data:
        _log.warning(
            "The model was trained on %s. These figures are computed from that text without noise, so they are "
            "outside the guarantee: keep them as private as the text.",
            folder,
        )
    _log.info("Scoring %s tokens.", f"{tokens:,}")
    mesh = sharding.make_mesh(jax.local_devices())
    loss = heldout_loss(model.config, model.weights, data, mesh, microbatch_size=microbatch_size(data), limit=limit)
    if not math.isfinite(loss):
        raise RunError("The loss is not finite. The weights may have diverged in training.")
    bits = loss * tokens / math.log(2) / size if size else None
    return Loss(
        loss=loss,
        bits_per_byte=bits,
        sequences=len(chosen),
        tokens=tokens,
        bytes=size,
        training_data=training_data if model.lineage.runs else None,
        as_private_as_text=is_private,
    )


def check_exact(data: Sequences) -> bool:
    """Whether the data is private. Guarantee: a loss without noise would pass any cap, and is refused under one."""
    if public.is_declared(data):
        return False
    if Accounts(data).is_capped:
        raise InputError(
            f"{data.folder} has a cap on its total ε, which a loss without noise would pass. Give --epsilon, for a "
            "private score."
        )
    return True


def microbatch_size(data: Sequences) -> int:
    return max(_TOKENS_PER_MICROBATCH // data.sequence_length, 1)


def check_fit(model: Model, data: Sequences, completions_only: bool) -> None:
    if data.tokenizer.identity != model.tokenizer.identity:
        raise InputError(
            f"{data.folder} was prepared with another tokenizer than the model's, so its ids mean nothing to the "
            "model. Prepare it again, with the model as --tokenizer."
        )
    if data.sequence_length > model.config.window:
        raise InputError(
            f"{data.folder} has sequences of {data.sequence_length} tokens, and the model reads at most "
            f"{model.config.window}. Prepare it again with --seq-len {model.config.window}."
        )
    if completions_only and not data.has_prompts:
        raise InputError(
            f"--loss-on asks for completions, but {data.folder} has no prompts. Prepare it with --prompt-field, or "
            "leave out --loss-on."
        )


def _tokens_and_bytes(data: Sequences, indices: np.ndarray) -> tuple[int, int]:
    """How many tokens of these sequences are scored, and how many bytes of text they stand for."""
    sizes = _TokenBytes(data.tokenizer)
    tokens = size = 0
    for part in np.array_split(indices, 1 + len(indices) * data.sequence_length // _TOKENS_PER_READ):
        rows, earlier = data.read(part), data.read(part - 1)
        # A sequence begins a text unless the one before it was cut short of its end.
        follows_an_end = earlier.is_padding[:, -1:] | (earlier.tokens[:, -1:] == data.tokenizer.eos_id)
        begins_a_text = np.concatenate([follows_an_end, np.diff(rows.segments) > 0], axis=1)
        tokens += int(rows.loss_mask.sum())
        size += sizes.count(rows.tokens[rows.loss_mask & begins_a_text], first=True)
        size += sizes.count(rows.tokens[rows.loss_mask & ~begins_a_text], first=False)
    return tokens, size


class _TokenBytes:
    """How many bytes of UTF-8 tokens stand for. Decoding a sequence would miscount a character that its end cuts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._size = functools.cache(self._measure)
        # Many tokenizers put a space before a text and drop it in decoding, so a later token is decoded after this.
        self._lead = tokenizer.encode("a")
        spelled = tokenizer.encode(_REPLACEMENT)
        has_own_piece = len(spelled) < len(_REPLACEMENT.encode())
        self._replacement_piece = spelled[-1:] if has_own_piece else []

    def count(self, tokens: np.ndarray, *, first: bool) -> int:
        """The sum over tokens that each begin a text, if `first`, or else that each follow another."""
        distinct, counts = np.unique(tokens, return_counts=True)
        sizes = np.array([self._size(token, first) for token in distinct.tolist()], int)
        return int(counts @ sizes)

    def _measure(self, token: int, first: bool) -> int:
        if token == self._tokenizer.eos_id:
            return 0
        lead = [] if first else self._lead
        text = self._tokenizer.decode([*lead, token]).removeprefix(self._tokenizer.decode(lead))
        if _REPLACEMENT in text and token in self._byte_level_sizes:
            return self._byte_level_sizes[token]
        # Alone, a byte of a longer character decodes to the replacement character, as that character's own piece does.
        is_byte = self._tokenizer.decode([token]) == _REPLACEMENT and token not in self._replacement_piece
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
        pieces = content["model"]["vocab"]
        if isinstance(pieces, dict):
            return {token: len(name) for name, token in pieces.items()}
        return {token: len(name) for token, (name, _) in enumerate(pieces)}  # Unigram lists names with scores.
