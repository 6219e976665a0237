"""The server's step: a single run's optimizer on the silos' mean gradient, or without one their averaged update."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vaultgemma.federated import fednova
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.shared_model import SharedModel
from vaultgemma.train.optimizer import OptimizerConfig, averaged, learning_rate, make_optimizer
from vaultgemma.train.saving import by_name


class Averaging:
    """The silos have the optimizers, and the server at most some momentum."""

    def __init__(self, config: FederationConfig, model: SharedModel) -> None:
        self._config, self._weights = config, model.weights
        self.restore({})

    def step(self, done: int, gradient: np.ndarray, _noise_variance: float) -> None:
        fednova.server_step(self._config, done, self._weights, self._velocity, gradient)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"velocity": self._velocity} if self._velocity.any() else {}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        # Unlike zeros_like, this takes no memory until it is used.
        self._velocity = arrays.get("velocity", np.zeros(self._weights.shape, self._weights.dtype))


class Optimizing:
    """federation.optimizer, for which a round is a step."""

    def __init__(self, settings: OptimizerConfig, rounds: int, model: SharedModel) -> None:
        self._settings, self._model = settings, model
        transformation = make_optimizer(settings, model.declarations)

        def step(weights: Any, state: Any, gradient: Any, variance: jax.Array, done: jax.Array) -> tuple[Any, Any]:
            updates, state = transformation.update(gradient, state, weights, noise_variance=variance)
            rate = learning_rate(settings, done, done, rounds)
            return jax.tree.map(lambda weight, update: weight + rate * update, weights, updates), state

        self._step = jax.jit(step, donate_argnames="state")
        self._averaged = jax.jit(averaged, static_argnums=0)
        self._state = jax.jit(transformation.init)(model.shared.named(model.weights))
        self._names = list(by_name({"optimizer": self._state}))

    def step(self, done: int, gradient: np.ndarray, noise_variance: float) -> None:
        """Update the model in place, after `done` earlier rounds."""
        model = self._model
        weights, parts = model.shared.named(model.weights), model.shared.named(gradient.astype("<f4", copy=False))
        stepped = self._step(weights, self._state, parts, np.float32(noise_variance), np.int32(done))
        # The step may be reading the very memory that is written below.
        new, self._state = jax.block_until_ready(stepped)
        for name, view in weights.items():
            view[...] = new[name]
        if model.average is not None:
            model.average[:] = self._averaged(self._settings, model.average, model.weights, np.int32(done))

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = dict(zip(self._names, map(np.asarray, jax.tree.leaves(self._state)), strict=True))
        return arrays if self._model.average is None else arrays | {"average": self._model.average}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Call once the model has its saved weights. A resume may turn on the average and the subtraction of noise."""
        leaves = [arrays.get(name, fresh) for name, fresh in by_name({"optimizer": self._state}).items()]
        self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        if self._model.average is not None:
            self._model.average[:] = arrays.get("average", self._model.weights)


def of(config: FederationConfig, model: SharedModel) -> Averaging | Optimizing:
    settings = config.optimizer_settings()
    return Averaging(config, model) if settings is None else Optimizing(settings, config.rounds, model)
