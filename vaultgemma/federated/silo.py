"""A silo: the trainer that stays with its data, its secret and its ledger, and answers a server that it need not trust.

transport/messages.py lists the requests. A request chooses the weights that a round starts from and the encoding of
its result, and nothing else.
"""

import contextlib
import hashlib
import io
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from vaultgemma import hosts
from vaultgemma.errors import InputError
from vaultgemma.federated import fednova, secure_sum, shared_sum
from vaultgemma.federated import trainer as trainers
from vaultgemma.federated.compression import Codec
from vaultgemma.federated.journal import Begun, Journal, Stored
from vaultgemma.federated.settings import OwnConfig, SiloConfig
from vaultgemma.federated.transport import messages
from vaultgemma.federated.transport.messages import Profile, ProtocolError, Stretch, Task
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.runtime import signals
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
        terms = hosts.together(lambda: shared_sum.terms_of(config))
        shared = terms.shared if terms else None
        hosts.check_agreement({"the section silo": vars(config.silo), "the section federation": shared and shared.id})
        with trainers.opened(config, devices, stop, shared) as trainer:
            journal = hosts.together(lambda: Journal(trainer.folder / "rounds"))
            with trainer:  # Only now: its ticker makes collective calls, which must not meet the one above.
                yield Silo(config.silo, trainer, journal, stop, terms)


class Silo:
    """Guarantee: a reply holds settings, counts of charged draws, and functions of weights that are paid for."""

    def __init__(
        self,
        own: OwnConfig,
        trainer: trainers.Trainer,
        journal: Journal,
        stop: threading.Event,
        terms: shared_sum.Terms | None,
    ) -> None:
        self.name, self.stop, self.trainer = own.name, stop, trainer
        self._own, self._journal = own, journal
        self._arriving_digest, self._arrived = "", bytearray()  # The weights whose pieces are coming in.
        self._sharing = shared_sum.SiloSide(own.name, journal, terms) if terms else None
        self._secure = self._sharing or secure_sum.SiloSide(own.name, journal)

    def handle(self, request: bytes) -> bytes:
        """The reply to any bytes. It raises only for the silo's own failure, whose text is not for the server."""
        try:
            reply = self._answer(messages.unpack(request, messages.Request))
        except ProtocolError as error:
            _log.warning("The silo %s refused a request: %s.", self.name, error)
            reply = messages.Error(reason=str(error))
        return messages.pack(reply)

    def _answer(self, request: messages.Request) -> messages.Reply:
        if isinstance(request, messages.Mask):
            return self._mask(request)
        if isinstance(request, messages.Fetch):
            return self._fetch(request)
        others = request.other_runs
        self.trainer.note_other_runs(Lineage(runs=others.runs, together=others.together))
        if isinstance(request, messages.Train):
            return self._train(request)
        known = self.trainer.other_runs()[: messages.MOST_RUNS]
        return messages.Hello(profile=self._profile(), identity=self.trainer.identity, other_runs=known)

    def _profile(self) -> Profile:
        return Profile(
            size=self._own.size or self.trainer.units,
            local_steps=self.trainer.local_steps,
            optimizer=self.trainer.optimizer,
            spending=self.trainer.spending(),
            turn=self._journal.begun.turn,
        )

    def _decline(self, reason: Literal["stale", "retired", "stopping"]) -> messages.Declined:
        return messages.Declined(kind=reason, profile=self._profile())

    def _train(self, request: messages.Train) -> messages.Reply:
        """Guarantee: a task gets the stored update, or one from draws that no other update has."""
        task, begun, stored = request.task, self._journal.begun, self._journal.stored
        if self._sharing:
            self._sharing.check(task)
        if request.charged > self.trainer.spending().draws:
            return self._decline("stale")  # Restored from a backup, it would spend draws that its ledger has lost.

        # Steps from before a change of silo.local_steps still serve, unless the server would refuse them for ever.
        most_steps = max(request.most_steps, self.trainer.local_steps)
        if stored and stored.task == task.digest and stored.stretch.steps <= most_steps:
            return self._update(request, stored)

        if task.layout != self.trainer.shared.digest:
            raise ProtocolError("the weights have other names or shapes than this silo's")
        if task.digest != begun.task and request.turn <= begun.turn:
            return self._decline("stale")  # A late copy of an old request must not spend the budget.
        is_resuming = not self._sharing and self._is_under_way(task) and begun.stretch.steps <= most_steps
        if self._profile().retired and not is_resuming:
            return self._decline("retired")

        start = self._receive(request)
        if start is None:
            return messages.More(offset=len(self._arrived))
        return self._run_round(request, start, is_resuming)

    def _is_under_way(self, task: Task) -> bool:
        """Whether the weights are part or all of the way through this task, with none of its draws lost."""
        begun = self._journal.begun
        steps_made = self.trainer.step - begun.stretch.first_step
        draws_spent = self.trainer.draws - begun.stretch.first_draw
        return begun.task == task.digest and 0 < steps_made == draws_spent

    def _receive(self, request: messages.Train) -> np.ndarray | None:
        """The weights, once their last piece is here."""
        digest, length = request.task.weights, 4 * self.trainer.shared.size
        if digest != self._arriving_digest:
            self._arriving_digest, self._arrived = digest, bytearray()
        if request.offset == len(self._arrived):
            self._arrived += request.payload
        if len(self._arrived) < length:
            return None
        content, self._arrived = self._arrived, bytearray()
        if len(content) > length or hashlib.sha256(content).hexdigest() != digest:
            raise ProtocolError("the weights do not match their size or their digest")
        weights = np.frombuffer(content, "<f4")
        if not np.abs(weights).max() < health.LARGEST_WEIGHT / 2:  # Or the silo would end as diverged.
            raise ProtocolError("the weights are not finite, or far too large")
        return weights

    def _run_round(self, request: messages.Train, start: np.ndarray, is_resuming: bool) -> messages.Reply:
        """Make the round's steps from the weights `start`. After a stop, the same task resumes where this left off."""
        trainer, journal, began = self.trainer, self._journal, time.monotonic()
        if not is_resuming:
            # After a crash, a silo that saves no round has a checkpoint that is behind its last update.
            made = journal.stored.stretch.first_step + journal.stored.stretch.steps if journal.stored else 0
            step = min(max(trainer.step, made), trainer.draws)
            stretch = Stretch(step, trainer.draws, self._profile().steps_from(trainer.draws))
            journal.begin(Begun(task=request.task.digest, turn=max(request.turn, journal.begun.turn), stretch=stretch))
        stretch = journal.begun.stretch
        is_gradient, left = trainer.is_plain and stretch.steps == 1, stretch.end_draw - trainer.draws
        end = trainer.train(None if is_resuming else start, left, gradient=is_gradient, step=stretch.first_step)
        if trainer.draws < stretch.end_draw:
            return self._decline("stopping")

        direction = (
            end if is_gradient else (start - end) / np.float32(fednova.silo_work(self._profile(), stretch).total)
        )
        if self._sharing:
            stored = self._sharing.hold(request.task, stretch, direction, trainer.spending().mechanism)
        else:
            stored = self._store(request.task, stretch, direction)
        if period := self._own.round_seconds:
            self.stop.wait(period - (time.monotonic() - began) % period)
        return self._update(request, stored)

    def _store(self, task: Task, stretch: Stretch, direction: np.ndarray) -> Stored:
        """Compress the direction, with what earlier rounds left out of theirs. It consumes the array."""
        earlier = self._journal.stored
        if earlier and earlier.residual.size == direction.size:
            direction += earlier.residual
        codec = Codec(task.compression, task.topk_fraction, direction.size)
        update = codec.encode(direction)
        for block, sent in codec.decode(io.BytesIO(update)):
            direction[block] -= sent
        residual = direction if direction.any() else direction[:0]
        self._secure.new_key()
        return self._journal.store(task.digest, stretch, update, residual)

    def _update(self, request: messages.Train, stored: Stored) -> messages.Update:
        profile, stretch = self._profile(), stored.stretch
        if request.task.secure:
            payload, key = b"", self._secure.key(stored)
        else:
            payload, key = bytes(stored.update[: request.limit]), ""
        earlier_plan = stretch.steps != profile.steps_from(stretch.first_draw)
        return messages.Update(
            profile=profile,
            task=stored.task,
            stretch=stretch,
            earlier_plan=earlier_plan,
            key=key,
            signature=self._sharing.signature(stored, profile) if self._sharing else "",
            payload=payload,
        )

    def _mask(self, request: messages.Mask) -> messages.Piece:
        stored = self._secure.masked(request, self._stored_for(request.task), self._profile())
        return messages.Piece(task=stored.task, payload=stored.update[: request.limit])

    def _fetch(self, request: messages.Fetch) -> messages.Piece:
        stored = self._stored_for(request.task)
        if request.task.secure and not stored.cohort:
            raise ProtocolError("its update is not masked yet")
        return messages.Piece(task=stored.task, payload=stored.update[request.offset : request.offset + request.limit])

    def _stored_for(self, task: Task) -> Stored:
        stored = self._journal.stored
        if not stored or stored.task != task.digest:
            raise ProtocolError("it has no update for this task")
        return stored
