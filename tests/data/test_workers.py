"""Real worker processes, a real kill and a real Ray on loopback."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.corpus import note, prepared, shards_of, write_notes
from tests.running import COMMAND, cli, flip_bit, wait_for
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.stages import job, read, shuffle, workers, write
from vaultgemma.errors import InputError, RunError
from vaultgemma.storage import files


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Each is a piece of its own, with copies of the others' notes. In another process, weights keep them apart."""
    monkeypatch.setattr(read, "_LEAST_PIECE", 9000)
    monkeypatch.setattr(read, "_PER_DOCUMENT", 0)
    return [
        write_notes(tmp_path / f"{part}.jsonl", [(seed % 5, note(seed)) for seed in range(10 * part, 10 * part + 30)])
        for part in range(6)
    ]


def arguments(inputs, out):
    flags = "--seq-len 32 --tokenizer bytes --unit user --user-field user --public-count" + " --weight 1" * len(inputs)
    return ["prepare", *inputs, "--out", out, *flags.split()]


def test_an_interrupted_job_resumes_unless_an_input_has_changed(tmp_path, inputs, monkeypatch):
    expected, documents_of, cleaned = prepared(inputs, tmp_path / "whole"), read.documents_of, []

    def interrupted(work, name):
        cleaned.append(name)
        if len(cleaned) % 4 == 0:
            raise KeyboardInterrupt
        return documents_of(work, name)

    monkeypatch.setattr(read, "documents_of", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            prepared(inputs, tmp_path / "out")
        assert not (tmp_path / "out").exists() and cleaned[-4:] == ["0-0", "1-0", "2-0", "3-0"]
        if len(cleaned) == 4:
            os.utime(inputs[0], ns=(0, 0))
    assert prepared(inputs, tmp_path / "out") == expected and cleaned[8:] == ["3-0", "4-0", "5-0"]


def test_the_work_of_another_release_is_done_again_and_git_never_takes_it(tmp_path, inputs, monkeypatch, caplog):
    caplog.set_level("INFO", "vaultgemma")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "_LAYOUT", 2)
        patch.setattr(read, "documents_of", lambda *_: 1 / 0)
        prepared(inputs[:1], tmp_path / "out")
    assert (tmp_path / ".out.preparing/.gitignore").read_text() == "*\n"
    assert prepared(inputs[:1], tmp_path / "out").documents_kept == 30 and "Starting again" in caplog.text


def test_a_kill_just_after_the_result_appears_leaves_no_work_to_resume(tmp_path, inputs, monkeypatch):
    remove = files.remove
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files, "remove", lambda path: 1 / 0 if path.suffix == ".preparing" else remove(path))
        prepared(inputs, tmp_path / "out")
    expected = shards_of(tmp_path / "out")
    remove(tmp_path / "out")
    prepared(inputs, tmp_path / "out")
    assert shards_of(tmp_path / "out") == expected != {}


def test_processes_give_the_same_shards_as_one_after_a_kill(tmp_path, inputs):
    (tmp_path / "hook.py").write_text(
        "import os, time\n"
        "def wait(text):\n"
        f"    while text.startswith({note(79)!r}) and 'HOLD' in os.environ: time.sleep(1)\n"
        "    return 0\n"
    )
    line = [*arguments(inputs, tmp_path / "out"), "--workers=2", "--filter", "classifier=hook:wait", "--json"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:."}
    process = subprocess.Popen([*COMMAND, *line], env=environment | {"HOLD": ""}, stderr=subprocess.PIPE)
    wait_for(lambda: any(tmp_path.glob(".out.preparing/*/done/clean-4")), process)
    with pytest.raises(InputError, match="Another job"):
        prepared(inputs, tmp_path / "out")
    process.kill()
    process.communicate(timeout=60)  # It returns once the workers, which hold the pipe, are gone too.
    with pytest.raises(InputError, match="not prepared data"):
        Sequences(tmp_path / "out")
    done = cli(*line, env=environment)
    assert done.returncode == 0 and "Resuming" in done.stderr, done.stderr
    assert json.loads(done.stdout) == vars(prepared(inputs, tmp_path / "alone", "user"))
    assert shards_of(tmp_path / "out") == shards_of(tmp_path / "alone")


def dying_once(tmp_path):
    """Flags for a classifier that kills the worker which first meets one note, and notes every text that it sees."""
    (tmp_path / "hook.py").write_text(
        "import os\n"
        "def die(text):\n"
        f"    if text == {note(79)!r} and not os.path.exists({str(tmp_path / 'died')!r}):\n"
        f"        open({str(tmp_path / 'died')!r}, 'w').close()\n"
        "        os.kill(os.getpid(), 9)\n"
        f"    with open({str(tmp_path / 'seen')!r}, 'a') as seen: seen.write('.')\n"
        "    return 0\n"
    )
    return ["--filter", "classifier=hook:die", "--json"]


def test_a_killed_worker_loses_only_the_pieces_in_hand(tmp_path, inputs):
    line = [*arguments(inputs, tmp_path / "out"), "--workers=2", *dying_once(tmp_path)]
    done = cli(*line, env=os.environ | {"PYTHONPATH": f"{tmp_path}:."})
    assert done.returncode == 0 and "A worker was killed" in done.stderr, done.stderr
    assert json.loads(done.stdout) == vars(prepared(inputs, tmp_path / "alone", "user"))
    assert 6 * 30 < (tmp_path / "seen").stat().st_size <= (6 + 2) * 30


@pytest.mark.parametrize("unit", ["sequence", "user"])
def test_a_job_that_is_stopped_again_and_again_does_no_task_twice(tmp_path, inputs, monkeypatch, unit):
    monkeypatch.setattr(shuffle, "_FAN", 2)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    options = {"weights": [1] * 6, "filters": {"near_duplicates": True}}
    expected, attempt, marks = prepared(inputs, tmp_path / "whole", unit, **options), workers._attempt, []

    def stopping(work, call):
        outcome = attempt(work, call)
        marks.append(call.mark)
        if call.number == 0:
            raise KeyboardInterrupt
        return outcome

    monkeypatch.setattr(workers, "_attempt", stopping)
    while not (tmp_path / "out").exists():
        with contextlib.suppress(KeyboardInterrupt):
            assert prepared(inputs, tmp_path / "out", unit, **options) == expected
    assert len(marks) == len(set(marks)) and any("round2" in mark for mark in marks)


def test_damaged_work_is_named(tmp_path, inputs, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(write, "write_all", lambda *_: 1 / 0)
        prepared(inputs, tmp_path / "out")
    flip_bit(next(tmp_path.glob(".out.preparing/*/run_tokens/0")))
    with pytest.raises(RunError, match=r"run_tokens/0 is missing or damaged\. Delete"):
        prepared(inputs, tmp_path / "out")


@pytest.mark.slow
def test_ray_gives_the_same_shards_and_errors_in_a_bucket_and_after_a_kill(tmp_path, inputs, cloud):
    pytest.importorskip("ray")
    # Even with usage statistics off, a Ray head asks cloud metadata services where it is, unless this file exists.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    start = (
        "import ray, sys\n"
        "context = ray.init('local', num_cpus=2, include_dashboard=False, object_store_memory=10**8)\n"
        "print(context.address_info['gcs_address'], flush=True)\n"
        "sys.stdin.read()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
            "HOME": str(tmp_path),
            "PYTHONPATH": f"{tmp_path}:{Path.cwd()}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only.
            "all_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": "127.0.0.1,localhost",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", start], env=environment, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            for path in inputs:
                cloud.put(f"ray/{path.name}", path.read_bytes())
            line = arguments([f"gs://bucket/ray/{path.name}" for path in inputs], "gs://bucket/ray/out")
            done = cli(*line, "--ray", address, *dying_once(tmp_path), env=environment)
            (broken := tmp_path / "broken.jsonl").write_text("\n{")
            refused = cli(*arguments([*inputs, broken], tmp_path / "none"), "--ray", address, env=environment)
        assert not select.select([proxy], [], [], 0)[0]
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == vars(alone := prepared(inputs, tmp_path / "alone", "user"))
    assert alone.dropped == {"exact_duplicate": 100} and 6 * 30 < (tmp_path / "seen").stat().st_size <= 7 * 30
    assert all(cloud.objects[f"ray/out/{name}"][0] == shard for name, shard in shards_of(tmp_path / "alone").items())
    assert refused.returncode == 2 and "broken.jsonl, line 2" in refused.stderr and "Traceback" not in refused.stderr
