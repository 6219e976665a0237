"""Where silos share their noise there are two figures. Each is where it is true, and limits hold the right one."""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.small import mechanism, sharing_silos
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, calibration, federation, report, statement
from vaultgemma.privacy.account import Account, Item, OverBudgetError
from vaultgemma.privacy.ledger import other_silos_of
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import mixture, shared_noise
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.train import budget

SILOS = sharing_silos(4, honest=4)
FOUNDERS = [tuple(run.run_id for run in SILOS)]
MODEL = federation.joined(Lineage(), SILOS, FOUNDERS)
OWN = SILOS[0].mechanism
LATER = Spending(run_id="later", mechanism=mechanism(noise=3.0), draws=100, data_id="s0")


def alone(noise, draws=None):
    return accounting.epsilon(mechanism(noise=noise), draws)


def own_folder(*runs, together=()):
    return Lineage((other_silos_of(runs[-1].silo),), runs, together=tuple(together))


def test_a_silo_and_the_model_state_the_same_two_figures():
    runs = [dataclasses.replace(run, draws=40) for run in SILOS]
    model = federation.report_of(federation.joined(Lineage(), runs, FOUNDERS))
    own = report.of_lineage(own_folder(runs[0]))
    for found in (own, model.silos[0], own.data_sets[0], model.data_sets[0]):
        assert (found.epsilon, found.planned_epsilon) == (alone(0.5, 40), alone(0.5))
        assert (found.epsilon_if_honest, found.planned_epsilon_if_honest) == (alone(1.0, 40), alone(1.0))
        assert "all 4 silos are honest" in found.honesty_assumed
    for found in (own, model):
        words = report.in_words(found.as_dict())
        assert f"ε = {statement.format_epsilon(alone(1.0))} (" in words and found.honesty_assumed in words
    assert own.claim == statement.claim(alone(0.5), 1e-5) and statement.OWN_FILES in own.in_words()


def test_without_shared_noise_there_is_one_figure():
    found = report.of_lineage(Lineage(runs=(LATER,)))
    assert set(report.IfHonest.among(found.as_dict()).values()) == {None} and "onest" not in found.in_words()


def test_a_person_in_every_silo_has_the_mixture_unless_a_plan_may_have_followed_from_a_result():
    found = federation.report_of(MODEL)
    composed = accounting.composed([(mechanism(), 100)] * 4, 1e-5)
    assert found.planned_epsilon_if_honest == accounting.epsilon(mixture.of_runs(SILOS).mechanism)
    assert 1.5 * composed < found.planned_epsilon_if_honest < 0.7 * found.planned_epsilon
    late = federation.report_of(federation.joined(Lineage(), SILOS, [FOUNDERS[0][:3]]))
    assert late.planned_epsilon_if_honest == late.planned_epsilon


def test_the_figure_if_honest_is_not_the_larger_where_many_may_be_absent():
    runs = sharing_silos(4, honest=2, absent=2, noise=3.0)
    found = federation.report_of(federation.joined(Lineage(), runs, FOUNDERS))
    assert found.planned_epsilon_if_honest <= found.planned_epsilon + 1e-5


def test_two_silos_on_one_folder_share_a_noise_and_two_runs_of_one_silo_do_not(tmp_path):
    twin, again = (dataclasses.replace(SILOS[1], data_id="s0", silo=name) for name in ("s1", "s0"))
    for other, noise in ((twin, 0.5**0.5), (again, 1.0)):
        expected = pytest.approx(accounting.composed([(mechanism(noise=noise), 100)] * 2, 1e-5), abs=1e-5)
        assert report.of_lineage(own_folder(other, SILOS[0])).epsilon_if_honest == expected
        account = Account(tmp_path / other.silo)
        account.enter([Item(kind="silo", name=run.run_id, mechanism=OWN, silo=run.silo) for run in (SILOS[0], other)])
        assert report.of_account(Account(account.folder).refresh(), "s0").epsilon_if_honest == expected


@pytest.mark.slow
def test_a_run_that_a_server_makes_up_cannot_lower_a_silos_figure():
    brief = dataclasses.replace(mechanism(batch=1, noise=50.0, steps=1), shared=OWN.shared)
    made_up = dataclasses.replace(SILOS[1], mechanism=brief, draws=0)
    found = report.of_lineage(own_folder(made_up, SILOS[0], together=FOUNDERS))
    assert min(found.epsilon_if_honest, found.planned_epsilon_if_honest) >= 0.999 * alone(1.0)


def test_a_run_from_the_model_keeps_both_figures_and_one_from_a_silos_folder_has_only_the_larger():
    found = report.of_lineage(MODEL.followed_by([LATER]))
    summed = mixture.of_runs(SILOS).mechanism
    assert found.epsilon_if_honest == accounting.composed([(summed, 100), (LATER.mechanism, 100)], 1e-5)
    assert found.earlier_runs[0].own_epsilon_if_honest == alone(1.0) and found.honesty_assumed in found.in_words()

    found = report.of_lineage(own_folder(SILOS[0]).followed_by([LATER]))
    assert found.epsilon_if_honest is None and found.epsilon > alone(0.5) and "onest" not in found.in_words()


@pytest.mark.parametrize("is_from_the_model", [True, False])
def test_a_second_federation_agrees_with_its_silos_on_what_the_first_one_showed(is_from_the_model):
    plan = dataclasses.replace(OWN, shared=dataclasses.replace(OWN.shared, id="second"))
    second = dataclasses.replace(SILOS[0], run_id="second", mechanism=plan)
    start = federation.joined(Lineage(), SILOS[:1]) if is_from_the_model else own_folder(SILOS[0])
    own = dataclasses.replace(start.followed_by([second]), foreign=(*start.foreign, other_silos_of("s0")))
    model = federation.report_of(federation.joined(start, [second]))
    expected = accounting.composed(
        [(mechanism(noise=1.0 if is_from_the_model else 0.5), 100), (mechanism(), 100)], 1e-5
    )
    assert report.of_lineage(own).epsilon_if_honest == model.silos[0].epsilon_if_honest == expected
    assert model.epsilon_if_honest == expected


def test_a_cap_is_held_against_the_figure_that_trusts_nobody(tmp_path):
    work, tight, wide = [Item(kind="silo", name="s0", mechanism=OWN)], Account(tmp_path / "a"), Account(tmp_path / "b")
    tight.change(lambda: {"budget": 2 * alone(1.0)})
    with pytest.raises(OverBudgetError):
        tight.enter(work)
    wide.change(lambda: {"budget": 1.01 * alone(0.5)})
    wide.enter(work)
    found = report.of_account(wide, "s0")
    assert (found.planned_epsilon, found.planned_epsilon_if_honest) == (alone(0.5), alone(1.0))
    assert "against the total that trusts nobody" in statement.total(found, "It")


def calibrated(config):
    return calibration.plan(config, 1000, shared=OWN.shared)


def asking(**more):
    return PrivacyConfig(**{"batch_size": 32, "steps": 20, "epsilon": 2.0} | more)


def test_epsilon_sets_the_figure_if_honest_and_total_epsilon_limits_the_other():
    free = calibrated(asking())
    assert 1.95 < shared_noise.epsilon(free) <= 2 and accounting.epsilon(free) > 10
    held = calibrated(asking(total_epsilon=5.0))
    assert 4.9 < accounting.epsilon(held) <= 5 and shared_noise.epsilon(held) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("limit", [8.0, 100.0])
def test_total_epsilon_holds_with_no_trust_over_the_starting_weights_too(limit):
    start = SimpleNamespace(lineage=Lineage(runs=(LATER,)), earlier_data="overlapping")
    data = SimpleNamespace(id="s0", ids=frozenset(["s0"]))
    found = budget.within_total(asking(total_epsilon=limit, max_batch_size=99), calibrated, data, start, is_shared=True)
    stated = report.of_lineage(Lineage(runs=(LATER, dataclasses.replace(SILOS[0], mechanism=found, draws=0))))
    assert stated.planned_epsilon <= limit and shared_noise.epsilon(found) <= 2
    assert stated.planned_epsilon > 0.95 * limit or shared_noise.epsilon(found) > 1.95


@pytest.mark.parametrize(
    ("settings", "size", "words"),
    [
        ({"bands": 4}, 1000, "privacy.bands=1"),
        ({"enabled": False}, 1000, "privacy.enabled=true"),
        ({"noise_multiplier": 0.3}, 1000, "over privacy.epsilon"),
        ({"noise_multiplier": 0.5, "total_epsilon": 3.0}, 1000, "over privacy.total_epsilon"),
        ({"noise_multiplier": 1.0, "batch_size": 2**20, "max_batch_size": 2**21}, 2**30, "float32"),
    ],
)
def test_what_the_argument_does_not_cover_is_refused(settings, size, words):
    with pytest.raises(InputError, match=words):
        calibration.plan(asking(**settings), size, shared=OWN.shared)
