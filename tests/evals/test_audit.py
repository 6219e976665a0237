"""The audit: its statistics, its canaries, its folder, and that it catches a broken mechanism."""

import dataclasses
import functools
import json
import shutil
import tempfile

import jax
import numpy as np
import pytest
from scipy import special
from typer.testing import CliRunner

from tests import small
from tests.evals.broken import FAULTS
from tests.running import snapshot
from vaultgemma import cli, config, files, runs
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import PADDING, Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.evals.audit import AuditConfig, audit
from vaultgemma.evals.auditing import bound, canaries
from vaultgemma.evals.auditing.folder import AuditFolder
from vaultgemma.model import decoder, lora
from vaultgemma.privacy.bookkeeping import Factors
from vaultgemma.train import clipping
from vaultgemma.train.stepper import Stepper

# Every unit is in each step, and this noise gives ε = 1. Calibrating it would take longer than the audit.
SMALL = (
    "model.layers=1 model.width=32 model.heads=2 model.mlp_width=32 privacy.dataset_size=1000 privacy.batch_size=1000 "
    "privacy.max_batch_size=1000 privacy.steps=2 privacy.noise_multiplier=5.28 privacy.epsilon=null debug.seed=0"
).split()
TEXT = (
    "audit.kind=text audit.canaries=100 privacy.dataset_size=100 privacy.batch_size=100 privacy.steps=32 "
    "privacy.noise_multiplier=21.12 optimizer.learning_rate=0.02 train.clipping=vmap"
).split()


def settings(*overrides):
    return config.load(AuditConfig, "audit", [*SMALL, *overrides])


def audited(*overrides):
    return audit(settings(*overrides), devices=jax.devices()[:1])


def begun(path, *overrides):
    """The folder, with its data and no run, and the coins."""
    with (folder := AuditFolder(path)).opened(settings(f"audit.dir={path}", *overrides)) as included:
        return folder, included


@pytest.fixture(scope="module")
def honest():
    return audited("train.clipping=bookkeeping")


def test_false_alarms_are_rare_where_the_bound_is_tightest():
    """Randomised response is the worst case for its ε: each guess is right as often as ε allows."""
    rng, epsilon, bounds = np.random.default_rng(0), 1.0, []
    for _ in range(400):
        included = rng.random(400) < 0.5
        answers = included ^ (rng.random(400) > special.expit(epsilon))
        bounds.append(bound.lower_bound(answers.astype(float), included, 1e-9).epsilon)
    assert np.mean(np.array(bounds) > epsilon) <= 0.05
    assert np.median(bounds) > 0.5 * epsilon


def test_the_best_bound_is_the_exact_one_for_a_fifth_of_the_significance():
    included = np.arange(1000) % 2 == 0
    found = bound.lower_bound(included.astype(float), included, 1e-15)
    assert found == (pytest.approx(special.logit(0.01 ** (1 / 450)), abs=1e-3), 450, 450)


def test_tied_scores_show_nothing():
    assert bound.lower_bound(np.zeros(1000), np.arange(1000) % 2 == 0, 1e-5).epsilon == 0


@pytest.mark.parametrize("changes", [{}, {"scan_layers": False, "lora_rank": 2, "lora_targets": "attention"}])
def test_a_gradient_canary_has_its_norm_in_equal_shares_and_a_blank_has_none(changes):
    model = dataclasses.replace(small.MODEL, **changes)
    loss, weights = functools.partial(canaries.gradient_loss, 100.0), small.weights(model)
    gradient, tokens = jax.jit(jax.grad(functools.partial(loss, model))), np.full((2, 12), PADDING)
    assert not small.flat(gradient(decoder.by_layer(model, weights), tokens)).any()

    tokens[0, 0] = 7
    grads = decoder.stacked(gradient(decoder.by_layer(model, weights), tokens))
    matrices = [grad for name, grad in lora.split(model, grads)[0].items() if not name.endswith(".scale")]
    shares = np.hstack([np.linalg.norm(matrix, axis=(-2, -1)) for matrix in matrices])
    np.testing.assert_allclose(shares, 100 / np.sqrt(len(shares)), rtol=1e-5)
    scored = canaries.losses(loss, model, weights, np.array([[7]]))[0]
    assert scored == pytest.approx(small.flat(grads) @ small.flat(weights), abs=1e-3)


def test_the_shipped_config_uses_both_clipping_methods_on_matrices():
    model = config.load(AuditConfig, "audit").model
    slots = clipping.slots(model, "auto", "cpu", True, model.sequence_length, small.weights(model))
    assert {isinstance(slots[name], Factors) for name in slots if name.endswith(".kernel")} == {True, False}


def test_an_honest_run_stays_under_its_claim(honest):
    assert honest.epsilon == pytest.approx(1, abs=0.01)
    assert honest.epsilon_lower_bound < honest.epsilon < honest.largest_possible_bound
    assert (honest.refuted, honest.finished, honest.from_private_data) == (False, True, False)
    assert "consistent" in str(honest)
    assert "says nothing" in str(dataclasses.replace(honest, epsilon=8.0))


@pytest.mark.parametrize("fault", ["eighth_of_the_noise", "no_clipping"])
def test_a_broken_run_is_refuted(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    result = audited("train.clipping=vmap")
    assert result.refuted
    assert result.epsilon_lower_bound > result.epsilon


def test_the_command_refutes_unclipped_bookkeeping_and_leaves_the_configs_run_alone(monkeypatch, tmp_path, corpus):
    monkeypatch.setattr(*FAULTS["no_clipping"])
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    paths = [f"run.dir={tmp_path}/run", f"data.train={corpus}/train", f"data.heldout={corpus}/heldout"]
    done = CliRunner().invoke(cli.app, ["audit", "audit", *SMALL, *paths, "train.clipping=bookkeeping", "--json"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["refuted"], result["audit_dir"]) == (3, True, None)
    assert result["epsilon_lower_bound"] > result["epsilon"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_text_canaries_refute_a_run_without_noise(monkeypatch):
    monkeypatch.setattr(*FAULTS["no_noise"])
    assert audited(*TEXT).refuted


def test_a_resumed_audit_equals_an_uninterrupted_one(honest, tmp_path):
    kept = ["train.clipping=bookkeeping", f"audit.dir={tmp_path}"]
    first = audited(*kept, "train.stop_after=1")
    assert (first.steps, first.finished) == (1, False)
    assert first.epsilon < honest.epsilon
    with pytest.raises(InputError, match=r"audit\.norm changed"):
        audited(*kept, "audit.norm=2")
    assert audited(*kept) == dataclasses.replace(honest, audit_dir=str(tmp_path))
    assert runs.read_report(tmp_path)["steps_charged"] == 2


@pytest.mark.parametrize("fault", [None, "eighth_of_the_noise"])
@pytest.mark.slow
def test_banded_noise_stays_under_its_claim_across_a_resume_and_too_little_of_it_does_not(monkeypatch, tmp_path, fault):
    """Each unit is in two of the 8 steps, as in SMALL. The resume drops its history, as with no debug seed."""
    monkeypatch.setattr(Stepper, "_replay", lambda stepper, state: None)
    if fault:
        monkeypatch.setattr(*FAULTS[fault])
    banded = "privacy.bands=4 privacy.batch_size=250 privacy.steps=8 train.clipping=bookkeeping".split()
    assert not audited(*banded, f"audit.dir={tmp_path}", "train.stop_after=3").finished
    result = audited(*banded, f"audit.dir={tmp_path}")
    assert result.finished and result.epsilon == pytest.approx(1, abs=0.01)
    assert result.refuted == bool(fault)


def test_a_canary_that_is_out_is_blanked_in_place(tmp_path, corpus):
    folder, included = begun(tmp_path, "audit.kind=text", "privacy.dataset_size=1200", f"data.train={corpus}/train")
    rows, data = Sequences(folder.canaries).read(np.arange(1000)), Sequences(folder.train)
    expected = np.full((1200, 16), PADDING)
    expected[:1000][included] = rows[included]
    assert data.units == 1200
    np.testing.assert_array_equal(data.read(np.arange(1200)), expected)


def test_the_coins_are_fair_independent_and_fresh(tmp_path):
    coins = [begun(tmp_path, f"debug.seed={seed}")[1] for seed in range(20)]
    counts = np.sum(coins, axis=1)
    assert counts.mean() == pytest.approx(500, abs=12)
    assert 8 < counts.std() < 24  # A fixed half would give 0, and independent coins give 15.8.
    assert (begun(tmp_path, "debug.seed=null")[1] != begun(tmp_path, "debug.seed=null")[1]).any()


def write_texts(path, count):
    path.write_text("".join(json.dumps({"text": f"The code is {n}. " * (1 + n % 3)}) + "\n" for n in range(count)))
    return path


def test_given_text_is_mixed_into_whole_units_of_the_data(tmp_path):
    source = write_texts(tmp_path / "texts.jsonl", 60)
    prepare([source], tmp_path / "data", sequence_length=16, tokenizer=ByteTokenizer(), filters=False, unit="document")
    mix = ["audit.kind=text", f"audit.text={source}", "audit.mix=true", f"data.train={tmp_path}/data"]
    folder, included = begun(tmp_path / "audit", *mix)
    real, mixed = Sequences(tmp_path / "data"), Sequences(folder.train)

    def units(data):
        return [data.read(np.array(span)).tolist() for span in data.spans(np.arange(data.units))]

    assert (mixed.id, mixed.unit, units(mixed)[60:]) == (real.id, "document", units(real))
    assert mixed.has_text_of(real) and mixed.group_key == real.group_key != b""
    assert [unit[0][0] != PADDING for unit in units(mixed)[:60]] == included.tolist()
    assert mixed.tokenizer.decode(Sequences(folder.canaries).read(np.array(12))) == "The code is 12. "


def test_data_that_is_not_private_makes_the_audits_data_so(tmp_path, corpus):
    manifest = shutil.copytree(corpus / "train", tmp_path / "data") / "manifest.json"
    record = files.read_sealed(manifest, 99) | {"not_private": ["Its tokenizer."]}
    manifest.unlink()
    files.write_sealed(manifest, record)
    folder, _ = begun(tmp_path / "audit", f"data.train={tmp_path}/data")
    assert Sequences(folder.train).not_private == ["Its tokenizer."]


@pytest.mark.slow
def test_a_mixed_audit_says_that_it_spent_privacy(tmp_path, corpus):
    before, mix = snapshot(corpus), ["audit.mix=true", f"audit.dir={tmp_path}", f"data.train={corpus}/train"]
    result = audited(*TEXT, *mix, "privacy.steps=8", "privacy.noise_multiplier=2", "privacy.max_batch_size=160")
    report, data = runs.read_report(tmp_path), Sequences(corpus / "train")
    assert result.from_private_data
    assert not result.refuted
    assert "computed from private data" in str(result)
    assert (report["data_id"], report["mechanism"]["dataset_size"]) == (data.id, data.units + 100)
    assert snapshot(corpus) == before


@pytest.mark.parametrize("names", [["ledger/00000000.json"], ["train/notes.txt", "coins.json"]])
def test_a_folder_that_is_not_an_audits_is_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"Choose another audit\.dir"):
        audited(f"audit.dir={tmp_path}")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("audit.canaries=10", "at least 50"),
        ("audit.text=TMP/few.jsonl", "audit.kind=text"),
        ("audit.kind=text audit.text=TMP/few.jsonl", "gives 3 of the 50"),
        ("audit.kind=text audit.mix=true", "Set audit.dir"),
        ("audit.kind=text audit.mix=true audit.dir=TMP/audit", "Pass data.train"),
        ("data.train=TMP/absent", "data.train=null"),
        ("privacy.dataset_size=1e9", "smaller privacy.dataset_size"),
    ],
)
def test_bad_input_names_its_fix(tmp_path, overrides, words):
    write_texts(tmp_path / "few.jsonl", 3)
    with pytest.raises(InputError, match=words):
        audited(*overrides.replace("TMP", str(tmp_path)).split())
