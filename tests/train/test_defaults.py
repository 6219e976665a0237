"""With no option set, a run neither leaks nor loses what it has paid for."""

import re
import resource
import shutil
import time

import pytest
import tensorstore

from tests.running import crash
from vaultgemma import config, runs
from vaultgemma.checkpoints import checkpoint
from vaultgemma.errors import DivergedError, InputError, RunError
from vaultgemma.privacy.settings import uncalibrated
from vaultgemma.storage import digests
from vaultgemma.train import results
from vaultgemma.train.settings import RunConfig


@pytest.mark.parametrize(("units", "delta"), [(1000, 1e-5), (950_001, 1 / 950_001)])
def test_delta_follows_the_size_of_the_data(units, delta):
    asked = config.load(RunConfig, "tiny", ["privacy.epsilon=null", "privacy.noise_multiplier=9", "privacy.steps=1"])
    assert uncalibrated(asked.privacy, units).delta == delta


def test_a_large_delta_is_refused_for_a_new_run_and_a_begun_one_keeps_its_own(run, ask):
    with pytest.raises(InputError, match=r"privacy.delta is 0.1, which is over 10/N.* privacy.delta=null for 1e-05"):
        run.train("privacy.delta=0.1")
    with pytest.raises(InputError, match="any noise would give ε = 0"):
        run.train("privacy.delta=0.009", "privacy.batch_size=4", "privacy.steps=2")
    assert not run.path.exists()
    assert ask("epsilon --dataset-size 200 --batch-size 8 --steps 2 --delta 0.1 --noise-multiplier 1")["epsilon"] == 0
    run.train("privacy.delta=1e-3", "train.stop_after=0")
    assert run.train("train.stop_after=0").delta == 1e-3
    with pytest.raises(InputError, match=r"privacy.delta changed"):
        run.train("privacy.delta=1e-5")


def test_an_epsilon_is_refused_for_a_run_that_cannot_have_one(run, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: gpu_debug\nprivacy: {epsilon: 2}")
    for name, asked in [("gpu_debug", ["privacy.epsilon=2"]), (tmp_path / "mine.yaml", [])]:
        with pytest.raises(InputError, match=r"NOT be private.* debug.raw_metrics=false debug.nan_check=false"):
            config.load(RunConfig, name, asked)
    (tmp_path / "mine.yaml").write_text("base: tiny\nprivacy: {epsilon: 2, enabled: false}")
    for name, asked in [("tiny", ["privacy.enabled=false", "privacy.epsilon=2"]), (tmp_path / "mine.yaml", [])]:
        with pytest.raises(InputError, match=r"privacy.enabled=true"):
            config.load(RunConfig, name, asked)
    (tmp_path / "mine.yaml").write_text(config.dump(debugged := config.load(RunConfig, "gpu_debug")))
    assert config.load(RunConfig, tmp_path / "mine.yaml") == debugged
    assert config.load(RunConfig, "tiny", ["privacy.enabled=false"]).privacy.epsilon == 2
    run.train("train.stop_after=0")
    assert run.config("debug.nan_check=true", "privacy.epsilon=2").debug.nan_check


@pytest.mark.parametrize(
    ("rate", "heldout", "finding"),
    [(1e20, None, "a weight has reached"), (50, None, "held-out loss is"), (50, "null", "loss on random tokens")],
)
def test_a_dead_run_stops_and_keeps_its_last_good_checkpoint(run, rate, heldout, finding):
    settings = ["train.keep_checkpoints=1", *[f"data.heldout={heldout}"] * bool(heldout)]
    good = run.train(*settings, "train.stop_after=2")
    with pytest.raises(DivergedError, match=finding):
        run.train(*settings, f"optimizer.learning_rate={rate}")
    assert (run.charged(), run.saved()) == (4, [2])
    assert run.train(*settings, "train.stop_after=2").weights_digest == good.weights_digest


def test_the_best_checkpoint_stays_and_can_be_exported(run, monkeypatch, ask, call):
    losses = {0: 1.0, 1: 3.0, 2: 2.0, 3: 2.5, 4: 3.0, 5: 4.0, 6: 4.5}
    monkeypatch.setattr(results, "evaluate", lambda _, state: losses[int(state.step)])
    settings = "train.checkpoint_every=1", "train.keep_checkpoints=1"
    best = run.train(*settings, "train.stop_after=2")
    assert run.train(*settings).best_step == 2 and run.saved() == [2, 6]
    exported = ask(f"export {run.path}@best --out best")
    assert exported["step"] == runs.load_model(f"{run.path}@2").step == 2 and exported["epsilon"] > best.epsilon
    assert digests.sha256(runs.load_model("best").weights) == best.weights_digest
    assert "one of its steps: 2, 6" in call(f"export {run.path}@3 --out other")[2]
    assert call(f"report {run.path}@3")[0] == 2
    assert "Leave out @2" in call("export best@2 --out other")[2]


def test_a_resume_clears_unfinished_checkpoints_and_proves_that_it_can_save(run, monkeypatch):
    run.train("train.stop_after=4")
    (run.folder.checkpoint(4) / "checkpoint.json").unlink()
    (run.folder.checkpoints / ".partial-00000004").touch()
    with monkeypatch.context() as full:
        full.setattr(checkpoint.ocp.AsyncCheckpointer, "save", crash)
        with pytest.raises(RunError, match="could not be saved"):
            run.train()
    assert run.charged() == 4 and not run.folder.checkpoint(4).exists()
    run.train()
    assert sorted(path.name for path in run.folder.checkpoints.iterdir()) == ["00000000", "00000002", "00000006"]


def test_a_finished_run_refuses_settings_that_it_would_not_use(run):
    run.train()
    with pytest.raises(InputError, match=r"optimizer.learning_rate changed"):
        run.train("optimizer.learning_rate=0.5")
    with pytest.raises(InputError, match=r"privacy.steps changed.* train.init_from"):
        run.train("privacy.steps=9")
    assert run.train("train.checkpoint_every=1").finished


def test_a_run_folder_is_closed_holds_no_time_and_its_process_dumps_no_core(run):
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (most, most))
    run.train("train.stop_after=2")
    assert resource.getrlimit(resource.RLIMIT_CORE)[0] in (0, 1)
    assert run.path.stat().st_mode & 0o777 == 0o700

    now, arrays = time.time(), shutil.copytree(run.folder.checkpoint(2), run.path.with_name("copy")) / "arrays"
    texts = b" ".join(
        path.read_bytes() for path in arrays.parent.rglob("*") if path.is_file() and path.parent.name != "d"
    )
    assert not [number for number in re.findall(rb"\b\d{19}\b", texts) if abs(int(number) / 1e9 - now) < 1e6]
    (manifest,) = arrays.rglob("manifest.ocdbt")
    versions = tensorstore.ocdbt.dump(tensorstore.KvStore.open(f"file://{manifest.parent}/").result()).result()
    assert 0 < max(version["commit_time"] for version in versions["versions"]) < 100
