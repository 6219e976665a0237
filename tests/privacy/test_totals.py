"""A total over runs holds even where each run's settings were chosen from earlier results."""

import dataclasses
import math

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from dp_accounting.rdp import RdpAccountant
from scipy import optimize, stats

from tests.small import mechanism
from vaultgemma.privacy import accounting, federation, report, statement
from vaultgemma.privacy.lineage import Lineage, Spending, total
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options import adaptive

DELTA = 1e-5
SMOOTH, SPIKY = mechanism(batch=1000, noise=3.0, steps=1), mechanism(batch=5, noise=0.7, steps=200)


def run(name, plan=SMOOTH, data_id="id", **more):
    return Spending(**{"run_id": name, "mechanism": plan, "draws": plan.steps, "data_id": data_id} | more)


def library(plan):
    (phase,), accountant = plan.phases, PLDAccountant(NeighboringRelation.REPLACE_SPECIAL, 1e-3)
    event = PoissonSampledDpEvent(phase.batch_size / plan.dataset_size, GaussianDpEvent(phase.noise_multiplier))
    return accountant.compose(event, phase.steps)._pld


def test_the_curve_of_deltas_is_the_librarys_and_never_under_it():
    epsilons = np.linspace(0, 3, 13)
    ours, theirs = adaptive.deltas([(SPIKY, 200)], epsilons, 1e-8), library(SPIKY).get_delta_for_epsilon(epsilons)
    assert ours == pytest.approx(theirs, rel=0.03)
    exact = stats.norm.cdf(1 / 6 - 3 * epsilons) - np.exp(epsilons) * stats.norm.cdf(-1 / 6 - 3 * epsilons)
    assert np.all(adaptive.deltas([(SMOOTH, 1)], epsilons, 1e-8) >= exact)


def test_gaussians_add_in_squares_for_half_of_delta():
    exact = accounting.composed([(SMOOTH, 1)] * 4, DELTA / 2)
    assert exact * 0.999 <= adaptive.total([(SMOOTH,)] * 4, DELTA) <= exact * 1.04


def test_the_headline_holds_against_one_who_picks_the_second_run_from_the_first_result():
    """After a Gaussian, each of two runs keeps one limit. Picking whichever suits the first output does not."""
    losses = np.linspace(-3, 3, 601)
    chances = np.diff(stats.norm.cdf(np.append(losses - 0.005, 9), 1 / 18, 1 / 3))

    def worst_delta(plans, epsilon):
        return chances @ np.max(
            [library(plan).get_delta_for_epsilon(epsilon - losses[::-1])[::-1] for plan in plans], 0
        )

    def broken(limit_of):
        def twin(noise):
            return mechanism(batch=1000, noise=noise, steps=1)

        limit = limit_of(SPIKY)
        noise = optimize.brentq(lambda noise: limit_of(twin(noise)) - limit, 1, 20, xtol=1e-3)
        return worst_delta([SPIKY, twin(noise + 2e-3)], limit) / DELTA

    assert broken(lambda second: total([run("a"), run("b", second)], DELTA).spent) > 1.2
    assert broken(lambda second: total([run("a"), run("b", second)], DELTA).planned) <= 1


def gaussian_epsilon(shift, delta):
    def excess(epsilon):
        upper, lower = stats.norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return upper - math.exp(epsilon) * lower - delta

    return optimize.brentq(excess, 0, 50)


@pytest.mark.parametrize("noises", [(3, 4), (3, 3, 3, 2)])
def test_a_bound_in_order_takes_its_share_of_delta(noises):
    found = adaptive.total(
        [(mechanism(batch=1000, noise=noise, steps=1),) for noise in noises], DELTA, is_in_order=True
    )
    assert found == pytest.approx(gaussian_epsilon(math.hypot(*(1 / noise for noise in noises)), DELTA / 2), 0.012)


def test_repeats_of_the_first_plan_compose_as_they_are_and_other_plans_by_renyi():
    repeats = adaptive.total([(SPIKY,)] * 6, DELTA, is_in_order=True)
    assert repeats == pytest.approx(library(SPIKY).self_compose(6).get_epsilon_for_delta(DELTA / 8), rel=0.01)

    other = mechanism(batch=5, noise=0.7, steps=201)
    event = PoissonSampledDpEvent(5 / 1000, GaussianDpEvent(0.7))
    theirs = RdpAccountant(list(1 + adaptive._ORDERS)).compose(event, 200 + 15 * 201).get_epsilon(DELTA / 16 / 16)
    assert adaptive.total([(SPIKY,), *[(other,)] * 15], DELTA, is_in_order=True) == pytest.approx(theirs, rel=0.03)


def test_the_first_padded_count_adds_its_epsilon_and_a_later_one_its_gaussian():
    first, second = (dataclasses.replace(SMOOTH, paddings=(Padding(name, 0.5, 1e-12),)) for name in "ab")
    once, twice = (adaptive.total([(first,), (other,)], DELTA, is_in_order=True) for other in (first, second))
    assert once == pytest.approx(0.5 + gaussian_epsilon(2**0.5 / 3, DELTA / 2), rel=0.012)
    response = 2 * stats.norm.ppf(math.exp(0.5) / (1 + math.exp(0.5)))
    assert twice == pytest.approx(0.5 + gaussian_epsilon(math.hypot(2**0.5 / 3, response), DELTA / 2), rel=0.012)


def test_runs_that_were_planned_together_compose_as_one():
    runs = [run("a"), run("b", SPIKY)]
    spent, planned = total(runs, DELTA, [("a", "b")])
    assert spent == planned < total(runs, DELTA).planned
    assert total([*runs, run("c")], DELTA, [("a", "b")]).planned > accounting.composed([(SMOOTH, 1)] * 2, DELTA)
    assert math.isinf(adaptive.total([(SMOOTH,), (mechanism(noise=0),)], DELTA))


def test_a_claim_leads_with_the_planned_epsilon_and_says_what_it_covers():
    found = report.of_lineage(Lineage(runs=(run("a", SPIKY, draws=20),))).as_dict()
    first, second = report.in_words(found).splitlines()[:2]
    assert f"ε = {statement.format_epsilon(accounting.epsilon(SPIKY))}," in first
    assert f"spent ε = {statement.format_epsilon(found['epsilon'])}" in second and "no stop" in second
    assert "not whether it is in the data" in found["covers"] and found["covers"] in report.in_words(found)
    assert statement.format_delta(1 / 950_001) == "1.06e-06"


def test_every_data_set_behind_a_model_has_its_total():
    other = {"data_id": "other", "earlier_data": "disjoint"}
    found = report.of_lineage(Lineage(runs=(run("a"), run("b"), run("c", **other)))).as_dict()
    assert [(data["data_id"], data["runs"]) for data in found["data_sets"]] == [("id", 2), ("other", 1)]
    assert f"data id has {report.of_lineage(Lineage(runs=(run('a'), run('b')))).claim}" in report.in_words(found)
    found = report.of_lineage(Lineage(runs=(run("a"), run("c", **other), run("d", data_id="third")))).as_dict()
    assert [data["runs"] for data in found["data_sets"]] == [2, 2, 3]


@pytest.mark.parametrize(
    ("north", "south", "counts"), [("overlapping", "disjoint", [2, 1, 3]), ("disjoint", "disjoint", [1, 1, 2])]
)
def test_each_silo_has_the_total_of_its_own_declaration(north, south, counts):
    silos = [run(name, data_id=name, silo=name, earlier_data=said) for name, said in (("n", north), ("s", south))]
    stored = dataclasses.asdict(federation.joined(Lineage(runs=(run("first"),)), silos))
    found = federation.report_of(Lineage.from_dict(stored)).as_dict()
    expected = [accounting.composed([(SMOOTH, 1)] * count, DELTA) for count in counts]
    assert [*(silo["epsilon"] for silo in found["silos"]), found["epsilon"]] == expected
