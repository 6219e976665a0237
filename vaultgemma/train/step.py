"""The train state and the one jitted step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma.data.example import Example
from vaultgemma.errors import InputError
from vaultgemma.model import attention, decoder, lora
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import draft, gradient
from vaultgemma.privacy.mechanism import Curves, Mechanism, Phase
from vaultgemma.privacy.options import bands, curves
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.runtime import sharding
from vaultgemma.train import clipping
from vaultgemma.train.optimizer import OptimizerConfig, averaged, learning_rate, make_optimizer

# The model, all its weights and one unit's example in, a scalar out.
Loss = Callable[[ModelConfig, decoder.Weights, Example], jax.Array]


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


class Stepped(NamedTuple):
    state: State
    history: bands.History | None  # Secret, and so no part of the state, which is saved.
    curves: jax.Array | None  # Their noisy coordinates.
    statistics: gradient.RawStatistics | None  # Not private.


@functools.lru_cache(maxsize=16)  # A start asks five times, and each would trace the whole model.
def abstract_state(model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh) -> State:
    """The state's shapes, dtypes and shardings."""
    shapes = jax.eval_shape(functools.partial(_initial, model, optimizer, 0, {}))
    return jax.tree.map(
        lambda array, placement: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement),
        shapes,
        sharding.shardings(shapes, decoder.declarations(model), mesh),
    )


def abstract_history(model: ModelConfig, mechanism: Mechanism, mesh: Mesh) -> bands.History | None:
    """The shapes of the noise history, if there is one. Each step in it is sharded like the weights."""
    if mechanism.bands == 1:
        return None
    shapes = lora.split(model, decoder.weight_shapes(model))[0]
    if mechanism.curves:
        shapes[curves.NAME] = jax.ShapeDtypeStruct((curves.SIZE,), jnp.float32)

    def stacked(array: Any, placement: NamedSharding) -> jax.ShapeDtypeStruct:
        behind_steps = NamedSharding(mesh, P(None, *placement.spec))
        return jax.ShapeDtypeStruct((mechanism.bands - 1, *array.shape), jnp.float32, sharding=behind_steps)

    age: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, P()))
    return bands.History(
        jax.tree.map(stacked, shapes, sharding.shardings(shapes, decoder.declarations(model), mesh)), age
    )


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


def clipped_sums_by_lane(
    model: ModelConfig,
    method: clipping.Method,
    mesh: Mesh,
    clip_norm: float | None,
    weights: decoder.Weights,
    batch: gradient.Batch,
    frozen: decoder.Weights | None = None,
    loss: Loss | None = None,
    curves: Curves | None = None,
    steady: bool = False,
) -> tuple[decoder.Weights, gradient.RawStatistics]:
    """Each lane's sum of the decoder's clipped gradients, with the kernels and the method that suit the devices."""
    model, tokens = for_mesh(model, mesh), math.prod(batch.examples.tokens.shape[2:])
    slots = functools.partial(clipping.slots, model, method, sharding.platform(mesh), clip_norm is not None, tokens)
    gathered = functools.partial(sharding.shardings, declared=decoder.declarations(model), mesh=mesh, gathered=True)
    trained, constants = (
        decoder.by_layer(model, jax.lax.with_sharding_constraint(part, gathered(part)))
        for part in (weights, frozen or {})
    )
    of_unit = functools.partial(loss or decoder.unit_loss, model)
    sums, statistics = gradient.clipped_sums(
        of_unit, trained, batch, clip_norm, mesh, sharding.ROWS, slots, constants, curves, steady
    )
    return decoder.stacked(sums, axis=1), jax.tree.map(jnp.sum, statistics)


def for_mesh(model: ModelConfig, mesh: Mesh) -> ModelConfig:
    """The same model, with the attention kernel and the slices of logits that the devices can use."""
    if mesh.shape[sharding.MODEL] == 1:
        return dataclasses.replace(model, attention=attention.choose(model, sharding.platform(mesh)))
    if model.attention not in ("auto", "plain"):
        raise InputError(f"model.attention={model.attention} cannot be used with mesh.model above 1. Set it to auto.")
    # The model axis slices the vocabulary already. Slicing it again would gather the table in every microbatch.
    return dataclasses.replace(model, attention="plain", max_logits=2**62)


def make_step(
    model: ModelConfig,
    optimizer: OptimizerConfig,
    mechanism: Mechanism,
    mesh: Mesh,
    *,
    method: clipping.Method = "auto",
    raw_statistics: bool = False,
    loss: Loss | None = None,
    steady: bool = False,
) -> Any:
    """A jitted `step(state, batch, noise_key, draw, history) -> Stepped`, which consumes its state and its history.

    Guarantee: the new state and the curves depend on the batch only through `gradient.noisy_mean`. The statistics are
    None unless `raw_statistics` asks for them, and then they are not private.
    """
    transformation = make_optimizer(optimizer, decoder.declarations(model))
    placements = sharding.shardings(abstract_state(model, optimizer, mesh), decoder.declarations(model), mesh)

    def step(
        state: State, batch: gradient.Batch, noise_key: jax.Array, draw: jax.Array, history: bands.History | None = None
    ) -> Stepped:
        # Cast where the weights lie, so that the gather moves half as many bytes.
        weights = jax.lax.with_sharding_constraint(decoder.for_compute(model, state.weights), placements.weights)
        frozen = jax.lax.with_sharding_constraint(decoder.for_compute(model, state.frozen), placements.frozen)
        by_lane, statistics = clipped_sums_by_lane(
            model, method, mesh, mechanism.clip_norm, weights, batch, frozen, loss, mechanism.curves, steady
        )
        total = sharding.add_lanes(by_lane, decoder.declarations(model), mesh)
        noisy, variance, history = gradient.noisy_mean(total, mechanism, noise_key, draw, history)

        noisy_curves = noisy.pop(curves.NAME, None)
        updates, optimizer_state = transformation.update(noisy, state.optimizer, state.weights, noise_variance=variance)
        rate = learning_rate(optimizer, state.step, draw, mechanism.steps)
        weights = jax.tree.map(lambda weight, update: weight + rate * update, state.weights, updates)
        average = state.average and averaged(optimizer, state.average, weights, state.step)
        state = State(state.step + 1, weights, optimizer_state, state.frozen, average)
        return Stepped(state, history, noisy_curves, statistics if raw_statistics else None)

    kept = jax.tree.map(lambda array: array.sharding, abstract_history(model, mechanism, mesh))
    outputs = Stepped(placements, kept, NamedSharding(mesh, P()) if mechanism.curves else None, None)  # type: ignore[arg-type]
    return jax.jit(step, donate_argnames=("state", "history"), out_shardings=outputs)


def stand_in_mechanism(batch_size: int, clip_norm: float | None, cap: int | None = None) -> Mechanism:
    """For timing or compiling a step without data. By default the cap is five deviations above the mean."""
    cap = cap or batch_size + math.ceil(5 * math.sqrt(batch_size))
    phase = Phase(batch_size=batch_size, max_batch_size=cap, noise_multiplier=float(bool(clip_norm)), steps=10**6)
    return Mechanism(unit="sequence", dataset_size=2**50, clip_norm=clip_norm, delta=1e-15, phases=(phase,))


def stand_in_for(config: PrivacyConfig, units: int | None) -> Mechanism:
    """The same, with all of a config that shapes its step. Without a number of units it has every band asked for."""
    cap = stand_in_mechanism(config.largest_batch_size, None, config.max_batch_size).max_batch_size
    settings = dataclasses.replace(config, noise_multiplier=1.0, max_batch_size=cap, steps=config.steps or 10**6)
    return draft.uncalibrated(settings, units or 2**50)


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
