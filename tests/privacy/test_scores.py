"""A private score spends no more than its mechanism, and its interval holds the truth as often as it says."""

import numpy as np
import pytest

from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.options import scores
from vaultgemma.privacy.secret import Secret

NOISE, MAX_LOSS = 4.0, 12.0
PHASE = Phase(batch_size=1000, max_batch_size=1000, noise_multiplier=NOISE, steps=1)
MECHANISM = Mechanism(unit="user", dataset_size=1000, clip_norm=1.0, delta=1e-5, phases=(PHASE,))


def budget(seed=0, share=1.0):
    return scores.Budget(MECHANISM, share, Secret.from_debug_seed(seed))


def losses_of(units, models=1):
    return np.random.default_rng(0).lognormal(1, 0.2, (models, units))


class Recorded(scores.Budget):
    """Keeps each exact sum and its deviation. Given another's answers it returns those, as for a neighbour."""

    def __init__(self, share, answers=None):
        super().__init__(MECHANISM, share, Secret.from_debug_seed(0))
        self.sums, self.answers, self._given = [], [], answers

    def noisy(self, sums, share):
        noisy, deviation = super().noisy(sums, share)
        self.sums.append(sums / deviation)
        self.answers.append(self._given[len(self.answers)] if self._given else noisy)
        return self.answers[-1], deviation


@pytest.mark.parametrize("share", [1, 0.2])
@pytest.mark.parametrize("unit", [[0.0], [1e30], [np.nan], [-np.inf], [3.0], [0, 1e9, np.nan], [np.nan] * 3])
def test_one_unit_moves_all_the_sums_together_by_no_more_than_the_mechanism_allows(unit, share):
    others = losses_of(2000, len(unit))
    found = scores.estimates(np.column_stack([others, unit]), MAX_LOSS, real := Recorded(share))
    blanked = Recorded(share, real.answers)
    assert scores.estimates(others, MAX_LOSS, blanked) == found
    moved = np.linalg.norm(np.concatenate(real.sums) - np.concatenate(blanked.sums)) * NOISE / np.sqrt(share)
    assert moved <= 1 + 1e-9
    assert moved == pytest.approx(1) or unit == [3.0] or len(unit) > 1


def test_the_noise_is_fresh_for_every_value_and_of_the_stated_size():
    spent = budget(share=0.25)
    (first, deviation), (second, _) = (spent.noisy(np.zeros(3000), 0.25) for _ in range(2))
    assert deviation == 4 * NOISE
    assert first.std() == pytest.approx(deviation, rel=0.04)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    assert abs(np.corrcoef(first[16:], first[:-16])[0, 1]) < 0.06
    assert not (first * 32 % 1).any()
    with pytest.raises(ValueError, match="more than its budget"):
        spent.noisy(np.zeros(1), 0.6)


@pytest.mark.parametrize("units", [40, 300, 5000])
def test_the_interval_covers_95_in_100(units):
    losses = losses_of(units)
    found = [scores.estimates(losses, MAX_LOSS, budget(seed))[0] for seed in range(600)]
    for means in ([losses.clip(*each.clipped_to).mean() for each in found], [losses.mean()] * len(found)):
        covered = np.mean(
            [each.interval[0] <= mean <= each.interval[1] for each, mean in zip(found, means, strict=True)]
        )
        assert 0.925 <= covered <= 0.985


def test_finding_the_range_narrows_the_interval():
    (found,) = scores.estimates(losses_of(500), MAX_LOSS, budget())
    with_all_on_the_sum = 2 * 1.96 * NOISE * MAX_LOSS / 2 / 500
    assert found.interval[1] - found.interval[0] < 0.7 * with_all_on_the_sum


def test_votes_tell_apart_models_whose_intervals_overlap_and_a_diverged_one_loses():
    losses = losses_of(200) + np.array([[0.02], [0], [np.nan]]) + np.random.default_rng(1).normal(0, 0.02, (3, 200))
    for seed in range(20):
        worse, best, diverged = scores.estimates(losses, MAX_LOSS, budget(seed))
        assert best.votes > worse.votes > diverged.votes
        assert diverged.loss > best.loss


def test_a_folder_of_blanks_has_a_score_like_any_other():
    (found,) = scores.estimates(np.zeros((1, 0)), MAX_LOSS, budget())
    assert found.interval == (0, MAX_LOSS)
