"""What a release stored must open in every later one. The folders under stored/ are never rewritten."""

import json
import shutil
from pathlib import Path

import jax
import pytest

from tests.data.corpus import units_of
from vaultgemma import config, runs
from vaultgemma.jobs import account
from vaultgemma.scaling.law import Law
from vaultgemma.storage import digests
from vaultgemma.train import loop
from vaultgemma.train.settings import RunConfig


@pytest.mark.parametrize(
    ("version", "optimizer"),
    [
        (1, "adamw"),
        pytest.param(1, "sgd", marks=pytest.mark.slow),
        pytest.param(1, "muon", marks=pytest.mark.slow),
        (2, "adamw"),
        (3, "lora"),
        (4, "banded"),
        (5, "plain"),
        (6, "mixed"),
        (7, "padded"),
        pytest.param(8, "chat", marks=pytest.mark.slow),
    ],
)
def test_a_stored_run_opens_and_resumes(version, optimizer, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored" / f"version_{version}", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    then = json.loads(Path(f"{optimizer}.json").read_text())
    if optimizer != "lora":  # Merged weights depend on the machine's rounding.
        assert digests.sha256(runs.load_model(optimizer).weights) == then["weights_digest"]
    assert runs.read_report(optimizer)["epsilon"] == pytest.approx(then["epsilon"], abs=0.002)

    def train(*overrides):
        return loop.train(config.load(RunConfig, f"{optimizer}/config.yaml", overrides), devices=jax.devices()[:1])

    opened = train()
    assert opened.weights_digest == then["weights_digest"]
    assert opened.heldout_loss == pytest.approx(then["heldout_loss"], rel=1e-5)
    assert train("train.stop_after=null").step == then["step"] + 1


def test_stored_users_keep_their_documents():
    expected = [[], ["Seen today.", "Seen again, and sent home."], *([f"Note {user}."] for user in range(10))]
    assert sorted(units_of(Path(__file__).parent / "stored" / "version_2" / "train")) == sorted(expected)


def test_a_stored_law_predicts_what_it_did():
    law, place = Law.load(Path(__file__).parent / "stored" / "law_1.json"), (63_648, 327, 0.0009)
    assert (law.loss(*place), law.learning_rate(*place)) == pytest.approx((4.205006, 0.02101405))
    assert law.interval(*place) == pytest.approx((4.161029, 4.224021))
    assert len(law.observations) == 192 and law.origin.family.at(32).heads == 2


def test_a_stored_account_keeps_its_run_and_its_count():
    found = account.read(Path(__file__).parent / "stored" / "version_7" / "train")
    assert [(line.kind, line.released) for line in found.runs] == [("run", True)]
    assert found.planned_epsilon == pytest.approx(found.runs[0].epsilon, abs=0.002)
    assert found.counts == [{"epsilon": 0.1, "delta": 1e-12}]
