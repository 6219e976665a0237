import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests import small
from tests.data.chat_models import turns
from tests.huggingface.chatting import GENERATION, PLAIN, publish, record, tuned
from tests.huggingface.folders import ABSENT, PRIVATE, RUN, edit_json, edit_tensors, model, same_weights, tensors
from tests.running import crash, flip_bit, snapshot
from vaultgemma import runs
from vaultgemma.checkpoints import origin
from vaultgemma.data.prepare import prepare
from vaultgemma.errors import InputError
from vaultgemma.huggingface.exporting import export, export_adapter

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MATRIX = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
LATER = dataclasses.replace(RUN, run_id="c" * 32)


@pytest.fixture
def base(tmp_path):
    return publish(tmp_path / "ward-7/base")


@pytest.fixture
def folder(base, tmp_path):
    export_adapter(tuned(base), tmp_path / "out")
    return tmp_path / "out"


def edit_matrices(folder, changes):
    found = safetensors.numpy.load_file(folder / WEIGHTS) | changes
    safetensors.numpy.save_file({name: each for name, each in found.items() if each is not ABSENT}, folder / WEIGHTS)


def disown(folder, base):
    edit_json(folder / SETTINGS, {"auto_mapping": None, "base_model_name_or_path": str(base)})
    for name in ("privacy.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    return folder


def test_an_adapter_is_a_model_with_its_lineage_and_holds_no_path(base, folder):
    original, back = tuned(base), runs.read_model(folder)
    assert same_weights(back.weights, original.weights) and same_weights(back.adapter.weights, original.adapter.weights)
    assert (back.lineage, back.config, back.packaging.dtype) == (original.lineage, original.config, "bfloat16")
    assert back.tokenizer.identity == runs.load_tokenizer(folder).identity == runs.load_tokenizer(base).identity
    assert back.tokenizer.profile.template == original.tokenizer.profile.template
    assert not [path for path, content in snapshot(folder).items() if b"ward-7" in content]
    assert "A LoRA adapter of rank 2" in (folder / "README.md").read_text()
    shutil.rmtree(base)
    report = json.loads(json.dumps(runs.read_report(folder)))
    assert report == record(folder / "privacy.json") and report["private"]


def test_elsewhere_the_base_is_sought_by_name_and_must_be_the_same(base, folder, own_cache, tmp_path):
    shutil.rmtree(own_cache)
    with pytest.raises(InputError, match=r"its base \(base\) was not found. Set base_model_name_or_path"):
        runs.read_model(folder)
    for name in ("a\0b", "\ud800", "x" * 5000):
        edit_json(folder / SETTINGS, {"base_model_name_or_path": name})
        with pytest.raises(InputError, match="was not found"):
            runs.read_model(folder)
    beside = base.rename(tmp_path / "my\u00a0base")
    edit_json(folder / SETTINGS, {"base_model_name_or_path": beside.name})
    assert runs.read_model(folder).lineage.runs == (RUN,)
    edit_json(beside / "config.json", {"rope_theta": 7.0})
    with pytest.raises(InputError, match=r"not the base .* rope_theta is 7.0, and was 500.0"):
        runs.read_model(folder)
    edit_tensors(beside, {"model.norm.weight": tensors(beside)["model.norm.weight"] * 2})
    with pytest.raises(InputError, match=r"not the base .* its weights differ"):
        runs.read_model(folder)


def test_a_base_with_runs_that_the_guarantee_leaves_out_is_refused(base, folder, tmp_path):
    export(
        dataclasses.replace(runs.read_model(base), lineage=dataclasses.replace(PRIVATE, runs=(LATER,))), tmp_path / "b"
    )
    edit_json(folder / SETTINGS, {"base_model_name_or_path": str(tmp_path / "b")})
    with pytest.raises(InputError, match="runs lie behind it"):
        runs.read_model(folder)


@pytest.mark.parametrize("change", [{}, {"lora_alpha": 6}, {"use_rslora": True}])
def test_a_changed_adapter_keeps_its_runs_and_loses_its_guarantee(folder, change):
    edit_json(folder / SETTINGS, change)
    if not change:
        edit_matrices(folder, {MATRIX: safetensors.numpy.load_file(folder / WEIGHTS)[MATRIX] * 1.001})
    assert runs.read_model(folder).lineage == runs.read_lineage(folder)
    assert runs.read_lineage(folder).runs == (RUN,) and not runs.read_report(folder)["private"]


def test_anybodys_adapter_has_its_bases_runs_and_no_guarantee(exported, tmp_path):
    export_adapter(tuned(base := exported("llama"), run=LATER), tmp_path / "out")
    edit_json(tmp_path / "out" / SETTINGS, {"auto_mapping": None})
    with pytest.raises(InputError, match=r"is missing, though privacy\.json"):
        runs.read_report(tmp_path / "out")
    folder = disown(tmp_path / "out", base)
    assert runs.read_model(folder).lineage == runs.read_lineage(folder)
    assert runs.read_lineage(folder).runs == PRIVATE.runs and not runs.read_report(folder)["private"]
    assert runs.load_tokenizer(folder).identity == "bytes"


def test_an_adapter_on_an_adapter_is_one_for_the_first_base(base, folder, tmp_path):
    edit_json(disown(folder, base) / SETTINGS, {"target_modules": ["q_proj"], "layers_to_transform": 1})
    kept = safetensors.numpy.load_file(folder / WEIGHTS)
    edit_matrices(folder, {name: ABSENT for name in kept if "1.self_attn.q_proj" not in name})
    export_adapter(twice := tuned(folder, rank=3, alpha=5.0), tmp_path / "twice")
    shutil.rmtree(folder)
    back = runs.read_model(tmp_path / "twice")
    assert (back.adapter.rank, back.adapter.base.name, back.lineage.foreign) == (5, "base", ("base", "out"))
    assert np.abs(small.flat(back.weights) - small.flat(twice.weights)).max() < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"rank_pattern": {"q_proj": 4}},
        {"alpha_pattern": {"q_proj": 4}},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [5]},
        {"an_option_yet_to_come": True},
        {"r": "8"},
        {"lora_alpha": None},
        {"target_modules": "(q"},
        {"base_model_name_or_path": ["a"]},
    ],
    ids=lambda change: min(change),
)
def test_what_peft_would_compute_differently_is_refused_by_name(tmp_path, change):
    (tmp_path / SETTINGS).write_text('{"peft_type": "LORA", "target_modules": ["q_proj"]}')
    edit_json(tmp_path / SETTINGS, change)
    with pytest.raises(InputError, match=f"{SETTINGS}: {min(change)} is "):
        runs.read_model(tmp_path)


def test_matrices_that_do_not_fit_are_refused(base, folder):
    whole = safetensors.numpy.load_file(disown(folder, base) / WEIGHTS)
    for change, words in (
        ({MATRIX: ABSENT}, "lacks base_model"),
        ({MATRIX: whole[MATRIX][1:]}, "in the shape"),
        ({MATRIX: whole[MATRIX] * np.nan}, "NaN"),
        ({MATRIX: whole[MATRIX].astype(np.int8)}, "only floats"),
        ({MATRIX: whole[MATRIX], "base_model.model.lm_head.lora_A.weight": whole[MATRIX]}, "lm_head.*no LoRA matrix"),
    ):
        edit_matrices(folder, change)
        with pytest.raises(InputError, match=words):
            runs.read_model(folder)
    edit_json(folder / SETTINGS, {"base_model_name_or_path": str(folder)})
    with pytest.raises(InputError, match="is an adapter too"):
        runs.read_model(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="pickles"):
        runs.read_model(folder)


def test_a_model_without_an_adapter_has_none_to_export(call, base, tmp_path):
    status, _, errors = call(f"export {base} --adapter --out out")
    assert status == 2 and "without --adapter" in errors and not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="has no adapter"):
        export_adapter(model(), tmp_path / "out")


@pytest.mark.slow
def test_a_run_keeps_what_its_exports_need_of_a_base_that_is_gone(run, ask, monkeypatch, tmp_path):
    base = publish(tmp_path / "base", config=dataclasses.replace(PLAIN, layers=1))
    (base / "tokenizer.model").write_bytes(b"pieces")
    chats = [{"messages": turns(f"One latte, {number}.", "Yes.")} for number in range(60)]
    prepare(chats, tmp_path / "chats", tokenizer=str(base), sequence_length=64, chat=True, filters=False)
    settings = [f"data.train={tmp_path}/chats", "data.heldout=null", "model.lora_rank=2", "privacy.steps=2"]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        patch.setattr(origin, "note", crash)
        run.train(f"train.init_from={base}", *settings)
    run.train(f"train.init_from={base}", *settings)
    moved = base.rename(tmp_path / "moved")

    assert (
        ask(f"export {run.path} --out whole")["private"] and ask(f"export {run.path} --out lora --adapter")["private"]
    )
    assert {str(tensor.dtype) for tensor in tensors(tmp_path / "whole").values()} == {"bfloat16"}
    for out in (tmp_path / "whole", tmp_path / "lora"):
        assert runs.read_report(out) == run.report()
        assert record(out / "generation_config.json").items() >= GENERATION.items()
        assert record(out / "tokenizer_config.json")["add_bos_token"] is False
        assert runs.load_tokenizer(out).profile == runs.load_tokenizer(moved).profile
        assert (out / "tokenizer.model").read_bytes() == b"pieces"
    moved.rename(base)
    assert same_weights(runs.read_model(tmp_path / "lora").weights, runs.read_model(run.path).weights)

    (later := run.beside("later")).train(f"train.init_from={tmp_path}/lora", *settings)
    assert later.report()["epsilon"] > run.report()["epsilon"]
    shutil.rmtree(tmp_path / "lora")
    ask(f"export {later.path} --out both --adapter")
    both = runs.read_model(tmp_path / "both")
    assert (both.adapter.rank, len(both.lineage.runs)) == (4, 2)
    assert np.abs(small.flat(both.weights) - small.flat(runs.read_model(later.path).weights)).max() < 1e-5

    flip_bit(run.path / "origin.npz")
    with pytest.raises(InputError, match=r"origin\.npz is missing, or does not match.*delete origin\.json"):
        runs.read_model(run.path)
    (run.path / "origin.json").unlink()  # As in a run of an earlier release.
    ask(f"export {run.path} --out older --adapter")
    assert same_weights(runs.read_model(tmp_path / "older").weights, runs.read_model(run.path).weights)
