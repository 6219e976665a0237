"""A model's loss on a prepared folder, per token and per byte of text."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.evals.token_bytes import TokenBytes
from vaultgemma.model.pretrained import Model
from vaultgemma.runtime import sharding
from vaultgemma.train.heldout import evenly_spaced, heldout_loss

_log = logging.getLogger(__name__)
_TOKENS_PER_MICROBATCH = 1024
_TOKENS_PER_READ = 2**20


@dataclass(frozen=True, kw_only=True)
class Loss:
    loss: float  # Nats per token.
    bits_per_byte: float | None  # None if the tokens stand for no text.
    sequences: int
    tokens: int
    bytes: int
    training_data: bool | None  # Whether a run behind the model trained on this folder. None if no run is known.


def evaluate_loss(
    model: Model, folder: str | Path, *, limit: int | None = None, completions_only: bool = False
) -> Loss:
    """Over all the sequences, or `limit` evenly spaced ones. No noise is added.

    Guarantee: a figure from a folder that any run behind the model trained on is marked, and gets a warning.
    """
    check_range("--limit", limit, at_least=1)
    data = Sequences(folder, completions_only=completions_only)
    _check_fit(model, data, completions_only)
    chosen = evenly_spaced(data, limit)
    tokens, size = _tokens_and_bytes(data, chosen)
    if not tokens:
        raise InputError(f"The chosen sequences of {folder} hold only prompts. Raise --limit.")
    if training_data := any(run.data_id == data.id for run in model.lineage.runs):
        _log.warning(
            "The model was trained on %s. These figures are computed from that text without noise, so they are "
            "outside the guarantee: keep them as private as the text.",
            folder,
        )
    _log.info("Scoring %s tokens.", f"{tokens:,}")
    mesh, rows = sharding.make_mesh(jax.local_devices()), max(_TOKENS_PER_MICROBATCH // data.sequence_length, 1)
    loss = heldout_loss(model.config, model.weights, data, mesh, microbatch_size=rows, limit=limit)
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
    )


def _check_fit(model: Model, data: Sequences, completions_only: bool) -> None:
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
    """Of the tokens that have a loss."""
    sizes, tokens, size = TokenBytes(data.tokenizer), 0, 0
    for part in np.array_split(indices, 1 + len(indices) * data.sequence_length // _TOKENS_PER_READ):
        rows, earlier = data.read(part), data.read(part - 1)
        # A sequence begins a text unless the one before it was cut short of its end.
        follows_an_end = earlier.is_padding[:, -1:] | (earlier.tokens[:, -1:] == data.tokenizer.eos_id)
        begins_a_text = np.concatenate([follows_an_end, np.diff(rows.segments) > 0], axis=1)
        tokens += int(rows.loss_mask.sum())
        size += sizes.count(rows.tokens[rows.loss_mask & begins_a_text], first=True)
        size += sizes.count(rows.tokens[rows.loss_mask & ~begins_a_text], first=False)
    return tokens, size
