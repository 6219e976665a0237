"""The real SuperLink and relay, in threads, with TLS on loopback. The trainers only sign their names."""

import contextlib
import copy
import http.client
import logging
import os
import socket

import pytest

from tests.federated.deployed import free_address, make_keys, running, short_folder, until
from vaultgemma.errors import InputError
from vaultgemma.federated.transport import socket as sockets
from vaultgemma.federated.transport.flower import keys, setup
from vaultgemma.federated.transport.messages import Delivery

pytestmark = pytest.mark.extras
pytest.importorskip("flwr")
setup.import_flower()

import httpx  # noqa: E402
from flwr.app import Message  # noqa: E402

from vaultgemma.federated.transport.flower import objects, relay, superlink  # noqa: E402

PIECE = 2**16


class Site:
    def __init__(self, folder):
        self.folder, self.address = make_keys(folder, ["a", "b", "stranger"]), free_address()

    def server(self):
        return superlink.listening(self.address, self.folder, ["a", "b"], PIECE)

    @contextlib.contextmanager
    def trainer(self, name):
        with (
            sockets.listening(self.folder / name) as listener,
            running(sockets.serve, listener, lambda request: name.encode() + request),
        ):
            yield

    def relay(self, name, certificate="server.crt", address=None):
        files = (self.folder / file for file in (certificate, f"{name}.key", name))
        return running(relay.relay, address or self.address, *files)

    @contextlib.contextmanager
    def node(self, name):
        """A node that the test drives by hand."""
        with (
            relay.client(self.address, self.folder / "server.crt", self.folder / f"{name}.key") as fleet,
            relay.joined(fleet, (self.folder / f"{name}.pub").read_bytes()) as node,
        ):
            yield fleet, node


@pytest.fixture
def site():
    with short_folder() as folder:
        yield Site(folder)


def ask(transport, silo, request):
    until(lambda: silo in transport.online())
    ticket = transport.send(silo, request)
    (reply,) = transport.receive(300)
    assert reply.ticket == ticket
    return reply.content


def answer(request, content):
    return Message(objects.wrap(content), reply_to=request)


def test_each_request_reaches_its_own_silo_and_leaves_nothing_in_memory(site):
    with site.server() as transport, site.trainer("a"), site.relay("a"), site.trainer("b"), site.relay("b"):
        until(lambda: transport.online() == {"a", "b"})
        requests = [(silo, request) for request in (b"", b"same", b"same", os.urandom(PIECE)) for silo in "ab"]
        expected = {transport.send(silo, request): silo.encode() + request for silo, request in requests}
        assert len(expected) == len(set(requests))  # A repeat of an open request is not sent.
        replies = []
        until(lambda: replies.extend(transport.receive(1)) or len(replies) == len(expected))
        assert dict(replies) == expected
        assert ask(transport, "a", b"same") == b"asame"
        assert len(transport._state.object_store) == len(transport._state.message_ins_store) == 0


def test_the_server_the_relay_and_the_trainer_may_start_and_restart_in_any_order(site):
    with site.relay("a") as relaying:
        with site.trainer("a"), site.server() as transport:
            assert ask(transport, "a", b"1") == b"a1"
        with site.server() as transport:
            with site.trainer("a"):
                assert ask(transport, "a", b"2") == b"a2"
            until(lambda: not transport.online())
        with site.trainer("a"):
            for _ in range(2):
                with site.server() as transport:
                    assert ask(transport, "a", b"3") == b"a3"
    assert relaying.result() is None


def test_a_request_that_cannot_be_answered_is_given_up_at_once(site):
    with site.server() as transport:
        ticket = transport.send("a", b"to a silo that is offline")
        assert transport.receive(300) == [Delivery(ticket, None)]
        with site.node("a") as node:
            ticket = transport.send("a", b"to a relay that restarts")
            relay.pull(*node)
        with site.node("a") as node:
            assert transport.receive(300) == [Delivery(ticket, None)]
            ticket = transport.send("a", b"to a node that answers nonsense")
            reply = answer(relay.pull(*node), b"")
            reply.content["vaultgemma"]["content"] = 1
            relay.push(*node, reply)
            assert transport.receive(300) == [Delivery(ticket, None)]
        assert len(transport._state.object_store) == 0


def test_a_server_that_slept_past_its_runs_end_goes_on(site):
    with site.server() as transport, site.node("a") as node:
        ticket = transport.send("a", b"before")
        for record in transport._state.task_token_store.values():
            record.active_until = record.active_until.replace(year=2000, day=1)
        assert transport.receive(300) == [Delivery(ticket, None)]
        ticket = transport.send("a", b"after")
        relay.push(*node, answer(relay.pull(*node), b"awake"))
        assert transport.receive(300) == [Delivery(ticket, b"awake")]


def test_an_unregistered_silo_is_refused(site, caplog):
    with site.server() as transport, site.trainer("stranger"), site.relay("stranger") as relaying:
        with pytest.raises(InputError, match="its key is not registered"):
            relaying.result(300)
        assert not transport.online()
    assert "A node at 127.0.0.1 was refused" in caplog.text


def test_a_registered_public_key_is_of_no_use_without_its_private_key(site):
    with (
        site.server() as transport,
        relay.client(site.address, site.folder / "server.crt", site.folder / "b.key") as fleet,
    ):
        fleet._interceptors[0]._public_key_bytes = public_key = (site.folder / "a.pub").read_bytes()
        with pytest.raises(Exception, match="clock"), relay.joined(fleet, public_key):
            pass
        assert not transport.online()


def test_a_silo_can_neither_read_nor_answer_anothers_request_nor_send_its_own(site):
    with site.server() as transport, site.node("a") as a, site.node("b") as b:
        ticket = transport.send("a", b"for a")
        assert relay.pull(*b) is None
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            relay.pull(b[0], a[1])
        request = relay.pull(*a)
        as_the_server = Message(content=objects.wrap(b""), metadata=copy.copy(request.metadata))
        for wrong in (answer(request, b"from b"), as_the_server):
            with pytest.raises(httpx.HTTPStatusError, match="400"):
                relay.push(*b, wrong)
        assert transport.receive(0) == []
        relay.push(*a, answer(request, b"from a"))
        assert transport.receive(300) == [Delivery(ticket, b"from a")]


def test_a_reply_far_larger_than_a_piece_is_refused(site):
    with site.server() as transport, site.node("a") as node:
        transport.send("a", b"")
        request = relay.pull(*node)
        many = answer(request, b"")
        many.content["more"] = objects.wrap(b"")["vaultgemma"]
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            relay.push(*node, many)
        with pytest.raises(httpx.HTTPError):  # The status 413, unless the server hangs up first.
            relay.push(*node, answer(request, bytes(2**21)))
        assert transport.receive(0) == []


def test_flowers_other_routes_are_closed_even_to_a_registered_silo(site):
    paths = superlink.create_app().openapi()["paths"].keys() - superlink._ROUTES
    assert {"/v1/control/start-run", "/v1/fleet/get-fab", "/v1/fleet/register-node"} < paths
    with site.server(), site.node("a") as (fleet, node):
        for path in paths:
            with pytest.raises(httpx.HTTPStatusError, match="404"):
                fleet._unary_unary(path=path, rpc_method="", request=node, response_type=type(node))


def test_the_server_speaks_only_tls(site):
    with site.server(), contextlib.closing(http.client.HTTPConnection(*site.address)) as plain:
        plain.request("GET", "/")
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            plain.getresponse()


def test_the_relay_refuses_another_certificate_and_another_name(site):
    keys.make_server_key(["127.0.0.1"], site.folder / "other", days=1)
    cases = [({"certificate": "other/server.crt"}, "self.signed")]
    cases += [({"address": site.address._replace(host="localhost")}, "mismatch")]
    with site.server() as transport, site.trainer("a"):
        for wrong, words in cases:
            with site.relay("a", **wrong) as relaying, pytest.raises(InputError, match=f"does not pass.*{words}"):
                relaying.result(300)
        assert not transport.online()


def test_the_relay_follows_no_redirect(site, caplog):
    caplog.set_level(logging.INFO, "vaultgemma")
    elsewhere = free_address()

    async def redirect(scope, receive, send):
        await superlink.Response(status_code=307, headers={"location": f"http://{elsewhere}"})(scope, receive, send)

    with (
        socket.create_server(site.address) as listener,
        superlink._serving(redirect, listener, *keys.server_pair(site.folder)),
        site.trainer("a"),
        site.relay("a"),
    ):
        until(lambda: "Waiting for the server" in caplog.text)
    assert "status 307" in caplog.text


def test_a_second_relay_with_the_same_key_waits(site, caplog):
    caplog.set_level(logging.INFO, "vaultgemma")
    with site.server() as transport, site.trainer("a"), contextlib.ExitStack() as first:
        first.enter_context(site.node("a"))
        with site.relay("a"):
            until(lambda: "another relay has this key" in caplog.text)
            first.close()
            until(lambda: "Relaying between" in caplog.text)
            assert ask(transport, "a", b"1") == b"a1"


def test_a_taken_port_is_explained(site):
    with socket.create_server(site.address), pytest.raises(InputError, match="already in use"), site.server():
        pass
