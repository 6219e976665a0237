"""A small language model on MedQuAD's nine silos: the federated methods, each silo alone and all pooled, at one ε.

usage: tools/run python tools/compare_silos.py MEDQUAD.jsonl.gz OUT [SEED]...

Records need `text`, `silo` and `user` (the source page). It prints a JSON line for each run, and resumes in OUT. The
runs have debug seeds, so that the methods meet the same samples and noise; their ε is that of a private run.
"""

import collections
import dataclasses
import gzip
import json
import sys
from pathlib import Path
from typing import Any

import yaml

from vaultgemma import config
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.federated import local
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.privacy import calibration
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.train import loop, memory
from vaultgemma.train.settings import RunConfig

ROUNDS, EPSILON, DELTA = 12, 2.0, 1e-5
# From the largest silo to the smallest. Small silos make more steps on smaller batches, and so have far more noise.
STEPS = (2, 2, 3, 4, 5, 6, 7, 8, 9)
BATCHES = (256, 256, 128, 128, 64, 64, 32, 32, 32)
SHARED = {
    "model": {"layers": 1, "width": 32, "heads": 2, "head_size": 16, "mlp_width": 64},
    "optimizer": {"name": "adamw", "learning_rate": 0.02, "decay": "linear", "final_fraction": 0.2},
    "train": {"microbatch_size": 32, "heldout_sequences": 512, "checkpoint_every": 1000},
}
METHODS = {
    "fednova": [],
    "fedavg": ["federation.algorithm=fedavg"],
    "fednova_noise": ["federation.algorithm=fednova_noise"],
    "int8": ["federation.compression=int8"],
    "topk": ["federation.compression=topk"],
}


def prepare_silos(source: Path, out: Path) -> list[str]:
    """The silos' names, largest first. Of every 40 pages, 4 train and 1 is held out."""
    texts, pages = collections.defaultdict(list), collections.defaultdict(dict)
    with gzip.open(source, "rt", encoding="utf-8") as file:
        for record in map(json.loads, file):
            page = pages[record["silo"]].setdefault(record["user"], len(pages[record["silo"]]))
            if page % 10 == 0:
                texts[record["silo"]].append(record["text"])
                texts["pooled"].append(record["text"])
            elif page % 40 == 5:
                texts["heldout"].append(record["text"])
    for name, documents in texts.items():
        if not (out / name).exists():
            lines = out / f"{name}.jsonl"
            lines.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
            prepare([lines], out / name, sequence_length=32, tokenizer=ByteTokenizer(), filters=False, public=True)
    return sorted(pages, key=lambda name: -Sequences(out / name).units)


def recipe(folder: Path, batch_size: int, steps: int) -> dict[str, Any]:
    """Calibrated once for all the runs. The cap is wide, so that it needs no search."""
    if not (path := folder.with_suffix(".json")).exists():
        cap = batch_size + 8 * round(batch_size**0.5)
        asked = PrivacyConfig(batch_size=batch_size, max_batch_size=cap, steps=steps, epsilon=EPSILON, delta=DELTA)
        (phase,) = calibration.plan(asked, Sequences(folder).units).phases
        path.write_text(json.dumps(dataclasses.asdict(phase) | {"epsilon": EPSILON, "delta": DELTA}))
    return {"data": {"train": str(folder)}, "privacy": json.loads(path.read_text())}


def compile_each_step_once() -> None:
    """A silo has the same step under every method, and tracing it takes longer than its training."""
    compile_step, steps = memory.fit_run, {}

    def remembered(run: RunConfig, mechanism: Any, *rest: Any) -> Any:
        if mechanism not in steps:
            steps[mechanism] = compile_step(run, mechanism, *rest)
        return steps[mechanism]

    memory.fit_run = remembered


def main(source: Path, out: Path, seeds: list[int]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    compile_each_step_once()
    plans = dict(zip(prepare_silos(source, out), zip(STEPS, BATCHES, strict=True), strict=True))
    alone = {name: recipe(out / name, batch, ROUNDS * steps) for name, (steps, batch) in plans.items()}
    silos = {name: alone[name] | {"silo": {"local_steps": steps}} for name, (steps, _) in plans.items()}
    # As many sequences as all the silos read, in as many steps as the median silo makes.
    pooled = recipe(out / "pooled", sum(steps * batch for steps, batch in plans.values()) // 5, ROUNDS * 5)

    def load(kind: Any, name: str, seed: int, sections: dict[str, Any], *overrides: str) -> Any:
        (path := out / "run.yaml").write_text(yaml.safe_dump(SHARED | sections))
        places = f"run.dir={out}/runs/{name}-{seed}", f"data.heldout={out}/heldout"
        return config.load(kind, path, [*places, f"debug.seed={seed}", f"train.seed={seed}", *overrides])

    def show(name: str, seed: int, result: Any, **more: Any) -> None:
        print(json.dumps({"run": name, "seed": seed, "heldout_loss": result.heldout_loss, **more}), flush=True)

    for seed in seeds:
        for name, overrides in METHODS.items():
            sections = {"federation": {"rounds": ROUNDS}, "silos": silos}
            result = local.federate(load(LocalConfig, name, seed, sections, *overrides))
            spent = max(silo["epsilon"] for silo in result.silos.values())
            show(name, seed, result, epsilon=spent, bytes_received=result.bytes_received)
        for name, sections in ({"pooled": pooled} | alone).items():
            show(name, seed, result := loop.train(load(RunConfig, name, seed, sections)), epsilon=result.epsilon)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(seed) for seed in sys.argv[3:]] or [0])
