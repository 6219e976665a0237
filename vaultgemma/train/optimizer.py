"""The optimizers and their schedule. They see only the noisy gradient, so no setting here affects privacy."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vaultgemma.errors import InputError, check_range
from vaultgemma.runtime.declarations import Declarations


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "sgd", "muon"] = "adamw"
    learning_rate: float = 1e-3
    warmup_steps: int = 0
    decay: Literal["cosine", "linear", "none"] = "cosine"
    final_fraction: float = 0.0  # Of the learning rate, at the end of the decay.
    cool_down_from: int | None = None  # The step from which the rate falls to zero, where the run then ends.
    cool_down_steps: int | None = None  # By default a fifth of the steps before.
    momentum: float = 0.9  # Adam's first beta, too.
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0  # Decoupled; norm scales and biases have none.
    proximal: float = 0.0  # A decoupled pull towards the starting weights, which in a silo are the round's.
    subtract_noise: bool = False  # From Adam's second moment. SGD has none.
    noise_floor: float = 0.1  # What is left of the second moment then, at least, as a share of the noise's variance.
    average: float = 0.0  # The decay of a moving average of the weights, which is then the run's model.

    def __post_init__(self) -> None:
        check_range("optimizer.learning_rate", self.learning_rate, above=0)
        check_range("optimizer.warmup_steps", self.warmup_steps, at_least=0, at_most=10**8)
        check_range("optimizer.final_fraction", self.final_fraction, at_least=0, at_most=1)
        check_range("optimizer.momentum", self.momentum, at_least=0, below=1)
        check_range("optimizer.beta2", self.beta2, at_least=0, below=1)
        check_range("optimizer.epsilon", self.epsilon, above=0)
        check_range("optimizer.weight_decay", self.weight_decay, at_least=0)
        check_range("optimizer.proximal", self.proximal, at_least=0, at_most=1 / self.learning_rate)
        check_range("optimizer.noise_floor", self.noise_floor, above=0, at_most=1)
        check_range("optimizer.average", self.average, at_least=0, below=1)
        check_range("optimizer.cool_down_from", self.cool_down_from, at_least=0, at_most=10**8)
        check_range("optimizer.cool_down_steps", self.cool_down_steps, at_least=1, at_most=10**8)
        if self.cool_down_steps and self.cool_down_from is None:
            raise InputError("optimizer.cool_down_steps is set without optimizer.cool_down_from. Set both, or neither.")

    @property
    def cooled_at(self) -> int | None:
        """The step at which the cool-down ends."""
        if self.cool_down_from is None:
            return None
        return self.cool_down_from + (self.cool_down_steps or max(self.cool_down_from // 5, 1))


class _Anchored(NamedTuple):
    anchor: dict[str, jax.Array]


class _Denoised(NamedTuple):
    inner_state: Any
    noise_variance: jax.Array  # Averaged like the second moment.


def learning_rate(config: OptimizerConfig, step: jax.Array | int, draw: jax.Array | int, budget: int) -> jax.Array:
    """The rate after `step` updates, when `draw` of the run's `budget` of batches have been drawn.

    Warm-up follows the updates made and decay the draws spent, so a run that lost steps still decays in full.
    """
    warmup = jnp.minimum(1, (step + 1) / max(config.warmup_steps, 1))
    progress = jnp.maximum(draw - config.warmup_steps, 0) / max(budget - config.warmup_steps, 1)
    if config.decay == "cosine":
        left = (1 + jnp.cos(jnp.pi * progress)) / 2
    elif config.decay == "linear":
        left = 1 - progress
    else:
        left = jnp.ones(())
    rate = config.learning_rate * warmup * (config.final_fraction + (1 - config.final_fraction) * left)
    if config.cool_down_from is None or config.cooled_at is None:
        return rate
    end = jnp.minimum(config.cooled_at, step + budget - draw)  # Sooner, if the budget does not last.
    return rate * jnp.where(step < config.cool_down_from, 1, (end - step) / jnp.maximum(end - config.cool_down_from, 1))


def make_optimizer(config: OptimizerConfig, declared: Declarations) -> optax.GradientTransformationExtraArgs:
    """Updates for a learning rate of 1, which the step multiplies by `learning_rate`. They take `noise_variance`."""
    if config.name == "adamw":
        direction = optax.scale_by_adam(b1=config.momentum, b2=config.beta2, eps=config.epsilon)
    elif config.name == "sgd":
        direction = optax.trace(config.momentum)
    else:
        # Muon includes the sign of descent, which the chain below applies to all three.
        direction = optax.contrib.muon(
            learning_rate=-1.0,
            beta=config.momentum,
            eps=config.epsilon,
            consistent_rms=0.2,  # Lets the matrices share a learning rate with what Adam trains.
            adam_b1=config.momentum,
            adam_b2=config.beta2,
            muon_weight_dimension_numbers=functools.partial(_muon_axes, declared),
        )
    if config.subtract_noise and config.name != "sgd":
        direction = _without_noise(direction, config)
    decay = optax.add_decayed_weights(
        config.weight_decay, mask=lambda weights: {name: not declared[name].is_vector for name in weights}
    )
    parts = [direction, decay]
    if config.proximal:
        parts.append(_pull(config.proximal))
    return optax.chain(*parts, optax.scale(-1))


def averaged(config: OptimizerConfig, average: Any, weights: Any, step: jax.Array) -> Any:
    """The moving average after update number `step`. Early on it forgets faster, or the first weights would linger."""
    kept = jnp.minimum(config.average, step / (step + 9))
    return jax.tree.map(lambda old, new: new + kept * (old - new), average, weights)


def for_new_round(config: OptimizerConfig, declared: Declarations, state: Any, weights: dict[str, jax.Array]) -> Any:
    """The state for local steps that begin at `weights`.

    SGD's momentum starts at zero, as FedNova's closed form assumes. Adam's and Muon's averages carry on: after a
    reset their first steps would follow the sign of the noise.
    """
    fresh = make_optimizer(config, declared).init(weights)
    if config.name == "sgd":
        return fresh
    averages = state[0]  # The first part of the chain.
    return (averages, *fresh[1:])


def last_gradient(state: Any) -> dict[str, jax.Array]:
    """Of SGD without momentum, whose trace is just that."""
    return state[0].trace


def _without_noise(inner: optax.GradientTransformation, config: OptimizerConfig) -> optax.GradientTransformation:
    """Divide by the root of the gradient's own second moment. With the noise left in, Adam is little more than SGD."""

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def update(updates: Any, state: _Denoised, weights: Any, *, noise_variance: jax.Array) -> tuple[Any, _Denoised]:
        updates, inner_state = inner.update(updates, state.inner_state, weights)
        noise = config.beta2 * state.noise_variance + (1 - config.beta2) * noise_variance
        (adam,) = filter(is_adam, jax.tree.leaves(inner_state, is_leaf=is_adam))

        def divisor(moment: jax.Array) -> jax.Array:
            return jnp.sqrt(moment / (1 - config.beta2**adam.count)) + config.epsilon

        for name, moment in adam.nu.items():
            if not isinstance(moment, optax.MaskedNode):  # Those are Muon's.
                own_moment = jnp.maximum(moment - noise, config.noise_floor * noise)
                updates[name] *= divisor(moment) / divisor(own_moment)
        return updates, _Denoised(inner_state, noise)

    def init(weights: Any) -> _Denoised:
        return _Denoised(inner.init(weights), jnp.zeros(()))

    return optax.GradientTransformationExtraArgs(init, update)


def _pull(strength: float) -> optax.GradientTransformation:
    """Draw the weights back towards where they were when the state was made."""

    def update(updates: Any, state: _Anchored, weights: Any) -> tuple[Any, _Anchored]:
        return {name: updates[name] + strength * (weights[name] - state.anchor[name]) for name in updates}, state

    # A copy, because the step consumes the weights and the state separately.
    return optax.GradientTransformation(lambda weights: _Anchored(jax.tree.map(jnp.copy, weights)), update)


def _muon_axes(declared: Declarations, weights: dict[str, Any]) -> dict[str, Any]:
    """Each layer's matrix is orthogonalised by itself. Tables, scales and biases get None, and so go to Adam."""
    axes = dict.fromkeys(weights)
    for name in weights:
        if declared[name].role == "matrix":
            last = len(declared[name].axes) - 1
            axes[name] = optax.contrib.MuonDimensionNumbers(reduction_axis=last - 1, output_axis=last)
    return axes
