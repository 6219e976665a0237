"""A silo's config as a run's: its local steps, its budget and its seed. No text is read to settle them."""

import dataclasses
import hashlib
import logging
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from vaultgemma import hosts
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, SiloConfig
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.randomness import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import inputs, layout, memory
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.starting import Origin
from vaultgemma.train.step import abstract_history, init_state, stand_in_for, zeros

_log = logging.getLogger(__name__)
_SHARE_FOR_STEPS = 0.8  # The rest of a round is for saving and encoding.


def planned(config: SiloConfig, devices: Sequence[Any] | None) -> tuple[RunConfig, int]:
    """The run, and its steps in a round. Guarantee: silos with different names get different debug seeds."""
    own, seed = config.silo, config.debug.seed
    steps = _fitting_steps(config, devices) if own.local_steps == "auto" else own.local_steps
    if seed is not None:
        seed = int.from_bytes(hashlib.sha256(f"{seed} {own.name}".encode()).digest()[:7])
    privacy = dataclasses.replace(config.privacy, steps=config.privacy.steps or steps * (own.rounds or 0))
    sections = {field.name: getattr(config, field.name) for field in dataclasses.fields(RunConfig)}
    debug = dataclasses.replace(config.debug, seed=seed)
    return dataclasses.replace(RunConfig(**sections), privacy=privacy, debug=debug), steps


def _fitting_steps(config: SiloConfig, devices: Sequence[Any] | None) -> int:
    own, folder = config.silo, RunFolder(config.run.dir or "")
    if own.rounds and config.privacy.steps is None and not hosts.on_leader(folder.is_new):
        # The noise was calibrated for the first measurement.
        return -(-hosts.together(folder.open_ledger).plan.mechanism.steps // own.rounds)
    measured = step_seconds(config, folder, devices)
    seconds = hosts.on_leader(lambda: measured)
    steps = min(max(int(_SHARE_FOR_STEPS * (own.round_seconds or 0) / seconds), 1), MOST_LOCAL_STEPS)
    _log.info("A full batch takes %.3g s, so the silo %s makes %d steps in a round.", seconds, own.name, steps)
    return steps


def step_seconds(config: SiloConfig, folder: RunFolder, devices: Sequence[Any] | None) -> float:
    """Guarantee: timed on random tokens, with every row under the cap in use. A real batch's time tells its size."""
    data, heldout = hosts.together(lambda: inputs.open_data(config.data))
    start = hosts.together(lambda: Origin(config, folder, data, heldout).start)
    model = inputs.fit_model(config.model, data, start)
    privacy, row = config.privacy, inputs.row_shape(config.data, data)
    mesh = hosts.together(lambda: layout.fit_mesh(config.mesh, model, privacy.batch_size, devices))
    mechanism, room = stand_in_for(privacy, data.units), hosts.on_leader(lambda: memory.available(mesh))
    size, step = memory.fit_run(dataclasses.replace(config, model=model), mechanism, row, mesh, room)

    shape, placement = sharding.batch_shape(mechanism.max_batch_size, size, mesh), NamedSharding(mesh, sharding.BATCH)
    rows = (
        np.random.default_rng(0).integers(model.vocab_size, size=(*shape, *row), dtype=np.int32),
        np.ones(shape, bool),
    )
    batch = Batch(*(jax.make_array_from_callback(part.shape, placement, part.__getitem__) for part in rows))
    state, key, times = init_state(model, config.optimizer, mesh, 0), Secret.from_debug_seed(0).noise_key(0), []
    history = zeros(abstract_history(model, mechanism, mesh))
    for draw in range(4):
        began = time.perf_counter()
        state, history, *_ = jax.block_until_ready(step(state, batch, key, np.int32(draw), history))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])  # The first also loads the program.
