"""Milestones, going back to one, and ending early."""

import json

import pytest

from tests.running import before_draw, crash, damage, flip_bit, snapshot
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import InputError
from vaultgemma.privacy.secret import Secret
from vaultgemma.storage import digests
from vaultgemma.train import loop
from vaultgemma.train.optimizer import OptimizerConfig, learning_rate
from vaultgemma.train.preflight import Options

EVERY_STEP = ("train.checkpoint_every=1", "data.heldout=null")


def steps_saved(run):
    return sorted(record["step"] for record in run.folder.records().values())


def test_milestones_stay_for_good_and_serve_as_models(run, ask, tmp_path):
    settings = ("train.checkpoint_every=3", "train.keep_checkpoints=1", "data.heldout=null")
    second = run.train(*settings, "train.keep_every=2", "train.stop_after=2")
    run.train(*settings, "train.keep_every=2", "train.stop_after=5")
    run.train(*settings)
    assert steps_saved(run) == [2, 4, 6]
    assert ask(f"export {run.path}@2 --out model")["step"] == 2
    assert "weights of step 2, and the run was charged for 6." in (tmp_path / "model/README.md").read_text()
    with pytest.raises(InputError, match="'latest' is not a step"):
        runs.read_report(f"{run.path}@latest")
    later = run.beside("later").train(f"train.init_from={run.path}@2", "train.stop_after=0")
    assert later.weights_digest == second.weights_digest
    assert later.epsilon == pytest.approx(run.report()["epsilon"], abs=1e-5)  # That of all six steps.


def test_a_start_that_is_past_its_stop_says_how_to_go_on(run, call, caplog):
    caplog.set_level("INFO", logger="vaultgemma")
    run.train("train.stop_after=2")
    assert "No step is made" not in caplog.text
    status, output, errors = call("train", run.path / "config.yaml", "train.stop_after=1")
    assert status == 0 and "train.stop_after=1 names a step" in errors + caplog.text
    assert "raise train.stop_after or leave it out" in " ".join(output.split())


def test_going_back_refunds_nothing_deletes_nothing_and_happens_once(run, monkeypatch, caplog):
    caplog.set_level("INFO", logger="vaultgemma")
    first = run.train(*EVERY_STEP, "train.stop_after=1")
    third = run.train(*EVERY_STEP, "train.stop_after=3")
    back = run.train(*EVERY_STEP, "train.resume_from=1", "train.stop_after=1")
    assert (back.weights_digest, back.steps_charged, back.epsilon) == (first.weights_digest, 3, third.epsilon)
    assert "3 of the 6 are left, so the run can reach step 4" in caplog.text
    assert runs.load_model(run.path).step == 1

    draws, noise_key = [], Secret.noise_key
    monkeypatch.setattr(Secret, "noise_key", lambda secret, draw: draws.append(draw) or noise_key(secret, draw))
    again = (*EVERY_STEP, "train.resume_from=1", "train.keep_checkpoints=1")
    assert run.train(*again, "train.stop_after=2").step == 2
    assert [run.train(*again).step for _ in range(2)] == [4, 4]
    assert draws == [3, 4, 5] and run.saved() == [6]
    assert runs.load_model(f"{run.path}@00000002").step == 2
    assert digests.sha256(runs.load_model(f"{run.path}@3").weights) == third.weights_digest


def test_going_back_can_be_undone_and_a_changed_command_is_not_taken_for_a_restart(run):
    second = run.train(*EVERY_STEP, "train.stop_after=2")
    run.train(*EVERY_STEP, "train.resume_from=0", "train.stop_after=1")
    with pytest.raises(InputError, match=r"go on from step 1, leave out train.resume_from.* train.stop_after=1"):
        run.train(*EVERY_STEP, "train.resume_from=0", "optimizer.learning_rate=0.5")
    assert run.train(*EVERY_STEP, "train.resume_from=2", "train.stop_after=2").weights_digest == second.weights_digest
    assert (steps_saved(run), run.charged()) == ([0, 1, 2], 3)
    assert (run.folder.at("1"), run.folder.rollbacks().set_aside) == (run.folder.checkpoint(1), ("00000003",))


def test_with_no_checkpoint_since_going_back_a_changed_command_can_mean_only_one_thing(run, monkeypatch):
    run.train("train.stop_after=2")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 3, crash)
        run.train("train.resume_from=0", "train.log_every=1")
    result = run.train("train.resume_from=0", "train.stop_after=0", "optimizer.learning_rate=0.5")
    assert (result.step, result.steps_charged) == (0, 3)


def test_a_kill_just_after_going_back_does_not_repeat_it(run, monkeypatch):
    run.train("train.stop_after=4")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        patch.setattr(RunFolder, "write_report", crash)
        run.train("train.resume_from=2")
    assert run.train("train.resume_from=2").step == 4 and len(run.folder.rollbacks().made) == 1


def test_a_step_that_cannot_be_gone_back_to_is_refused_and_changes_nothing(run):
    with pytest.raises(InputError, match=r"holds no checkpoint.*train.init_from=RUN@STEP"):
        run.train("train.resume_from=2")
    assert not run.path.exists()
    run.train("train.stop_after=4")
    damage(run.folder.checkpoint(2))
    before = snapshot(run.path)
    refusals = {
        "train.resume_from=3": "no checkpoint of step 3. Name one of its steps: 0, 2, 4",
        "train.resume_from=2": "00000002 is damaged",
        "optimizer.cool_down_from=3": "is at step 4 already",
        "optimizer.cool_down_from=6": "budget ends at step 6",
        "optimizer.cool_down_steps=2": "without optimizer.cool_down_from",
    }
    for setting, message in refusals.items():
        with pytest.raises(InputError, match=message):
            run.train(setting)
    with pytest.raises(InputError, match="only to the command `train`"):
        loop.opened(run.config("train.resume_from=0"), Options()).__enter__()
    assert snapshot(run.path) == before
    run.train()
    with pytest.raises(InputError, match="budget is spent"):
        run.train("train.resume_from=4")


@pytest.mark.slow
def test_bands_keep_their_cycle_when_a_run_goes_back(run, monkeypatch):
    from vaultgemma.privacy.options.bands import Banded

    run.train("privacy.bands=3", "train.stop_after=4")
    groups, places = {}, Banded.places

    def noting(scheme, secret, draw):
        groups[draw] = set((found := places(scheme, secret, draw)) % 3)
        return found

    monkeypatch.setattr(Banded, "places", noting)
    assert run.train("privacy.bands=3", "train.resume_from=2").step == 4
    assert groups == {4: {1}, 5: {2}}


def test_the_rate_cools_to_zero_by_its_own_end_or_the_budgets():
    def rates(first_draw, steps, **settings):
        config = OptimizerConfig(learning_rate=1, decay="none", cool_down_from=20, **settings)
        return [float(learning_rate(config, step, step + first_draw, 100)) for step in steps]

    assert rates(0, range(19, 24)) == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert rates(0, [25], cool_down_steps=10) == pytest.approx([0.5])
    assert rates(78, [20, 21]) == pytest.approx([1, 0.5])


def test_a_resume_can_cool_down_and_the_history_of_the_settings_says_so(run, monkeypatch):
    run.train("train.stop_after=2")
    cooling = ("optimizer.cool_down_from=3", "optimizer.cool_down_steps=2", "train.log_every=1")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        before_draw(patch, 4, crash)
        run.train(*cooling)
    result = run.train(*cooling)
    assert (result.step, result.steps_charged, result.finished) == (5, 5, True)
    scheduled = float(learning_rate(run.config().optimizer, 4, 4, 6))
    assert run.metrics()[-1]["learning_rate"] == pytest.approx(scheduled / 2)

    with pytest.raises(InputError, match=r"optimizer.learning_rate changed.* leave out optimizer.cool_down_from"):
        run.train(*cooling, "optimizer.learning_rate=0.5")

    first, second = map(json.loads, run.folder.settings.read_text().splitlines())
    assert (first["step"], first["settings"]["optimizer.learning_rate"]) == (0, 0.02)
    changes = {"optimizer.cool_down_from": 3, "optimizer.cool_down_steps": 2, "train.log_every": 1}
    assert run.train("train.keep_checkpoints=1", "data.heldout=null").step == 6 and run.saved() == [5, 6]
    assert second == {"step": 2, "steps_charged": 2, "settings": changes | {"train.stop_after": None}}


def test_a_milestone_whose_record_is_damaged_is_not_deleted(run):
    settings = (*EVERY_STEP, "train.keep_checkpoints=1", "train.keep_every=2")
    run.train(*settings, "train.stop_after=3")
    flip_bit(run.folder.checkpoint(2) / "checkpoint.json")
    run.train(*settings, "train.stop_after=4")
    assert run.saved() == [2, 4]
