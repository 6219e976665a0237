"""`vaultgemma check`: its table, its status, and a planted fault for each check but those of the noise."""

import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import pytest

from tests import small
from tests.evals.broken import FAULTS
from tests.running import COMMAND, SMALL, before_draw, cli
from vaultgemma import bench, config
from vaultgemma.errors import RunError
from vaultgemma.jobs import check, check_sum, check_training
from vaultgemma.model import attention
from vaultgemma.privacy import gradient
from vaultgemma.runtime import sharding
from vaultgemma.train import fused_trial, loop, memory, noise_checks, saving, step
from vaultgemma.train.settings import RunConfig

NOISE = list(noise_checks.CHECKS)
SUMS = ["clipped_sum_vmap", "clipped_sum_bookkeeping"]
ONE_LAYER = dataclasses.replace(small.MODEL, layers=1)
UNIGRAM_LOSS = 5.85  # On the demo's held-out text.
LITTLE = "tiny model.layers=1 model.width=16 model.mlp_width=32 model.vocab_size=64 model.sequence_length=8"
clip_and_sum = gradient.clip_and_sum


SUM_FAULTS = {
    "no_clipping": ("vmap", FAULTS["no_clipping"]),
    "no_cross_terms": ("bookkeeping", FAULTS["no_cross_terms"]),
    "padding_counts": (
        "vmap",
        (gradient, "clip_and_sum", lambda grads, real, *c: clip_and_sum(grads, real | True, *c)),
    ),
}


@pytest.fixture(scope="module")
def half_precision():
    """The tolerance is at its widest here, so a fault that fails it fails in float32 too."""
    return check_sum.SumCheck(dataclasses.replace(ONE_LAYER, dtype="bfloat16"), small.mesh(1))


@pytest.mark.parametrize("method", ["vmap", "bookkeeping"])
def test_the_sum_passes_in_half_precision(half_precision, method):
    assert "bfloat16, plain attention" in half_precision.compare(method)


@pytest.mark.parametrize("fault", SUM_FAULTS)
def test_a_planted_fault_fails_the_sum(half_precision, fault, monkeypatch):
    method, planted = SUM_FAULTS[fault]
    monkeypatch.setattr(*planted)
    with pytest.raises(RunError, match="The sum is off by"):
        half_precision.compare(method)


def test_the_sum_is_computed_with_the_runs_attention_kernel(half_precision, monkeypatch):
    monkeypatch.setattr(attention, "choose", lambda *_: "cudnn")
    monkeypatch.setitem(
        attention.KERNELS, "cudnn", lambda *given: jax.nn.dot_product_attention(*given[:3])
    )  # Not causal.
    with pytest.raises(RunError, match="cudnn attention"):
        half_precision.compare("vmap")


def test_the_sum_is_computed_on_the_runs_mesh_and_with_its_adapters(monkeypatch):
    sums = check_sum.SumCheck(dataclasses.replace(ONE_LAYER, lora_rank=2, lora_targets="attention"), small.mesh(2))
    assert "limit of 0.0001" in sums.compare("vmap")
    monkeypatch.setattr(sharding, "add_lanes", lambda sums, *_: {name: lanes[0] for name, lanes in sums.items()})
    with pytest.raises(RunError, match="The sum is off by"):
        sums.compare("vmap")


def test_one_lane_that_clips_a_little_too_loosely_fails_the_sum(monkeypatch):
    def loose_in_the_first(grads, is_real, clip_norm, *_):
        return clip_and_sum(grads, is_real, clip_norm * jnp.where(jax.lax.axis_index("fsdp") == 0, 1.001, 1))

    monkeypatch.setattr(gradient, "clip_and_sum", loose_in_the_first)
    with pytest.raises(RunError, match=r"up to 1\.00100 of the clip norm"):
        check_sum.SumCheck(dataclasses.replace(ONE_LAYER, dtype="bfloat16"), small.mesh(2)).compare("vmap")


def test_an_accelerator_keeps_the_shapes_that_choose_its_kernels(monkeypatch):
    model = config.load(RunConfig, "vaultgemma_1b").model
    monkeypatch.setattr(sharding, "is_accelerator", lambda _: True)
    reduced = check_sum.reduced(model, small.mesh(1))
    assert reduced == dataclasses.replace(model, layers=2, vocab_size=2**16, bos_id=0, max_logits=reduced.max_logits)
    assert reduced.vocab_size / reduced.max_logits == pytest.approx(model.vocab_size / model.max_logits)


@pytest.fixture
def short_run(run, monkeypatch, tmp_path):
    """The training check, on the small run's text and model."""

    def prepare(_config, folder):
        for part in ("train", "heldout"):
            shutil.copytree(run.corpus / part, folder / part)

    train, shapes = loop.train, [setting for setting in SMALL if setting.startswith("model.")]
    monkeypatch.setattr(check_training, "_prepare", prepare)
    monkeypatch.setattr(check_training, "_SETTINGS", (*shapes, "privacy.clip_norm=0.01", "privacy.bands=1"))
    monkeypatch.setattr(check_training.heldout, "unigram_loss", lambda _: 4.5)  # Bytes that were never seen have 5.6.
    monkeypatch.setattr(check_training, "_STEPS", 12)
    monkeypatch.setattr(loop, "train", lambda config, stop: train(config, devices=jax.devices()[:1], stop=stop))
    return lambda: check_training.train_and_resume(tmp_path / "check", "float32", small.mesh(1), threading.Event())


def test_the_short_run_passes(short_run):
    finding, loss = short_run()
    assert loss < 4.5 and "12 steps, resumed at 6" in finding


def test_a_resume_that_loses_its_weights_fails_the_short_run(short_run, monkeypatch):
    restore = saving._restore

    def forgetful(*arguments):
        state = restore(*arguments)
        return state._replace(weights=jax.tree.map(jnp.zeros_like, state.weights))

    monkeypatch.setattr(saving, "_restore", forgetful)
    with pytest.raises(RunError, match="resumed from other weights"):
        short_run()


@pytest.mark.own_step
def test_a_step_that_learns_nothing_fails_the_short_run(short_run, monkeypatch):
    monkeypatch.setattr(step, "learning_rate", lambda *_: 0.0)
    with pytest.raises(RunError, match="is not under a unigram model's"):
        short_run()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_check_and_leaves_no_files(short_run, monkeypatch, tmp_path, number):
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(noise_checks, "CHECKS", {})
    monkeypatch.setattr(check_sum.SumCheck, "compare", lambda *_: "fine")
    before_draw(monkeypatch, 1, lambda: signal.raise_signal(number))
    name, *overrides = LITTLE.split()
    result = check.check(name, overrides, scratch=str(tmp_path / "scratch"))
    assert not result.passed and list(result.findings.items())[-1] == ("training", "A signal stopped the check.")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.fixture
def without_the_long_checks(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(noise_checks, "CHECKS", {"chacha20": noise_checks.known_answers})
    monkeypatch.setattr(check_sum.SumCheck, "compare", lambda _, method: f"{method} is fine")
    monkeypatch.setattr(check_training, "train_and_resume", lambda *_: ("it learns", 4.5))


def test_it_goes_on_after_a_failure_and_exits_1(call, without_the_long_checks, monkeypatch, tmp_path):
    def broken(_, method):
        if method == "vmap":
            raise ZeroDivisionError("a | b\nc")
        return "fine"

    monkeypatch.setattr(check_sum.SumCheck, "compare", broken)
    status, output, _ = call(f"check {LITTLE} --json --scratch", tmp_path / "scratch")
    result = json.loads(output)
    assert (status, result["passed"], result["device"], result["heldout_loss"]) == (1, False, "1 × cpu", 4.5)
    assert result["checks"] == {"chacha20": True, SUMS[0]: False, SUMS[1]: True, "training": True}
    assert result["skipped"] == ["speed"] and not list(tmp_path.glob("scratch/*"))

    status, table, errors = call(f"check {LITTLE}")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("|")]
    assert [row[1] for row in rows[2:]] == ["passed", "FAILED", "passed", "passed", "skipped"]
    assert rows[3][3] == "ZeroDivisionError: a / b c" and f"jax {jax.__version__}" in table
    assert status == 1 and "Traceback" not in errors


def test_an_accelerators_step_is_timed_and_one_that_does_not_fit_fails(without_the_long_checks, monkeypatch):
    monkeypatch.setattr(sharding, "is_accelerator", lambda _: True)
    monkeypatch.setattr(check, "_SEARCH_SECONDS", 0)
    monkeypatch.setattr(bench, "_matmul_peak", lambda *_: 1e12)
    name, *overrides = LITTLE.split()
    result = check.check(name, overrides)
    assert result.passed and result.checks["speed"] and result.speed.tokens_per_second > 0
    assert all(words in str(result) for words in ("tokens/s", "of non-private", "measured peak of 1.0", "GiB", " ms"))

    monkeypatch.setattr(memory, "available", lambda _: 1000)
    result = check.check(name, overrides)
    assert not result.passed and not result.checks["speed"] and "GiB on each device" in result.findings["speed"]
    result = check.check(None, overrides)
    assert result.passed and result.skipped == ["speed"] and "does not fit" in result.findings["speed"]


def test_a_gpu_also_checks_the_kernel_for_fused_norms(without_the_long_checks, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda _: "gpu")
    monkeypatch.setattr(check, "_speed", lambda *_: "fast")
    monkeypatch.setattr(fused_trial, "seconds", lambda *_: (1, 2))
    monkeypatch.setattr(check_sum.SumCheck, "__init__", lambda *_: None)
    result = check.check(None)
    assert result.passed and result.findings["clipped_sum_fused"] == "fused is fine"
    assert "against" in result.findings["fused_norms"]
    result = check.check(None, ["model.dtype=float32"])
    assert result.skipped == ["fused_norms", "clipped_sum_fused"] and "bfloat16" in result.findings["fused_norms"]


def test_a_backend_that_cannot_start_is_a_failure_in_the_table():
    done = cli("check", env=os.environ | {"JAX_PLATFORMS": "absent"})
    assert done.returncode == 1 and "FAILED" in done.stdout and "absent" in done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_without_the_data_libraries_it_checks_the_rest_and_says_what_it_skipped():
    absent = "array_record cryptography dp_accounting grain jax_privacy jaxtyping matplotlib sentencepiece".split()
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import vaultgemma.__main__"
    done = subprocess.run([sys.executable, "-c", script, "check", *LITTLE.split(), "--json"], capture_output=True)
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["checks"] == dict.fromkeys(NOISE + SUMS, True)
    assert result["skipped"] == ["training", "speed"] and result["heldout_loss"] is None
    assert result["findings"]["training"].partition(" ")[0].partition(".")[0] in absent


@pytest.mark.slow
def test_the_command_passes_as_users_run_it():
    done = cli("check", "--json", env=os.environ | {"XLA_FLAGS": ""})
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["passed"], result["findings"]
    assert list(result["checks"])[:8] == [*NOISE, *SUMS, "training"] and result["heldout_loss"] < UNIGRAM_LOSS


@pytest.mark.slow
@pytest.mark.hosts
def test_two_hosts_make_every_check_and_learn_of_each_others_failures(corpus, tmp_path):
    """They stand in for accelerators, train on the small run's text, and on the second alone one check crashes."""
    (tmp_path / "sitecustomize.py").write_text(
        "import shutil, sys\n"
        "from vaultgemma.runtime import sharding\n"
        "from vaultgemma.jobs import check, check_sum, check_training\n"
        "sharding.is_accelerator, check._SEARCH_SECONDS, check_training._STEPS = lambda _: True, 0, 12\n"
        f"check_training._prepare = lambda _, to: str(shutil.copytree({str(corpus)!r}, to, dirs_exist_ok=True))\n"
        "check_training._SETTINGS = ('model.layers=1', 'model.width=16', 'model.mlp_width=32')\n"
        "check_training.heldout.unigram_loss = lambda _: 4.5\n"
        "compare = check_sum.SumCheck.compare\n"
        "def spoilt(sums, method):\n"
        "    if method != 'vmap' and '--host-index=1' in sys.orig_argv:\n"
        "        sums._gradients = None\n"
        "    return compare(sums, method)\n"
        "check_sum.SumCheck.compare = spoilt\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ["--json", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2", f"--scratch={tmp_path}/s"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": f"{tmp_path}:."}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    command = [*COMMAND, "check", *LITTLE.split(), "mesh.model=2", *job]
    hosts = [subprocess.Popen([*command, f"--host-index={index}"], **pipes) for index in range(2)]
    try:
        (output, errors), (silence, table) = (host.communicate(timeout=300) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [1, 1] and not silence, errors + table
    result = json.loads(output)
    assert result["checks"] == dict.fromkeys([*NOISE, *SUMS, "training", "speed"], True) | {SUMS[1]: False}, table
    assert result["findings"][SUMS[1]].endswith("not iterable (On host 1.)") and "FAILED" in table
    assert result["device"] == "4 × cpu" and not list((tmp_path / "s").iterdir())
