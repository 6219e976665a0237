"""A federation's arithmetic without its ledgers, files and messages, so that one compiled step serves every experiment.

It reads a config as `federate` does. The calibration, the samples, the clipping, the random bits, the silos' weights
and the optimizers are the product's, so with a debug seed it follows the real run. It computes no padding, rounds to no
grid and masks nothing. Nothing here is private.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import linalg

from vaultgemma.data.example import Example
from vaultgemma.data.sequences import Sequences
from vaultgemma.federated import fednova, recipe, trainer
from vaultgemma.federated.settings import LocalConfig, SiloConfig
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import band_choice, calibration, gradient, randomness, schemes
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train.optimizer import OptimizerConfig, averaged, learning_rate, make_optimizer
from vaultgemma.train.step import objective_of

_MICROBATCHES, _ROWS = 16, 16  # In one call of the compiled sum.
_plan = functools.cache(calibration.plan)
_averaged = jax.jit(averaged, static_argnums=0)


class Simulator:
    """For one model and one clip norm. Weights are one flat vector."""

    def __init__(self, model: ModelConfig, clip_norm: float) -> None:
        mesh, shapes = sharding.make_mesh(jax.devices()[:1]), decoder.weight_shapes(model)
        _, named = ravel_pytree({name: np.zeros(weight.shape, np.float32) for name, weight in shapes.items()})

        def clipped_sum(weights: jax.Array, batch: gradient.Batch) -> jax.Array:
            objective = objective_of(model, "auto", mesh, named(weights), {}, batch)
            return _flat(objective.add_lanes(gradient.clipped_sums(objective, batch, clip_norm)[0]))

        def nats(weights: jax.Array, text: Example) -> jax.Array:
            return jax.lax.map(functools.partial(decoder.token_losses, model, named(weights)), text, batch_size=_ROWS)

        def optimizer(settings: OptimizerConfig) -> tuple[Callable[..., Any], Callable[..., Any]]:
            inner = make_optimizer(settings, decoder.declarations(model))

            def update(weights: jax.Array, state: Any, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, Any]:
                change, state = inner.update(named(mean), state, named(weights), noise_variance=variance)
                return _flat(change), state

            return jax.jit(lambda weights: inner.init(named(weights))), jax.jit(update)

        self._first = jax.jit(lambda seed: _flat(decoder.init_weights(model, seed)))
        self.normals = jax.jit(lambda key: _flat(randomness.normals(key, [weight.shape for weight in shapes.values()])))
        self._clipped_sum, self._nats, self._optimizer = jax.jit(clipped_sum), jax.jit(nats), functools.cache(optimizer)

    def federate(self, config: LocalConfig) -> np.ndarray:
        """The model's weights, had every silo made every round."""
        rules, settings = config.federation, config.federation.optimizer_settings()
        weights = average = np.asarray(self._first(config.train.seed))
        shared = rules.terms(len(config.silos))
        silos = {name: _Silo(self, own, shared, weights) for name, own in config.silos.items()}
        sizes = {name: silo.mechanism.dataset_size for name, silo in silos.items()}
        if shared:
            shares = fednova.shares({name: silo.lasting_variance**-0.5 for name, silo in silos.items()})
        elif rules.weighs_by_noise:
            shares = recipe.shares(sizes, {name: silo.lasting_variance for name, silo in silos.items()})
        else:
            shares = fednova.shares(sizes)
        step = self.stepper(settings, rules.rounds, weights) if settings else None

        for done in range(rules.rounds):
            total, variance, length, work = np.zeros_like(weights), 0.0, 0.0, 0.0
            for name, silo in silos.items():
                direction, its_variance, its_work = silo.make_round(done, weights)
                terms = fednova.terms(rules.algorithm, its_work)
                total += shares[name] * terms.weight * direction
                variance += (shares[name] * terms.weight) ** 2 * its_variance
                length += shares[name] * terms.length
                work += shares[name] * its_work.effective
            if step and settings:
                weights, _ = step(weights, total * (length / work), variance * (length / work) ** 2, done)
                average = _averaged(_without_rate(settings), average, weights, np.int32(done))
            else:
                weights = average = weights - length * total
        return np.asarray(average)

    def loss(self, weights: np.ndarray, text: Example) -> float:
        """Nats per token."""
        return float(np.sum(self._nats(weights, text)) / text.loss_mask.sum())

    def clipped_sum(self, weights: np.ndarray, text: Example, units: np.ndarray) -> np.ndarray:
        places = np.pad(units, (0, -len(units) % (_MICROBATCHES * _ROWS)), constant_values=-1)
        total = np.zeros_like(weights)
        for part in places.reshape(-1, _MICROBATCHES, _ROWS):
            rows = Example(*(array[part, None] for array in text))
            total += np.asarray(self._clipped_sum(weights, gradient.Batch(rows, part >= 0)))
        return total

    def stepper(self, settings: OptimizerConfig, steps: int, first: np.ndarray) -> Callable[..., Any]:
        """A function that keeps the optimizer's state, and gives the next weights and the rate that it used."""
        init, update = self._optimizer(_without_rate(settings))
        state, counts = init(first), jnp.arange(steps)
        rates = np.asarray(learning_rate(settings, counts, counts, steps)).tolist()
        is_plain = settings.name == "sgd" and not settings.momentum

        def step(weights: np.ndarray, mean: np.ndarray, variance: float, done: int) -> tuple[np.ndarray, float]:
            nonlocal state
            change, state = (-mean, state) if is_plain else update(weights, state, mean, np.float32(variance))
            return weights + rates[done] * np.asarray(change), rates[done]

        return step


class _Silo:
    """Its units are sequences, it has one phase, and any SGD of its own is plain."""

    def __init__(self, simulator: Simulator, config: SiloConfig, shared: SharedNoise | None, first: np.ndarray) -> None:
        run, self._steps = trainer.planned(config, None)
        self._simulator, self._text = simulator, read(run.data.train)
        self.mechanism = mechanism = _plan(run.privacy, len(self._text.tokens), shared=shared)
        self._scheme, self._secret = schemes.of(mechanism), Secret.from_debug_seed(run.debug.seed)
        self._step = simulator.stepper(run.optimizer, mechanism.steps, first)

        (phase,) = mechanism.phases
        self._batch_size, deviation = phase.batch_size, phase.noise_multiplier / phase.batch_size
        left = band_choice.noise_left(mechanism.strategy, mechanism.steps)
        self.lasting_variance = (deviation * left) ** 2 / self._steps
        strategy = np.tril(linalg.toeplitz(np.pad(mechanism.strategy, (0, mechanism.steps - mechanism.bands))))
        # How much of each step's fresh noise is in each step's mean gradient.
        self._mixing = (deviation * mechanism.clip_norm * linalg.inv(strategy)).astype(np.float32)
        fresh = [simulator.normals(self._secret.noise_key(draw)) for draw in range(mechanism.steps)]
        self._noises = self._mixing @ np.array(fresh)

    def make_round(self, done: int, start: np.ndarray) -> tuple[np.ndarray, float, fednova.Work]:
        """Its direction, the variance of that direction's noise, and the work behind it."""
        draws, weights, rates = range(done * self._steps, (done + 1) * self._steps), start, []
        for draw in draws:
            total = self._simulator.clipped_sum(weights, self._text, self._scheme.sample(self._secret, draw))
            mean = total / self._batch_size + self._noises[draw]
            weights, rate = self._step(weights, mean, self._mixing[draw] @ self._mixing[draw], draw)
            rates.append(rate)
        work, echoes = fednova.work(rates), np.divide(rates, sum(rates)) @ self._mixing[draws]
        return (start - weights) / work.total, float(echoes @ echoes), work


@functools.cache
def read(folder: str, limit: int | None = None) -> Example:
    """All of a prepared folder, or so many evenly spaced sequences."""
    data = Sequences(folder)
    count = min(limit or len(data), len(data))
    return data.read(np.arange(count) * len(data) // count)


def _flat(arrays: Any) -> jax.Array:
    return ravel_pytree(arrays)[0]


def _without_rate(settings: OptimizerConfig) -> OptimizerConfig:
    """Arms that differ only in their rates share their compiled functions."""
    return dataclasses.replace(settings, learning_rate=1.0)
