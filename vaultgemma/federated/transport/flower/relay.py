"""A silo's Flower node, which carries bytes between the server and the trainer's socket. It imports no JAX.

`flower-supernode` downloads its ClientApp from the server and runs it. This node has one ClientApp, built in, and
never asks for another.
"""

import contextlib
import functools
import logging
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from vaultgemma.errors import InputError
from vaultgemma.federated.transport import socket as sockets
from vaultgemma.federated.transport.flower import keys, objects
from vaultgemma.federated.transport.flower.setup import Address

_PAUSE = 1.0  # Seconds between attempts to connect, and the most between two looks for a request.
_log = logging.getLogger(__name__)


class _NotYetError(Exception):
    """The server will probably accept this node later."""


def relay(server: Address, certificate: Path, key: Path, socket: Path, stop: threading.Event) -> None:
    """Relay until `stop` is set. The node is online only while its trainer is, and waits for either side to return."""
    public_key = keys.public_bytes(keys.silo_key(key).public_key())
    say = functools.lru_cache(maxsize=1)(_log.info)  # Not the same line twice in a row.

    def carry(fleet: FleetHttpClient, trainer: sockets.Connection) -> None:
        while True:
            try:
                with joined(fleet, public_key) as node:
                    say(f"Relaying between {server} and {socket}.")
                    _answer(fleet, node, trainer)
            except (httpx.HTTPError, _NotYetError, ValueError) as error:
                say(f"Waiting for the server at {server}: {_reason(error, certificate)}.")
            trainer.idle(_PAUSE)

    with client(server, certificate, key) as fleet:
        while not stop.is_set():
            try:
                with sockets.connected(socket, stop) as trainer:
                    carry(fleet, trainer)
            except sockets.ClosedError as error:
                if not stop.wait(_PAUSE):
                    say(f"Waiting for the trainer at {socket}: {error}.")


def client(server: Address, certificate: Path, key: Path) -> FleetHttpClient:
    """A client that signs with `key`, and trusts `certificate` alone."""
    tls, private = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), keys.silo_key(key)
    tls.load_verify_locations(cadata=keys.trusted(certificate))
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    signing = NodeAuthHttpInterceptor(private, private.public_key())
    fleet = FleetHttpClient(f"https://{server}", interceptors=[signing], verify=tls, timeout=60)
    fleet._client.follow_redirects = False  # The server could otherwise send requests into the silo's network.
    return fleet


@contextlib.contextmanager
def joined(fleet: FleetHttpClient, public_key: bytes) -> Iterator[Node]:
    """This silo's node, online."""
    node, left = Node(node_id=_activate(fleet, public_key)), threading.Event()

    def beat() -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        while not left.wait(HEARTBEAT_MIN_INTERVAL / 3):
            with contextlib.suppress(httpx.HTTPError, ValueError):
                fleet.SendNodeHeartbeat(request)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield node
    finally:
        left.set()
        heart.join()  # A late heartbeat would put the node back online.
        with contextlib.suppress(httpx.HTTPError, ValueError):
            fleet.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node.node_id))


def pull(fleet: FleetHttpClient, node: Node) -> Message | None:
    response = fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=node))
    if not response.messages_list or not response.message_object_trees:
        return None
    metadata = message_from_proto(response.messages_list[0]).metadata
    place, name = {"node": node, "run_id": metadata.run_id}, objects.names(response.message_object_trees[0])[0]
    content = objects.read(fleet.PullObject(message_pb2.PullObjectRequest(**place, object_id=name)).object_content)
    fleet.ConfirmMessageReceived(
        message_pb2.ConfirmMessageReceivedRequest(**place, message_object_id=metadata.message_id)
    )
    return Message(content=objects.wrap(content), metadata=metadata)


def push(fleet: FleetHttpClient, node: Node, reply: Message) -> None:
    envelope, tree, contents = objects.split(reply)
    parts = {"messages_list": [message_to_proto(envelope)], "message_object_trees": [tree]}
    response = fleet.PushMessages(fleet_pb2.PushMessagesRequest(node=node, **parts))
    place = {"node": node, "run_id": reply.metadata.run_id, "session_id": response.session_id}
    for name in contents.keys() & response.objects_to_push:
        fleet.PushObject(message_pb2.PushObjectRequest(**place, object_id=name, object_content=contents[name]))


def _answer(fleet: FleetHttpClient, node: Node, trainer: sockets.Connection) -> None:
    app, sweeper = ClientApp(), objects.Sweeper()

    @app.query()
    def forward(request: Message, _: Context) -> Message:
        reply = trainer.ask(content := objects.unwrap(request))
        sweeper.count(len(content) + len(reply))
        return Message(objects.wrap(reply), reply_to=request)

    answered = time.monotonic()
    while True:
        if request := pull(fleet, node):
            push(fleet, node, app(request, Context(request.metadata.run_id, node.node_id, {}, RecordDict(), {})))
            answered = time.monotonic()
        # The next piece of a model follows at once, but the next round may take hours.
        trainer.idle(min(_PAUSE, 0.02 + (time.monotonic() - answered) / 4))


def _activate(fleet: FleetHttpClient, public_key: bytes) -> int:
    request = fleet_pb2.ActivateNodeRequest(public_key=public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
    try:
        return fleet.ActivateNode(request).node_id
    except httpx.HTTPStatusError as error:
        match error.response.status_code:
            case httpx.codes.FORBIDDEN:
                raise InputError(
                    f"The server refuses this silo: its key is not registered (SHA-256 {keys.fingerprint(public_key)})."
                    " Check --key, or have NAME.pub put in the server's keys folder and NAME in its config."
                ) from None
            case httpx.codes.UNAUTHORIZED:
                raise _NotYetError("it finds this machine's clock over 5 seconds fast or 5 minutes slow") from None
            case httpx.codes.PRECONDITION_FAILED:
                raise _NotYetError("another relay has this key, or had it in the last 20 seconds") from None
        raise


def _reason(error: Exception, certificate: Path) -> str:
    """Why the server could not be used. Raises if waiting will not help."""
    if isinstance(error, InputError):
        raise error
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        raise InputError(
            f"The server's certificate does not pass against {certificate}: {cause.verify_message.rstrip('.')}. "
            "Get its current server.crt, and use a name or address that `server-key` was given."
        ) from None
    if isinstance(error, httpx.HTTPStatusError):
        return f"it answers with status {error.response.status_code}"
    return str(error).rstrip(".") or type(error).__name__
