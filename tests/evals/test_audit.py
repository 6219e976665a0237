"""The audit: its statistics, its canaries, its folder, and that it catches a broken mechanism."""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax_privacy import auditing
from scipy import optimize, special, stats
from typer.testing import CliRunner

from tests import small
from tests.evals import simulated
from tests.evals.broken import FAULTS
from tests.running import snapshot
from vaultgemma import config, runs
from vaultgemma.cli import main as cli
from vaultgemma.data.prepare import prepare
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import ByteTokenizer
from vaultgemma.errors import InputError
from vaultgemma.evals.audit import AuditConfig, audit
from vaultgemma.evals.auditing import bound, canaries, directions, evidence, tradeoff
from vaultgemma.evals.auditing.evidence import Scores, Stretch
from vaultgemma.evals.auditing.folder import AuditFolder
from vaultgemma.jobs import account, statement
from vaultgemma.model import decoder, lora
from vaultgemma.privacy import accounting
from vaultgemma.privacy.options.bookkeeping import Factors
from vaultgemma.storage import files
from vaultgemma.train import clipping, debugging

# Every unit is in each step, and this noise gives ε = 1. Calibrating it would take longer than the audit.
SMALL = (
    "model.layers=1 model.width=32 model.heads=2 model.mlp_width=32 privacy.dataset_size=1000 privacy.batch_size=1000 "
    "privacy.max_batch_size=1000 privacy.steps=2 privacy.noise_multiplier=5.28 privacy.epsilon=null debug.seed=0"
).split()
TEXT = (
    "audit.kind=text audit.canaries=100 privacy.dataset_size=100 privacy.batch_size=100 privacy.steps=32 "
    "privacy.noise_multiplier=21.12 optimizer.learning_rate=0.02 train.clipping=vmap"
).split()

# The command that began stored/audit_1, less its train.stop_after=3.
STORED = (
    "model.width=4 model.heads=1 model.head_size=2 model.mlp_width=4 audit.canaries=50 privacy.steps=4 "
    "privacy.epsilon=null privacy.noise_multiplier=0.2 debug.seed=0 train.keep_checkpoints=1"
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


@pytest.mark.slow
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


def test_the_curves_test_is_the_librarys_on_a_gaussian_curve():
    def gaussian(epsilon):
        def delta(epsilons, shift):
            cdf = stats.norm.cdf
            return cdf(shift / 2 - epsilons / shift) - np.exp(epsilons) * cdf(-shift / 2 - epsilons / shift)

        epsilons = np.linspace(0, 5, 500)
        return tradeoff.Curve(epsilons, delta(epsilons, optimize.brentq(lambda x: delta(epsilon, x) - 1e-5, 0.01, 9)))

    auditor = auditing.CanaryScoreAuditor(np.arange(2500) < 240, np.arange(2500) < 60)
    theirs = auditor.epsilon_one_run_fdp(0.05, 1e-5, threshold_strategy=auditing.Explicit(0.5))
    # The library allows for guesses of "out" too, which is what twice the canaries would allow here.
    guesses = tradeoff.Guesses(300, 240, 2 * 5000, 0.05)
    assert tradeoff.refutes(guesses, gaussian(0.995 * theirs))
    assert not tradeoff.refutes(guesses, gaussian(1.005 * theirs))


def test_the_curves_test_is_exact_for_a_mechanism_that_now_and_then_tells_every_coin():
    """It is (0, δ)-private, and with probability δ all of 500 guesses among 1,000 canaries can be right."""
    guesses = tradeoff.Guesses(500, 500, 1000, 0.05)
    assert not tradeoff.refutes(guesses, tradeoff.Curve(np.zeros(1), np.array([0.0501])))
    assert tradeoff.refutes(guesses, tradeoff.Curve(np.zeros(1), np.array([0.049])))


def test_the_sets_of_guesses_share_the_significance():
    sets = tradeoff.guesses(Scores.alike(np.zeros(1000)), np.arange(1000) % 2 == 0)
    assert sum(each.significance for each in sets) == pytest.approx(0.05)
    assert all(each.correct == -(-each.made // 2) for each in sets)  # Ties go by position.


def test_the_curve_is_the_subsampled_one_and_not_a_gaussians():
    rare, always = simulated.mechanism(1000, 10, 1, 0.675), simulated.mechanism(1000, 1000, 1, 3.73)
    assert [accounting.epsilon(each) for each in (rare, always)] == pytest.approx([1, 1], abs=0.05)
    # A unit that is in one batch of a hundred can change no event's probability by more than 0.01.
    curve = tradeoff.curve(rare, 1)
    assert not curve.epsilons[curve.deltas > 0.01].any()
    assert tradeoff.curve(always, 1).epsilons[curve.deltas > 0.01].max() > 0.2


def test_false_alarms_are_rare_for_the_claimed_mechanism():
    rng, mechanism = np.random.default_rng(0), simulated.mechanism(1000, 250, 4, 2.0)
    runs = (simulated.run(mechanism, rng) for _ in range(200))
    assert np.mean([simulated.is_refuted(*run, mechanism) for run in runs]) <= 0.05
    assert simulated.is_refuted(*simulated.run(mechanism, rng, noise=0.25), mechanism)


def test_every_release_tells_more_than_their_sum_and_shows_noise_that_repeats():
    rng, mechanism = np.random.default_rng(0), simulated.mechanism(4000, 100, 40, 0.4)
    scores, included = simulated.run(mechanism, rng)
    assert included[np.argsort(-scores.ratios)[:400]].mean() > 0.8 > included[np.argsort(-scores.totals)[:400]].mean()

    sampled, noise = included & (rng.random((40, 4000)) < 0.025), 5 * rng.standard_normal(4000)
    scores = evidence.scores([Stretch(draw, draw + 1, row + noise) for draw, row in enumerate(sampled)], mechanism)
    assert included[np.argsort(-scores.ratios)[:400]].all()


@pytest.mark.parametrize("changes", [{}, {"scan_layers": False, "lora_rank": 2, "lora_targets": "attention"}])
def test_a_gradient_canary_has_its_norm_in_all_matrices_or_in_one_weight_and_a_blank_has_none(changes):
    model = dataclasses.replace(small.MODEL, **changes)
    loss, weights = functools.partial(directions.loss, 100.0), small.weights(model)
    gradient, tokens = jax.jit(jax.grad(functools.partial(loss, model))), np.full((2, 12), -1)
    assert not small.flat(gradient(decoder.by_layer(model, weights), small.examples(tokens))).any()

    scored = canaries.losses(loss, model, weights, small.examples(np.arange(20)[:, None]), 20)
    chosen = set()
    for number in range(20):
        tokens[0, 0] = number
        grads = gradient(decoder.by_layer(model, weights), small.examples(tokens))
        parts = {name: np.abs(grad) for name, grad in lora.split(model, grads)[0].items()}
        moved = [(name, index) for name, part in parts.items() for index in layers_moved(name, part)]
        assert np.linalg.norm(small.flat(grads)) == pytest.approx(100, rel=1e-5)
        assert scored[number] == pytest.approx(small.flat(grads) @ small.flat(weights), abs=1e-3)
        if number % 2:
            assert len(moved) == 1
            chosen |= set(moved)
        else:
            sizes = np.hstack([part.ravel() for name, part in parts.items() if not name.endswith(".scale")])
            np.testing.assert_allclose(sizes, 100 / np.sqrt(len(sizes)), rtol=1e-5)
    assert len(chosen) > 3


def layers_moved(name, grad):
    return np.flatnonzero(grad.reshape(len(grad) if name.startswith("blocks.") else 1, -1).any(axis=1))


def test_the_shipped_config_uses_both_clipping_methods_on_matrices():
    model = config.load(AuditConfig, "audit").model
    slots = clipping.slots(model, "auto", "cpu", True, model.sequence_length, small.weights(model))
    assert {type(slots[name]) is Factors for name in slots if name.endswith(".kernel")} == {True, False}


def test_an_honest_run_stays_under_its_claim(honest):
    assert honest.epsilon == pytest.approx(1, abs=0.01)
    assert honest.epsilon_lower_bound < honest.epsilon < honest.largest_possible_bound
    assert (honest.refuted, honest.finished, honest.from_private_data) == (False, True, False)
    assert "consistent" in str(honest)
    assert "says nothing" in str(dataclasses.replace(honest, epsilon=8.0))


@pytest.mark.parametrize("fault", ["eighth_of_the_noise", pytest.param("no_clipping", marks=pytest.mark.slow)])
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
    paths.append("train.eval_every=1")  # It goes with data.heldout.
    done = CliRunner().invoke(cli.app, ["audit", "audit", *SMALL, *paths, "train.clipping=bookkeeping", "--json"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["refuted"], result["audit_dir"]) == (3, True, None)
    assert result["epsilon_lower_bound"] > result["epsilon"]
    assert not list(tmp_path.iterdir())


def shipped(*command):
    """The result of a process of its own, whose real code generation makes this many steps five times as fast."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    line = [sys.executable, "-m", *command, "debug.seed=0", "--json"]
    done = subprocess.run(line, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_shipped_audit_bounds_a_correct_run_at_four_tenths_of_its_claim():
    result = shipped("vaultgemma", "audit", "audit")
    assert 0.4 * result["epsilon"] <= result["epsilon_lower_bound"] <= result["epsilon"]


@pytest.mark.parametrize("fault", ["half_the_noise", "no_cross_terms", "one_batch", "each_weight_clipped"])
@pytest.mark.slow
def test_a_third_of_the_shipped_audit_refutes_the_faults_that_are_hardest_to_see(fault):
    third = ["privacy.batch_size=2500", "privacy.steps=24"]
    assert shipped("tests.evals.broken", fault, "audit", "audit", *third)["refuted"]


@pytest.mark.slow
def test_a_long_audit_is_read_in_stretches_and_goes_on_without_one_that_a_crash_lost(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("vaultgemma.evals.audit._MOST_RELEASES", 3)
    monkeypatch.setattr(*FAULTS["eighth_of_the_noise"])
    long = ["privacy.steps=8", "privacy.noise_multiplier=10.56", f"audit.dir={tmp_path}"]
    audited(*long, "train.stop_after=4")
    (tmp_path / "falls" / "00000004.json").unlink()
    assert audited(*long).refuted
    assert [stretch[:2] for stretch in AuditFolder(tmp_path).stretches()] == [(0, 3), (4, 6), (6, 8)]
    assert "1 of the charged steps left no evidence" in caplog.text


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
    statement.write(tmp_path, tmp_path / "page.html", audits=[tmp_path])
    page = " ".join((tmp_path / "page.html").read_text(encoding="utf-8").split())
    assert f"at least {honest.epsilon_lower_bound:.3f}" in page and "stopped early" not in page
    assert "the very software that trained this model, with the same privacy settings" in page


@pytest.mark.parametrize("fault", [None, "eighth_of_the_noise"])
@pytest.mark.slow
def test_banded_noise_stays_under_its_claim_across_a_resume_and_too_little_of_it_does_not(monkeypatch, tmp_path, fault):
    """Each unit is in two of the 8 steps, as in SMALL. The resume drops its history, as with no debug seed."""
    monkeypatch.setattr(debugging, "replayed_history", lambda *given: given[-1])
    if fault:
        monkeypatch.setattr(*FAULTS[fault])
    banded = "privacy.bands=4 privacy.batch_size=250 privacy.steps=8 train.clipping=bookkeeping".split()
    assert not audited(*banded, f"audit.dir={tmp_path}", "train.stop_after=3").finished
    result = audited(*banded, f"audit.dir={tmp_path}")
    assert result.finished and result.epsilon == pytest.approx(1, abs=0.01)
    assert result.refuted == bool(fault)


@pytest.fixture
def stored(tmp_path):
    """The config of the same command, for a copy of an audit in format 1."""
    path = shutil.copytree(Path(__file__).parents[1] / "stored" / "audit_1", tmp_path / "audit")
    return lambda *more: config.load(AuditConfig, "audit", [*STORED, f"audit.dir={path}", *more])


def test_a_stored_audit_keeps_the_sizes_that_it_began_with_unless_others_are_asked_for(stored):
    folder = AuditFolder(stored().audit.dir)
    with folder.opened(stored("audit.canaries=null")) as included:
        kept, changed = folder.as_begun(stored()), folder.as_begun(stored("model.layers=2", "privacy.batch_size=100"))
    assert (len(included), kept.model.layers, kept.privacy.batch_size) == (50, 4, 250)
    assert (changed.model.layers, changed.privacy.batch_size) == (2, 100)


@pytest.mark.slow
def test_a_stored_audit_resumes_with_its_own_canaries_and_test(stored):
    result, folder = audit(stored(), devices=jax.devices()[:1]), AuditFolder(stored().audit.dir)
    assert (result.steps, result.finished, result.epsilon_lower_bound) == (4, True, 0.531)
    model, loss = runs.load_model(folder.path).config, functools.partial(directions.loss_of_version_1, 100.0)
    initial = canaries.losses(loss, model, decoder.init_weights(model, 0), small.examples(np.arange(50)[:, None]), None)
    np.testing.assert_allclose(initial, folder.initial_losses(), atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "count", "units"),
    [
        ("privacy.steps=1", 2500, 10_000),
        ("privacy.batch_size=8 privacy.steps=10", 1000, 1000),
        ("privacy.dataset_size=6000", 6000, 6000),
        ("privacy.batch_size=500 privacy.delta=5e-4", 2000, 2000),
        ("audit.kind=text", 1000, 10_000),
        ("audit.kind=text data.train=DATA", 1000, 10_000),  # Data that is smaller than the batch.
        ("audit.kind=text data.train=DATA audit.mix=true", 1000, 5000),
    ],
)
def test_the_number_of_canaries_follows_the_size_of_the_run(tmp_path, corpus, overrides, count, units):
    overrides = [*overrides.replace("DATA", f"{corpus}/train").split(), f"audit.dir={tmp_path}"]
    with (folder := AuditFolder(tmp_path)).opened(config.load(AuditConfig, "audit", overrides)) as included:
        assert (len(included), Sequences(folder.train).units) == (count, units)


def test_a_canary_that_is_out_is_blanked_in_place(tmp_path, corpus):
    folder, included = begun(tmp_path, "audit.kind=text", "privacy.dataset_size=1200", f"data.train={corpus}/train")
    rows, data = Sequences(folder.canaries).read(np.arange(1000)), Sequences(folder.train)
    expected = np.zeros((3, 1200, 16))  # Tokens, loss mask and segments.
    expected[:, :1000][:, included] = np.array(rows)[:, included]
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
    mix += ["privacy.batch_size=100"]
    folder, included = begun(tmp_path / "audit", *mix)
    real, mixed = Sequences(tmp_path / "data"), Sequences(folder.train)

    def units(data):
        return [
            [row.tolist() for row in data.read_stored(np.array(span))] for span in data.spans(np.arange(data.units))
        ]

    assert (mixed.id, mixed.unit, units(mixed)[60:]) == (real.id, "document", units(real))
    assert mixed.has_text_of(real) and mixed.group_key == real.group_key != b""
    assert [bool(unit[0]) for unit in units(mixed)[:60]] == included.tolist()
    assert mixed.tokenizer.decode(Sequences(folder.canaries).read(np.array(12)).tokens) == "The code is 12. "


def test_data_that_is_not_private_makes_the_audits_data_so(tmp_path, corpus):
    manifest = shutil.copytree(corpus / "train", tmp_path / "data") / "manifest.json"
    record = files.read_sealed(manifest, 99) | {"not_private": ["Its tokenizer."]}
    manifest.unlink()
    files.write_sealed(manifest, record)
    folder, _ = begun(tmp_path / "audit", f"data.train={tmp_path}/data")
    assert Sequences(folder.train).not_private == ["Its tokenizer."]


@pytest.mark.slow
def test_a_mixed_audit_says_that_it_spent_privacy(tmp_path, corpus):
    mix = ["audit.mix=true", f"audit.dir={tmp_path}", f"data.train={corpus}/train"]
    result = audited(*TEXT, *mix, "privacy.steps=8", "privacy.noise_multiplier=2", "privacy.max_batch_size=160")
    report, data = runs.read_report(tmp_path), Sequences(corpus / "train")
    assert result.from_private_data
    assert not result.refuted
    assert "computed from private data" in str(result)
    assert (report["data_id"], report["mechanism"]["dataset_size"]) == (data.id, data.units + 100)
    assert str(tmp_path / "run") in [line.name for line in account.read(corpus / "train").runs]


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
