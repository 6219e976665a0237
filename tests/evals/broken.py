"""Faults planted in the real mechanism, each as the arguments of `setattr`.

usage: tools/run python -m tests.evals.broken FAULT audit CONFIG [KEY=VALUE]...
"""

import sys

import jax
import jax.numpy as jnp

from vaultgemma.privacy import gradient, randomness, sampling
from vaultgemma.privacy.options import bookkeeping
from vaultgemma.privacy.secret import Secret

_normals, _clip_and_sum, _sample = randomness.normals, gradient.clip_and_sum, sampling.sample
_noise_key, _squared_norm = Secret.noise_key, gradient._squared_norm


def _noise_times(factor):
    return randomness, "normals", lambda *given: [factor * noise for noise in _normals(*given)]


def _clip_each_weight(grads, is_real, clip_norm, *_):
    leaves, structure = jax.tree.flatten(grads, is_leaf=lambda leaf: isinstance(leaf, bookkeeping.Factors))
    sums, norms = zip(*(_clip_and_sum(leaf, is_real, clip_norm) for leaf in leaves), strict=True)
    return jax.tree.unflatten(structure, sums), norms[0]


def _without_cross_terms(factors):
    return jnp.sum(jnp.square(factors.left).sum(-1) * jnp.square(factors.right).sum(-1)), jnp.zeros(())


def _without_scales(grad):
    is_scale = not isinstance(grad, bookkeeping.Factors) and grad.ndim == 1
    return (jnp.zeros(()), jnp.zeros(())) if is_scale else _squared_norm(grad)


FAULTS = {
    "no_noise": _noise_times(0),
    "eighth_of_the_noise": _noise_times(1 / 8),
    "quarter_of_the_noise": _noise_times(1 / 4),
    "half_the_noise": _noise_times(1 / 2),
    "no_clipping": (gradient, "clip_and_sum", lambda grads, is_real, *_: _clip_and_sum(grads, is_real, 1e8)),
    "each_weight_clipped": (gradient, "clip_and_sum", _clip_each_weight),
    "no_cross_terms": (bookkeeping, "squared_norm", _without_cross_terms),
    "one_batch": (sampling, "sample", lambda phase, population, secret, _: _sample(phase, population, secret, 0)),
    "one_noise": (Secret, "noise_key", lambda secret, _: _noise_key(secret, 0)),
    "scales_not_in_norm": (gradient, "_squared_norm", _without_scales),
}

if __name__ == "__main__":
    from vaultgemma.cli import main as cli

    setattr(*FAULTS[sys.argv.pop(1)])
    cli.main()
