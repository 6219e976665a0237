"""One real silo, and a server that may be wrong or hostile."""

import hashlib
import itertools
import json
import types

import jax
import numpy as np
import pytest

from tests.federated import wire
from tests.federated.silos import Asker, Silos
from tests.federated.tiny import Tiny
from tests.running import flip_bit, prepare_text
from vaultgemma import runs
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.federated import journal, masking, silo, trainer
from vaultgemma.privacy import report
from vaultgemma.train import loop, memory, saving
from vaultgemma.train.preflight import Options


class Crash(BaseException):
    pass


def crash(*_):
    raise Crash


@pytest.fixture(scope="module")
def unbroken(silo_data, tmp_path_factory):
    """The directions of three rounds."""
    with Silos(Tiny(tmp_path_factory.mktemp("unbroken"), silo_data)) as silos:
        asker = Asker(silos)
        return [asker.direction(round) for round in (1, 2, 3)]


def test_no_request_gets_a_second_release_without_a_second_charge(silos):
    asker = Asker(silos)
    first = asker.train(1)
    assert (asker.train(1), silos.charged("c")) == (first, 4)
    silos.start("c")
    assert (asker.train(1), asker.train(1, turn=9), silos.charged("c")) == (first, first, 4)

    altered = [asker.train(1, weights=asker.weights + 1), asker.train(1, compression="int8"), asker.train(0, turn=1)]
    assert [(reply.kind, reply.payload) for reply in altered] == [("stale", b"")] * 3
    second = asker.train(2)
    assert (asker.train(1).kind, silos.charged("c")) == ("stale", 8)

    rewound = asker.train(1, turn=3)
    assert (rewound.header["stretch"], silos.charged("c")) == ([8, 8, 4], 12)
    assert len({bytes(reply.payload) for reply in (first, second, rewound)}) == 3

    flip_bit(silos.tiny.folder / "c" / "rounds" / "reply.bin")
    silos.start("c")
    assert (asker.train(1, turn=4).header["stretch"], silos.charged("c")) == ([12, 12, 4], 16)


def test_bad_requests_get_an_error_and_cost_nothing(silos):
    asker = Asker(silos)
    headless = b"\2\0\0\0[]"
    raw = [b"", b"x" * 99, hashlib.sha256(headless).digest() + headless, wire.pack("train"), wire.pack("shell")]
    replies = [wire.unpack(silos.handle("c", request)) for request in raw] + [
        asker.train(1, weights=asker.weights * np.nan),
        asker.train(1, weights=asker.weights + np.float32(1e30)),
        asker.train(1, weights=np.tile(asker.weights, 2)),
        asker.train(1, layout="of another model"),
        asker.train(1, compression="zip"),
        asker.train(1, compression="topk", topk_fraction=0.0),
        asker.train(-1),
        asker.send("train", asker.weights[::-1].tobytes(), task=asker.task(1), turn=1, offset=0),
        asker.send("fetch", task=asker.task(1), offset=0),
        asker.send("mask", task=asker.task(1), cohort={}, share=0.5),
    ]
    assert {reply.kind for reply in replies} == {"error"}
    assert not any(str(silos.tiny.folder.parent) in reply.header["reason"] for reply in replies)
    assert silos.charged("c") == 0

    wishes = {"local_steps": 50, "noise_multiplier": 0, "debug": {"seed": 3}}
    assert asker.train(1, **wishes).kind == "error"
    assert asker.send("train", asker.weights.tobytes(), task=asker.task(1), turn=1, offset=0, **wishes).kind == "error"
    (phase,) = asker.train(1).header["profile"]["spending"]["mechanism"]["phases"]
    assert (silos.charged("c"), phase["noise_multiplier"]) == (4, 2)


def test_a_header_is_the_same_whatever_the_text_the_samples_and_the_time(silos):
    def headers(*overrides):
        silos.start("c", "debug.seed=null", "silo.size=9", *overrides)
        asker = Asker(silos)
        text = json.dumps([asker.send("greet").header, asker.train(1).header])
        spending = asker.send("greet").header["profile"]["spending"]
        return text.replace(spending["run_id"], "").replace(spending["data_id"], "")

    folder = silos.tiny.folder
    prepare_text(silos.tiny.data.joinpath("c.txt").read_text().upper(), folder / "upper")
    assert headers() == headers(f"run.dir={folder}/other", f"data.train={folder}/upper")


def test_a_reply_waits_for_the_end_of_its_period(silos, monkeypatch):
    opened, waits = silos.start("c", "silo.round_seconds=1000"), []
    monkeypatch.setattr(silo, "time", types.SimpleNamespace(monotonic=iter([50.0, 1350.0]).__next__))
    monkeypatch.setattr(opened.stop, "wait", waits.append)
    assert (Asker(silos).train(1).kind, waits) == ("update", [700])


def test_a_crash_before_the_reply_is_stored_costs_nothing_more(silos, unbroken, monkeypatch):
    asker = Asker(silos)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(journal.Journal, "store", crash)
        asker.train(1)
    silos.start("c")
    np.testing.assert_array_equal(asker.direction(1), unbroken[0])
    assert silos.charged("c") == 4


def test_a_crash_between_the_charge_and_the_checkpoint_is_paid_for_twice(silos, monkeypatch):
    silos.start("c", "train.checkpoint_every=2")
    asker, saves = Asker(silos), iter([saving.Saver.save, crash])
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(saving.Saver, "save", lambda *given, **notes: next(saves)(*given, **notes))
        asker.train(1)
    silos.start("c")
    assert (asker.train(1).header["stretch"], silos.charged("c")) == ([2, 4, 4], 8)


def test_a_stop_in_the_middle_of_a_round_releases_nothing_and_loses_nothing(silos, unbroken, monkeypatch):
    asker = Asker(silos)
    monkeypatch.setattr(silos["c"].trainer._run.progress, "stepped", lambda *_: silos["c"].stop.set())
    stopped = asker.train(1)
    assert (stopped.kind, stopped.payload, silos.charged("c")) == ("stopping", b"", 2)  # One step was sent ahead.
    silos.start("c")
    np.testing.assert_array_equal(asker.direction(1), unbroken[0])
    assert silos.charged("c") == 4


def test_error_feedback_survives_a_restart(silos, unbroken):
    asker = Asker(silos)
    first = asker.direction(1, compression="topk")
    silos.start("c")
    sent = first + asker.direction(2, compression="int8") + asker.direction(3)
    assert np.count_nonzero(first) < 0.11 * first.size
    np.testing.assert_allclose(sent, sum(unbroken), atol=1e-6)


def test_personal_weights_stay_in_the_silo_and_survive_a_restart(tiny):
    def after_two_rounds(name, restart):
        with Silos(tiny, "silo.personal=final_norm.*, *.mlp.*", f"run.dir={tiny.folder / name}") as silos:
            asker = Asker(silos)
            assert not any("mlp." in name for name in asker.send("greet").header["identity"]["the shared weights"])
            asker.train(1)
            if restart:
                silos.start("c")
            return asker.direction(2), np.array(silos["c"].trainer._paid.state.weights["final_norm.scale"])

    straight, resumed = after_two_rounds("straight", False), after_two_rounds("resumed", True)
    assert straight[1].all()  # They began at zero.
    jax.tree.map(np.testing.assert_array_equal, straight, resumed)


def test_an_update_is_masked_for_one_cohort_and_never_sent_plain(silos):
    asker, peer, third = Asker(silos), masking.Masker().public, masking.Masker().public
    trained, task = asker.train(1, secure=True), asker.task(1, secure=True)
    assert (trained.payload, asker.send("fetch", task=task, offset=0).kind) == (b"", "error")
    assert asker.send("fetch", task=asker.task(1), offset=0).kind == "error"
    cohort = {"a": peer, "b": third, "c": trained.header["key"]}
    masked = asker.send("mask", task=task, cohort=cohort, share=0.5)

    silos.start("c")
    assert asker.train(1, secure=True).header["key"] == cohort["c"]
    assert asker.send("mask", task=task, cohort=cohort, share=0.5) == masked
    smaller = {"a": peer, "c": cohort["c"]}
    for other in ({"cohort": smaller, "share": 0.5}, {"cohort": cohort, "share": 0.25}):
        assert asker.send("mask", task=task, **other).kind == "error"
    keys = [asker.train(1, turn=turn, secure=True, attempt=turn).header["key"] for turn in (2, 3)]
    assert (len({cohort["c"], *keys}), silos.charged("c")) == (3, 12)


def test_silos_with_one_debug_seed_share_no_noise(silos, unbroken):
    silos.start("b", "silo.local_steps=4", f"data.train={silos.tiny.data}/c")
    assert abs(np.corrcoef(Asker(silos, "b").direction(1), unbroken[0])[0, 1]) < 0.05


def test_a_silos_folder_says_that_its_weights_descend_from_others(silos):
    silos.start("c", "debug.seed=null")
    Asker(silos).train(1)
    silos.end("c")
    folder = silos.tiny.folder / "c"
    guarantee = runs.read_report(folder)
    assert guarantee["private"] and runs.read_model(folder).lineage.foreign == ("the other silos of c's federation",)
    assert all(words in report.in_words(guarantee) for words in ("other silos", "bears the composed ε"))
    with pytest.raises(InputError, match="holds the silo c"):
        loop.train(trainer.planned(silos.tiny.silo("c", "privacy.steps=120"), None)[0], devices=jax.devices()[:1])
    with pytest.raises(InputError, match="holds the silo c"):
        silos.start("c", "silo.name=d")


def test_steps_are_fitted_on_full_synthetic_batches_and_kept_on_a_resume(tiny, monkeypatch):
    config, fit, batches = tiny.silo("c", "silo.local_steps=auto", "silo.round_seconds=25.5"), memory.fit_run, []

    def watched(*arguments):
        size, step = fit(*arguments)
        return size, lambda state, batch, *rest: batches.append(batch) or step(state, batch, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(memory, "fit_run", watched)
        patch.setattr(Sequences, "read", crash)
        patch.setattr(trainer, "time", types.SimpleNamespace(perf_counter=itertools.count(0, 0.5).__next__))
        run, steps = trainer.planned(config, jax.devices()[:1])
    assert (steps, run.privacy.steps) == (40, 120)
    assert [int(batch.is_real.sum()) for batch in batches] == [48] * 4

    with loop.opened(run, Options(devices=jax.devices()[:1], driver="c")):
        monkeypatch.setattr(trainer, "step_seconds", crash)
    assert trainer.planned(config, None) == (run, 40)


def test_the_first_weights_do_not_stay_on_the_devices_beside_the_servers(silos):
    first = silos["c"].trainer._paid.state.weights
    Asker(silos).train(1)
    assert all(weight.is_deleted() for weight in first.values())
