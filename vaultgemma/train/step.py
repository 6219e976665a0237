"""The one jitted step: a noisy gradient, and the optimizer's update from it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma.data.example import Example
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import gradient
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import curves
from vaultgemma.privacy.schemes import History
from vaultgemma.runtime import sharding
from vaultgemma.train import baseline, clipping, shapes
from vaultgemma.train.mesh import for_mesh
from vaultgemma.train.optimizer import OptimizerConfig, averaged, learning_rate, make_optimizer
from vaultgemma.train.state import State, abstract_history, abstract_state

# The model, all its weights and one unit's example in, a scalar out.
Loss = Callable[[ModelConfig, decoder.Weights, Example], jax.Array]


class Stepped(NamedTuple):
    state: State
    history: History | None  # Secret, and so no part of the state, which is saved.
    curves: jax.Array | None  # Their noisy coordinates.
    statistics: gradient.RawStatistics | None  # Not private.
    signals: dict[str, jax.Array]  # The learning rate, and the norms of the noisy gradient, the update and the weights.
    gradient: decoder.Weights | None = None  # The noisy one, under shared noise. It then reaches nothing else.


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

    Guarantee: with a clip norm, the new state, the curves and the signals depend on the batch only through the noisy
    gradient. The statistics are None unless `raw_statistics` asks for them, and then they are not private.
    """
    declared, clips = decoder.declarations(model), mechanism.clip_norm is not None
    method = clipping.settled(method, model, mesh) if clips else method
    gradient_of = gradient.noisy_gradient if clips else baseline.plain_gradient
    transformation = make_optimizer(optimizer, declared)
    placements = sharding.shardings(abstract_state(model, optimizer, mesh), declared, mesh)

    def step(
        state: State, batch: gradient.Batch, noise_key: jax.Array, draw: jax.Array, history: History | None = None
    ) -> Stepped:
        # Cast where the weights lie, so that the gather moves half as many bytes.
        weights = jax.lax.with_sharding_constraint(decoder.for_compute(model, state.weights), placements.weights)
        frozen = jax.lax.with_sharding_constraint(decoder.for_compute(model, state.frozen), placements.frozen)
        objective = objective_of(model, method, mesh, weights, frozen, batch, clips=clips, loss=loss, steady=steady)
        # Packed sequences have no padding to skip, and a loss of the caller's own may rely on the shape of a row.
        if mechanism.unit != "sequence" and loss is None:
            objective = objective._replace(sizes=shapes.sizes_for(objective, model, method, batch, clips=clips))
        (noisy, variance, history), statistics = gradient_of(objective, batch, mechanism, noise_key, draw, history)

        noisy_curves = noisy.pop(curves.NAME, None)
        raw = statistics if raw_statistics else None
        if mechanism.shared:  # In the weights, the draw would reach checkpoints, and could decide whether a run fails.
            return Stepped(state._replace(step=state.step + 1), history, noisy_curves, raw, {}, noisy)
        updates, optimizer_state = transformation.update(noisy, state.optimizer, state.weights, noise_variance=variance)
        rate = learning_rate(optimizer, state.step, draw, mechanism.steps)
        weights = jax.tree.map(lambda weight, update: weight + rate * update, state.weights, updates)
        average = averaged(optimizer, state.average, weights, state.step) if state.average else {}
        state = State(state.step + 1, weights, optimizer_state, state.frozen, average)
        signals = {
            "learning_rate": rate,
            "noisy_gradient_norm": optax.tree.norm(noisy),
            "update_norm": rate * optax.tree.norm(updates),
            "weight_norm": optax.tree.norm(weights),
        }
        return Stepped(state, history, noisy_curves, raw, signals)

    kept = jax.tree.map(lambda array: array.sharding, abstract_history(model, mechanism, mesh))
    whole, sent = NamedSharding(mesh, P()), placements.weights if mechanism.shared else None
    outputs = Stepped(placements, kept, whole if mechanism.curves else None, None, whole, sent)  # type: ignore[arg-type]
    return jax.jit(step, donate_argnames=("state", "history"), out_shardings=outputs)


def objective_of(
    model: ModelConfig,
    method: clipping.Method,
    mesh: Mesh,
    weights: decoder.Weights,
    frozen: decoder.Weights,
    batch: gradient.Batch,
    *,
    clips: bool = True,
    loss: Loss | None = None,
    steady: bool = False,
) -> gradient.Objective:
    """One unit's loss on gathered weights, with the kernels and the method of clipping that suit the devices."""
    model, declared = for_mesh(model, mesh), decoder.declarations(model)
    tokens = math.prod(batch.examples.tokens.shape[2:])

    def gathered(part: decoder.Weights) -> decoder.Weights:
        placements = sharding.shardings(part, declared, mesh, gathered=True)
        return decoder.by_layer(model, jax.lax.with_sharding_constraint(part, placements))

    return gradient.Objective(
        loss=functools.partial(loss, model) if loss else shapes.unit_loss(model, mesh, steady=steady),
        weights=gathered(weights),
        frozen=gathered(frozen),
        mesh=mesh,
        row_axes=sharding.ROWS,
        add_lanes=lambda by_lane: sharding.add_lanes(decoder.stacked(by_lane, axis=1), declared, mesh),
        slots=functools.partial(clipping.slots, model, method, sharding.platform(mesh), clips, tokens),
        placements=lambda sums: sharding.shardings(sums, declared, mesh),
        steady=steady,
    )
