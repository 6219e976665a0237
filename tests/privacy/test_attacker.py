"""The attacker's curve is never under the best test's, and is near it where the plans were made at one time."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from tests.small import mechanism
from vaultgemma.privacy import attacker, federation, page, report
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options.selection import Search

FALSE = np.concatenate([np.geomspace(1e-8, 0.01, 50), np.linspace(0.01, 0.999, 200)])
GAUSSIAN = mechanism(batch=1000, noise=2.0, steps=4)  # Four steps of this noise are a shift of 1.


def run(name="a", plan=GAUSSIAN, **more):
    return Spending(**{"run_id": name, "mechanism": plan, "draws": plan.steps, "data_id": name} | more)


def curve_of(lineage):
    found = federation.report_of(lineage) if lineage.side_by_side else report.of_lineage(lineage)
    return attacker.of_lineage(lineage, found.planned_epsilon, found.delta), found


def heights(curve):
    return np.array([curve.at(false) for false in FALSE])


def gaussian(shift):
    return stats.norm.sf(stats.norm.isf(FALSE) - shift)


@pytest.mark.parametrize("draws", [4, 1])
def test_the_curve_is_just_over_the_best_test_of_the_whole_plan(draws):
    """A run that was stopped early may have been stopped for what it showed."""
    excess = heights(curve_of(Lineage(runs=(run(draws=draws),)))[0]) - gaussian(1)
    assert excess.min() >= 0 and excess.max() < 0.01


def test_the_curve_covers_a_sampled_step_whichever_way_the_test_goes():
    ours = heights(curve_of(Lineage(runs=(run(plan=mechanism(batch=300, noise=0.5, steps=1)),)))[0])
    cuts = np.linspace(-6, 9, 4000)
    without, within = stats.norm.sf(cuts), 0.7 * stats.norm.sf(cuts) + 0.3 * stats.norm.sf(cuts - 2)
    assert np.all(ours >= np.interp(FALSE, without[::-1], within[::-1]))
    assert np.all(ours >= np.interp(FALSE, 1 - within, 1 - without))


def test_silos_that_were_planned_together_compose_at_every_delta():
    silos = [run(name, silo=name) for name in "ab"]
    excess = heights(curve_of(federation.joined(Lineage(), silos, [("a", "b")]))[0]) - gaussian(2**0.5)
    assert excess.min() >= 0 and excess.max() < 0.01


def test_the_curve_counts_the_search_that_chose_the_settings():
    search = Search(keys=("optimizer.learning_rate",), trial=GAUSSIAN, trial_ids=("trial",))
    excess = heights(curve_of(Lineage(runs=(run(search=search),)))[0]) - gaussian(2**0.5)
    assert excess.min() >= 0 and excess.max() < 0.01


def test_runs_that_were_chosen_in_turn_have_only_their_claim():
    curve, found = curve_of(Lineage(runs=(run("a"), run("b"))))
    assert curve.pairs == ((found.planned_epsilon, found.delta),)


def test_the_curve_pays_for_the_padded_count():
    padded = dataclasses.replace(GAUSSIAN, paddings=(Padding("p", 0.1, 1e-12),))
    # The best test of the Gaussian together with a count whose loss is +0.1 or -0.1.
    cuts, likelier = np.linspace(-6, 7, 4000), 1 / (1 + np.exp(-0.1))
    false = (1 - likelier) * stats.norm.sf(cuts - 0.1) + likelier * stats.norm.sf(cuts + 0.1)
    true = likelier * stats.norm.sf(cuts - 1.1) + (1 - likelier) * stats.norm.sf(cuts - 0.9)
    assert np.all(heights(curve_of(Lineage(runs=(run(plan=padded),)))[0]) >= np.interp(FALSE, false[::-1], true[::-1]))


@pytest.mark.parametrize("pairs", [[(1, 1e-5)], [(0, 0.1)], [(4, 1e-5), (1, 0.02), (0, 0.3)], [(900, 1e-5)], []])
def test_the_line_that_is_drawn_and_the_table_never_pass_under_the_curve(pairs):
    curve = attacker.Curve(tuple(pairs))
    x, y = np.array([point.split(",") for point in page.outline(curve).split()], float).T
    excess = np.interp(FALSE, x / 300, 1 - y / 300) - heights(curve)
    assert excess.min() >= -1e-12 and excess.max() < 0.02
    assert 0 <= int(page.per_thousand(curve, 10).replace(",", "")) - 1000 * curve.at(0.01) < 1
