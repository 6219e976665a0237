"""Runs in the account of their data, under its cap, and under privacy.total_epsilon."""

import json
import re
import shutil

import pytest

from tests.running import Run, flip_bit, prepare_text
from tests.small import mechanism
from vaultgemma import runs
from vaultgemma.data import accounts, mixing, public
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.speeches import speeches
from vaultgemma.errors import InputError
from vaultgemma.huggingface.exporting import export
from vaultgemma.jobs import account
from vaultgemma.privacy import accounting, report
from vaultgemma.privacy.account import Item, OverBudgetError
from vaultgemma.storage import files
from vaultgemma.train import dry_run

SHORT = "data.heldout=null", "train.stop_after=2"


@pytest.fixture(scope="module")
def text():
    return speeches().train[0].read_text(encoding="utf-8")[:16_000]


@pytest.fixture
def fresh(run, text, tmp_path):
    """A run on a folder of its own, prepared with these options."""

    def fresh(place="data", **options):
        (tmp_path / place).mkdir(exist_ok=True)
        prepare_text(text, tmp_path / place / "train", **options)
        return Run(tmp_path / place, tmp_path / f"run-{place}")

    return fresh


def data_of(run):
    return run.corpus / "train"


def names(folder, *more):
    return [line.name.rpartition("/")[2] for line in account.read(folder, *more).runs]


def read_only(monkeypatch, folder):
    """The tests may run as root, whom modes do not stop."""
    monkeypatch.setattr(accounts.os, "access", lambda path, _: not path.is_relative_to(folder))


def as_older(folder):
    """As a release without accounts left it."""
    manifest = files.read_sealed(folder / "manifest.json", 99)
    files.write_sealed(folder / "manifest.json", manifest | {"has_account": False}, replace=True)
    shutil.rmtree(folder / "account")


def test_every_run_is_entered_and_its_report_and_export_give_the_total(fresh, tmp_path, ask):
    first = fresh()
    first.train(*SHORT)
    first.train("data.heldout=null")
    first.beside("second").train(*SHORT)
    found = ask("report", data_of(first))
    plan = first.folder.open_ledger().plan.mechanism
    assert found["epsilon"] == accounting.composed([(plan, plan.steps)] * 2, found["delta"])
    assert found["budget"] is None and names(data_of(first)) == ["run-data", "second"]

    export(runs.read_model(first.path), tmp_path / "export")
    shutil.rmtree(first.corpus)
    stated = f"{report.statement.format_epsilon(found['planned_epsilon'])}"
    assert stated in report.in_words(runs.read_report(tmp_path / "export"))
    (total,) = first.beside("second").report()["accounts"]
    assert total["planned_epsilon"] == found["planned_epsilon"] and "out of reach" in total["notes"][0]
    assert all(str(tmp_path) not in path.read_text(errors="replace") for path in (tmp_path / "export").iterdir())


def test_a_run_over_the_cap_is_refused_before_it_starts_with_what_would_fit(fresh):
    first = fresh(budget=1.5)
    calibrated = (*SHORT, "privacy.noise_multiplier=null")
    first.train(*SHORT)
    second = first.beside("second")
    for attempt in (second.train, lambda *more: dry_run.dry_run(second.config(*more))):
        with pytest.raises(OverBudgetError, match="is left") as refusal:
            attempt(*calibrated, "privacy.epsilon=1.4")
    assert not second.path.exists() and names(data_of(first)) == ["run-data"]
    fits = re.search(r"an ε of ([\d.]+) would fit", str(refusal.value))[1]
    assert dry_run.dry_run(second.config(*calibrated, f"privacy.epsilon={fits}")).planned_epsilon > 0.3

    with pytest.raises(OverBudgetError, match="not private"):
        first.train("data.heldout=null", "debug.raw_metrics=true")
    assert first.report()["private"]
    with pytest.raises(InputError, match="cannot be declared public"):
        public.declare(data_of(first))
    with pytest.raises(InputError, match="stays private"):
        public.check_heldout(Sequences(data_of(first)))
    with pytest.raises(InputError, match="would not be true"):
        account.change(data_of(first), budget=0.1)
    for looser in ({"budget": 2}, {"budget": 1.5, "budget_delta": 1e-3}):
        with pytest.raises(InputError, match="only lower"):
            account.change(data_of(first), **looser)


def test_a_kill_at_any_write_leaves_no_release_outside_the_account_and_costs_nothing(fresh, monkeypatch):
    class Killed(BaseException):
        pass

    run, write = fresh(budget=1.2), files.write
    kills = 0
    while kills < 20:

        def dying(path, *rest, **options):
            write(path, *rest, **options)
            if path.parent.name in ("account", "ledger") or path.name == "accounts.json":
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(files, "write", dying)
            try:
                run.train(*SHORT)
                break
            except Killed:
                kills += 1
        lines = account.read(data_of(run)).runs
        if files.entries(run.folder.ledger):
            assert len(lines) == 1 and (lines[0].released or not run.charged())
    assert kills >= 5 and [line.released for line in account.read(data_of(run)).runs] == [True]


def test_a_lost_account_is_refused_until_it_is_recovered_and_then_says_so(fresh):
    run = fresh(budget=9)
    run.train(*SHORT)
    last = sorted((data_of(run) / "account").iterdir())[-1]
    last.unlink()
    with pytest.raises(InputError, match="does not hold the run"):
        run.train("data.heldout=null")
    shutil.rmtree(data_of(run) / "account")
    for attempt in (run, run.beside("new")):
        with pytest.raises(InputError, match="missing or damaged"):
            attempt.train("data.heldout=null")
    account.change(data_of(run), recover=True, enter=[run.path])
    run.train("data.heldout=null")
    assert account.read(data_of(run)).budget == 9
    assert "was lost" in report.in_words(run.report()) and names(data_of(run)) == ["run-data"]


def test_folders_of_the_same_people_share_an_account(fresh, text, tmp_path):
    run = fresh()
    again, named, other = (tmp_path / name for name in ("data/again", "named", "data/other"))
    prepare_text(text, again, sequence_length=32)
    prepare_text(text[1:], named, account=again)
    prepare_text(text[2:], other)
    copy = shutil.copytree(data_of(run), tmp_path / "copy")
    run.train(*SHORT, f"data.train={copy}")
    assert [names(folder) for folder in (data_of(run), again, named, other)] == [["run-data"]] * 3 + [[]]
    account.change(other, keep_in=named)
    assert names(other) == ["run-data"]

    shutil.rmtree(data_of(run))
    assert "out of reach" in account.read(again).notes[0] and names(copy) == ["run-data"]
    with pytest.raises(InputError, match="missing or damaged"):
        account.read(named)


def test_a_cap_is_never_judged_without_the_account_that_it_is_kept_in(fresh, text, tmp_path):
    run = fresh()
    prepare_text(text, tmp_path / "data/again", budget=3)
    assert account.read(data_of(run)).budget == 3
    shutil.rmtree(data_of(run))
    with pytest.raises(InputError, match="missing or damaged"):
        run.train(*SHORT, f"data.train={tmp_path}/data/again")


def test_a_capped_folder_may_be_renamed_but_a_stray_copy_must_be_declared(fresh, tmp_path):
    renamed = data_of(fresh(budget=3)).rename(tmp_path / "renamed")
    copy = shutil.copytree(renamed, tmp_path / "copy")
    assert account.read(renamed).notes == []
    with pytest.raises(InputError, match="--moved"):
        account.read(copy)
    assert account.change(copy, moved=True).budget == account.read(copy).budget == 3


def test_a_job_does_not_enter_an_account_that_was_moved_under_it(fresh, tmp_path):
    folder = data_of(fresh())
    opened = accounts.Accounts(Sequences(folder))
    account.change(folder, keep_in=tmp_path / "apart")
    with pytest.raises(InputError, match="moved just now"):
        opened.enter([Item(kind="score", name="a", mechanism=mechanism())])


def test_a_shared_account_is_recovered_where_it_lies_with_all_that_is_whole(fresh, text, tmp_path):
    first, second = data_of(fresh()), tmp_path / "second"
    prepare_text(text[1:], second, account=first)
    for name in "ab":
        accounts.Accounts(Sequences(first)).enter([Item(kind="score", name=name, mechanism=mechanism())])
    flip_bit(first / "account/00000000.json")
    account.change(second, recover=True)
    assert names(first) == names(second) == ["a", "b"]


def test_read_only_data_keeps_its_account_where_the_run_says(fresh, tmp_path, monkeypatch):
    run, capped, apart = fresh(), fresh("capped", budget=9), tmp_path / "apart"
    run.beside("before").train(*SHORT)
    read_only(monkeypatch, run.corpus)
    with pytest.raises(InputError, match=r"data\.account=FOLDER"):
        run.train(*SHORT)
    run.train(*SHORT, f"data.account={apart}")
    assert names(data_of(run), apart) == ["before", "run-data"] and run.report()["accounts"][0]["entries"] == 2
    shutil.rmtree(apart)
    with pytest.raises(InputError, match="missing or damaged"):
        run.train("data.heldout=null", f"data.account={apart}")

    read_only(monkeypatch, capped.corpus)
    with pytest.raises(InputError, match="give out that budget again"):
        capped.train(*SHORT, f"data.account={apart}")


def test_older_runs_resume_and_are_entered_by_name_or_by_their_weights(fresh, corpus):
    run = fresh()
    older = [run, run.beside("named"), run.beside("start")]
    for each in older:
        each.train(*SHORT)
        each.folder.accounts.unlink()
    as_older(data_of(run))
    run.train("data.heldout=null")
    run.beside("later").train(*SHORT, f"train.init_from={older[2].path}")
    for _ in range(2):
        found = account.change(data_of(run), enter=[older[1].path, run.path])
    assert found.entries == 4 and "older than its account" in found.notes[0]
    with pytest.raises(InputError, match="No run behind"):
        account.change(corpus / "train", enter=[run.path])
    shutil.rmtree(data_of(run) / "account")
    with pytest.raises(InputError, match="missing or damaged"):
        account.read(data_of(run))

    account.change(data_of(run), recover=True, budget=0.1)
    with pytest.raises(OverBudgetError):
        older[1].train("data.heldout=null")


def test_work_on_a_mix_is_entered_for_every_private_source_or_for_none(fresh, tmp_path):
    run = fresh()
    other = speeches().train[1].read_text(encoding="utf-8")
    prepare_text(other[:4000], tmp_path / "capped", budget=0.01)
    prepare_text(other[4000:8000], tmp_path / "open")
    for name in ("capped", "open"):
        mixing.mix([data_of(run), tmp_path / name], tmp_path / f"with-{name}")
    with pytest.raises(OverBudgetError):
        run.train(*SHORT, f"data.train={tmp_path}/with-capped")
    assert names(data_of(run)) == []
    run.train(*SHORT, f"data.train={tmp_path}/with-open")
    assert names(data_of(run)) == names(tmp_path / "open") == ["run-data"]
    assert {total["data_id"] for total in json.loads(run.folder.report.read_text())["accounts"]} == set(
        Sequences(tmp_path / "with-open").ids
    )


def test_total_epsilon_limits_the_claim_over_the_starting_weights_too(fresh):
    first = fresh()
    first.train("data.heldout=null")
    before, later = first.report()["planned_epsilon"], first.beside("later")
    asked = (*SHORT, f"train.init_from={first.path}", "privacy.noise_multiplier=null")
    found = dry_run.dry_run(later.config(*asked, f"privacy.total_epsilon={1.5 * before}"))
    assert 0.985 * 1.5 * before < found.planned_epsilon <= 1.5 * before
    for refused in (
        [f"privacy.total_epsilon={before}"],
        ["privacy.noise_multiplier=1", f"privacy.total_epsilon={1.05 * before}"],
    ):
        with pytest.raises(InputError, match=r"privacy\.total_epsilon"):
            later.train(*asked, *refused)
