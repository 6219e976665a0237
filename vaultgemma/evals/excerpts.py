"""Excerpts of a prepared folder for the memorization test: a prompt and its continuation, within one document."""

import numpy as np

from vaultgemma.data.example import Example
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError

_TRIES_PER_EXCERPT = 100  # Or a huge folder of short documents would be read whole.
_SEQUENCES_AT_A_TIME = 256


def sample(data: Sequences, prompt: int, continuation: int, count: int, seed: int) -> np.ndarray:
    """Up to `count` rows of tokens, each from another random sequence. `data` is opened with `completions_only`."""
    fix = "Lower --prompt-tokens and --continuation-tokens."
    if prompt + continuation > data.sequence_length:
        raise InputError(
            f"{data.folder} has sequences of {data.sequence_length} tokens, too short for a prompt of {prompt} and a "
            f"continuation of {continuation}. {fix}"
        )
    order = np.random.default_rng(seed).choice(len(data), min(len(data), count * _TRIES_PER_EXCERPT), replace=False)
    found: list[np.ndarray] = []
    for first in range(0, len(order), _SEQUENCES_AT_A_TIME):
        rows = data.read(order[first : first + _SEQUENCES_AT_A_TIME])
        found += list(_earliest(rows, prompt, continuation, data.tokenizer.eos_id))
        if len(found) >= count:
            break
    if not found:
        raise InputError(
            f"No sequence sampled from {data.folder} has {prompt + continuation} tokens of one document. {fix}"
        )
    return np.stack(found[:count])


def _earliest(rows: Example, prompt: int, continuation: int, eos_id: int) -> np.ndarray:
    """The first excerpt of each row that has one: there, the model is given most nearly what it read in training.

    A continuation holds nothing of a marked prompt, on which training may have taken no loss.
    """
    tokens, length = rows.tokens, prompt + continuation
    windows = np.lib.stride_tricks.sliding_window_view
    is_broken = windows(rows.is_padding | (tokens == eos_id), length, axis=1).any(-1)
    fits = np.asarray(~is_broken & windows(rows.loss_mask[:, prompt:], continuation, axis=1).all(-1))
    having = np.flatnonzero(fits.any(1))
    return windows(tokens, length, axis=1)[having, fits[having].argmax(1)]
