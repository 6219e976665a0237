"""A federation that a release stopped after one round of three. The folder under stored/ is never rewritten."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.running import prepare_text
from vaultgemma import config, runs
from vaultgemma.checkpoints import checkpoint, federation
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated import local
from vaultgemma.federated.saves import ServerState
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.federated.shared_model import SharedModel, SharedWeights
from vaultgemma.storage import digests, files


@pytest.fixture
def then(tmp_path, monkeypatch):
    """What that release printed. The test runs in a copy of its folder."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "federation_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("result.json").read_text())


def federate(*overrides):
    return local.federate(config.load(LocalConfig, "federation.yaml", overrides), devices=jax.devices()[:1])


def steps(result):
    return [silo["steps"] for silo in result.silos.values()]


def test_a_stored_federation_opens_reports_and_resumes(then):
    assert digests.sha256(runs.load_model("run").weights) == then["weights_digest"]
    assert runs.read_report("run")["epsilon"] == pytest.approx(then["epsilon"], abs=0.002)
    assert federate("federation.stop_after=1").weights_digest == then["weights_digest"]
    result = federate()
    assert (result.rounds, result.finished, steps(result)) == (3, True, [6, 6])
    assert runs.read_report("run")["epsilon"] == result.epsilon
    assert federate().weights_digest == result.weights_digest


def test_stored_silos_repeat_their_replies_to_a_server_that_lost_its_round(then):
    shutil.rmtree(max(Path("run/server").glob("0*")))
    result = federate("federation.stop_after=1")
    assert (result.rounds, steps(result)) == (1, [2, 2])
    assert result.heldout_loss == pytest.approx(then["heldout_loss"], rel=1e-5)


def test_a_round_of_version_2_opens_beside_a_save_that_a_kill_left_unfinished(then):
    path = Path("run/server/00000002/round.json")
    added = {"version": 2, "start": {"foreign": [], "runs": []}, "heldout_id": Sequences("heldout").id}
    record = files.read_sealed(path, 1) | added
    path.unlink()
    files.write_sealed(path, record)
    Path("run/server/00000003/arrays").mkdir(parents=True)
    Path("run/server/.partial-00000003").touch()
    assert federation.last_round(Path("run/server")) == record
    assert federate("federation.stop_after=2").rounds == 2
    assert files.all_entries(Path("run/server")) == ["00000002", "00000003"]


@pytest.mark.slow
def test_a_round_of_version_5_opens_with_its_momentum_and_its_rows(then):
    shutil.copytree("run", "straight")
    save, shapes = Path("run/server/00000002"), runs.read_model("run").config
    record, shared = files.read_sealed(save / "round.json", 1), SharedWeights(shapes, None, "")
    arrays = {
        f"{vector}/{name}": jax.numpy.asarray(part)
        for vector in record.pop("arrays")
        for name, part in shared.named(np.fromfile(save / vector, "<f4")).items()
    }
    shutil.rmtree(save)
    checkpoint.Save(save.resolve(), arrays, {"round": record | {"version": 5}}).wait()
    states = []
    for folder in ("run", "straight"):
        settings = local._server_config(config.load(LocalConfig, "federation.yaml", f"run.dir={folder}"))
        Path(folder, "metrics.jsonl").unlink()
        state = ServerState(Path(folder, "server"), SharedModel(settings), settings)
        states.append((state.digest, state.optimizer.arrays()["velocity"].tobytes(), state.round))
        assert json.loads(Path(folder, "metrics.jsonl").read_text())["heldout_loss"] == then["heldout_loss"]
    assert states[0] == states[1]


def test_a_stored_federation_scores_no_other_text_that_is_not_declared_public(then):
    prepare_text("Text that it never scored.", Path("other"), sequence_length=Sequences("heldout").sequence_length)
    with pytest.raises(InputError, match="not declared public"):
        federate("data.heldout=other")


@pytest.mark.parametrize("path", ["federated_demo", "own.yaml"])
def test_a_federation_that_began_with_the_retired_demo_keeps_its_settings(then, path):
    def loaded(folder):
        settings = config.load(LocalConfig, path, [f"run.dir={folder}", "federation.stop_after=2"])
        return settings.federation.optimizer, settings.federation.stop_after, settings.silos["early"].optimizer.name

    Path("own.yaml").write_text("base: federated_demo")
    assert loaded("new") == ("adamw", 2, "sgd")
    assert loaded("run") == (None, 2, "muon")
    shutil.rmtree("run/server")  # As if it had been stopped while its silos were starting.
    for stored in Path("run/silos").glob("*/config.yaml"):
        stored.write_text("optimizer: {name: muon}")
    assert loaded("run") == (None, 2, "muon")


@pytest.mark.slow
def test_a_stored_federation_with_the_optimizer_on_its_server_resumes(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "federation_2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    then = json.loads(Path("result.json").read_text())
    assert runs.read_report("run")["epsilon"] == pytest.approx(then["epsilon"], abs=0.002)
    assert federate("federation.stop_after=1").weights_digest == then["weights_digest"]
    result = federate()
    assert (result.rounds, result.finished, steps(result)) == (3, True, [3, 6])
