"""Audits of an ideal mechanism in NumPy, in which no canary disturbs another. They count false alarms cheaply.

usage: tools/run python -m tests.evals.simulated RUNS CANARIES BATCH_SIZE STEPS NOISE_MULTIPLIER
"""

import sys

import numpy as np

from vaultgemma.evals.auditing import evidence, tradeoff
from vaultgemma.privacy import accounting
from vaultgemma.privacy.mechanism import Mechanism, Phase


def mechanism(units, batch_size, steps, noise_multiplier):
    phase = Phase(batch_size=batch_size, max_batch_size=None, noise_multiplier=noise_multiplier, steps=steps)
    return Mechanism(unit="sequence", dataset_size=units, clip_norm=1.0, delta=1e-5, phases=(phase,))


def run(mechanism, rng, noise=1.0):
    """The scores and the coins, with a canary for each unit and this share of the mechanism's noise."""
    (phase,), shape = mechanism.phases, (mechanism.steps, mechanism.dataset_size)
    included = rng.random(mechanism.dataset_size) < 0.5
    sampled = included & (rng.random(shape) < phase.batch_size / mechanism.dataset_size)
    falls = sampled + noise * phase.noise_multiplier * rng.standard_normal(shape)
    stretches = [evidence.Stretch(draw, draw + 1, row) for draw, row in enumerate(falls)]
    return evidence.scores(stretches, mechanism), included


def is_refuted(scores, included, mechanism):
    curve = tradeoff.curve(mechanism, mechanism.steps)
    return any(tradeoff.refutes(each, curve) for each in tradeoff.guesses(scores, included))


if __name__ == "__main__":
    runs, *sizes = map(int, sys.argv[1:5])
    claimed, rng = mechanism(*sizes, float(sys.argv[5])), np.random.default_rng(0)
    epsilon = accounting.epsilon(claimed)
    bounds = [tradeoff.lower_bound(*run(claimed, rng), claimed, claimed.steps).epsilon for _ in range(runs)]
    shares = np.array(bounds) / epsilon
    print(f"ε = {epsilon}. Of {runs} bounds, {np.sum(shares > 1)} are over it and {np.sum(shares < 0.4)} under 0.4 ε.")
    print(f"As shares of ε: least {shares.min():.3f}, median {np.median(shares):.3f}, most {shares.max():.3f}.")
