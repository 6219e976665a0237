"""Losses on the held-out text, which is declared public."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma import sharding
from vaultgemma.data.sequences import Sequences
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig


def heldout_loss(
    config: ModelConfig,
    weights: decoder.Weights,
    data: Sequences,
    mesh: Mesh,
    *,
    microbatch_size: int,
    limit: int | None = None,
) -> float:
    """Nats per real token, over all the sequences or `limit` evenly spaced ones."""
    count = min(limit or len(data), len(data))
    indices = np.full(sharding.batch_shape(count, microbatch_size, mesh), -1)
    indices.flat[:count] = np.arange(count) * len(data) // count
    gathered = jax.device_put(decoder.for_compute(config, weights), NamedSharding(mesh, P()))
    nats, tokens = 0.0, 0
    for microbatch in indices:
        rows = data.read(microbatch)
        nats += float(_total_loss(config, gathered, jax.device_put(rows, NamedSharding(mesh, P(mesh.axis_names)))))
        tokens += int(np.sum(rows >= 0))
    return nats / tokens


def unigram_loss(data: Sequences) -> float:
    """Nats per token of the best model that ignores context, fitted on this very text."""
    tokens = data.read(np.arange(len(data)))
    _, counts = np.unique(tokens[tokens >= 0], return_counts=True)
    shares = counts / counts.sum()
    return float(-np.sum(shares * np.log(shares)))


@functools.partial(jax.jit, static_argnames="config")
def _total_loss(config: ModelConfig, weights: decoder.Weights, rows: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(decoder.token_losses, config, weights))(rows).sum()
