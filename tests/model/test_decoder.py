import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import special

from tests import small
from tests.model.written_out import slow_logits
from tests.small import MODEL, distance, flat
from vaultgemma import config
from vaultgemma.model import decoder
from vaultgemma.train.settings import RunConfig


@pytest.mark.parametrize(("name", "count"), [("vaultgemma_1b", 992_734_848), ("vaultgemma_1b_released", 1_038_741_120)])
def test_parameter_counts(name, count):
    assert decoder.count_parameters(config.load(RunConfig, name).model) == count


@functools.partial(jax.jit, static_argnums=0)
def logits(model, weights, tokens, cache=None, start=0):
    assembled = decoder.assemble(model, weights)
    hidden, cache = assembled(tokens, cache, start)
    return assembled.embedding.logits(hidden), cache


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_logits_and_loss_equal_the_architecture_written_out(kv_heads):
    model, tokens = dataclasses.replace(MODEL, kv_heads=kv_heads), small.rows(3)[2]
    weights, inputs = small.weights(model), np.array([model.bos_id, *tokens[:-1]])
    expected = slow_logits(model, weights, inputs)
    np.testing.assert_allclose(logits(model, weights, inputs)[0], expected, atol=2e-5)
    loss = -special.log_softmax(expected, axis=1)[np.arange(len(tokens)), tokens].mean()
    found = jax.jit(decoder.unit_loss, static_argnums=0)(model, weights, small.examples(tokens))
    assert found == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("scan_layers", [True, False])
def test_cached_decoding_equals_the_whole_sequence(scan_layers):
    model = dataclasses.replace(MODEL, scan_layers=scan_layers)
    tokens, cache, pieces = small.rows(3)[2], decoder.empty_caches(model, 1, 12, "float32"), []
    for start, end in [(0, 5), *((position, position + 1) for position in range(5, 12))]:
        piece, cache = logits(model, small.weights(), tokens[start:end], cache, start)
        pieces.append(piece)
    np.testing.assert_allclose(np.concatenate(pieces), logits(MODEL, small.weights(), tokens)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("setting", "tolerance"),
    [
        ({"remat": True}, 2e-6),
        ({"scan_layers": False}, 2e-6),
        ({"scan_layers": False, "remat": True}, 2e-6),
        ({"max_logits": 100}, 2e-6),
        ({"max_logits": 80}, 2e-6),  # Slices that do not divide the vocabulary.
        ({"dtype": "bfloat16"}, 0.1),
    ],
)
def test_speed_settings_keep_the_gradient(setting, tolerance):
    model, tokens = dataclasses.replace(MODEL, **setting), small.rows(3)[2]
    expected = small.gradient_of(MODEL)(small.weights(), tokens)
    actual = small.gradient_of(model)(decoder.for_compute(model, small.weights()), tokens)
    assert distance(actual, expected) < tolerance * np.linalg.norm(flat(expected))
    assert {str(grad.dtype) for grad in actual.values()} == {model.dtype}


def test_padding_changes_neither_loss_nor_gradient():
    both = jax.jit(jax.value_and_grad(functools.partial(decoder.unit_loss, MODEL)))
    document = small.rows(3)[2]
    padded = [small.examples(np.pad(document, (0, n - 12), constant_values=-1)) for n in (32, 128)]
    short, long = (both(small.weights(), example) for example in padded)
    assert distance(short, long) < 2e-6 * np.linalg.norm(flat(short))
    assert not flat(both(small.weights(), small.examples(np.full(32, -1)))).any()
