"""The server's side of the protocol in silo.py. An update goes to a temporary file, a piece at a time."""

import os
import tempfile
from collections.abc import Generator
from typing import BinaryIO, NamedTuple

from vaultgemma.federated import masking
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.saves import Store
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.status import Stretch
from vaultgemma.federated.switchboard import Conversation
from vaultgemma.federated.transport import messages as wire
from vaultgemma.federated.transport.messages import Message, ProtocolError, Task
from vaultgemma.storage import files

_SETBACKS = 4  # Of one conversation: a restart of the silo, or a turn that the server had not heard of.


class Trained(NamedTuple):
    task: Task
    stretch: Stretch
    update: BinaryIO | None  # None under secure aggregation.
    key: str = ""


class Conversations:
    def __init__(self, roster: Roster, config: FederationConfig, store: Store) -> None:
        self._roster, self._piece, self._store = roster, config.piece_bytes, store
        self._max_scale = config.max_scale

    def greet(self, silo: str) -> Conversation:
        self._roster.admit(silo, _expect((yield wire.pack("hello", **self._roster.beside(silo))), "hello"))

    def prepare(self, silo: str) -> Conversation:
        """All the checks that cost the silo nothing."""
        if silo not in self._roster.admitted:
            yield from self.greet(silo)
        self._check_rate(silo)

    def _check_rate(self, silo: str) -> None:
        self._roster.check_rate(silo, self._max_scale, self._store.layout.size, self._store.norm)

    def train(self, silo: str, task: Task, weights: BinaryIO, length: int) -> Conversation:
        """Returns a Trained, or None if the silo has retired. `length` is that of an update."""
        with weights:
            yield from self.prepare(silo)
            reply = yield from self._hand_over(silo, task, weights)
        if reply.kind == "retired" and self._roster.admitted[silo].retired:
            return None
        _expect(reply, "trained" if task.secure else "update", task)
        if len(numbers := reply.get("stretch", list)) != len(Stretch._fields):
            raise ProtocolError("its steps are malformed")
        stretch = Stretch(*(wire.checked(number, "stretch", int) for number in numbers))
        self._roster.check_stretch(silo, reply.get("task", str), stretch, reply.get_or("earlier_plan", False))
        self._check_rate(silo)  # It may have restarted with another.
        if task.secure:
            return Trained(task, stretch, None, masking.checked_key(reply.get("key", str)))
        update = self._spooled(reply)
        del reply  # Or a piece for every silo would stay in memory.
        return Trained(task, stretch, (yield from self._fetch(task, update, length)))

    def mask(self, task: Task, cohort: dict[str, str], share: float, unit: float, length: int) -> Conversation:
        request = wire.pack("mask", task=vars(task), cohort=cohort, share=share, length_unit=unit, limit=self._piece)
        return (yield from self._fetch(task, self._spooled(_expect((yield request), "update", task)), length))

    def _hand_over(self, silo: str, task: Task, weights: BinaryIO) -> Generator[bytes, Message, Message]:
        offset = setbacks = 0
        while setbacks <= _SETBACKS:
            status = self._roster.admitted[silo]
            header = {"task": vars(task), "turn": status.turn + 1, "limit": self._piece}
            header |= {"charged": status.spending.draws, "most_steps": self._roster.most_steps(silo)}
            header |= self._roster.beside(silo)
            reply = yield wire.pack("train", os.pread(weights.fileno(), self._piece, offset), offset=offset, **header)
            if _expect(reply, "more", "stale", "retired", "trained", "update", "stopping").kind == "more":
                setbacks += reply.get("offset", int) <= offset
                offset = reply.get("offset", int)
                continue
            self._roster.hear(silo, reply)
            if reply.kind == "stopping":
                raise ProtocolError("it is shutting down")
            if reply.kind != "stale":
                return reply
            setbacks += 1
        raise ProtocolError("it keeps losing the weights")

    def _spooled(self, reply: Message) -> BinaryIO:
        update = tempfile.TemporaryFile(dir=self._store.folder)  # noqa: SIM115 (It lasts until the update is dropped.)
        update.write(reply.payload)
        return update

    def _fetch(self, task: Task, update: BinaryIO, length: int) -> Generator[bytes, Message, BinaryIO]:
        while (offset := update.tell()) < length:
            request = wire.pack("fetch", task=vars(task), offset=offset, limit=self._piece)
            if not update.write(_expect((yield request), "piece").payload):
                break
        if update.tell() != length:
            raise ProtocolError(f"its update has {update.tell():,} bytes instead of {length:,}")
        return update


def _expect(reply: Message, *wanted: str | Task) -> Message:
    """A reply of one of these kinds and, if a task is among them, to that task."""
    if reply.kind == "error":
        raise ProtocolError(f"it answers {reply.get('reason', str)[:200]!r}")
    if reply.kind not in wanted:
        raise ProtocolError("its reply is of the wrong kind")
    if any(isinstance(task, Task) and reply.get("task", str) != files.digest(vars(task)) for task in wanted):
        raise ProtocolError("its reply is to another round")
    return reply
