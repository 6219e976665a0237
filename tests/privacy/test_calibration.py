import pytest

from tests.small import mechanism
from vaultgemma import config
from vaultgemma.errors import InputError
from vaultgemma.privacy import accounting, calibration
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.train.settings import RunConfig


def plan(**settings):
    return calibration.plan(PrivacyConfig(**{"batch_size": 100, "steps": 100, "delta": 1e-5} | settings), 1000)


@pytest.mark.parametrize("target", [0.5, 2, 8])
@pytest.mark.parametrize("batch", [10, 100, 500])
def test_calibration_never_overspends_and_takes_the_smallest_cap(target, batch):
    planned = plan(epsilon=target, batch_size=batch)
    assert 0.98 * target <= accounting.epsilon(planned) <= target
    noise, cap = planned.phases[0].noise_multiplier, planned.max_batch_size
    assert 0.989 * target <= accounting.epsilon(mechanism(batch=batch, noise=noise)) <= 0.99 * target
    assert accounting.epsilon(mechanism(batch=batch, noise=noise, cap=cap - 1)) > target


def test_a_given_cap_is_kept_and_paid_for():
    planned = plan(epsilon=2, max_batch_size=105)
    assert planned.max_batch_size == 105
    assert 1.96 <= accounting.epsilon(planned) <= 2


def test_a_given_noise_gets_a_cap_that_costs_one_percent_at_most():
    uncapped = accounting.epsilon(mechanism(batch=100, noise=1.5))
    assert uncapped <= accounting.epsilon(plan(noise_multiplier=1.5)) <= uncapped / 0.99


@pytest.mark.parametrize("noise", [0, 0.8])
def test_noise_that_misses_the_stated_epsilon_is_refused(noise):
    with pytest.raises(InputError, match=r"over privacy\.epsilon"):
        plan(epsilon=2, noise_multiplier=noise)


def test_privacy_is_never_off_by_omission():
    with pytest.raises(InputError, match="Neither"):
        plan()


def test_full_batches_need_no_truncation():
    assert plan(epsilon=2, batch_size=1000).max_batch_size == 1000


def test_the_shipped_1b_recipe_keeps_its_epsilon():
    privacy = config.load(RunConfig, "vaultgemma_1b").privacy
    assert 1.99 < accounting.epsilon(calibration.plan(privacy, privacy.dataset_size)) <= 2
