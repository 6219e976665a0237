"""Each family against transformers, on small models that it builds: logits, clipped gradients and greedy text."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests import small
from tests.huggingface.folders import ABSENT, edit_json, model, same_weights, tensors
from vaultgemma import runs
from vaultgemma.generate import decoding
from vaultgemma.generate.sampling import Settings
from vaultgemma.huggingface import configuration, tokenizing
from vaultgemma.huggingface import weights as weight_files
from vaultgemma.huggingface.exporting import export
from vaultgemma.huggingface.source import Source
from vaultgemma.model import decoder, families

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.extras

FULL, SLIDING = "full_attention", "sliding_attention"
# The tokenizer has 260 ids, and a sequence is four windows long.
SIZES = {"vocab_size": 272, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "sliding_window": 5}
SIZES |= {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": None}
LENGTH = 20
TWO_BASES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
}
OWN = {
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True, "rope_theta": 500.0},
    "qwen3": {"use_sliding_window": True, "max_window_layers": 2, "head_dim": 8, "attention_bias": True},
    "mistral": {"head_dim": 8, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma": {"head_dim": 8, "query_pre_attn_scalar": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": {"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window_pattern": 3, "rope_parameters": TWO_BASES},
}
OWN["gemma2"] = OWN["gemma"]
NEW = ["qwen2", "qwen3", "mistral", "gemma2", "gemma3"]
TOKENS = np.random.default_rng(0).integers(3, 272, (3, LENGTH), dtype=np.int32)


def their_config(family):
    return transformers.AutoConfig.for_model(families.named(family).model_type, **SIZES, **OWN[family])


def save_with_random_weights(network, folder):
    """Norms and biases too, whose first values would hide a mistake."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in network.parameters():
            weight.copy_(weight * (weight.ndim == 1) + 0.3 * torch.randn_like(weight))
    network.save_pretrained(folder)
    tokenizing.write(folder, model())
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        network = transformers.AutoModelForCausalLM.from_config(their_config(family))
        return save_with_random_weights(network, tmp_path_factory.mktemp(family))

    return folder_of


def load(folder):
    loaded, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(faults.values())
    return loaded


def their_logits(network, tokens=TOKENS[0]):
    with torch.no_grad():
        return network(torch.tensor(tokens[None]).long()).logits[0].numpy()


@functools.partial(jax.jit, static_argnums=0)
def our_logits(config, weights, tokens=TOKENS[0]):
    network = decoder.assemble(config, weights)
    return network.output.logits(network(tokens)[0])


@pytest.mark.parametrize("family", OWN)
def test_logits_agree_in_both_directions(saved, family, tmp_path):
    theirs, ours = load(saved(family)), runs.read_model(saved(family))
    expected = their_logits(theirs)
    assert ours.config.family == family and ours.config.sliding_window == 5 and expected.std() > 1
    assert np.abs(our_logits(ours.config, ours.weights) - expected).max() < 1e-4

    other = model(ours.config)
    export(other, tmp_path / "out")
    exported = load(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert np.abs(our_logits(other.config, other.weights) - their_logits(exported)).max() < 1e-4
    back = runs.read_model(tmp_path / "out")
    assert back.config == other.config and same_weights(back.weights, other.weights)


def test_gemma_3s_published_heads_bases_and_window(tmp_path):
    """The attention of its 270M model. The queries come in four blocks, and the last reaches past the window."""
    shape = {"hidden_size": 640, "num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 256}
    shape |= {"sliding_window": 512, "max_position_embeddings": 32768}
    torch.manual_seed(0)
    theirs = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**SIZES | shape, initializer_range=0.04))
    theirs.save_pretrained(tmp_path)
    tokenizing.write(tmp_path, model())
    ours, tokens = runs.read_model(tmp_path), np.random.default_rng(0).integers(3, 272, 640, dtype=np.int32)
    expected = their_logits(theirs, tokens)
    assert expected.std() > 0.9 and np.abs(our_logits(ours.config, ours.weights, tokens) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"layer_types": ABSENT, "max_window_layers": 2, "rope_parameters": ABSENT, "rope_theta": 70.0}),
        ("qwen2", {"layer_types": ABSENT, "use_sliding_window": False}),
        ("qwen3", {"layer_types": [SLIDING, FULL, SLIDING]}),
        ("mistral", {"sliding_window": None, "rope_parameters": ABSENT}),
        ("gemma2", dict.fromkeys(["layer_types", "attn_logit_softcapping", "query_pre_attn_scalar"], ABSENT)),
        ("gemma2", {"layer_types": [FULL] * 3, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma3", dict.fromkeys(["layer_types", "sliding_window_pattern", "rope_parameters"], ABSENT)),
        ("gemma3", {"sliding_window": 64, "final_logit_softcapping": 2.0}),
        (
            "gemma3",
            {"layer_types": ABSENT, "sliding_window_pattern": 2, "rope_parameters": ABSENT, "rope_theta": 70.0}
            | {"rope_local_base_freq": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        ),
    ],
)
def test_older_and_missing_keys_mean_what_they_do_in_transformers(saved, family, changes, tmp_path):
    edit_json((folder := shutil.copytree(saved(family), tmp_path / "in")) / "config.json", changes)
    ours, expected = runs.read_model(folder), their_logits(load(folder))
    assert np.abs(expected - their_logits(load(saved(family)))).max() > 0.01
    assert np.abs(our_logits(ours.config, ours.weights) - expected).max() < 1e-4
    export(ours, tmp_path / "out")
    assert np.abs(their_logits(load(tmp_path / "out")) - expected).max() < 1e-5


@pytest.mark.parametrize("family", families.FAMILIES.values(), ids=families.FAMILIES)
def test_an_empty_config_is_transformers_default_model(family, tmp_path):
    whole = transformers.AutoConfig.for_model(family.model_type).to_dict() | {"bos_token_id": None}
    empty = {"model_type": family.model_type}
    assert configuration.parse(empty, Source(tmp_path)) == configuration.parse(whole, Source(tmp_path))


@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_comes_out_of_a_multimodal_folder(tied, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=their_config("gemma3").to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    folder = save_with_random_weights(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "whole")
    ours, expected = runs.read_model(folder), their_logits(load(folder))
    assert ours.config.tied_embeddings == tied and any("vision_tower" in name for name in tensors(folder))
    assert np.abs(our_logits(ours.config, ours.weights) - expected).max() < 1e-4
    export(ours, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["Gemma3ForCausalLM"]
    assert np.abs(their_logits(load(tmp_path / "out")) - expected).max() < 1e-5

    # As the model's modules are named, and as Google's own files are.
    alone = tensors(tmp_path / "out")
    modules = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in alone.items()}
    for stored in (modules, {f"language_model.{name}": tensor for name, tensor in alone.items()}):
        safetensors.numpy.save_file(stored, folder / "model.safetensors")
        assert same_weights(runs.read_model(folder).weights, ours.weights)


@pytest.mark.parametrize("family", NEW)
def test_both_clipping_methods_equal_pytorchs_loop_over_examples(saved, family, tmp_path):
    theirs, ours = load(saved(family)), runs.read_model(saved(family))
    config, clip_norm = dataclasses.replace(ours.config, sequence_length=LENGTH), 0.01
    total = dict.fromkeys(dict(theirs.named_parameters()), 0)
    for row in torch.tensor(TOKENS).long():
        logits = theirs(torch.cat([torch.tensor([config.bos_id]), row[:-1]])[None]).logits[0]
        grads = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, row), list(theirs.parameters()))
        norm = torch.cat([grad.ravel() for grad in grads]).double().norm().item()
        assert norm > clip_norm
        for name, grad in zip(total, grads, strict=True):
            total[name] = total[name] + grad.numpy() * np.float32(clip_norm / norm)
    safetensors.numpy.save_file(total, tmp_path / "model.safetensors")
    expected = weight_files.read(Source(tmp_path), config)

    for method in ("vmap", "bookkeeping"):
        clipped_sum = jax.jit(functools.partial(small.clipped_sum, config, method, small.mesh(1), clip_norm))
        found = clipped_sum(ours.weights, small.batch(TOKENS, 3))
        assert small.distance(found, expected) < 1e-5 * np.linalg.norm(small.flat(expected))
        for name, own in expected.items():  # Or a norm's few weights could be lost among the matrices'.
            assert small.distance(found[name], own) < 1e-4 * np.linalg.norm(own), name


@pytest.mark.parametrize("family", NEW)
def test_greedy_text_goes_past_the_window_and_stays_within_the_tokenizer(saved, family):
    theirs, ours = load(saved(family)), runs.load_model(saved(family))
    found = [
        token for _, token in decoding.decode(ours, [TOKENS[0, :7].tolist()], Settings(max_tokens=16, temperature=0))
    ]
    logits = their_logits(theirs, np.array([ours.config.bos_id, *TOKENS[0, :7], *found]))
    assert found == logits[7:-1, : ours.tokenizer.vocab_size].argmax(1).tolist()


def test_sampling_sees_the_capped_logits(saved):
    """A cap keeps the logits' order, so greedy text cannot show it. One that flattens them all makes sampling blind."""
    ours = runs.load_model(saved("gemma2"))
    flat = dataclasses.replace(ours, config=dataclasses.replace(ours.config, logit_cap=1e-4))
    settings = Settings(max_tokens=1, temperature=0.02, seed=0, batch_size=32)
    assert len({token for _, token in decoding.decode(flat, [[5]] * 32, settings)}) > 24
