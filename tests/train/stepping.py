"""One whole step from the small weights, compiled once for each setting."""

import functools

import jax
import numpy as np

from tests import small
from tests.small import MODEL
from vaultgemma.model import decoder
from vaultgemma.privacy import gradient
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.state import init_state
from vaultgemma.train.step import make_step

PLAIN = OptimizerConfig(name="sgd", learning_rate=1, momentum=0, decay="none")
SECRET = Secret.from_debug_seed(0)


@functools.cache
def step_and_start(plan, devices, optimizer, model, _rounding):
    mesh = small.mesh(devices)
    state = init_state(model, optimizer, mesh, 0)._replace(weights=small.weights(model))
    return (
        make_step(model, optimizer, plan, mesh),
        jax.device_get(state),
        sharding.shardings(state, decoder.declarations(model), mesh),
    )


def take_step(plan, batch, devices=1, optimizer=PLAIN, model=MODEL, draw=0):
    step, state, placements = step_and_start(plan, devices, optimizer, model, gradient._on_grid)
    return step(jax.device_put(state, placements), batch, SECRET.noise_key(draw), np.int32(draw))
