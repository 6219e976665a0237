"""What the server knows of the silos: who may take part, with what weight, and what each has spent."""

import dataclasses
import logging
import math
import statistics
from typing import Any, NoReturn

from vaultgemma.federated import fednova
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, FederationConfig, Member
from vaultgemma.federated.status import Status, Stretch
from vaultgemma.federated.transport.messages import Message, ProtocolError
from vaultgemma.privacy.federation import related
from vaultgemma.privacy.lineage import Lineage, Spending

_log = logging.getLogger(__name__)
_GONE_BACK = "its ledger has gone back, so its own ε is too low; it can return with a new run.dir"


class Roster:
    def __init__(self, members: dict[str, Member], identity: dict[str, Any], saved: dict[str, Any]) -> None:
        self.members, self._identity = dict(sorted(members.items())), identity
        self.admitted: dict[str, Status] = {}  # In this start of the server.
        self.absent: dict[str, str] = {}  # Those whose last conversation failed, and why.
        self.barred: list[str] = list(saved.get("barred", []))  # The runs whose ledgers have gone back.
        self._claims: dict[str, Status] = {}  # Admitted or not, or one that is put out would move the median.
        self._heard: dict[str, dict[str, Any]] = dict(saved.get("heard", {}))  # Each run's last task and steps.
        known = Lineage.from_dict({"foreign": [], "runs": []} | saved)
        self._runs = {(run.silo, run.run_id): run for run in known.runs}
        self.together = known.together
        self._added: dict[str, dict[str, Any]] = dict(saved.get("added", {}))

    def as_dict(self) -> dict[str, Any]:
        runs = [dataclasses.asdict(run) for run in self.runs()]
        record = {"runs": runs, "together": list(map(list, self.together)), "barred": list(self.barred)}
        return record | {"added": dict(self._added), "heard": dict(self._heard)}

    def runs(self, silo: str | None = None) -> list[Spending]:
        """Guarantee: a silo that began a new ledger keeps its old one here, and no count of draws ever falls."""
        by_name = sorted(self._runs.values(), key=lambda run: run.silo or "")  # A silo's newest run stays its last.
        return [run for run in by_name if silo in (None, run.silo)]

    def note_founders(self) -> None:
        """Guarantee: runs count as planned together only if the server knew them all before any had made a step."""
        if self._runs and not any(run.draws for run in self._runs.values()):
            self.together = (tuple(run.run_id for run in self.runs()),)

    def beside(self, silo: str) -> dict[str, Any]:
        """For a request's header: the runs that the silo's own report must count, if it could not know of them."""
        runs, status = related(self.runs(), silo), self.admitted.get(silo)
        others = tuple(run for run in runs if not status or run.run_id != status.spending.run_id)
        return {"beside": dataclasses.asdict(Lineage(runs=others, together=self.together))} if others else {}

    def admit(self, silo: str, hello: Message) -> None:
        theirs = hello.get("identity", dict)
        if differing := [name for name, value in self._identity.items() if theirs.get(name) != value]:
            raise ProtocolError(f"it disagrees with the server about {', '.join(differing)}")
        self.admitted[silo] = self._checked(silo, Status.of(hello))

    def hear(self, silo: str, reply: Message) -> Status:
        """The status in a reply. Another ledger than the one that was admitted needs a new hello."""
        before = self.admitted.pop(silo)
        status = self._checked(silo, Status.of(reply), has_trained=reply.kind in ("update", "trained"))
        if status.spending.run_id != before.spending.run_id:
            raise ProtocolError("it has begun a new run")
        self.admitted[silo] = status
        return status

    def _checked(self, silo: str, status: Status, *, has_trained: bool = False) -> Status:
        spending, agreed = status.spending, self.members[silo].local_steps
        if spending.silo != silo:
            raise ProtocolError("its config gives it another silo.name")
        if _key(spending) in self.barred:
            raise ProtocolError(_GONE_BACK)
        known = self._runs.get((silo, spending.run_id), spending)
        if spending.draws < known.draws or spending.mechanism != known.mechanism:
            self._bar(silo, spending, min(status.local_steps, spending.draws) * has_trained)
        self._runs.pop((silo, spending.run_id), None)
        self._runs[silo, spending.run_id], self._claims[silo] = spending, status
        if agreed not in (None, status.local_steps):
            raise ProtocolError(f"it makes {status.local_steps} local steps, and the server's plan has {agreed}")
        return status

    def _bar(self, silo: str, spending: Spending, repeated: int) -> NoReturn:
        """Guarantee: the run never returns, and the steps that it made twice are counted twice."""
        self.admitted.pop(silo, None)
        self.barred.append(_key(spending))
        if not repeated:
            raise ProtocolError(_GONE_BACK)
        again = dataclasses.replace(spending, run_id=f"{spending.run_id}-repeated", draws=repeated)
        self._runs[silo, again.run_id] = again
        raise ProtocolError(f"its update repeats steps that were sent or are in the model already: {_GONE_BACK}")

    def check_rate(self, silo: str, max_scale: float, size: int, weights_norm: float) -> None:
        """An update is as long as its learning rate makes it, so one wrong rate would carry off the model."""

        def stride(status: Status) -> float:
            norm = status.usual_norm(size, weights_norm)  # Unknown for SGD without clipping.
            return 0.0 if math.isinf(norm) else status.optimizer.learning_rate * norm

        own, claims = self.admitted[silo], self._claims.values()
        rates = [status.optimizer.learning_rate for status in claims if status.optimizer.name == own.optimizer.name]
        # Sound recipes differ widely in stride, but none makes one step that is longer than the weights.
        longest = max(max_scale * statistics.median_low(map(stride, claims)), weights_norm)
        if own.optimizer.learning_rate > max_scale * statistics.median_low(rates) or stride(own) > longest:
            del self.admitted[silo]  # Its next hello may show it mended.
            raise ProtocolError("its learning rate is over federation.max_scale times the silos' median")

    def most_steps(self, silo: str) -> int:
        return self.members[silo].local_steps or MOST_LOCAL_STEPS

    def check_stretch(self, silo: str, task: str, stretch: Stretch, earlier_plan: bool) -> None:
        """`earlier_plan` says that the steps are from before a restart that changed their number."""
        status, end = self.admitted[silo], stretch.first_draw + stretch.steps
        planned = min(stretch.steps, self.most_steps(silo)) if earlier_plan else status.steps_from(stretch.first_draw)
        if not 0 < stretch.steps == planned or stretch.first_step > stretch.first_draw:
            raise ProtocolError(f"it reports {stretch.steps} steps, which is not its plan")
        if end > status.spending.draws:
            raise ProtocolError("its ledger has not paid for its update")
        heard = {"task": task, "from": stretch.first_draw, "through": end}
        last = self._heard.get(_key(status.spending), heard)
        if last != heard and stretch.first_draw < last["through"]:  # An equal one is the stored reply again.
            self._bar(silo, status.spending, min(end, last["through"]) - stretch.first_draw)
        self._heard[_key(status.spending)] = heard
        added = self._added.get(silo, {})
        if added.get("run_id") == status.spending.run_id and stretch.first_draw < added["through"]:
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


def _key(run: Spending) -> str:
    return f"{run.silo}/{run.run_id}"
