"""All that one start of a run keeps secret: its key, its samples and its noise history, around the compiled step."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import RunError
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.randomness import Secret
from vaultgemma.train import inputs, memory
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import Loss, State, Stepped, abstract_history, zeros

_log = logging.getLogger(__name__)


class Stepper:
    """Makes the draws from `start` on, in order. Guarantee: it hands out neither a key nor the noise history."""

    def __init__(
        self,
        config: RunConfig,
        mechanism: Mechanism,
        data: Sequences,
        mesh: Mesh,
        loss: Loss | None,
        start: int,
        *,
        steady: bool = False,
    ) -> None:
        """With `steady`, every step reads and computes a full batch, for a run whose times others can see."""
        secret = Secret() if config.debug.seed is None else Secret.from_debug_seed(config.debug.seed)
        secret.share(hosts.from_leader)
        row = inputs.row_shape(config.data, data)
        room = hosts.on_leader(lambda: memory.available(mesh))  # Or hosts could choose different microbatch sizes.
        _log.info("Compiling the step.")
        size, self._step = memory.fit_run(config, mechanism, row, mesh, room, loss, steady)
        _log.info("Microbatches of %d need %.3g GiB on each device.", size, memory.peak(self._step) / 2**30)
        self._secret, self._history = secret, zeros(abstract_history(config.model, mechanism, mesh))
        self._batch_shapes = memory.abstract_batch(mechanism.max_batch_size, row, size, mesh)
        self._to_replay = start if config.debug.seed is not None and mechanism.bands > 1 else 0
        self._batches = loader.batches(
            data,
            mechanism,
            secret,
            start=start,
            microbatch_size=size,
            mesh=mesh,
            sequences_per_unit=row[0],
            repeatable=config.debug.seed is not None,
            steady=steady,
        )

    def step(self, state: State, draw: int) -> Stepped:
        """Make the next draw, which must be this one. It consumes the state."""
        if self._to_replay:
            self._replay(jax.tree.map(jnp.copy, state))
        sampled, batch = next(self._batches)
        if sampled != draw:
            raise RunError("A step failed, and its draw cannot be made again. Open the run again to resume.")
        return self._make(state, batch, draw)

    def close(self) -> None:
        self._batches.close()

    def _make(self, state: State, batch: Any, draw: int) -> Stepped:
        stepped = self._step(state, batch, self._secret.noise_key(draw), np.int32(draw), self._history)
        self._history = jax.block_until_ready(stepped).history
        return stepped._replace(history=None)

    def _replay(self, scratch: State) -> None:
        """A debug seed promises the weights of a run that never stopped, so its history is drawn again."""
        _log.info("Drawing the noise of %d steps again from debug.seed.", self._to_replay)
        empty = zeros(self._batch_shapes)
        for draw in range(self._to_replay):
            scratch = self._make(scratch, empty, draw).state
        self._to_replay = 0
