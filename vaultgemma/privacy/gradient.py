"""From a batch to its noisy gradient: clip each unit's gradient, sum, add noise once, round, and divide."""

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

from vaultgemma.privacy import randomness, schemes
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bookkeeping, by_size, fused, shared_noise
from vaultgemma.privacy.options import curves as private_curves
from vaultgemma.privacy.options.bookkeeping import Factors
from vaultgemma.privacy.options.terms import Curves
from vaultgemma.privacy.schemes import History

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float32, Int, UInt32

Tree = Any
Loss = Callable[[Tree, Any], jax.Array]  # Weights and one example in, a scalar out.

LOOP = "microbatches"  # The name of their loop in compiled programs and profiles.
_CELLS_IN_A_DEVIATION = 512  # At least, and under twice as many.


class Batch(NamedTuple):
    """M microbatches of B rows. A row is one unit, or padding."""

    examples: Any
    is_real: Any  # Booleans, of shape [M, B].


class RawStatistics(NamedTuple):
    """Sums over a batch's real rows. They carry no noise: whatever shows them is not private."""

    examples: Array
    loss: Array
    clipped: Array
    non_finite: Array


class Objective(NamedTuple):
    """What is differentiated, and how that work is laid out. Only the first three fields bear on the result."""

    loss: Loss
    weights: Tree
    frozen: dict[str, Any] | None  # The loss gets these weights too, and no gradient is formed for them.
    mesh: Mesh
    row_axes: tuple[str, ...]  # The axes of the mesh that divide a microbatch's rows. Each share of them is a lane.
    add_lanes: Callable[[Tree], Tree] = lambda by_lane: jax.tree.map(lambda sums: sums.sum(0), by_lane)
    slots: Callable[[Tree], Tree] = lambda weights: weights  # Puts Factors in place of weights that use book-keeping.
    placements: Callable[[Tree], Tree] = lambda sums: None  # Where those added sums lie, and so their noise.
    steady: bool = False  # Compute padding like any other row, so that the time taken does not show the batch's size.
    sizes: tuple[by_size.Sized, ...] = ()  # Unless it is steady, a unit is computed in the first that holds its text.


class Noisy(NamedTuple):
    mean: Tree
    variance: Array  # Of the noise in each of its coordinates. It follows from the mechanism alone.
    history: History | None


def noisy_gradient(
    objective: Objective,
    batch: Batch,
    mechanism: Mechanism,
    key: UInt32[Array, "8"],
    draw: Int[Array, ""],
    history: History | None,
) -> tuple[Noisy, RawStatistics]:
    """One draw of the mechanism on its batch. Guarantee: only the statistics depend on the batch without noise."""
    if mechanism.clip_norm is None:
        raise ValueError("A mechanism without a clip norm protects nothing.")
    by_lane, statistics = clipped_sums(objective, batch, mechanism.clip_norm, mechanism.curves)
    total = objective.add_lanes(by_lane)
    return noisy_mean(total, mechanism, key, draw, history, objective.placements(total)), statistics


def clipped_sums(
    objective: Objective, batch: Batch, clip_norm: float, curves: Curves | None = None
) -> tuple[Tree, RawStatistics]:
    """Each lane's sum of its clipped gradients.

    With `curves` the sums have one more entry, and a row's gradient and its part of that entry share the clip norm.

    Guarantee: as `clip_and_sum`, for any slots, microbatch size and mesh.
    """
    bound = private_curves.gradient_norm(clip_norm, curves)

    def of_microbatch(loss: Loss, weights: Tree, slots: Tree, rows: Batch) -> tuple[Tree, RawStatistics]:
        losses, grads = per_example(loss, weights, slots, rows.examples)
        total, norms = clip_and_sum(grads, rows.is_real, bound, objective.steady)
        clipped, finite = norms > bound, jnp.isfinite(norms)
        if curves:
            counted = rows.is_real & finite
            total[private_curves.NAME] = private_curves.summed(losses, clipped, counted, clip_norm, curves)
        return total, statistics_of(rows.is_real, losses, clipped, finite)

    return sums_by_lane(of_microbatch, objective, batch, has_curves=curves is not None)


def sums_by_lane(
    of_microbatch: Callable[[Loss, Tree, Tree, Batch], tuple[Tree, RawStatistics]],
    objective: Objective,
    batch: Batch,
    *,
    has_curves: bool = False,
) -> tuple[Tree, RawStatistics]:
    """Add up `of_microbatch(loss, weights, slots, rows)` in each lane. The statistics are of all the lanes.

    Guarantee: devices that hold different rows exchange no gradient. An axis that splits the weights instead is left
    to GSPMD, so a norm is that of the whole gradient.
    """
    mesh, row_axes = objective.mesh, objective.row_axes
    # Fused attention kernels refuse any axis that is left to GSPMD, even one of a single device.
    manual = {axis for axis, size in mesh.shape.items() if axis in row_axes or size == 1}

    def add_up(totals: Tree, weights: Tree, frozen: Tree, way: Any, part: by_size.Microbatches) -> Tree:
        def loss(weights: Tree, example: Any) -> Array:
            return way.loss(frozen | weights if frozen else weights, example)

        one_example = jax.tree.map(lambda rows: rows[0], part.examples_of(0))
        slots = bookkeeping.used_once(loss, weights, way.slots(weights), one_example)

        def add_microbatch(index: Array, totals: Tree) -> Tree:
            rows = Batch(part.examples_of(index), part.is_real[index])
            return jax.tree.map(jnp.add, totals, of_microbatch(loss, weights, slots, rows))

        # Microbatches after the last real row would add zero, so they are not computed.
        used = jnp.max((part.is_real.any(1) | objective.steady) * jnp.arange(1, len(part.is_real) + 1))
        if manual != set(mesh.axis_names):  # The loop then holds collectives, which every device must reach.
            used = jax.lax.pmax(used, row_axes)
        with jax.named_scope(LOOP):
            return jax.lax.fori_loop(0, used, add_microbatch, totals)

    def in_each_lane(weights: Tree, batch: Batch, frozen: Tree) -> tuple[Tree, RawStatistics]:
        zeros = jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), weights)
        if has_curves:
            zeros[private_curves.NAME] = jnp.zeros(private_curves.SIZE, jnp.float32)
        totals = zeros, RawStatistics(*jnp.zeros(4))
        sizes = () if objective.steady else objective.sizes
        for way, part in zip(sizes or [objective], by_size.arranged(*batch, [s.shape for s in sizes]), strict=True):
            totals = add_up(totals, weights, frozen, way, part)
        return jax.tree.map(lambda total: total[None], totals)

    # With check_vma, jax.grad of replicated weights would add up examples across devices before they are clipped.
    # Turning the check off, unlike casting the weights to varying, asks nothing of the fused attention kernels.
    specs: dict[str, Any] = {"in_specs": (P(), P(None, row_axes), P()), "out_specs": P(row_axes)}
    in_all_lanes = jax.shard_map(in_each_lane, mesh=mesh, axis_names=manual, check_vma=False, **specs)
    sums, statistics = in_all_lanes(objective.weights, batch, objective.frozen)
    return sums, jax.tree.map(jnp.sum, statistics)


def per_example(loss: Loss, weights: Tree, slots: Tree, examples: Any) -> tuple[Float32[Array, " B"], Tree]:
    """Each example's loss and gradient, which is in Factors wherever `slots` is."""
    of_one = functools.partial(jax.value_and_grad(bookkeeping.tapped_loss, argnums=2), loss, weights, slots)
    if len(jax.tree.leaves(examples)[0]) > 1:
        losses, grads = jax.vmap(of_one)(examples)
    else:  # With a leading axis of size 1, a CPU's sums of products take ten times as long.
        losses, grads = jax.tree.map(lambda x: x[None], of_one(jax.tree.map(lambda rows: rows[0], examples)))
    return losses, jax.tree.map(bookkeeping.multiplied, grads, is_leaf=bookkeeping.is_factors)


def clip_and_sum(grads: Tree, is_real: Bool[Array, " B"], clip_norm: float, steady: bool = False) -> tuple[Tree, Array]:
    """The float32 sum of B clipped gradients, and their norms before clipping. A leaf is an array or its Factors.

    Guarantee: a row adds a vector whose L2 norm over all leaves is at most clip_norm, up to float32 rounding, and that
    depends on no other row. A padding row or one whose norm is not finite adds exactly zero.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(_pinned, grads), is_leaf=bookkeeping.is_factors)
    leaves = [fused.formed(leaf) for leaf in leaves]
    squared, magnitude = jnp.array([jax.vmap(_squared_norm)(leaf) for leaf in leaves]).sum(0)
    norms = jnp.sqrt(bookkeeping.guarded(squared, magnitude))
    finite = jnp.isfinite(norms)
    scales = jnp.where(is_real & finite, clip_norm / jnp.maximum(norms, clip_norm), 0)
    return jax.tree.unflatten(structure, [_scaled_sum(leaf, scales, finite, steady) for leaf in leaves]), norms


def noisy_mean(
    total: Tree,
    mechanism: Mechanism,
    key: UInt32[Array, "8"],
    draw: Int[Array, ""],
    history: History | None = None,
    placements: Tree = None,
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
        shapes = [leaf.shape for leaf in leaves]
        noise = jax.tree.unflatten(structure, randomness.normals(key, shapes, jax.tree.leaves(placements)))
        # Before it is scaled: a scheme that mixes steps then meets each phase's own deviation.
        noise, history, gain = schemes.of(mechanism).noise(noise, history)
        variance *= gain
        cell_of = shared_noise.cell if mechanism.shared else _cell
        cell = jnp.array([cell_of(phase.noise_multiplier, mechanism.clip_norm or 0) for phase in phases])[phase]
        total = shared_noise.bounded(total, deviation, but=private_curves.NAME) if mechanism.shared else total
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


def _pinned(grad: Array) -> Array:
    """XLA may otherwise keep excess precision in one use of a half-precision gradient and not in the other."""
    return grad if grad.dtype == jnp.float32 else jax.lax.optimization_barrier(grad)


def _squared_norm(grad: Array | Factors | fused.Formed) -> tuple[Array, Array]:
    if isinstance(grad, fused.Formed):
        return grad.squares.sum(), jnp.zeros(())
    if isinstance(grad, Factors):
        return bookkeeping.squared_norm(grad)
    return jnp.sum(jnp.square(grad.astype(jnp.float32))), jnp.zeros(())


def _scaled_sum(grads: Array | Factors | fused.Formed, scales: Array, finite: Array, steady: bool) -> Array:
    if isinstance(grads, fused.Formed):
        grads = grads.gradient
    if isinstance(grads, Factors):
        return bookkeeping.scaled_sum(grads, scales, finite, steady=steady)
    # Multiplying by zero would not remove a NaN, and a matmul would round the scales on a TPU.
    return jax.vmap(lambda row, scale, finite: jnp.where(finite, row * scale, 0))(grads, scales, finite).sum(0)


def statistics_of(is_real: Array, losses: Array, clipped: Array, finite: Array) -> RawStatistics:
    by_row = (is_real, losses, clipped, ~finite)
    return RawStatistics(*(jnp.sum(values, where=is_real, dtype=jnp.float32) for values in by_row))


def _float32_up(value: float) -> np.float32:
    rounded = np.float32(value)
    return rounded if float(rounded) >= value else np.nextafter(rounded, np.float32(np.inf))
