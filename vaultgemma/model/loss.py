"""Cross-entropy through the head, without ever holding more than a set number of logits."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.privacy.options import bookkeeping

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int


def cross_entropy(
    x: Float[Array, "T D"], table: Array | bookkeeping.Tapped, targets: Int[Array, " T"], max_logits: int
) -> Float32[Array, " T"]:
    """With more than `max_logits` logits, a slice of the vocabulary at a time, each recomputed in the backward pass."""
    # Book-keeping's factor is as large as the logits, so slicing would save it nothing.
    if isinstance(table, bookkeeping.Tapped) or len(x) * len(table) <= max_logits:
        return jnp.subtract(*_normalizer_and_target(bookkeeping.logits(x, table).astype(jnp.float32), targets))
    slices = -(-len(x) * len(table) // max_logits)
    rows = -(-len(table) // slices)
    starts, vocab_size = np.arange(0, len(table), rows), len(table)

    # By vocabulary and not by token, so that each row of the table's gradient is written once.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_slice(piece: tuple[Array, Array]) -> tuple[Array, Array]:
        vectors, start = piece
        logits = bookkeeping.logits(x, vectors).astype(jnp.float32)
        logits = jnp.where(start + jnp.arange(rows) < vocab_size, logits, -jnp.inf)
        return _normalizer_and_target(logits, targets - start)

    padded = jnp.pad(table, ((0, len(starts) * rows - vocab_size), (0, 0)))
    normalizers, picked = jax.lax.map(of_slice, (padded.reshape(len(starts), rows, -1), starts))
    return jax.nn.logsumexp(normalizers, axis=0) - picked.sum(0)


@jax.custom_vjp
def _normalizer_and_target(logits: Float32[Array, "T V"], targets: Int[Array, " T"]) -> tuple[Array, Array]:
    """The log of the softmax's denominator, and the target's logit, or zero if the target is not among these."""
    picked = logits.at[jnp.arange(len(targets)), targets].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jax.nn.logsumexp(logits, axis=1), picked


def _forward(logits: Array, targets: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    normalizer, picked = _normalizer_and_target(logits, targets)
    return (normalizer, picked), (logits, targets, normalizer)


def _backward(saved: tuple[Array, ...], grads: tuple[Array, Array]) -> tuple[Array, None]:
    """One pass over the logits, where automatic differentiation would scatter into a second array and add."""
    logits, targets, normalizer = saved
    is_target = jnp.arange(logits.shape[1]) == targets[:, None]
    return jnp.exp(logits - normalizer[:, None]) * grads[0][:, None] + is_target * grads[1][:, None], None


_normalizer_and_target.defvjp(_forward, _backward)
