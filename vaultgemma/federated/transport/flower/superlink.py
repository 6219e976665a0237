"""Flower's SuperLink in a thread of the server, with only the routes that a registered silo needs.

`flower-superlink` serves its control and runtime APIs on the silos' port, and whoever reaches them can run code.
"""

import base64
import contextlib
import dataclasses
import logging
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import uvicorn
from flwr.app import Message, Metadata
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.object_store import NoObjectInStoreError
from flwr.superlink.main import create_app
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.federated.transport import socket as sockets
from vaultgemma.federated.transport.flower import keys, objects
from vaultgemma.federated.transport.flower.setup import Address
from vaultgemma.federated.transport.messages import Delivery

_ROUTES = {
    "/v1/fleet/activate-node",
    "/v1/fleet/deactivate-node",
    "/v1/fleet/send-node-heartbeat",
    "/v1/fleet/pull-messages",
    "/v1/fleet/pull-object",
    "/v1/fleet/confirm-message-received",
    "/v1/fleet/push-messages",
    "/v1/fleet/push-object",
}
_HEADERS = 2**20  # Bytes that a message may have beyond its piece of the weights.
_LIFETIME = 365 * 86_400  # Seconds. The server keeps its own timeouts, and Flower's would drop a round of 12 hours.
_TICK = 0.02  # Seconds between looks for replies.
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(address: Address, folder: Path, names: list[str], piece_bytes: int) -> Iterator["FlowerTransport"]:
    """A transport to the silos of these names, whose public keys lie in `folder` beside the server's pair."""
    check_range("federation.piece_bytes", piece_bytes, at_most=sockets.MAX_FRAME // 2)
    certificate, key = keys.server_pair(folder)
    public_keys = keys.registered(folder, names)
    app = create_app()
    app.state.enable_supernode_auth = True
    app.user_middleware.append(Middleware(_own_replies_only))  # Last, so it sees requests parsed and authenticated.
    state = app.state.linkstate_factory.state()
    nodes = {name: state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_keys[name], 0) for name in names}
    gate = _gate(app, set(public_keys.values()), piece_bytes + _HEADERS)
    with (
        _bound(address) as listener,
        _serving(gate, listener, certificate, key),
        FlowerTransport(state, nodes) as transport,
    ):
        _log.info("Listening on %s for %s.", address, ", ".join(names))
        yield transport


def _gate(app: ASGIApp, public_keys: set[bytes], max_body: int) -> ASGIApp:
    """Flower reads a whole request, of any size, before it checks the signature."""
    known = {base64.b64encode(key).decode() for key in public_keys}
    refused: set[str] = set()

    def refusal(scope: Scope) -> int | None:
        headers = Headers(scope=scope)
        if scope["method"] != "POST" or scope["path"] not in _ROUTES:
            return 404
        if headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER) not in known:
            if (peer := scope["client"][0]) not in refused and len(refused) < 100:
                refused.add(peer)
                _log.warning("A node at %s was refused: its key is not registered.", peer)
            return 403
        length = headers.get("content-length", "")
        if "transfer-encoding" in headers or not length.isdecimal() or int(length) > max_body:
            return 413
        return None

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        status = refusal(scope)
        await (app if status is None else Response(status_code=status))(scope, receive, send)

    return gate


def _own_replies_only(app: ASGIApp) -> ASGIApp:
    """Flower checks who pushes a message, but not whom the message names as its sender, nor how large it is."""

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        request = scope.get("state", {}).get("protobuf_request")
        allowed = not isinstance(request, PushMessagesRequest) or _is_own_reply(request)
        refusal = Response("{}", status_code=400, media_type="application/json")
        await (app if allowed else refusal)(scope, receive, send)

    return check


def _is_own_reply(request: Any) -> bool:
    if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
        return False
    metadata, names = request.messages_list[0].metadata, objects.names(request.message_object_trees[0])
    is_own = metadata.src_node_id == request.node.node_id
    return is_own and len(names) == objects.OBJECTS and names[-1] == metadata.message_id


def _bound(address: Address) -> socket.socket:
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family)
    except OSError as error:
        raise InputError(
            f"The server cannot listen on {address}: {error.strerror}. Give --listen its address and a free port."
        ) from None


@contextlib.contextmanager
def _serving(app: ASGIApp, listener: socket.socket, certificate: Path, key: Path) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        interface="asgi3",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level="critical",
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
    )
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="superlink", daemon=True)
    thread.start()
    while not server.started:
        thread.join(0.01)
        if not thread.is_alive():
            raise RunError("Flower's SuperLink did not start; its reason is above.")
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@dataclasses.dataclass
class _Request:
    silo: str
    content: bytes
    run: int
    session: str | None  # When the silo's node had joined. A node that joins again has forgotten its request.
    reply: Message | None = None  # The envelope, which arrives before the content.


class FlowerTransport:
    """The server's Transport, as one Flower run on the SuperLink's state.

    A ticket is answered only by the node whose key is registered under that silo's name.
    """

    def __init__(self, state: Any, nodes: dict[str, int]) -> None:
        self._state, self._nodes = state, nodes
        self._open: dict[str, _Request] = {}
        self._seen: set[str] = set()
        self._sweeper = objects.Sweeper()
        self._heartbeat = HeartbeatSender(lambda: state.acknowledge_task_heartbeat(self._task))
        self._start_run()

    def __enter__(self) -> Self:
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop()

    def online(self) -> set[str]:
        return set(self._sessions())

    def send(self, silo: str, request: bytes) -> str:
        self._keep_running()
        for ticket, earlier in self._open.items():
            # It will be answered or given up. Copies would only pile up in memory while the silo trains.
            if (earlier.silo, earlier.content) == (silo, request):
                return ticket
        metadata = Metadata(
            run_id=self._run,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=self._nodes[silo],
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_LIFETIME,
            message_type=objects.KIND,
        )
        envelope, tree, contents = objects.split(Message(content=objects.wrap(request), metadata=metadata))
        ticket, session = envelope.metadata.message_id, self._sessions().get(silo)
        self._open[ticket] = _Request(silo, request, self._run, session)
        if session is not None:
            # Objects first, so that a node never sees a message whose content is missing.
            self._state.object_store.preregister(self._run, tree)
            for name, content in contents.items():
                self._state.object_store.put(name, content)
            self._state.store_message_ins(envelope)
        return ticket

    def receive(self, timeout: float) -> list[Delivery]:
        deadline = time.monotonic() + timeout
        while True:
            self._keep_running()
            sessions = self._sessions()
            replies = [reply for ticket in list(self._open) if (reply := self._collect(ticket, sessions))]
            if replies or time.monotonic() >= deadline:
                return replies
            time.sleep(_TICK)

    def _collect(self, ticket: str, sessions: dict[str, str]) -> Delivery | None:
        request, content = self._open[ticket], None
        is_lost = request.run != self._run or request.session is None or request.session != sessions.get(request.silo)
        if request.reply is None and request.run == self._run:
            request.reply = next(iter(self._state.get_message_res({ticket}, self._run)), None)
        if request.reply is not None:
            try:
                content = self._content(request.reply)
            except (ValueError, NoObjectInStoreError):
                is_lost = True
        if content is None and not is_lost:
            return None
        del self._open[ticket]
        self._state.delete_messages({ticket})
        self._state.object_store.delete(ticket)
        if request.reply is not None:
            self._state.object_store.delete(request.reply.metadata.message_id)
        self._sweeper.count(len(request.content) + len(content or b""))
        return Delivery(ticket, content)

    def _content(self, envelope: Message) -> bytes | None:
        """None while it is being uploaded. Raises for Flower's own error replies, and for malformed ones."""
        names = objects.names(self._state.object_store.get_object_tree(envelope.metadata.message_id))
        contents = [self._state.get_object(self._run, name) for name in names]
        return None if b"" in contents else objects.read(contents[0])

    def _sessions(self) -> dict[str, str]:
        online = self._state.get_node_info(statuses=[NodeStatus.ONLINE])
        joined = {node.node_id: node.last_activated_at for node in online}
        sessions = {name: joined[node] for name, node in self._nodes.items() if node in joined}
        for name in sorted(self._seen ^ set(sessions)):
            _log.info("Silo %s is %s.", name, "online" if name in sessions else "offline")
        self._seen = set(sessions)
        return sessions

    def _keep_running(self) -> None:
        """Flower ends a run that was silent for a minute, as ours is if the machine sleeps."""
        if not self._state.acknowledge_task_heartbeat(self._task):
            self._state.cleanup_run(self._run)
            self._start_run()

    def _start_run(self) -> None:
        # The run has no app bundle: there is no code to hand to a silo.
        self._run = self._state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self._task = self._state.get_run_info(run_ids=[self._run])[0].primary_task_id
        self._state.claim_task(self._task)
        self._state.activate_task(self._task)
