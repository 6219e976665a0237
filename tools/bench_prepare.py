"""Time `prepare` with the default filters on growing amounts of distinct text, and watch its memory.

usage: tools/run python tools/bench_prepare.py [--megabytes 20 200] [FLAG OF PREPARE]...

A document is eight random sentences of the demo's speeches, and a user owns about ten. The tokenizer has 8,192 pieces.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from vaultgemma.data import tokenizer
from vaultgemma.data.speeches import speeches


def write_text(path: Path, megabytes: int) -> None:
    text = " ".join(speech.read_text(encoding="utf-8") for speech in speeches().train)
    sentences, rng, written = re.split(r"(?<=\.)\s+", text), random.Random(0), 0
    with path.open("w") as file:
        while written < megabytes * 10**6:
            document = " ".join(rng.choices(sentences, k=8))
            file.write(json.dumps({"text": document, "user": rng.randrange(80 * megabytes)}) + "\n")
            written += len(document.encode())


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds on the clock and of processor time, and the most megabytes that the processes held together."""
    began, before, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - began, sum(os.times()[2:4]) - before, peak / 1e6


def main(folder: Path, sizes: list[int], flags: list[str]) -> None:
    tokenizer.train(speeches().public, folder / "t.model", 8192, public=True)
    if not any(flag.startswith("--unit") for flag in flags):
        flags = ["--unit", "sequence", *flags]
    for size in sizes:
        write_text(folder / "text.jsonl", size)
        command = f"-m vaultgemma prepare {folder}/text.jsonl --out {folder}/{size} --tokenizer {folder}/t.model"
        seconds, busy, memory = measure([sys.executable, *command.split(), "--seq-len", "1024", *flags])
        print(f"{size} MB: {seconds:.1f} s, {size / busy:.2f} MB per second of a core, {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), arguments.megabytes, others)
