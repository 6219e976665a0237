"""A small language model on MedQuAD's nine sites: federated, pooled and each alone, at one ε and one total compute.

usage: tools/run python tools/compare_silos.py MEDQUAD.jsonl.gz OUT [ARM | real:ARM]...

Records need `text`, `silo` and `user` (the source page). An arm is a name from `arms`, by default every one. With seed
0, its rate moves by factors of 1.5 until both neighbours are worse, and any other seeds then run at that rate. The runs
are simulated; `real:ARM` makes the arm's first run with `federate` too, and prints both losses. It resumes in OUT, and
processes with different arms may share that folder. The runs have debug seeds; their ε is that of a private run.
"""

import collections
import functools
import gzip
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from simulated_silos import Simulator, read

from vaultgemma import config, runs
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.evals.loss import evaluate_loss
from vaultgemma.federated import local
from vaultgemma.federated.settings import LocalConfig
from vaultgemma.train import texts

ROUNDS, SEQUENCES = 128, 40_704  # Every arm samples so many in all, which is 0.6 of the sites' text.
SCORED = 512  # Held-out sequences of each site.
SPLITS = (2, 4, 8)  # Numbers of equal silos, among which the pooled text is dealt.
COMMON = """
model: {layers: 1, width: 32, heads: 1, head_size: 32, mlp_width: 64, init: local, attention_bias: true,
  tied_embeddings: false, scan_layers: false}
privacy: {epsilon: 2, delta: 1e-5, clip_norm: 0.1, bands: auto}
train: {microbatch_size: 16}
"""
ADAM = {"optimizer": "adamw", "momentum": 0.7, "decay": "linear", "final_fraction": 0.3, "subtract_noise": True}
# From the largest site to the smallest.
RATES_ALONE = (0.04, 0.027, 0.027, 0.018, 0.018, 0.012, 0.012, 0.012, 0.012)
UNEQUAL_STEPS = (1, 1, 2, 2, 4, 4, 8, 8, 8)
LOCAL_ADAM_STEPS, LOCAL_ADAM_BATCHES = (2, 2, 3, 4, 5, 6, 7, 8, 9), (256, 256, 128, 128, 64, 64, 32, 32, 32)


class Arm(NamedTuple):
    rate: float  # The first to try.
    settings: list[dict[str, Any]]  # Later ones win.
    seeds: int = 3
    rate_key: str = "federation.learning_rate"


def prepare_sites(source: Path, out: Path) -> dict[str, int]:
    """Each site's number of sequences, largest first. Of every ten pages, one trains and one is held out."""
    records, pages = collections.defaultdict(list), collections.defaultdict(dict)
    with gzip.open(source, "rt", encoding="utf-8") as file:
        for record in map(json.loads, file):
            site = record["silo"]
            page = pages[site].setdefault(record["user"], len(pages[site]))
            for name in {0: (site, "pooled"), 5: (f"{site}_heldout",)}.get(page % 10, ()):
                records[name].append({"text": record["text"]})
    for count in SPLITS:
        records |= {f"{place}_of_{count}": records["pooled"][place::count] for place in range(count)}
    for name, own in records.items():
        if not (out / name).exists():
            prepare(own, out / name, sequence_length=32, tokenizer="bytes", filters=False, public=True)
    sizes = {site: Sequences(out / site).units for site in pages}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def arms(out: Path, sites: list[str]) -> dict[str, Arm]:
    """A run alone or pooled is a federation of one, with all the compute. So a small site reads its text many times."""

    def silos(names: list[str], rounds: int = ROUNDS) -> dict[str, Any]:
        server = ADAM | {"rounds": rounds, "warmup_rounds": rounds // 16, "average": 1 - 12.8 / rounds}
        epochs = SEQUENCES / sum(Sequences(out / name).units for name in names)
        return {"federation": server, "silo.epochs": epochs, "silos": {n: {"data.train": out / n} for n in names}}

    def by_site(key: str, values: tuple[int, ...]) -> dict[str, int]:
        return {f"silos.{site}.{key}": value for site, value in zip(sites, values, strict=True)}

    nine, no_bands, by_size = silos(sites), {"privacy.bands": 1}, {"federation.weighting": "size"}
    one_batch = {"silo.epochs": None, "privacy.batch_size": round(SEQUENCES / ROUNDS / len(sites))}
    unequal = [silos(sites, 32), by_site("silo.local_steps", UNEQUAL_STEPS)]
    local_adam = [
        {"federation.rounds": 12, "silos": nine["silos"], "optimizer": {"decay": "linear", "final_fraction": 0.2}},
        by_site("silo.local_steps", LOCAL_ADAM_STEPS) | by_site("privacy.batch_size", LOCAL_ADAM_BATCHES) | no_bands,
    ]
    return {
        "pooled": Arm(0.04, [silos(["pooled"])]),
        "federated": Arm(0.027, [nine]),
        **{site: Arm(rate, [silos([site])]) for site, rate in zip(sites, RATES_ALONE, strict=True)},
        "pooled_no_bands": Arm(0.027, [silos(["pooled"]), no_bands]),
        "shared_by_9": Arm(0.027, [nine, {"federation": {"secure_aggregation": True, "honest_silos": 9}}]),
        **{f"{n}_equal": Arm(0.027, [silos([f"{place}_of_{n}" for place in range(n)])], seeds=1) for n in SPLITS},
        "local_adam": Arm(0.02, local_adam, seeds=1, rate_key="optimizer.learning_rate"),
        "server_adam": Arm(0.018, [nine, no_bands, by_size, one_batch], seeds=1),
        "equal_epochs": Arm(0.018, [nine, no_bands, by_size], seeds=1),
        "noise_weights": Arm(0.018, [nine, no_bands], seeds=1),
        "two_sites": Arm(0.06, [silos([sites[0], sites[4]], 32), {f"silos.{sites[4]}.silo.local_steps": 4}], seeds=1),
        "fednova": Arm(0.04, unequal),
        "fedavg": Arm(0.04, [*unequal, {"federation.algorithm": "fedavg"}]),
    }


class Study:
    """Losses are in nats per byte on each site's held-out text, and under "all" their mean by the sites' sizes."""

    def __init__(self, source: Path, out: Path) -> None:
        (out / "runs").mkdir(parents=True, exist_ok=True)
        (out / "common.yaml").write_text(COMMON)
        self.out, self.sizes = out, prepare_sites(source, out)
        self.arms = arms(out, list(self.sizes))

    def tuned_rate(self, name: str) -> float:
        def rate(power: int) -> float:
            return float(f"{self.arms[name].rate * 1.5**power:.2g}")

        def loss(power: int) -> float:
            return self.losses(name, rate(power), 0)["all"]

        best = 0
        for direction in (1, -1):
            while loss(best + direction) < loss(best):
                best += direction
        return rate(best)

    def losses(self, name: str, rate: float, seed: int, *, is_real: bool = False) -> dict[str, float]:
        folder = self.out / "runs" / f"{'real-' if is_real else ''}{name}-{rate:g}-{seed}"
        if not (scores := folder.with_name(f"{folder.name}.json")).exists():
            settings, heldout = self._config(name, rate, seed, folder), [f"{self.out}/{s}_heldout" for s in self.sizes]
            if is_real:
                local.federate(settings)
                model = runs.load_model(folder)
                found = [evaluate_loss(model, text, limit=SCORED).loss for text in heldout]
            else:
                weights = self._simulator.federate(settings)
                found = [self._simulator.loss(weights, read(text, SCORED)) for text in heldout]
            mean = statistics.fmean(found, list(self.sizes.values()))
            scores.write_text(json.dumps({"all": mean, **dict(zip(self.sizes, found, strict=True))}))
        return json.loads(scores.read_text())

    def _config(self, name: str, rate: float, seed: int, folder: Path) -> LocalConfig:
        arm = self.arms[name]
        own = {arm.rate_key: rate, "run.dir": folder, "debug.seed": seed, "train.seed": seed}
        return config.load(LocalConfig, self.out / "common.yaml", [*arm.settings, own])

    @functools.cached_property
    def _simulator(self) -> Simulator:
        silo = self._config("pooled", 1, 0, self.out).silos["pooled"]
        return Simulator(silo.model.resolved(**texts.fixed_by(Sequences(self.out / "pooled"))), silo.privacy.clip_norm)


def main(source: Path, out: Path, chosen: list[str]) -> None:
    study, means = Study(source, out), {}
    if unknown := [asked for asked in chosen if asked.removeprefix("real:") not in study.arms]:
        sys.exit(f"There is no arm {unknown[0]}. Choose from: {', '.join(study.arms)}.")
    print("| Arm | Rate | By seed | All sites | " + " | ".join(study.sizes) + " |")
    for asked in chosen or study.arms:
        if (name := asked.removeprefix("real:")) != asked:
            both = (study.losses(name, study.arms[name].rate, 0, is_real=is_real)["all"] for is_real in (False, True))
            print("{}: {:.4f} simulated, and {:.4f} by federate".format(name, *both), flush=True)
            continue
        rate = study.tuned_rate(name)
        found = [study.losses(name, rate, seed) for seed in range(study.arms[name].seeds)]
        means[asked] = {text: statistics.fmean(losses[text] for losses in found) for text in found[0]}
        by_seed = ", ".join(f"{losses['all']:.4f}" for losses in found)
        row = " | ".join(f"{loss:.3f}" for loss in means[asked].values())
        print(f"| {asked} | {rate:g} | {by_seed} | {row} |", flush=True)
    if means.keys() >= {"pooled", *study.sizes}:
        alone = statistics.median(means[site]["all"] for site in study.sizes)
        for name, losses in means.items():
            share = (alone - losses["all"]) / (alone - means["pooled"]["all"])
            print(f"{name}: {share:.0%} of what pooling gains over the median site alone")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
