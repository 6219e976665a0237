"""A silo: the trainer that stays with its data, its secret and its ledger, and answers a server that it need not trust.

The requests are `hello`; `train`, with a piece of the weights; `mask`, with a cohort; and `fetch`, for a further piece
of the update. A request chooses the weights that a round starts from and the encoding of its result, and nothing else.
"""

import contextlib
import hashlib
import io
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vaultgemma import hosts
from vaultgemma.errors import InputError
from vaultgemma.federated import trainer as trainers
from vaultgemma.federated.compression import Codec
from vaultgemma.federated.journal import Begun, Journal, Stored
from vaultgemma.federated.masking import Masker
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, OwnConfig, SiloConfig
from vaultgemma.federated.status import Status, Stretch, told_beside
from vaultgemma.federated.transport import messages as wire
from vaultgemma.federated.transport.messages import Message, ProtocolError, Task
from vaultgemma.runtime import signals
from vaultgemma.storage import files
from vaultgemma.train import health

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened(
    config: SiloConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None
) -> Iterator["Silo"]:
    """Start or resume a silo. After `hosts.join` every host opens it; then host 0 handles, and the others follow."""
    if not config.run.dir:
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    with signals.stop_requests(stop) as stop, hosts.explaining_loss():
        hosts.check_agreement({"the section silo": vars(config.silo)})
        with trainers.opened(config, devices, stop) as trainer:
            journal = hosts.together(lambda: Journal(trainer.folder / "rounds"))
            yield Silo(config.silo, trainer, journal, stop)


class Silo:
    """Guarantee: a reply holds settings, counts of charged draws, and functions of weights that are paid for."""

    def __init__(self, own: OwnConfig, trainer: trainers.Trainer, journal: Journal, stop: threading.Event) -> None:
        self.name, self.stop, self.trainer = own.name, stop, trainer
        self._own, self._journal = own, journal
        self._arriving, self._weights = "", bytearray()
        self._masker = Masker()

    def handle(self, request: bytes) -> bytes:
        """The reply to any bytes. It raises only for the silo's own failure, whose text is not for the server."""
        handlers = {"hello": self._hello, "train": self._train, "mask": self._mask, "fetch": self._fetch}
        try:
            message = wire.unpack(request)
            if message.kind not in handlers:
                raise ProtocolError("the request is of an unknown kind")
            self.trainer.note_other_runs(told_beside(message))
            return handlers[message.kind](message)
        except ProtocolError as error:
            _log.warning("The silo %s refused a request: %s.", self.name, error)
            return wire.pack("error", reason=str(error))

    def _status(self) -> Status:
        return Status(
            size=self._own.size or self.trainer.units,
            local_steps=self.trainer.local_steps,
            optimizer=self.trainer.optimizer,
            spending=self.trainer.spending(),
            turn=self._journal.begun.turn,
        )

    def _reply(self, kind: str, payload: bytes = b"", **header: Any) -> bytes:
        return wire.pack(kind, payload, status=self._status().as_dict(), **header)

    def _hello(self, _request: Message) -> bytes:
        return self._reply("hello", identity=self.trainer.identity)

    def _train(self, request: Message) -> bytes:
        """Guarantee: a task gets the stored update, or one from draws that no other update has."""
        task, turn, limit = Task.of(request), request.get("turn", int), request.get("limit", int)
        digest, begun, stored = files.digest(vars(task)), self._journal.begun, self._journal.stored
        if request.get_or("charged", 0) > self._status().spending.draws:
            return self._reply("stale")  # Restored from a backup, it would spend draws that its ledger has lost.
        # Steps from before a change of plan serve, unless the server would refuse them for ever.
        most = max(request.get_or("most_steps", MOST_LOCAL_STEPS), self.trainer.local_steps)
        if not (stored and stored.task == digest and stored.stretch.steps <= most):
            if task.layout != self.trainer.shared.digest:
                raise ProtocolError("the weights have other names or shapes than this silo's")
            if digest != begun.task and turn <= begun.turn:
                return self._reply("stale")
            goes_on = self._can_go_on(digest) and begun.stretch.steps <= most
            if self._status().retired and not goes_on:
                return self._reply("retired")
            if (start := self._receive(task, request)) is None:
                return wire.pack("more", offset=len(self._weights))
            if (stored := self._round(task, digest, turn, start, goes_on)) is None:
                return self._reply("stopping")
        earlier_plan = stored.stretch.steps != self._status().steps_from(stored.stretch.first_draw)
        header = {"task": digest, "stretch": stored.stretch, "earlier_plan": earlier_plan}
        if not task.secure:
            return self._reply("update", stored.update[:limit], **header)
        key = stored.cohort["key"] if stored.cohort else self._masker.public
        return self._reply("trained", b"", key=key, **header)

    def _receive(self, task: Task, request: Message) -> np.ndarray | None:
        """The weights, once their last piece is here."""
        if task.weights != self._arriving:
            self._arriving, self._weights = task.weights, bytearray()
        if request.get("offset", int) == len(self._weights):
            self._weights += request.payload
        if len(self._weights) < 4 * self.trainer.shared.size:
            return None
        content, self._weights = self._weights, bytearray()
        if len(content) > 4 * self.trainer.shared.size or hashlib.sha256(content).hexdigest() != task.weights:
            raise ProtocolError("the weights do not match their size or their digest")
        weights = np.frombuffer(content, "<f4")
        if not np.abs(weights).max() < health.LARGEST_WEIGHT / 2:  # Or the silo would end as diverged.
            raise ProtocolError("the weights are not finite, or far too large")
        return weights

    def _can_go_on(self, digest: str) -> bool:
        """Whether the weights are part or all of the way through this task, with none of its draws lost."""
        task, _, stretch = self._journal.begun
        made = self.trainer.step - stretch.first_step
        return task == digest and 0 < made == self.trainer.draws - stretch.first_draw

    def _round(self, task: Task, digest: str, turn: int, start: np.ndarray, goes_on: bool) -> Stored | None:
        """None if the silo was stopped part of the way. The same task then goes on from there."""
        trainer, journal, began = self.trainer, self._journal, time.monotonic()
        if not goes_on:
            stretch = Stretch(trainer.step, trainer.draws, self._status().steps_from(trainer.draws))
            journal.begin(Begun(digest, max(turn, journal.begun.turn), stretch))
        stretch = journal.begun.stretch
        last = stretch.first_draw + stretch.steps
        end = trainer.train(None if goes_on else start, last - trainer.draws)
        if trainer.draws < last:
            return None
        direction = (start - end) / np.float32(self._status().work(stretch).total)
        if journal.stored and journal.stored.residual.size == direction.size:
            direction += journal.stored.residual
        codec = Codec(task.compression, task.topk_fraction, direction.size)
        update = codec.encode(direction)
        for block, sent in codec.decode(io.BytesIO(update)):
            direction[block] -= sent
        self._masker = Masker()
        journal.store(stored := Stored(digest, stretch, update, direction if direction.any() else direction[:0]))
        if period := self._own.round_seconds:
            self.stop.wait(period - (time.monotonic() - began) % period)
        return stored

    def _mask(self, request: Message) -> bytes:
        """Guarantee: an update is masked for one cohort only. Two sums that differed by a silo would reveal it."""
        task, stored = self._stored(request)
        cohort, share = request.get("cohort", dict), request.get("share", float)
        cohort = {name: wire.checked(key, "cohort", str) for name, key in cohort.items()}
        if (unit := request.get_or("length_unit", 1.0)) < 1:
            raise ProtocolError("the unit of length is below 1")
        asked = files.digest({"cohort": cohort, "share": share, "unit": unit})
        if not task.secure or (stored.cohort and stored.cohort["asked"] != asked):
            raise ProtocolError("its update cannot be masked for this cohort")
        if not stored.cohort:
            terms = self._status().terms(task.algorithm, stored.stretch)
            values = np.append(np.frombuffer(stored.update, "<f4") * np.float64(terms.weight), terms.length / unit)
            masked = self._masker.mask(values, share, self.name, cohort, stored.task)
            stored = stored._replace(update=masked, cohort={"key": self._masker.public, "asked": asked})
            self._journal.store(stored)
            self._masker = Masker()  # The key that could undo the masks is dropped.
        return self._reply("update", stored.update[: request.get("limit", int)], task=stored.task)

    def _fetch(self, request: Message) -> bytes:
        (task, stored), offset = self._stored(request), request.get("offset", int)
        if task.secure and not stored.cohort:
            raise ProtocolError("its update is not masked yet")
        return wire.pack("piece", stored.update[offset : offset + request.get("limit", int)], offset=offset)

    def _stored(self, request: Message) -> tuple[Task, Stored]:
        task, stored = Task.of(request), self._journal.stored
        if not stored or stored.task != files.digest(vars(task)):
            raise ProtocolError("it has no update for this task")
        return task, stored
