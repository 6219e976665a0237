"""The fit, against a known law, and the law's file."""

import dataclasses
import itertools
import json
import math

import numpy as np
import pytest

from tests.scaling import synthetic
from tests.scaling.synthetic import ORIGIN, SIZES, true_loss, true_rate
from vaultgemma.errors import InputError
from vaultgemma.scaling import fitting
from vaultgemma.scaling.law import Law, power_law
from vaultgemma.storage import files

# Between the sweep's points, and to twice its size and steps.
PLACES = list(itertools.product((30_000, 100_000, 2 * SIZES[-1]), (150, 1000, 3200), (2e-4, 1e-3, 4e-3)))


def test_the_best_rate_is_the_vertex_of_a_quadratic_in_its_logarithm():
    losses = {rate: 3 + 0.2 * math.log(rate / 0.013) ** 2 for rate in (0.001, 0.005, 0.02, 0.05)}
    assert fitting.best_rate(losses) == (pytest.approx(3), pytest.approx(0.013), True)
    assert fitting.best_rate({0.01: 4.0, 0.02: 3.9, 0.04: 3.8}) == (3.8, 0.04, False)
    assert fitting.best_rate({0.01: 4.0, 0.02: 3.9, 0.04: math.inf}) == (3.9, 0.02, True)
    assert fitting.best_rate({0.01: 4.0, 0.02: 3.9, 0.04: 500.0}).loss > 3.7


def test_a_power_law_is_recovered():
    steps = np.array([100, 200, 400, 800])
    assert power_law(steps, 3.2 + 9 * steps**-0.41) == pytest.approx((3.2, 9, 0.41), rel=0.02)


def test_a_known_law_is_recovered_between_and_beyond_its_points():
    law = synthetic.law()
    assert law.warnings == []
    for place in PLACES:
        assert law.loss(*place) == pytest.approx(true_loss(*place), rel=0.01)
        assert law.learning_rate(*place) == pytest.approx(true_rate(*place), rel=1e-6)


def test_with_noisy_runs_the_intervals_hold_the_truth_and_widen_beyond_the_sweep():
    law = synthetic.law(0.003)
    intervals = {place: law.interval(*place) for place in PLACES}
    assert np.mean([low <= true_loss(*place) <= high for place, (low, high) in intervals.items()]) >= 0.9
    assert all(high / low < 1.04 for low, high in intervals.values())
    assert np.ptp(law.interval(10**8, 10**5, 1e-3)) > 2 * np.ptp(intervals[100_000, 1000, 1e-3])


@pytest.mark.parametrize("size", [1000, 100_000, 10**9])
def test_the_loss_never_falls_with_more_noise_nor_rises_with_more_steps(size):
    law = synthetic.law(0.003)
    assert (np.diff([law.loss(size, 500, ratio) for ratio in np.geomspace(1e-9, 10, 60)]) >= 0).all()
    assert (np.diff([law.loss(size, steps, 1e-3) for steps in (10, 100, 1000, 10_000)]) <= 0).all()


@pytest.mark.parametrize(("rates", "fix"), [((0.0002, 0.0005, 0.001), "higher"), ((0.1, 0.2), "lower")])
def test_a_rate_that_is_not_bracketed_is_warned_of(rates, fix):
    warning, *_ = fitting.fit(synthetic.observe(rates=rates), ORIGIN).warnings
    assert "not bracketed in 80 of 80 cells" in warning and f"Add a {fix} one" in warning


def test_a_largest_size_that_stops_early_is_continued():
    seen = [each for each in synthetic.observe() if each.parameters < SIZES[-1] or each.steps <= 400]
    law = fitting.fit(seen, ORIGIN)
    assert (law.longest(SIZES[0]), law.longest(10**9)) == (1600, 400)
    assert law.warnings == [] and fitting.plot(law).startswith(b"\x89PNG")
    for place in PLACES:
        low, high = law.interval(*place)
        assert low <= law.loss(*place) == pytest.approx(true_loss(*place), rel=0.01) and high < 1.04 * low


def test_a_recipes_factors_are_recovered_and_stored(tmp_path):
    truth = synthetic.recipe("quiet", "optimizer.momentum=0.5", noise=0.4, steps=1.8, rate=2)
    found = fitting.place_recipe(synthetic.law(), truth)
    assert (found.noise_factor, found.steps_factor, found.rate_factor) == pytest.approx((0.4, 1.8, 2), rel=0.15)
    assert found.misfit < 0.005
    law = dataclasses.replace(synthetic.law(), recipes=(*synthetic.law().recipes, found))
    law.save(tmp_path / "law.json")
    assert Law.load(tmp_path).recipes == law.recipes


def test_a_cell_in_which_every_run_diverged_is_refused():
    seen = [each._replace(loss=None) if each.ratio > 0.005 else each for each in synthetic.observe()]
    with pytest.raises(InputError, match="Add a lower rate"):
        fitting.fit(seen, ORIGIN)


def test_a_saved_law_predicts_the_same_and_can_be_plotted(tmp_path):
    (law := synthetic.law(0.003)).save(tmp_path / "law.json")
    loaded = Law.load(tmp_path)
    assert loaded.origin == law.origin and loaded.observations == law.observations
    for predict in (Law.loss, Law.interval, Law.learning_rate):
        assert predict(loaded, *PLACES[-1]) == predict(law, *PLACES[-1])
    assert fitting.plot(loaded).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"batch_size": 64', '"batch_size": 65'),
        lambda text: json.dumps(files.seal({"version": 1})),
        lambda text: json.dumps(files.seal({"version": 1, "rate_law": []})),
        lambda text: "[]",
    ],
)
def test_a_file_that_is_no_law_is_refused(tmp_path, spoil):
    synthetic.law().save(path := tmp_path / "law.json")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(InputError, match="is not a scaling law"):
        Law.load(path)
