"""The server with real silos, over transports that misbehave."""

import collections
import functools
import random
import threading

import numpy as np
import pytest

from tests.federated import wire
from tests.federated.silos import Silos, serve, taking_part, vector
from tests.federated.tiny import NAMES, STEPS, Tiny
from tests.running import flip_bit
from vaultgemma import runs
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.federated.local import LocalTransport
from vaultgemma.federated.transport.messages import Delivery
from vaultgemma.privacy import accounting, report


def recording(silos, heard):
    """Handlers that note each silo's first weights and direction."""

    def handle(name, request):
        asked, reply = wire.unpack(request), wire.unpack(content := silos.handle(name, request))
        if reply.kind == "update":
            heard[name].append([np.frombuffer(message.payload, "<f4") for message in (asked, reply)])
        return content

    return {name: functools.partial(handle, name) for name in NAMES}


@pytest.fixture(scope="module")
def shared(silo_data, tmp_path_factory):
    """Silos that serve one federation after another, for tests that need no particular draws."""
    with Silos(Tiny(tmp_path_factory.mktemp("shared"), silo_data)) as silos:
        yield silos


@pytest.fixture(scope="module")
def misquoted(silo_data, tmp_path_factory):
    """Not the shared silos: a server counts steps that seem repeated, and a silo tells later servers of those too."""
    with Silos(Tiny(tmp_path_factory.mktemp("misquoted"), silo_data)) as silos:
        yield silos


def serve_plainly(silo_data, folder):
    with Silos(Tiny(folder, silo_data)) as silos:
        return serve(silos, "federation.momentum=0.5")


@pytest.fixture(scope="module")
def plain(silo_data, tmp_path_factory):
    return serve_plainly(silo_data, tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("algorithm", ["fednova", "fedavg"])
def test_a_round_is_the_formula(shared, tmp_path, algorithm):
    heard = collections.defaultdict(list)
    overrides = f"run.dir={tmp_path}", "federation.rounds=1", f"federation.algorithm={algorithm}", "silos.a.size=1000"
    result = serve(shared, *overrides, **recording(shared, heard))
    x, ends = heard["a"][0][0], [shared[name].trainer.train(None, 0) for name in NAMES]
    sizes = np.array([1000, *(Sequences(shared.tiny.data / name).units for name in "bc")])
    p, a = sizes / sizes.sum(), np.array([1, 2.5, 6.125])  # One, two and four steps with momentum 0.5.
    expected = x - (p @ a) * ((p / a) @ (x - ends)) if algorithm == "fednova" else p @ ends
    np.testing.assert_allclose(vector(result), expected, atol=1e-6)


class RoughTransport(LocalTransport):
    """It shuffles, repeats and loses requests and replies, and sometimes says that one is lost."""

    def __init__(self, handlers):
        super().__init__(handlers)
        self._random, self.largest = random.Random(0), 0

    def receive(self, timeout):
        self._random.shuffle(self._queue)
        if not self._queue:
            return []
        (ticket, _, request), luck = self._queue[0], self._random.random()
        if luck < 0.2:
            self._queue.append(self._queue[0])
        (reply,) = super().receive(timeout)
        self.largest = max(self.largest, len(request), len(reply.content))
        return [] if luck > 0.9 else [Delivery(ticket, None)] if luck > 0.8 else [reply, reply]


def test_the_weights_do_not_depend_on_the_transport(silos, plain):
    transport = RoughTransport(silos.handlers)
    overrides = "federation.piece_bytes=8000", "federation.resend_seconds=0.05", "federation.patience_seconds=300"
    result = serve(silos, "federation.momentum=0.5", *overrides, transport=transport)
    assert (result.weights_digest, result.silos) == (plain.weights_digest, plain.silos)
    assert transport.largest < 8000 + 2000


@pytest.mark.usefixtures("unrounded")
def test_the_masked_sum_equals_the_plain_one(silos, silo_data, tmp_path):
    plain = serve_plainly(silo_data, tmp_path / "plain")
    result = serve(
        silos, "federation.momentum=0.5", "federation.secure_aggregation=true", "federation.piece_bytes=20000"
    )
    np.testing.assert_allclose(vector(result), vector(plain), atol=1e-6)
    assert result.silos == plain.silos


def test_a_server_that_crashes_in_a_round_resumes_to_the_same_weights_and_charges(silos, plain):
    def crashing(request):
        reply = silos.handle("c", request)
        if silos.charged("c") == 8:
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        serve(silos, "federation.momentum=0.5", c=crashing)
    with pytest.raises(InputError, match="has written no model yet"):
        runs.read_model(silos.tiny.folder / "server")
    with pytest.raises(InputError, match=r"model\.mlp_width, the shared weights changed"):
        serve(silos, "model.mlp_width=8")
    silos.start("c")
    result = serve(silos, "federation.momentum=0.5")
    assert (result.weights_digest, result.silos) == (plain.weights_digest, plain.silos)


def test_a_damaged_round_is_done_again_and_paid_for_again(shared, tmp_path):
    before = serve(shared, f"run.dir={tmp_path}")
    newest = max((tmp_path / "server").glob("0*"))
    flip_bit(newest / "arrays.bin")
    after = serve(shared, f"run.dir={tmp_path}", "federation.compression=int8")
    assert (after.rounds, after.silos["c"]["steps"]) == (2, before.silos["c"]["steps"] + 4)


def test_each_epsilon_covers_all_of_a_silos_steps_and_a_spent_silo_stops(tiny):
    """Five rounds. The silo a is absent once, b restarts, and c has a budget for under three rounds."""
    requests = collections.Counter()

    def handle(name, request):
        asked = wire.unpack(request).header.get("task", {}).get("round")
        requests[name] += 1
        if (name, asked) == ("b", 3):
            silos.start("b", "silo.local_steps=24")
        return None if (name, asked) == ("a", 1) else silos.handle(name, request)

    with Silos(tiny, "debug.seed=null") as silos:
        silos.start("b", "silo.local_steps=24")
        silos.start("c", "silo.local_steps=50")
        handlers = {name: functools.partial(handle, name) for name in NAMES}
        result = serve(silos, "federation.rounds=5", transport=LocalTransport(handlers))
    assert taking_part(result) == ["abc", "bc", "abc", "ab", "ab"]
    assert requests["c"] == 4 and [silo["retired"] for silo in result.silos.values()] == [False, True, True]
    spent = []
    for name, steps in zip(NAMES, (4, 120, 120), strict=True):
        spent.append((RunFolder(tiny.folder / name).open_ledger().plan.mechanism, steps))
        assert result.silos[name]["steps"] == steps == silos.charged(name)
        assert (
            result.silos[name]["epsilon"]
            == accounting.epsilon(*spent[-1])
            == runs.read_report(tiny.folder / name)["epsilon"]
        )

    guarantee = runs.read_report(result.run_dir)
    assert guarantee["private"] and guarantee["epsilon"] == result.epsilon == accounting.composed(spent, 1e-4)
    assert all("bears the" in words for words in (report.in_words(guarantee), str(result)))


def scaled(factor):
    return lambda header, payload: (np.frombuffer(payload, "<f4") * np.float32(factor)).tobytes()


def changing(key, change):
    def edit(header, payload):
        header[key] = change(header[key])
        return payload

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (scaled(np.nan), "not finite"),
        (scaled(100), "max_scale allows"),
        (lambda header, payload: bytes(payload) + bytes(4), "bytes instead of"),
        (changing("task", lambda _: "older"), "to another round"),
        (changing("stretch", lambda old: [*old[:2], 40]), "not its plan"),
        (changing("stretch", lambda old: [old[0], old[1] + 1, 1]), "has not paid"),
        (changing("stretch", lambda old: [old[0] - 1, old[1] - 1, 1]), "in the model already"),
        (changing("profile", lambda old: old | {"spending": old["spending"] | {"draws": 0}}), "has gone back"),
        (changing("profile", lambda old: old | {"optimizer": {"decay": 3}}), "malformed"),
        (changing("profile", lambda old: old | {"local_steps": 2}), "the server's plan has 1"),
    ],
)
def test_a_bad_update_is_left_out(misquoted, tmp_path, caplog, edit, words):
    def bad(request):
        header, payload = wire.unpack(content := misquoted.handle("a", request))
        if wire.unpack(request).header.get("task", {}).get("round") != 1:
            return content
        payload = edit(header, payload)
        return wire.pack(payload=payload, **header)

    transport = LocalTransport({"a": bad, "b": misquoted.handlers["b"]})
    overrides = f"run.dir={tmp_path}", "silos.a.local_steps=1", "federation.quorum=1"
    result = serve(misquoted, *overrides, transport=transport)
    assert taking_part(result) == ["ab", "b"] and words in caplog.text


def test_a_silo_with_another_model_or_a_wild_rate_is_never_asked_to_train(shared, tmp_path):
    def hello(name, edit):
        def handle(request):
            header, _ = wire.unpack(shared.handle(name, request))
            assert header["kind"] == "hello"
            edit(header)
            return wire.pack(**header)

        return handle

    misshapen = hello("a", lambda header: header["identity"]["the shared weights"]["embedding.table"].reverse())
    wild = hello("c", lambda header: header["profile"]["optimizer"].update(learning_rate=5.0))
    with pytest.raises(RunError, match=r"Round 1 has failed 4 times.*about the shared weights.*learning rate"):
        serve(shared, f"run.dir={tmp_path}", a=misshapen, c=wild)


def test_silos_take_turns_and_a_stop_keeps_the_rounds_so_far(shared, tmp_path):
    overrides = f"run.dir={tmp_path}", "federation.participants=2", "federation.rounds=3"
    assert not serve(shared, *overrides, "federation.stop_after=1").finished
    stop, trained = threading.Event(), []

    def handle(name, request):
        trained.append(wire.unpack(request).kind == "train")
        if sum(trained) == 2:
            stop.set()
        return shared.handle(name, request)

    transport = LocalTransport({name: functools.partial(handle, name) for name in NAMES})
    assert serve(shared, *overrides, transport=transport, stop=stop).rounds == 1
    result = serve(shared, *overrides)
    assert result.finished and sorted(taking_part(result)) == ["ab", "ac", "bc"]


def test_a_slow_silo_that_would_dominate_the_noise_gets_a_warning(shared, tmp_path, caplog):
    equal = [f"run.dir={tmp_path}", "federation.stop_after=0", *(f"silos.{name}.size=1" for name in NAMES)]
    serve(shared, *equal, "silos.a.size=1", "silos.b.size=2", "silos.c.size=4")
    assert not caplog.text
    serve(shared, *equal)
    assert "The silo a has 33% of the weight, and would add 56% of the noise" in caplog.text


def test_a_dropout_under_masks_is_retried_with_new_updates(shared, tmp_path):
    masks, before = [], shared["a"].trainer.draws

    def dropping(request):
        masks.append(wire.unpack(request).kind == "mask")
        return None if any(masks) else shared.handle("c", request)

    overrides = f"run.dir={tmp_path}", "federation.rounds=1", "federation.secure_aggregation=true"
    result = serve(shared, *overrides, c=dropping)
    assert taking_part(result) == ["ab"]
    assert result.silos["a"]["steps"] == shared.charged("a") == before + 2 * STEPS["a"]


def test_a_masked_vector_that_spoils_the_sum_is_never_applied(shared, tmp_path):
    def spoiling(request):
        header, payload = wire.unpack(shared.handle("a", request))
        return wire.pack(payload=bytes(len(payload)), **header)

    with pytest.raises(RunError, match="Round 1 has failed"):
        serve(shared, f"run.dir={tmp_path}", "federation.secure_aggregation=true", "federation.retries=0", a=spoiling)


def test_buffered_rounds_discount_stale_updates_and_drop_older_ones(shared, tmp_path, caplog):
    heard, overrides = collections.defaultdict(list), ("federation.buffer=1", "federation.staleness_exponent=1")
    result = serve(shared, f"run.dir={tmp_path}/one", *overrides, **recording(shared, heard))
    first, second = taking_part(result)
    (x, fresh), (same, stale), work = heard[first][0], heard[second][0], {"a": 0.1, "b": 0.25, "c": 0.6125}
    np.testing.assert_array_equal(x, same)
    np.testing.assert_allclose(vector(result), x - work[first] * fresh - work[second] * stale / 2, atol=1e-6)
    assert all(result.silos[name]["steps"] == shared.charged(name) for name in NAMES)

    result = serve(shared, f"run.dir={tmp_path}/two", *overrides, "federation.max_staleness=0")
    assert taking_part(result) == [first, first] and "too stale" in caplog.text
