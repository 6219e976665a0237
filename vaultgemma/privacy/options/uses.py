"""Find the weights that a loss uses more than once. A slot holds one use's factors, so theirs would be wrong."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from vaultgemma.privacy.options.bookkeeping import Factors

Tree = Any
_MANY = 2


def once_only(loss: Callable[[Tree, Any], jax.Array], weights: Tree, slots: Tree, example: Any) -> Tree:
    """The slots, but with the weight itself wherever `loss(slots, example)` may fill one twice."""
    if not any(isinstance(leaf, Factors) for leaf in jax.tree.leaves(slots, is_leaf=lambda x: isinstance(x, Factors))):
        return slots
    program = jax.make_jaxpr(lambda slots: loss(slots, example))(slots).jaxpr
    counts = jax.tree.unflatten(jax.tree.structure(slots), [_uses(program, slot) for slot in program.invars])
    return jax.tree.map(
        lambda weight, slot, count: slot if max(jax.tree.leaves(count)) <= 1 else weight, weights, slots, counts
    )


def _uses(program: Jaxpr, slot: Var) -> int:
    """Whatever cannot be followed counts as many, which costs speed and never the gradient."""
    count = sum(output is slot for output in program.outvars) * _MANY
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
