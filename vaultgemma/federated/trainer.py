"""A round's local steps on the one training loop. The leader's calls take the silo's other hosts along."""

import functools
import threading
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from vaultgemma import hosts
from vaultgemma.federated.layout import Layout
from vaultgemma.model import decoder
from vaultgemma.train import optimizer
from vaultgemma.train.loop import Job

_TICK_SECONDS = 2


class Trainer:
    def __init__(self, job: Job, layout: Layout, stop: threading.Event) -> None:
        self._job, self._layout, self._stop = job, layout, stop
        placements = jax.tree.map(lambda array: array.sharding, job.state.optimizer)
        restart = functools.partial(
            optimizer.for_new_round, job.config.optimizer, decoder.declarations(job.config.model)
        )
        self._for_new_round = jax.jit(restart, donate_argnums=0, out_shardings=placements)
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        if hosts.is_leader() and jax.process_count() > 1:
            self._ticker.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._ended.set()
        if self._ticker.is_alive():
            self._ticker.join()
            if error is None:  # Otherwise the others may be anywhere, and the job ends as it does for a lost host.
                self._order({"end": True})

    def train(self, start: np.ndarray | None, steps: int) -> np.ndarray:
        """The shared weights after so many steps from `start`, or without one from where they are.

        Guarantee: every draw behind them is charged, and their checkpoint is whole.
        """
        with self._lock:
            self._order({"steps": steps, "restarts": start is not None})
            return self._train(start, steps)

    def follow(self) -> None:
        while "end" not in (order := self._order({})):
            if order:
                self._train(np.empty(self._layout.size, "<f4") if order["restarts"] else None, order["steps"])

    def _order(self, order: dict[str, Any]) -> dict[str, Any]:
        if hosts.anyone(self._stop.is_set()):
            self._stop.set()
        return hosts.on_leader(lambda: order)

    def _tick(self) -> None:
        """Between rounds the other hosts wait in a collective, which would time out."""
        try:
            while not self._ended.wait(_TICK_SECONDS):
                with self._lock:
                    self._order({})
        except BaseException:
            self._stop.set()
            raise

    def _train(self, start: np.ndarray | None, steps: int) -> np.ndarray:
        job = self._job
        if start is not None:
            state, given = job.state, self._layout.named(start)
            weights = state.weights | {name: _like(state.weights[name], part) for name, part in given.items()}
            restarted = self._for_new_round(state.optimizer, weights)
            job.state = state._replace(weights=weights, optimizer=restarted)
        job.advance(steps)
        job.releases.settle()
        return self._layout.flat({name: _whole(job.state.weights[name]) for name in self._layout.shapes})


def _like(array: jax.Array, values: np.ndarray) -> jax.Array:
    """The leader's values. They are copied, since a CPU device may use the memory that it is given."""
    values = hosts.from_leader(values)
    return jax.make_array_from_callback(array.shape, array.sharding, lambda part: values[part].copy())


def _whole(array: jax.Array) -> Any:
    return array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
