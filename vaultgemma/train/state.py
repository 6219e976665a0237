"""The train state: its shapes, its place on the devices, and its first values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma.model import decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import schemes
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import curves
from vaultgemma.privacy.schemes import History
from vaultgemma.runtime import sharding
from vaultgemma.train.optimizer import OptimizerConfig, make_optimizer


class State(NamedTuple):
    step: jax.Array  # Updates made. Fewer than the draws spent, once a crash or a rollback has lost charged ones.
    weights: decoder.Weights  # Those that are trained.
    optimizer: Any
    frozen: decoder.Weights
    average: decoder.Weights  # Of the trained weights, if the optimizer keeps one.

    @property
    def model(self) -> decoder.Weights:
        """The weights that the run is judged and used by."""
        return self.frozen | (self.average or self.weights)


@functools.lru_cache(maxsize=16)  # A start asks five times, and each would trace the whole model.
def abstract_state(model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh) -> State:
    """The state's shapes, dtypes and shardings."""
    shapes = jax.eval_shape(functools.partial(_initial, model, optimizer, 0, {}))
    return jax.tree.map(
        lambda array, placement: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement),
        shapes,
        sharding.shardings(shapes, decoder.declarations(model), mesh),
    )


def abstract_history(model: ModelConfig, mechanism: Mechanism, mesh: Mesh) -> History | None:
    """The shapes of the noise history, if there is one. Each step in it is sharded like the weights."""
    length = schemes.of(mechanism).history_length
    if not length:
        return None
    shapes = lora.split(model, decoder.weight_shapes(model))[0]
    if mechanism.curves:
        shapes[curves.NAME] = jax.ShapeDtypeStruct((curves.SIZE,), jnp.float32)

    def stacked(array: Any, placement: NamedSharding) -> jax.ShapeDtypeStruct:
        behind_steps = NamedSharding(mesh, P(None, *placement.spec))
        return jax.ShapeDtypeStruct((length, *array.shape), jnp.float32, sharding=behind_steps)

    age: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, P()))
    return History(jax.tree.map(stacked, shapes, sharding.shardings(shapes, decoder.declarations(model), mesh)), age)


def zeros(shapes: Any) -> Any:
    """Arrays of these shapes, dtypes and shardings."""
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype, device=shape.sharding), shapes)


def init_state(
    model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh, seed: int, given: decoder.Weights | None = None
) -> State:
    """The state before the first step. Weights that are not `given` are random. It consumes those that are."""
    placements = sharding.shardings(abstract_state(model, optimizer, mesh), decoder.declarations(model), mesh)
    initial = jax.jit(_initial, static_argnums=(0, 1, 2), donate_argnums=3, out_shardings=placements)
    return initial(model, optimizer, seed, given or {})


def _initial(model: ModelConfig, optimizer: OptimizerConfig, seed: int, given: decoder.Weights) -> State:
    weights, frozen = lora.split(model, decoder.init_weights(model, seed) | given)
    average = jax.tree.map(jnp.copy, weights) if optimizer.average else {}
    return State(
        jnp.zeros((), jnp.int32),
        weights,
        make_optimizer(optimizer, decoder.declarations(model)).init(weights),
        frozen,
        average,
    )
