"""Units that are computed in the shapes of their text, against the same units in whole padded rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import small
from vaultgemma.privacy import gradient
from vaultgemma.privacy.options import by_size
from vaultgemma.privacy.options.by_size import Shape
from vaultgemma.privacy.options.terms import Curves
from vaultgemma.runtime.sharding import ROWS
from vaultgemma.train import baseline, shapes, step

MODEL = dataclasses.replace(small.MODEL, layers=1)
SHAPES = [Shape(5, 1, 4), Shape(3, 1, 12), Shape(2, 3, 12)]
# The tokens of each unit: a blank one, and some on each side of each shape's edge.
SIZES = [4, 36, 1, 5, 12, 0, 13, 3, 2, 4, 11, 25, 1, 4, 7, 2, 9]


def uneven(sizes, rows, capacity=32):
    """A batch in which every token of a unit's text is its number plus 2. Padding rows hold text too."""
    sizes = np.array([*sizes, *[3] * (capacity - len(sizes))])
    stored = np.where(np.arange(36) < sizes[:, None], np.arange(capacity)[:, None] + 2, -1)
    return stored.reshape(-1, rows, 3, 12).astype(np.int32)


def batch_of(stored, real):
    return gradient.Batch(small.examples(stored), np.arange(stored[..., 0, 0].size).reshape(stored.shape[:2]) < real)


@jax.jit
def arranged(batch):
    parts = by_size.arranged(*batch, SHAPES)
    return [(jax.vmap(part.examples_of)(jnp.arange(len(part.is_real))), part.is_real) for part in parts]


def placed(batch):
    """The number of the shape, the unit and its count of tokens, for each real row."""
    found = []
    for number, (examples, is_real) in enumerate(jax.device_get(arranged(batch))):
        found += [(number, row.max() - 2, np.count_nonzero(row)) for row in examples.tokens[is_real]]
    return found


def test_each_real_unit_is_in_one_shape_which_no_other_unit_changes():
    rng = np.random.default_rng(0)
    for real in (0, 1, 17, 31, 32):
        sizes = rng.choice([1, 4, 5, 12, 13, 36], 32)
        expected = [((size > 4) * 1 + (size > 12), unit, size) for unit, size in enumerate(sizes[:real])]
        assert sorted(placed(batch_of(uneven(sizes, 2), real))) == sorted(expected)


def test_text_after_a_gap_is_not_cut_off():
    stored = uneven([2, 2], 2)
    stored[0, 0, 0, 9], stored[0, 1, 2, 0] = 2, 3
    assert placed(batch_of(stored, 2)) == [(1, 0, 3), (2, 1, 3)]


@pytest.mark.parametrize(("steady", "computed"), [(False, 2 * 5 * 4 + 2 * 3 * 12 + 2 * 2 * 36), (True, 32 * 36)])
def test_work_follows_the_text_unless_the_step_is_steady(steady, computed):
    seen = []

    def loss(weight, example):
        jax.debug.callback(lambda tokens: seen.append(tokens.size), example.tokens)
        return weight * example.loss_mask.sum()

    sizes = tuple(by_size.Sized(shape, loss, lambda weights: weights) for shape in SHAPES)
    objective = gradient.Objective(loss, jnp.ones(()), None, small.mesh(1), ROWS, steady=steady, sizes=sizes)
    total, statistics = jax.jit(lambda batch: gradient.clipped_sums(objective, batch, 10))(
        batch_of(uneven(SIZES, 2), len(SIZES))
    )
    jax.effects_barrier()
    assert (total, statistics.examples) == (pytest.approx(np.minimum(SIZES, 10).sum()), len(SIZES))
    assert sum(seen) == computed


@pytest.mark.parametrize(
    ("method", "devices", "clip_norm"),
    [
        ("bookkeeping", (1, 2, 1), 0.01),
        pytest.param("vmap", (2, 1, 2), 0.01, marks=pytest.mark.slow),
        pytest.param("auto", (1, 1, 1), None, marks=pytest.mark.slow),
    ],
)
def test_the_sum_and_the_curves_equal_the_padded_ones(monkeypatch, method, devices, clip_norm):
    monkeypatch.setattr(shapes, "choose", lambda *_: SHAPES)
    mesh, clips = small.mesh(devices), clip_norm is not None
    stored = uneven(SIZES, 2 * devices[0] * devices[1])
    text = np.random.default_rng(0).integers(2, MODEL.vocab_size, size=stored.shape, dtype=np.int32)
    text[..., :2] = -2 - text[..., :2]  # A prompt is not scored, and is text all the same.
    batch = batch_of(np.where(stored < 0, -1, text), len(SIZES))

    def total(weights, batch, is_sized):
        objective = step.objective_of(MODEL, method, mesh, weights, {}, batch, clips=clips)
        if is_sized:
            objective = objective._replace(sizes=shapes.sizes_for(objective, MODEL, method, batch, clips=clips))
        if clips:
            by_lane, statistics = gradient.clipped_sums(objective, batch, clip_norm, Curves(share=0.5, max_loss=20))
        else:
            by_lane, statistics = baseline.plain_sums(objective, batch)
        return objective.add_lanes(by_lane), statistics

    padded, sized = (jax.jit(total, static_argnums=2)(small.weights(MODEL), batch, on) for on in (False, True))
    assert ("curves" in sized[0]) == clips
    for expected, found in zip(jax.tree.leaves(padded), jax.tree.leaves(sized), strict=True):
        assert small.distance(found, expected) <= 2e-6 * np.linalg.norm(small.flat(expected))
