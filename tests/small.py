"""A small model and mechanism, and the slow, obvious clipped sum that the real one must equal."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from vaultgemma.data import example
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.gradient import Batch, clipped_sums
from vaultgemma.privacy.lineage import Spending
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.runtime import sharding
from vaultgemma.train import baseline, step

MODEL = ModelConfig(
    layers=2, width=24, heads=4, kv_heads=2, head_size=8, mlp_width=48, vocab_size=40, sequence_length=12
)


def mechanism(size=1000, batch=32, cap=None, noise=1.0, steps=100, delta=1e-5, clip=1.0, phases=None):
    phases = phases or [(batch, cap, noise, steps)]
    phases = tuple(Phase(batch_size=b, max_batch_size=m, noise_multiplier=s, steps=t) for b, m, s, t in phases)
    return Mechanism(unit="sequence", dataset_size=size, clip_norm=clip, delta=delta, phases=phases)


def sharing_silos(count, *, honest, silos=None, absent=0, **plan):
    """Finished runs of so many among the `silos` of a federation. `noise` is that of `honest` silos together."""
    silos = silos or count
    terms = SharedNoise(honest_silos=honest, least_cohort=silos - absent, silos=silos, id="terms")
    own = dataclasses.replace(mechanism(**plan | {"noise": plan.get("noise", 1.0) / honest**0.5}), shared=terms)
    names = [f"s{number}" for number in range(count)]
    return [Spending(run_id=name, silo=name, data_id=name, mechanism=own, draws=own.steps) for name in names]


def mesh(devices):
    """Of so many devices, or of the sizes (data, fsdp, model)."""
    shape = (1, devices, 1) if isinstance(devices, int) else devices
    if len(jax.devices()) < np.prod(shape):
        pytest.skip(f"needs {np.prod(shape)} devices")
    return sharding.make_mesh(jax.devices()[: np.prod(shape)], shape)


@functools.cache
def weights(model=MODEL):
    """Random norm scales too, which start at zero and would hide mistakes."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(size=shape.shape) * 0.25).astype(np.float32)
        for name, shape in decoder.weight_shapes(model).items()
    }


def rows(count, model=MODEL, seed=0):
    """Random rows in the stored format. The first repeats two tokens, and the second ends in padding."""
    tokens = np.random.default_rng(seed).integers(model.vocab_size, size=(count, model.sequence_length), dtype=np.int32)
    tokens[:1] = np.resize([model.bos_id, 7], model.sequence_length)
    tokens[1:2, 5:] = -1
    return tokens


def examples(tokens):
    """Of rows in the stored format, with prompts left out of the loss."""
    return example.from_stored(tokens, eos_id=1, completions_only=True)


def batch(tokens, width, capacity=None):
    """Microbatches of `width` rows. The padding rows hold real tokens, so that only the mask can remove them."""
    total = -(-(capacity or len(tokens)) // width) * width
    padded = np.concatenate([tokens, np.full((total - len(tokens), tokens.shape[1]), 3, np.int32)])
    is_real = np.arange(total) < len(tokens)
    return Batch(examples(padded.reshape(-1, width, tokens.shape[1])), is_real.reshape(-1, width))


def clipped_sum(model, method, mesh, clip_norm, weights, batch, frozen=None, loss=None, curves=None):
    """The real one, as the step computes it. With no clip norm, the baseline's."""
    clips = clip_norm is not None
    objective = step.objective_of(model, method, mesh, weights, frozen or {}, batch, clips=clips, loss=loss)
    by_lane, _ = clipped_sums(objective, batch, clip_norm, curves) if clips else baseline.plain_sums(objective, batch)
    return objective.add_lanes(by_lane)


def stand_in_for_cudnn(monkeypatch):
    """XLA's implementation of the same JAX function, which then gets the very arguments that cuDNN would."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *given, **named: real(*given, **named | {"implementation": "xla"})
    )


def as_it_is(noisy, _cell):
    return noisy


def flat(tree):
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def distance(first, second):
    return np.linalg.norm(flat(first) - flat(second))


@functools.cache
def gradient_of(model):
    """A function of the weights and one unit's rows."""
    gradient = jax.jit(jax.grad(functools.partial(decoder.unit_loss, model)))
    return lambda weights, tokens: gradient(weights, examples(tokens))


def one_at_a_time(tokens, clip_norm, model=MODEL):
    """The clipped sum as one float64 vector."""
    grads = [flat(gradient_of(model)(weights(model), row)) for row in tokens]
    return sum(grad * min(1, clip_norm / np.linalg.norm(grad)) for grad in grads)
