"""Silos that are restored, restarted with other settings or broken, and what that costs the others."""

import shutil

import numpy as np
import pytest

from tests.federated import wire
from tests.federated.silos import Silos, serve, taking_part, vector
from tests.federated.tiny import NAMES, STEPS, Tiny
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import RunError
from vaultgemma.federated import fednova
from vaultgemma.privacy import accounting

SECURE = "federation.secure_aggregation=true"


class Crash(BaseException):
    pass


@pytest.fixture(scope="module")
def shared(silo_data, tmp_path_factory):
    with Silos(Tiny(tmp_path_factory.mktemp("shared"), silo_data)) as silos:
        yield silos


def round_of(request):
    header = wire.unpack(request).header
    return header["task"]["round"] if header["kind"] == "train" else None


def edited(content, edit):
    header, payload = wire.unpack(content)
    edit(header)
    return wire.pack(payload=payload, **header)


def claiming(silos, name, edit):
    """A handler whose every profile is edited."""
    return lambda request: edited(silos.handle(name, request), lambda header: edit(header["profile"]))


def rounds_paid(silos):
    return np.array([silos.charged(silos[name].name) / STEPS[name] for name in NAMES])


def restoring(silos, saved, restored, *, heeds):
    """The silo c, backed up before one request to train and restored before another, and the steps it sends."""
    folder, asked, sent = silos.tiny.folder, [], []

    def handle(request):
        if round_of(request) is not None:
            if len(asked) == saved:
                silos.end("c")
                shutil.copytree(folder / "c", folder / "backup")
            if len(asked) == restored:
                silos.end("c")
                shutil.rmtree(folder / "c")
                shutil.copytree(folder / "backup", folder / "c")
            asked.append(request)
            request = request if heeds else edited(request, lambda header: header.update(charged=0))
        reply = silos.handle("c", request)
        sent.extend(wire.unpack(reply).header.get("stretch", [])[2:])
        return reply

    return handle, sent


@pytest.mark.parametrize(("saved", "heeds", "steps"), [(1, False, 12), (1, True, 8), (0, False, 12)])
def test_a_restored_silo_stays_out_and_every_step_that_it_sent_is_reported(tiny, saved, heeds, steps):
    with Silos(tiny, "debug.seed=null") as silos:
        silos.start("c")
        handle, sent = restoring(silos, saved, 2, heeds=heeds)
        with pytest.raises(RunError, match="gone back"):  # No round's save holds what this one finds.
            serve(silos, "federation.rounds=4", "federation.quorum=3", c=handle)
        result = serve(silos, "federation.rounds=4", c=handle)
    assert taking_part(result) == ["abc", "abc", "ab", "ab"]
    assert result.silos["c"]["steps"] == sum(sent) == steps
    mechanism = RunFolder(tiny.folder / "c").open_ledger().plan.mechanism
    assert result.silos["c"]["epsilon"] == pytest.approx(accounting.epsilon(mechanism, steps), rel=1e-3)


def test_steps_that_were_heard_of_under_another_task_are_a_ledger_gone_back(silos, caplog):
    silos.start("c")
    handle, sent = restoring(silos, 0, 1, heeds=False)
    overrides = SECURE, "federation.rounds=1"
    result = serve(silos, *overrides, a=unmasking(silos, "a", times=1), c=handle)
    assert taking_part(result) == ["ab"] and "gone back" in caplog.text
    assert result.silos["c"]["steps"] == sum(sent) == 8


def unmasking(silos, name, times=99):
    """A handler that trains, and then fails to mask."""
    failures = iter(range(times))

    def handle(request):
        fails = wire.unpack(request).kind == "mask" and next(failures, None) is not None
        return wire.pack("error", reason="no") if fails else silos.handle(name, request)

    return handle


def test_a_silo_that_fails_to_mask_is_left_out_of_the_retry_after_a_crash_too(shared, tmp_path):
    before, overrides = rounds_paid(shared), (f"run.dir={tmp_path}", SECURE, "federation.rounds=1")

    def crashing(request):
        reply, header = shared.handle("b", request), wire.unpack(request).header
        if header["kind"] == "mask" and header["task"]["attempt"]:
            raise Crash
        return reply

    with pytest.raises(Crash):
        serve(shared, *overrides, b=crashing, c=unmasking(shared, "c"))
    assert taking_part(serve(shared, *overrides, c=unmasking(shared, "c"))) == ["ab"]
    assert list(rounds_paid(shared) - before) == [2, 2, 1]


def test_a_silo_that_the_quorum_needs_gets_one_more_try_at_masking(shared, tmp_path):
    before, overrides = rounds_paid(shared), (f"run.dir={tmp_path}", SECURE, "federation.quorum=3")
    with pytest.raises(RunError, match="The silo c: it answers"):
        serve(shared, *overrides, c=unmasking(shared, "c"))
    assert list(rounds_paid(shared) - before) == [2, 2, 2]
    assert taking_part(serve(shared, *overrides, "federation.rounds=1", c=unmasking(shared, "c", times=1))) == ["abc"]


@pytest.mark.parametrize("key", ["zz", "00" * 32, "01" + "00" * 31, "09" * 31])
def test_a_bad_key_costs_the_others_nothing(shared, tmp_path, key):
    def bad(request):
        reply = shared.handle("c", request)
        return reply if round_of(request) is None else edited(reply, lambda header: header.update(key=key))

    before = rounds_paid(shared)
    assert taking_part(serve(shared, f"run.dir={tmp_path}", SECURE, "federation.rounds=1", c=bad)) == ["ab"]
    assert list(rounds_paid(shared) - before) == [1, 1, 1]


def test_a_rate_is_checked_after_a_restart_and_a_mended_silo_returns(shared, tmp_path):
    wild = claiming(shared, "c", lambda profile: profile["optimizer"].update(learning_rate=100.0))

    def restarted(request):
        return wild(request) if round_of(request) in (1, 2) else shared.handle("c", request)

    result = serve(shared, f"run.dir={tmp_path}", "federation.rounds=4", c=restarted)
    assert taking_part(result) == ["abc", "ab", "ab", "abc"]


@pytest.mark.parametrize(
    ("adams", "rate", "expected"), [("c", 100.0, "ab"), ("c", 1e-3, "abc"), ("ab", 1e-4, "abc"), ("ab", 1e-2, "abc")]
)
def test_rates_are_compared_across_optimizers(shared, tmp_path, adams, rate, expected):
    def adam(profile):
        profile["optimizer"].update(name="adamw", learning_rate=rate)

    handlers = {name: claiming(shared, name, adam) for name in adams}
    assert taking_part(serve(shared, f"run.dir={tmp_path}", "federation.rounds=1", **handlers)) == [expected]


@pytest.mark.parametrize(("steps", "agreed", "charged"), [(5, "null", 4), (5, 5, 4), (3, "null", 4), (3, 3, 7)])
def test_a_change_of_local_steps_does_not_wedge_the_round(shared, tmp_path, steps, agreed, charged):
    def crashing(request):
        reply = shared.handle("c", request)
        if round_of(request) == 0:
            raise Crash
        return reply

    before, overrides = rounds_paid(shared), (f"run.dir={tmp_path}", "federation.quorum=3", "federation.rounds=1")
    with pytest.raises(Crash):
        serve(shared, *overrides, c=crashing)
    try:
        shared.start("c", f"silo.local_steps={steps}")
        assert taking_part(serve(shared, *overrides, f"silos.c.local_steps={agreed}")) == ["abc"]
    finally:
        shared.end("c")
    assert list(rounds_paid(shared) - before) == [1, 1, charged / STEPS["c"]]


def test_an_earlier_plan_cannot_exceed_the_servers(shared, tmp_path, caplog):
    def inflate(header):
        header["profile"]["local_steps"] = 1
        if header["kind"] == "update":
            header["earlier_plan"] = True

    overrides = f"run.dir={tmp_path}", "federation.rounds=1", "silos.c.local_steps=1"
    result = serve(shared, *overrides, c=lambda request: edited(shared.handle("c", request), inflate))
    assert taking_part(result) == ["ab"] and "not its plan" in caplog.text


def test_nobody_pays_for_a_round_that_cannot_reach_its_quorum(silos, tmp_path):
    silos.start("a", "silo.local_steps=120")
    assert taking_part(serve(silos, "federation.quorum=3")) == ["abc"]
    assert serve(silos, "federation.quorum=3", f"run.dir={tmp_path}/spent").rounds == 0
    with pytest.raises(RunError, match="The silo b: it cannot be reached"):
        serve(silos, f"run.dir={tmp_path}/away", b=lambda _: None)
    assert (silos.charged("b"), silos.charged("c")) == (2, 4)


def test_a_large_length_fits_under_the_masks(tiny, monkeypatch):
    """Adam with C = 0.1, B = 4096 and σ = 1 has this noise, so rates that sum to 7 give a length of 2.9e5."""
    terms, noise = fednova.silo_terms, 0.1 / 4096

    def like_adam(*arguments):
        plain = terms(*arguments)
        return plain._replace(length=plain.length * 12 / noise, weight=noise / 12)

    monkeypatch.setattr(fednova, "silo_terms", like_adam)
    results = []
    for secure in ("false", "true"):
        with Silos(Tiny(tiny.folder / secure, tiny.data)) as silos:
            results.append(serve(silos, "federation.rounds=1", f"federation.secure_aggregation={secure}"))
    assert taking_part(results[1]) == ["abc"]
    np.testing.assert_allclose(vector(results[1]), vector(results[0]), atol=1e-6)
