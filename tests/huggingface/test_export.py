import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import yaml

from tests.huggingface.folders import GEMMA, LLAMA, PRIVATE, STORED, model, same_weights
from tests.running import snapshot
from vaultgemma import runs
from vaultgemma.errors import InputError, RunError
from vaultgemma.huggingface.exporting import export


@pytest.mark.parametrize("config", [GEMMA, LLAMA], ids=["gemma", "llama"])
@pytest.mark.parametrize("shard_bytes", [10**9, 9000])
def test_export_then_import_is_exact(tmp_path, config, shard_bytes):
    original = model(config, lineage=PRIVATE, adds_bos=config is GEMMA, stop_ids=(9, 5))
    export(original, tmp_path / "out", shard_bytes=shard_bytes)
    back = runs.read_model(tmp_path / "out")
    assert same_weights(back.weights, original.weights)
    assert back.tokenizer.identity == "bytes"
    assert dataclasses.replace(back, weights=original.weights, tokenizer=original.tokenizer) == original
    assert (len(list(tmp_path.glob("out/*.safetensors"))) > 1) == (shard_bytes == 9000)
    assert len({path.stat().st_mode for path in tmp_path.glob("out/*")}) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrower_dtype_is_kept_and_stays_private(tmp_path, dtype):
    export(model(lineage=PRIVATE), tmp_path / "first", dtype=dtype)
    export(runs.read_model(tmp_path / "first"), tmp_path / "second")
    back = runs.read_model(tmp_path / "second")
    assert same_weights(back.weights, {name: weight.astype(dtype) for name, weight in model().weights.items()})
    assert back.lineage == PRIVATE
    assert {str(weight.dtype) for weight in runs.load_model(tmp_path / "second").weights.values()} == {"float32"}


def test_a_run_exports_with_its_report_and_nothing_private(call, ask, tmp_path):
    run = shutil.copytree(STORED / "adamw", tmp_path / "ward-7")
    answer, report = ask("export ward-7 --out models/out"), ask("report ward-7")
    out = tmp_path / "models/out"
    claimed = ("private", "epsilon", "planned_epsilon", "delta", "unit")
    assert answer == {"path": str(out), "step": 2} | {key: report[key] for key in claimed}
    assert ask("report models/out") == json.loads((out / "privacy.json").read_text()) == report
    assert call("report models/out")[1] == call("report ward-7")[1]
    assert same_weights(runs.read_model(out).weights, runs.read_model(run).weights)
    assert runs.load_tokenizer(out).identity == runs.load_tokenizer(run).identity != "bytes"

    written = {str(path.relative_to(out)): content for path, content in snapshot(out).items()}
    assert set(written) == set(
        "README.md config.json generation_config.json model.safetensors original/tokenizer.model privacy.json "
        "tokenizer.json tokenizer.model tokenizer_config.json".split()
    )
    data = yaml.safe_load((run / "config.yaml").read_text())["data"]["train"]
    fingerprint = json.loads((STORED / "train/manifest.json").read_text())["fingerprint"]
    for secret in ("ward-7", str(tmp_path), f'"{data}"', fingerprint, "tokens_per_second", "heldout_loss"):
        assert not [name for name, content in written.items() if secret.encode() in content], secret


def test_an_occupied_folder_is_refused_and_an_empty_one_is_filled(tmp_path, monkeypatch):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/.notes").write_text("mine")
    for taken in ("full", "full/.notes"):
        with pytest.raises(InputError, match="not an empty folder"):
            export(model(), tmp_path / taken)
    with pytest.raises(InputError, match="not a writable folder"):
        export(model(), tmp_path / "full/.notes/out")
    assert snapshot(tmp_path) == {tmp_path / "full/.notes": b"mine"}
    (empty := tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="working folder"):
        patch.chdir(empty)
        export(model(), ".")
    export(model(), empty)
    assert (empty / "model.safetensors").is_file()


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    save = safetensors.numpy.save_file

    def save_one(tensors, path, **options):
        if "00002-of" in path.name:
            assert not (tmp_path / "out").exists()
            raise safetensors.SafetensorError("No space left on device")
        save(tensors, path, **options)

    monkeypatch.setattr(safetensors.numpy, "save_file", save_one)
    with pytest.raises(RunError, match="No space left"):
        export(model(), tmp_path / "out", shard_bytes=9000)
    assert not list(tmp_path.iterdir())


def test_what_would_not_load_is_not_exported(tmp_path):
    huge = model().weights | {"final_norm.scale": np.full(24, 1e6, np.float32)}
    for unfit, dtype, words in (
        (model(weights=huge), "float16", "final_norm.scale holds NaN or infinity in float16"),
        (model(), "int8", "`dtype` is int8"),
        (dataclasses.replace(model(), config=dataclasses.replace(GEMMA, heads=10)), None, "multiple of model.heads"),
    ):
        with pytest.raises(InputError, match=words):
            export(unfit, tmp_path / "out", dtype=dtype)
    assert not list(tmp_path.iterdir())
