"""Recipes at the demo's compute and ε = 2, each at its best learning rate, over three seeds.

usage: tools/run python tools/compare_recipes.py OUT (speeches | MEDQUAD.jsonl.gz) [RECIPE]...

With seed 0, the learning rate is doubled or halved until both its neighbours are worse; two more seeds then run at that
rate. It resumes in OUT, and processes with different recipes may share that folder. The runs have debug seeds, so that
they can be repeated; their ε is that of a private run.
"""

import gzip
import json
import logging
import statistics
import sys
from pathlib import Path

from vaultgemma import config
from vaultgemma.data import speeches, tokenizer
from vaultgemma.data.prepare import prepare
from vaultgemma.train import loop, results
from vaultgemma.train.preflight import Options
from vaultgemma.train.settings import RunConfig

SEEDS = (0, 1, 2)
COMMON = "optimizer.name=adamw optimizer.decay=linear train.checkpoint_every=1000 train.microbatch_size=8"
BANDED = "privacy.bands=16 optimizer.momentum=0.7"
SUBTRACTED = f"{BANDED} optimizer.subtract_noise=true"
LOCAL = "model.init=local model.attention_bias=true model.tied_embeddings=false"
# The first learning rate to try, and the changes to configs/tiny.yaml, or to the shipped config of the recipe's name.
RECIPES = {
    "adam": (0.02, ""),
    "muon": (0.04, "optimizer.name=muon"),
    "muon_bands": (0.08, "privacy.bands=8 optimizer.name=muon"),
    "adam_bands": (0.08, BANDED),
    "adam_bands_subtracted": (0.04, SUBTRACTED),
    "local_start": (0.03, f"{SUBTRACTED} {LOCAL}"),
    "from_scratch": (0.03, ""),
    "no_privacy": (0.02, "privacy.enabled=false"),
}


def medquad(source: Path, out: Path) -> None:
    """Of every 20 source pages, 1 trains the tokenizer, 18 train the model, and a quarter of 1 is held out."""
    pages: dict[str, int] = {}
    parts = {name: [] for name in ("public", "train", "heldout")}
    with gzip.open(source, "rt", encoding="utf-8") as file:
        for record in map(json.loads, file):
            page = pages.setdefault(record["user"], len(pages))
            for name, applies in (("public", page % 20 == 0), ("heldout", page % 80 == 1), ("train", page % 20 > 1)):
                parts[name] += [json.dumps({"text": record["text"]}) + "\n"] * applies
    out.mkdir(parents=True, exist_ok=True)
    for name, lines in parts.items():
        (out / f"{name}.jsonl").write_text("".join(lines))
    tokenizer.train([out / "public.jsonl"], out / "tokenizer.model", 1024, public=True)
    for name in ("train", "heldout"):
        pieces = tokenizer.load(out / "tokenizer.model")
        prepare([out / f"{name}.jsonl"], out / name, sequence_length=32, tokenizer=pieces, filters=False, public=True)


def loss(out: Path, name: str, rate: float, seed: int, changes: str) -> float:
    folder = out / f"{name}-{rate:g}-{seed}"
    if not (saved := Path(f"{folder}.json")).exists():
        places = [f"run.dir={folder}", f"data.train={out}/train", f"data.heldout={out}/heldout"]
        own = [f"optimizer.learning_rate={rate}", f"train.seed={seed}", f"debug.seed={seed}"]
        base = name if name in config.shipped() else "tiny"
        # Both texts are declared public. MedQuAD's pages repeat lines, for which `train` would refuse to score any.
        options = Options(all_public=True)
        with loop.opened(config.load(RunConfig, base, [*places, *changes.split(), *own]), options) as opened:
            run, paid, advance = opened
            paid = advance(paid, None)
            result = results.of(run, paid.state, paid.report, paid.heldout_loss)
        if not result.finished:
            sys.exit("Stopped. Run the command again to go on.")
        saved.write_text(json.dumps({"loss": result.heldout_loss, "epsilon": result.epsilon}))
        print(folder.name, saved.read_text(), file=sys.stderr, flush=True)
    return json.loads(saved.read_text())["loss"]


def row(out: Path, name: str) -> str:
    rate, changes = RECIPES[name][0], f"{COMMON} {RECIPES[name][1]}"
    while True:
        tried = {each: loss(out, name, each, 0, changes) for each in (rate, rate / 2, rate * 2)}
        if (best := min(tried, key=tried.__getitem__)) == rate:
            break
        rate = best
    losses = [loss(out, name, rate, seed, changes) for seed in SEEDS]
    spread = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
    return f"| {name} | {rate:g} | {spread} | {tried[rate / 2]:.3f}, {tried[rate * 2]:.3f} |"


def main(out: Path, text: str, names: list[str]) -> None:
    if text == "speeches":
        for part in ("train", "heldout"):
            speeches.folder(speeches.PREFIX + part, out, 1024, 32, all_public=True)
    elif not (out / "heldout").exists():
        medquad(Path(text), out)
    for name in names or RECIPES:
        print(row(out, name), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or set(sys.argv[3:]) - set(RECIPES):
        sys.exit(f"{__doc__}\nThe recipes are {', '.join(RECIPES)}.")
    logging.basicConfig(format="%(message)s")
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
