"""Sampled indices into microbatches on the devices, read ahead by Grain."""

from collections.abc import Generator

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from vaultgemma.data.example import Example
from vaultgemma.data.sequences import Sequences
from vaultgemma.privacy import sampling
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import groups
from vaultgemma.privacy.randomness import Secret
from vaultgemma.runtime import sharding


def batches(
    data: Sequences,
    mechanism: Mechanism,
    secret: Secret,
    *,
    start: int,
    microbatch_size: int,
    mesh: Mesh,
    sequences_per_unit: int = 1,
    repeatable: bool = False,
    steady: bool = False,
) -> Generator[tuple[int, Batch], None, None]:
    """Each draw from `start` to the end of the budget, with its number. A host reads only its own devices' rows.

    With `repeatable`, for a debug seed, the groups of banded noise are public, and the same for any copy of the text.
    With `steady`, as much is read for padding as for a unit.

    Guarantee: a batch holds each sampled unit once, in one row, and padding. Microbatch size, mesh and hosts change
    only the padding. Reading ahead spends and skips nothing, because a batch depends on its draw number alone.
    """
    if data.units != mechanism.dataset_size:
        raise ValueError(f"The mechanism is for {mechanism.dataset_size} units, and the data has {data.units}.")
    shape = sharding.batch_shape(mechanism.max_batch_size, microbatch_size, mesh)
    placement, order = NamedSharding(mesh, sharding.BATCH), sharding.lanes_by_host(mesh)
    own = sharding.own_rows(shape[1], mesh)

    key = groups.PUBLIC_KEY if repeatable else data.group_key or groups.PUBLIC_KEY
    shuffle = groups.Shuffle(key, data.units) if mechanism.bands > 1 else None

    def on_devices(local: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(placement, local, (*shape, *local.shape[2:]))

    def load(draw: int) -> tuple[int, Batch]:
        units = draw_units(mechanism, secret, draw, shape, order, shuffle)[:, own]
        examples = read_units(data, units, sequences_per_unit, secret, draw, steady)
        return draw, Batch(examples.map(on_devices), on_devices(units != sampling.NO_UNIT))

    draws = grain.MapDataset.range(start, mechanism.steps).map(load)
    # Grain's default buffer would hold 500 batches.
    iterator = iter(draws.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))
    try:
        yield from iterator
    finally:
        iterator.close()


def draw_units(
    mechanism: Mechanism,
    secret: Secret,
    draw: int,
    shape: tuple[int, int],
    order: np.ndarray,
    shuffle: groups.Shuffle | None = None,
) -> np.ndarray:
    """The unit in each row of each microbatch. Lanes that are neighbours in `order` get neighbouring units.

    A host therefore reads about the same few shards at every step, and can keep them open.
    """
    microbatches, rows = shape
    # One draw for all devices: sampling on each would multiply the batch, and need a cap on each.
    sampled = sampling.sample(mechanism, secret, draw)
    shares = sampling.dealt(
        shuffle.units_at(sampled) if shuffle else sampled, len(order), microbatches * rows // len(order)
    )
    return shares[np.argsort(order)].reshape(len(order), microbatches, -1).swapaxes(0, 1).reshape(shape)


def read_units(
    data: Sequences, units: np.ndarray, most: int, secret: Secret, draw: int, steady: bool = False
) -> Example:
    """Examples of shape [*units.shape, most, sequence_length]. Guarantee: a unit's row holds no other unit's tokens."""
    flat, stand_ins = units.ravel(), np.random.default_rng()
    indices, is_real = np.full((units.size, most), -1), flat != sampling.NO_UNIT
    looked_up = np.where(is_real, flat, stand_ins.integers(data.units, size=len(flat)))
    rows = np.flatnonzero(is_real | steady)
    for row, owned in zip(rows, data.spans(looked_up[rows]), strict=True):
        chosen = sampling.choose(owned, most, secret, draw, int(looked_up[row]))
        indices[row, : len(chosen)] = chosen
    indices[~is_real] = -1
    if not steady:
        return data.read(indices.reshape(*units.shape, most))
    read = data.read(np.where(indices >= 0, indices, stand_ins.integers(len(data), size=indices.shape)))
    return read.map(lambda part: (part * (indices[..., None] >= 0)).reshape(*units.shape, most, -1))
