"""A dry run shows a silo its ε and its noise alone, federated and pooled, and spends nothing."""

import math

import pytest

from tests.federated.tiny import NAMES, STEPS, Tiny
from tests.running import snapshot
from vaultgemma import runs
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated import local, outlook
from vaultgemma.jobs import account
from vaultgemma.privacy import calibration
from vaultgemma.privacy.settings import PrivacyConfig

FIGURES = ("planned_epsilon", "planned_epsilon_if_honest", "honesty_assumed")
SHARING = (
    "federation.honest_silos=3",
    "federation.secure_aggregation=true",
    "federation.optimizer=sgd",
    "optimizer.momentum=0",
    "debug.seed=null",
    *(f"silos.{name}.silo.local_steps=1" for name in NAMES),
)


def test_a_federation_shows_the_noise_of_its_weighted_mean_and_writes_nothing(tiny):
    before = snapshot(tiny.data), snapshot(tiny.folder)
    found = local.dry_run(tiny.local())
    assert (snapshot(tiny.data), snapshot(tiny.folder)) == before and not (tiny.folder / "local").exists()

    sizes = {name: Sequences(tiny.data / name).units for name in NAMES}
    alone = {name: 2 / 16 / math.sqrt(3 * STEPS[name]) for name in NAMES}
    federated = math.hypot(*(sizes[name] / sum(sizes.values()) * alone[name] for name in NAMES))
    for name, silo in found.silos.items():
        assert (silo.noise.alone, silo.noise.federated) == pytest.approx((alone[name], federated))
    assert found.pooled_epsilon == min(silo.planned_epsilon for silo in found.silos.values())
    same_compute = PrivacyConfig(batch_size=28, steps=12, epsilon=found.pooled_epsilon, delta=1e-4)
    (pooled,) = calibration.plan(same_compute, sum(sizes.values())).phases
    assert found.silos["a"].noise.pooled == pytest.approx(pooled.noise_multiplier / 28 / math.sqrt(12))
    assert "NOT PRIVATE" in str(found) and "seed" in str(found)


def test_a_deployed_silo_sees_what_others_of_its_size_or_of_given_sizes_would_bring(tiny, ask):
    units = Sequences(tiny.data / "c").units
    equal = outlook.of_silo(tiny.silo("c")).silos["c"]
    assert equal.noise.federated == pytest.approx(equal.noise.alone / 3) and equal.share == pytest.approx(1 / 9)
    assert equal.noise.pooled == pytest.approx(equal.noise.alone / 9, rel=0.1)
    noise = ask("silo", tiny.silo_paths["c"], "--dry-run", "--others", f"{units},{units}")["silos"]["c"]["noise"]
    assert noise["federated"] == pytest.approx(noise["alone"] / math.sqrt(3)) and not (tiny.folder / "c").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--others 5", "Add --dry-run"),
        ("--dry-run --others 12,000", "plain digits"),
        ("--dry-run --others 0", "at least 1"),
        ("--dry-run --group staff", "opens no socket"),
    ],
)
def test_flags_that_would_go_unused_are_refused(tiny, call, flags, words):
    status, _, errors = call("silo", tiny.silo_paths["a"], *flags.split())
    assert status == 2 and words in " ".join(errors.split())


@pytest.mark.slow
def test_shared_noise_has_the_same_two_figures_before_and_after_and_in_every_place(tmp_path):
    tiny = Tiny(tmp_path / "own")  # Its accounts hold nothing else.
    planned = local.dry_run(tiny.local(*SHARING))
    noise = planned.silos["a"].noise
    assert noise.federated == pytest.approx(noise.alone / 3) and not (tiny.folder / "local").exists()

    result = tiny.federate(*SHARING, "federation.stop_after=2")
    model, card = runs.read_report(result.model), (tiny.folder / "local/model/README.md").read_text(encoding="utf-8")
    begun = local.dry_run(tiny.local(*SHARING))
    for name, entry in zip(NAMES, model["silos"], strict=True):
        own = runs.read_report(tiny.folder / "local/silos" / name)
        places = entry, own, result.silos[name], vars(begun.silos[name]), vars(account.read(tiny.data / name))
        for place in places:
            assert [place[key] for key in FIGURES] == [getattr(planned.silos[name], key) for key in FIGURES]
        assert 0 < entry["epsilon_if_honest"] == own["epsilon_if_honest"] < own["planned_epsilon_if_honest"]
        assert own["epsilon_if_honest"] < own["epsilon"] and begun.silos[name].steps_charged == 2
    assert result.epsilon_if_honest == model["epsilon_if_honest"] > entry["epsilon_if_honest"]
    assert result.honesty_assumed in str(result) and "all 3 silos are honest" in card
    assert planned.notes == begun.notes

    account.change(tiny.data / "a", budget=1.2 * planned.silos["a"].planned_epsilon)
    with pytest.raises(InputError, match=r"In silos\.a: .* trusts nobody"):
        local.dry_run(tiny.local(*SHARING, f"run.dir={tmp_path}/second"))
