"""What a checkpoint, a resume and `report` cost after 100 steps and after 100,000, in CPU seconds.

usage: tools/run python tools/bench_history.py [--bucket]

A history has a ledger entry and a row of curves every 10 steps, and a milestone every 1,000. With --bucket the runs lie
in the tests' loopback Cloud Storage, and the requests are counted.
"""

import collections
import contextlib
import json
import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vaultgemma import config, runs
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.prepare import prepare
from vaultgemma.privacy import accounting, losses
from vaultgemma.storage import files
from vaultgemma.train import loop
from vaultgemma.train.preflight import Options
from vaultgemma.train.settings import RunConfig

HISTORIES, REPEATS = (100, 100_000), 3
SMALL = (
    "model.layers=1 model.width=16 model.heads=2 model.head_size=8 model.mlp_width=32 privacy.batch_size=4 "
    "privacy.max_batch_size=32 privacy.noise_multiplier=2 privacy.epsilon=null privacy.steps=100100 "
    "train.keep_every=1000 train.heldout_sequences=8"
)


def settings(folder: Path, run: str | Path, *more: str) -> RunConfig:
    places = [f"run.dir={run}", f"data.train={folder}/train", f"data.heldout={folder}/heldout"]
    return config.load(RunConfig, "tiny", [*SMALL.split(), *places, *more])


def with_history(begun: Path, steps: int) -> Path:
    """A copy of a run that has made no step, as if it had made so many."""
    folder = RunFolder(shutil.copytree(begun, begun.with_name(f"run-{steps}")))
    ledger, first = folder.open_ledger(), folder.checkpoint(0)
    row, record = json.loads(folder.metrics.read_text()), checkpoint.read_record(first)
    with folder.metrics.open("a") as rows:
        for step in range(10, steps + 1, 10):
            ledger.spend(through=step)
            print(json.dumps(row | {"step": step, "steps_charged": step}), file=rows)
            if step % 1000 == 0:
                copy = shutil.copytree(first, folder.checkpoint(step), ignore=shutil.ignore_patterns("checkpoint.json"))
                files.write_sealed(copy / "checkpoint.json", record | {"step": step})
    return folder.path


def measure(run_config: RunConfig, requests: list[str]) -> dict[str, tuple[float, int]]:
    """The seconds and the requests of each. A resume lasts until the first step can be sent."""
    costs = {}

    @contextlib.contextmanager
    def timed(name: str, *, is_new_process: bool) -> Iterator[None]:
        for remembering in [*vars(accounting).values(), *vars(losses).values()] if is_new_process else []:
            getattr(remembering, "cache_clear", lambda: None)()
        began, before = time.process_time(), len(requests)
        yield
        costs[name] = time.process_time() - began, len(requests) - before

    with timed("report", is_new_process=True):
        runs.read_report(run_config.run.dir or "")
    with contextlib.ExitStack() as held:
        with timed("resume", is_new_process=True):
            run, paid, advance = held.enter_context(loop.opened(run_config, Options()))
        for name in ("first checkpoint", "later checkpoint"):
            with timed(name, is_new_process=False):
                paid = advance(paid, 1)
                run.saver.wait()
                run.metrics.update_plot()
    return costs


def main(folder: Path, in_bucket: bool) -> None:
    logging.disable(logging.WARNING)  # The copied weights are of step 0, so the history looks like lost steps.
    for name, count in (("train", 2000), ("heldout", 10)):
        digits = np.random.default_rng(count).integers(10, size=(count, 160))
        texts = [{"text": "".join(map(str, text))} for text in digits]
        prepare(texts, folder / name, sequence_length=16, tokenizer="bytes", filters=False, public=name == "heldout")
    loop.train(settings(folder, folder / "begun", "train.stop_after=0"))
    places: dict[int, Any] = {steps: with_history(folder / "begun", steps) for steps in HISTORIES}
    requests: list[str] = []
    if in_bucket:
        sys.path.insert(0, str(Path(__file__).parent.parent))
        import fsspec

        from tests.cloud_storage import CloudStorage

        server = CloudStorage()
        os.environ.update(server.environment())
        fsspec.config.set_conf_env(fsspec.config.conf)
        for path in folder.glob("run-*/**/*"):
            if path.is_file():
                server.put(str(path.relative_to(folder)), path.read_bytes())
        places, requests = {steps: f"gs://bucket/{path.name}" for steps, path in places.items()}, server.requests

    found = collections.defaultdict(list)
    for repeat in range(1 + (1 if in_bucket else REPEATS)):
        for steps, place in places.items():
            for name, cost in measure(settings(folder, place), requests).items():
                if repeat:  # The first compiles.
                    found[name, steps].append(cost[in_bucket])
    for name in dict.fromkeys(name for name, _ in found):
        short, long = (statistics.median(found[name, steps]) for steps in HISTORIES)
        print(f"{name:17} {short:7.3g} {long:7.3g} {'requests' if in_bucket else 's'}  ratio {long / short:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/programs")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        main(Path(scratch), "--bucket" in sys.argv)
