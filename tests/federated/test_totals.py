"""The server, its report, its model card and each silo state the same ε, and a silo's times show no sample."""

import json

import jax
import numpy as np
import pytest

from tests import small
from tests.federated.silos import Asker
from tests.running import Run, crash, prepare_text
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.federated import fednova, server
from vaultgemma.privacy import accounting, gradient, report, statement
from vaultgemma.privacy.secret import Secret
from vaultgemma.train import memory

PRIVATE = ("debug.seed=null", "privacy.steps=120", "federation.rounds=1")


def agreed(result, name, folder):
    """The silo's ε, once every place has been seen to state it."""
    stated = {key: result.silos[name][key] for key in ("epsilon", "planned_epsilon")}
    entries = [entry for entry in runs.read_report(result.run_dir)["silos"] if entry["silo"] == name]
    for place in (*entries, runs.read_report(folder), json.loads((folder / "privacy.json").read_text())):
        assert {key: place[key] for key in stated} == stated
    line = f"- {name}: {statement.claim(stated['planned_epsilon'], 1e-4)}"
    assert line in str(result) and line in (RunFolder(result.model).path / "README.md").read_text()
    return stated["epsilon"]


def plan_of(folder):
    return RunFolder(folder).open_ledger().plan.mechanism


def test_a_silo_that_the_starting_weights_were_trained_on(tiny):
    first = Run(tiny.data, tiny.folder / "first")
    first.train(f"data.train={tiny.data}/a", "train.stop_after=1")
    result = tiny.federate(*PRIVATE, f"train.init_from={first.path}")
    own = tiny.folder / "local/silos/a"
    assert agreed(result, "a", own) == accounting.composed([(plan_of(first.path), 1), (plan_of(own), 1)], 1e-4)
    with pytest.raises(InputError, match="one silo's own"):
        first.beside("on").train(f"data.train={tiny.data}/b", f"train.init_from={own}")


def test_two_silos_on_one_folder_and_one_that_starts_again(tiny):
    silos, shared = tiny.folder / "local/silos", f"silos.b.data.train={tiny.data}/a"
    result = tiny.federate(*PRIVATE, shared)
    together = accounting.composed([(plan_of(silos / "a"), 1), (plan_of(silos / "b"), 2)], 1e-4)
    assert agreed(result, "a", silos / "a") == agreed(result, "b", silos / "b") == pytest.approx(together, abs=2e-6)
    founders = [(plan_of(silos / name), 120) for name in "abc"]
    assert result.planned_epsilon == pytest.approx(accounting.composed(founders, 1e-4), abs=2e-6)

    result = tiny.federate(*PRIVATE, shared, "federation.rounds=2", f"silos.c.run.dir={tiny.folder}/again")
    assert agreed(result, "c", tiny.folder / "again") == accounting.composed([(plan_of(silos / "c"), 4)] * 2, 1e-4)
    assert result.planned_epsilon > accounting.composed([*founders, founders[-1]], 1e-4) + 0.01
    assert tiny.folder.joinpath("local").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_new_server_counts_once_each_run_that_an_old_silos_folder_knows_of(tiny):
    silos, shared = tiny.folder / "local/silos", f"silos.b.data.train={tiny.data}/a"
    tiny.federate(*PRIVATE, shared)
    tiny.federate(*PRIVATE, shared, "federation.rounds=2", f"silos.c.run.dir={tiny.folder}/again")
    moved = (f"silos.a.run.dir={silos}/a", f"silos.b.run.dir={silos}/b", f"silos.c.run.dir={tiny.folder}/again")
    for rounds in (1, 2):  # The second start reads what the first has stored.
        result = tiny.federate(*PRIVATE, shared, *moved, f"run.dir={tiny.folder}/new", f"federation.rounds={rounds}")
        assert [run.silo for run in runs.read_lineage(result.run_dir).runs] == ["a", "b", "c", "c"]
    expected = accounting.composed([(plan_of(silos / "c"), 4), (plan_of(silos / "c"), 12)], 1e-4)
    assert agreed(result, "c", tiny.folder / "again") == expected
    assert result.silos["a"]["epsilon"] == runs.read_report(silos / "a")["epsilon"]


def test_the_report_after_a_kill_counts_all_that_was_spent_and_more_rounds_resume(tiny, monkeypatch):
    settings = ("debug.seed=null", "silos.a.silo.local_steps=4", "silos.b.silo.local_steps=4")
    with monkeypatch.context() as killed, pytest.raises(OSError, match="power"):
        killed.setattr(server, "_write", crash)
        tiny.federate(*settings, "federation.stop_after=1")
    assert "No model is stored" in report.in_words(runs.read_report(tiny.folder / "local"))
    tiny.federate(*settings, "federation.stop_after=1")
    with monkeypatch.context() as killed, pytest.raises(OSError, match="power"):
        killed.setattr(fednova, "server_step", crash)
        tiny.federate(*settings)
    found = runs.read_report(tiny.folder / "local")
    assert [silo["steps"] for silo in found["silos"]] == [8, 8, 8]
    assert "The stored model is from round 1." in report.in_words(found)
    result = tiny.federate(*settings, "federation.rounds=20")
    assert result.finished and [silo["steps"] for silo in result.silos.values()] == [12, 12, 12]


def test_a_server_can_tell_a_silo_of_more_runs_and_never_of_fewer(silos):
    asker = Asker(silos)
    own = asker.send("greet").header["profile"]["spending"]
    for told in (own | {"run_id": "old", "draws": 9}, own | {"run_id": "old", "draws": 2}, own | {"draws": 50}):
        assert asker.send("greet", other_runs={"runs": [told], "together": []}).kind == "hello"
    for wrong in ([own | {"run_id": "new", "draws": 1.5}], [own] * 257):
        assert asker.send("greet", other_runs={"runs": wrong, "together": []}).kind == "error"
    found = runs.read_report(silos.tiny.folder / "c")
    assert [run["steps"] for run in found["earlier_runs"]] == [9] and found["steps_charged"] == 0


def test_a_server_takes_only_public_held_out_text_and_stops_when_it_diverges(tiny, tmp_path):
    prepare_text("Nobody has declared this.", tmp_path / "other")
    with pytest.raises(InputError, match="not declared public"):
        tiny.federate(*PRIVATE, f"data.heldout={tmp_path}/other")
    with pytest.raises(DivergedError, match="Round 1 diverged: the loss on random tokens"):
        tiny.federate(*PRIVATE, "data.heldout=null", "federation.learning_rate=1e5")


def test_a_silo_asks_for_steady_steps(silos, monkeypatch):
    asked, fit_run, batches = [], memory.fit_run, loader.batches
    monkeypatch.setattr(memory, "fit_run", lambda *given: asked.append(given[-1]) or fit_run(*given))
    monkeypatch.setattr(
        loader, "batches", lambda *given, **more: asked.append(more["steady"]) or batches(*given, **more)
    )
    silos.start("a")
    assert asked == [True, True]


@pytest.mark.parametrize("size", [0, 3])
def test_a_steady_step_does_the_same_work_for_any_sample(tiny, monkeypatch, size):
    data, read = Sequences(tiny.data / "a"), []
    units = np.where(np.arange(8) < size, np.arange(8), -1).reshape(4, 2)
    expected = loader.read_units(data, units, 1, Secret(), 0)
    monkeypatch.setattr(data, "read", lambda rows, real=data.read: read.append(np.sum(rows >= 0)) or real(rows))
    assert np.array_equal(loader.read_units(data, units, 1, Secret(), 0, steady=True), expected) and read == [8]

    def loss(weights, example):
        jax.debug.callback(read.append, example)
        return weights["w"] * example

    batch = gradient.Batch(np.ones((4, 2), np.float32), units >= 0)
    read.clear()
    objective = gradient.Objective(loss, {"w": np.float32(1)}, None, small.mesh(1), ("fsdp",), steady=True)
    sums = jax.jit(lambda: gradient.clipped_sums(objective, batch, 1))()
    assert float(sums[0]["w"].sum()) == size and len(read) == 8
