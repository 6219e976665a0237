"""Fine-tuning through the real loop. tests/privacy/test_lineage.py has the arithmetic of the report."""

import shutil

import jax
import numpy as np
import pytest

from tests.running import Run, damage, prepare_text, snapshot
from vaultgemma import config, runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import tokenizer
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.sources.record import ReadConfig
from vaultgemma.data.speeches import speeches
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.privacy import accounting
from vaultgemma.storage import digests
from vaultgemma.train.settings import RunConfig

LORA = ("model.lora_rank=2", "model.lora_targets=attention")


@pytest.fixture(scope="module")
def base(corpus, tmp_path_factory):
    run = Run(corpus, tmp_path_factory.mktemp("base") / "run")
    run.result = run.train("train.stop_after=4")
    run.option = f"train.init_from={run.path}"
    return run


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "data"
    prepare_text(speeches().train[1].read_text(encoding="utf-8")[:16_000], folder)
    return f"data.train={folder}"


def test_a_run_begins_at_the_weights_and_composes_with_every_run_behind_them(base, run):
    begun = run.train(base.option, "train.stop_after=0", "model.width=64")  # The shape is the weights'.
    assert begun.weights_digest == base.result.weights_digest
    assert begun.epsilon == pytest.approx(base.result.epsilon, abs=1e-5)  # A longer plan cuts rarer tails.
    second = run.train(base.option, "train.stop_after=1")
    third = run.beside("third").train(f"train.init_from={run.path}", "train.stop_after=1")
    mechanism = base.folder.open_ledger().plan.mechanism
    # With one mechanism, three runs are as one of all their steps.
    assert second.epsilon == pytest.approx(accounting.epsilon(mechanism, 5), abs=1e-5)
    assert third.epsilon == pytest.approx(accounting.epsilon(mechanism, 6), abs=1e-5)
    assert third.private
    assert str(base.path) not in run.folder.report.read_text()


def test_disjoint_data_is_not_composed(base, run, other_data):
    result = run.train(base.option, other_data, "train.earlier_data=disjoint", "train.stop_after=0")
    assert result.epsilon == 0
    assert run.report()["earlier_runs"][0]["own_epsilon"] == base.result.epsilon
    with pytest.raises(InputError, match="private data of a run behind"):
        run.train(base.option, other_data, "train.earlier_data=disjoint", f"data.heldout={run.corpus}/train")


def test_weights_without_a_ledger_can_be_used_but_not_built_on(base, run):
    shutil.copytree(base.path, copy := run.path.with_name("copy"), ignore=shutil.ignore_patterns("ledger"))
    assert digests.sha256(runs.load_model(copy).weights) == base.result.weights_digest
    with pytest.raises(InputError, match=r"ledger .* is missing"):
        run.train(f"train.init_from={copy}")


def test_charged_steps_that_no_checkpoint_holds_are_inherited_too(base, run):
    shutil.copytree(base.path, copy := run.path.with_name("copy"))
    shutil.rmtree(RunFolder(copy).saved()[0])
    begun = run.train(f"train.init_from={copy}", "train.stop_after=0")
    assert begun.epsilon == pytest.approx(base.result.epsilon, abs=1e-5)


def test_starting_weights_that_have_moved_on_are_refused_when_they_must_be_read_again(base, run):
    shutil.copytree(base.path, (source := run.beside("source")).path)
    run.train(option := f"train.init_from={source.path}", "train.stop_after=0")
    source.train()
    run.train(option, "train.stop_after=0")  # Its own checkpoint serves.
    shutil.rmtree(run.folder.checkpoints)
    with pytest.raises(InputError, match="no longer holds the weights"):
        run.train(option)


def test_a_resume_keeps_its_starting_point(base, run):
    run.train(base.option, "train.stop_after=0")
    for changed in ([], ["train.init_from=./elsewhere"], [base.option, "train.earlier_data=public"]):
        with pytest.raises(InputError, match=r"Resume with train\.(init_from=/|earlier_data=overlapping)"):
            run.train(*changed)
    shutil.copytree(base.path, moved := run.path.with_name("moved"))
    assert run.train(f"train.init_from={moved}", "train.stop_after=0").weights_digest == base.result.weights_digest


def test_lora_trains_only_its_adapters_resumes_exactly_and_merges(base, run):
    options = (base.option, *LORA, "debug.seed=1")
    whole = run.beside("whole").train(*options)
    assert run.train(*options, "train.stop_after=0").heldout_loss == pytest.approx(base.result.heldout_loss, rel=1e-6)
    run.train(*options, "train.stop_after=2")
    damage(run.folder.frozen)
    with pytest.raises(InputError, match="frozen weights"):
        runs.load_model(run.path)
    assert run.train(*options).weights_digest == whole.weights_digest

    before, after = runs.load_model(base.path), runs.load_model(run.path)
    changed = {name for name in after.weights if not np.array_equal(before.weights[name], after.weights[name])}
    assert changed == {f"blocks.attention.{name}.kernel" for name in ("query", "key", "value", "output")}
    rows = (heldout := Sequences(run.corpus / "heldout")).read(np.arange(len(heldout)))
    nats = jax.jit(decoder.token_losses, static_argnums=0)(after.config, after.weights, rows).sum()
    assert nats / rows.loss_mask.sum() == pytest.approx(whole.heldout_loss, rel=1e-5)
    assert digests.sha256(before.weights) == base.result.weights_digest


@pytest.mark.slow
def test_the_loss_can_be_on_completions_only(base, run, tmp_path):
    for name, ending in (("train", "b"), ("heldout", "c")):
        (source := tmp_path / f"{name}.jsonl").write_text(f'{{"text": "aaaaaaaa:{ending}"}}\n' * 100)
        options = {"tokenizer": tokenizer.load("bytes"), "filters": False, "reading": ReadConfig(prompt_end=":")}
        prepare([source], tmp_path / name, sequence_length=16, unit="document", public=name == "heldout", **options)
    options = [base.option, f"data.train={tmp_path}/train", f"data.heldout={tmp_path}/heldout", "train.stop_after=0"]
    loss = run.train(*options, "train.earlier_data=disjoint", "train.loss_on=completions").heldout_loss
    model = runs.load_model(base.path)
    row = Sequences(tmp_path / "heldout").read(np.array(0))
    losses = np.array(jax.jit(decoder.token_losses, static_argnums=0)(model.config, model.weights, row))
    assert loss == pytest.approx(losses[9:11].mean(), rel=1e-5)


def test_what_does_not_fit_is_refused_before_anything_is_written(base, run, tmp_path):
    pieces = tokenizer.train(speeches().public[:1], tmp_path / "pieces.model", 400, public=True)
    text, options = speeches().train[:2], {"sequence_length": 16, "filters": False, "workers": 1}
    prepare(text, tmp_path / "pieces", tokenizer=pieces, **options)
    prepare(text, tmp_path / "documents", tokenizer=tokenizer.load("bytes"), unit="document", **options)
    before = snapshot(base.path)
    for overrides, message in [
        ([base.option, f"data.train={tmp_path}/pieces", "data.heldout=null"], "another tokenizer"),
        ([base.option, f"data.train={tmp_path}/documents"], "do not compose"),
        ([base.option, "train.earlier_data=disjoint"], "this very data.train"),
        ([base.option, "train.earlier_data=public"], "this very data.train"),
        ([base.option, "train.loss_on=completions"], "has no prompts"),
        ([f"train.init_from={tmp_path}/absent"], "train.init_from: "),
        (LORA, "would freeze random weights"),
    ]:
        with pytest.raises(InputError, match=message):
            run.train(*overrides)
        assert not run.path.exists()
    assert snapshot(base.path) == before


def test_a_config_with_starting_weights_needs_no_shape():
    assert config.load(RunConfig, "finetune").train.init_from
    with pytest.raises(InputError, match=r"model\.layers is not set"):
        config.load(RunConfig, "finetune", ["train.init_from=null"])
