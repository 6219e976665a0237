"""Per-example gradients: clip, sum, add noise once, divide by the expected batch size."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vaultgemma.privacy import randomness
from vaultgemma.privacy.mechanism import Mechanism

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float32, Int, UInt32

Tree = Any
Loss = Callable[[Tree, Any], jax.Array]  # Weights and one example in, a scalar out.


class Batch(NamedTuple):
    """M microbatches of B rows. A row is one unit, or padding."""

    examples: Any
    is_real: Bool[Array, "M B"]


class RawStatistics(NamedTuple):
    """Sums over a batch's real rows. They carry no noise: whatever shows them is not private."""

    examples: Array
    loss: Array
    clipped: Array
    non_finite: Array


def clip_and_sum(grads: Tree, is_real: Bool[Array, " B"], clip_norm: float) -> tuple[Tree, Float32[Array, " B"]]:
    """The float32 sum of B clipped gradients, and their norms before clipping.

    Guarantee: a row adds a vector whose L2 norm over all leaves is at most clip_norm, up to float32 rounding, and that
    depends on no other row. A padding row or one whose norm is not finite adds exactly zero.
    """
    # Without the barrier XLA may keep excess precision in one use of a bfloat16 gradient and not in the other.
    grads = jax.tree.map(lambda grad: grad.astype(jnp.float32), jax.lax.optimization_barrier(grads))
    norms = jnp.sqrt(sum(jax.vmap(lambda row: jnp.sum(row * row))(grad) for grad in jax.tree.leaves(grads)))
    keep, scales = is_real & jnp.isfinite(norms), clip_norm / jnp.maximum(norms, clip_norm)
    # Multiplying by zero would not remove a NaN, and a matmul would round the scales on a TPU.
    clip = jax.vmap(lambda row, keep, scale: jnp.where(keep, row * scale, 0))
    return jax.tree.map(lambda grad: clip(grad, keep, scales).sum(0), grads), norms


def clipped_sum(
    loss: Loss, weights: Tree, batch: Batch, clip_norm: float | None, mesh: Mesh
) -> tuple[Tree, RawStatistics]:
    """The sum of a batch's clipped gradients; with no clip norm, of its plain ones.

    Guarantee: as `clip_and_sum`, for any microbatch size and mesh. Devices exchange nothing until every row is clipped.
    """
    axes = mesh.axis_names

    def on_each_device(weights: Tree, batch: Batch) -> tuple[Tree, RawStatistics]:
        # Left replicated, the weights make jax.grad add up examples across devices before they are clipped.
        weights = jax.lax.pcast(weights, axes, to="varying")

        def add_microbatch(index: Array, totals: Tree) -> Tree:
            microbatch = jax.tree.map(lambda rows: rows[index], batch)
            return jax.tree.map(jnp.add, totals, _microbatch_sum(loss, weights, microbatch, clip_norm))

        zeros = jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), weights)
        totals = jax.lax.pcast((zeros, RawStatistics(*jnp.zeros(4))), axes, to="varying")
        # Microbatches after the last real row would add zero, so they are not computed.
        used = jnp.max(batch.is_real.any(1) * jnp.arange(1, len(batch.is_real) + 1))
        return jax.lax.psum(jax.lax.fori_loop(0, used, add_microbatch, totals), axes)

    return jax.shard_map(on_each_device, mesh=mesh, in_specs=(P(), P(None, axes)), out_specs=P())(weights, batch)


def noisy_mean(total: Tree, mechanism: Mechanism, key: UInt32[Array, "8"], draw: Int[Array, ""]) -> Tree:
    """The private gradient. Call it once per draw, on the whole batch's sum, outside any shard_map.

    Guarantee: each coordinate gets independent float32 noise of deviation at least noise_multiplier * clip_norm. The
    divisor is the expected batch size, which is public, and never the realised one.
    """
    phases = mechanism.phases
    phase = jnp.sum(draw >= np.cumsum([phase.steps for phase in phases[:-1]], dtype=np.int32))
    leaves, structure = jax.tree.flatten(total)
    if any(phase.noise_multiplier for phase in phases):
        deviation = jnp.array([_float32_up(phase.noise_multiplier * (mechanism.clip_norm or 0)) for phase in phases])
        noise = randomness.normals(key, [leaf.shape for leaf in leaves])
        leaves = [leaf + deviation[phase] * values for leaf, values in zip(leaves, noise, strict=True)]
    batch_size = jnp.array([phase.batch_size for phase in phases], jnp.float32)[phase]
    return jax.tree.unflatten(structure, [leaf / batch_size for leaf in leaves])


def _microbatch_sum(loss: Loss, weights: Tree, rows: Batch, clip_norm: float | None) -> tuple[Tree, RawStatistics]:
    def total(values: Array) -> Array:
        return jnp.sum(values, where=rows.is_real, dtype=jnp.float32)

    if clip_norm is None:

        def batch_loss(weights: Tree) -> tuple[Array, Array]:
            losses = jax.vmap(loss, (None, 0))(weights, rows.examples)
            return total(losses), losses

        summed, losses = jax.grad(batch_loss, has_aux=True)(weights)
        clipped, finite = jnp.zeros_like(rows.is_real), jnp.isfinite(losses)
    else:
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0))(weights, rows.examples)
        summed, norms = clip_and_sum(grads, rows.is_real, clip_norm)
        clipped, finite = norms > clip_norm, jnp.isfinite(norms)
    return summed, RawStatistics(total(rows.is_real), total(losses), total(clipped), total(~finite))


def _float32_up(value: float) -> np.float32:
    rounded = np.float32(value)
    return rounded if float(rounded) >= value else np.nextafter(rounded, np.float32(np.inf))
