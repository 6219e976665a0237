"""Normalised averaging (FedNova; Wang et al., 2020) and what each silo is worth in it, as pure functions.

A silo that went from x to x_k sends its direction d_k = (x − x_k) / a_k. The server's gradient is τ_eff Σ p_k d_k, with
τ_eff = Σ p_k a_k. Here a_k includes the learning rate, so that silos may have different ones.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import signal

from vaultgemma.federated.settings import Algorithm, FederationConfig
from vaultgemma.federated.transport.messages import Profile, Stretch
from vaultgemma.privacy import band_choice
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options import bands
from vaultgemma.train.optimizer import OptimizerConfig, learning_rate

_CYCLES = 32  # Of bands, after which a step's noise has no more effect on later steps'.
_noise_left = functools.lru_cache(maxsize=1024)(band_choice.noise_left)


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
    if algorithm == "fednova_noise":
        return Terms(done.effective / noise, noise)
    return Terms(done.effective, 1.0)


def shares(sizes: Mapping[str, float]) -> dict[str, float]:
    """p_k, over the silos that took part."""
    return {name: size / sum(sizes.values()) for name, size in sizes.items()}


def discount(staleness: int, exponent: float) -> float:
    """For an update that was trained from weights so many rounds old."""
    return (1.0 + staleness) ** -exponent


def server_step(
    config: FederationConfig, done: int, weights: np.ndarray, velocity: np.ndarray, gradient: np.ndarray
) -> None:
    """Without federation.optimizer: update in place, after `done` earlier rounds. It consumes the gradient."""
    if config.momentum:
        velocity *= config.momentum
        velocity += gradient
        if config.nesterov:
            gradient += config.momentum * velocity
        else:
            gradient[:] = velocity
    gradient *= (config.learning_rate or 1.0) * min(1, (done + 1) / max(config.warmup_rounds, 1))
    weights -= gradient


# The same formulas for a silo's round, from the settings that it declares.


def silo_work(profile: Profile, stretch: Stretch) -> Work:
    """Exact for SGD. For Adam and Muon it is the sum of the learning rates, which is a heuristic."""
    return work(*_recipe(profile, stretch))


def silo_terms(algorithm: Algorithm, profile: Profile, stretch: Stretch) -> Terms:
    noise = _step_noise(profile.spending.mechanism, stretch.first_draw)
    divides_by_noise = profile.optimizer.name != "sgd" and noise > 0
    return terms(algorithm, silo_work(profile, stretch), noise if divides_by_noise else 1.0)


def noise_variance(profile: Profile, stretch: Stretch) -> float:
    """Of one coordinate of the silo's direction. With bands it is a little too high after a resume."""
    mechanism = profile.spending.mechanism
    parts, multipliers, sizes = _by_step(profile, stretch)
    if profile.optimizer.name != "sgd" and multipliers.any():
        return float(parts @ parts)  # Adam and Muon scale each step's noise to about 1.
    scaled = parts * multipliers * (mechanism.clip_norm or 0) / sizes
    # How much of each step's fresh noise is in the direction, from the last step back to long before the round.
    earlier = min(stretch.first_draw, _CYCLES * (mechanism.bands - 1))
    echoes = signal.lfilter([1], mechanism.strategy, np.pad(scaled[::-1], (0, earlier)))
    return float(echoes @ echoes)


def lasting_variance(profile: Profile, stretch: Stretch) -> float:
    """Of the direction's noise beside its signal, which grows with the clip norm.

    Banded noise counts by what it leaves in the weights over a run, which is far less than it adds to a step.
    """
    mechanism = profile.spending.mechanism
    parts, multipliers, sizes = _by_step(profile, stretch)
    lasting = parts * multipliers * _noise_left(mechanism.strategy, mechanism.steps) / sizes
    return float(lasting @ lasting)


def usual_norm(profile: Profile, size: int, weights_norm: float) -> float:
    """About the most that its direction can measure, for `size` weights. SGD without clipping has no such limit."""
    if profile.optimizer.name == "sgd":
        mechanism = profile.spending.mechanism
        firsts = np.cumsum([0, *(phase.steps for phase in mechanism.phases[:-1])]).tolist()
        loudest = max(_step_noise(mechanism, draw) for draw in firsts)
        step = (mechanism.clip_norm or math.inf) + loudest * math.sqrt(size)
    else:
        step = math.sqrt(size)
    return step + profile.optimizer.weight_decay * weights_norm


def _recipe(profile: Profile, stretch: Stretch) -> tuple[Sequence[float], float, float]:
    """The arguments of `coefficients`: each step's learning rate, the momentum and the proximal term."""
    optimizer = profile.optimizer
    momentum = optimizer.momentum if optimizer.name == "sgd" else 0.0
    return _rates(optimizer, stretch, profile.spending.mechanism.steps).tolist(), momentum, optimizer.proximal


@functools.lru_cache(maxsize=64)  # A round asks several times, and JAX takes a millisecond.
def _rates(optimizer: OptimizerConfig, stretch: Stretch, budget: int) -> np.ndarray:
    offsets: Any = np.arange(stretch.steps)
    rates = learning_rate(optimizer, stretch.first_step + offsets, stretch.first_draw + offsets, budget)
    # In float32 the end of a long decay can be zero, and a_k is a divisor.
    return np.maximum(rates, 1e-7 * optimizer.learning_rate)


def _by_step(profile: Profile, stretch: Stretch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each step's share of the direction, its noise multiplier and its expected batch size."""
    parts, phases = np.array(coefficients(*_recipe(profile, stretch))), profile.spending.mechanism.phases
    ends = np.cumsum([phase.steps for phase in phases])
    places = np.searchsorted(ends, np.arange(stretch.first_draw, stretch.end_draw), side="right")
    multipliers, sizes = np.array([(phase.noise_multiplier, phase.batch_size) for phase in phases], float)[places].T
    return parts / parts.sum(), multipliers, sizes


def _step_noise(mechanism: Mechanism, draw: int) -> float:
    """The deviation of that step's noise: σC/B, or with several bands more."""
    phase = mechanism.phase(draw)
    return _gain(mechanism.strategy) * phase.noise_multiplier * (mechanism.clip_norm or 0) / phase.batch_size


@functools.lru_cache(maxsize=1024)
def _gain(strategy: tuple[float, ...]) -> float:
    return math.sqrt(bands.variances(strategy)[-1])
