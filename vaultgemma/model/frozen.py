"""What LoRA's frozen head allows a step to save: all its work on the tokens that are not scored.

In a conversation those are most of the tokens, and in a small model the head is a fifth of the work or more.

Axes: T tokens, D width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Float32, Int

    # From hidden states, the head's table and targets to each token's loss, which depends on no other token.
    TokenLosses = Callable[[Array, Array, Array], Array]


def scored_losses(
    of_tokens: TokenLosses,
    x: Float[Array, "T D"],
    table: Array,
    targets: Int[Array, " T"],
    is_scored: Bool[Array, " T"],
    at_once: int,
) -> Float32[Array, " T"]:
    """`of_tokens` where a token is scored, and zero elsewhere. The table gets no gradient.

    The scored tokens go through the head in passes of `at_once`. A pass takes their gradients too, so no logits are
    kept for the backward pass, or computed twice.

    Guarantee: under vmap, a row's losses and gradient depend on no other row, even on one that is not finite.
    """

    @custom_vmap
    def with_gradients(table: Array, x: Array, targets: Array, is_scored: Array) -> tuple[Array, Array]:
        return _in_passes(of_tokens, x, table, targets, is_scored, min(at_once, len(x)))

    # The rows of a microbatch fill the passes together. A loop for each would run as long as the longest.
    @with_gradients.def_vmap
    def of_rows(rows: int, is_batched: list[bool], table: Array, *parts: Array) -> tuple[Any, tuple[bool, bool]]:
        if is_batched[0]:
            raise ValueError("A frozen table is the same for every row.")
        by_row = [
            part if batched else jnp.broadcast_to(part, (rows, *part.shape))
            for part, batched in zip(parts, is_batched[1:], strict=True)
        ]
        results = with_gradients(table, *(part.reshape(-1, *part.shape[2:]) for part in by_row))
        return tuple(result.reshape(rows, -1, *result.shape[1:]) for result in results), (True, True)

    @jax.custom_vjp
    def losses(*arguments: Array) -> Array:
        return with_gradients(*arguments)[0]

    def backward(gradients: Array, grad: Array) -> tuple[None, Array, None, None]:
        return None, (gradients * grad[:, None]).astype(gradients.dtype), None, None

    losses.defvjp(lambda *arguments: with_gradients(*arguments), backward)
    return losses(table, x, targets, is_scored)


def _in_passes(
    of_tokens: TokenLosses, x: Array, table: Array, targets: Array, is_scored: Array, size: int
) -> tuple[Float32[Array, " T"], Float[Array, "T D"]]:
    """Each token's loss, and its gradient with respect to the token's own hidden state."""
    # Places past the last token read zeros, and write nowhere.
    places = jnp.flatnonzero(is_scored, size=-(-len(x) // size) * size, fill_value=len(x)).reshape(-1, size)

    def add_pass(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = places[number]
        hidden, wanted = (part.at[chosen].get(mode="fill", fill_value=0) for part in (x, targets))
        losses, backward = jax.vjp(lambda hidden: of_tokens(hidden, table, wanted), hidden)
        (gradients,) = backward(jnp.ones_like(losses))
        return found[0].at[chosen].set(losses, mode="drop"), found[1].at[chosen].set(gradients, mode="drop")

    passes = -(-is_scored.sum() // size)
    return jax.lax.fori_loop(0, passes, add_pass, (jnp.zeros(len(x), jnp.float32), jnp.zeros_like(x)))
