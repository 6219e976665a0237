"""What the model is trained and scored on: tokens, a loss mask and document segments.

The files of a prepared folder hold all three in one integer for each token. Only `from_stored` knows how to read that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

STORED_PADDING = -1
CONVERSATION = 2**30  # More than any id, and than the documents in any sequence.


class Example(NamedTuple):
    """Three NumPy or JAX arrays of one shape, whose last axis runs along a sequence.

    Leading axes hold a unit's sequences, and before those a batch's units.

    Attributes:
        tokens: The ids, as int32. Padding has the id 0, so that every id is in the vocabulary.
        loss_mask: Whether the model is scored on predicting the token. False for padding, and on request for prompts.
        segments: Which of its sequence's documents the token is from, as int32, counting from 1. Padding has 0. The
            token that ends a text belongs to that text. A conversation fills a sequence alone, and has CONVERSATION.
            Its template has written its first token, so that is never scored, and the model puts none before it.
    """

    tokens: Any
    loss_mask: Any
    segments: Any

    @property
    def is_padding(self) -> Any:
        return self.segments == 0

    @property
    def is_conversation(self) -> Any:
        """For each sequence, with a last axis of one."""
        return self.segments[..., :1] == CONVERSATION

    def map(self, function: Callable[[Any], Any]) -> Example:
        """The function applied to each of the three arrays, for instance to select rows or to place them on devices."""
        return Example(function(self.tokens), function(self.loss_mask), function(self.segments))


def from_tokens(tokens: np.ndarray) -> Example:
    """Each row of ids as one document with no padding, all of which is scored."""
    return Example(tokens.astype(np.int32), np.ones(tokens.shape, bool), np.ones(tokens.shape, np.int32))


def from_stored(stored: np.ndarray, eos_id: int, *, completions_only: bool) -> Example:
    """Decode rows in the stored format, where -1 is padding and -2 - t is the token t of a prompt.

    A row that begins with CONVERSATION + t is one conversation, of which only the assistant's turns are ever scored.

    Args:
        stored: Integers whose last axis runs along a sequence.
        eos_id: The token that ends each document.
        completions_only: Whether prompts are left out of the loss mask.
    """
    is_text = stored != STORED_PADDING
    is_conversation = stored[..., :1] >= CONVERSATION
    tokens = np.where(stored < STORED_PADDING, -2 - stored, stored.clip(0)).astype(np.int32, copy=False)
    tokens[..., :1] %= CONVERSATION
    loss_mask = np.where(is_conversation | completions_only, is_completion(stored), is_text)

    is_end = is_text & (tokens == eos_id)
    earlier_ends = np.cumsum(is_end, axis=-1, dtype=np.int32) - is_end
    # The token that ends a text often ends each turn too.
    segments = np.where(is_conversation, CONVERSATION, 1 + earlier_ends)
    return Example(tokens, loss_mask, np.where(is_text, segments, 0))


def is_completion(stored: np.ndarray) -> np.ndarray:
    return (stored >= 0) & (stored < CONVERSATION)


def stored_conversation(ids: np.ndarray, is_answer: np.ndarray) -> np.ndarray:
    segments = np.full(len(ids), CONVERSATION)
    return to_stored(Example(ids, is_answer, segments)).astype("<i4")


def to_stored(rows: Example) -> np.ndarray:
    """One array, from which `from_stored` with `completions_only` gives all three back."""
    stored = np.where(rows.is_padding, STORED_PADDING, np.where(rows.loss_mask, rows.tokens, -2 - rows.tokens))
    stored[..., :1] = np.where(rows.is_conversation, CONVERSATION + rows.tokens[..., :1], stored[..., :1])
    return stored


def abstract(shape: tuple[int, ...], sharding: Any = None) -> Example:
    """The `jax.ShapeDtypeStruct`s of examples of this shape, for compiling without data."""
    import jax  # Late, because preparing data imports this module and needs no JAX.

    def array(dtype: type) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    return Example(array(np.int32), array(np.bool_), array(np.int32))
