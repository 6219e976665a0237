"""How much of a LoRA update survives bfloat16, rounded to the nearest and as `export` rounds it.

usage: tools/run python tools/measure_rounding.py RUN [HELDOUT] [--scales 1 0.25] [--limit SEQUENCES]
"""

import argparse
import dataclasses

import numpy as np

from vaultgemma import runs
from vaultgemma.evals.loss import evaluate_loss
from vaultgemma.huggingface import rounding
from vaultgemma.model import lora


def share_kept(base: dict[str, np.ndarray], exact: dict[str, np.ndarray], rounded: dict[str, np.ndarray]) -> float:
    """The length of the rounded update along the exact one, as a share of that one's."""
    along = length = 0.0
    for name, weight in base.items():
        update = exact[name] - weight
        along += float(np.vdot(rounded[name].astype(np.float32) - weight, update))
        length += float(np.vdot(update, update))
    return along / length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="a LoRA run, or its adapter, whose base is in bfloat16")
    parser.add_argument("heldout", nargs="?", help="a prepared folder of public text, to take the loss on")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 0.25, 0.05], help="multiply the update by each")
    parser.add_argument("--limit", type=int, help="the most sequences to score")
    options = parser.parse_args()
    model = runs.read_model(options.run)
    if (adapter := model.adapter) is None:
        parser.error(f"{options.run} has no adapter")
    start = runs.read_model(adapter.base.path or f"{adapter.base.name}@{adapter.base.commit}")
    base = {name: weight.astype(np.float32) for name, weight in start.weights.items()}
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, dtype="float32"), weights={})

    def loss(weights: dict[str, np.ndarray]) -> str:
        if options.heldout is None:
            return "not taken"
        wide = {name: weight.astype(np.float32, copy=False) for name, weight in weights.items()}
        return (
            f"{evaluate_loss(dataclasses.replace(model, weights=wide), options.heldout, limit=options.limit).loss:.4f}"
        )

    print(f"base: loss {loss(base)}", flush=True)
    for scale in options.scales:
        exact = lora.applied(adapter.weights, scale * adapter.scale, base)
        print(f"× {scale}, float32: loss {loss(exact)}", flush=True)
        nearest = {name: weight.astype("bfloat16") for name, weight in exact.items()}
        for way, rounded in (("nearest", nearest), ("export", rounding.narrowed(exact, "bfloat16"))):
            print(f"× {scale}, {way}: loss {loss(rounded)}, keeps {share_kept(base, exact, rounded):.1%}", flush=True)


if __name__ == "__main__":
    main()
