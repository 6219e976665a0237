"""What a silo says about itself, and what follows from it. All of it is settings and counts; none depends on text."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from vaultgemma.errors import check_range
from vaultgemma.federated import fednova
from vaultgemma.federated.settings import MOST_LOCAL_STEPS, Algorithm
from vaultgemma.federated.transport.messages import Message, ProtocolError, checked
from vaultgemma.privacy.lineage import Lineage, Spending
from vaultgemma.privacy.options import bands
from vaultgemma.privacy.settings import MOST_BANDS
from vaultgemma.train.optimizer import OptimizerConfig, learning_rate

_MALFORMED = ValueError, TypeError, KeyError, AttributeError, ArithmeticError
_MOST_BESIDE = 256


class Stretch(NamedTuple):
    """A round's local steps."""

    first_step: int
    first_draw: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class Status:
    size: int
    local_steps: int
    optimizer: OptimizerConfig
    spending: Spending
    turn: int  # Of the last task that it began. A new task needs a higher one.

    @classmethod
    def of(cls, message: Message) -> Self:
        record = message.get("status", dict)
        counts = {name: checked(record.get(name), name, int) for name in ("size", "local_steps", "turn")}
        try:
            check_range("size", counts["size"], at_least=1)
            check_range("local_steps", counts["local_steps"], at_least=1, at_most=MOST_LOCAL_STEPS)
            (spending,) = _checked_runs({"runs": [record["spending"]]}).runs
            optimizer = OptimizerConfig(**record["optimizer"])
            checked(optimizer.name, "status", str)
            learning_rate(optimizer, 0, 0, 1)
            check_range("the noise's variance", bands.variances(spending.mechanism.strategy)[-1], at_most=10**6)
        except _MALFORMED:
            raise ProtocolError("its status is malformed") from None
        return cls(**counts, optimizer=optimizer, spending=spending)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def retired(self) -> bool:
        return self.spending.draws == self.spending.mechanism.steps

    def steps_from(self, draw: int) -> int:
        """A round's steps. The last round has what is left of the budget."""
        return min(self.local_steps, self.spending.mechanism.steps - draw)

    def work(self, stretch: Stretch) -> fednova.Work:
        """Exact for SGD. For Adam and Muon it is the sum of the learning rates, which is a heuristic."""
        return fednova.work(*self._recipe(stretch))

    def terms(self, algorithm: Algorithm, stretch: Stretch) -> fednova.Terms:
        return fednova.terms(algorithm, self.work(stretch), 1.0 if self._is_sgd else self._noise or 1.0)

    def noise_variance(self, stretch: Stretch) -> float:
        """Of one coordinate of its direction. Adam and Muon scale the noise to about 1."""
        parts = np.array(fednova.coefficients(*self._recipe(stretch)))
        deviation = self._noise if self._is_sgd else bool(self._noise)
        return float(deviation**2 * (parts @ parts) / parts.sum() ** 2)

    def usual_norm(self, size: int, weights_norm: float) -> float:
        """About the most that its direction can measure. SGD without clipping has no such limit."""
        clip_norm, root = self.spending.mechanism.clip_norm, math.sqrt(size)
        step = (clip_norm or math.inf) + self._noise * root if self._is_sgd else root
        return step + self.optimizer.weight_decay * weights_norm

    def _recipe(self, stretch: Stretch) -> tuple[list[float], float, float]:
        steps, draws = (first + np.arange(stretch.steps) for first in (stretch.first_step, stretch.first_draw))
        rates: Any = learning_rate(self.optimizer, steps, draws, self.spending.mechanism.steps)  # type: ignore[arg-type]
        # In float32 the end of a long decay can be zero, and a_k is a divisor.
        rates = np.maximum(rates, 1e-7 * self.optimizer.learning_rate)
        return rates.tolist(), self.optimizer.momentum * self._is_sgd, self.optimizer.proximal

    @property
    def _is_sgd(self) -> bool:
        return self.optimizer.name == "sgd"

    @property
    def _noise(self) -> float:
        """The deviation of one step's noise: σC/B, or with several bands more."""
        mechanism = self.spending.mechanism
        (phase,), gain = mechanism.phases, math.sqrt(bands.variances(mechanism.strategy)[-1])
        return gain * phase.noise_multiplier * (mechanism.clip_norm or 0) / phase.batch_size


def told_beside(request: Message) -> Lineage:
    """The other runs on a silo's data that a request tells of."""
    try:
        told = _checked_runs(request.get_or("beside", {"runs": []}))
        check_range("the number of runs", len(told.runs), at_most=_MOST_BESIDE)
    except _MALFORMED:
        raise ProtocolError("the runs that it tells of are malformed") from None
    return told


def _checked_runs(record: dict[str, Any]) -> Lineage:
    found = Lineage.from_dict({"foreign": [], "runs": record["runs"], "together": record.get("together", ())})
    for run in found.runs:
        (phase,) = run.mechanism.phases
        for text in (run.run_id, run.data_id, run.silo or "", run.mechanism.unit, *run.not_private):
            checked(text, "status", str)
        for count in (run.draws, run.mechanism.dataset_size, phase.batch_size, phase.steps):
            checked(count, "status", int)
        check_range("bands", run.mechanism.bands, at_most=MOST_BANDS)
    for run_id in (run_id for ids in found.together for run_id in ids):
        checked(run_id, "status", str)
    return found
