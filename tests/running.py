"""A small real run, in this process or through the command line."""

import json
import os
import socket
import subprocess
import sys
import time

import jax

from vaultgemma import config, runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import loader
from vaultgemma.data.prepare import prepare
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.train import loop
from vaultgemma.train.settings import RunConfig

COMMAND = [sys.executable, "-m", "vaultgemma"]
SMALL = (
    "model.layers=1 model.width=16 model.heads=2 model.head_size=8 model.mlp_width=32 optimizer.name=adamw "
    "privacy.batch_size=16 privacy.max_batch_size=48 privacy.noise_multiplier=1 privacy.epsilon=null privacy.steps=6 "
    "optimizer.warmup_steps=2 train.microbatch_size=8 train.checkpoint_every=2"
).split()


def prepare_text(text, out, sequence_length=16, **options):
    source = out.with_suffix(".txt")
    source.write_text(text, encoding="utf-8")
    return prepare([source], out, sequence_length=sequence_length, tokenizer=ByteTokenizer(), filters=False, **options)


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)


def cli_json(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(path, position=0.5):
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= 1
    path.write_bytes(content)


def damage(checkpoint):
    """A bit in every data file: Orbax also writes some that it never reads."""
    for path in (checkpoint / "arrays").rglob("d/*"):
        flip_bit(path)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Run:
    def __init__(self, corpus, path):
        self.corpus, self.path, self.folder = corpus, path, RunFolder(path)
        self.overrides = [f"run.dir={path}", f"data.train={corpus}/train", f"data.heldout={corpus}/heldout", *SMALL]

    def beside(self, name):
        return Run(self.corpus, self.path.with_name(name))

    def config(self, *overrides):
        return config.load(RunConfig, "tiny", [*self.overrides, *overrides])

    def train(self, *overrides, devices=1, stop=None):
        return loop.train(self.config(*overrides), devices=jax.devices()[:devices], stop=stop)

    def arguments(self, *overrides):
        return ["train", "tiny", *self.overrides, *overrides]

    def start(self, *overrides):
        command = [*COMMAND, *self.arguments(*overrides), "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def start_hosts(self, *overrides, each=((), ()), **environment):
        """A process with two devices for each host, which also gets its own overrides from `each`."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = ["--json", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--hosts={len(each)}"]
        return [
            subprocess.Popen(
                [*COMMAND, *self.arguments(*overrides, *own), *job, f"--host-index={index}"],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"} | environment,
            )
            for index, own in enumerate(each)
        ]

    def report(self):
        return runs.read_report(self.path)

    def charged(self):
        return self.folder.open_ledger().draws_spent

    def saved(self):
        return sorted(int(path.name) for path in self.folder.saved())

    def metrics(self):
        path = self.folder.metrics
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


def before_draw(monkeypatch, number, action):
    batches = loader.batches

    def interrupted(*arguments, **options):
        for draw, batch in batches(*arguments, **options):
            if draw == number:
                action()
            yield draw, batch

    monkeypatch.setattr(loader, "batches", interrupted)


def crash(*_):
    raise OSError("the power is out")
