"""The launchers, beside a tools/run that records its arguments and ends as it is told."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.running import wait_for


@pytest.fixture
def launch(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "launch", tmp_path / "launch")
    (tmp_path / "tools").mkdir()

    def launch(line, job):
        (tmp_path / "tools" / "run").write_text(f'#!/usr/bin/env bash\necho "$JAX_PLATFORMS $*"\n{job}\n')
        (tmp_path / "tools" / "run").chmod(0o755)
        script, *arguments = line.split()
        environment = os.environ | {"RESTARTS": "2"}
        command = [tmp_path / "launch" / script, *arguments]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)

    return launch


@pytest.mark.parametrize(("job", "starts", "status"), [("exit 0", 1, 0), ("exit 1", 1, 1), ("kill -KILL $$", 3, 137)])
def test_only_a_killed_job_is_resumed(launch, job, starts, status):
    process = launch("host.sh tpu tiny a=b", job)
    assert process.communicate()[0] == "tpu --extra tpu vaultgemma train tiny a=b\n" * starts
    assert process.returncode == status


def test_sigterm_reaches_the_job_and_waits_for_its_save(launch, tmp_path):
    job = "trap 'sleep 1; echo saved; exit 0' TERM; touch ready; for _ in {1..600}; do sleep 0.1; done"
    process = launch("host.sh cpu tiny", job)
    wait_for((tmp_path / "ready").exists, process)
    process.send_signal(signal.SIGTERM)
    assert process.communicate()[0].endswith("saved\n") and process.returncode == 0


def test_the_gpu_launcher_defaults_to_the_debug_config(launch):
    assert (
        launch("gpu.sh --dry-run data.train=d", "").communicate()[0].endswith("host.sh cuda gpu_debug data.train=d\n")
    )
