"""Real processes, real signals and a disk that really refuses writes."""

import json
import signal
import subprocess
import sys
import time

import pytest

from tests.running import cli, cli_json, wait_for
from vaultgemma import runs
from vaultgemma.storage import files

pytestmark = pytest.mark.slow


def test_sigterm_and_ctrl_c_save_and_the_resumed_run_equals_an_unbroken_one(run):
    settings = ("debug.seed=3", "privacy.steps=60", "train.checkpoint_every=9")
    steps = [0]
    for number in (signal.SIGTERM, signal.SIGINT):
        process = run.start(*settings)
        wait_for(lambda: max(run.saved(), default=0) > steps[-1], process)
        process.send_signal(number)
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0 and "Traceback" not in errors
        steps.append(json.loads(output)["step"])
        assert steps[-1] == run.charged() == run.saved()[-1] < 60
    resumed, unbroken = (cli_json(*each.arguments(*settings)) for each in (run, run.beside("unbroken")))
    assert (resumed["step"], resumed["weights_digest"]) == (60, unbroken["weights_digest"])


def test_ten_kills_always_resume_and_everything_released_was_charged(run):
    settings = ("privacy.steps=60", "privacy.noise_multiplier=null", "privacy.epsilon=2")

    def entries():
        return len(files.entries(run.folder.ledger))

    def saving():
        return {path.name for path in run.folder.checkpoints.glob(".partial*")}

    moments = [
        (run.path.exists, 0),
        (saving, 0),
        (entries, 0),
        (entries, 0.02),
        (saving, 0),
        (saving, 0.05),
        (run.saved, 0),
        (lambda: len(run.metrics()), 0),
        (lambda: len(run.metrics()), 0.3),
        (entries, 0.7),
    ]
    epsilons = []
    for observe, delay in moments:
        before, process = observe(), run.start(*settings)
        wait_for(lambda: (now := observe()) and now != before, process)  # noqa: B023
        time.sleep(delay)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        if entries():
            charged = json.loads(max(run.folder.ledger.glob("*.json")).read_text())["draws"]
            assert max([0, *run.saved(), *(row["steps_charged"] for row in run.metrics())]) <= charged
            epsilons.append(run.report()["epsilon"])
    result = cli_json(*run.arguments(*settings, "train.checkpoint_every=100"))
    assert epsilons == sorted(epsilons) and 0 < epsilons[-1] <= result["epsilon"] <= 2
    assert result["finished"] and result["private"] and 0 < result["step"] < result["steps_charged"] == 60
    assert not saving() and not list(run.folder.checkpoints.glob("*.damaged"))


def test_a_full_disk_fails_loudly_and_loses_no_checkpoint_or_charge(run):
    saved = cli_json(*run.arguments("train.stop_after=2"))
    # Room for a ledger entry, and none for the weights.
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)); import vaultgemma.__main__"
    done = subprocess.run(
        [sys.executable, "-c", limited, *run.arguments()], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1 and "could not be saved" in done.stderr and "Traceback" not in done.stderr
    assert run.charged() == run.saved()[-1] == saved["step"]
    assert runs.load_model(run.path).config.layers == 1

    # Unreadable, unlike a flipped bit, so that Orbax itself fails.
    for path in run.folder.checkpoint(2).rglob("d/*"):
        path.write_bytes(path.read_bytes()[: 2000 if path.stat().st_size > 10_000 else None])
    done = cli(*run.arguments(), "--json")
    assert "00000002 is damaged" in done.stderr and "Traceback" not in done.stderr
    assert (json.loads(done.stdout)["step"], run.charged()) == (4, 6)


def test_no_secret_enters_the_compilation_cache(run, tmp_path, monkeypatch):
    """Entries are keyed by the program, so one that held any of a secret would differ between two secrets."""
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    cli_json(*run.arguments())
    programs = files.entries(tmp_path / "cache")
    assert sum(name.startswith("jit_step") for name in programs) == 1
    cli_json(*run.beside("second").arguments())
    assert files.entries(tmp_path / "cache") == programs
