"""The search for a sweep's learning rates."""

import math

import pytest

from vaultgemma.scaling import fitting, rates

RUNGS = rates.ladder((0.008, 0.02, 0.05))


def searched(loss, lengths, first):
    tried, runs = {steps: {} for steps in lengths}, []
    while needed := rates.wanted(RUNGS, first, tried):
        rate, last = next(iter(needed.items()))
        runs.append((rate, last))
        for steps in lengths[: lengths.index(last) + 1]:
            tried[steps][rate] = loss(rate, steps)
    return tried, runs


def test_the_ladder_goes_on_at_its_own_spacing():
    assert RUNGS[2:9] == [0.00128, 0.0032, 0.008, 0.02, 0.05, 0.125, 0.312] and rates.ladder([0.1]) == [0.1]


@pytest.mark.parametrize("first", [1e-9, 0.02, 1e9])
def test_every_length_is_bracketed_from_any_start(first):
    tried, _ = searched(lambda rate, steps: 3 + math.log(rate * steps) ** 2, [50, 100, 400], first)
    for steps, losses in tried.items():
        assert fitting.best_rate(losses)[1:] == (pytest.approx(1 / steps), True)


def test_a_rate_that_only_short_runs_need_gets_a_short_run():
    _, runs = searched(lambda rate, steps: math.log(rate * steps) ** 2, [50, 100, 125], 0.008)
    assert runs == [(0.008, 125), (0.02, 125), (0.0032, 125), (0.05, 50)]


def test_runs_that_diverge_lead_downwards_and_the_search_ends_with_the_ladder():
    _, runs = searched(lambda rate, _: math.inf, [10], 0.02)
    assert [rate for rate, _ in runs] == RUNGS[5::-1]
