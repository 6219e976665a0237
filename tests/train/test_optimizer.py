import jax
import numpy as np
import optax
import pytest

from tests import small
from vaultgemma.model import decoder
from vaultgemma.train.optimizer import OptimizerConfig, averaged, learning_rate, make_optimizer

DECLARED = decoder.declarations(small.MODEL)


def first_update(transformation):
    weights = small.weights()
    grads = {name: np.cos(weight * 100) for name, weight in weights.items()}
    return grads, jax.jit(transformation.update)(grads, transformation.init(weights), weights)[0]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("cosine", [0.2, 2, 1.7364, 1.1, 0.2]), ("linear", [0.2, 2, 1.55, 1.1, 0.2]), ("none", [0.2, *[2] * 4])],
)
def test_schedule_warms_up_and_decays(decay, rates):
    config = OptimizerConfig(learning_rate=2, warmup_steps=10, decay=decay, final_fraction=0.1)
    assert [learning_rate(config, step, step, 110) for step in (0, 9, 35, 60, 110)] == pytest.approx(rates, rel=1e-4)


def test_lost_steps_shorten_the_decay_and_not_the_warm_up():
    config = OptimizerConfig(learning_rate=1, warmup_steps=10, decay="linear")
    assert learning_rate(config, 0, 60, 110) == pytest.approx(0.1 * 0.5)


def test_adamw_is_optaxs_with_no_decay_of_norm_scales():
    mask = {name: "norm" not in name for name in small.weights()}
    _, expected = first_update(optax.adamw(1, weight_decay=0.1, mask=mask))
    assert small.distance(first_update(make_optimizer(OptimizerConfig(weight_decay=0.1), DECLARED))[1], expected) < 1e-5


def test_muon_orthogonalises_each_layer_and_descends():
    grads, updates = first_update(make_optimizer(OptimizerConfig(name="muon"), DECLARED))
    assert all(np.vdot(grads[name], updates[name]) < 0 for name in grads)
    singular = np.linalg.svd(updates["blocks.mlp.up.kernel"], compute_uv=False) / (0.2 * np.sqrt(48))
    assert singular.min() > 0.6 and singular.max() < 1.25
    assert np.abs(updates["embedding.table"]).std() < 0.01  # Adam's first step has one size everywhere.


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_with_the_noise_subtracted_adam_takes_the_step_that_it_would_without_noise(name):
    rng, shape = np.random.default_rng(0), (2000,)
    weights = {"embedding.table": np.zeros(shape, np.float32), "blocks.mlp.up.kernel": np.zeros((1, 4, 4), np.float32)}

    def mean_step(signal, **settings):
        transformation = make_optimizer(OptimizerConfig(name=name, **settings), DECLARED)
        state, update = transformation.init(weights), jax.jit(transformation.update)
        for variance in np.repeat(np.float32([4, 1]), 400):  # As in two phases.
            grads = weights | {"embedding.table": np.float32(signal + np.sqrt(variance) * rng.normal(size=shape))}
            updates, state = update(grads, state, weights, noise_variance=variance)
        return np.asarray(updates["embedding.table"])

    assert mean_step(1).mean() == pytest.approx(-((1 + 2.2) ** -0.5), rel=0.05)
    assert mean_step(1, subtract_noise=True).mean() == pytest.approx(-1, rel=0.05)
    floored = mean_step(0, subtract_noise=True, noise_floor=0.25)
    assert floored.std() == pytest.approx(2 * mean_step(0).std(), rel=0.1)


def test_the_average_forgets_the_initial_weights_and_then_decays_as_set():
    config = OptimizerConfig(average=0.9)
    assert [float(averaged(config, 1.0, 0.0, np.int32(step))) for step in (0, 9, 1000)] == pytest.approx([0, 0.5, 0.9])
