"""What `eval` and `train` need for a private score: its mechanism, and each unit's loss before any noise."""

import math

import numpy as np
from jax.sharding import Mesh

from vaultgemma.data import public
from vaultgemma.data.sequences import NO_SEQUENCE, Sequences
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import calibration
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.runtime import sharding
from vaultgemma.train import heldout

_WORSE_THAN_GUESSING = 1.5
_GOLDEN = (math.sqrt(5) - 1) / 2  # The fractions of its multiples are spread evenly.


def mechanism_for(data: Sequences, epsilon: float, delta: float | None = None) -> Mechanism:
    """One draw that takes every unit. Guarantee: of the data, it reads only the padded number of units."""
    units = data.units
    if epsilon <= (cost := max((padding.epsilon for padding in data.paddings), default=0)):
        raise InputError(
            f"The blank {data.unit}s of {data.folder} cost ε = {cost:g}, which leaves nothing of {epsilon:g} for a "
            "score. Ask for more."
        )
    asked = PrivacyConfig(batch_size=units, max_batch_size=units, steps=1, epsilon=epsilon, delta=delta, bands=1)
    if asked.delta_for(units, data.paddings) > 10 / units:  # The default is fixed where that number is random.
        raise InputError(
            f"δ is over 10/N for the {units:,} {data.unit}s of {data.folder}. Give `eval` a lower --delta, or "
            "prepare the folder with --declared-units, whose default δ follows the bound."
        )
    return calibration.plan(asked, units, data.unit, data.paddings)


def check_private(data: Sequences) -> None:
    public.check_still_declared(data)
    if data.not_private:
        raise InputError(f"No score on {data.folder} can be private. {data.not_private[0]} Prepare it again.")


def max_loss(data: Sequences) -> float:
    """The most that a unit's loss counts as."""
    return _WORSE_THAN_GUESSING * math.log(data.tokenizer.vocab_size)


def unit_losses(
    config: ModelConfig,
    weights: decoder.Weights,
    data: Sequences,
    mesh: Mesh,
    *,
    microbatch_size: int,
    most: int | None = None,
    steady: bool = False,
) -> np.ndarray:
    """Nats per scored token, for each unit that has any. They are as private as the text.

    Args:
        most: Of a unit with more sequences, so many evenly spaced ones are scored.
        steady: Do the work of `most` sequences for every unit, so that the time taken shows nothing.

    Guarantee: a unit's loss reads no other unit, and whether it has one does not depend on the model.
    """
    chosen = [_spaced(owned, most) for owned in data.spans(np.arange(data.units))]
    owners = np.repeat(np.arange(data.units), [len(own) for own in chosen])
    rows = data.units * (most or 1) if steady else len(owners)
    indices = np.full(sharding.batch_shape(max(rows, 1), microbatch_size, mesh), NO_SEQUENCE)
    if steady:
        indices.flat[:] = data.decoys("sequences", indices.size)
    indices.flat[: len(owners)] = np.concatenate(chosen)
    by_row = heldout.by_sequence(config, weights, mesh, indices, data.read)[:, : len(owners)]
    nats, tokens = (np.bincount(owners, values, data.units) for values in by_row)
    return nats[tokens > 0] / tokens[tokens > 0]


def _spaced(owned: range, most: int | None) -> np.ndarray:
    """Guarantee: which of its sequences are chosen follows from the unit's own length alone."""
    count = min(most or len(owned), len(owned))
    offset = int(len(owned) * (len(owned) * _GOLDEN % 1))  # Or first sequences, which are unlike the rest, would lead.
    return owned.start + (np.arange(count) * len(owned) + offset) // max(count, 1)
