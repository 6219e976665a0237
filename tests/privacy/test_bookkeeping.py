"""Factors that are chosen to break the clip bound. These need only JAX, Flax and optax."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import flat
from vaultgemma.privacy import gradient
from vaultgemma.privacy.options import bookkeeping
from vaultgemma.privacy.options.bookkeeping import Factors

clip_and_sum = jax.jit(gradient.clip_and_sum)
both_precisions = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])


def added(left, right, clip_norm, dtype, *table):
    factors = Factors(jnp.asarray(left, dtype), jnp.asarray(right, dtype), *table)
    return flat(clip_and_sum(factors, np.ones(len(left), bool), clip_norm)[0])


@both_precisions
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(3, 8, 16), (1023, 16, 8), (63, 4096, 64)])
def test_the_bound_holds_when_tokens_nearly_cancel(dtype, tokens, inputs, outputs):
    """Triples g, h and -(g + h) on one input: large terms, whose roundings do not cancel as they do."""
    rng = np.random.default_rng(0)
    for gap, clip_norm, repeated in itertools.product((0, 1e-6, 1e-4, 1e-2, 0.3), (1e-6, 0.013, 0.7), (True, False)):
        triples = 1 if repeated else tokens // 3
        x = np.repeat(rng.normal(size=(triples, inputs)), 3, axis=0)
        g, h = rng.integers(-100, 100, (2, triples, outputs))
        grads = np.stack([g, h, -(g + h) * (1 + gap)], axis=1).reshape(-1, outputs)
        x, grads = (np.resize(factor, (1, tokens, factor.shape[1])) for factor in (x, grads))
        for left, right in ((x, grads), (grads, x)):
            assert np.linalg.norm(added(left, right, clip_norm, dtype)) <= clip_norm * (1 + 2e-5)


@both_precisions
def test_the_bound_holds_when_the_look_up_cancels_the_head(dtype):
    x, rows = np.random.default_rng(0).normal(size=(1, 8, 16)), np.arange(8.0, dtype=np.float32)[None]
    for gap in (0, 1e-6, 1e-3):
        table = (rows, jnp.asarray(-3 * (1 + gap) * x, dtype))
        assert np.linalg.norm(added(3 * np.eye(8, 40)[None], x, 1e-4, dtype, *table)) <= 1e-4 * (1 + 2e-5)


@both_precisions
def test_the_bound_holds_for_a_table_that_is_only_looked_up(dtype):
    g, h = np.random.default_rng(0).integers(-100, 100, (2, 16))
    no_tokens, one_row = (np.zeros((1, 0, 40)), np.zeros((1, 0, 16))), np.full((1, 3), 7, np.float32)
    for gap in (0, 1e-6, 1e-3, -3):
        row_grads = jnp.asarray(np.stack([g, h, -(g + h) * (1 + gap)])[None], dtype)
        norm = np.linalg.norm(added(*no_tokens, 1e-4, dtype, one_row, row_grads))
        assert norm <= 1e-4 * (1 + 2e-5)
    assert norm == pytest.approx(1e-4, rel=2e-5)


@both_precisions
def test_the_bound_holds_at_any_scale(dtype):
    left, right = np.random.default_rng(0).normal(size=(2, 1, 6, 8))
    for first, second in itertools.product(10.0 ** np.arange(-36, 37, 3), repeat=2):
        assert np.linalg.norm(added(left * first, right * second, 1e-8, dtype)) <= 1e-8 * (1 + 2e-5)


@both_precisions
def test_an_ordinary_gradient_is_clipped_exactly(dtype):
    left, right = (
        np.asarray(jnp.asarray(x, dtype), float) for x in np.random.default_rng(0).normal(size=(2, 1, 256, 64))
    )
    whole = (left[0].T @ right[0]).ravel()
    tolerance = 1e-6 if dtype == jnp.float32 else 1e-5
    assert np.linalg.norm(added(left, right, 1.0, dtype) - whole / np.linalg.norm(whole)) < tolerance


@both_precisions
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_in_any_factor_adds_exactly_zero(dtype, value):
    rng = np.random.default_rng(0)
    clean = [rng.normal(size=(2, 6, size)) for size in (20, 8, 8)]

    def total(left, right, row_grads):
        return added(left, right, 1.0, dtype, np.ones((2, 6), np.float32), jnp.asarray(row_grads, dtype))

    expected = total(*(factor * [[[1]], [[0]]] for factor in clean))
    for spoiled in range(3):
        factors = [factor.copy() for factor in clean]
        factors[spoiled][1, 2, 3] = value
        assert np.array_equal(total(*factors), expected)


@both_precisions
@pytest.mark.parametrize(("tokens", "inputs"), [(2, 1152), (64, 1152), (64, 512), (16, 256_000), (4, 4099)])
def test_the_bound_holds_when_rounding_drops_all_that_does_not_cancel(dtype, tokens, inputs):
    """Large entries cancel between tokens. The rest is too small to survive being added to them in a Gram entry."""
    signs = np.resize([1, -1], tokens)[None, :, None]
    for small, spacing in itertools.product((2**-12.6, 0.99 * 2**-12, 2**-10), (512, inputs)):
        left = np.full((1, tokens, inputs), small) * signs
        left[..., ::spacing] = 1
        assert np.linalg.norm(added(left, signs * np.full(4, 1e5), 1.0, dtype)) <= 1 + 2e-5


def test_gram_entries_are_summed_in_runs():
    row = np.full((2, 2**16), 0.99 * 2**-12, np.float32)
    row[:, 0] = 1
    exact = np.sum(row[0].astype(float) ** 2)
    assert np.abs(jax.jit(bookkeeping._gram)(row, row) - exact).max() < (512 + 128) * 2**-24


@pytest.mark.parametrize("rows", [[8, 0], [-1, 7], [-9, 0]])
def test_the_bound_holds_for_ids_outside_the_table(rows):
    left, right = np.zeros((1, 2, 8)), np.full((1, 2, 4), 100.0)
    left[0, 0, 7] = 1
    table = (np.array([rows], np.float32), -right.astype(np.float32))
    assert np.linalg.norm(added(left, right, 1.0, jnp.float32, *table)) <= 1 + 2e-5


@pytest.mark.parametrize("inputs", [3, 40, 4099])
def test_factors_multiply_out_alike_on_either_side_of_a_cpus_shortcuts(inputs):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 5, inputs)).astype(np.float32), rng.normal(size=(2, 5, 8)).astype(np.float32)
    expected = np.einsum("bti,bto->bio", left, right)
    np.testing.assert_allclose(bookkeeping.multiplied(bookkeeping.Passing(left, right)), expected, atol=1e-5)
    np.testing.assert_allclose(bookkeeping.plain_sum(bookkeeping.Factors(left, right)), expected.sum(0), atol=1e-5)
