import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import small
from tests.running import cli_json
from vaultgemma import demo, runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.speeches import speeches
from vaultgemma.errors import InputError
from vaultgemma.generate import decoding, generate
from vaultgemma.privacy.ledger import Ledger, Plan

BRIEF = ("public.steps=2", "privacy.steps=2", "privacy.batch_size=32", "train.heldout_sequences=32")


def test_public_private_and_heldout_speeches_are_apart():
    public, train, heldout = speeches()
    assert max(path.name for path in public) < "1850" <= min(path.name for path in train + heldout)
    assert sorted(train + heldout)[19::20] == heldout
    assert len({*public, *train, *heldout}) == len(public + train + heldout) == 249


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not the demo's"):
        demo.demo(tmp_path)


def test_a_demo_that_began_before_banded_noise_keeps_its_recipe_and_samples_from_its_model(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "stored"
    for name in ("train", "heldout"):
        shutil.copytree(stored / "version_1" / name, tmp_path / name)
    shutil.copytree(stored / "version_1" / "muon", tmp_path / "run")
    (tmp_path / "tokenizer.model").touch()
    began = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    changes = [
        f"{part}.{key}={json.dumps(value)}" for part in ("model", "privacy") for key, value in began[part].items()
    ]
    monkeypatch.setattr(decoding.secrets, "randbits", lambda _: 7)
    result = demo.demo(tmp_path, ["debug.seed=0", *(change.replace('"', "") for change in changes)])
    prompt = "The government of the United States"
    continued = generate(runs.load_model(tmp_path), prompt, max_tokens=60, temperature=0.7, seed=7)
    assert result.finished and len(continued) > 20 and result.sample == prompt + continued


@pytest.mark.parametrize(
    ("begun", "overrides", "recipe"),
    [
        (None, [], "demo_public"),
        (None, ["data.public=null"], "demo"),
        (None, {"data": {"train": "mine"}}, "demo"),
        (None, ["data.train=mine", "data.public=theirs"], "demo_public"),
        ({"settings": {"bands": 16}}, [], "demo"),
        ({"settings": {"bands": 16}, "public_ids": ("speeches",)}, [], "demo_public"),
    ],
)
def test_a_demo_begins_with_public_text_unless_it_has_begun_without(begun, overrides, recipe, tmp_path):
    folder = RunFolder(tmp_path / "run")
    if begun:
        Ledger.create(folder.ledger, Plan(mechanism=small.mechanism(), data_id="speeches", **begun))
    assert demo._recipe(folder, overrides) == recipe


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parent.parent, check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "from vaultgemma import config; print(config.shipped()['vaultgemma_1b'])"
    assert subprocess.check_output([sys.executable, "-c", where], text=True, **outside).startswith(str(tmp_path))

    result = cli_json("demo", *BRIEF, **outside)
    assert result["private"] and result["finished"] and result["step"] == 2 and result["first_heldout_loss"]
    assert cli_json("report", "runs/demo", **outside) == json.loads(
        (tmp_path / "runs/demo/run/privacy.json").read_text()
    )


@pytest.mark.slow
def test_the_demo_beats_the_unigram_model_privately(tmp_path):
    result = cli_json("demo", "--out", tmp_path, env=os.environ | {"XLA_FLAGS": ""})
    assert result["private"] and 1.96 <= result["epsilon"] <= 2 and result["delta"] == 1 / 106_317
    assert result["heldout_loss"] <= min(result["unigram_loss"] - 2.3, result["first_heldout_loss"] - 0.3)
