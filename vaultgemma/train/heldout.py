"""Losses without noise: on the held-out text, which is declared public, and of each sequence for a private score."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vaultgemma.data import example
from vaultgemma.data.example import Example
from vaultgemma.data.sequences import NO_SEQUENCE, Sequences
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.runtime import sharding, watchdog
from vaultgemma.train.mesh import for_mesh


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
    chosen = evenly_spaced(data, limit)
    indices = np.full(sharding.batch_shape(len(chosen), microbatch_size, mesh), NO_SEQUENCE)
    indices.flat[: len(chosen)] = chosen
    nats, tokens = by_sequence(config, weights, mesh, indices, data.read).sum(1)
    if not tokens:
        raise InputError(
            f"The sequences read from {data.folder} hold nothing but prompts. Evaluate on more of them "
            "(train.heldout_sequences), or prepare the data with a larger --seq-len."
        )
    return float(nats / tokens)


def random_loss(config: ModelConfig, weights: decoder.Weights, mesh: Mesh) -> float:
    """Nats per token of a fixed random sequence, which shows a broken model where there is no held-out text."""
    row = np.random.default_rng(0).integers(config.vocab_size, size=min(config.sequence_length, 64), dtype=np.int32)
    indices = np.zeros(sharding.batch_shape(1, 1, mesh), int)
    nats, tokens = by_sequence(config, weights, mesh, indices, lambda rows: example.from_tokens(row[None][rows])).sum(1)
    return float(nats / tokens)


def by_sequence(
    config: ModelConfig,
    weights: decoder.Weights,
    mesh: Mesh,
    indices: np.ndarray,
    read: Callable[[np.ndarray], Example],
) -> np.ndarray:
    """Each sequence's nats, and below them its scored tokens. Each row of `indices` is a microbatch for `read`."""
    placement = NamedSharding(mesh, P(sharding.ROWS))
    placements = sharding.shardings(weights, decoder.declarations(config), mesh, gathered=True)
    gathered = jax.device_put(decoder.for_compute(config, weights), placements)
    # GSPMD cannot split a fused attention kernel among the devices.
    config = for_mesh(dataclasses.replace(config, attention="plain"), mesh)

    own = sharding.own_rows(indices.shape[1], mesh)

    @watchdog.work()  # A sign of life, or a long evaluation would pass for a stuck host.
    def of_microbatch(microbatch: np.ndarray) -> np.ndarray:
        def on_devices(local: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(placement, local, (len(microbatch), local.shape[1]))

        rows = read(microbatch[own]).map(on_devices)
        return np.array(jax.device_get(_nats_and_tokens(config, mesh, gathered, rows)), float)

    return np.concatenate(list(map(of_microbatch, indices)), axis=1)


def evenly_spaced(data: Sequences, limit: int | None) -> np.ndarray:
    """The indices of the sequences that `heldout_loss` scores."""
    count = min(limit or len(data), len(data))
    return np.arange(count) * len(data) // count


def unigram_loss(data: Sequences) -> float:
    """Nats per token of the best model that ignores context, fitted on this very text."""
    text = data.read(np.arange(len(data)))
    _, counts = np.unique(text.tokens[text.loss_mask], return_counts=True)
    shares = counts / counts.sum()
    return float(-np.sum(shares * np.log(shares)))


@functools.partial(jax.jit, static_argnames=("config", "mesh"))
def _nats_and_tokens(
    config: ModelConfig, mesh: Mesh, weights: decoder.Weights, rows: Example
) -> tuple[jax.Array, jax.Array]:
    with decoder.full_precision(config):
        nats = jax.vmap(functools.partial(decoder.token_losses, config, weights))(rows).sum(1)
    return jax.lax.with_sharding_constraint((nats, rows.loss_mask.sum(1)), NamedSharding(mesh, P()))
