"""From a budget to a config."""

import dataclasses
import json

import pytest
from typer.testing import CliRunner

from tests.scaling import synthetic
from vaultgemma import config
from vaultgemma.cli import main as cli
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.privacy import accounting, calibration
from vaultgemma.scaling import fitting, planning, recipes, search
from vaultgemma.scaling.law import Law
from vaultgemma.scaling.planning import Budget
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.train.settings import RunConfig

BUDGET = Budget(epsilon=2, delta=1e-5, dataset_size=100_000, flops=3e12)


def true_loss(run):
    return synthetic.true_loss(run.parameters, run.steps, run.noise_multiplier / run.batch_size)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    return planning.plan(synthetic.law(), BUDGET, out=tmp_path_factory.mktemp("plan") / "planned.yaml")


def test_the_config_keeps_the_budget_and_gets_the_planned_noise(planned):
    written = config.load(RunConfig, planned.path)
    mechanism = calibration.plan(written.privacy, BUDGET.dataset_size)
    assert accounting.epsilon(mechanism) == planned.epsilon <= 2 and mechanism.delta == 1e-5
    assert mechanism.phases[0].noise_multiplier == planned.noise_multiplier
    tokens = written.privacy.steps * written.privacy.batch_size * written.model.sequence_length
    operations = tokens * decoder.operations_per_token(written.model.resolved())
    assert 0.95 * BUDGET.flops < operations == planned.flops <= BUDGET.flops
    assert written.optimizer.learning_rate == planned.learning_rate and not written.debug.not_private()
    assert planned.interval[0] <= planned.predicted_loss <= planned.interval[1]
    assert planned.predicted_loss == pytest.approx(true_loss(planned), rel=0.005)


@pytest.mark.parametrize(("width", "batch"), [(2, 1), (1, 3), (1, 1 / 3)])
def test_by_the_true_law_other_runs_of_equal_compute_are_worse(planned, width, batch):
    fixed = search.Fixed(width * planned.width, round(batch * planned.batch_size))
    other, mechanism = search.best(synthetic.law(), BUDGET, fixed)
    noise = mechanism.phases[0].noise_multiplier
    assert other.flops == pytest.approx(planned.flops, rel=0.03)
    assert synthetic.true_loss(other.size, other.steps, noise / other.batch_size) > true_loss(planned)


def test_more_of_anything_buys_a_lower_loss(planned):
    assert set(planned.more) == {"data", "compute", "epsilon"}
    assert all(true_loss(run) < true_loss(planned) for run in planned.more.values())
    assert not planned.extrapolates_far and "EXTRAPOLATES" not in planning.in_words(planned)


def test_the_best_recipe_is_chosen_and_written_with_its_own_rate(planned, tmp_path):
    law = synthetic.law()
    worse = synthetic.recipe("worse", "model.heads=1 model.layers=1", noise=3)
    banded = synthetic.recipe("banded", "privacy.bands=auto optimizer.momentum=0.7", rate=2)
    law = dataclasses.replace(
        law, recipes=(*law.recipes, *(fitting.place_recipe(law, each) for each in (worse, banded)))
    )
    best = planning.plan(law, BUDGET, out=tmp_path / "planned.yaml")
    losses = {name: run.predicted_loss for name, run in best.recipes.items()}
    assert best.predicted_loss == losses["banded"] < losses["base"] < losses["worse"]
    assert best.batch_size < planned.batch_size and "recipe worse" in planning.in_words(best)

    written = config.load(RunConfig, best.path)
    mechanism = calibration.plan(written.privacy, BUDGET.dataset_size)
    assert (written.privacy.bands, written.optimizer.momentum) == ("auto", 0.7) and mechanism.bands == best.bands > 1
    place = best.parameters, best.steps, recipes.ratio_of(mechanism, 1)
    assert written.optimizer.learning_rate == pytest.approx(2 * synthetic.true_rate(*place), rel=0.05)
    shallow = search.best(law, BUDGET, search.Fixed(128, recipe="worse"))[0]
    assert (shallow.model.layers, shallow.model.heads, shallow.size) == (1, 2, synthetic.SIZES[-1])


def test_the_shipped_law_brackets_every_rate_and_plans_with_its_best_recipe():
    law = Law.load("speeches")
    assert all(cell.is_bracketed for cell in fitting.best_cells(law.observations)[1].values())
    assert law.ranges["parameters"][1] > 1_850_000 and not any("bracketed" in warning for warning in law.warnings)
    (asked,) = config.load(SweepConfig, "speeches_law").recipes.values()
    choice, _ = search.best(law, BUDGET, search.Fixed(width=64, batch_size=512))
    assert choice.recipe.settings == asked.settings
    assert choice.model == config.load(RunConfig, "from_scratch").model.resolved()


def test_the_command_says_loudly_that_a_pod_is_far_from_the_shipped_law():
    budget = "--dataset-size 100000 --epsilon 2 --delta 1e-5 --chips 8 --hours 2"
    done = CliRunner().invoke(cli.app, f"plan {budget} --width 1024 --batch-size 4096 --steps 50 --json")
    result = json.loads(done.stdout)
    assert result["budget"]["flops"] == pytest.approx(8 * 2 * 3600 * 918e12 * 0.4)
    assert (result["width"], result["steps"], result["extrapolates_far"]) == (1024, 50, True)
    assert "EXTRAPOLATES FAR" in result["warnings"][0] and "FAR OUTSIDE" in result["config"]
    assert "State of the Union" in result["law"]


@pytest.mark.parametrize(
    ("budget", "fixed", "message"),
    [
        ({"flops": 1e3}, {}, "the smallest run needs"),
        ({"flops": float("nan")}, {}, "compute"),
        ({"epsilon": 0}, {}, "epsilon"),
        ({}, {"width": 20}, "multiple of 16"),
        ({}, {"batch_size": 100_001}, "at most 100,000"),
        ({}, {"steps": 0}, "steps"),
        ({}, {"recipe": "other"}, "Choose from: base"),
        ({}, {"out": __file__}, "exists"),
    ],
)
def test_bad_input_is_refused(budget, fixed, message):
    with pytest.raises(InputError, match=message):
        planning.plan(synthetic.law(), dataclasses.replace(BUDGET, **budget), **fixed)


@pytest.mark.parametrize("given", [{}, {"chips": 8}, {"flops": 1e15, "hours": 1}])
def test_compute_is_given_in_exactly_one_way(given):
    with pytest.raises(InputError, match="either as `flops`"):
        planning.compute(**given)
