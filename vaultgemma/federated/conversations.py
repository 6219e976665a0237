"""The server's side of the protocol: what it says to one silo, and how it holds many such conversations at once.

A conversation is a generator. It yields a request, is sent the reply, and in the end returns its outcome. The
dispatcher sends each request until a reply comes, so every request must be safe to repeat.
"""

import math
import os
import tempfile
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, TypeVar

from vaultgemma.federated import masking
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.saves import ServerState
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.transport import messages
from vaultgemma.federated.transport.messages import ProtocolError, Stretch, Task, Transport

Conversation = Generator[messages.Request, messages.Reply, Any]
_Wanted = TypeVar("_Wanted")
_MOST_SETBACKS = 4  # Of one conversation: a restart of the silo, or a turn that the server had not heard of.
_POLL_SECONDS = 0.5


class Trained(NamedTuple):
    """A silo's work on a task. Its update waits in a temporary file, so that the server's memory need not hold it."""

    task: Task
    stretch: Stretch
    update: BinaryIO | None  # None under secure aggregation.
    key: str  # The silo's public key, under secure aggregation.
    signature: str = ""  # Of that key, under shared noise.


class Conversations:
    def __init__(self, roster: Roster, config: FederationConfig, state: ServerState) -> None:
        self._roster, self._state = roster, state
        self._piece_bytes, self._config = config.piece_bytes, config

    def greet(self, silo: str) -> Conversation:
        reply = yield messages.Greet(other_runs=self._roster.other_runs(silo))
        self._roster.admit(silo, _expect(reply, messages.Hello))

    def prepare(self, silo: str) -> Conversation:
        """All the checks that cost the silo nothing."""
        if silo not in self._roster.admitted:
            yield from self.greet(silo)
        self._roster.check_terms(silo, self._config.terms(len(self._roster.members)))
        self._check_rate(silo)

    def train(self, silo: str, task: Task, weights: BinaryIO, length: int) -> Conversation:
        """Returns a Trained, or None if the silo has retired. `length` is that of an update, in bytes."""
        yield from self.prepare(silo)
        reply = yield from self._hand_over(silo, task, weights)
        if reply.kind == "retired" and self._roster.admitted[silo].retired:
            return None
        reply = _expect(reply, messages.Update)
        _check_task(reply.task, task)
        self._roster.check_update(silo, reply)
        self._check_rate(silo)  # It may have restarted with another.
        stretch = reply.stretch
        if task.secure:
            return Trained(task, stretch, None, masking.checked_key(reply.key), reply.signature)
        update = self._spool(reply.payload)
        del reply  # Or a piece for every silo would stay in memory.
        yield from self._fetch_rest(task, update, length)
        return Trained(task, stretch, update, "")

    def mask(self, silo: str, cohort: dict[str, Trained], share: float, unit: float, length: int) -> Conversation:
        """Returns a file of the silo's masked update. `share` and `unit` are as in `messages.Mask`."""
        task = cohort[silo].task
        request = messages.Mask(
            task=task,
            cohort={name: member.key for name, member in cohort.items()},
            signatures={name: member.signature for name, member in cohort.items() if member.signature},
            share=share,
            length_unit=unit,
            limit=self._piece_bytes,
        )
        update = self._spool(_piece((yield request), task))
        yield from self._fetch_rest(task, update, length)
        return update

    def _check_rate(self, silo: str) -> None:
        config, state = self._config, self._state
        if config.optimizer:
            self._roster.check_sgd(silo)
        if not config.optimizer or config.algorithm == "fedavg":  # Otherwise no silo's rate scales the step.
            self._roster.check_rate(silo, config.max_scale, state.weights.size, state.norm)

    def _hand_over(self, silo: str, task: Task, weights: BinaryIO) -> Conversation:
        """Send the weights, a piece at a time. Returns the reply that the silo gives once it has them all."""
        offset = setbacks = 0
        while setbacks <= _MOST_SETBACKS:
            profile = self._roster.admitted[silo]
            reply = yield messages.Train(
                task=task,
                turn=profile.turn + 1,
                offset=offset,
                limit=self._piece_bytes,
                charged=profile.spending.draws,
                most_steps=self._roster.most_steps(silo),
                other_runs=self._roster.other_runs(silo),
                payload=os.pread(weights.fileno(), self._piece_bytes, offset),
            )
            if isinstance(reply, messages.More):
                if reply.offset <= offset:
                    setbacks += 1
                offset = reply.offset
                continue
            if not isinstance(reply, messages.Declined):
                reply = _expect(reply, messages.Update)
            self._roster.hear(silo, reply)
            if reply.kind == "stopping":
                raise ProtocolError("it is shutting down")
            if reply.kind != "stale":
                return reply
            setbacks += 1
        raise ProtocolError("it keeps losing the weights")

    def _spool(self, first_piece: memoryview) -> BinaryIO:
        update = tempfile.TemporaryFile(dir=self._state.folder)  # noqa: SIM115 (It lasts until the update is dropped.)
        update.write(first_piece)
        return update

    def _fetch_rest(self, task: Task, update: BinaryIO, length: int) -> Conversation:
        while update.tell() < length:
            request = messages.Fetch(task=task, offset=update.tell(), limit=self._piece_bytes)
            written = update.write(_piece((yield request), task))
            if not written:
                break
        if update.tell() != length:
            raise ProtocolError(f"its update has {update.tell():,} bytes instead of {length:,}")


def _expect(reply: messages.Reply, kind: type[_Wanted]) -> _Wanted:
    if isinstance(reply, messages.Error):
        raise ProtocolError(f"it answers {reply.reason[:200]!r}")
    if not isinstance(reply, kind):
        raise ProtocolError("its reply is of the wrong kind")
    return reply


def _piece(reply: messages.Reply, task: Task) -> memoryview:
    piece = _expect(reply, messages.Piece)
    _check_task(piece.task, task)
    return piece.payload


def _check_task(digest: str, task: Task) -> None:
    if digest != task.digest:
        raise ProtocolError("its reply is to another round")


class StoppedError(Exception):
    """The user has asked the server to stop."""


@dataclass
class _Pending:
    """A conversation's latest request, which waits for its reply. Times are those of `time.monotonic`."""

    conversation: Conversation
    deadline: float  # Of the whole conversation.
    request: bytes
    tickets: set[str] = field(default_factory=set)  # Of every sending of that request.
    sendings: int = 0
    resend_at: float = 0.0
    failing_since: float = math.inf
    offline_since: float = math.inf


class Dispatcher:
    """Holds a conversation with each silo, over a transport that may lose, delay or repeat a message."""

    def __init__(self, transport: Transport, config: FederationConfig, stop: threading.Event) -> None:
        self.transport, self._config, self._stop = transport, config, stop
        self.bytes_sent = self.bytes_received = 0
        self._pending: dict[str, _Pending] = {}
        self._outcomes: dict[str, Any] = {}  # Of conversations that have ended, until `next` returns them.

    def begin(self, silo: str, conversation: Conversation, seconds: float | None = None) -> None:
        """The conversation fails after so many `seconds`, by default federation.timeout_seconds."""
        deadline = time.monotonic() + (seconds or self._config.timeout_seconds)
        self._advance(silo, conversation, deadline, None)

    def next(self) -> tuple[str, Any]:
        """The next silo whose conversation ends, with its outcome or a ProtocolError."""
        while not self._outcomes:
            if self._stop.is_set():
                raise StoppedError
            self._send_due()
            self._receive()
            self._give_up_overdue()
        silo = next(iter(self._outcomes))
        return silo, self._outcomes.pop(silo)

    def all(self, conversations: dict[str, Conversation], seconds: float | None = None) -> dict[str, Any]:
        """The outcomes in the order of the names, whatever the order in which they came."""
        for silo, conversation in conversations.items():
            self.begin(silo, conversation, seconds)
        outcomes = dict(sorted(self.next() for _ in conversations))
        self.pause(0)  # One stop reaches a silo on this machine too, and the round must not end without it.
        return outcomes

    def busy(self) -> set[str]:
        return {*self._pending, *self._outcomes}

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise StoppedError

    def drop_all(self) -> None:
        self._pending.clear()
        self._outcomes.clear()

    def _advance(self, silo: str, conversation: Conversation, deadline: float, reply: bytes | None) -> None:
        """Run a conversation to its next request or its end. Without a `reply`, it is beginning."""
        try:
            request = next(conversation) if reply is None else conversation.send(messages.unpack(reply, messages.Reply))
        except StopIteration as end:
            self._end(silo, end.value)
        except ProtocolError as error:
            self._end(silo, error)
        else:
            self._pending[silo] = _Pending(conversation, deadline, messages.pack(request))

    def _send_due(self) -> None:
        online, now = self.transport.online(), time.monotonic()
        for silo, pending in self._pending.items():
            pending.offline_since = math.inf if silo in online else min(pending.offline_since, now)
            if silo in online and pending.resend_at <= now:
                pending.tickets.add(self.transport.send(silo, pending.request))
                self.bytes_sent += len(pending.request)
                pending.resend_at = now + self._config.resend_seconds * 2**pending.sendings
                pending.sendings += 1

    def _receive(self) -> None:
        if not self._pending:
            return
        for ticket, content in self.transport.receive(_POLL_SECONDS):
            silo = next((silo for silo, pending in self._pending.items() if ticket in pending.tickets), None)
            if silo is None:
                continue  # A late or repeated reply.
            if content is None:
                self._note_lost(silo, ticket)
            else:
                self.bytes_received += len(content)
                self._advance(silo, self._pending[silo].conversation, self._pending[silo].deadline, content)

    def _note_lost(self, silo: str, ticket: str) -> None:
        """Once every sending is lost, try again soon, and then at growing intervals."""
        pending, now = self._pending[silo], time.monotonic()
        pending.tickets.remove(ticket)
        if pending.tickets:
            return
        pending.failing_since = min(pending.failing_since, now)
        failing_for = now - pending.failing_since
        pending.resend_at = now + min(self._config.resend_seconds, failing_for)
        pending.sendings = 0
        if failing_for > self._config.patience_seconds:
            self._end(silo, ProtocolError("it cannot be reached"))

    def _give_up_overdue(self) -> None:
        now = time.monotonic()
        for silo, pending in list(self._pending.items()):
            if now - pending.offline_since > self._config.patience_seconds:
                self._end(silo, ProtocolError("it is offline"))
            elif now > pending.deadline:
                self._end(silo, ProtocolError("it did not answer in time"))

    def _end(self, silo: str, outcome: Any) -> None:
        self._pending.pop(silo, None)
        self._outcomes[silo] = outcome
