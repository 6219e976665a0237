"""A third family, made of one record alone. Its layers differ in their window and in their RoPE base."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from scipy import special

from tests import small
from tests.huggingface.folders import edit_json, same_weights
from tests.model.written_out import slow_logits
from vaultgemma import config, runs
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.huggingface.exporting import export
from vaultgemma.model import attention, decoder, families
from vaultgemma.model.families import Family, Fixed, LayerAttention
from vaultgemma.model.pretrained import Model
from vaultgemma.train.settings import RunConfig

THIRD = Family(
    activation="silu",
    norm_offset=1,
    scales_embeddings=False,
    attention_pattern=lambda model: (LayerAttention(4, 30.0), LayerAttention(None, model.rope_theta)),
    model_type="third",
    architecture="ThirdForCausalLM",
    tensor_names=families.tensor_names(mlp_norm="second_norm"),
    config_defaults=families.LLAMA.config_defaults | {"rope_theta": 77.0},
    fixed_keys=lambda _: {"local_rope_theta": Fixed(30.0, "another base in the sliding layers")},
)
TOKENS = small.rows(3)[2]


@pytest.fixture
def add_family(monkeypatch):
    """Gives a small model of the new family. Compiled programs are kept by the family's name, so each needs its own."""

    def add(name, family, **settings):
        monkeypatch.setitem(families.FAMILIES, name, family)
        return dataclasses.replace(small.MODEL, family=name, **settings)

    return add


@pytest.fixture
def model(add_family):
    return add_family("third", THIRD, layers=3)


def written_out(model, weights, tokens):
    layers = [(4, 30.0), (None, 10_000.0), (4, 30.0)]
    return slow_logits(model, weights, tokens, layers=layers, activation=lambda x: x * special.expit(x), scaled=False)


def with_pattern(*layers):
    return dataclasses.replace(THIRD, attention_pattern=lambda _: layers)


@functools.partial(jax.jit, static_argnums=0)
def logits(model, weights, tokens, caches=None, start=0):
    assembled = decoder.assemble(model, weights)
    hidden, caches = assembled(tokens, caches, start)
    return assembled.output.logits(hidden), caches


def test_an_unknown_family_is_refused_with_the_known_ones(model):
    assert config.load(RunConfig, "tiny", ["model.family=third"]).model.family == "third"
    with pytest.raises(InputError, match=r"model\.family is 'fourth'; set it to gemma or llama or third"):
        config.load(RunConfig, "tiny", ["model.family=fourth"])


def test_a_record_cannot_leave_anything_out():
    for name in vars(THIRD):
        with pytest.raises(TypeError, match=name):
            Family(**{other: value for other, value in vars(THIRD).items() if other != name})
    with pytest.raises(ValueError, match="lack attention_bias, bos_token_id, head_dim"):
        dataclasses.replace(THIRD, config_defaults={"hidden_size": 8})


def test_training_follows_the_model_written_out_with_and_without_the_scan(model):
    weights, inputs = small.weights(model), np.array([model.bos_id, *TOKENS[:-1]])

    def slow_loss(weights):
        return -special.log_softmax(written_out(model, weights, inputs), axis=1)[np.arange(len(TOKENS)), TOKENS].mean()

    def loss_and_gradient(**settings):
        loss = functools.partial(decoder.unit_loss, dataclasses.replace(model, **settings))
        return jax.jit(jax.value_and_grad(loss))(weights, small.examples(TOKENS))

    (loss, scanned), (_, unrolled) = loss_and_gradient(remat=True), loss_and_gradient(scan_layers=False)
    assert loss == pytest.approx(slow_loss(weights), rel=1e-5)
    norm = np.linalg.norm(small.flat(scanned))
    assert small.distance(scanned, unrolled) < 2e-6 * norm

    def moved(distance):
        return slow_loss({name: weights[name] + distance * np.float64(scanned[name]) / norm for name in weights})

    assert (moved(1e-5) - moved(-1e-5)) / 2e-5 == pytest.approx(norm, rel=1e-4)


def test_book_keeping_clips_layers_that_differ(model):
    tokens = small.rows(3)
    total = jax.jit(functools.partial(small.clipped_sum, model, "bookkeeping", small.mesh(1), 0.01))
    expected = small.one_at_a_time(tokens, 0.01, model)
    found = total(small.weights(model), small.batch(tokens, 3))
    assert small.distance(found, expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("scan_layers", [True, False])
def test_cached_decoding_follows_the_model_written_out(model, scan_layers):
    weights, model = small.weights(model), dataclasses.replace(model, scan_layers=scan_layers)
    caches, pieces = decoder.empty_caches(model, 1, 12, "float32"), []
    # The last piece is mostly padding, which lies past the end of the cache by more than a window.
    for start, piece in zip((0, 10), np.resize(TOKENS, (2, 10)), strict=True):
        found, caches = logits(model, weights, piece, caches, start)
        pieces.append(found)
    assert np.isfinite(pieces).all()
    np.testing.assert_allclose(np.concatenate(pieces)[:12], written_out(model, weights, TOKENS), atol=2e-5)


def test_alike_layers_and_a_window_that_hides_nothing_add_nothing_to_the_program(add_family):
    def program(model):
        return logits.lower(model, decoder.weight_shapes(model), TOKENS).as_text()

    wide = add_family("wide", with_pattern(LayerAttention(12, 30.0), LayerAttention(None, 30.0)))
    assert program(wide) == program(add_family("full", with_pattern(LayerAttention(None, 30.0))))


def test_only_a_window_that_hides_something_rules_out_the_fused_kernels(add_family):
    large = {"sequence_length": 256, "head_size": 128, "dtype": "bfloat16"}
    bases = add_family("bases", with_pattern(LayerAttention(256, 30.0), LayerAttention(None, 50.0)), **large)
    assert attention.choose(bases, "tpu") == "splash"
    sliding = add_family("third", THIRD, **large)
    assert attention.choose(sliding, "tpu") == "plain"
    with pytest.raises(InputError, match="sliding window"):
        attention.choose(dataclasses.replace(sliding, attention="splash"), "tpu")


@pytest.fixture
def exported(model, tmp_path):
    model = dataclasses.replace(model, vocab_size=260, rope_theta=77.0)
    ours = Model(model, small.weights(model), ByteTokenizer())
    export(ours, tmp_path / "third")
    return ours, tmp_path / "third"


def test_an_export_has_the_familys_names_and_comes_back_with_its_defaults(exported):
    ours, folder = exported
    record = json.loads((folder / "config.json").read_text())
    assert record["layer_types"] == ["sliding_attention", "full_attention", "sliding_attention"]
    assert (record["model_type"], record["sliding_window"], record["local_rope_theta"]) == ("third", 4, 30)
    assert "ThirdForCausalLM" in (folder / "README.md").read_text()
    assert b"model.layers.2.second_norm.weight" in (folder / "model.safetensors").read_bytes()

    del record["rope_theta"]
    (folder / "config.json").write_text(json.dumps(record))
    back = runs.read_model(folder)
    assert back.config == ours.config and same_weights(back.weights, ours.weights)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sliding_window": None}, "a window of 4 in layer 0"),
        ({"layer_types": ["sliding_attention"] * 3}, "shorter than the context"),
        ({"local_rope_theta": 5.0}, "another base"),
    ],
)
def test_an_import_refuses_other_layers_than_the_familys(exported, changes, words):
    _, folder = exported
    edit_json(folder / "config.json", changes)
    with pytest.raises(InputError, match=words):
        runs.read_model(folder)


def test_a_weight_without_a_tensor_name_is_neither_read_nor_written(exported, add_family, tmp_path):
    ours, folder = exported
    names = {name: theirs for name, theirs in THIRD.tensor_names.items() if name != "final_norm.scale"}
    add_family("third", dataclasses.replace(THIRD, tensor_names=names))
    with pytest.raises(ValueError, match=r"lack final_norm\.scale"):
        runs.read_model(folder)
    with pytest.raises(InputError, match=r"has final_norm\.scale"):
        export(ours, tmp_path / "again")
