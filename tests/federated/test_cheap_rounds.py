"""Silos that make plain SGD steps and save no checkpoint of a round, and a server that has the optimizer."""

import collections
import dataclasses
import functools
import json
import logging
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.federated import wire
from tests.federated.silos import NO_OTHERS, Asker, Silos, serve, taking_part, vector
from tests.federated.tiny import NAMES, Tiny
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated import journal, recipe, trainer
from vaultgemma.federated.local import LocalTransport
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.settings import FederationConfig, Member
from vaultgemma.federated.shared_model import SharedWeights
from vaultgemma.federated.transport import messages
from vaultgemma.privacy import accounting
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.secret import Secret
from vaultgemma.train import loop, plot
from vaultgemma.train.optimizer import OptimizerConfig

PLAIN = ("optimizer.momentum=0", "silo.local_steps=1")
ADAM = ("federation.optimizer=adamw", "federation.learning_rate=0.01")
PHASES = ("privacy.early_steps=3", "privacy.early_batch_sizes=8")


class Crash(BaseException):
    pass


def crash(*_, **__):
    raise Crash


def kill(silos, name, monkeypatch):
    """End it without the checkpoint of a clean exit."""
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_is_saved", True)
        silos.end(name)


@pytest.fixture(scope="module")
def shared(silo_data, tmp_path_factory):
    with Silos(Tiny(tmp_path_factory.mktemp("plain"), silo_data), *PLAIN) as silos:
        yield silos


@pytest.fixture
def plain(tiny):
    with Silos(tiny, *PLAIN) as silos:
        yield silos


def only(silos, name):
    return {"transport": LocalTransport({name: silos.handlers[name]})}


@pytest.mark.slow
@pytest.mark.usefixtures("unrounded")
@pytest.mark.parametrize(
    ("settings", "privacy"),
    [
        ({"name": "adamw", "subtract_noise": True, "weight_decay": 0.1}, ("privacy.bands=3", *PHASES)),
        ({"name": "muon", "average": 0.5, "decay": "linear"}, ()),
    ],
)
def test_one_silo_with_one_step_rounds_is_a_single_run(tiny, settings, privacy):
    optimizer = OptimizerConfig(learning_rate=0.01, warmup_steps=2, **settings)
    keys = [f"federation.{name}={value}" for name, value in settings.items() if name != "name"]
    keys += [f"federation.optimizer={optimizer.name}", "federation.learning_rate=0.01", "federation.warmup_rounds=2"]
    own = (*PLAIN, "privacy.steps=6", *privacy)
    with Silos(tiny, *own) as silos:
        result = serve(silos, "federation.rounds=6", "federation.quorum=1", *keys, **only(silos, "c"))

    alone, _ = trainer.planned(tiny.silo("c", *own, f"run.dir={tiny.folder}/alone"), None)
    single = loop.train(dataclasses.replace(alone, optimizer=optimizer), devices=jax.devices()[:1])
    model = runs.read_model(single.run_dir)
    np.testing.assert_allclose(vector(result), SharedWeights(model.config, None, "").flat(model.weights), atol=2e-6)
    assert result.silos["c"]["epsilon"] == single.epsilon


def test_the_servers_gradient_is_the_mean_of_the_directions_by_size_and_noise(plain):
    heard = {}

    def handle(name, request):
        asked, reply = wire.unpack(request), wire.unpack(content := plain.handle(name, request))
        if reply.kind == "update":
            heard[name] = [np.frombuffer(message.payload, "<f4") for message in (asked, reply)]
        return content

    steps = {"a": 1, "b": 1, "c": 4}
    plain.start("c", "silo.local_steps=4")
    sgd = "federation.optimizer=sgd", "federation.learning_rate=0.3", "federation.rounds=1"
    result = serve(plain, *sgd, **{name: functools.partial(handle, name) for name in NAMES})
    sizes = {name: Sequences(plain.tiny.data / name).units for name in NAMES}
    shares = recipe.shares(sizes, {name: (2 / 16) ** 2 / steps[name] for name in NAMES})
    assert shares["c"] > sizes["c"] / sum(sizes.values()) + 0.05
    expected = heard["a"][0] - 0.3 * sum(shares[name] * heard[name][1] for name in NAMES)
    np.testing.assert_allclose(vector(result), expected, atol=1e-6)


@pytest.mark.parametrize(("strategy", "total"), [((1.0,), 1), ((0.8, 0.6), 0.5)])
def test_with_bands_a_missing_silos_share_goes_to_no_other(shared, strategy, total):
    hello = shared["c"].handle(wire.pack("greet", other_runs=NO_OTHERS))
    hello, roster = messages.unpack(hello, messages.Reply), Roster({"a": Member(), "b": Member()}, {}, {})
    for name in "ab":
        mechanism = dataclasses.replace(hello.profile.spending.mechanism, strategy=strategy)
        spending = dataclasses.replace(hello.profile.spending, silo=name, run_id=name, mechanism=mechanism)
        roster.admit(name, dataclasses.replace(hello, profile=dataclasses.replace(hello.profile, spending=spending)))
    shares = roster.round_shares(FederationConfig(rounds=1, optimizer="adamw"), {"a": messages.Stretch(0, 0, 1)})
    assert shares == {"a": pytest.approx(total)}


def test_a_server_resumes_with_its_moments_and_its_average(tiny):
    keys = (*ADAM, "federation.average=0.5", "federation.rounds=4", "federation.quorum=1")

    def weights_after(name, *stops):
        with Silos(tiny, *PLAIN, f"run.dir={tiny.folder / name}/silo") as silos:
            for stop in stops:
                own = f"run.dir={tiny.folder / name}/server", f"federation.stop_after={stop}"
                result = serve(silos, *keys, *own, **only(silos, "c"))
            with pytest.raises(InputError, match=r"Resume with federation\.optimizer=adamw"):
                serve(silos, own[0])
        return result.weights_digest

    assert weights_after("straight", 4) == weights_after("resumed", 2, 4)


def test_a_round_without_a_checkpoint_is_charged_before_it_is_stored_or_sent(plain, monkeypatch):
    asker, folder = Asker(plain), RunFolder(plain.tiny.folder / "c")
    asker.train(1)
    assert (plain.charged("c"), [path.name for path in folder.saved()]) == (1, ["00000000"])
    stored = (folder.path / "rounds" / "reply.bin").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Ledger, "spend", crash)
        asker.train(2)
    assert (folder.path / "rounds" / "reply.bin").read_bytes() == stored
    kill(plain, "c", monkeypatch)


def test_a_killed_silo_never_states_too_little_and_makes_no_draw_again(plain, monkeypatch):
    asker, folder = Asker(plain), RunFolder(plain.tiny.folder / "c")
    replies = [asker.train(round) for round in (1, 2, 3)]
    kill(plain, "c", monkeypatch)
    spent, stated = accounting.epsilon(folder.open_ledger().plan.mechanism, 3), json.loads(folder.report.read_text())
    assert stated["steps_charged"] == 3 and stated["epsilon"] == stated["planned_epsilon"] > spent
    assert runs.read_report(folder.path)["epsilon"] == spent

    last = max(folder.ledger.iterdir())
    last.rename(folder.path / "moved")
    with pytest.raises(InputError, match="but 3 were released"):
        plain.start("c")
    (folder.path / "moved").rename(last)

    assert asker.train(3) == replies[-1]
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(journal.Journal, "store", crash)
        asker.train(4)
    kill(plain, "c", monkeypatch)
    assert (asker.train(4).header["stretch"], plain.charged("c")) == ([3, 4, 1], 5)
    plain.end("c")
    assert json.loads(folder.report.read_text())["epsilon"] == runs.read_report(folder.path)["epsilon"]


@pytest.mark.slow
def test_bands_and_phases_keep_their_epsilon_through_an_absence_a_retry_and_a_kill(tiny, monkeypatch):
    """Their proof needs a silo's draws to be numbered in one series, whatever the rounds, and all to be charged."""
    drawn, noise_key, asked = [], Secret.noise_key, collections.Counter()
    own = (*PLAIN, "debug.seed=null")

    def handle(request):
        header = wire.unpack(request).header
        moment = header["kind"], header.get("task", {}).get("round")
        asked[moment] += 1
        if moment == ("train", 1) or (moment == ("mask", 2) and asked["train", 2] == 1):
            return None
        if moment == ("train", 4):
            kill(silos, "c", monkeypatch)
            silos.start("c", *banded)
        with monkeypatch.context() as patch:
            patch.setattr(Secret, "noise_key", lambda secret, draw: drawn.append(draw) or noise_key(secret, draw))
            return silos.handle("c", request)

    banded = ("privacy.steps=6", "privacy.bands=3", *PHASES)
    with Silos(tiny, *own) as silos:
        silos.start("c", *banded)
        transport = LocalTransport({"a": silos.handlers["a"], "b": silos.handlers["b"], "c": handle})
        result = serve(silos, *ADAM, "federation.rounds=6", "federation.secure_aggregation=true", transport=transport)
    assert taking_part(result) == ["abc", "ab", "ab", "abc", "abc", "abc"]
    mechanism = RunFolder(tiny.folder / "c").open_ledger().plan.mechanism
    assert (mechanism.bands, len(mechanism.phases), drawn, silos.charged("c")) == (3, 2, [0, 1, 2, 3, 4], 5)
    assert result.private and result.silos["c"]["epsilon"] == accounting.epsilon(mechanism, 5)


@pytest.mark.slow
def test_a_silo_chooses_its_bands_and_keeps_them_on_a_resume(tiny):
    auto = ("privacy.bands=auto", "privacy.steps=24", "privacy.batch_size=4", "privacy.epsilon=8")
    auto += ("privacy.noise_multiplier=null", "privacy.max_batch_size=null", "debug.seed=null")
    with Silos(tiny, *PLAIN, *auto) as silos:
        for rounds in (1, 2):
            silos.start("c")
            result = serve(silos, *ADAM, f"federation.rounds={rounds}", "federation.quorum=1", **only(silos, "c"))
    mechanism = RunFolder(tiny.folder / "c").open_ledger().plan.mechanism
    assert mechanism.bands > 1 and result.silos["c"]["epsilon"] == accounting.epsilon(mechanism, 2)


@pytest.mark.slow
def test_later_rounds_leave_no_more_than_a_row_and_a_charge(shared, tmp_path):
    def sizes(rounds):
        serve(shared, *ADAM, f"run.dir={tmp_path}", f"federation.rounds={rounds}")
        paths = [*tmp_path.glob("server/**/*"), *shared.tiny.folder.glob("c/**/*")]
        return [path.stat().st_size for path in paths if path.is_file() and path.parent.name != "ledger"]

    early, late = sizes(2), sizes(12)
    assert len(late) == len(early) and sum(late) < sum(early) + 100


def test_each_round_shows_its_loss_and_the_end_draws_them(shared, tmp_path, caplog):
    scored = f"data.heldout={shared.tiny.data}/heldout", "federation.scored_sequences=4", "train.microbatch_size=8"
    with caplog.at_level(logging.INFO, "vaultgemma"):
        for stop in (2, 3):
            own = f"run.dir={tmp_path}", "federation.rounds=3", f"federation.stop_after={stop}"
            result = serve(shared, *ADAM, *scored, *own)
            with (tmp_path / "metrics.jsonl").open("a") as file:
                file.write('{"round": 9, "heldout_loss": 1}\n' * (3 - stop))  # As a kill before a save leaves it.
    rows = [json.loads(line) for line in Path(result.run_dir, "metrics.jsonl").read_text().splitlines()]
    assert [row.get("heldout_sequences") for row in rows] == [4, 4, None]
    for row in rows:
        assert f"round {row['round']}/3  3 of 3 silos  held-out loss {row['heldout_loss']:.3f}" in caplog.text
    drawn, _ = plot.read(tmp_path / "loss.png")
    assert drawn[plot.LOSS] == pytest.approx({row["round"]: row["heldout_loss"] for row in rows}, abs=1e-3)
    assert result.heldout_loss == rows[-1]["heldout_loss"]


def test_a_silo_with_adam_is_never_asked_to_train_for_the_servers_optimizer(shared, tmp_path):
    def with_adam(request):
        header, _ = wire.unpack(shared.handle("a", request))
        header["profile"]["optimizer"]["name"] = "adamw"
        assert header["kind"] == "hello"
        return wire.pack(**header)

    with pytest.raises(InputError, match=r"needs optimizer\.name=sgd"):
        serve(shared, *ADAM, f"run.dir={tmp_path}", transport=LocalTransport({"a": with_adam}))
