"""Book-keeping: a matrix's per-example gradient, kept as the two factors whose product it is.

For y = x @ W the gradient is xᵀ @ g, where g is y's cotangent. Its squared norm is the sum of (x xᵀ) * (g gᵀ), which
needs only T × T Gram matrices, and a microbatch's clipped sum is one matmul of the factors, scaled by example.

The model gets a `Tapped` in place of the matrix, and uses it through `matmul`, `look_up` and `logits`. Differentiating
with respect to its slots then gives the factors. Norm and sum read the same factors, so the clip bound does not depend
on the model using them rightly. A slot serves one use, and `used_once` finds the weights that have more.

Axes: B examples, T tokens, I and O a matrix's inputs and outputs, V vocabulary, D width; L layers, where stacked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Float32, Int


_LONGEST_RUN = 512
_MANY_ROWS, _FEW_ROWS = 4096, 320
_MANY = 2  # Uses of a slot.


class Factors(NamedTuple):
    """The gradient leftᵀ @ right. A table's gradient also has `row_grads` added at `rows`.

    For a table that is only looked up, left and right have no tokens.
    """

    left: Float[Array, "*L T I"]
    right: Float[Array, "*L T O"]
    rows: Float32[Array, " T"] | None = None  # Token ids, as floats, because an integer has no cotangent.
    row_grads: Float[Array, "T O"] | None = None


class Passing(Factors):
    """Factors that only carry a gradient out of the backward pass. `multiplied` forms it before any norm is taken."""


class Tapped(NamedTuple):
    weight: Float[Array, "*L I O"]
    slots: Factors


def slots_for(weight: Array, tokens: int, *, is_table: bool = False) -> Factors:
    """Zeros in the shape of the weight's factors. They are never read, so they are never allocated."""
    *layers, inputs, outputs = weight.shape
    left, right = (jnp.zeros((*layers, tokens, size), weight.dtype) for size in (inputs, outputs))
    if is_table and inputs > 2**24:
        raise ValueError("Book-keeping holds token ids in float32, which is exact only up to 2**24.")
    return Factors(left, right, jnp.zeros(tokens), right) if is_table else Factors(left, right)


def is_factors(leaf: Any) -> bool:
    return isinstance(leaf, Factors)


def tapped_loss(loss: Callable[[Any, Any], Array], weights: Any, slots: Any, example: Any) -> Array:
    """The loss as a function of `slots`: the weights, with Factors in place of those that use book-keeping."""

    def tap(weight: Array, variable: Array | Factors) -> Array | Tapped:
        return Tapped(weight, variable) if isinstance(variable, Factors) else variable

    return loss(jax.tree.map(tap, weights, slots), example)


def used_once(loss: Callable[[Any, Any], Array], weights: Any, slots: Any, example: Any) -> Any:
    """The slots, but with the weight itself wherever the loss may use it twice. Its factors would be wrong."""
    if not any(map(is_factors, jax.tree.leaves(slots, is_leaf=is_factors))):
        return slots
    program = jax.make_jaxpr(lambda slots: tapped_loss(loss, weights, slots, example))(slots).jaxpr
    counts = jax.tree.unflatten(jax.tree.structure(slots), [_uses(program, slot) for slot in program.invars])

    def choose(weight: Array, slot: Any, count: Any) -> Any:
        if max(jax.tree.leaves(count)) > 1:
            return weight
        if type(slot) is Factors and slot.rows is not None and not count.left:
            # Or a table that makes no logits would still multiply out as many zeros as there are logits.
            return slot._replace(left=slot.left[:0], right=slot.right[:0])
        return slot

    return jax.tree.map(choose, weights, slots, counts)


def _uses(program: Jaxpr, slot: Var) -> int:
    """Whatever cannot be followed counts as many, which costs speed and never the gradient."""
    count = _MANY if any(output is slot for output in program.outvars) else 0
    for equation in program.eqns:
        for place in (place for place, operand in enumerate(equation.invars) if operand is slot):
            name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
            if name.startswith("custom_vjp_call") and getattr(inner[0].debug_info, "func_name", "") == "_record":
                count += 1
            elif len(inner) != 1 or len(inner[0].invars) != len(equation.invars) or name == "while":
                count += _MANY
            elif name == "scan" and inner[0].invars[place].aval.shape == slot.aval.shape:  # type: ignore[attr-defined]
                count += _MANY  # Every pass gets the whole of it.
            else:
                count += _uses(inner[0], inner[0].invars[place])
    return count


def matmul(x: Float[Array, "T I"], weight: Array | Tapped) -> Float[Array, "T O"]:
    if not isinstance(weight, Tapped):
        return x @ weight
    return _record(x @ weight.weight, x, weight.slots.left, weight.slots.right)


def logits(x: Float[Array, "T D"], table: Array | Tapped) -> Float[Array, "T V"]:
    if not isinstance(table, Tapped):
        return jnp.einsum("td,vd->tv", x, table)
    return _record(logits(x, table.weight), x, table.slots.right, table.slots.left)


def look_up(tokens: Int[Array, " T"], table: Array | Tapped) -> Float[Array, "T D"]:
    if not isinstance(table, Tapped):
        return table[tokens]
    return _record(table.weight[tokens], tokens.astype(jnp.float32), table.slots.rows, table.slots.row_grads)


@jax.custom_vjp
def _record(output: Array, source: Array, source_slot: Any, cotangent_slot: Any) -> Array:
    """`output` itself. Backwards, the slots receive `source` and the output's cotangent."""
    return output


_record.defvjp(lambda output, source, *_: (output, source), lambda source, grad: (grad, None, source, grad))


def squared_norm(factors: Factors) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
    """One example's squared norm, and the sum of its terms' magnitudes, which `guarded` needs."""
    left, right = _gram(factors.left, factors.left), _gram(factors.right, factors.right)
    terms = [left * right]
    if factors.rows is not None and factors.row_grads is not None:
        rows = _row_numbers(factors.rows, factors.left.shape[-1])
        looked_up = (rows[:, None] == rows) * _gram(factors.row_grads, factors.row_grads)
        if not len(left):
            return jnp.sum(looked_up), jnp.sum(jnp.abs(looked_up))
        terms.append(looked_up)
        # The look-up and the head write to the same table, so their gradients are not orthogonal.
        terms.append(2 * factors.left[:, rows].astype(jnp.float32) * _gram(factors.right, factors.row_grads))
    # One factor's squares can underflow to zero while the other is large enough for their product to matter.
    underflow = 2.0**-96 * jnp.sum(jnp.trace(left + right, axis1=-2, axis2=-1))
    return jnp.sum(sum(terms)) + underflow, jnp.sum(sum(map(jnp.abs, terms)))


def guarded(squared: Float32[Array, " B"], magnitude: Float32[Array, " B"]) -> Float32[Array, " B"]:
    """Squared norms that rounding cannot have made too small.

    Guarantee: unchanged for an ordinary gradient. Where the tokens' terms nearly cancel, their rounding errors can be
    as large as what is left, in the norm and in the sum alike. Then a bound on them is added, which clips harder: a
    term is off by at most an ulp for each addition in its two Gram entries, and there are fewer than 2**11 of those.
    """
    return jnp.maximum(squared, 0) + 2.0**-13 * jnp.maximum(magnitude - 8 * squared, 0)


def scaled_sum(
    factors: Factors, scales: Float32[Array, " B"], finite: Bool[Array, " B"], *, steady: bool = False
) -> Float32[Array, "*L I O"]:
    """The sum of B gradients, each times its scale.

    Guarantee: one that is not `finite` adds exactly zero, and if `steady` no work. A server could choose weights at
    which one text alone overflows, and time the reply.
    """

    def select(factor: Array) -> Array:
        return jax.vmap(lambda row, finite: jnp.where(finite, row, 0))(factor, finite)

    def kept(factor: Array) -> Array:
        if steady:
            return select(factor)
        # A loop of one pass or none, so that the larger factor is rewritten only when it has to be.
        return jax.lax.fori_loop(0, jnp.any(~finite).astype(jnp.int32), lambda _, factor: select(factor), factor)

    def scaled(factor: Array) -> Array:
        return select(jax.vmap(jnp.multiply)(factor.astype(jnp.float32), scales))

    left, right, rows, row_grads = factors
    if left.shape[-1] < right.shape[-1]:
        pairs = [(part, kept(right)) for part in _parts(scaled(left), left.dtype)]
    else:
        pairs = [(kept(left), part) for part in _parts(scaled(right), right.dtype)]
    first = plain_sum(Factors(*pairs[0], rows, None if row_grads is None else scaled(row_grads)))
    return sum((plain_sum(Factors(*pair)) for pair in pairs[1:]), first)


def plain_sum(factors: Factors) -> Float32[Array, "*L I O"]:
    """The sum of B gradients."""
    # As plain matrices, which a CPU multiplies without first transposing the larger one in memory.
    left, right = (
        jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], -1, x.shape[-1]) for x in (factors.left, factors.right)
    )
    total = _product(left, right)
    return total if factors.rows is None else _with_rows(total, factors.rows, factors.row_grads)


def multiplied(grads: Any) -> Any:
    """Each of B gradients itself, if they are `Passing`. A CPU's backward pass would form it more slowly."""
    if not isinstance(grads, Passing):
        return grads
    product = _product(grads.left, grads.right)
    return product if grads.rows is None else jax.vmap(_with_rows)(product, grads.rows, grads.row_grads)


def _with_rows(table: Float32[Array, "V O"], rows: Array, row_grads: Any) -> Float32[Array, "V O"]:
    return table.at[_row_numbers(rows, len(table))].add(row_grads.astype(jnp.float32))


def _product(left: Float[Array, "*L T I"], right: Float[Array, "*L T O"]) -> Float32[Array, "*L I O"]:
    """leftᵀ @ right."""
    return jax.lax.platform_dependent(
        left, right, cpu=_product_on_a_cpu, default=lambda left, right: _exact_matmul(left.mT, right)
    )


def _exact_matmul(first: Array, second: Array) -> Array:
    return jnp.matmul(first, second, precision="highest", preferred_element_type=jnp.float32)


def _product_on_a_cpu(left: Float[Array, "*L T I"], right: Float[Array, "*L T O"]) -> Float32[Array, "*L I O"]:
    """A CPU's fastest kernel takes no transposed first operand, so the smaller factor is transposed."""
    inputs, outputs = left.shape[-1], right.shape[-1]
    # Without the barriers, XLA folds each transposition back into the matmul.
    if inputs <= outputs:
        return _exact_matmul(jax.lax.optimization_barrier(left.mT), right)
    transposed = jax.lax.optimization_barrier(right.mT)

    def rows_from(columns: Array) -> Array:
        return jax.lax.optimization_barrier(_exact_matmul(transposed, columns)).mT

    if inputs <= _MANY_ROWS:
        return rows_from(left)

    # A few rows at a time, which are transposed within the cache. The last few overlap those before.
    def write_rows(number: Array, product: Array) -> Array:
        columns = jax.lax.dynamic_slice_in_dim(left, number * _FEW_ROWS, _FEW_ROWS, axis=-1)
        return jax.lax.dynamic_update_slice_in_dim(product, rows_from(columns), number * _FEW_ROWS, axis=-2)

    zeros = jnp.zeros((*left.shape[:-2], inputs, outputs), jnp.float32)
    return jax.lax.fori_loop(0, -(-inputs // _FEW_ROWS), write_rows, zeros)


def _parts(scaled: Array, dtype: Any) -> list[Array]:
    """A float32 factor as a sum in `dtype`. One rounding to bfloat16 would undo the cancellation that the norm saw."""
    if dtype == jnp.float32:
        return [scaled]
    # XLA may drop a cast down and back up, but not this.
    high = jax.lax.reduce_precision(scaled, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return [high.astype(dtype), (scaled - high).astype(dtype)]


def _gram(first: Array, second: Array) -> Float32[Array, "*L T T"]:
    """Summed in runs. One long sum drops small terms after a large one, and `guarded` must outweigh that error."""

    def of_run(start: Array | int, length: int) -> Array:
        runs = (jax.lax.dynamic_slice_in_dim(x, start, length, axis=-1) for x in (first, second))
        # An accelerator's default precision would round float32 factors to 8 or 11 bits.
        return jnp.einsum("...ti,...si->...ts", *runs, precision="highest", preferred_element_type=jnp.float32)

    # As a loop, a run is copied within a CPU's cache; as an axis of the matmul, all are transposed in memory first.
    whole, rest = divmod(first.shape[-1] - 1, _LONGEST_RUN)
    gram = of_run(whole * _LONGEST_RUN, rest + 1)
    if not whole:
        return gram
    return jax.lax.fori_loop(0, whole, lambda run, gram: gram + of_run(run * _LONGEST_RUN, _LONGEST_RUN), gram)


def _row_numbers(rows: Array, table_size: int) -> Array:
    """Within the table, since a gather and a scatter would each treat an id outside it in their own way."""
    return jnp.clip(rows.astype(jnp.int32), 0, table_size - 1)
