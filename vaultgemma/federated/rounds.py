"""One round: from the server's weights to its gradient, by waiting for all, under masks, or from a buffer."""

import logging
import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vaultgemma.errors import InputError, RunError
from vaultgemma.federated import compression, fednova, masking
from vaultgemma.federated.conversations import Conversations, Trained
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.saves import Store
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.switchboard import Conversation, Switchboard
from vaultgemma.federated.transport.messages import ProtocolError, Task
from vaultgemma.storage import files

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    gradient: np.ndarray
    silos: list[str]


class Rounds:
    def __init__(self, config: FederationConfig, store: Store, roster: Roster, board: Switchboard) -> None:
        self._config, self._store, self._roster, self._board = config, store, roster, board
        self._talk = Conversations(roster, config, store)
        self._codec = compression.Codec(config.compression, config.topk_fraction, store.layout.size)
        self._spent: set[str] = set()  # Whose last steps never reached the model.

    def wind_up(self) -> None:
        """Ask those that may have spent more than the server has heard of."""
        unheard = self._board.busy() | (self._roster.absent.keys() & self._board.link.online())
        self._board.hang_up()
        self.greet(sorted(unheard))
        # And tell those whose own reports count other runs how those have ended.
        present = self._roster.admitted.keys() - self._roster.absent.keys()
        self.greet([silo for silo in sorted(present) if self._roster.beside(silo)])

    def greet(self, silos: list[str]) -> None:
        seconds = max(self._config.patience_seconds, self._config.resend_seconds)
        self._answered(self._board.all({silo: self._talk.greet(silo) for silo in silos}, seconds))

    def next(self) -> Outcome | None:
        """None once too few silos have any budget left."""
        store = self._store
        for failures in range(self._config.retries + 1):
            self._board.pause(min(self._config.patience_seconds, 10) if failures else 0)
            updates = self._buffered() if self._config.buffer else self._gathered()
            if len(updates) >= self._quorum():
                if outcome := self._unmasked(updates) if self._config.secure_aggregation else self._summed(updates):
                    for silo, update in updates.items():
                        self._roster.add(silo, update.stretch)
                    store.attempt, store.dropouts = 0, []
                    return outcome
                store.attempt += 1  # Some silos have masked their updates, and will mask them for no other cohort.
                store.save(self._roster.as_dict())
            elif len(self._candidates()) < self._quorum():
                return None
        if store.dropouts:
            store.dropouts = []  # They may be mended before the next start.
            store.save(self._roster.as_dict())
        reasons = "".join(f" The silo {silo}: {reason}." for silo, reason in self._roster.absent.items())
        never = not self._roster.admitted and any("disagrees" in reason for reason in self._roster.absent.values())
        raise (InputError if never else RunError)(
            f"Round {self._store.round + 1} has failed {self._config.retries + 1} times.{reasons} The earlier rounds "
            "are saved. Mend the silos or lower federation.quorum, then run the same command to resume."
        )

    def _candidates(self) -> list[str]:
        """Least used first. A spent silo counts until it says so: it may hold an update that a crash kept from us."""
        roster, drawn = self._roster, self._store.round
        left = [silo for silo in roster.members if silo not in self._spent and not roster.is_used_up(silo)]
        return sorted(left, key=lambda silo: (roster.rounds(silo), files.digest({silo: drawn})))

    def _conversation(self, silo: str) -> Conversation:
        config, store = self._config, self._store
        task = Task(
            federation=store.id,
            round=store.round,
            attempt=store.attempt,
            layout=store.layout.digest,
            weights=store.digest,
            algorithm=config.algorithm,
            compression=config.compression,
            topk_fraction=float(config.topk_fraction),
            secure=config.secure_aggregation,
        )
        return self._talk.train(silo, task, store.open_weights(), self._codec.length)

    def _quorum(self) -> int:
        config = self._config
        majority = min(config.participants or math.inf, len(self._candidates())) // 2 + 1
        return 1 if config.buffer else config.quorum or max(int(majority), 1 + config.secure_aggregation)

    def _gathered(self) -> dict[str, Trained]:
        """Where not all are asked, others stand in for those that fail. Nobody pays while a quorum is out of reach."""
        wanted, waiting = self._config.participants or len(self._roster.members), self._invited()
        known = self._roster.admitted
        spent = [silo for silo in waiting if silo in known and known[silo].retired][:wanted]
        updates = self._trained(spent)  # For nothing: each has a stored reply, or none.
        waiting = [silo for silo in waiting if silo not in spent]
        unknown = [silo for silo in waiting if silo not in known]
        ready = self._prepared([silo for silo in waiting if silo in known])
        # Otherwise their hellos go alongside the others' training, and hold up nobody.
        ready += self._prepared(unknown) if len(updates) + len(ready) < self._quorum() else unknown
        waiting = [silo for silo in waiting if silo in ready]
        while len(updates) + len(waiting) >= self._quorum() and (chosen := waiting[: wanted - len(updates)]):
            waiting = waiting[len(chosen) :]
            updates |= self._trained(chosen)
        return dict(sorted(updates.items()))

    def _invited(self) -> list[str]:
        """A failure to mask makes all the others pay again, so only a quorum's need earns a second chance."""
        reachable, dropouts = self._reachable(), self._store.dropouts
        steady = [silo for silo in reachable if silo not in dropouts]
        ready = [silo for silo in steady if silo in self._roster.admitted and silo not in self._roster.absent]
        return steady if len(ready) >= self._quorum() else [silo for silo in reachable if dropouts.count(silo) < 2]

    def _prepared(self, silos: list[str]) -> list[str]:
        passed = self._answered(self._board.all({silo: self._talk.prepare(silo) for silo in silos}))
        return [silo for silo in silos if silo in passed]

    def _trained(self, silos: list[str]) -> dict[str, Trained]:
        return self._accepted(self._board.all({silo: self._conversation(silo) for silo in silos}))

    def _reachable(self) -> list[str]:
        """No round waits for a silo that failed before and is still offline."""
        online = self._board.link.online()
        return [silo for silo in self._candidates() if silo in online or silo not in self._roster.absent]

    def _buffered(self) -> dict[str, Trained]:
        """The next updates to arrive, from whichever weights they began. Fewer only if no silo has one to send."""
        for silo in self._reachable():
            if silo not in self._board.busy():
                self._board.begin(silo, self._conversation(silo))
        updates: dict[str, Trained] = {}
        while len(updates) < (self._config.buffer or 0) and self._board.busy():
            silo, outcome = self._board.next()
            is_stale = isinstance(outcome, Trained) and self._staleness(outcome) > self._config.max_staleness
            updates |= self._accepted({silo: ProtocolError("its update is too stale") if is_stale else outcome})
            if is_stale:
                self._board.begin(silo, self._conversation(silo))
        return dict(sorted(updates.items()))

    def _staleness(self, update: Trained) -> int:
        return self._store.round - update.task.round

    def _answered(self, outcomes: dict[str, Any]) -> dict[str, Any]:
        for silo, outcome in outcomes.items():
            self._roster.absent.pop(silo, None)
            if isinstance(outcome, ProtocolError):
                _log.warning("Going on without the silo %s: %s.", silo, outcome)
                self._roster.absent[silo] = str(outcome)
        if self._roster.barred != self._store.roster.get("barred", []):
            self._store.save(self._roster.as_dict())  # After a crash its ledger could look whole again.
        return {silo: outcome for silo, outcome in outcomes.items() if silo not in self._roster.absent}

    def _accepted(self, outcomes: dict[str, Any]) -> dict[str, Trained]:
        for silo, outcome in outcomes.items():
            if outcome is None:
                self._spent.add(silo)
            elif isinstance(outcome, Trained) and outcome.update:
                try:
                    self._check(silo, outcome.update)
                except ProtocolError as error:
                    outcomes[silo] = error
        return {silo: outcome for silo, outcome in self._answered(outcomes).items() if outcome}

    def _check(self, silo: str, update: BinaryIO) -> None:
        norm = math.hypot(*(np.linalg.norm(values.astype(float)) for _, values in self._codec.decode(update)))
        if not math.isfinite(norm):
            raise ProtocolError("its update is not finite")
        if norm > (limit := self._limit(silo)):
            raise ProtocolError(f"its update has norm {norm:.3g}, and federation.max_scale allows {limit:.3g}")

    def _limit(self, silo: str) -> float:
        # Under top-k, a coordinate that is sent has been adding up for about 1 / fraction rounds.
        kept = self._config.topk_fraction if self._config.compression == "topk" else 1
        usual = self._roster.admitted[silo].usual_norm(self._store.layout.size, self._store.norm)
        return self._config.max_scale * usual / math.sqrt(kept)

    def _own_terms(self, silo: str, update: Trained) -> fednova.Terms:
        return self._roster.admitted[silo].terms(self._config.algorithm, update.stretch)

    def _terms(self, updates: dict[str, Trained]) -> tuple[float, dict[str, float]]:
        """τ_eff, and the factor of each direction. They come from the plans, and not from any number in a reply."""
        shares, length, factors = self._roster.shares(list(updates)), 0.0, {}
        for silo, update in updates.items():
            terms = self._own_terms(silo, update)
            discount = fednova.discount(self._staleness(update), self._config.staleness_exponent)
            length, factors[silo] = length + shares[silo] * terms.length, shares[silo] * terms.weight * discount
        return length, factors

    def _summed(self, updates: dict[str, Any]) -> Outcome:
        (length, factors), gradient = self._terms(updates), np.zeros_like(self._store.weights)
        for silo, trained in updates.items():
            for block, values in self._codec.decode(trained.update):
                gradient[block] += np.float32(length * factors[silo]) * values
        return Outcome(gradient, list(updates))

    def _unmasked(self, updates: dict[str, Trained]) -> Outcome | None:
        size, shares = self._store.layout.size, self._roster.shares(list(updates))
        cohort, length = {silo: update.key for silo, update in updates.items()}, (size + 1) * masking.WORD.itemsize
        planned, factors = self._terms(updates)
        # Lengths travel in this unit, since those of fednova_noise would overflow the fixed point.
        unit = max(1.0, *(self._own_terms(silo, update).length for silo, update in updates.items()))
        talks = {silo: self._talk.mask(updates[silo].task, cohort, shares[silo], unit, length) for silo in cohort}
        if len(masked := self._answered(self._board.all(talks))) < len(cohort):
            self._store.dropouts += sorted(cohort.keys() - masked.keys())
            return None
        total = masking.summed(masked.values(), size + 1)
        total[-1] *= unit
        gradient = total[:-1]
        limit = sum(factor * self._limit(silo) for silo, factor in factors.items())
        if not math.isclose(total[-1], planned, rel_tol=1e-3, abs_tol=1e-9) or np.linalg.norm(gradient) > limit:
            _log.warning("The masked sum does not fit the silos' plans, so the round is tried again.")
            return None
        gradient *= total[-1]
        return Outcome(gradient, list(updates))
