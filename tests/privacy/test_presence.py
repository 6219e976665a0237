"""The padded count is private, is paid for once, and is claimed only where every run has it."""

import collections
import dataclasses
import itertools
import math
import random
import secrets
from fractions import Fraction

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import stats

from tests import small
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, calibration, federation, report, schemes
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options import bands, presence
from vaultgemma.privacy.options.selection import Search
from vaultgemma.privacy.secret import Secret
from vaultgemma.privacy.settings import PrivacyConfig

RANDOM, OTHER, DECLARED = Padding("a", 0.1, 1e-12), Padding("b", 0.1, 1e-12), Padding("c", 0.0, 0.0)
PLAIN = dataclasses.replace(small.mechanism(size=450, batch=45, noise=3.0, steps=20), unit="user")


def padded(*paddings, plan=PLAIN):
    return dataclasses.replace(plan, paddings=paddings)


def spending(name, *paddings, **more):
    return Spending(run_id=name, mechanism=padded(*paddings), draws=PLAIN.steps, data_id=name, **more)


@pytest.mark.parametrize("epsilon", [0.1, 0.37, 1.0])
def test_neighbouring_counts_are_within_the_epsilon_and_delta_in_exact_arithmetic(epsilon):
    mean, ratio = presence.mean_blanks(epsilon), Fraction(presence._ratio(epsilon), 2**53)
    e_to_epsilon = sum(Fraction(epsilon) ** n / math.factorial(n) for n in range(25))  # From below.
    assert ratio * e_to_epsilon >= 1
    rarest = ratio**mean * (1 - ratio) / (1 + ratio - 2 * ratio ** (mean + 1))
    assert Fraction(presence.DELTA) * ratio * Fraction(99, 100) < rarest <= Fraction(presence.DELTA)


def test_the_blanks_have_that_distribution_up_to_both_ends(monkeypatch):
    monkeypatch.setattr(secrets, "randbelow", random.Random(0).randrange)
    monkeypatch.setattr(presence, "DELTA", 0.03)
    mean = presence.mean_blanks(0.5)
    counts = np.bincount([presence.blanks(0.5) for _ in range(20_000)])
    expected = np.exp(-0.5 * np.abs(np.arange(-mean, mean + 1)))
    assert len(counts) == 2 * mean + 1
    assert stats.chisquare(counts, 20_000 * expected / expected.sum()).pvalue > 1e-3


def test_no_seed_repeats_the_blanks():
    def after_seeding():
        random.seed(0)
        np.random.seed(0)
        return [presence.blanks(0.1) for _ in range(20)]

    assert after_seeding() != after_seeding()


def test_a_padding_adds_its_epsilon_and_takes_its_delta():
    accountant = PLDAccountant(NeighboringRelation.REPLACE_SPECIAL, 1e-3)
    accountant.compose(PoissonSampledDpEvent(0.1, GaussianDpEvent(3.0)), 20)
    expected = 0.25 + accountant.get_epsilon(1e-6)
    assert expected * 0.999 < accounting.epsilon(padded(Padding("a", 0.25, 9e-6))) < expected * 1.003
    assert accounting.epsilon(padded(RANDOM), 0) == 0.1
    assert accounting.epsilon(padded(DECLARED)) == accounting.epsilon(PLAIN)


def test_runs_on_one_folder_pay_once_and_each_preparation_pays_again():
    def cost(*plans):
        total, plain = (accounting.composed([(each, 20) for each in runs], 1e-5) for runs in (plans, [PLAIN] * 2))
        return round(total - plain, 4)

    assert cost(padded(RANDOM), padded(RANDOM)) == cost(padded(RANDOM), PLAIN) == 0.1
    assert cost(padded(RANDOM), padded(OTHER)) == cost(padded(RANDOM, OTHER), padded(RANDOM)) == 0.2


@pytest.mark.parametrize("figures", [(-0.1, 0.0), (0.1, -1e-9), (math.nan, 0.0), (0.1, math.nan)])
def test_no_message_can_hold_a_padding_that_gives_privacy_back(figures):
    with pytest.raises(InputError, match="padding"):
        Padding("a", *figures)


@pytest.mark.parametrize("epsilon", [1.0, 0.101])
def test_the_cost_comes_out_of_the_epsilon_that_was_asked_for(epsilon):
    plan = calibration.plan(PrivacyConfig(batch_size=45, steps=4, epsilon=epsilon), 450, "user", (RANDOM,))
    assert 0.98 * epsilon < accounting.epsilon(plan) <= epsilon
    assert accounting.epsilon(padded(plan=plan)) <= epsilon - 0.1 + 1e-9


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"epsilon": 0.1}, "takes ε = 0.1.*count_epsilon"),
        ({"epsilon": 0.05, "bands": "auto"}, "takes ε = 0.1"),
        ({"epsilon": 1, "delta": 1e-12}, "takes δ = 1e-12.*declared_units"),
    ],
)
def test_a_budget_that_the_count_would_use_up_is_refused(asked, words):
    with pytest.raises(InputError, match=words):
        calibration.plan(PrivacyConfig(batch_size=45, steps=4, **asked), 450, "user", (RANDOM,))


def test_the_default_delta_does_not_follow_a_random_count():
    config = PrivacyConfig(batch_size=1, steps=1, epsilon=1)
    assert {config.delta_for(units, (DECLARED, RANDOM)) for units in (300, 200_000, 200_001)} == {1e-5}
    assert config.delta_for(10**6, (DECLARED,)) == config.delta_for(10**6) == 1e-6


def test_bands_deal_padded_places_in_every_order_equally_often():
    plan = dataclasses.replace(small.mechanism(size=4, batch=1), strategy=bands.strategy(4), paddings=(RANDOM,))
    secret, keys = Secret.from_debug_seed(0), random.Random(0)

    def dealt(scheme):
        return tuple(int(scheme.sample(secret, draw)[0]) for draw in range(4))

    orders = collections.Counter(dealt(schemes.of(plan, keys.randbytes(32))) for _ in range(1200))
    assert set(orders) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(orders.values())).pvalue > 1e-3


def test_the_stored_key_gives_the_order_that_begun_runs_have():
    plan = dataclasses.replace(small.mechanism(size=9, batch=1), strategy=bands.strategy(9), paddings=(RANDOM,))
    scheme = schemes.of(plan, bytes(range(32)))
    assert [int(scheme.sample(Secret(), draw)[0]) for draw in range(9)] == [0, 8, 4, 1, 2, 3, 6, 5, 7]


def test_presence_is_claimed_only_if_every_protected_run_is_padded():
    def of(*runs):
        return report.of_lineage(Lineage(runs=runs))

    alone = of(spending("new", RANDOM))
    assert alone.presence_protected and "also whether it is in the data" in alone.covers in alone.in_words()
    assert of(spending("old", DECLARED), spending("new", RANDOM)).presence_protected
    assert of(spending("old"), spending("new", RANDOM, earlier_data="public")).presence_protected
    assert not of(spending("new", RANDOM, not_private=("A seed.",))).presence_protected
    for weaker in (
        of(spending("old")),
        of(spending("old"), spending("new", RANDOM)),
        of(spending("old"), spending("new", RANDOM, earlier_data="disjoint")),
        of(spending("new", RANDOM), spending("old")),
        of(spending("new", RANDOM, search=Search(keys=(), trial=padded(RANDOM), trial_ids=(), score=PLAIN))),
    ):
        assert weaker.private and not weaker.presence_protected and "and not whether" in weaker.in_words()


def test_a_federation_claims_presence_silo_by_silo():
    def of(*second):
        silos = [spending("a", RANDOM, silo="a"), spending("b", *second, silo="b")]
        return federation.report_of(federation.joined(Lineage(), silos, [("a", "b")]))

    both, one = of(OTHER), of()
    assert both.presence_protected and both.covers in both.in_words()
    assert both.planned_epsilon == pytest.approx(one.planned_epsilon + 0.1, abs=1e-4)
    assert [each.presence_protected for each in (one, *one.silos)] == [False, True, False]
