"""Benchmark scores, through lm-evaluation-harness."""

import collections
import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from vaultgemma.errors import InputError, check_range
from vaultgemma.evals import task_files as local
from vaultgemma.model.pretrained import Model

PRESET = "vaultgemma"
_PRESET_SHOTS = {
    "arc_challenge": 0,
    "arc_easy": 0,
    "hellaswag": 0,
    "piqa": 0,
    "social_iqa": 0,
    "boolq": 0,
    "triviaqa": 5,
}


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Each by the name of a task."""

    results: dict[str, dict[str, float]]  # Also by the name of a group. A metric's standard error is METRIC_stderr.
    rows: dict[str, int]  # That were scored.
    shots: dict[str, int]


class Benchmarks:
    """Tasks with their data, loaded and checked once, to score any number of models."""

    def __init__(
        self, tasks: str | Sequence[str], *, task_files: str | Path | None = None, shots: int | None = None
    ) -> None:
        """Load the tasks, and download their data unless `task_files` has it.

        Args:
            tasks: The harness's names of tasks, groups or tags, as a list or with commas. PRESET is the published set.
            task_files: A folder of local files to read the tasks' rows from.
            shots: How many solved examples go before each question. By default, each task has its own number.
        """
        check_range("--shots", shots, at_least=0)
        if isinstance(tasks, str):
            tasks = tasks.replace(",", " ").split()
        if not tasks:
            raise InputError(f"--tasks names no task. Give names with commas between them, or {PRESET}.")
        wanted: dict[str, int | None] = {}
        for name in tasks:
            if name == PRESET:
                wanted |= _PRESET_SHOTS
            else:
                wanted[name] = _PRESET_SHOTS.get(name)
        if shots is not None:
            wanted = dict.fromkeys(wanted, shots)
        rows = None if task_files is None else local.read(task_files, list(wanted))
        self.tasks = _harness().load(wanted, rows)  # As `lm_eval.evaluate` takes them.

    def score(self, model: Model, *, limit: int | None = None) -> Scores:
        """On all the rows of each task, or its first `limit`."""
        check_range("--limit", limit, at_least=1)
        harness = _harness()
        outcome = harness.run(harness.HarnessModel(model), self.tasks, limit)
        results = {name: _metrics(values) for name, values in outcome["results"].items()}
        return Scores(
            results={name: metrics for name, metrics in results.items() if metrics},
            rows={name: outcome["n-samples"][name]["effective"] for name in self.tasks["tasks"]},
            shots={name: outcome["n-shot"][name] for name in self.tasks["tasks"]},
        )


def _harness() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # The harness would fork to bootstrap, which can deadlock JAX.
    try:
        from vaultgemma.evals import harness
    except ImportError as error:
        raise InputError(f"--tasks needs the eval extra ({error}). Run: pip install 'vaultgemma[eval]'") from None
    return harness


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """The harness's keys are METRIC,FILTER. The filter stays only where a metric has several."""
    metrics = {key: key.partition(",")[0] for key in values if "," in key}
    filters = collections.Counter(metrics.values())
    found = {}
    for key, metric in metrics.items():
        if isinstance(values[key], numbers.Real) and math.isfinite(values[key]):
            name = metric if filters[metric] == 1 else key
            found[name] = float(values[key])
    return found
