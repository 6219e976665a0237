"""Normalised averaging (FedNova; Wang et al., 2020) and the server's optimizer, as pure functions.

A silo that went from x to x_k sends its direction d_k = (x − x_k) / a_k. The server's gradient is τ_eff Σ p_k d_k, with
τ_eff = Σ p_k a_k. Here a_k includes the learning rate, so that silos may have different ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vaultgemma.federated.settings import Algorithm, FederationConfig


class Work(NamedTuple):
    total: float  # a_k: the sum of the coefficients of the round's gradients in x − x_k.
    effective: float  # Its term in τ_eff.


class Terms(NamedTuple):
    """The server's gradient is the product of two sums: Σ p_k `length`, and Σ p_k `weight` d_k."""

    length: float
    weight: float


def coefficients(rates: Sequence[float], momentum: float = 0.0, proximal: float = 0.0) -> list[float]:
    """How much of each step's gradient is in x − x_k, for SGD whose momentum starts at zero."""
    found, kept, carried = [], 1.0, 0.0
    for rate in reversed(rates):
        carried = rate * kept + momentum * carried
        kept *= 1 - rate * proximal
        found.append(carried)
    return found[::-1]


def work(rates: Sequence[float], momentum: float = 0.0, proximal: float = 0.0) -> Work:
    total = sum(coefficients(rates, momentum, proximal))
    return Work(total, sum(rates) if proximal else total)


def terms(algorithm: Algorithm, done: Work, noise: float = 1.0) -> Terms:
    """`noise` is what the optimizer divides its gradients by: for Adam, about the deviation of the noise."""
    if algorithm == "fedavg":
        return Terms(1.0, done.total)
    return Terms(done.effective / noise, noise) if algorithm == "fednova_noise" else Terms(done.effective, 1.0)


def shares(sizes: dict[str, int]) -> dict[str, float]:
    """p_k, over the silos that took part."""
    return {name: size / sum(sizes.values()) for name, size in sizes.items()}


def discount(staleness: int, exponent: float) -> float:
    """For an update that was trained from weights so many rounds old."""
    return (1.0 + staleness) ** -exponent


def server_step(
    config: FederationConfig, done: int, weights: np.ndarray, velocity: np.ndarray, gradient: np.ndarray
) -> None:
    """Update the weights and the velocity in place, after `done` earlier rounds. It consumes the gradient."""
    if config.momentum:
        velocity *= config.momentum
        velocity += gradient
        if config.nesterov:
            gradient += config.momentum * velocity
        else:
            gradient[:] = velocity
    gradient *= config.learning_rate * min(1, (done + 1) / max(config.warmup_rounds, 1))
    weights -= gradient
