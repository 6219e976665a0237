"""Flower's SuperLink in a thread of the server, with only the routes that a registered silo needs.

`flower-superlink` serves its control and runtime APIs on the silos' port, and whoever reaches them can run code.
"""

import base64
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvicorn
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.superlink.main import create_app
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vaultgemma.errors import InputError, RunError, check_range
from vaultgemma.federated.transport import socket as resident
from vaultgemma.federated.transport.flower import keys, objects
from vaultgemma.federated.transport.flower.link import FlowerLink
from vaultgemma.federated.transport.flower.setup import Address

_ROUTES = {
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat"),
        *("pull-messages", "pull-object", "confirm-message-received", "push-messages", "push-object"),
    )
}
_HEADERS = 2**20  # Bytes that a message may have beyond its piece of the weights.
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def listening(address: Address, folder: Path, names: list[str], piece_bytes: int) -> Iterator[FlowerLink]:
    """A link to the silos of these names, whose public keys lie in `folder` beside the server's pair."""
    check_range("federation.piece_bytes", piece_bytes, at_most=resident.MAX_FRAME // 2)
    certificate, key = keys.server_pair(folder)
    public_keys = keys.registered(folder, names)
    app = create_app()
    app.state.enable_supernode_auth = True
    app.user_middleware.append(Middleware(_own_replies_only))  # Last, so it sees requests parsed and authenticated.
    state = app.state.linkstate_factory.state()
    nodes = {name: state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_keys[name], 0) for name in names}
    gate = _gate(app, set(public_keys.values()), piece_bytes + _HEADERS)
    with _bound(address) as listener, _serving(gate, listener, certificate, key), FlowerLink(state, nodes) as link:
        _log.info("Listening on %s for %s.", address, ", ".join(names))
        yield link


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
