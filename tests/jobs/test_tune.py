"""A search pays once, for all that it will do, and the run that it chooses says so."""

import dataclasses
import json
import shutil
import threading

import jax
import numpy as np
import pytest

from tests.running import SMALL, before_draw, crash, flip_bit, snapshot
from vaultgemma import config, runs
from vaultgemma.data.prepare import prepare
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.huggingface import exporting
from vaultgemma.jobs import account, tune
from vaultgemma.privacy.account import OverBudgetError
from vaultgemma.privacy.ledger import Ledger, Plan
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.report import of_lineage
from vaultgemma.train import loop, plans, preflight
from vaultgemma.train.reserved import Reserved
from vaultgemma.train.settings import RunConfig

OPTIONS = {"sequence_length": 16, "tokenizer": "bytes", "filters": False, "workers": 1}
USERS = {"unit": "user", "user_field": "user", "declared_units": 100}
SEEDS = {"train.seed": [1, 2]}  # They share a compiled step.
SETTINGS = [*SMALL, "privacy.noise_multiplier=3", "data.sequences_per_unit=1", "train.checkpoint_every=3"]


class Place:
    """Users in two parts, and the folder of a search."""

    def __init__(self, folder, **options):
        self.train, self.validation, self.search = folder / "train", folder / "validation", folder / "search"
        rows = [{"user": user, "text": f"Visit {user} went well."} for user in range(100)]
        prepare(rows, self.train, validation=0.4, validation_out=self.validation, **OPTIONS, **USERS, **options)
        self.overrides = [*SETTINGS, f"data.train={self.train}", f"data.validation={self.validation}"]
        self.overrides.append(f"run.dir={self.search}")

    def tune(self, *overrides, tries=SEEDS, **options):
        return tune.tune("tiny", tries, [*self.overrides, *overrides], devices=jax.devices()[:1], **options)

    def reserve(self, *overrides, **options):
        (stop := threading.Event()).set()
        return self.tune(*overrides, stop=stop, **options)

    def entries(self):
        lines = [*account.read(self.train).runs, *account.read(self.validation).runs]
        return [(line.kind, line.released) for line in lines]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return Place(tmp_path_factory.mktemp("untouched"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--try privacy.batch_size=8,16", "privacy.batch_size cannot be tried"),
        ("--try privacy.epsilon=1,2", "before any result"),
        ("--try train.init_from=a,b", "cannot be tried"),
        ("--try model.remat=true,false", "matter of speed"),
        ("--try optimizer.learning_rat=1,2", "Did you mean optimizer.learning_rate?"),
        ("--try optimizer.learning_rate=0.1", "1 combination of"),
        ("--try optimizer.learning_rate=0.1,,1", "incomplete"),
        ("--try optimizer.learning_rate=0.1,-1", "optimizer.learning_rate"),
        ("--try optimizer.learning_rate=0.1,1e-1", "the same run"),
        ("--try model.vocab_size=300,400", "the same run"),
        ("--try train.seed=1,2 --try train.seed=3,4", "twice"),
        ("--try train.seed=1,2 train.seed=3", "both set and tried"),
        ("--try train.seed=1,2 data.validation=null", "need data to be judged on"),
        ("--try train.seed=1,2 privacy.enabled=false", "no ε to save"),
        ("--try train.seed=1,2 privacy.noise_multiplier=0", "finite ε"),
        ("--try train.seed=1,2 run.dir={train}", "no search"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(untouched, call, arguments, words):
    before = snapshot(untouched.train.parent)
    status, _, errors = call("tune tiny", *untouched.overrides, *arguments.format(train=untouched.train).split())
    assert (status, snapshot(untouched.train.parent)) == (2, before)
    assert words in errors


def test_a_dry_run_gives_the_cost_that_the_accounts_then_reserve(place, ask, tmp_path):
    before = snapshot(tmp_path)
    planned = ask("tune tiny --dry-run --try train.seed=1,2", *place.overrides)
    assert snapshot(tmp_path) == before
    assert planned["run_epsilon"] * 1.2 < planned["epsilon"] <= planned["run_epsilon"] * 1.4
    assert planned["score_epsilon"] == pytest.approx(planned["run_epsilon"], abs=1e-3)

    place.reserve()
    place.reserve()
    assert place.entries() == [("trial", False), ("trial", False), ("run", False), ("score", False)]
    assert account.read(place.train).planned_epsilon == pytest.approx(planned["epsilon"], abs=1e-5)


@pytest.mark.parametrize("part", ["train", "validation"])
def test_a_cap_that_does_not_allow_all_of_it_refuses_all_of_it(place, tmp_path, part):
    planned = place.tune(dry_run=True)
    account.change(getattr(place, part), budget=planned.run_epsilon * (1.1 if part == "train" else 0.9))
    before = snapshot(tmp_path)
    with pytest.raises(OverBudgetError, match=r"an ε of [\d.]+ would fit"):
        place.tune()
    assert snapshot(tmp_path) == before


def test_parts_that_share_an_account_are_reserved_as_one_choice(tmp_path):
    place = Place(tmp_path, account=tmp_path / "account")
    place.reserve()
    found = account.read(place.train)
    assert (found.entries, found.planned_epsilon) == (4, found.epsilon)


def test_validation_data_from_another_input_is_composed(place, tmp_path):
    rows = [{"user": user, "text": f"Another note, the {user}th."} for user in range(200, 240)]
    prepare(rows, tmp_path / "other", **OPTIONS, **USERS)
    split, other = place.tune(dry_run=True), place.tune(f"data.validation={tmp_path / 'other'}", dry_run=True)
    assert other.epsilon > 1.03 * split.epsilon


def test_a_total_limits_the_whole_search(place):
    assert 0.97 < place.tune("privacy.noise_multiplier=null", "privacy.total_epsilon=1", dry_run=True).epsilon <= 1


def test_a_search_resumes_only_as_and_where_it_began(place, tmp_path):
    place.reserve()
    with pytest.raises(InputError, match=r"Resume with .* train.seed=1,2,"):
        place.reserve(tries={"train.seed": [1, 3]})
    with pytest.raises(InputError, match=r"Resume with privacy.steps=6"):
        place.reserve("privacy.steps=8")
    with pytest.raises(InputError, match=r"data\.train is not what"):
        place.reserve(f"data.train={place.validation}", f"data.validation={place.train}")
    shutil.copytree(place.search, tmp_path / "copy")
    with pytest.raises(InputError, match="Resume it there"):
        place.reserve(f"run.dir={tmp_path / 'copy'}")
    place.reserve("train.microbatch_size=4")
    flip_bit(place.search / "search.json")
    with pytest.raises(InputError, match=r"search\.json"):
        place.reserve()


def test_a_reserved_run_keeps_to_the_data_and_the_weights_that_were_planned(run):
    plan = plans.new_plan(preflight.examine(run.config(), preflight.Options()))
    reserved = Reserved(mechanism=plan.mechanism, data_id=plan.data_id, weights_digest=None)
    other = dataclasses.replace(plan.mechanism, clip_norm=7.0)
    for change in ({"data_id": "other"}, {"weights_digest": "other"}, {"mechanism": other}):
        with pytest.raises(InputError, match="search"):
            dataclasses.replace(reserved, **change).check(plan)
    reserved.check(plan)


def test_a_chosen_runs_ledger_holds_its_search(place, tmp_path):
    planned = place.reserve()
    plan = tune.SearchPlan.from_dict(json.loads((place.search / "search.json").read_bytes())["plan"])
    Ledger.create(tmp_path / "ledger", Plan(mechanism=plan.run, data_id="train", settings={}, search=plan.search))
    assert of_lineage(Ledger.open(tmp_path / "ledger").lineage()).planned_epsilon == planned.epsilon


@pytest.mark.slow
@pytest.mark.usefixtures("run")
def test_a_search_that_is_cut_short_at_each_stage_pays_and_scores_once(place, tmp_path, monkeypatch, call):
    planned = place.tune(dry_run=True)
    for part in (place.train, place.validation):
        account.change(part, budget=planned.epsilon + 1e-4)  # Anything more would be refused.

    def cut_short(patch_in):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="the power is out"):
            patch_in(patch)
            place.tune()

    cut_short(lambda patch: before_draw(patch, 4, crash))
    cut_short(lambda patch: patch.setattr(scores, "estimates", crash))
    votes = [scores.Estimate(loss=loss, interval=(0, 9), clipped_to=(0, 9), votes=loss) for loss in (1, 2)]
    monkeypatch.setattr(scores, "estimates", lambda *_: votes)
    cut_short(lambda patch: before_draw(patch, 4, crash))
    monkeypatch.setattr(scores, "estimates", crash)
    shutil.rmtree(place.search / "trials")
    tuned = place.tune()

    assert (tuned.settings, tuned.finished, tuned.private) == ({"train.seed": "2"}, True, True)
    assert place.entries() == [("trial", True), ("trial", True), ("run", True), ("score", True)]
    exporting.export(runs.read_model(tuned.best), tmp_path / "model")
    for model in (tuned.best, place.search, tmp_path / "model"):
        report = runs.read_report(model)
        assert report["planned_epsilon"] == report["epsilon"] == tuned.epsilon == planned.epsilon
        assert (report["own_epsilon"], report["search"]["trials"]) == (tuned.run_epsilon, 2)
    assert "A search of 2 trials" in (tmp_path / "model/README.md").read_text(encoding="utf-8")
    assert call("report", tuned.best, "--html", "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "the 2 trial runs" in page and "whose total is" in page
    assert "* train.seed=2" in call("tune tiny --try train.seed=1,2", *place.overrides)[1]

    on_validation = [f"data.train={place.validation}", f"train.init_from={tuned.best}", "train.earlier_data=disjoint"]
    with pytest.raises(InputError, match="chosen by scores on this very"):
        loop.train(config.load(RunConfig, "tiny", [*SETTINGS, *on_validation, f"run.dir={tmp_path / 'more'}"]))
    (place.search / "scores.json").unlink()
    with pytest.raises(InputError, match=r"scores\.json is missing"):
        place.tune()


@pytest.mark.slow
@pytest.mark.usefixtures("run")
def test_public_text_decides_and_a_diverged_trial_is_out(place, corpus, monkeypatch):
    train = loop.train

    def diverging(settings, **options):
        result = train(settings, **options)
        if settings.train.seed == 1:
            raise DivergedError("It diverged.")
        return result

    monkeypatch.setattr(loop, "train", diverging)
    tuned = place.tune("data.validation=null", f"data.heldout={corpus}/heldout", tries={"train.seed": [1, 2, 3]})
    assert [trial.diverged for trial in tuned.trials] == [True, False, False]
    assert tuned.settings == tuned.trials[1 + np.argmin([trial.loss for trial in tuned.trials[1:]])].settings
    assert (tuned.score_epsilon, runs.read_report(tuned.best)["search"]["trials"]) == (None, 3)
    assert place.entries() == [*[("trial", True)] * 3, ("run", True)]


@pytest.mark.slow
@pytest.mark.usefixtures("run")
def test_a_trial_that_was_not_private_taints_the_chosen_run(place, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="the power is out"):
        before_draw(patch, 4, crash)
        place.tune("debug.seed=1")
    tuned = place.tune()
    assert not tuned.private
    assert "In a trial of its search: debug.seed" in json.dumps(runs.read_report(tuned.best)["not_private_because"])


def test_a_run_with_any_clip_norm_takes_its_reserved_place(place):
    place.reserve(tries={"privacy.clip_norm": [0.5, 2]})
    plan = tune.SearchPlan.from_dict(json.loads((place.search / "search.json").read_bytes())["plan"])
    kept = account.Kept(tune.Sequences(place.train).sources[0])
    for norm, mechanism, name in ((0.5, plan.search.trial, "trials/1"), (0.5, plan.run, "run")):
        own = dataclasses.replace(mechanism, clip_norm=norm)
        kept.enter([account.Item(kind="run", name=f"{plan.folder}/{name}", mechanism=own, taken_by=name)])
    assert place.entries() == [("trial", True), ("trial", False), ("run", True), ("score", False)]
