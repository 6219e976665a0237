"""What a round costs beside its training step, early and late in a federation of one-step rounds.

usage: tools/run python tools/bench_rounds.py [--config federated_demo] [--rounds 200] [KEY=VALUE]...

Overhead is all of a round outside the silos' compiled steps: sampling, charges, messages, the server's step, its save
and its held-out loss, and the checkpoints and plots that fall due. Wall time is the figure for an idle machine.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from vaultgemma import config
from vaultgemma.federated import local
from vaultgemma.federated.saves import ServerState
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.train import memory

WARM_UP = 3  # Rounds, in which the programs are compiled.
PARTS = 2


class Mark(NamedTuple):
    """At the end of a round. Times are wall and CPU seconds."""

    in_all: np.ndarray
    in_steps: np.ndarray


def now() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def kib_in(folder: Path) -> int:
    return sum(path.stat().st_blocks for path in folder.rglob("*") if path.is_file()) // 2


def measure(settings: LocalConfig, ends: list[int]) -> tuple[list[Mark], list[tuple[int, int]]]:
    """A mark for each round; and after each round in `ends`, the KiB in the ledgers and in the rest of the folder."""
    marks, sizes, in_steps, uncounted = [], [], np.zeros(2), np.zeros(2)
    compile_for_run, end_round, folder = memory.compile_for_run, ServerState.end_round, Path(settings.run.dir or "")

    def compile_timed(*arguments: Any) -> Any:
        size, step = compile_for_run(*arguments)

        def timed(*inputs: Any) -> Any:
            began = now()
            stepped = jax.block_until_ready(step(*inputs))
            in_steps[:] += now() - began
            return stepped

        return size, timed

    def end_marked(state: ServerState, *arguments: Any) -> None:
        end_round(state, *arguments)
        ended = now()
        marks.append(Mark(ended - uncounted, in_steps.copy()))
        if state.round in ends:
            ledgers = sum(map(kib_in, folder.glob("silos/*/ledger")))
            sizes.append((ledgers, kib_in(folder) - ledgers))
            uncounted[:] += now() - ended

    timing = mock.patch.object(memory, "compile_for_run", compile_timed)
    with timing, mock.patch.object(ServerState, "end_round", end_marked):
        local.federate(settings)
    return marks, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="federated_demo")
    parser.add_argument("--rounds", type=int, default=200, help="that are timed")
    options = parser.parse_args()
    logging.basicConfig()
    bounds = [WARM_UP + options.rounds * part // PARTS for part in range(PARTS + 1)]
    with tempfile.TemporaryDirectory(dir=".") as folder:  # Not in /tmp, which may be memory.
        names = config.load(LocalConfig, options.config, options.overrides).silos
        one_step = [f"silos.{name}.silo.local_steps=1" for name in names]
        # One more, since the last round ends with every silo's checkpoint and the full held-out loss.
        own = [f"run.dir={folder}", f"federation.rounds={bounds[-1] + 1}"]
        marks, sizes = measure(config.load(LocalConfig, options.config, [options.overrides, one_step, own]), bounds[1:])

    print("| Rounds | A round, wall ms | Overhead | A round, CPU ms | Overhead | Ledgers, KiB | The rest, KiB |")
    print("|---|---|---|---|---|---|---|")
    for first, last, (ledgers, rest) in zip(bounds, bounds[1:], sizes, strict=False):
        whole, steps = np.subtract(marks[last - 1], marks[first - 1])
        each, share = 1000 * whole / (last - first), 1 - steps / whole
        times = " | ".join(f"{each[clock]:.0f} | {share[clock]:.1%}" for clock in range(2))
        print(f"| {first + 1} to {last} | {times} | {ledgers:,} | {rest:,} |")


if __name__ == "__main__":
    main()
