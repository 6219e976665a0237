"""A small real sweep, from its runs to a planned run that trains."""

import json
import math
import shutil
import threading

import jax
import pytest

from tests.running import before_draw, crash, prepare_text, snapshot
from vaultgemma import config, runs
from vaultgemma.data import public
from vaultgemma.errors import InputError
from vaultgemma.scaling import planning
from vaultgemma.scaling import sweep as sweeps
from vaultgemma.scaling.law import Law
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.scaling.sweep import sweep
from vaultgemma.scaling.trials import Outcome
from vaultgemma.storage import files
from vaultgemma.train import loop
from vaultgemma.train.settings import RunConfig

SMALL = (
    "model.layers=1 model.mlp_width=64 sweep.widths=16 sweep.ratios=0.1,0.5 sweep.learning_rates=0.02 "
    "sweep.steps=2,3,5 sweep.batch_size=8 sweep.label=null optimizer.warmup_steps=2"
).split()
RECIPE = (
    "recipes.quiet.settings=privacy.bands=2,optimizer.decay=linear recipes.quiet.epsilon=8 recipes.quiet.widths=16,16 "
    "recipes.quiet.batch_sizes=8,12 recipes.quiet.steps=4,3"
)


@pytest.fixture(scope="module")
def corpus(corpus, tmp_path_factory):
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("public") / "corpus")
    public.declare(folder / "train")
    return folder


def swept(corpus, out, *overrides, **options):
    places = [f"run.dir={out}", f"data.train={corpus}/train", f"data.heldout={corpus}/heldout"]
    return sweep(config.load(SweepConfig, "sweep", [*places, *SMALL, *overrides]), devices=jax.devices()[:1], **options)


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    return out, swept(corpus, out)


@pytest.fixture
def made(monkeypatch):
    """The configs of a sweep's runs, whose losses come from a formula. The best rate falls with the width."""
    configs = []

    def by_formula(settings, trial, *_):
        configs.append(settings)
        off = math.log(trial.learning_rate / (0.04 * (16 / settings.model.width) ** 3))
        ratio = trial.curve.ratio or 1 / settings.privacy.batch_size
        return Outcome({str(step): 3 + ratio + 1 / step + 0.1 * off**2 for step in trial.steps}, ratio)

    monkeypatch.setattr(sweeps, "_train", by_formula)
    monkeypatch.setattr(sweeps.fitting, "_REPLICATES", 2)
    monkeypatch.setattr(sweeps.fitting, "plot", lambda _: b"")
    return configs


def test_rates_are_searched_beyond_the_list_on_an_uneven_grid_and_for_a_recipe(corpus, tmp_path, made):
    grid = "sweep.widths=16,32 sweep.learning_rates=0.02,0.04 sweep.large_from=32 sweep.large_steps=1,2,3"
    grid += " sweep.large_batch_sizes=8,4"
    result = swept(corpus, tmp_path, *grid.split(), *RECIPE.split())
    assert not any("bracketed" in warning for warning in result.warnings) and result.runs == len(made)
    wide = [each for each in made if each.model.width == 32]
    first, second = [0.04, 0.08, 0.02, 0.01, 0.005, 0.0025], [0.005, 0.01, 0.0025]  # Each begins at the last best.
    assert [each.optimizer.learning_rate for each in wide] == first + second
    assert {(each.privacy.batch_size, each.privacy.steps) for each in wide} == {(8, 3), (4, 3)}
    assert {each.privacy.noise_multiplier for each in wide} == {0.8, 2.0}

    last, (_, quiet) = made[-1], Law.load(tmp_path).recipes
    assert (last.privacy.bands, last.privacy.epsilon, last.optimizer.decay) == (2, 8, "linear")
    assert quiet.name == "quiet" and len(quiet.observations) == 6
    assert swept(corpus, tmp_path, *grid.split(), *RECIPE.split()) == result and len(made) == result.runs
    swept(corpus, tmp_path, *grid.split(), *RECIPE.split(), "recipes.quiet.epsilon=4")
    assert len(made) == result.runs + 6


def test_a_sweep_of_format_1_goes_on_with_its_whole_grid_and_no_more(corpus, tmp_path, made):
    rates = "sweep.learning_rates=0.001,0.002,0.004,0.008"
    stop = threading.Event()
    stop.set()
    swept(corpus, tmp_path, rates, stop=stop)
    shared = files.read_sealed(tmp_path / "sweep.json", 2)["recipe"]
    assert "logit_cap" not in shared["model"]  # Or its digest would not be the one that earlier results carry.
    (tmp_path / "sweep.json").write_text(json.dumps(files.seal({"version": 1, "recipe": shared})))
    done = {"version": 1, "recipe": files.digest(shared), "losses": {"2": 9.0, "3": 8.0, "5": None}}
    files.write_sealed(tmp_path / "results" / "1x16-ratio0.1-rate0.001-steps5.json", done)
    result = swept(corpus, tmp_path, rates)
    assert (result.runs, len(made)) == (8, 7) and "Add a higher one" in result.warnings[0]


@pytest.mark.slow
def test_runs_have_the_ratios_noise_and_claim_no_privacy(whole, corpus):
    out, result = whole
    reports = [runs.read_report(path) for path in sorted((out / "runs").iterdir())]
    assert [report["mechanism"]["phases"][0]["noise_multiplier"] for report in reports] == [0.8, 4.0]
    assert not any(report["private"] for report in reports)
    assert "would spend privacy" in result.notice and "not bracketed" in result.warnings[0]

    before = snapshot(out / "runs")
    assert swept(corpus, out) == result
    for change in (
        "sweep.batch_size=9",
        "optimizer.momentum=0.5",
        f"data.train={corpus}/heldout data.heldout={corpus}/train",
    ):
        with pytest.raises(InputError, match=r"Resume with|other text"):
            swept(corpus, out, *change.split())
    assert snapshot(out / "runs") == before


@pytest.mark.slow
def test_shares_on_two_machines_with_a_stop_and_a_crash_give_the_same_law(whole, corpus, tmp_path, monkeypatch):
    first, second, stop = tmp_path / "first", tmp_path / "second", threading.Event()
    with monkeypatch.context() as patch:
        before_draw(patch, 3, stop.set)
        assert swept(corpus, first, share=(1, 2), stop=stop).runs_done == 0
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 4, crash)
        swept(corpus, second, share=(2, 2))
    for number, out in enumerate((first, second), 1):
        result = swept(corpus, out, share=(number, 2))
        assert (result.runs_done, result.runs, result.law) == (1, 2, None)

    (theirs,) = (second / "results").iterdir()
    theirs.rename(first / "results" / theirs.name)
    assert Law.load(swept(corpus, first).law).observations == Law.load(whole[0]).observations
    assert len(list((first / "runs").iterdir())) == 1


@pytest.mark.slow
def test_train_accepts_the_plan_and_spends_what_it_said(whole, corpus, tmp_path):
    units = json.loads((corpus / "train" / "manifest.json").read_text())["units"]
    budget = planning.Budget(epsilon=2, delta=1e-4, dataset_size=units, flops=2e7)
    planned = planning.plan(Law.load(whole[0]), budget, out=tmp_path / "plan.yaml")
    written = config.load(RunConfig, planned.path, [f"run.dir={tmp_path}/run", f"data.train={corpus}/train"])
    result = loop.train(written, devices=jax.devices()[:1])
    assert (result.private, result.epsilon, result.step) == (True, planned.epsilon, planned.steps)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.widths=16,24", "multiple of 16"),
        ("sweep.steps=5,3,2", "ascending"),
        ("sweep.ratios=0.1", "2 or more"),
        ("sweep.ratios=0,0.1", "sweep.ratios"),
        ("sweep.layers=1,2", "one value for each"),
        ("sweep.large_steps=1,2,3", "sweep.large_from goes with"),
        ("sweep.large_steps=1,2,3 sweep.large_from=32", "sweep.large_from is"),
        ("sweep.widths=16,32 sweep.large_from=32 sweep.large_batch_sizes=4", "one value for each"),
        (f"{RECIPE} recipes.quiet.settings=privacy.epsilon=9", "which a plan chooses"),
        (f"{RECIPE} recipes.quiet.settings=train.loss=os:system", "keys of model, privacy and optimizer"),
        (f"{RECIPE} recipes.quiet.settings=optimizer.momentun=0", "recipe quiet.*Did you mean momentum"),
        (f"{RECIPE} recipes.quiet.steps=4", "two or more shapes"),
        (f"{RECIPE} recipes.quiet.batch_sizes=8,5000", "Lower recipes.quiet.batch_sizes"),
        (RECIPE.replace("quiet", "base"), "another name"),
        ("sweep.batch_size=5000", "Lower sweep.batch_size"),
        ("data.heldout=null", "data.heldout is not set"),
        ("train.stop_after=1", "train.stop_after=null"),
        ("optimizer.cool_down_from=1", "only to the command `train`"),
    ],
)
def test_bad_settings_are_refused_before_any_run(corpus, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        swept(corpus, tmp_path, *override.split())
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_refused(corpus):
    with pytest.raises(InputError, match="not a sweep's"):
        swept(corpus, corpus)


def test_only_public_text_is_swept(corpus, tmp_path):
    prepare_text("Private text. " * 50, tmp_path / "private")
    with pytest.raises(InputError, match=r"data.train .* is not declared public"):
        swept(corpus, tmp_path / "out", f"data.train={tmp_path}/private")
    assert not (tmp_path / "out").exists()
