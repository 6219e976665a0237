"""One round: choose the silos, collect and check their updates, and sum them into the server's gradient.

Updates are collected by waiting for all, or with federation.buffer as they come. They are summed in the open, or with
federation.secure_aggregation under masks.
"""

import logging
import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vaultgemma.errors import InputError, RunError
from vaultgemma.federated import compression, fednova, secure_sum, shared_sum
from vaultgemma.federated.conversations import Conversation, Conversations, Dispatcher, Trained
from vaultgemma.federated.roster import Roster
from vaultgemma.federated.saves import ServerState
from vaultgemma.federated.settings import FederationConfig
from vaultgemma.federated.transport.messages import ProtocolError, Task
from vaultgemma.storage import files

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    gradient: np.ndarray
    silos: list[str]  # Whose updates are in it.
    noise_variance: float = 0.0  # Of each coordinate, for federation.optimizer.


class Rounds:
    def __init__(self, config: FederationConfig, state: ServerState, roster: Roster, dispatcher: Dispatcher) -> None:
        self._config, self._state, self._roster, self._dispatcher = config, state, roster, dispatcher
        self._talk = Conversations(roster, config, state)
        self._codec = compression.Codec(config.compression, config.topk_fraction, state.shared.size)
        self._secure = secure_sum.ServerSide(self._talk, state.shared.size, self._ask)
        self._shared = shared_sum.ServerSide(self._talk, state.shared.size, self._ask)
        self._retired: set[str] = set()  # Those that said so, and whose last steps never reached the model.

    def greet(self, silos: list[str]) -> None:
        seconds = max(self._config.patience_seconds, self._config.resend_seconds)
        self._succeeded(self._dispatcher.all({silo: self._talk.greet(silo) for silo in silos}, seconds))

    def next(self) -> Outcome | None:
        """Run a round, with retries. None once too few silos have any budget left."""
        config, state = self._config, self._state
        for failures in range(config.retries + 1):
            self._dispatcher.pause(min(config.patience_seconds, 10) if failures else 0)
            updates = self._collect_buffer() if config.buffer else self._collect_all()
            if len(updates) < self._quorum():
                if len(self._candidates()) < self._quorum():
                    return None
                continue
            gradient = self._masked_sum(updates) if config.secure_aggregation else self._sum(updates)
            if gradient is None:
                state.attempt += 1  # Some silos have masked their updates, and will mask them for no other cohort.
                state.save(self._roster.as_dict())
                continue
            for silo, update in updates.items():
                self._roster.add(silo, update.stretch)
            state.attempt, state.dropouts = 0, []
            return self._outcome(gradient, updates)
        if state.dropouts:
            state.dropouts = []  # They may be mended before the next start.
            state.save(self._roster.as_dict())
        raise self._failure()

    def wind_up(self) -> None:
        """After the last round, bring the server's counts and the silos' reports up to date."""
        roster, dispatcher = self._roster, self._dispatcher
        # These may have spent more than the server has heard of.
        unheard = dispatcher.busy() | (roster.absent.keys() & dispatcher.transport.online())
        dispatcher.drop_all()
        self.greet(sorted(unheard))
        # These count other runs in their own reports, and must learn how those have ended.
        present = roster.admitted.keys() - roster.absent.keys()
        self.greet([silo for silo in sorted(present) if roster.other_runs(silo).runs])

    def _failure(self) -> Exception:
        absent = self._roster.absent
        reasons = "".join(f" The silo {silo}: {reason}." for silo, reason in absent.items())
        fix = "Mend the silos" if self._config.honest_silos else "Mend the silos or lower federation.quorum"
        text = (
            f"Round {self._state.round + 1} has failed {self._config.retries + 1} times.{reasons} The earlier rounds "
            f"are saved. {fix}, then run the same command to resume."
        )
        is_misconfigured = not self._roster.admitted and any("disagrees" in reason for reason in absent.values())
        return InputError(text) if is_misconfigured else RunError(text)

    # Whom to ask.

    def _candidates(self) -> list[str]:
        """Least used first. A spent silo counts until it says so: it may hold an update that a crash kept from us."""
        roster = self._roster
        left = [silo for silo in roster.members if silo not in self._retired and not roster.is_used_up(silo)]
        # The digest breaks ties in an order that changes with the round, and is the same after a crash.
        return sorted(left, key=lambda silo: (roster.rounds(silo), files.digest({silo: self._state.round})))

    def _reachable(self) -> list[str]:
        """No round waits for a silo that failed before and is still offline."""
        online = self._dispatcher.transport.online()
        return [silo for silo in self._candidates() if silo in online or silo not in self._roster.absent]

    def _invited(self) -> list[str]:
        """A failure to mask makes all the others pay again, so only a quorum's need earns a second chance."""
        reachable, dropouts = self._reachable(), self._state.dropouts
        steady = [silo for silo in reachable if silo not in dropouts]
        ready = [silo for silo in steady if silo in self._roster.admitted and silo not in self._roster.absent]
        if len(ready) >= self._quorum():
            return steady
        return [silo for silo in reachable if dropouts.count(silo) < 2]

    def _quorum(self) -> int:
        """The fewest updates that make a round."""
        config = self._config
        if config.buffer:
            return 1
        if config.quorum:
            return config.quorum
        if terms := config.terms(len(self._roster.members)):
            return terms.least_cohort
        asked = min(config.participants or len(self._roster.members), len(self._candidates()))
        fewest = 2 if config.secure_aggregation else 1
        return max(asked // 2 + 1, fewest)

    # Collecting the updates.

    def _collect_all(self) -> dict[str, Trained]:
        """Where not all are asked, others stand in for those that fail. Nobody pays while a quorum is out of reach."""
        wanted = self._config.participants or len(self._roster.members)
        waiting, admitted = self._invited(), self._roster.admitted

        # A silo whose budget is spent has a stored reply or none, so asking it costs nothing.
        spent = [silo for silo in waiting if silo in admitted and admitted[silo].retired][:wanted]
        updates = self._train(spent)
        waiting = [silo for silo in waiting if silo not in spent]

        unknown = [silo for silo in waiting if silo not in admitted]
        ready = self._prepare([silo for silo in waiting if silo in admitted])
        if len(updates) + len(ready) < self._quorum():
            ready += self._prepare(unknown)
        else:
            ready += unknown  # They are greeted while the others train, and hold up nobody.
        waiting = [silo for silo in waiting if silo in ready]

        while waiting and len(updates) < wanted and len(updates) + len(waiting) >= self._quorum():
            missing = wanted - len(updates)
            chosen, waiting = waiting[:missing], waiting[missing:]
            updates |= self._train(chosen)
        return dict(sorted(updates.items()))

    def _collect_buffer(self) -> dict[str, Trained]:
        """The next updates to arrive, from whichever weights they began. Fewer only if no silo has one to send."""
        dispatcher = self._dispatcher
        for silo in self._reachable():
            if silo not in dispatcher.busy():
                dispatcher.begin(silo, self._training(silo))
        updates: dict[str, Trained] = {}
        while len(updates) < (self._config.buffer or 0) and dispatcher.busy():
            silo, outcome = dispatcher.next()
            if isinstance(outcome, Trained) and self._staleness(outcome) > self._config.max_staleness:
                self._succeeded({silo: ProtocolError("its update is too stale")})
                dispatcher.begin(silo, self._training(silo))
            else:
                updates |= self._accepted({silo: outcome})
        return dict(sorted(updates.items()))

    def _prepare(self, silos: list[str]) -> list[str]:
        passed = self._succeeded(self._dispatcher.all({silo: self._talk.prepare(silo) for silo in silos}))
        return [silo for silo in silos if silo in passed]

    def _train(self, silos: list[str]) -> dict[str, Trained]:
        return self._accepted(self._dispatcher.all({silo: self._training(silo) for silo in silos}))

    def _training(self, silo: str) -> Conversation:
        config, state = self._config, self._state
        task = Task(
            federation=state.id,
            round=state.round,
            attempt=state.attempt,
            layout=state.shared.digest,
            weights=state.digest,
            algorithm=config.algorithm,
            compression=config.compression,
            topk_fraction=float(config.topk_fraction),
            secure=config.secure_aggregation,
        )
        return self._talk.train(silo, task, state.weights_file(), self._codec.length)

    def _staleness(self, update: Trained) -> int:
        return self._state.round - update.task.round

    # Checking them.

    def _succeeded(self, outcomes: dict[str, Any]) -> dict[str, Any]:
        """The outcomes that are not errors. The other silos are noted as absent."""
        for silo, outcome in outcomes.items():
            self._roster.absent.pop(silo, None)
            if isinstance(outcome, ProtocolError):
                _log.warning("Going on without the silo %s: %s.", silo, outcome)
                self._roster.absent[silo] = str(outcome)
        if self._roster.barred != self._state.roster.get("barred", []):
            self._state.save(self._roster.as_dict())  # After a crash its ledger could look whole again.
        return {silo: outcome for silo, outcome in outcomes.items() if silo not in self._roster.absent}

    def _ask(self, conversations: dict[str, Conversation]) -> dict[str, Any]:
        return self._succeeded(self._dispatcher.all(conversations))

    def _accepted(self, outcomes: dict[str, Any]) -> dict[str, Trained]:
        """The usable updates among the outcomes of `_training`."""
        for silo, outcome in outcomes.items():
            if outcome is None:
                self._retired.add(silo)
            elif isinstance(outcome, Trained) and outcome.update:
                try:
                    self._check_norm(silo, outcome.update)
                except ProtocolError as error:
                    outcomes[silo] = error
        return {silo: outcome for silo, outcome in self._succeeded(outcomes).items() if outcome is not None}

    def _check_norm(self, silo: str, update: BinaryIO) -> None:
        norm = math.hypot(*(np.linalg.norm(values.astype(float)) for _, values in self._codec.decode(update)))
        if not math.isfinite(norm):
            raise ProtocolError("its update is not finite")
        if norm > (limit := self._norm_limit(silo)):
            raise ProtocolError(f"its update has norm {norm:.3g}, and federation.max_scale allows {limit:.3g}")

    def _norm_limit(self, silo: str) -> float:
        # Under top-k, a coordinate that is sent has been adding up for about 1 / fraction rounds.
        kept = self._config.topk_fraction if self._config.compression == "topk" else 1
        usual = fednova.usual_norm(self._roster.admitted[silo], self._state.shared.size, self._state.norm)
        return self._config.max_scale * usual / math.sqrt(kept)

    # Summing them.

    def _terms(self, silo: str, update: Trained) -> fednova.Terms:
        return fednova.silo_terms(self._config.algorithm, self._roster.admitted[silo], update.stretch)

    def _shares(self, updates: dict[str, Trained]) -> dict[str, float]:
        stretches = {silo: update.stretch for silo, update in updates.items()}
        return self._roster.round_shares(self._config, stretches)

    def _outcome(self, total: np.ndarray, updates: dict[str, Trained]) -> Outcome:
        """An optimizer on the server takes the mean gradient, and leaves the length of the step to its own rate."""
        if not self._config.optimizer:
            return Outcome(total, list(updates))
        if self._config.honest_silos:
            return Outcome(total, list(updates), shared_sum.variance(updates, self._roster.admitted))
        shares, (length, factors) = self._shares(updates), self._length_and_factors(updates)
        work = variance = 0.0
        for silo, update in updates.items():
            profile = self._roster.admitted[silo]
            work += shares[silo] * fednova.silo_work(profile, update.stretch).effective
            variance += (length * factors[silo]) ** 2 * fednova.noise_variance(profile, update.stretch)
        total /= work
        return Outcome(total, list(updates), variance / work**2)

    def _length_and_factors(self, updates: dict[str, Trained]) -> tuple[float, dict[str, float]]:
        """τ_eff, and the factor of each direction. They come from the plans, and not from any number in a reply."""
        shares = self._shares(updates)
        length, factors = 0.0, {}
        for silo, update in updates.items():
            terms = self._terms(silo, update)
            discount = fednova.discount(self._staleness(update), self._config.staleness_exponent)
            length += shares[silo] * terms.length
            factors[silo] = shares[silo] * terms.weight * discount
        return length, factors

    def _sum(self, updates: dict[str, Any]) -> np.ndarray:
        length, factors = self._length_and_factors(updates)
        gradient = np.zeros_like(self._state.weights)
        for silo, trained in updates.items():
            for block, values in self._codec.decode(trained.update):
                gradient[block] += np.float32(length * factors[silo]) * values
        return gradient

    def _masked_sum(self, updates: dict[str, Trained]) -> np.ndarray | None:
        """None if a silo fails to mask or the sum is spoiled."""
        if self._config.honest_silos:
            gradient, dropouts = self._shared.mean(updates, self._roster.admitted, self._config.max_scale)
            self._state.dropouts += dropouts
            return gradient
        terms = {silo: self._terms(silo, update) for silo, update in updates.items()}
        _, factors = self._length_and_factors(updates)
        limit = sum(factor * self._norm_limit(silo) for silo, factor in factors.items())
        gradient, dropouts = self._secure.gradient(updates, self._shares(updates), terms, limit)
        self._state.dropouts += dropouts
        return gradient
