"""The non-private baseline: the same batches and the same loop, with neither clipping nor noise."""

import jax
import jax.numpy as jnp

from vaultgemma.privacy import gradient
from vaultgemma.privacy.gradient import Batch, Loss, Noisy, Objective, RawStatistics, Tree
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bookkeeping


def plain_gradient(
    objective: Objective, batch: Batch, mechanism: Mechanism, key: jax.Array, draw: jax.Array, _history: object
) -> tuple[Noisy, RawStatistics]:
    """As `gradient.noisy_gradient`, for a mechanism without a clip norm, which has no noise either."""
    by_lane, statistics = plain_sums(objective, batch)
    return gradient.noisy_mean(objective.add_lanes(by_lane), mechanism, key, draw), statistics


def plain_sums(objective: Objective, batch: Batch) -> tuple[Tree, RawStatistics]:
    return gradient.sums_by_lane(_of_microbatch, objective, batch)


def _of_microbatch(loss: Loss, weights: Tree, slots: Tree, rows: Batch) -> tuple[Tree, RawStatistics]:
    """One backward pass through the microbatch, or the same matmuls by way of Factors."""

    def masked(weights: Tree, row: Batch) -> jax.Array:
        return jnp.where(row.is_real, loss(weights, row.examples), 0)

    def summed(grads: Tree) -> jax.Array:
        return bookkeeping.plain_sum(grads) if bookkeeping.is_factors(grads) else grads.sum(0)

    if any(map(bookkeeping.is_factors, jax.tree.leaves(slots, is_leaf=bookkeeping.is_factors))):
        losses, grads = gradient.per_example(masked, weights, slots, rows)
        total = jax.tree.map(summed, grads, is_leaf=bookkeeping.is_factors)
    else:
        losses, backward = jax.vjp(lambda weights: jax.vmap(masked, (None, 0))(weights, rows), weights)
        (total,) = backward(jnp.ones_like(losses))
    return total, gradient.statistics_of(rows.is_real, losses, jnp.zeros_like(rows.is_real), jnp.isfinite(losses))
