"""privacy.bands=auto: the choice against slow, obvious calculations, and the calculator."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from scipy import linalg

from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, band_choice, calibration
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.settings import PrivacyConfig

AUTO = PrivacyConfig(batch_size=512, steps=200, epsilon=2, delta=1e-5, bands="auto")


def by_matrices(strategy, edges):
    """The norm of the noise in the weights, where the history begins anew at each edge."""
    steps = edges[-1]
    fading = np.tril(linalg.toeplitz(np.exp(-np.arange(steps) / (30 * math.sqrt(steps)))))
    whole = np.tril(linalg.toeplitz(np.pad(strategy, (0, steps - len(strategy)))))
    stretches = [whole[: end - start, : end - start] for start, end in itertools.pairwise(edges)]
    return np.linalg.norm(fading @ np.linalg.inv(linalg.block_diag(*stretches)))


@pytest.mark.parametrize("edges", [(0, 300), (0, 150, 300), (0, 100, 200, 300)])
def test_the_noise_that_is_left_is_that_of_the_whole_matrices(edges):
    strategy = bands.strategy(6, 0.6)
    expected = by_matrices(strategy, edges) / by_matrices((1.0,), (0, 300))
    assert band_choice.noise_left(strategy, 300, len(edges) - 2) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("units", [1500, 20_000])
def test_no_other_bands_leave_much_less_noise_and_the_budget_is_kept(units):
    chosen = calibration.plan(AUTO, units)
    assert 1.9 < accounting.epsilon(chosen) <= 2
    left = chosen.phases[0].noise_multiplier * band_choice.noise_left(chosen.strategy, 200)
    for count in (1, 4, 16, 64):
        other = calibration.plan(dataclasses.replace(AUTO, bands=count), units)
        assert left < 1.02 * other.phases[0].noise_multiplier * band_choice.noise_left(other.strategy, 200)


def test_the_bands_keep_within_the_memory_the_steps_and_the_data():
    assert calibration.plan(AUTO, 100_000).bands > 5 == calibration.plan(AUTO, 100_000, most_bands=5).bands
    assert calibration.plan(dataclasses.replace(AUTO, steps=3), 100_000).bands <= 3
    assert calibration.plan(AUTO, 600).strategy == (1.0,)
    assert calibration.plan(dataclasses.replace(AUTO, enabled=False), 100_000).strategy == (1.0,)


def test_a_fixed_noise_is_refused():
    with pytest.raises(InputError, match=r"privacy\.noise_multiplier=null"):
        dataclasses.replace(AUTO, noise_multiplier=1.0)


def test_the_calculator_makes_a_runs_choice(call, ask):
    line = "epsilon --dataset-size 20000 --batch-size 512 --steps 200 --delta 1e-5"
    answer, run = ask(f"{line} --epsilon 2 --bands auto"), calibration.plan(AUTO, 20_000)
    assert (answer["bands"], answer["noise_multiplier"]) == (run.bands, run.phases[0].noise_multiplier)
    assert 0 < answer["resume_cost"] < band_choice.resume_cost(run, 10)
    for bad, fix in (("--noise-multiplier 1 --bands auto", "Give --epsilon"), ("--epsilon 2 --bands x", "or auto")):
        status, _, errors = call(f"{line} {bad}")
        assert status == 2 and fix in errors
