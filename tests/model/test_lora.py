import dataclasses

import jax
import numpy as np
import pytest

from tests import small
from vaultgemma.model import decoder, lora

ADAPTED = dataclasses.replace(small.MODEL, lora_rank=3, lora_alpha=2.0)
LLAMA = dataclasses.replace(small.MODEL, family="llama", tied_embeddings=False)


@pytest.mark.parametrize(
    ("model", "method", "devices"),
    [
        pytest.param(ADAPTED, "vmap", (2, 2, 2), marks=pytest.mark.slow),
        (dataclasses.replace(ADAPTED, scan_layers=False), "bookkeeping", 2),
        (LLAMA, "bookkeeping", 1),
    ],
)
def test_the_norm_and_the_sum_are_those_of_the_trained_weights_alone(model, method, devices):
    tokens, (trained, frozen) = small.rows(7), lora.split(model, small.weights(model))
    tokens[2, :4] = -2 - tokens[2, :4]  # A prompt.
    grads = [small.flat(lora.split(model, small.gradient_of(model)(trained | frozen, row))[0]) for row in tokens]
    expected = sum(grad * 0.01 / np.linalg.norm(grad) for grad in grads)

    def total(trained, batch, frozen):
        return small.clipped_sum(model, method, small.mesh(devices), 0.01, trained, batch, frozen)

    found = jax.jit(total)(trained, small.batch(tokens, 4), frozen)
    assert found.keys() == trained.keys()
    assert small.distance(found, expected) < 1e-5 * np.linalg.norm(expected)


def test_merged_weights_give_the_same_losses_and_a_prompt_is_read_but_not_scored():
    losses, row = jax.jit(decoder.token_losses, static_argnums=0), small.rows(3)[2]
    expected = np.array(losses(ADAPTED, small.weights(ADAPTED), small.examples(row)))
    merged = lora.merged(ADAPTED, small.weights(ADAPTED))
    np.testing.assert_allclose(losses(small.MODEL, merged, small.examples(row)), expected, atol=2e-5)
    row[:5], expected[:5] = -2 - row[:5], 0
    np.testing.assert_allclose(losses(small.MODEL, merged, small.examples(row)), expected, atol=2e-5)
