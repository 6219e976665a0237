"""The drill: four hosts train in a bucket through five kinds of trouble, and only launch/host.sh restarts them.

| Start | What the test does | How the start ends |
|---|---|---|
| 1 | SIGTERM to one host | All save, and exit 76 |
| 2 | SIGKILL to one host, during a charge | The others exit 75 |
| 3 | The bucket serves gibberish until the run has rolled back. Then one read hangs | All exit 75 |
| 4 | Every request fails for a moment | The budget is spent |
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.running import Run, prepare_text
from vaultgemma import runs

HOSTS, STEPS, EPSILON = 4, 72, 8
SETTINGS = (
    f"privacy.steps={STEPS} privacy.epsilon={EPSILON} privacy.noise_multiplier=null privacy.max_batch_size=null "
    "optimizer.learning_rate=0.1 optimizer.decay=none train.heldout_sequences=8 train.checkpoint_every=8 "
    "train.keep_checkpoints=1 train.keep_every=16 train.log_every=4 train.spike_patience=1 train.step_timeout=30 "
    "data.local_cache=false"  # Every step reads from the bucket, so that a read can hang.
).split()
SHARD = "drill/data/train/sequences-00000.array_record"


class Job:
    """A launcher for each host. Their tools/run starts this environment's Python, and builds none."""

    def __init__(self, folder, arguments):
        self._folder = folder
        shutil.copytree(Path(__file__).parent.parent / "launch", folder / "launch")
        (folder / "tools").mkdir()
        (folder / "tools" / "run").write_text(
            f'#!/usr/bin/env bash\necho $$ > "$PID_FILE"\nexec {shlex.quote(sys.executable)} -m "$@"\n'
        )
        (folder / "tools" / "run").chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = ["--json", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--hosts={HOSTS}"]
        self.launchers = []
        for host in range(HOSTS):
            command = [folder / "launch" / "host.sh", "cpu", *arguments, *joining, f"--host-index={host}"]
            own = {"PID_FILE": f"{folder}/{host}.pid", "PAUSE": "15", "RESTARTS": "2", "JAX_NUM_CPU_DEVICES": "1"}
            with (folder / f"{host}.out").open("w") as output, (folder / f"{host}.log").open("w") as errors:
                options = {"env": os.environ | own, "stdout": output, "stderr": errors, "start_new_session": True}
                self.launchers.append(subprocess.Popen(command, **options))

    def send(self, host, number):
        os.kill(int((self._folder / f"{host}.pid").read_text()), number)

    def logs(self):
        return [(self._folder / f"{host}.log").read_text() for host in range(HOSTS)]

    def statuses(self, start):
        """Each host's, once all have ended that start."""
        deadline = time.monotonic() + 900
        while True:
            ended = [re.findall(r"ended with status (\d+); starting it again", log) for log in self.logs()]
            if all(len(own) >= start for own in ended):
                return [int(own[start - 1]) for own in ended]
            is_alive = all(launcher.poll() is None for launcher in self.launchers)
            assert is_alive and time.monotonic() < deadline, "\n".join(self.logs())
            time.sleep(0.2)

    def result(self):
        assert [launcher.wait(900) for launcher in self.launchers] == [0] * HOSTS, "\n".join(self.logs())
        return json.loads((self._folder / "0.out").read_text().splitlines()[-1])

    def close(self):
        for launcher in self.launchers:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)
                launcher.wait()


class Cue:
    """For `cloud.interfere`: `act` within the request that completes a sequence, so that the run cannot get ahead."""

    def __init__(self, *patterns, act):
        self._patterns, self._act, self._lock = list(patterns), act, threading.Lock()

    def __call__(self, request, body):
        with self._lock:
            text = request + body[:1000].decode("latin-1")  # An upload's name may be in its body.
            if not self._patterns or not re.search(self._patterns[0], text, re.DOTALL):
                return None
            self._patterns.pop(0)
            if self._patterns:
                return None
        return self._act()


SAVED = r"^POST .*drill/run/checkpoints/0*[1-9]\d*/checkpoint\.json"
CHARGED = r"^POST .*drill/run/ledger/"
ROLLED_BACK = r"^POST .*drill/run/rollbacks"


@pytest.mark.slow
def test_four_hosts_get_through_a_preemption_a_kill_a_spike_a_hang_and_an_outage(cloud, corpus, tmp_path, monkeypatch):
    for name in ("train", "heldout"):
        cloud.upload(corpus / name, f"drill/data/{name}")
    prepare_text("~" * (corpus / "train.txt").stat().st_size, tmp_path / "gibberish")
    text, gibberish = cloud.objects[SHARD][0], (tmp_path / "gibberish" / Path(SHARD).name).read_bytes()
    run, refused, test_ended = Run("gs://bucket/drill/data", "gs://bucket/drill/run"), [], threading.Event()

    def begin_outage():
        until = time.monotonic() + 2

        def refuse(request, _):
            if time.monotonic() < until or not any(map(re.compile("POST").match, refused)):
                refused.append(request)
                return 503
            return None

        cloud.interfere = refuse

    monkeypatch.setattr(cloud, "interfere", Cue(SAVED, act=lambda: job.send(1, signal.SIGTERM)))
    with contextlib.closing(Job(tmp_path, run.arguments(*SETTINGS)[1:])) as job, contextlib.ExitStack() as stack:
        stack.callback(test_ended.set)
        assert job.statuses(1) == [76] * HOSTS
        cloud.interfere = Cue(SAVED, CHARGED, act=lambda: job.send(HOSTS - 1, signal.SIGKILL))
        assert run.charged() == run.saved()[-1]

        assert job.statuses(2) == [75] * (HOSTS - 1) + [128 + signal.SIGKILL], "\n".join(job.logs())
        cloud.interfere = Cue(ROLLED_BACK, f"^GET .*{SHARD}", act=test_ended.wait)
        cloud.put(SHARD, gibberish)
        assert run.charged() > run.saved()[-1]

        assert job.statuses(3) == [75] * HOSTS, "\n".join(job.logs())
        cloud.interfere = Cue(SAVED, CHARGED, act=begin_outage)
        cloud.put(SHARD, text)
        result = job.result()

    for log in job.logs():
        assert log.count("starting it again") == 3 and "stack trace" not in log and "Traceback" not in log, log
        assert "The job is stuck" in log and "data/loader.py" in log and "Run the same command" in log, log
    assert refused

    rows, [rollback] = run.metrics(), run.folder.rollbacks().made
    losses = {row["step"]: row["heldout_loss"] for row in rows if row.get("heldout_loss")}
    # By chance the gibberish does more than a spike, and a checkpoint that has diverged writes no row.
    spiked = [row["heldout_loss"] for row in rows if row["steps_charged"] == rollback.steps_charged]
    spiked += map(float, re.findall(r"held-out loss is ([\d.]+), where a blind guess", job.logs()[0]))
    assert rollback.cause == "spike" and spiked[0] > 1.2 * losses[rollback.step]
    assert result["heldout_loss"] < 0.8 * losses[0]

    report, last = run.report(), result["step"]
    assert report["private"] and 0.9 * EPSILON < report["epsilon"] == result["epsilon"] <= EPSILON
    assert last < report["steps_charged"] == run.charged() == STEPS

    assert runs.read_model(run.path).step == last
    milestones = range(16, last + 1, 16)
    assert len(milestones) >= 2 and [runs.read_model(f"{run.path}@{step}").step for step in milestones] == [*milestones]

    assert {*range(0, last, 4), last} <= {row["step"] for row in rows}
    for name in ("steps_charged", "epsilon"):
        assert [row[name] for row in rows] == sorted({row[name] for row in rows})
