"""The chain that holds all that a data set has spent, and its cap."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from tests.running import flip_bit
from tests.small import mechanism
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, headroom, report
from vaultgemma.privacy.account import Account, Item, OverBudgetError
from vaultgemma.storage import files

LOUD, QUIET = mechanism(batch=1000, noise=3.0, steps=1), mechanism(batch=1000, noise=30.0, steps=1)
ONE = accounting.epsilon(LOUD)


def item(name, plan=LOUD, **more):
    return Item(kind="run", name=name, mechanism=plan, **more)


def opened(folder, budget=None):
    account = Account(folder)
    account.change(lambda: {"budget": budget})
    return account


def stored(account):
    return report.of_account(Account(account.folder).refresh(), "id")


def test_the_total_is_the_librarys_composition_and_the_headline_is_above_it(tmp_path):
    plans = [mechanism(batch=batch, noise=noise, steps=20) for batch, noise in ((100, 1.5), (200, 2.0), (100, 1.5))]
    account, library = opened(tmp_path), PLDAccountant(NeighboringRelation.REPLACE_SPECIAL, 1e-3)
    for number, plan in enumerate(plans):
        account.enter([item(str(number), plan, taken_by=str(number))])
        (phase,) = plan.phases
        event = PoissonSampledDpEvent(phase.batch_size / plan.dataset_size, GaussianDpEvent(phase.noise_multiplier))
        library.compose(event, phase.steps)
    found = stored(account)
    assert found.entries == 3 and found.epsilon == pytest.approx(library.get_epsilon(found.delta), rel=2e-3)
    assert found.epsilon < found.planned_epsilon < 1.25 * found.epsilon


def test_a_loud_run_and_a_quiet_one_have_a_total(tmp_path):
    account = opened(tmp_path)
    plans = [mechanism(batch=16, noise=noise, steps=6) for noise in (1.0, 0.1, 40.0)]
    account.enter([item(str(number), plan) for number, plan in enumerate(plans)])
    loudest = accounting.epsilon(plans[1])
    assert stored(account).epsilon == pytest.approx(loudest, rel=0.01) and stored(account).planned_epsilon > loudest


def test_one_run_may_take_the_whole_cap_and_then_nothing_fits(tmp_path):
    account = opened(tmp_path, ONE)
    account.enter([item("a")])
    with pytest.raises(OverBudgetError):
        account.enter([item("b", QUIET)])
    assert (stored(account).entries, stored(account).planned_epsilon) == (1, ONE)


def test_the_cap_is_held_against_the_total_that_allows_for_choices(tmp_path):
    account = opened(tmp_path, accounting.composed([(LOUD, 1)] * 2, LOUD.delta) + 1e-3)
    account.enter([item("a")])
    with pytest.raises(OverBudgetError):
        account.enter([item("b")])
    together = opened(tmp_path / "together", account.budget)
    together.enter([item("a", group="search"), item("b", group="search")])
    together.enter([item("a", group="search"), item("b", group="search")])
    together.enter([item("b", taken_by="run")])
    assert [found.taken_by for found in together.items.values()] == [None, "run"]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_of_jobs_that_race_for_the_rest_one_gets_it(tmp_path, request, place, monkeypatch):
    if place == "bucket":
        request.getfixturevalue("cloud")
    folder = files.stored_path("gs://bucket/racing-account") if place == "bucket" else tmp_path
    opened(folder, 1.1 * ONE)
    slow, write = Account(folder), files.write_sealed

    def overtaken(path, record):
        monkeypatch.setattr(files, "write_sealed", write)
        Account(folder).enter([item("sooner")])
        write(path, record)

    monkeypatch.setattr(files, "write_sealed", overtaken)
    with pytest.raises(OverBudgetError):
        slow.enter([item("later")])
    assert [found.name for found in Account(folder).refresh().items.values()] == ["sooner"]


def test_no_entry_is_lost_among_many_writers(tmp_path):
    opened(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        [*pool.map(lambda name: Account(tmp_path).enter([item(name, QUIET, taken_by=name)]), "abcdef")]
    assert sorted(found.name for found in Account(tmp_path).refresh().items.values()) == [*"abcdef"]


def test_a_place_is_taken_once_and_only_with_its_own_plan(tmp_path):
    account = opened(tmp_path)
    account.enter([item("a")])
    for run_id in ("first", "first", "second"):
        account.enter([item("a", taken_by=run_id)])
    assert [found.taken_by for found in account.items.values()] == ["first", "second"]
    account.enter([item("b", QUIET, group="search")])
    account.enter([item("b", LOUD, taken_by="louder")])
    assert [found.mechanism for found in account.items.values()] == [LOUD, LOUD, QUIET, LOUD]


def test_a_run_that_released_nothing_gives_way_unless_its_plan_was_the_first_of_several(tmp_path):
    account = opened(tmp_path)
    account.enter([item("a", QUIET)])
    account.enter([item("a", LOUD)])
    assert stored(account).planned_epsilon == ONE
    account.enter([item("b", taken_by="b")])
    account.enter([item("a", QUIET)])
    assert [found.mechanism for found in account.items.values()] == [LOUD, LOUD, QUIET]


def test_work_without_a_guarantee_voids_the_total_and_passes_any_cap(tmp_path):
    account, capped = opened(tmp_path / "open"), opened(tmp_path / "capped", 100)
    for each in (account, capped):
        each.enter([item("a", taken_by="a"), item("b", QUIET, taken_by="b")])
    account.enter([item("b", QUIET, taken_by="b", not_private=("A debug switch.",))])
    found = stored(account)
    assert found.epsilon is found.planned_epsilon is None and f"{math.ceil(ONE * 1000) / 1000}" in found.notes[0]
    other_unit = dataclasses.replace(QUIET, unit="user")
    for work in (
        item("b", QUIET, taken_by="b", not_private=("Raw.",)),
        item("c", mechanism(noise=0)),
        item("c", other_unit),
    ):
        with pytest.raises(OverBudgetError):
            capped.enter([work])


def test_a_total_that_older_work_takes_over_the_cap_says_so(tmp_path):
    account = opened(tmp_path, ONE)
    account.enter([item("a")])
    assert stored(account).notes == []
    account.enter([item("older", taken_by="older", is_late=True)])
    assert "OVER ITS CAP" in stored(account).notes[0]


def test_a_cap_only_falls_and_its_delta_is_not_the_runs_to_loosen(tmp_path):
    account = opened(tmp_path, 3)
    account.change(lambda: {"budget": 4})
    account.enter([item("a", dataclasses.replace(LOUD, delta=1e-2))])
    assert (stored(account).budget, stored(account).delta) == (3, 1e-5)


@pytest.mark.parametrize("harm", [flip_bit, lambda path: path.unlink()])
def test_a_damaged_account_is_refused(tmp_path, harm):
    account = opened(tmp_path)
    account.enter([item("a")])
    account.enter([item("b")])
    harm(tmp_path / "00000001.json")
    with pytest.raises(InputError, match="missing or damaged"):
        Account(tmp_path).refresh()


def test_two_copies_that_went_apart_merge_into_all_that_either_saw(tmp_path):
    ours, theirs = opened(tmp_path / "ours"), opened(tmp_path / "theirs", 9)
    ours.enter([item("a")])
    theirs.change(lambda: theirs.missing_from(ours))
    ours.enter([item("a", taken_by="here")])
    theirs.enter([item("a", taken_by="there")])
    for _ in range(2):
        ours.change(lambda: ours.missing_from(theirs))
    assert [(found.taken_by, found.is_late) for found in ours.items.values()] == [("here", False), ("there", True)]
    assert ours.budget == 9


def test_the_largest_epsilon_is_near_the_limit_and_never_over_it():
    def total_at(epsilon):
        return math.hypot(2.2, 1.3 * epsilon)

    assert 0.99 * 3 <= total_at(headroom.largest_epsilon(total_at, 3, 2, 3)) <= 3
    assert headroom.largest_epsilon(total_at, 3, 2, 0.5) == 0.5
    assert headroom.largest_epsilon(total_at, 2.1, 2, 3) is None
