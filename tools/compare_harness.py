"""Score a Hugging Face model through our adapter and through the harness's own `hf` backend, on the same rows.

usage: tools/run --extra compare python -m tools.compare_harness TASK_FILES [--model M] [--tasks A,B] [--limit N]

Both run in float32 on the CPU, and the tasks must be multiple choice. It fails if a score differs by over one row.
"""

import argparse
import sys
import time
from typing import Any

import jax
import numpy as np
from lm_eval.models.huggingface import HFLM

from vaultgemma import runs
from vaultgemma.evals import harness
from vaultgemma.evals.benchmarks import Benchmarks


def scored(name: str, backend: Any, benchmarks: Benchmarks, limit: int) -> dict[str, list[dict[str, Any]]]:
    start = time.process_time()
    samples = harness.run(backend, benchmarks.tasks, limit, log_samples=True)["samples"]
    print(f"{name}: {time.process_time() - start:.0f} CPU seconds")
    return samples


def log_likelihoods(rows: list[dict[str, Any]]) -> np.ndarray:
    return np.array([total for row in rows for total, _ in row["filtered_resps"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task_files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tasks", default="piqa,arc_easy")
    parser.add_argument("--limit", type=int, default=200)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    benchmarks = Benchmarks(options.tasks.split(","), task_files=options.task_files)
    adapter = harness.HarnessModel(runs.load_model(options.model, dtype="float32"))
    ours = scored("ours", adapter, benchmarks, options.limit)
    theirs = scored("hf", HFLM(options.model, dtype="float32", device="cpu", batch_size=16), benchmarks, options.limit)
    most_apart = 0
    for task, rows in ours.items():
        gap = np.abs(log_likelihoods(rows) - log_likelihoods(theirs[task])).max()
        print(f"{task}: {len(rows)} rows; log-likelihoods differ by at most {gap:.1e}")
        for metric in rows[0]["metrics"]:
            own, other = (np.array([row[metric] for row in side], int) for side in (rows, theirs[task]))
            print(f"  {metric}: ours {own.sum()} right, hf {other.sum()}; {(own != other).sum()} rows differ")
            most_apart = max(most_apart, abs(int(own.sum() - other.sum())))
    sys.exit(most_apart > 1)


if __name__ == "__main__":
    main()
