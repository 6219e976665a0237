"""The server's link to the silos, as one Flower run on the SuperLink's state."""

import dataclasses
import logging
import time
from typing import Any, Self

from flwr.app import Message, Metadata
from flwr.common.constant import NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.object_store import NoObjectInStoreError

from vaultgemma.federated.transport.flower import objects
from vaultgemma.federated.transport.messages import Reply

_LIFETIME = 365 * 86_400  # Seconds. The server keeps its own timeouts, and Flower's would drop a round of 12 hours.
_TICK = 0.02
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Request:
    silo: str
    content: bytes
    run: int
    session: str | None  # When the silo's node had joined. A node that joins again has forgotten its request.
    reply: Message | None = None  # The envelope, which arrives before the content.


class FlowerLink:
    """A Link. Guarantee: a ticket is answered only by the node whose key is registered under that silo's name."""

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

    def receive(self, timeout: float) -> list[Reply]:
        deadline = time.monotonic() + timeout
        while True:
            self._keep_running()
            sessions = self._sessions()
            replies = [reply for ticket in list(self._open) if (reply := self._collect(ticket, sessions))]
            if replies or time.monotonic() >= deadline:
                return replies
            time.sleep(_TICK)

    def _collect(self, ticket: str, sessions: dict[str, str]) -> Reply | None:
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
        return Reply(ticket, content)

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
