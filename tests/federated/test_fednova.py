import json
from pathlib import Path

import jax
import numpy as np
import pytest

from vaultgemma.federated import fednova
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.runtime.declarations import Declaration
from vaultgemma.train import optimizer
from vaultgemma.train.optimizer import OptimizerConfig

DECLARED = {"w": Declaration("scale", ("width",))}

# Quadratics solved in float64: the weights after one round, after three, and at the fixed point.
SOLVED = json.loads(Path(__file__).with_name("solved.json").read_text())
CASES = {case["name"]: case | SOLVED["defaults"] | case["inputs"] for case in SOLVED["cases"]}


def rates_of(case, silo):
    multipliers = case["lr_multipliers"][silo] if case["lr_multipliers"] else [1] * case["taus"][silo]
    return [case["lr"] * multiplier for multiplier in multipliers]


def gradient_at(x, case, algorithm):
    length, total = 0, 0
    for silo, share in fednova.shares({silo: case["weights"][silo] for silo in case["participants"]}).items():
        y, velocity = x, 0
        for rate in rates_of(case, silo):
            velocity = case["momentum"] * velocity + case["curvatures"][silo] * (y - case["optima"][silo])
            y = y - rate * (velocity + case["prox_mu"] * (y - x))
        work = fednova.work(rates_of(case, silo), case["momentum"], case["prox_mu"])
        terms = fednova.terms(algorithm, work)
        length, total = length + share * terms.length, total + share * terms.weight * (x - y) / work.total
    return length * total


@pytest.mark.parametrize("algorithm", ["fednova", "fedavg"])
@pytest.mark.parametrize("name", CASES)
def test_the_solved_cases(name, algorithm):
    case = CASES[name]
    works = [fednova.work(rates_of(case, silo), case["momentum"], case["prox_mu"]) for silo in case["participants"]]
    weights = [case["weights"][silo] for silo in case["participants"]]
    assert [work.total / case["lr"] for work in works] == pytest.approx(case["a"], abs=1e-6)
    assert np.average([w.effective for w in works], weights=weights) / case["lr"] == pytest.approx(
        case["tau_eff"], abs=1e-6
    )

    server = FederationConfig(
        rounds=3, learning_rate=case["server_lr"], momentum=case["server_momentum"], nesterov=case["server_nesterov"]
    )
    x, velocity, path = np.array(case["x0"]), np.zeros(len(case["x0"])), []
    for done in range(3):
        fednova.server_step(server, done, x, velocity, gradient_at(x, case, algorithm))
        path.append(x.copy())
    # The gradient is affine in each coordinate.
    at_zero, at_one = (gradient_at(np.full(len(x), value), case, algorithm) for value in (0.0, 1.0))
    np.testing.assert_allclose([path[0], path[2], at_zero / (at_zero - at_one)], case[algorithm], atol=1e-6, rtol=0)


def test_equal_steps_give_fedavg():
    case, x = CASES["momentum"] | {"taus": [5, 5, 5]}, np.array([0.3, -2.0])
    np.testing.assert_allclose(gradient_at(x, case, "fednova"), gradient_at(x, case, "fedavg"), rtol=1e-12)


def test_the_servers_rate_warms_up():
    config, x = FederationConfig(rounds=9, learning_rate=2, warmup_rounds=4), np.zeros(1)
    for done, expected in enumerate([-0.5, -1.5, -3, -5, -7]):
        fednova.server_step(config, done, x, np.zeros(1), np.ones(1))
        assert x == expected


def test_the_closed_form_is_what_the_trainers_sgd_does_in_a_new_round():
    config = OptimizerConfig(name="sgd", momentum=0.8, proximal=0.7, learning_rate=0.2, warmup_steps=3)
    transformation, rates = optimizer.make_optimizer(config, DECLARED), [0.1, 0.2, 0.15, 0.05]
    used = jax.tree.map(lambda array: array + 5, transformation.init({"w": np.zeros(4, np.float32)}))
    weights = {"w": np.ones(4, np.float32)}
    state = optimizer.for_new_round(config, DECLARED, used, weights)
    for rate, gradient in zip(rates, np.eye(4, dtype=np.float32), strict=True):
        updates, state = transformation.update({"w": gradient}, state, weights)
        weights = {"w": weights["w"] + rate * updates["w"]}
    np.testing.assert_allclose(1 - weights["w"], fednova.coefficients(rates, 0.8, 0.7), atol=1e-6)


def test_adams_averages_outlast_a_round_and_its_anchor_does_not():
    config = OptimizerConfig(proximal=0.5)
    used = jax.tree.map(
        lambda array: array + 5, optimizer.make_optimizer(config, DECLARED).init({"w": np.zeros(1, np.float32)})
    )
    state = optimizer.for_new_round(config, DECLARED, used, {"w": np.ones(1, np.float32)})
    assert (state[0].mu["w"], state[2].anchor["w"]) == (5, 1)
