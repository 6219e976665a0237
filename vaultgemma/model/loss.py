"""Cross-entropy through the head, without ever holding more than a set number of logits."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.model.attention import soft_capped
from vaultgemma.privacy.options import bookkeeping

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Float32, Int


def capped_logits(
    x: Float[Array, "T D"], table: Array | bookkeeping.Tapped, cap: float | None
) -> Float32[Array, "T V"]:
    # The cap comes after book-keeping's tap, so that the factor which the tap records has the cap's derivative.
    return soft_capped(bookkeeping.logits(x, table).astype(jnp.float32), cap)


def cross_entropy(
    x: Float[Array, "T D"],
    table: Array | bookkeeping.Tapped,
    targets: Int[Array, " T"],
    max_logits: int,
    z_loss: float = 0,
    cap: float | None = None,
) -> Float32[Array, " T"]:
    """Each target's loss in nats, from the final hidden states `x` and the head's `table` and soft `cap`.

    The gradient also has that of `z_loss` times the squared log of the softmax's denominator. The value leaves that
    term out, so that losses and curves compare between runs with any `z_loss`.
    """
    normalizer, picked = _through_head(x, table, targets, max_logits, cap)
    if not z_loss:
        return normalizer - picked
    penalty = z_loss * normalizer**2
    return normalizer - picked + (penalty - jax.lax.stop_gradient(penalty))


def _through_head(
    x: Array, table: Array | bookkeeping.Tapped, targets: Array, max_logits: int, cap: float | None
) -> tuple[Array, Array]:
    """`_normalizer_and_target` of the logits.

    With more than `max_logits` logits, it takes a slice of the vocabulary at a time, and recomputes each slice in the
    backward pass.
    """
    # Book-keeping's factor is as large as the logits, so slicing would save it nothing.
    if isinstance(table, bookkeeping.Tapped) or len(x) * len(table) <= max_logits:
        return _normalizer_and_target(capped_logits(x, table, cap), targets)
    vocab_size = len(table)
    slices = math.ceil(len(x) * vocab_size / max_logits)
    rows = math.ceil(vocab_size / slices)
    starts = np.arange(0, vocab_size, rows)

    # By vocabulary and not by token, so that each row of the table's gradient is written once.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_slice(piece: tuple[Array, Array]) -> tuple[Array, Array]:
        vectors, start = piece
        real = jnp.where(start + jnp.arange(rows) < vocab_size, capped_logits(x, vectors, cap), -jnp.inf)
        return _normalizer_and_target(real, targets - start)

    padded = jnp.pad(table, ((0, len(starts) * rows - vocab_size), (0, 0)))
    normalizers, picked = jax.lax.map(of_slice, (padded.reshape(len(starts), rows, -1), starts))
    return jax.nn.logsumexp(normalizers, axis=0), picked.sum(0)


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
    # XLA would turn a comparison into a select, which a CPU does not vectorise here: ten times slower.
    is_target = 1 - jnp.minimum(jnp.abs(jnp.arange(logits.shape[1]) - targets[:, None]), 1)
    normalizer_grad, picked_grad = grads
    probabilities = jnp.exp(logits - normalizer[:, None])
    return probabilities * normalizer_grad[:, None] + is_target * picked_grad[:, None], None


_normalizer_and_target.defvjp(_forward, _backward)
