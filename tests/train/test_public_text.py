"""data.public: its steps come first, stop and resume, are named in the report, and never read protected text."""

import dataclasses
import json
import shutil
import signal
import threading

import numpy as np
import pytest

from tests import small
from tests.running import Run, damage, prepare_text, wait_for
from vaultgemma import config, runs
from vaultgemma.data import mixing, public, tokenizer
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.speeches import speeches
from vaultgemma.errors import DivergedError, InputError
from vaultgemma.evals.audit import AuditConfig
from vaultgemma.privacy import report, statement
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.scaling.settings import SweepConfig
from vaultgemma.train import preflight, public_steps
from vaultgemma.train.dry_run import dry_run

RECIPE = ("public.steps=12", "public.batch_size=12", "public.optimizer=adamw", "public.learning_rate=0.02")


def speech(number):
    return speeches().public[number].read_text(encoding="utf-8")


def examine(run, *overrides, steered=True):
    return preflight.examine(run.config(*overrides), preflight.Options(steered=steered))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public") / "speech"
    prepare_text(speech(1)[:4000], folder, public=True)
    return folder


@pytest.fixture(scope="module")
def first(text):
    return (f"data.public={text}", *RECIPE)


@pytest.fixture(scope="module")
def whole(corpus, first, tmp_path_factory, compiled_steps):
    run = Run(corpus, tmp_path_factory.mktemp("whole") / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(public_steps.memory, "fit_run", compiled_steps)
        run.begun = run.train(*first, "train.stop_after=0")
        run.result = run.train(*first, "train.stop_after=4", "train.keep_checkpoints=1")
    return run


def at_public_step(monkeypatch, number, action):
    batches = public_steps._batches

    def interrupted(part, steps, *rest):
        for step, batch in zip(steps, batches(part, steps, *rest), strict=True):
            if step == number:
                action()
            yield batch

    monkeypatch.setattr(public_steps, "_batches", interrupted)


def test_public_steps_come_first_cost_nothing_and_are_named(whole, text):
    assert whole.begun.epsilon == 0 and whole.begun.heldout_loss < np.log(259) - 1
    assert whole.result.private and whole.result.step == whole.result.steps_charged == 4
    assert 0 not in whole.saved() and whole.result.first_heldout_loss == whole.begun.heldout_loss
    found, data_id = whole.report(), Sequences(text).id
    assert found["public_ids"] == [data_id]
    assert f"'speech' ({data_id}), which is declared public" in report.in_words(found)


def test_a_stop_and_a_damaged_checkpoint_among_them_lead_to_the_same_weights(whole, first, run, monkeypatch):
    stop, first = threading.Event(), (*first, "public.checkpoint_every=4", "train.stop_after=0")
    at_public_step(monkeypatch, 6, stop.set)
    stopped = run.train(*first, stop=stop)
    assert (stopped.public_steps_left, stopped.step, stopped.finished, run.saved()) == (5, 0, False, [])
    assert dry_run(run.config(*first)).public_steps_to_make == 5
    damage(*run.folder.public.glob("*/00000007"))
    made = []
    at_public_step(monkeypatch, 3, lambda: made.append(3))
    at_public_step(monkeypatch, 4, lambda: made.append(4))
    assert run.train(*first).weights_digest == whole.begun.weights_digest and made == [4]


def test_runs_that_name_one_folder_share_the_steps_that_are_the_same(whole, first, run, monkeypatch):
    shared = (*first, f"public.dir={whole.folder.public}", "train.stop_after=0")
    monkeypatch.setattr(public_steps, "_advance", None)
    assert run.train(*shared).weights_digest == whole.begun.weights_digest
    other = run.beside("other")
    assert examine(other, *shared, "optimizer.learning_rate=1", "privacy.steps=9").public.steps_made() == 12
    for change in ("train.seed=1", "public.weight_decay=0", "public.batch_size=8", "model.width=32"):
        assert examine(other, *shared, change).public.steps_made() == 0


def test_a_private_checkpoint_cannot_pass_for_public_steps(whole, first, run):
    shared = (*first, f"public.dir={run.path.with_name('shared')}", "train.stop_after=0")
    shutil.copytree(whole.folder.saved()[0], examine(run, *shared).public.folder / "00000012")
    assert run.train(*shared).weights_digest == whole.begun.weights_digest


def test_each_pass_takes_every_sequence_once(run, first):
    part = examine(run, *first).public
    count = len(part.text)
    batches = public_steps._batches(part, range(-(-2 * count // 12)), 4, small.mesh(2))
    rows = np.concatenate([np.asarray(batch.examples.tokens)[np.asarray(batch.is_real)][:, 0] for batch in batches])
    every = sorted(part.text.read(np.arange(count)).tokens.tolist())
    assert sorted(rows[:count].tolist()) == sorted(rows[count : 2 * count].tolist()) == every
    assert not np.array_equal(rows[:count], rows[count : 2 * count])


def test_text_that_is_not_declared_or_is_in_the_private_text_is_refused(run, tmp_path):
    prepare_text(speech(2)[:4000], tmp_path / "undeclared")
    with pytest.raises(InputError, match=r"data.public .* is not declared public"):
        examine(run, f"data.public={tmp_path}/undeclared")
    # These lines are little of the public text, and under a fifth of the private one.
    lines = [line for line in speech(30).splitlines() if len(line) > 64]
    private = [*lines[:1], *(line for line in speech(31).splitlines()[:20] if line)]
    prepare_text("\n".join(private), tmp_path / "private")
    prepare_text("\n".join([*lines, speech(32)]), tmp_path / "sharing", public=True)
    with pytest.raises(InputError, match=r"shares documents or lines with data.train"):
        examine(run, f"data.train={tmp_path}/private", f"data.public={tmp_path}/sharing")
    with pytest.raises(InputError, match=r"shares documents or lines with data.train"):
        examine(run, f"data.train={tmp_path}/sharing", f"data.public={tmp_path}/sharing")
    assert not run.path.exists()


def test_text_is_never_both_public_and_protected_in_one_lineage(whole, text, run, tmp_path):
    tuning = (f"train.init_from={whole.path}", "train.earlier_data=disjoint")
    with pytest.raises(InputError, match=r"this very data.train without noise"):
        examine(run, *tuning, f"data.train={text}")
    prepare_text(speech(2)[:4000], tmp_path / "earlier")
    prepare_text(speech(3)[:4000], tmp_path / "later")
    run.train(f"data.train={tmp_path}/earlier", "train.stop_after=0")
    public.declare(tmp_path / "earlier")
    later = (f"train.init_from={run.path}", f"data.train={tmp_path}/later", f"data.public={tmp_path}/earlier")
    with pytest.raises(InputError, match="private data of a run behind"):
        examine(run.beside("next"), *later)


def test_a_resume_keeps_its_public_text_and_recipe(whole, first, tmp_path):
    prepare_text(speech(2)[:4000], tmp_path / "other", public=True)
    for overrides in [(), (*first, f"data.public={tmp_path}/other")]:
        with pytest.raises(InputError, match=r"data.public changed since this run began"):
            examine(whole, *overrides)
    with pytest.raises(InputError, match=r"Resume with public.steps=12"):
        examine(whole, *first, "public.steps=13")


def test_settings_that_would_go_unused_are_refused(run, first):
    with pytest.raises(InputError, match=r"public.steps is set without data.public"):
        examine(run, *RECIPE)
    with pytest.raises(InputError, match="applies only to the command `train`"):
        examine(run, *first, steered=False)
    with pytest.raises(InputError, match="An audit makes only private steps"):
        config.load(AuditConfig, "audit", first)
    with pytest.raises(InputError, match=r"Set data.public=null"):
        config.load(SweepConfig, "sweep", first[0])


@pytest.mark.parametrize("ending", [", which it quotes.", " (--allow-private-tokenizer), which it quotes."])
def test_a_tokenizer_may_quote_an_earlier_run_that_is_declared_public(ending):
    reason = "The tokenizer was trained on the training text" + ending
    earlier = Spending(run_id="a", mechanism=small.mechanism(steps=2), draws=2, data_id="a", not_private=(reason,))

    def is_private(earlier_data, *own_reasons):
        own = dataclasses.replace(earlier, run_id="b", data_id="b", earlier_data=earlier_data, not_private=own_reasons)
        return report.of_lineage(Lineage(runs=(earlier, own))).private

    assert is_private("public") and not is_private("disjoint") and not is_private("public", reason)


def test_a_tokenizer_may_quote_the_public_sources_of_a_mix_and_no_other(run, tmp_path):
    quoted, other = speeches().public[1:3]
    tokenizer.train([quoted], tmp_path / "tokenizer.model", 340, public=True)
    options = {"sequence_length": 16, "tokenizer": tokenizer.load(tmp_path / "tokenizer.model"), "filters": False}
    prepare([quoted], tmp_path / "quoted", public=True, **options)
    prepare([other], tmp_path / "other", **options)
    mixing.mix([tmp_path / "quoted", tmp_path / "other"], tmp_path / "mix")
    assert "not private" not in (tmp_path / "mix" / "DATA_CARD.md").read_text()

    def reasons(name, *more):
        return examine(run, f"data.train={tmp_path / name}", "data.heldout=null", *more).not_private

    assert reasons("mix") == reasons("mix", f"data.public={tmp_path}/quoted") == []
    assert reasons("quoted") == [statement.PRIVATE_TOKENIZER]
    (tmp_path / "quoted" / "public.json").unlink()
    public.declare(tmp_path / "other")
    mixing.mix([tmp_path / "quoted", tmp_path / "other"], tmp_path / "reversed")
    assert reasons("reversed") == [statement.PRIVATE_TOKENIZER]


@pytest.mark.slow
def test_divergence_saves_and_spends_nothing_and_a_lower_rate_goes_on(whole, first, run):
    with pytest.raises(DivergedError, match=r"public step 12.*public.learning_rate under 1000"):
        run.train(*first, "public.learning_rate=1000")
    assert run.saved() == [] and run.charged() == 0
    assert run.train(*first, "train.stop_after=0").weights_digest == whole.begun.weights_digest


@pytest.mark.slow
@pytest.mark.usefixtures("cloud")
def test_adapters_learn_the_public_text_in_a_bucket_by_the_default_recipe(whole, text, run, monkeypatch):
    bucket = "gs://bucket/public-text"
    monkeypatch.setenv("XDG_CACHE_HOME", str(run.path.with_name("cache")))
    source = run.path.with_name("more.txt")
    source.write_text(speech(2)[:4000], encoding="utf-8")
    prepare([source], f"{bucket}/more", sequence_length=16, tokenizer="bytes", filters=False, public=True)
    settings = (f"run.dir={bucket}/run", f"data.public={bucket}/more", "public.batch_size=8", "train.stop_after=0")
    settings += (f"train.init_from={whole.path}", "model.lora_rank=2", "model.lora_targets=attention")
    stop = threading.Event()
    at_public_step(monkeypatch, 2, stop.set)
    assert run.train(*settings, stop=stop).public_steps_left == 6 * 16 // 8 - 3
    run.train(*settings)
    before, after = runs.load_model(whole.path), runs.load_model(f"{bucket}/run")
    changed = {name for name, weight in before.weights.items() if not np.array_equal(weight, after.weights[name])}
    assert changed and all(".attention." in name for name in changed)
    assert after.lineage.public_ids == {Sequences(text).id, Sequences(f"{bucket}/more").id}


@pytest.mark.slow
@pytest.mark.hosts
def test_two_hosts_stop_among_the_public_steps_and_one_resumes(first, run):
    settings = (*first, "public.steps=400", "public.checkpoint_every=10", "train.stop_after=0")
    job = run.start_hosts(
        *settings, "--stopped-status=76", "data.local_cache=true", XDG_CACHE_HOME=str(run.path.parent)
    )
    try:
        wait_for(lambda: any(run.folder.public.glob("*/00000010")), job[0])
        job[1].send_signal(signal.SIGTERM)
        outputs, errors = zip(*(process.communicate(timeout=300) for process in job), strict=True)
    finally:
        for process in job:
            process.kill()
    assert [process.returncode for process in job] == [76, 76], errors
    assert 0 < json.loads(outputs[0])["public_steps_left"] <= 390
    result = run.train(*settings, "public.checkpoint_every=1000")
    assert result.public_steps_left == 0 and result.heldout_loss < 3
