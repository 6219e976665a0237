"""A run on padded data sees the padded number of users, and nothing that it writes or says has the true one."""

import dataclasses
import functools
import logging
import re

import numpy as np
import pytest

from tests import small
from tests.data import corpus
from tests.data.corpus import note
from tests.federated.silos import Asker, Silos
from tests.federated.tiny import Tiny
from vaultgemma import runs
from vaultgemma.data import loader
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.evals.auditing import tradeoff
from vaultgemma.federated import server
from vaultgemma.federated.local import LocalTransport
from vaultgemma.huggingface.exporting import export
from vaultgemma.privacy import accounting, sampling
from vaultgemma.privacy.mechanism import Padding
from vaultgemma.privacy.options import presence
from vaultgemma.privacy.secret import Secret
from vaultgemma.train import plans, preflight, scoring

prepared = functools.partial(corpus.prepared, public_count=False)


def clinic(folder, count, **options):
    folder.parent.mkdir(exist_ok=True)
    records = [{"user": user, "text": note(user, 1)} for user in range(count)]
    prepared(records, folder, "user", sequence_length=16, filters=False, **options)
    return f"data.train={folder}"


def padded_to(monkeypatch, folder, count, total):
    monkeypatch.setattr(presence, "blanks", lambda _: total - count)
    return clinic(folder, count)


def test_plans_and_refusals_follow_from_the_padded_number_alone(run, tmp_path, monkeypatch, caplog):
    def outcomes(count):
        data = padded_to(monkeypatch, tmp_path / f"{count}" / "data", count, 300)
        caplog.clear()
        for overrides in (
            ["privacy.noise_multiplier=null", "privacy.epsilon=2"],
            ["privacy.bands=6"],
            ["privacy.batch_size=301", "privacy.max_batch_size=null"],
            ["privacy.delta=0.04"],
        ):
            try:
                plan = plans.new_plan(preflight.examine(run.config(data, *overrides), preflight.Options())).mechanism
                yield dataclasses.replace(plan, paddings=()), accounting.epsilon(plan)
            except InputError as error:
                yield str(error)
        yield caplog.messages

    caplog.set_level(logging.INFO, "vaultgemma")
    few, many = list(outcomes(3)), list(outcomes(90))
    assert few == many and [type(outcome) for outcome in few] == [tuple, tuple, str, str, list]
    assert few[0][0].dataset_size == 300 and few[1][0].bands == 6
    assert accounting.epsilon(few[0][0]) == pytest.approx(few[0][1] - 0.1, abs=1e-5)


def test_the_fixed_delta_is_refused_for_very_many_users(run, tmp_path, monkeypatch):
    data = padded_to(monkeypatch, tmp_path / "data", 3, 2_000_000)
    with pytest.raises(InputError, match=r"over 10/N.*Set privacy.delta to a power of ten"):
        plans.new_plan(preflight.examine(run.config(data), preflight.Options()))
    with pytest.raises(InputError, match="over 10/N"):
        scoring.mechanism_for(Sequences(tmp_path / "data"), 1)


def test_blanks_are_sampled_count_under_the_cap_and_hold_no_token(tmp_path):
    clinic(tmp_path / "data", 10, declared_units=40)
    plan, secret = small.mechanism(size=40, batch=20, cap=20, steps=6), Secret.from_debug_seed(0)
    options = {"start": 0, "microbatch_size": 4, "mesh": small.mesh(1), "steady": True}
    for draw, batch in loader.batches(Sequences(tmp_path / "data"), plan, secret, **options):
        units = sampling.sample(plan.phases[0], 40, secret, draw)
        has_text = np.asarray(batch.examples.loss_mask).any(axis=(2, 3))
        assert np.sum(batch.is_real) == len(units) > np.sum(units < 10) == np.sum(has_text)


@pytest.mark.slow
def test_a_blank_adds_zero_to_the_gradient_and_to_the_curves(run, tmp_path):
    """With the whole data in each batch, one seed and the same noise, only what the blanks add could differ."""
    every = ["privacy.batch_size=12", "privacy.max_batch_size=12", "privacy.curve_share=0.5", "privacy.steps=2"]
    every += ["debug.seed=1", "privacy.noise_multiplier=0.001", "privacy.curve_max_loss=8"]
    curves = []
    for name, options in {"padded": {"declared_units": 12}, "alone": {"public_count": True}}.items():
        sizes = [] if name == "padded" else ["privacy.batch_size=3", "privacy.max_batch_size=3"]
        own = run.beside(name)
        own.train(clinic(tmp_path / f"{name}-data" / "data", 3, **options), *every, *sizes)
        curves.append([own.metrics()[-1][key] for key in ("train_loss", "clipped_share", "heldout_loss")])
    assert curves[0] == pytest.approx(curves[1], rel=5e-3)


@pytest.mark.slow
def test_nothing_outside_the_folder_holds_the_true_number(run, tmp_path, caplog):
    data = clinic(tmp_path / "private" / "data", 1237)
    caplog.set_level(logging.INFO, "vaultgemma")
    caplog.clear()
    result = run.train(data, "privacy.bands=2", f"data.local_cache={tmp_path}/cache", "privacy.steps=2")
    export(runs.read_model(run.path), tmp_path / "model")
    found, padded = runs.read_report(tmp_path / "model"), Sequences(tmp_path / "private" / "data").units
    assert found["presence_protected"] and found["accounts"][0]["presence_protected"]
    assert found["mechanism"]["dataset_size"] == padded > 1237
    paths = [path for top in (run.path, tmp_path / "model") for path in top.rglob("*")]
    texts = [path.read_text() for path in paths if path.suffix in (".json", ".jsonl", ".yaml", ".md")]
    everything = "\n".join([*texts, *caplog.messages, repr(result)]).replace(str(tmp_path), "")
    assert str(padded) in everything and not re.search(r"(?<![\w.])1,?237(?![\w.]| tokens/s)", everything)


@pytest.mark.slow
def test_a_silo_tells_its_server_only_the_padded_number(tmp_path):
    tiny = Tiny(tmp_path / "federation")
    for name, count in zip("abc", (20, 30, 40), strict=True):
        (tiny.data / name).rename(tmp_path / name)
        clinic(tiny.data / name, count)
    padded = [Sequences(tiny.data / name) for name in "abc"]
    with Silos(tiny) as silos:
        config = tiny.server("federation.rounds=1", "train.microbatch_size=8")
        result = server.serve(config, LocalTransport(silos.handlers))
        sizes = [Asker(silos, name).send("greet").header["profile"]["size"] for name in "abc"]
    assert sizes == [data.units for data in padded]
    told = [run.mechanism for run in runs.read_model(result.model).lineage.runs]
    assert [(each.dataset_size, each.paddings) for each in told] == [(data.units, data.paddings) for data in padded]


def test_an_audits_lower_bound_leaves_out_the_counts_epsilon():
    plan = dataclasses.replace(small.mechanism(), paddings=(Padding("a", 0.1, 1e-12),))
    assert tradeoff._with_noise(plan, 2.0) == small.mechanism(noise=2.0)
