"""A chosen run's guarantee counts the search, for the training units and for the validation units."""

import dataclasses
import json
import math

import pytest
from dp_accounting.pld import privacy_loss_distribution as distributions

from tests.small import mechanism
from vaultgemma.privacy import account, accounting, report
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import bands, selection


def gaussian(noise):
    return mechanism(size=10, batch=10, noise=noise, steps=1)


def chosen(score=None, *, is_split=True):
    """Four trials of shift 1/4, and a run of shift 1/2."""
    search = selection.Search(
        keys=("optimizer.learning_rate",),
        trial=gaussian(4),
        trial_ids=tuple("abcd"),
        score=score and gaussian(score),
        is_split=is_split,
    )
    return Spending(run_id="run", mechanism=gaussian(2), draws=1, data_id="train", search=search)


def by_the_library(*shifts):
    found = distributions.from_gaussian_mechanism(1 / math.hypot(*shifts), value_discretization_interval=1e-3)
    return pytest.approx(found.get_epsilon_for_delta(1e-5), abs=0.01)


@pytest.mark.parametrize(
    ("run", "shifts"),
    [
        (chosen(), [0.5, 0.5]),
        (chosen(2), [0.5, 0.5]),
        (chosen(1), [1]),
        (chosen(2, is_split=False), [0.5, 0.5, 0.5]),
    ],
    ids=["public", "trials_cost_most", "score_costs_most", "not_split"],
)
def test_the_claim_is_for_whichever_unit_the_search_costs_most(run, shifts):
    found = report.of_lineage(Lineage(runs=(run,)))
    assert found.planned_epsilon == found.epsilon == by_the_library(*shifts)
    assert found.own_epsilon == by_the_library(0.5)
    assert found.search.training_epsilon == by_the_library(0.5, 0.5)
    assert "A search of 4 trials chose its optimizer.learning_rate" in report.in_words(found.as_dict())


def test_a_later_run_inherits_the_search_from_a_stored_lineage():
    stored = Lineage(runs=(chosen(1),))
    read = Lineage.from_dict(json.loads(json.dumps(dataclasses.asdict(stored))))
    assert read == stored
    later = Spending(run_id="later", mechanism=gaussian(2), draws=1, data_id="everyone")
    assert report.of_lineage(read.followed_by([later])).epsilon == by_the_library(1, 0.5)


def test_a_chosen_run_that_is_entered_late_brings_its_trials():
    items = account.begun_items(chosen(2), "runs/search")
    assert [item.taken_by for item in items] == [*"abcd", "run"]
    assert account.total(items, 1e-5).spent == by_the_library(0.5, 0.5)


@pytest.mark.parametrize(
    "run",
    [
        mechanism(size=100, batch=1, cap=12, noise=2, steps=400),
        dataclasses.replace(mechanism(phases=[(50, None, 3, 8), (100, None, 3, 8)]), strategy=bands.strategy(4)),
    ],
    ids=["a_batch_that_cannot_shrink", "phases_and_bands"],
)
def test_the_trials_keep_the_schedule_and_the_ratio(run):
    trial = selection.trial_for(run, 3)
    assert (trial.strategy, [phase.steps for phase in trial.phases]) == (run.strategy, [p.steps for p in run.phases])
    ratio = accounting.composed([(trial, run.steps)] * 3 + [(run, run.steps)], run.delta) / accounting.epsilon(run)
    assert 1.3 < ratio <= 1.4
