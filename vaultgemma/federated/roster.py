"""What the server knows of the silos: who may take part, with what weight, and what each has spent."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Iterable
from typing import Any, NoReturn

from vaultgemma.federated import fednova, recipe
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, FederationConfig, Member
from vaultgemma.federated.shared_model import differences
from vaultgemma.federated.transport import messages
from vaultgemma.federated.transport.messages import Profile, ProtocolError, Stretch
from vaultgemma.privacy.federation import related
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import silos as silos_runs
from vaultgemma.privacy.options.terms import SharedNoise

_log = logging.getLogger(__name__)
_GONE_BACK = "its ledger has gone back, so its own ε is too low; it can return with a new run.dir"


class Roster:
    def __init__(self, members: dict[str, Member], identity: dict[str, Any], saved: dict[str, Any]) -> None:
        """`identity` is that of the server's model. `saved` is an earlier `as_dict()`, or empty at the beginning."""
        self.members, self._identity = dict(sorted(members.items())), identity

        # Of this start of the server alone.
        self.admitted: dict[str, Profile] = {}
        self.absent: dict[str, str] = {}  # Those whose last conversation failed, and why.
        self._claims: dict[str, Profile] = {}  # Admitted or not, or one that is put out would move the median.

        known = Lineage.from_dict({"foreign": [], "runs": []} | saved)
        self._runs = {(run.silo, run.run_id): run for run in known.runs}
        self.together = known.together
        # The runs on silos' data that only those silos knew of, from other servers.
        self._brought = Lineage.from_dict({"foreign": [], "runs": saved.get("brought", [])}).runs
        self.barred: list[str] = list(saved.get("barred", []))  # The runs whose ledgers have gone back.
        self._heard: dict[str, dict[str, Any]] = dict(saved.get("heard", {}))  # Each run's last update.
        self._added: dict[str, dict[str, Any]] = dict(saved.get("added", {}))  # Each silo's last one in the model.

    def as_dict(self) -> dict[str, Any]:
        return {
            "runs": [dataclasses.asdict(run) for run in _by_name(self._runs.values())],
            **({"brought": [dataclasses.asdict(run) for run in self._brought]} if self._brought else {}),
            "together": [list(ids) for ids in self.together],
            "barred": list(self.barred),
            "added": dict(self._added),
            "heard": dict(self._heard),
        }

    def runs(self, silo: str | None = None) -> list[Spending]:
        """Guarantee: a silo that began a new ledger keeps its old one here, and no count of draws ever falls."""
        by_name = _by_name(silos_runs.with_brought([*self._runs.values()], self._brought))
        return [run for run in by_name if silo in (None, run.silo)]

    def note_founders(self) -> None:
        """Guarantee: runs count as planned together only if the server knew them all before any had made a step."""
        if self._runs and not any(run.draws for run in self._runs.values()):
            self.together = (tuple(run.run_id for run in _by_name(self._runs.values())),)  # None that was brought.

    def other_runs(self, silo: str) -> messages.OtherRuns:
        """The runs that the silo's own report must count, and that it could not know of."""
        runs = related(self.runs(), silo)
        if profile := self.admitted.get(silo):
            runs = [run for run in runs if run.run_id != profile.spending.run_id]
        return messages.OtherRuns(runs=tuple(runs), together=self.together if runs else ())

    def admit(self, silo: str, hello: messages.Hello) -> None:
        if differing := differences(self._identity, hello.identity):
            raise ProtocolError(f"it disagrees with the server about {', '.join(differing)}")
        self._enter(silo, hello.profile, has_trained=False)
        news = [run for run in hello.other_runs if (run.silo, run.run_id) not in self._runs]
        self._brought = silos_runs.furthest(self._brought, news)
        self.admitted[silo] = hello.profile

    def hear(self, silo: str, reply: messages.Update | messages.Declined) -> None:
        """Take in a reply's profile. A silo that fails the checks, or has another ledger, must be greeted again."""
        before = self.admitted.pop(silo)
        self._enter(silo, reply.profile, has_trained=isinstance(reply, messages.Update))
        if reply.profile.spending.run_id != before.spending.run_id:
            raise ProtocolError("it has begun a new run")
        self.admitted[silo] = reply.profile

    def _enter(self, silo: str, profile: Profile, *, has_trained: bool) -> None:
        """Record what the silo has spent, and raise if its profile contradicts what the server knows."""
        spending, agreed_steps = profile.spending, self.members[silo].local_steps
        if spending.silo != silo:
            raise ProtocolError("its config gives it another silo.name")
        if any(run_id == spending.run_id and other != silo for other, run_id in self._runs):
            raise ProtocolError("its run has the id of another silo's")  # A report would count one of the two.
        if _key(spending) in self.barred:
            raise ProtocolError(_GONE_BACK)
        known = self._runs.get((silo, spending.run_id), spending)
        if spending.draws < known.draws or spending.mechanism != known.mechanism:
            repeated = min(profile.local_steps, spending.draws) if has_trained else 0
            self._bar(silo, spending, repeated)
        self._runs.pop((silo, spending.run_id), None)  # So that it goes to the end, as the silo's newest run.
        self._runs[silo, spending.run_id] = spending
        self._claims[silo] = profile
        if agreed_steps not in (None, profile.local_steps):
            raise ProtocolError(f"it makes {profile.local_steps} local steps, and the server's plan has {agreed_steps}")

    def _bar(self, silo: str, spending: Spending, repeated: int) -> NoReturn:
        """Guarantee: the run never returns, and the `repeated` steps that it made twice are counted twice."""
        self.admitted.pop(silo, None)
        self.barred.append(_key(spending))
        if not repeated:
            raise ProtocolError(_GONE_BACK)
        again = dataclasses.replace(spending, run_id=f"{spending.run_id}-repeated", draws=repeated)
        self._runs[silo, again.run_id] = again
        raise ProtocolError(f"its update repeats steps that were sent or are in the model already: {_GONE_BACK}")

    def check_terms(self, silo: str, wanted: SharedNoise | None) -> None:
        """Raise if the others would not share a sum with it. This spares their budgets; no guarantee rests on it."""

        def is_wanted(run: Spending) -> bool:
            shared = run.mechanism.shared
            return (shared and dataclasses.replace(shared, id="")) == wanted

        own = self.admitted[silo].spending
        peers = [profile.spending for profile in self.admitted.values() if is_wanted(profile.spending)]
        if not is_wanted(own):
            cause = "the server about federation.honest_silos, federation.dishonest_silos or the number of silos"
        elif own.mechanism.shared != statistics.mode(peer.mechanism.shared for peer in peers):
            cause = "the other silos about federation.identities"
        elif wanted and bool(own.not_private) != statistics.mode(bool(peer.not_private) for peer in peers):
            cause = "the other silos about being private; compare their debug switches"
        else:
            return
        del self.admitted[silo], self._claims[silo]  # Its next hello may show it mended.
        raise ProtocolError(f"it disagrees with {cause}")

    def check_sgd(self, silo: str) -> None:
        """Only then is its direction a mean of gradients, for the server's optimizer."""
        if (name := self.admitted[silo].optimizer.name) != "sgd":
            del self.admitted[silo], self._claims[silo]  # Its next hello may show it mended.
            raise ProtocolError(
                f"it has {name} and disagrees with federation.optimizer, which needs optimizer.name=sgd"
            )

    def check_rate(self, silo: str, max_scale: float, size: int, weights_norm: float) -> None:
        """An update is as long as its learning rate makes it, so one wrong rate would carry off the model.

        `size` and `weights_norm` are the number of shared weights and their norm.
        """

        def step_length(profile: Profile) -> float:
            norm = fednova.usual_norm(profile, size, weights_norm)  # Unknown for SGD without clipping.
            return 0.0 if math.isinf(norm) else profile.optimizer.learning_rate * norm

        own, claims = self.admitted[silo], self._claims.values()
        rates = [other.optimizer.learning_rate for other in claims if other.optimizer.name == own.optimizer.name]
        highest_rate = max_scale * statistics.median_low(rates)
        # The steps of sound recipes differ widely in length, but none is longer than the weights.
        longest_step = max(max_scale * statistics.median_low(map(step_length, claims)), weights_norm)
        if own.optimizer.learning_rate > highest_rate or step_length(own) > longest_step:
            del self.admitted[silo]  # Its next hello may show it mended.
            raise ProtocolError("its learning rate is over federation.max_scale times the silos' median")

    def most_steps(self, silo: str) -> int:
        return self.members[silo].local_steps or MOST_LOCAL_STEPS

    def check_update(self, silo: str, update: messages.Update) -> None:
        """Raise unless the update's steps are as planned, are paid for, and have not been sent before."""
        profile, stretch = self.admitted[silo], update.stretch
        spending, end = profile.spending, stretch.end_draw
        if update.earlier_plan:
            is_planned = stretch.steps <= self.most_steps(silo)
        else:
            is_planned = stretch.steps == profile.steps_from(stretch.first_draw)
        if not stretch.steps or not is_planned or stretch.first_step > stretch.first_draw:
            raise ProtocolError(f"it reports {stretch.steps} steps, which is not its plan")
        if end > spending.draws:
            raise ProtocolError("its ledger has not paid for its update")

        heard = {"task": update.task, "from": stretch.first_draw, "through": end}
        last = self._heard.get(_key(spending), heard)
        if last != heard and stretch.first_draw < last["through"]:  # An equal one is the stored reply again.
            self._bar(silo, spending, min(end, last["through"]) - stretch.first_draw)
        self._heard[_key(spending)] = heard

        added = self._added.get(silo, {})
        if added.get("run_id") == spending.run_id and stretch.first_draw < added["through"]:
            raise ProtocolError("its update repeats steps that are in the model already")

    def add(self, silo: str, stretch: Stretch) -> None:
        """Note that an update has gone into the model."""
        run_id = self.admitted[silo].spending.run_id
        self._added[silo] = {"run_id": run_id, "through": stretch.end_draw, "rounds": self.rounds(silo) + 1}
        if self.is_used_up(silo):
            _log.info("The silo %s has spent its budget, and retires.", silo)

    def rounds(self, silo: str) -> int:
        """How many of its updates are in the model."""
        return self._added.get(silo, {}).get("rounds", 0)

    def is_used_up(self, silo: str) -> bool:
        """Whether its last step is in the model, and it has shown no new budget."""
        last, profile = self._added.get(silo), self.admitted.get(silo)
        if not last or (profile and profile.spending.run_id != last["run_id"]):
            return False
        return bool(last["through"] == self._runs[silo, last["run_id"]].mechanism.steps)

    def shares(self, silos: list[str]) -> dict[str, float]:
        return fednova.shares({silo: self.members[silo].size or self.admitted[silo].size for silo in silos})

    def round_shares(self, config: FederationConfig, stretches: dict[str, Stretch]) -> dict[str, float]:
        """p_k for the silos that made these steps.

        Banded noise cancels across rounds only while its weight stays the same. So where the server has the optimizer,
        the share of a silo that is missing goes to no other.
        """
        profiles, counted = self._claims, dict(stretches)
        if config.optimizer and any(profile.spending.mechanism.bands > 1 for profile in profiles.values()):
            for silo, profile in profiles.items():
                if silo not in counted and not profile.retired and _key(profile.spending) not in self.barred:
                    draw = profile.spending.draws
                    counted[silo] = Stretch(draw, draw, profile.steps_from(draw))
        sizes = {silo: self.members[silo].size or profiles[silo].size for silo in counted}
        shares = fednova.shares(sizes)
        if config.weighs_by_noise:
            variances = {silo: fednova.lasting_variance(profiles[silo], stretch) for silo, stretch in counted.items()}
            shares = recipe.shares(sizes, variances)
        return {silo: shares[silo] for silo in stretches}

    def warn_of_imbalance(self, config: FederationConfig) -> None:
        """Judged by the first round after each silo's warm-up, had all taken part."""
        if not config.optimizer and self.admitted and all(map(_only_sends_gradients, self.admitted.values())):
            _log.warning("Each silo makes one SGD step in a round. They would learn more with federation.optimizer.")
        if config.weighs_by_noise:
            return
        shares, variances = self.shares(list(self.admitted)), {}
        for silo, profile in self.admitted.items():
            first = min(profile.optimizer.warmup_steps, profile.spending.mechanism.steps - 1)
            stretch = Stretch(first, first, profile.steps_from(first))
            weight = shares[silo] * fednova.silo_terms(config.algorithm, profile, stretch).weight
            variances[silo] = weight**2 * fednova.noise_variance(profile, stretch)
        total = sum(variances.values())
        for silo, variance in variances.items():
            if variance > max(0.5, 1.5 * shares[silo]) * total:
                _log.warning(
                    f"The silo {silo} has {shares[silo]:.0%} of the weight, and would add {variance / total:.0%} of "
                    "the noise's variance. Give it a smaller size, a larger privacy.batch_size, or local steps that "
                    "are closer to the others'."
                )
        if len({profile.optimizer.name for profile in self.admitted.values()}) > 1:
            _log.warning("The silos use different optimizers, whose updates are on different scales. Choose one.")


def _by_name(runs: Iterable[Spending]) -> list[Spending]:
    return sorted(runs, key=lambda run: run.silo or "")  # A silo's newest run stays its last.


def _only_sends_gradients(profile: Profile) -> bool:
    return profile.local_steps == 1 and profile.optimizer.name == "sgd"


def _key(run: Spending) -> str:
    return f"{run.silo}/{run.run_id}"
