"""A further family, made of one record alone, which has every feature of the real ones, on every path."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from scipy import special

from tests import small
from tests.huggingface.folders import STORED, edit_json, same_weights
from tests.model.written_out import slow_logits
from vaultgemma import config, runs
from vaultgemma.data import example
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.federated.shared_model import SharedWeights, differences
from vaultgemma.huggingface import configuration
from vaultgemma.huggingface.exporting import export
from vaultgemma.huggingface.source import Source
from vaultgemma.model import attention, decoder, families, lora
from vaultgemma.model.families import Family, Fixed
from vaultgemma.model.pretrained import Model
from vaultgemma.model.settings import RARE_SETTINGS, ModelSettings, without_unset
from vaultgemma.train import clipping, optimizer, origin
from vaultgemma.train.settings import RunConfig

THIRD = Family(
    activation="silu",
    norm_offset=1,
    scales_embeddings=False,
    has_qk_norms=True,
    has_post_norms=True,
    has_qkv_biases=True,
    options=frozenset(families.OPTIONS),
    sliding_pattern="sf",
    sliding_rope_theta=30.0,
    model_type="third",
    architecture="ThirdForCausalLM",
    tensor_names=families.GEMMA2.tensor_names | families.tensor_names(mlp_norm="second_norm"),
    config_defaults=families.GEMMA2.config_defaults | {"rope_theta": 77.0},
    fixed_keys={"experts": Fixed(1, "a mixture of experts")},
    multimodal=None,
)
# The caps are low enough to bend most scores and logits.
FEATURES = {"sliding_window": 4, "query_scalar": 3, "attention_cap": 2.0, "logit_cap": 1.5}
UNROLLED_IN_SLICES = {"scan_layers": False, "max_logits": 170}  # Three slices of logits, the last of them padded.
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
    return add_family("third", THIRD, layers=3, **FEATURES)


def written_out(model, weights, tokens):
    layers = [(4, 30.0), (None, 10_000.0), (4, 30.0)]
    return slow_logits(model, weights, tokens, layers=layers, activation=lambda x: x * special.expit(x), scaled=False)


@functools.partial(jax.jit, static_argnums=0)
def logits(model, weights, tokens, caches=None, start=0):
    assembled = decoder.assemble(model, weights)
    hidden, caches = assembled(tokens, caches, start)
    return assembled.output.logits(hidden), caches


def test_an_unknown_family_is_refused_with_the_known_ones(model):
    assert config.load(RunConfig, "tiny", ["model.family=third"]).model.family == "third"
    with pytest.raises(InputError, match=r"model\.family is 'fourth'; set it to one of gemma, gemma2, .*, third"):
        config.load(RunConfig, "tiny", ["model.family=fourth"])


def test_a_record_cannot_leave_anything_out():
    for name in vars(THIRD):
        with pytest.raises(TypeError, match=name):
            Family(**{other: value for other, value in vars(THIRD).items() if other != name})
    with pytest.raises(ValueError, match="lack attention_bias, attn_logit_softcapping, bos_token_id"):
        dataclasses.replace(THIRD, config_defaults={"hidden_size": 8})


def test_training_follows_the_model_written_out_with_and_without_the_scan(model):
    weights, inputs = small.weights(model), np.array([model.bos_id, *TOKENS[:-1]])

    def slow_loss(weights):
        return -special.log_softmax(written_out(model, weights, inputs), axis=1)[np.arange(len(TOKENS)), TOKENS].mean()

    def loss_and_gradient(**settings):
        loss = functools.partial(decoder.unit_loss, dataclasses.replace(model, **settings))
        return jax.jit(jax.value_and_grad(loss))(weights, small.examples(TOKENS))

    (loss, scanned), (_, unrolled) = loss_and_gradient(remat=True), loss_and_gradient(**UNROLLED_IN_SLICES)
    assert loss == pytest.approx(slow_loss(weights), rel=1e-5)
    norm = np.linalg.norm(small.flat(scanned))
    assert small.distance(scanned, unrolled) < 2e-6 * norm

    def moved(distance):
        return slow_loss({name: weights[name] + distance * np.float64(scanned[name]) / norm for name in weights})

    assert (moved(1e-5) - moved(-1e-5)) / 2e-5 == pytest.approx(norm, rel=1e-4)


def assert_clips_as_a_loop(model, method, devices=1):
    tokens = small.rows(3, model)
    total = jax.jit(functools.partial(small.clipped_sum, model, method, small.mesh(devices), 0.01))
    expected = small.one_at_a_time(tokens, 0.01, model)
    found = total(small.weights(model), small.batch(tokens, 3))
    assert small.distance(found, expected) < 1e-5 * np.linalg.norm(expected)


def test_book_keeping_clips_every_feature(model):
    assert_clips_as_a_loop(model, "bookkeeping")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "devices", "settings"),
    [
        ("vmap", (1, 1, 2), {}),
        ("bookkeeping", (1, 1, 4), {}),  # A key-value head is split between two devices, and so is its norm.
        ("auto", 1, UNROLLED_IN_SLICES | {"layers": 2, "tied_embeddings": False}),
    ],
)
def test_the_other_ways_to_clip_every_feature(model, method, devices, settings):
    assert_clips_as_a_loop(dataclasses.replace(model, **settings), method, devices)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="float32 leaves no room for an accelerator's rounding")
def test_fused_norms_clip_every_feature(model, monkeypatch):
    monkeypatch.setattr(clipping, "_is_cheaper", lambda *_: False)
    shape = {"layers": 1, "width": 128, "heads": 2, "head_size": 64, "mlp_width": 128, "vocab_size": 128}
    model = dataclasses.replace(model, **shape, sequence_length=64, scan_layers=False)
    assert clipping._fused_shapes(model).total() == 8
    assert_clips_as_a_loop(model, "fused")


@pytest.mark.slow
def test_adapters_compute_what_their_merged_weights_do_and_are_clipped_alone(model):
    adapted, tokens = dataclasses.replace(model, lora_rank=2, lora_alpha=2.0), small.rows(3)
    weights = small.weights(adapted)
    expected = written_out(model, lora.merged(adapted, weights), TOKENS)
    np.testing.assert_allclose(logits(adapted, weights, TOKENS)[0], expected, atol=2e-5)

    trained, frozen = lora.split(adapted, weights)
    assert all(".lora_" in name for name in trained)
    grads = [small.flat(lora.split(adapted, small.gradient_of(adapted)(weights, row))[0]) for row in tokens]
    expected = sum(0.01 * grad / max(np.linalg.norm(grad), 0.01) for grad in grads)
    total = jax.jit(functools.partial(small.clipped_sum, adapted, "bookkeeping", small.mesh(1), 0.01))
    assert small.distance(total(trained, small.batch(tokens, 3), frozen), expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.slow
def test_masked_documents_and_several_sequences_slide_as_if_alone(model):
    """The sequences are long enough for two blocks of queries, and a window reaches across their border."""
    model = dataclasses.replace(model, document_masking=True, sequence_length=140)
    weights, rows = small.weights(model), np.random.default_rng(0).integers(3, 40, (2, 140), dtype=np.int32)
    rows[:, 8] = 1
    unit = example.from_stored(rows, eos_id=1, completions_only=False)
    found = jax.jit(decoder.token_logits, static_argnums=0)(model, weights, unit)
    for row, own in zip(rows, found, strict=True):
        alone = [written_out(model, weights, [model.bos_id, *document[:-1]]) for document in np.split(row, [9])]
        np.testing.assert_allclose(own, np.concatenate(alone), atol=1e-4)


def test_the_new_weights_are_neither_decayed_nor_given_to_muon(model):
    declared = decoder.declarations(model)
    vectors = [name for name in declared if "norm" in name or name.endswith(".bias")]
    assert len(vectors) == 10 and vectors == [name for name in declared if declared[name].is_vector]
    axes = optimizer._muon_axes(declared, decoder.weight_shapes(model))
    assert not any(axes[name] for name in vectors) and axes["blocks.attention.query.kernel"]


def test_the_estimates_count_windows_norms_and_caps(model):
    full = dataclasses.replace(model, sliding_window=None, sequence_length=64)
    hidden_pairs = np.tri(64, k=-16).sum() - 48 / 2  # As in a full layer's count, a diagonal counts as half.
    saved = decoder.operations_per_token(full) - decoder.operations_per_token(
        dataclasses.replace(full, sliding_window=16)
    )
    assert saved == 2 * 12 * model.heads * model.head_size * hidden_pairs / 64

    def held(**settings):
        return decoder.activations_per_token(dataclasses.replace(small.MODEL, **settings), 1)

    assert held() == held(family="llama") < min(held(family="gemma2"), held(family="qwen3"), held(attention_cap=5.0))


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


def test_alike_layers_and_a_window_that_hides_nothing_add_nothing_to_the_program():
    def program(model):
        return logits.lower(model, decoder.weight_shapes(model), TOKENS).as_text()

    assert program(dataclasses.replace(small.MODEL, sliding_window=12)) == program(small.MODEL)


def test_a_cap_or_a_window_that_hides_something_rules_out_the_fused_kernels():
    large = dataclasses.replace(small.MODEL, family="gemma2", sequence_length=256, head_size=128, dtype="bfloat16")
    suited = dataclasses.replace(large, family="gemma3", sliding_window=256, query_scalar=7, logit_cap=3.0)
    assert attention.choose(suited, "tpu") == "splash"
    for settings, words in (({"sliding_window": 255}, "sliding window"), ({"attention_cap": 50.0}, "soft-cap")):
        for platform, kernel in (("tpu", "splash"), ("gpu", "cudnn")):
            assert attention.choose(dataclasses.replace(large, **settings), platform, tries=False) == "plain"
            with pytest.raises(InputError, match=words):
                attention.choose(dataclasses.replace(large, attention=kernel, **settings), platform)


@pytest.mark.slow
def test_a_fused_kernel_gets_the_norms_and_the_query_scalar(model, monkeypatch):
    small.stand_in_for_cudnn(monkeypatch)
    model = dataclasses.replace(model, attention="cudnn", sliding_window=None, attention_cap=None)
    weights = small.weights(model)
    expected = slow_logits(model, weights, TOKENS, activation=lambda x: x * special.expit(x), scaled=False)
    np.testing.assert_allclose(logits(model, weights, TOKENS)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"family": "llama", "sliding_window": 8}, "sliding_window is no setting of the family llama"),
        ({"family": "gemma3", "attention_cap": 5.0}, "set model.family to gemma or gemma2"),
        ({"family": "qwen2", "attention_bias": True}, "attention_bias is no setting"),
        ({"family": "mistral", "sliding_window": 8, "sliding_pattern": "sf"}, "sliding_pattern is no setting"),
        ({"sliding_pattern": "sf"}, "without model.sliding_window"),
        ({"sliding_window": 8, "sliding_pattern": "ff"}, "write s for each sliding layer"),
        ({"sliding_window": 8, "sliding_pattern": "s,f"}, "write s for each sliding layer"),
        ({"sliding_window": 0}, "model.sliding_window"),
        ({"logit_cap": 0.0}, "model.logit_cap"),
        ({"rope_factor": 2.0, "rope_linear_factor": 2.0}, "two kinds of scaling"),
        ({"family": "qwen3", "attention_bias": True, "init": "local"}, "Set model.init=plain"),
    ],
)
def test_a_setting_that_would_be_passed_over_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        ModelSettings(**settings)


def test_starting_weights_overrule_a_window_or_a_cap_that_they_lack():
    asked = ModelSettings(**FEATURES)
    used = asked.resolved(**small.MODEL.inherited())
    assert not any(getattr(used, name) for name in RARE_SETTINGS)
    assert "model.logit_cap is None and not 1.5" in origin.overruled(asked, used)[0]


def test_identities_name_a_rare_setting_only_where_it_is_set():
    """Digests of these keys name the folders of public steps, and mark checkpoints and federations."""
    stored = json.loads((STORED.parent / "version_7/padded/settings.jsonl").read_text().splitlines()[0])["settings"]
    assert {f"model.{name}" for name in without_unset(vars(small.MODEL))} == {
        key for key in stored if "model." in key[:6]
    }

    def identity(**settings):
        model = dataclasses.replace(small.MODEL, **settings)
        return SharedWeights(model, None, "").identity(model, "bytes", None)

    assert not any(name in str(identity()) for name in RARE_SETTINGS) and not differences(identity(), identity())
    capped = identity(logit_cap=30.0)
    assert differences(identity(), capped) == differences(capped, identity()) == ["model.logit_cap"]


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
    assert (record["model_type"], record["sliding_window"], record["experts"]) == ("third", 4, 1)
    assert "ThirdForCausalLM" in (folder / "README.md").read_text()
    assert b"model.layers.2.second_norm.weight" in (folder / "model.safetensors").read_bytes()

    del record["rope_theta"]
    (folder / "config.json").write_text(json.dumps(record))
    back = runs.read_model(folder)
    assert back.config == ours.config and same_weights(back.weights, ours.weights)


SLIDES = {"sliding_window": 4, "layer_types": ["sliding_attention"] * 32}


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, 'rope_scaling.rope_type is "yarn"'),
        ("qwen2", SLIDES | {"use_sliding_window": False}, "no sliding_window in use"),
        ("qwen3", {"use_sliding_window": "no"}, "set it to true or false"),
        ("qwen3", {"layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        ("qwen3_moe", {}, "an architecture other than"),
        ("mistral", SLIDES | {"layer_types": ["sliding_attention", "full_attention"] * 16}, "whose layers differ"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("gemma2", {"architectures": ["Gemma2ForSequenceClassification"]}, "another architecture"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "a soft-cap on Gemma 3's attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"sliding_window": None}, "no sliding_window in use"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "anything but entries for"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}, "scaling in"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 2}}, "its rope_type is not"),
        ("gemma3", {"text_config": {"model_type": "llama"}}, "a text model other than"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "a multimodal model's logits"),
        ("gemma3", {"quantization_config": {"bits": 4}}, "quantisation"),
    ],
)
def test_what_a_real_family_cannot_compute_is_refused_by_name(kind, keys, words, tmp_path):
    with pytest.raises(InputError, match=words):
        configuration.parse({"model_type": kind} | keys, Source(tmp_path))


@pytest.mark.slow
def test_a_run_starts_from_every_feature_resumes_and_exports_it(add_family, run, tmp_path):
    """As in Qwen, the model has rows for ids that its tokenizer lacks."""
    shape = add_family("third", THIRD, layers=3, vocab_size=272, sequence_length=16, **FEATURES)
    export(Model(shape, small.weights(shape), ByteTokenizer()), tmp_path / "base")
    options = f"train.init_from={tmp_path / 'base'}", "debug.seed=1"
    whole = run.beside("whole").train(*options)
    run.train(*options, "train.stop_after=2")
    assert run.train(*options).weights_digest == whole.weights_digest

    export(runs.read_model(run.path), tmp_path / "out")
    after = runs.read_model(tmp_path / "out")
    assert after.config.inherited() == shape.inherited()
    changed = {name for name, weight in small.weights(shape).items() if (weight != after.weights[name]).any()}
    assert changed == after.weights.keys()
    heldout = Sequences(run.corpus / "heldout")
    rows, losses = heldout.read(np.arange(len(heldout))), []
    for tokens, is_scored in zip(rows.tokens, rows.loss_mask, strict=True):
        chances = special.log_softmax(written_out(shape, after.weights, [shape.bos_id, *tokens[:-1]]), axis=1)
        losses.extend(-chances[np.arange(16), tokens][is_scored])
    assert whole.heldout_loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_an_import_checks_the_familys_fixed_keys(exported):
    _, folder = exported
    edit_json(folder / "config.json", {"experts": 8})
    with pytest.raises(InputError, match="a mixture of experts is not supported"):
        runs.read_model(folder)


def test_a_weight_without_a_tensor_name_is_neither_read_nor_written(exported, add_family, tmp_path):
    ours, folder = exported
    names = {name: theirs for name, theirs in THIRD.tensor_names.items() if name != "final_norm.scale"}
    add_family("third", dataclasses.replace(THIRD, tensor_names=names))
    with pytest.raises(ValueError, match=r"lack final_norm\.scale"):
        runs.read_model(folder)
    with pytest.raises(InputError, match=r"has final_norm\.scale"):
        export(ours, tmp_path / "again")
