"""Each silo's batch, steps and weight, from public numbers."""

import pytest

from tests.federated.tiny import NAMES, ROUNDS, STEPS
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated import recipe, trainer

BY_BATCH = ("privacy.batch_size=null", "privacy.max_batch_size=null")


def test_silos_with_equal_epochs_sample_at_one_rate_for_each_round(tiny):
    for name in NAMES:
        run, steps = trainer.planned(tiny.silo(name, *BY_BATCH, "silo.epochs=0.5"), None)
        assert (steps, run.privacy.steps) == (STEPS[name], ROUNDS * STEPS[name])
        assert run.privacy.batch_size == round(0.5 * Sequences(tiny.data / name).units / run.privacy.steps)


@pytest.mark.parametrize(("units", "steps"), [(10, 1), (480, 20), (500, 21), (4800, 200)])
def test_epochs_give_a_larger_silo_more_steps_of_the_same_batch(tiny, units, steps):
    settled = recipe.for_epochs(tiny.silo("a", "silo.local_steps=auto", "silo.epochs=2"), units)
    assert (settled.silo.local_steps, settled.privacy.batch_size) == (steps, 16)


def test_early_phases_count_among_the_epochs(tiny):
    phases = "privacy.early_batch_sizes=10", "privacy.early_steps=4", "silo.epochs=1"
    assert recipe.for_epochs(tiny.silo("c", *BY_BATCH, *phases), 1000).privacy.schedule() == [(10, 4), (120, 8)]
    assert recipe.for_epochs(tiny.silo("c", "silo.local_steps=auto", *phases), 1016).silo.local_steps == 22


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["silo.epochs=1"], "nothing left to set"),
        ([*BY_BATCH], "privacy.batch_size is not set"),
        ([*BY_BATCH, "silo.epochs=1", "silo.local_steps=auto"], "privacy.batch_size is not set"),
        (["silo.epochs=1", "silo.local_steps=auto", "silo.rounds=null", "privacy.steps=9"], "Set silo.rounds"),
        ([*BY_BATCH, "silo.epochs=0"], "silo.epochs"),
        ([*BY_BATCH, "silo.epochs=4"], "more than 3 steps can read"),
        ([*BY_BATCH, "silo.epochs=1", "privacy.early_batch_sizes=50", "privacy.early_steps=2"], "use up all"),
    ],
)
def test_epochs_that_cannot_be_used_are_refused(tiny, overrides, words):
    with pytest.raises(InputError, match=words):
        recipe.for_epochs(tiny.silo("a", *overrides), 100)


@pytest.mark.slow
def test_a_federation_keeps_the_batches_of_its_epochs_when_its_rounds_change(tiny):
    by_epochs = "privacy.batch_size=null", "silo.epochs=0.1"
    tiny.federate(*by_epochs, "federation.stop_after=1")
    result = tiny.federate(*by_epochs, "federation.rounds=2")
    assert {name: silo["steps"] for name, silo in result.silos.items()} == {name: 2 * STEPS[name] for name in NAMES}


def test_weights_follow_size_without_noise_and_leave_out_a_silo_that_is_all_noise():
    sizes = {"a": 100, "b": 300, "c": 600}
    by_size = pytest.approx({"a": 0.1, "b": 0.3, "c": 0.6})
    assert recipe.shares(sizes, dict.fromkeys(sizes, 0.0)) == by_size
    assert recipe.shares(sizes, {name: 1 / size for name, size in sizes.items()}) == by_size
    variances = {"a": 1e6, "b": 1, "c": 1}
    assert sum(share**2 * variances[name] for name, share in recipe.shares(sizes, variances).items()) < 0.6
