"""An export keeps what its base had: template, special tokens, generation settings and precision."""

import numpy as np
import pytest

from tests import small
from tests.data.chat_models import CHATML
from tests.data.tokenizers_made import pieces
from tests.huggingface.chatting import GENERATION, publish, record, tuned
from tests.huggingface.folders import same_weights
from tests.huggingface.tokenizer_kinds import holder, made
from vaultgemma import runs
from vaultgemma.data import tokenizer as tokenizers
from vaultgemma.huggingface import rounding, tokenizing
from vaultgemma.huggingface.exporting import export


def test_a_tuned_chat_model_keeps_its_settings_and_none_of_their_paths(tmp_path):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "Tools."}]
    kept = {"chat_template": templates, "pad_token": "<|endoftext|>", "additional_special_tokens": ["<|im_start|>"]}
    generation = GENERATION | {"_commit_hash": "abc", "top_h": float("nan")}
    base = publish(tmp_path / "base", generation=generation, name_or_path="/home/me", auto_map={"a": "b"}, **kept)
    export(tuned(base), out := tmp_path / "out")
    settings = record(out / "tokenizer_config.json")
    assert settings.items() >= (kept | {"eos_token": "<|im_end|>", "split_special_tokens": False}).items()
    assert not settings.keys() & {"name_or_path", "auto_map", "bos_token"}
    assert record(out / "generation_config.json") == GENERATION | {
        "eos_token_id": [2, 0],
        "bos_token_id": 0,
        "pad_token_id": 2,
    }
    assert record(out / "config.json").items() >= {"eos_token_id": 2, "pad_token_id": 2, "dtype": "bfloat16"}.items()
    assert runs.read_report(out)["private"] and "apply_chat_template" in (out / "README.md").read_text()


def test_the_token_that_ends_a_turn_ends_an_exports_text(tmp_path):
    export(runs.read_model(publish(tmp_path / "base", "turns")), tmp_path / "out")
    end = runs.load_tokenizer(tmp_path / "base").added_ids["<end_of_turn>"]
    assert end not in record(tmp_path / "base/generation_config.json")["eos_token_id"]
    assert end in record(tmp_path / "out/generation_config.json")["eos_token_id"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_that_the_nearest_values_would_lose_survives_the_bases_precision(tmp_path, dtype):
    base = publish(tmp_path / "base", dtype=dtype)
    model = tuned(base, size=0.02 if dtype == "bfloat16" else 0.007)
    before = small.flat(runs.read_model(base).weights)
    update = small.flat(model.weights) - before

    def share_kept(weights):
        return (small.flat(weights) - before) @ update / (update @ update)

    assert share_kept({name: weight.astype(dtype) for name, weight in model.weights.items()}) < 0.7
    for name in ("first", "second"):
        export(model, tmp_path / name)
    written = runs.read_model(tmp_path / "first").weights
    assert str(written["embedding.table"].dtype) == dtype and share_kept(written) == pytest.approx(1, abs=0.08)
    assert (small.flat(written) == before)[update == 0].all()
    assert same_weights(written, runs.read_model(tmp_path / "second").weights)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_by_chance_takes_one_of_the_two_neighbours_and_has_no_bias(dtype):
    step = 2.0**-7 if dtype == "bfloat16" else 2.0**-10
    tiniest = float(np.array(1, np.uint16).view(dtype))
    cases = [(1.0, 1 + step), (1.0, 1 - step / 2), (-1.0, -1 - step), (-1.0, -1 + step / 2), (0.0, -tiniest)]
    for near, far in cases:
        value = np.float32(near + (far - near) / 8)
        rounded = rounding.narrowed({"a": np.full(20_000, value)}, dtype)["a"].astype(np.float64)
        assert set(rounded) == {near, far} and (rounded == far).mean() == pytest.approx(1 / 8, abs=0.01)


def test_a_sentencepiece_model_is_where_llama_cpp_looks_and_names_no_files(tmp_path):
    (parsed := tokenizers.of_content(pieces(vocab_size=60)).parsed()).trainer_spec.model_prefix = "/home/me/words"
    parsed.trainer_spec.input.append("/home/me/notes.txt")
    tokenizer = tokenizers.of_content(parsed.SerializeToString())
    tokenizing.write(tmp_path, holder(tokenizer))
    assert b"/home/me" not in (content := (tmp_path / "tokenizer.model").read_bytes())
    assert tokenizers.of_content(content).parsed().pieces == parsed.pieces
    tokenizing.write(tmp_path, holder(made("ours")))
    assert record(tmp_path / "tokenizer_config.json")["add_prefix_space"] is False
