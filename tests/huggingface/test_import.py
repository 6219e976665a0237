import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest

from tests.huggingface.folders import (
    ABSENT,
    GEMMA,
    LLAMA,
    QUERY,
    STORED,
    disown,
    edit_json,
    edit_tensors,
    model,
    same_weights,
    tensors,
)
from vaultgemma import runs
from vaultgemma.errors import InputError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def refused(folder, words):
    with pytest.raises(InputError, match=words) as error:
        runs.read_model(folder)
    assert str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma", {"model_type": "mixtral"}, 'model_type is "mixtral"'),
        ("gemma", {"architectures": ["VaultGemmaModel"]}, "another architecture"),
        ("gemma", {"attention_bias": "yes"}, 'attention_bias is "yes"'),
        ("gemma", {"attn_logit_softcapping": 0}, "attn_logit_softcapping is 0"),
        ("gemma", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar is null"),
        ("gemma", {"hidden_activation": "gelu"}, "another activation"),
        ("llama", {"sliding_window": 47}, "sliding window shorter"),
        ("gemma", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gemma", {"is_causal": False}, "bidirectional"),
        ("gemma", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type is "yarn"'),
        ("gemma", {"rope_parameters": {"full_attention": {}}}, "one rotary embedding"),
        ("gemma", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "factor is null"),
        ("llama", {"use_mrope": True}, "multimodal rotary"),
        ("llama", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual-chunk"),
        ("llama", {"rope_interleaved": True}, "interleaved"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantisation"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "code that comes with a model"),
        ("llama", {"hidden_size": "24"}, 'hidden_size is "24"; set it to a whole number'),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ("llama", {"eos_token_id": [1, 260]}, "eos_token_id"),
        ("llama", {"vocab_size": 100}, "tokenizer needs 260 ids"),
        ("llama", {"num_hidden_layers": 10**9}, "21 tensors for 1000000000 layers"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight and 8 more"),
        ("llama", {"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight and 8 more"),
        ("llama", {"intermediate_size": 40}, r"gate_proj.weight has the shape \[48, 24\], and should have \[40, 24\]"),
        ("gemma", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_a_config_is_refused_by_name(exported, family, changes, words):
    edit_json((folder := exported(family)) / "config.json", changes)
    refused(folder, words)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 8},
        {"sliding_window": 48, "layer_types": ABSENT},
        {"rope_theta": ABSENT, "rope_scaling": ABSENT, "architectures": ABSENT, "tie_word_embeddings": ABSENT},
        {"bos_token_id": None},
        {"bos_token_id": 7},
    ],
)
def test_other_ways_to_say_the_same(exported, changes):
    edit_json((folder := exported()) / "config.json", changes)
    assert runs.read_model(folder).config == GEMMA


def test_the_rotary_embedding_as_transformers_5_spells_it(exported):
    record = json.loads((path := exported("llama") / "config.json").read_text())
    rope = record["rope_scaling"] | {"rope_theta": record["rope_theta"]}
    edit_json(path, {"rope_parameters": rope, "rope_scaling": ABSENT, "rope_theta": ABSENT})
    assert runs.read_model(path.parent).config == LLAMA


def test_the_configs_bos_counts_where_the_tokenizer_adds_none(exported):
    edit_json((folder := exported()) / "tokenizer.json", {"post_processor": None})
    edit_json(folder / "config.json", {"bos_token_id": 7})
    back = runs.read_model(folder)
    assert (back.config, back.adds_bos) == (dataclasses.replace(GEMMA, bos_id=7), False)


def test_a_tokenizer_may_have_special_tokens_that_the_model_lacks(exported):
    added = json.loads((path := exported() / "tokenizer.json").read_text())["added_tokens"]
    image = added[0] | {"id": 260, "content": "<image>"}
    edit_json(path, {"added_tokens": [*added, image]})
    assert max(runs.read_model(path.parent).tokenizer.encode("<image>")) < 260
    edit_json(path, {"added_tokens": [*added, image | {"special": False}]})
    refused(path.parent, "tokenizer needs 261 ids")


def test_a_tokenizer_that_adds_more_than_bos_is_refused(exported):
    template = json.loads((path := exported() / "tokenizer.json").read_text())["post_processor"]
    edit_json(path, {"post_processor": template | {"single": template["single"][:1] + template["single"]}})
    refused(path.parent, "puts 2 tokens before a text")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({QUERY: ABSENT}, f"lacks {QUERY}"),
        ({QUERY.replace("weight", "bias"): np.zeros(32, np.float32)}, "q_proj.bias, for which the model has no place"),
        ({QUERY: np.zeros((24, 32), np.float32)}, "has the shape"),
        ({QUERY: np.zeros((32, 24), np.int8)}, "I8, and quantisation"),
        ({QUERY: np.full((32, 24), np.nan, "bfloat16")}, f"{QUERY} holds NaN"),
        ({HEAD: np.zeros((260, 24), np.float32)}, "tie_word_embeddings to false"),
    ],
)
def test_wrong_tensors_are_refused(exported, changes, words):
    edit_tensors(folder := exported(), changes)
    refused(folder, words)


def test_a_tied_table_may_have_either_name_and_dtypes_may_differ(exported):
    stored = tensors(folder := exported())
    speeds = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    for changes in ({HEAD: stored[EMBEDDING]}, {EMBEDDING: ABSENT}, speeds, {QUERY: stored[QUERY].astype(np.float64)}):
        edit_tensors(folder, changes)
        assert same_weights(runs.read_model(folder).weights, model().weights)
    edit_tensors(folder, {EMBEDDING: stored[EMBEDDING].astype("bfloat16"), HEAD: ABSENT})
    assert same_weights(
        runs.read_model(folder).weights,
        model().weights | {"embedding.table": stored[EMBEDDING].astype("bfloat16").astype(np.float32)},
    )


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
@pytest.mark.parametrize(
    ("name", "words"),
    [("model.safetensors", "truncated"), ("config.json", "not JSON"), ("tokenizer.json", "not a usable")],
)
def test_a_truncated_file_is_refused(exported, name, words, kept):
    path = exported() / name
    path.write_bytes(path.read_bytes().rstrip(b"\n")[:kept])
    refused(path.parent, f"{name} is {words}")


def test_faults_among_shards_are_refused(exported):
    first, second, *_ = sorted((folder := exported("sharded")).glob("*.safetensors"))
    shutil.copy(first, second)
    refused(folder, "in two files")
    second.unlink()
    refused(folder, f"has no {second.name}")
    for name in ("../model.safetensors", "pytorch_model.bin", None):
        edit_json(folder / "model.safetensors.index.json", {"weight_map": {QUERY: name}})
        refused(folder, "weight_map must name .safetensors files beside it")


def test_missing_parts_are_named(exported):
    (folder := disown(exported())).joinpath("tokenizer.json").unlink()
    refused(folder, r"has no tokenizer \(tokenizer.json or tokenizer.model\)")
    (folder / "config.json").unlink()
    refused(folder, "has no config.json")
    (folder / "adapter_config.json").write_text("{}")
    refused(folder, "holds adapters")


def test_no_pickle_is_loaded(exported, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    (folder := exported()).joinpath("model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
    refused(folder, "pickles, which can run code and are never loaded")
    (folder / "pytorch_model.bin").rename(folder / "model.safetensors")
    refused(folder, "not a safetensors file")
    assert not (tmp_path / "unpickled").exists()


def test_a_stray_config_does_not_hide_a_run(tmp_path):
    run = shutil.copytree(STORED / "adamw", tmp_path / "run")
    (run / "config.json").write_text("{}")
    assert runs.read_model(run).lineage.runs
