"""Which weights use book-keeping. The choice changes the speed of a step, and not its result."""

from typing import Any, Literal

import jax

from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.options import bookkeeping

Method = Literal["auto", "vmap", "bookkeeping"]

# Writing one value of a per-example gradient and reading it twice, in the time of so many matmul operations.
# Estimates: for a CPU from a few timings, and for accelerators from their ratio of operations to memory bandwidth.
_OPERATIONS_PER_VALUE = {"cpu": 400, "gpu": 2000, "tpu": 3000}


def slots(
    model: ModelConfig, method: Method, platform: str, clips: bool, tokens: int, weights: dict[str, Any]
) -> dict[str, Any]:
    """The weights, with slots in place of those that use book-keeping. Norm scales never do: they are small.

    A slot holds the `tokens` of all a unit's sequences, so its norm has the cross terms among them.
    """

    def uses_factors(kind: str, shape: tuple[int, ...]) -> bool:
        if kind == "scale" or method != "auto":
            return kind != "scale" and method == "bookkeeping"
        if clips:
            return _is_cheaper(model, shape, tokens, platform)
        # A baseline needs no norms, but XLA multiplies factors faster on a CPU than it does a batched backward pass.
        return platform == "cpu" and (kind == "kernel" or tokens * model.vocab_size <= model.max_logits)

    def choose(path: tuple[Any, ...], weight: Any) -> Any:
        kind = path[0].key.rpartition(".")[2]
        if not uses_factors(kind, weight.shape):
            return weight
        return bookkeeping.slots_for(weight, tokens, is_table=kind == "table")

    return jax.tree.map_with_path(choose, weights)


def _is_cheaper(model: ModelConfig, shape: tuple[int, ...], tokens: int, platform: str) -> bool:
    inputs, outputs = shape[-2:]
    values = inputs * outputs
    grams, product = 2 * tokens**2 * (inputs + outputs), 2 * tokens * values
    # The one product that a plain gradient needs too is free. An exact one takes two passes in bfloat16; in float32
    # an accelerator takes six, for the Gram matrices as well.
    if model.dtype == "bfloat16":
        extra = grams + product
    elif platform == "cpu":
        extra = grams
    else:
        extra = 6 * grams + 5 * product
    # The factors must also be the smaller, or the head would hold every logit to no purpose.
    return extra < _OPERATIONS_PER_VALUE.get(platform, 0) * values and tokens * (inputs + outputs) < values
