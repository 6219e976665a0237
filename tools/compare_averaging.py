"""FedNova against FedAvg on 20 clients whose local steps are tied to their data, with the library's own formulas.

usage: tools/run python tools/compare_averaging.py [PLOT.png]

The task is softmax regression on ten Gaussian classes, in NumPy, so that hundreds of rounds take seconds.
"""

import sys
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import optimize, special

from vaultgemma.federated import fednova

CLIENTS, CLASSES, FEATURES, EXAMPLES, BATCH, ROUNDS, SEEDS = 20, 10, 16, 100, 32, 300, 5
TARGET = 0.05  # Nats above the least loss on all the data.
STEPS = 2 + np.arange(CLIENTS) * 8 // CLIENTS


class Setting(NamedTuple):
    title: str
    iid: bool
    rate: float
    noise: np.ndarray | None = None  # Of each client's gradients. With it the optimizer is Adam.


SETTINGS = (
    Setting("Non-IID, SGD at 0.05", False, 0.05),
    Setting("IID control, SGD at 0.05", True, 0.05),
    Setting("Non-IID, SGD at 0.5", False, 0.5),
    Setting("Non-IID, Adam at 0.01, noise 0.1 to 0.8", False, 0.01, np.geomspace(0.1, 0.8, CLIENTS)),
)


def make_clients(rng: np.random.Generator, iid: bool) -> tuple[np.ndarray, np.ndarray]:
    """Without IID, a client has two neighbouring classes, and the higher they are the more steps it makes."""
    labels = (np.arange(CLIENTS)[:, None] // 2 + np.arange(EXAMPLES) % 2) % CLASSES
    labels = rng.permutation(labels.ravel()).reshape(labels.shape) if iid else labels
    inputs = rng.normal(0, 0.4, (CLASSES, FEATURES))[labels] + rng.normal(size=(*labels.shape, FEATURES))
    inputs[..., 0] = 1
    return inputs, np.eye(CLASSES)[labels]


def loss(weights: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> float:
    return float(-(special.log_softmax(inputs @ weights, axis=-1) * targets).sum(-1).mean())


def gradient(weights: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return inputs.mT @ (special.softmax(inputs @ weights, axis=-1) - targets) / inputs.shape[-2]


def least_loss(inputs: np.ndarray, targets: np.ndarray) -> float:
    def both(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(FEATURES, CLASSES)
        return loss(weights, inputs, targets), gradient(weights, inputs, targets).mean(0).ravel()

    return optimize.minimize(both, np.zeros(FEATURES * CLASSES), jac=True, method="L-BFGS-B").fun


def excess_losses(setting: Setting, algorithm: str, seed: int) -> np.ndarray:
    inputs, targets = make_clients(rng := np.random.default_rng(seed), setting.iid)
    works = [fednova.work([setting.rate] * steps) for steps in STEPS]
    noises = np.ones(CLIENTS) if setting.noise is None else setting.noise
    lengths, factors = np.array([fednova.terms(algorithm, *client) for client in zip(works, noises, strict=True)]).T
    x, losses, everyone = np.zeros((FEATURES, CLASSES)), [], np.arange(CLIENTS)[:, None]
    mean, square = np.zeros((2, CLIENTS, *x.shape))
    for done in range(ROUNDS):
        y = np.tile(x, (CLIENTS, 1, 1))
        for step in range(STEPS.max()):
            rows, on = rng.integers(EXAMPLES, size=(CLIENTS, BATCH)), step < STEPS
            update = gradient(y[on], inputs[everyone, rows][on], targets[everyone, rows][on])
            if setting.noise is not None:
                update += noises[on, None, None] * rng.normal(size=update.shape)
                mean[on], square[on] = 0.9 * mean[on] + 0.1 * update, 0.999 * square[on] + 0.001 * update**2
                count = (done * STEPS + step + 1)[on, None, None]
                update = mean[on] / (1 - 0.9**count) / (np.sqrt(square[on] / (1 - 0.999**count)) + 1e-8)
            y[on] -= setting.rate * update
        x = x - lengths.mean() * np.tensordot(factors / [work.total for work in works], x - y, 1) / CLIENTS
        losses.append(loss(x, inputs, targets))
    return np.array(losses) - least_loss(inputs, targets)


def rounds_to_target(curves: np.ndarray) -> str:
    reached = [int(np.argmax(curve <= TARGET)) + 1 for curve in curves if curve.min() <= TARGET]
    spread = f"{np.median(reached):.0f} ({min(reached)} to {max(reached)})" if reached else "never"
    if 0 < len(reached) < SEEDS:
        spread += f", in {len(reached)} of {SEEDS} seeds"
    return spread


def main(plot: str) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    for setting, axes in zip(SETTINGS, figure.subplots(2, 2, sharex=True, sharey=True).flat, strict=True):
        algorithms = ["fednova", "fedavg"]
        if setting.noise is not None:
            algorithms.append("fednova_noise")
        for algorithm in algorithms:
            curves = np.array([excess_losses(setting, algorithm, seed) for seed in range(SEEDS)])
            last = curves[:, -20:].mean(1)
            final = f"{last.mean():.3f} ({last.min():.3f} to {last.max():.3f})"
            print(f"| {setting.title} | `{algorithm}` | {rounds_to_target(curves)} | {final} |", flush=True)
            axes.plot(rounds := np.arange(1, ROUNDS + 1), curves.mean(0), label=algorithm)
            axes.fill_between(rounds, curves.min(0), curves.max(0), alpha=0.2)
        axes.axhline(TARGET, color="grey", linestyle=":", label="target")
        axes.set(title=setting.title, yscale="log")
        axes.legend()
    figure.supxlabel("round")
    figure.supylabel("loss above the optimum (mean and range of five seeds)")
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "docs/federation.png")
