"""model.init=local: where attention looks at first, what else changes, and what starting weights do to it."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests import small
from vaultgemma.errors import InputError
from vaultgemma.model import decoder, layers
from vaultgemma.train import origin

LOCAL = dataclasses.replace(small.MODEL, init="local", attention_bias=True, tied_embeddings=False)


@functools.cache
def first_weights(model):
    return jax.device_get(jax.jit(decoder.init_weights, static_argnums=(0, 1))(model, 0))


@pytest.mark.parametrize(
    ("changes", "length"),
    [({"head_size": 16}, 32), ({"head_size": 128, "family": "llama", "rope_theta": 5e5, "rope_factor": 8.0}, 1024)],
    ids=["short", "long"],
)
def test_every_head_of_the_first_layer_attends_to_the_token_before(changes, length):
    model = dataclasses.replace(LOCAL, **changes)
    weights, speeds = first_weights(model), layers.rotation_speeds(model, model.rope_theta)
    x = np.random.default_rng(0).normal(size=(length, model.width))

    def rotated(name):
        y = x @ weights[f"blocks.attention.{name}.kernel"][0] + weights[f"blocks.attention.{name}.bias"][0]
        return np.asarray(jax.jit(layers.rotate)(y.reshape(length, -1, model.head_size), np.arange(length), speeds))

    keys = rotated("key").repeat(model.heads // model.kv_heads, axis=1)
    scores = np.einsum("the,she->hts", rotated("query"), keys, optimize=True) / model.head_size**0.5
    chosen = np.where(np.tri(length, dtype=bool), scores, -np.inf).argmax(-1)
    assert (chosen[:, 1:] == np.arange(length - 1)).mean(1).min() > 0.9


def test_only_the_first_layers_biases_and_the_head_differ_from_a_plain_start():
    model = dataclasses.replace(LOCAL, head_size=16)
    local, plain = first_weights(model), first_weights(dataclasses.replace(model, init="plain"))
    differing = {name for name in plain if not np.array_equal(local[name], plain[name])}
    assert differing == {"blocks.attention.query.bias", "blocks.attention.key.bias", "head.table"}
    assert not local["head.table"].any()
    assert not local["blocks.attention.query.bias"][1:].any() and not local["blocks.attention.key.bias"][1:].any()


def test_it_needs_the_biases():
    with pytest.raises(InputError, match=r"Set model\.attention_bias=true"):
        dataclasses.replace(LOCAL, attention_bias=False)


def test_starting_weights_keep_their_architecture_and_the_run_says_so():
    used = LOCAL.resolved(**small.MODEL.inherited())
    assert (used.attention_bias, used.tied_embeddings, used.init) == (False, True, "plain")
    (note,) = origin.overruled(LOCAL, used)
    assert "model.attention_bias is False and not True" in note and "model.init is plain and not local" in note
    assert not origin.overruled(small.MODEL, small.MODEL.resolved(**LOCAL.inherited()))
