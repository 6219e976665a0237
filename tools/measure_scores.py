"""Measure how wide a private score's interval is, and how often it holds the exact loss.

usage: tools/run python tools/measure_scores.py MODEL DATA

It reads each unit's loss without noise and enters nothing in any account, so give it only text that is public.
"""

import sys

import jax
import numpy as np

from vaultgemma import runs
from vaultgemma.data.sequences import Sequences
from vaultgemma.evals.loss import check_exact, microbatch_size
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import scoring

TRIALS = 2000


def main(name: str, folder: str) -> None:
    model, data, mesh = runs.load_model(name), Sequences(folder), sharding.make_mesh(jax.local_devices())
    check_exact(data)
    every = scoring.unit_losses(model.config, model.weights, data, mesh, microbatch_size=microbatch_size(data))
    print(f"{len(every)} units have a mean loss of {every.mean():.3f}, and a deviation of {every.std():.3f}.")
    print("| Units | ε | Half the interval | Holds the clipped mean | Holds the mean |\n|---|---|---|---|---|")
    for losses in (np.random.default_rng(0).choice(every, min(100, len(every)), replace=False), every):
        for epsilon in (0.5, 1, 4):
            mechanism, rows = scoring.mechanism_for(data, epsilon), []
            for _ in range(TRIALS):
                (found,) = scores.estimates(losses[None], scoring.max_loss(data), scores.Budget(mechanism, 1, Secret()))
                (low, high), clipped = found.interval, losses.clip(*found.clipped_to).mean()
                rows.append(((high - low) / 2, low <= clipped <= high, low <= losses.mean() <= high))
            width, clipped, exact = np.mean(rows, axis=0)
            print(f"| {len(losses)} | {epsilon} | {width:.3f} | {clipped:.1%} | {exact:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
