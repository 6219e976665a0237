"""What the server knows of the silos: who may take part, with what weight, and what each has spent."""

import dataclasses
import logging
import statistics
from typing import Any

from vaultgemma.federated import fednova
from vaultgemma.federated.settings import FederationConfig, Member
from vaultgemma.federated.status import Status, Stretch
from vaultgemma.federated.wire import Message, ProtocolError
from vaultgemma.privacy.lineage import Lineage, Spending

_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, members: dict[str, Member], identity: dict[str, Any], saved: dict[str, Any]) -> None:
        self.members, self._identity = dict(sorted(members.items())), identity
        self.admitted: dict[str, Status] = {}  # In this start of the server.
        self.absent: dict[str, str] = {}  # Those whose last conversation failed, and why.
        runs = Lineage.from_dict({"foreign": [], "runs": saved.get("runs", [])}).runs
        self._runs = {(run.silo, run.run_id): run for run in runs}
        self._added: dict[str, dict[str, Any]] = dict(saved.get("added", {}))

    def as_dict(self) -> dict[str, Any]:
        return {"runs": [dataclasses.asdict(run) for run in self.runs()], "added": dict(self._added)}

    def runs(self, silo: str | None = None) -> list[Spending]:
        """Guarantee: a silo that began a new ledger keeps its old one here, and no count of draws ever falls."""
        return [self._runs[key] for key in sorted(self._runs) if silo in (None, key[0])]

    def admit(self, silo: str, hello: Message) -> None:
        theirs = hello.get("identity", dict)
        if differing := [name for name, value in self._identity.items() if theirs.get(name) != value]:
            raise ProtocolError(f"it disagrees with the server about {', '.join(differing)}")
        self.admitted[silo] = self._checked(silo, Status.of(hello))

    def hear(self, silo: str, reply: Message) -> Status:
        """The status in a reply. Another ledger than the one that was admitted needs a new hello."""
        before, status = self.admitted.pop(silo), self._checked(silo, Status.of(reply))
        if status.spending.run_id != before.spending.run_id:
            raise ProtocolError("it has begun a new run")
        self.admitted[silo] = status
        return status

    def _checked(self, silo: str, status: Status) -> Status:
        spending, agreed = status.spending, self.members[silo].local_steps
        if spending.silo != silo:
            raise ProtocolError("its config gives it another silo.name")
        known = self._runs.get((silo, spending.run_id), spending)
        if spending.draws < known.draws or spending.mechanism != known.mechanism:
            raise ProtocolError(f"its ledger has gone back from {known.draws} steps, so its own ε is too low")
        self._runs[silo, spending.run_id] = spending
        if agreed not in (None, status.local_steps):
            raise ProtocolError(f"it makes {status.local_steps} local steps, and the server's plan has {agreed}")
        return status

    def check_rate(self, silo: str, max_scale: float) -> None:
        """An update is as long as its learning rate makes it, so one wrong rate would carry off the model."""
        own = self.admitted[silo].optimizer
        rates = [
            status.optimizer.learning_rate for status in self.admitted.values() if status.optimizer.name == own.name
        ]
        if own.learning_rate > max_scale * statistics.median_low(rates):
            raise ProtocolError("its learning rate is over federation.max_scale times the silos' median")

    def check_stretch(self, silo: str, stretch: Stretch) -> None:
        status, last = self.admitted[silo], self._added.get(silo, {})
        end = stretch.first_draw + stretch.steps
        if not 0 < stretch.steps == status.steps_from(stretch.first_draw) or stretch.first_step > stretch.first_draw:
            raise ProtocolError(f"it reports {stretch.steps} steps, which is not its plan")
        if end > status.spending.draws:
            raise ProtocolError("its ledger has not paid for its update")
        if last.get("run_id") == status.spending.run_id and stretch.first_draw < last["through"]:
            raise ProtocolError("its update repeats steps that are in the model already")

    def add(self, silo: str, stretch: Stretch) -> None:
        """Note that an update has gone into the model."""
        run_id, through = self.admitted[silo].spending.run_id, stretch.first_draw + stretch.steps
        self._added[silo] = {"run_id": run_id, "through": through, "rounds": self.rounds(silo) + 1}
        if self.is_used_up(silo):
            _log.info("The silo %s has spent its budget, and retires.", silo)

    def rounds(self, silo: str) -> int:
        return self._added.get(silo, {}).get("rounds", 0)

    def is_used_up(self, silo: str) -> bool:
        """Whether its last step is in the model, and it has shown no new budget."""
        last, status = self._added.get(silo), self.admitted.get(silo)
        if not last or (status and status.spending.run_id != last["run_id"]):
            return False
        return bool(last["through"] == self._runs[silo, last["run_id"]].mechanism.steps)

    def shares(self, silos: list[str]) -> dict[str, float]:
        return fednova.shares({silo: self.members[silo].size or self.admitted[silo].size for silo in silos})

    def warn_of_imbalance(self, config: FederationConfig) -> None:
        """Judged by the first round after each silo's warm-up, had all taken part."""
        shares, variances = self.shares(list(self.admitted)), {}
        for silo, status in self.admitted.items():
            first = min(status.optimizer.warmup_steps, status.spending.mechanism.steps - 1)
            stretch = Stretch(first, first, status.steps_from(first))
            weight = shares[silo] * status.terms(config.algorithm, stretch).weight
            variances[silo] = weight**2 * status.noise_variance(stretch)
        for silo, variance in variances.items():
            if variance > max(0.5, 1.5 * shares[silo]) * sum(variances.values()):
                _log.warning(
                    f"The silo {silo} has {shares[silo]:.0%} of the weight, and would add "
                    f"{variance / sum(variances.values()):.0%} of the noise's variance. Give it a smaller size, a "
                    "larger privacy.batch_size, or local steps that are closer to the others'."
                )
        if len({status.optimizer.name for status in self.admitted.values()}) > 1:
            _log.warning("The silos use different optimizers, whose updates are on different scales. Choose one.")
