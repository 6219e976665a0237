"""Per-example gradients: clip, sum, add noise once, round, divide by the expected batch size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vaultgemma.privacy import randomness
from vaultgemma.privacy.mechanism import Curves, Mechanism
from vaultgemma.privacy.options import bands, bookkeeping, uses
from vaultgemma.privacy.options import curves as private_curves
from vaultgemma.privacy.options.bookkeeping import Factors, Tapped

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float32, Int, UInt32

Tree = Any
Loss = Callable[[Tree, Any], jax.Array]  # Weights and one example in, a scalar out.
Slots = Callable[[Tree], Tree]  # The weights, with Factors in place of those that use book-keeping.

LOOP = "microbatches"  # The name of their loop in compiled programs and profiles.
_CELLS_IN_A_DEVIATION = 512  # At least, and under twice as many.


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


class Noisy(NamedTuple):
    mean: Tree
    variance: Array  # Of the noise in each of its coordinates. It follows from the mechanism alone.
    history: bands.History | None


def clip_and_sum(grads: Tree, is_real: Bool[Array, " B"], clip_norm: float) -> tuple[Tree, Float32[Array, " B"]]:
    """The float32 sum of B clipped gradients, and their norms before clipping. A leaf is an array or its Factors.

    Guarantee: a row adds a vector whose L2 norm over all leaves is at most clip_norm, up to float32 rounding, and that
    depends on no other row. A padding row or one whose norm is not finite adds exactly zero.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(_pinned, grads), is_leaf=_is_factors)
    squared, magnitude = jnp.array([jax.vmap(_squared_norm)(leaf) for leaf in leaves]).sum(0)
    norms = jnp.sqrt(bookkeeping.guarded(squared, magnitude))
    finite = jnp.isfinite(norms)
    scales = jnp.where(is_real & finite, clip_norm / jnp.maximum(norms, clip_norm), 0)
    return jax.tree.unflatten(structure, [_scaled_sum(leaf, scales, finite) for leaf in leaves]), norms


def clipped_sums(
    loss: Loss,
    weights: Tree,
    batch: Batch,
    clip_norm: float | None,
    mesh: Mesh,
    row_axes: tuple[str, ...],
    slots: Slots = lambda weights: weights,
    frozen: dict[str, Any] | None = None,
    curves: Curves | None = None,
    steady: bool = False,
) -> tuple[Tree, RawStatistics]:
    """Sums of a batch's clipped gradients, or with no clip norm of its plain ones: one for each share of the rows.

    The loss also gets the `frozen` weights, for which no gradient is formed. With `curves`, the sums have one more
    entry, and it is a row's gradient and its part of that entry together whose norm is at most clip_norm. With
    `steady`, padding is computed like any other row, so that the time taken does not show the size of the batch.

    Guarantee: as `clip_and_sum`, for any slots, microbatch size and mesh. Devices that hold different rows exchange
    no gradient. An axis that splits the weights instead is left to GSPMD, so a norm is that of the whole gradient.
    """
    # Fused attention kernels refuse any axis that is left to GSPMD, even one of a single device.
    manual = {axis for axis, size in mesh.shape.items() if axis in row_axes or size == 1}

    def on_each_device(weights: Tree, batch: Batch, frozen: Tree) -> tuple[Tree, RawStatistics]:
        def of_all(weights: Tree, example: Any) -> Array:
            return loss(frozen | weights if frozen else weights, example)

        one_example = jax.tree.map(lambda rows: rows[0, 0], batch.examples)
        usable = uses.once_only(functools.partial(_tapped_loss, of_all, weights), weights, slots(weights), one_example)

        def add_microbatch(index: Array, totals: Tree) -> Tree:
            microbatch = jax.tree.map(lambda rows: rows[index], batch)
            more = _microbatch_sum(of_all, weights, microbatch, clip_norm, usable, curves)
            return jax.tree.map(jnp.add, totals, more)

        zeros = jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), weights)
        if curves:
            zeros[private_curves.NAME] = jnp.zeros(private_curves.SIZE, jnp.float32)
        # Microbatches after the last real row would add zero, so they are not computed.
        used = jnp.max((batch.is_real.any(1) | steady) * jnp.arange(1, len(batch.is_real) + 1))
        if manual != set(mesh.axis_names):  # The loop then holds collectives, which every device must reach.
            used = jax.lax.pmax(used, row_axes)
        with jax.named_scope(LOOP):
            totals = jax.lax.fori_loop(0, used, add_microbatch, (zeros, RawStatistics(*jnp.zeros(4))))
        return jax.tree.map(lambda total: total[None], totals)

    # With check_vma, jax.grad of replicated weights would add up examples across devices before they are clipped.
    # Turning the check off, unlike casting the weights to varying, asks nothing of the fused attention kernels.
    specs: dict[str, Any] = {"in_specs": (P(), P(None, row_axes), P()), "out_specs": P(row_axes)}
    on_all_devices = jax.shard_map(on_each_device, mesh=mesh, axis_names=manual, check_vma=False, **specs)
    return on_all_devices(weights, batch, frozen)


def noisy_mean(
    total: Tree,
    mechanism: Mechanism,
    key: UInt32[Array, "8"],
    draw: Int[Array, ""],
    history: bands.History | None = None,
) -> Noisy:
    """The private gradient. Call it once per draw, on the whole batch's sum, outside any shard_map.

    Guarantee: each coordinate gets independent float32 noise of deviation at least noise_multiplier * clip_norm, which
    with several bands is then correlated with the history's. The noisy sum is used only once it is rounded to a grid.
    The divisor is the expected batch size, which is public, and never the realised one.
    """
    phases = mechanism.phases
    phase = jnp.sum(draw >= np.cumsum([phase.steps for phase in phases[:-1]], dtype=np.int32))
    deviation = jnp.array([_float32_up(phase.noise_multiplier * (mechanism.clip_norm or 0)) for phase in phases])[phase]
    batch_size = jnp.array([phase.batch_size for phase in phases], jnp.float32)[phase]
    variance = (deviation / batch_size) ** 2
    if any(phase.noise_multiplier for phase in phases):
        leaves, structure = jax.tree.flatten(total)
        noise = jax.tree.unflatten(structure, randomness.normals(key, [leaf.shape for leaf in leaves]))
        if mechanism.bands > 1:
            if history is None:
                raise ValueError("Noise in several bands needs its history.")
            variance *= jnp.array(bands.variances(mechanism.strategy), jnp.float32).at[history.age].get(mode="clip")
            # Before it is scaled: a step's column of the strategy then meets its own phase's deviation in every row.
            noise, history = bands.correlated(noise, history, mechanism.strategy)
        cell = jnp.array([_cell(phase.noise_multiplier, mechanism.clip_norm or 0) for phase in phases])[phase]
        total = jax.tree.map(lambda leaf, values: _on_grid(leaf + deviation * values, cell), total, noise)
    return Noisy(jax.tree.map(lambda leaf: leaf / batch_size, total), variance, history)


def _cell(noise_multiplier: float, clip_norm: float) -> np.float32:
    """The grid's spacing: a power of two, so that scaling by it is exact. The floor keeps that from overflowing."""
    deviation = max(noise_multiplier, 2.0**-20) * clip_norm
    return np.float32(2.0 ** math.floor(math.log2(deviation / _CELLS_IN_A_DEVIATION)))


def _on_grid(noisy: Array, cell: Array) -> Array:
    """Scaled float32 noise skips some floats, and a sum that landed on one would prove that it was not zero.

    Guarantee: a function of the noisy sum alone, so it costs no ε. Each cell spans hundreds of the noise's values.
    """
    # XLA would otherwise compute this again for each use, and copies that rounded apart would show a cell's edge.
    return jax.lax.optimization_barrier(jnp.round(noisy / cell) * cell)


def _is_factors(leaf: Any) -> bool:
    return isinstance(leaf, Factors)


def _pinned(grad: Array) -> Array:
    """XLA may otherwise keep excess precision in one use of a half-precision gradient and not in the other."""
    return grad if grad.dtype == jnp.float32 else jax.lax.optimization_barrier(grad)


def _squared_norm(grad: Array | Factors) -> tuple[Array, Array]:
    if isinstance(grad, Factors):
        return bookkeeping.squared_norm(grad)
    return jnp.sum(jnp.square(grad.astype(jnp.float32))), jnp.zeros(())


def _scaled_sum(grads: Array | Factors, scales: Array, finite: Array) -> Array:
    if isinstance(grads, Factors):
        return bookkeeping.scaled_sum(grads, scales, finite)
    # Multiplying by zero would not remove a NaN, and a matmul would round the scales on a TPU.
    return jax.vmap(lambda row, scale, finite: jnp.where(finite, row * scale, 0))(grads, scales, finite).sum(0)


def _tapped_loss(loss: Loss, weights: Tree, slots: Tree, example: Any) -> Array:
    def tap(weight: Array, variable: Array | Factors) -> Array | Tapped:
        return Tapped(weight, variable) if isinstance(variable, Factors) else variable

    return loss(jax.tree.map(tap, weights, slots), example)


def _per_example(loss: Loss, weights: Tree, slots: Tree, examples: Any) -> tuple[Float32[Array, " B"], Tree]:
    """Each example's loss and gradient, which is in Factors wherever `slots` is."""
    return jax.vmap(jax.value_and_grad(functools.partial(_tapped_loss, loss, weights)), (None, 0))(slots, examples)


def _unclipped_sum(loss: Loss, weights: Tree, slots: Tree, rows: Batch) -> tuple[Array, Tree]:
    """The non-private baseline: one backward pass through the microbatch, or the same matmuls by way of Factors."""

    def masked(weights: Tree, row: Batch) -> Array:
        return jnp.where(row.is_real, loss(weights, row.examples), 0)

    if any(map(_is_factors, jax.tree.leaves(slots, is_leaf=_is_factors))):
        losses, grads = _per_example(masked, weights, slots, rows)
        return losses, jax.tree.map(
            lambda grad: bookkeeping.plain_sum(grad) if _is_factors(grad) else grad.sum(0), grads, is_leaf=_is_factors
        )
    losses, backward = jax.vjp(lambda weights: jax.vmap(masked, (None, 0))(weights, rows), weights)
    return losses, backward(jnp.ones_like(losses))[0]


def _microbatch_sum(
    loss: Loss, weights: Tree, rows: Batch, clip_norm: float | None, slots: Tree, curves: Curves | None
) -> tuple[Tree, RawStatistics]:
    if clip_norm is None:
        losses, total = _unclipped_sum(loss, weights, slots, rows)
        clipped, finite = jnp.zeros_like(rows.is_real), jnp.isfinite(losses)
    else:
        losses, grads = _per_example(loss, weights, slots, rows.examples)
        bound = private_curves.gradient_norm(clip_norm, curves)
        total, norms = clip_and_sum(grads, rows.is_real, bound)
        clipped, finite = norms > bound, jnp.isfinite(norms)
        if curves:
            total[private_curves.NAME] = private_curves.summed(
                losses, clipped, rows.is_real & finite, clip_norm, curves
            )
    by_row = (rows.is_real, losses, clipped, ~finite)
    return total, RawStatistics(*(jnp.sum(values, where=rows.is_real, dtype=jnp.float32) for values in by_row))


def _float32_up(value: float) -> np.float32:
    rounded = np.float32(value)
    return rounded if float(rounded) >= value else np.nextafter(rounded, np.float32(np.inf))
