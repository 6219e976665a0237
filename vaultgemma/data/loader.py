"""Sampled indices into microbatches on the devices, read ahead by Grain."""

from collections.abc import Generator
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from vaultgemma import sharding
from vaultgemma.data.sequences import Sequences
from vaultgemma.privacy import sampling
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.randomness import Secret


def batches(
    sequences: Sequences, mechanism: Mechanism, secret: Secret, *, start: int, microbatch_size: int, mesh: Mesh
) -> Generator[tuple[int, Batch], None, None]:
    """Each draw from `start` to the end of the budget, with its number.

    Guarantee: a batch holds each sampled unit once, and padding. Microbatch size and mesh change only the padding.
    Reading ahead spends and skips nothing, because a batch depends on its draw number alone.
    """
    if len(sequences) != mechanism.dataset_size:
        raise ValueError(f"The mechanism is for {mechanism.dataset_size} units, and the data has {len(sequences)}.")
    microbatches, rows = sharding.batch_shape(mechanism.max_batch_size, microbatch_size, mesh)
    placement = NamedSharding(mesh, sharding.BATCH)

    def load(draw: int) -> tuple[int, Batch]:
        # One draw for all devices: sampling on each would multiply the batch, and need a cap on each.
        indices = sampling.padded(sampling.sample(mechanism, secret, draw), microbatches * rows).reshape(-1, rows)

        def read(part: Any) -> np.ndarray:
            return sequences.read(indices[part[:2]])

        tokens = jax.make_array_from_callback((*indices.shape, sequences.sequence_length), placement, read)
        return draw, Batch(tokens, jax.device_put(indices != sampling.NO_UNIT, placement))

    draws = grain.MapDataset.range(start, mechanism.steps).map(load)
    # Grain's default buffer would hold 500 batches.
    iterator = iter(draws.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))
    try:
        yield from iterator
    finally:
        iterator.close()
