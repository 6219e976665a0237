"""Time `train` against the bare step that it runs, on the same batches of random text.

usage: tools/run python tools/bench_train.py [CONFIG] [KEY=VALUE]...
"""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from vaultgemma import config
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import loader
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import loop, memory, texts
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.state import abstract_history, init_state, zeros

STEPS, PAIRS = 20, 5


def main(folder: Path, name: str = "tiny", *overrides: str) -> None:
    paths = [f"run.dir={folder}/run", f"data.train={folder}/data"]
    budget = [f"privacy.steps={STEPS * PAIRS}", f"train.checkpoint_every={STEPS}", "debug.seed=0"]
    run = config.load(RunConfig, name, [*paths, *budget, *overrides])
    length = run.model.sequence_length
    letters = np.random.default_rng(0).integers(97, 123, 100 * run.privacy.batch_size * length, np.uint8)
    (folder / "text.txt").write_bytes(letters.tobytes())
    prepare([folder / "text.txt"], folder / "data", sequence_length=length, tokenizer=ByteTokenizer(), filters=False)
    data, mesh, secret = Sequences(folder / "data"), sharding.make_mesh(), Secret.from_debug_seed(0)
    fitted = texts.resolve(run, data)
    model = fitted.model

    def train_to(step: int) -> float:
        settings = dataclasses.replace(run.train, stop_after=step)
        return loop.train(dataclasses.replace(run, train=settings)).tokens_per_second or 0

    train_to(0)
    mechanism = RunFolder(folder / "run").open_ledger().plan.mechanism
    state = init_state(model, run.optimizer, mesh, 0)
    history = zeros(abstract_history(model, mechanism, mesh))
    size, step = memory.fit_run(fitted, mechanism, (1, length), mesh, memory.available(mesh))
    batches = list(loader.batches(data, mechanism, secret, start=0, microbatch_size=size, mesh=mesh))

    ratios = []
    for start in range(0, STEPS * PAIRS, STEPS):
        trained, began = train_to(start + STEPS), time.perf_counter()
        for draw, batch in batches[start + 1 : start + STEPS]:  # `train` does not time a start's first step either.
            state, history, *_ = step(state, batch, secret.noise_key(draw), np.int32(draw), history)
        jax.block_until_ready(state)
        ratios.append(trained * (time.perf_counter() - began) / ((STEPS - 1) * run.privacy.batch_size * length))
    print(f"train runs at {np.median(ratios):.2f} of the bare step ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
