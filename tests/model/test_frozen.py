"""A frozen head that skips unscored tokens, against the head that computes them all."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests import small
from vaultgemma.model import frozen, loss
from vaultgemma.train import shapes

_ROWS, _TOKENS, _WIDTH, _WORDS = 4, 7, 5, 11


@functools.partial(jax.jit, static_argnums=0)
def _by_row(at_once, x, table, targets, is_scored):
    of_tokens = functools.partial(loss.cross_entropy, max_logits=2**20, z_loss=0.1, cap=3.0)

    def weighted(x, targets, is_scored):
        if at_once:
            losses = frozen.scored_losses(of_tokens, x, table, targets, is_scored, at_once)
        else:
            losses = of_tokens(x, table, targets) * is_scored
        return losses @ np.arange(1.0, _TOKENS + 1)

    return jax.vmap(jax.value_and_grad(weighted))(x, targets, is_scored)


def _inputs():
    rng = np.random.default_rng(0)
    is_scored = rng.random((_ROWS, _TOKENS)) < np.array([[0.5], [0], [1], [0.5]])
    x, table = rng.normal(size=(_ROWS, _TOKENS, _WIDTH)), rng.normal(size=(_WORDS, _WIDTH))
    return x, table, rng.integers(_WORDS, size=is_scored.shape), is_scored


@pytest.mark.parametrize("at_once", [3, 64])
def test_losses_and_gradients_are_those_of_the_whole_head(at_once):
    for found, expected in zip(_by_row(at_once, *_inputs()), _by_row(0, *_inputs()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_rows_that_share_a_pass_do_not_touch_each_other():
    x, table, targets, is_scored = _inputs()
    before = _by_row(3, x, table, targets, is_scored)
    x[0], is_scored[0] = np.nan, True
    for found, expected in zip(_by_row(3, x, table, targets, is_scored), before, strict=True):
        assert np.isnan(found[0]).all()
        np.testing.assert_array_equal(found[1:], expected[1:])


@pytest.mark.parametrize(("rank", "steady", "skips"), [(2, False, True), (2, True, False), (0, False, False)])
def test_only_a_frozen_head_in_a_step_that_is_not_steady_skips_tokens(rank, steady, skips):
    model = dataclasses.replace(small.MODEL, lora_rank=rank)
    of_unit = shapes.unit_loss(model, small.mesh(1), steady=steady)
    assert ("while" in str(jax.make_jaxpr(of_unit)(small.weights(model), small.examples(small.rows(1))))) == skips
