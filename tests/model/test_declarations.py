"""What reads a weight's declaration is right for each role, such as that of a bias."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests import small
from vaultgemma.model import decoder, lora
from vaultgemma.privacy.options.bookkeeping import Factors
from vaultgemma.runtime import sharding
from vaultgemma.runtime.declarations import Declaration
from vaultgemma.train import clipping
from vaultgemma.train.optimizer import OptimizerConfig, make_optimizer

BIAS, MATRIX = "blocks.attention.query.bias", "blocks.attention.query.kernel"


@pytest.fixture
def model():
    return dataclasses.replace(small.MODEL, attention_bias=True)


def specs(model, **options):
    placements = sharding.shardings(
        decoder.weight_shapes(model), decoder.declarations(model), small.mesh((1, 2, 2)), **options
    )
    return {name: placement.spec for name, placement in placements.items()}


def test_the_partition_specs_of_every_weight():
    model = dataclasses.replace(small.MODEL, lora_rank=2, tied_embeddings=False)
    expected = dict.fromkeys(decoder.weight_shapes(model), P())
    for name in ("embedding", "head"):
        expected[f"{name}.table"] = P(("model", "fsdp"), None)
    for name in ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"):
        expected[f"blocks.{name}.kernel"] = P(None, "fsdp", "model")
    for name in ("attention.output", "mlp.down"):
        expected[f"blocks.{name}.kernel"] = P(None, ("model", "fsdp"), None)
    assert specs(model) == expected
    assert specs(model, gathered=True)[MATRIX] == P(None, None, "model")


def test_a_bias_is_split_like_the_outputs_of_its_matrix(model):
    assert decoder.declarations(model)[BIAS] == Declaration("bias", ("layers", "heads"))
    assert specs(model)[BIAS] == specs(model, gathered=True)[BIAS] == P(None, "model")
    assert specs(model)["blocks.attention.output.bias"] == P()


def test_a_bias_has_no_decay_and_muon_leaves_it_to_adam(model):
    weights = {name: small.weights(model)[name] for name in (BIAS, MATRIX)}
    optimizer = make_optimizer(OptimizerConfig(name="muon", weight_decay=0.5), decoder.declarations(model))
    update, state = jax.jit(optimizer.update), optimizer.init(weights)
    decay, _ = update(jax.tree.map(np.zeros_like, weights), state, weights)
    assert not decay[BIAS].any()
    np.testing.assert_allclose(decay[MATRIX], -0.5 * weights[MATRIX])
    steps, _ = update(weights, state, weights)
    assert np.abs(steps[BIAS]).std() < 0.01  # Adam's first step has one size everywhere.


def test_lora_freezes_a_bias(model):
    adapted = dataclasses.replace(model, lora_rank=2)
    trained, frozen = lora.split(adapted, decoder.weight_shapes(adapted))
    assert BIAS in frozen and len(trained) == 2 * 7


def test_biases_and_untied_tables_count_in_the_norm(model):
    model = dataclasses.replace(model, tied_embeddings=False)
    weights, tokens = small.weights(model), small.rows(3)
    slots = clipping.slots(model, "bookkeeping", "cpu", True, model.sequence_length, weights)
    assert isinstance(slots[MATRIX], Factors) and slots[BIAS] is weights[BIAS]

    total = jax.jit(lambda *inputs: small.clipped_sum(model, "bookkeeping", small.mesh((1, 2, 2)), 0.01, *inputs))
    found, expected = total(weights, small.batch(tokens, 4)), small.one_at_a_time(tokens, 0.01, model)
    assert found[BIAS].any() and small.distance(found, expected) < 1e-5 * np.linalg.norm(expected)


def test_a_bias_is_no_matmul(model):
    assert decoder.operations_per_token(model) == decoder.operations_per_token(small.MODEL)
