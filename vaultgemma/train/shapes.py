"""The shapes in which a step computes units of uneven size. They change its speed, and not its result.

They follow from the config alone. Shapes that were fitted to the text would show its lengths in caches and logs.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from vaultgemma.data.example import Example
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import gradient
from vaultgemma.privacy.options.by_size import Shape, Sized
from vaultgemma.runtime import sharding
from vaultgemma.train import clipping
from vaultgemma.train.mesh import for_mesh

# Tokens in a microbatch past which a device is no faster. Measured for a CPU, and an estimate for the others.
ENOUGH_TOKENS = {"cpu": 512, "gpu": 16_384, "tpu": 8192}
_DOUBLING = tuple(2**power for power in range(4, 28))
# In a CPU's step of so many operations, the matrices are large enough to keep it busy with half as many tokens.
_LARGE_STEP = 1e13
# Each shape is compiled, which takes a CPU seconds. So a ladder of sizes, in tokens, is used only once a lane's step of
# full rows has so many operations. Each of the two finest gains a tenth over the next.
_LADDERS = {
    _LARGE_STEP: (*_DOUBLING, 48, 80, 96, 112, 160, 192, 384),
    1e12: (*_DOUBLING, 12, 24, 48, 96, 192),
    1e11: _DOUBLING,
    2e10: _DOUBLING[::2],
    5e9: _DOUBLING[2::3],
    0: (),
}
_ACCELERATORS_LEAD = 200  # Roughly, in operations a second, less its slower compiler.
_LEAST_MICROBATCHES = 12  # In a full lane. Each shape ends in a part-filled one, which must stay a small share.
_LONGEST_UNFUSED = 128
_HEAD_TOKENS = {"cpu": 64, "gpu": 512, "tpu": 512}  # In one pass through a frozen head. The last is part-filled.


def choose(
    model: ModelConfig, platform: str, microbatches: int, full: Shape, values_per_row: Callable[[int], int]
) -> list[Shape]:
    """The shapes for a lane of so many `full` microbatches, smallest first. The last is `full`.

    `values_per_row` counts what is held of the gradient of a unit of so many tokens. A shape of smaller units has more
    rows, but never holds more tokens or more of those values than `full` does.
    """
    units, full_tokens = microbatches * full.rows, full.sequences * full.length
    operations = units * full_tokens * decoder.operations_per_token(model)
    if platform != "cpu":  # Its kernels favour powers of two, so it never gets the two finest.
        operations = min(operations // _ACCELERATORS_LEAD, 10**11)
    ladder = next(ladder for least, ladder in _LADDERS.items() if operations >= least)
    enough = ENOUGH_TOKENS.get(platform, 0) // (2 if operations >= _LARGE_STEP else 1)

    def held(tokens: int) -> int:
        """An adapter's gradient is small beside the projections that its backward pass reads."""
        projections = tokens * model.layers * 2 * (model.width + model.mlp_width) if model.lora_rank else 0
        return values_per_row(tokens) + projections

    shapes = []
    for sequences, length in _sizes(ladder, full):
        tokens = sequences * length
        by_tokens = min(full.rows * full_tokens, enough) // tokens
        by_memory = full.rows * held(full_tokens) // held(tokens)
        rows = min(by_tokens, by_memory, -(-units // _LEAST_MICROBATCHES))
        shapes.append(Shape(max(rows, 1), sequences, length))
    return [*shapes, full]


def for_length(model: ModelConfig, length: int, mesh: Mesh) -> ModelConfig:
    """A model from `for_mesh`, with an attention kernel that suits shorter sequences."""
    if length == model.sequence_length or not sharding.is_accelerator(mesh) or model.attention == "plain":
        return model
    if length <= _LONGEST_UNFUSED:
        return dataclasses.replace(model, attention="plain")
    tried = for_mesh(dataclasses.replace(model, sequence_length=length, attention="auto"), mesh)
    return dataclasses.replace(model, attention=tried.attention)


def unit_loss(model: ModelConfig, mesh: Mesh, *, steady: bool) -> Callable[[decoder.Weights, Example], jax.Array]:
    """The decoder's loss. Under LoRA its head skips the tokens that are not scored.

    Guarantee: not in a `steady` step, whose time would then show their number.
    """
    # Along a model axis the head's loop would hold collectives, which every device must reach equally often.
    if steady or not model.lora_rank or mesh.shape[sharding.MODEL] > 1:
        return functools.partial(decoder.unit_loss, model)
    at_once = min(_HEAD_TOKENS.get(sharding.platform(mesh), 1), max(model.max_logits // model.vocab_size, 1))
    return functools.partial(decoder.unit_loss, model, frozen_head=at_once)


def _sizes(ladder: tuple[int, ...], full: Shape) -> list[tuple[int, int]]:
    """For each number of tokens, the start of one sequence or else whole ones, if that saves a quarter of the row."""
    sizes = {(max(tokens // full.length, 1), min(tokens, full.length)) for tokens in ladder}
    return sorted(size for size in sizes if 4 * size[0] * size[1] <= 3 * full.sequences * full.length)


def sizes_for(
    objective: gradient.Objective, model: ModelConfig, method: clipping.Method, batch: gradient.Batch, *, clips: bool
) -> tuple[Sized, ...]:
    """The objective for each shape in which its units are to be computed, or none if a whole row is the only one."""
    mesh, platform = objective.mesh, sharding.platform(objective.mesh)
    microbatches, rows, *row = batch.examples.tokens.shape

    def values_per_row(tokens: int) -> int:
        slots = jax.eval_shape(
            functools.partial(clipping.slots, model, method, platform, True, tokens), objective.weights
        )
        return sum(slot.size for slot in jax.tree.leaves(slots))

    def sized(shape: Shape) -> Sized:
        suited = for_length(for_mesh(model, mesh), shape.length, mesh)
        slots = functools.partial(clipping.slots, suited, method, platform, clips, shape.sequences * shape.length)
        return Sized(shape, unit_loss(suited, mesh, steady=objective.steady), slots)

    chosen = choose(model, platform, microbatches, Shape(rows // sharding.lanes(mesh), *row), values_per_row)
    return tuple(map(sized, chosen)) if len(chosen) > 1 else ()
