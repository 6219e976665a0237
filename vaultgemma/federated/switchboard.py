"""Conversations with many silos at once, over a link that may lose, delay or repeat a message."""

import math
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.transport import messages as wire
from vaultgemma.federated.transport.messages import Link

# It yields requests, gets their replies, and returns its outcome. Each request must be safe to repeat.
Conversation = Generator[bytes, wire.Message, Any]
_POLL_SECONDS = 0.5


class StoppedError(Exception):
    """The user has asked the server to stop."""


@dataclass
class _Line:
    conversation: Conversation
    deadline: float
    request: bytes = b""
    tickets: set[str] = field(default_factory=set)  # Of every sending of that request.
    sendings: int = 0
    resend_at: float = 0.0
    failing_since: float = math.inf
    offline_since: float = math.inf


class Switchboard:
    def __init__(self, link: Link, config: FederationConfig, stop: threading.Event) -> None:
        self.link, self._config, self._stop = link, config, stop
        self.bytes_sent = self.bytes_received = 0
        self._lines: dict[str, _Line] = {}
        self._ended: dict[str, Any] = {}

    def begin(self, silo: str, conversation: Conversation, seconds: float | None = None) -> None:
        self._lines[silo] = _Line(conversation, time.monotonic() + (seconds or self._config.timeout_seconds))
        self._advance(silo, None)

    def all(self, conversations: dict[str, Conversation], seconds: float | None = None) -> dict[str, Any]:
        """The outcomes in the order of the names, whatever the order in which they came."""
        for silo, conversation in conversations.items():
            self.begin(silo, conversation, seconds)
        outcomes = dict(sorted(self.next() for _ in conversations))
        self.pause(0)  # One stop reaches a silo on this machine too, and the round must not end without it.
        return outcomes

    def next(self) -> tuple[str, Any]:
        """The next silo whose conversation ends, with its outcome or a ProtocolError."""
        while not self._ended:
            if self._stop.is_set():
                raise StoppedError
            self._send_due()
            for ticket, content in self.link.receive(_POLL_SECONDS) if self._lines else ():
                if silo := next((silo for silo, line in self._lines.items() if ticket in line.tickets), None):
                    self._heard(silo, ticket, content)
            self._give_up()
        return (silo := next(iter(self._ended))), self._ended.pop(silo)

    def busy(self) -> set[str]:
        return {*self._lines, *self._ended}

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise StoppedError

    def hang_up(self) -> None:
        self._lines.clear()
        self._ended.clear()

    def _send_due(self) -> None:
        online, now = self.link.online(), time.monotonic()
        for silo, line in self._lines.items():
            line.offline_since = math.inf if silo in online else min(line.offline_since, now)
            if silo in online and line.resend_at <= now:
                line.tickets.add(self.link.send(silo, line.request))
                self.bytes_sent += len(line.request)
                line.resend_at = now + self._config.resend_seconds * 2**line.sendings
                line.sendings += 1

    def _heard(self, silo: str, ticket: str, content: bytes | None) -> None:
        line, now = self._lines[silo], time.monotonic()
        if content is None:
            line.tickets.remove(ticket)
            if not line.tickets:
                line.failing_since = min(line.failing_since, now)
                line.resend_at, line.sendings = now + min(self._config.resend_seconds, now - line.failing_since), 0
                if now - line.failing_since > self._config.patience_seconds:
                    self._end(silo, wire.ProtocolError("it cannot be reached"))
            return
        self.bytes_received += len(content)
        self._advance(silo, content)

    def _advance(self, silo: str, content: bytes | None) -> None:
        line = self._lines[silo]
        try:
            request = next(line.conversation) if content is None else line.conversation.send(wire.unpack(content))
            self._lines[silo] = _Line(line.conversation, line.deadline, request)
        except StopIteration as end:
            self._end(silo, end.value)
        except wire.ProtocolError as error:
            self._end(silo, error)

    def _give_up(self) -> None:
        now = time.monotonic()
        for silo, line in list(self._lines.items()):
            if now - line.offline_since > self._config.patience_seconds:
                self._end(silo, wire.ProtocolError("it is offline"))
            elif now > line.deadline:
                self._end(silo, wire.ProtocolError("it did not answer in time"))

    def _end(self, silo: str, outcome: Any) -> None:
        del self._lines[silo]
        self._ended[silo] = outcome
