"""A run whose settings a search chose: the trials that it takes, and what the choice adds to the run's guarantee.

The trials, one score of them all, and the run have their mechanisms fixed before any begins. The score decides only
settings on which no loss distribution depends, so they compose as they are. docs/tuning.md has the argument.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from vaultgemma.privacy.mechanism import Mechanism

RATIO = 1.4  # The most that the trials and the run together cost, over the run's own ε.
_FOR_TRUNCATION = 1e-3  # Of delta: the chance that any batch of any trial is full.
_WIDENING, _PRECISION = 1.25, 1.01  # Factors of noise.
Case = tuple[tuple[Mechanism, int], ...]  # All that has read one unit, with the draws of each.


@dataclass(frozen=True, kw_only=True)
class Search:
    """What a run's ledger and its lineage keep of the search that chose its settings."""

    keys: tuple[str, ...]
    trial: Mechanism  # Of every trial, but for a clip norm that was tried.
    trial_ids: tuple[str, ...]  # As runs.
    score: Mechanism | None = None  # None if public text decided.
    validation_ids: tuple[str, ...] = ()
    is_split: bool = False  # The training and the validation data are the two parts of one split.

    @classmethod
    def from_dict(cls, record: dict[str, Any] | None) -> Self | None:
        """The inverse of `dataclasses.asdict`."""
        if record is None:
            return None
        parts: dict[str, Any] = {name: tuple(record[name]) for name in ("keys", "trial_ids", "validation_ids")}
        parts |= {name: Mechanism.from_dict(record[name]) for name in ("trial", "score") if record[name]}
        return cls(**record | parts)


def cases(run: Mechanism, draws: int, search: Search | None) -> list[Case]:
    """Guarantee: for any one unit, the run's weights follow from no more of it than one of these cases holds."""
    if search is None:
        return [((run, draws),)]
    training = ((search.trial, search.trial.steps),) * len(search.trial_ids) + ((run, draws),)
    if search.score is None:
        return [training]
    validation = ((search.score, search.score.steps),)
    return [training, validation] if search.is_split else [training + validation]


def trial_for(run: Mechanism, trials: int) -> Mechanism:
    """The run with its steps, bands and phases, on a smaller batch, and with no less noise.

    Guarantee: so many of these and the run have an ε of at most RATIO times the run's, which must be finite.
    """
    from scipy import stats  # Late: these take a second, and opening a model needs no ε.

    from vaultgemma.privacy import accounting

    limit, overflow = RATIO * accounting.epsilon(run), _FOR_TRUNCATION * run.delta / (trials * run.steps)
    smaller = []
    for phase in run.phases:
        # Near the Gaussian limit, the cost goes with the square of the batch: all the trials then cost as one run.
        size = math.ceil(phase.batch_size / math.sqrt(trials))
        cap = int(stats.binom.isf(max(overflow, 1e-16), run.group_size, size / run.group_size)) + 1
        smaller.append(dataclasses.replace(phase, batch_size=size, max_batch_size=max(cap, size)))
    # A config has one cap for all its phases.
    cap = min(max(phase.max_batch_size or 0 for phase in smaller), run.group_size)

    def with_noise(factor: float) -> Mechanism:
        noise = accounting.round_up(factor * run.phases[0].noise_multiplier, 6)
        phases = (dataclasses.replace(phase, max_batch_size=cap, noise_multiplier=noise) for phase in smaller)
        return dataclasses.replace(run, phases=tuple(phases))

    def fits(factor: float) -> bool:
        work = ((with_noise(factor), run.steps),) * trials + ((run, run.steps),)
        return accounting.composed(work, run.delta) <= limit

    low = high = 1.0
    while not fits(high):
        low, high = high, high * _WIDENING
    while high > low * _PRECISION:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return with_noise(high)
