"""The sums of silos that share their noise, as they are to a person who has a unit in several of those silos.

Such a person's units can all be in one sum, behind one noise. Composing the silos' figures would give each a noise of
its own, and is too low. In units of a silo's deviation, with t = `honest_silos`:

1. A sum with m of the person's silos has noise of variance max(t, m) or more, as the guarantee is for honest ones.
2. Each of them samples its unit by a secret coin of its own, and a unit moves the sum by at most 1 / noise_multiplier.
3. A test that passes N(0, I) with probability α passes N(v, I) with at most Φ(Φ⁻¹(α) + |v|). So the worst case has all
   the units point one way: a mixture of normals on a line, whose shift is the total of the sampled units', against
   N(0, 1). A shift that is more often large is worse still, so rates and shifts may be rounded up.
4. Where a silo's other units fill its batch, the person's can only displace one. The adversary is then told whether it
   did. Blanking changes neither coin, and given them the unit is one more shift, which is known.
5. The server chooses each cohort and may put the silos out of step. So a silo counts with its worst phase, every sum
   has the largest delta that any m gives, and the sums are as many as the budgets could fill.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from vaultgemma.privacy import losses
from vaultgemma.privacy.lineage import Spending
from vaultgemma.privacy.losses import Losses
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.options.terms import SharedNoise

_LATTICE = 16  # Shifts are rounded up to so many parts of the largest.
_POPULATION = 2**40  # Of the plain draw that stands for a sum when the accountant chooses its grid.
_LEAST_NOISE, _MOST_SUMS = 0.05, 10**8
_TABLE = 512  # Points from which Newton's method starts.
_SPACING = 0.01  # Of the epsilons at which deltas are computed, as a share of their size.


class Member(NamedTuple):
    """The most that one silo's draw does with the person's unit."""

    rate: float
    shift: float
    displacing: float  # The chance that the batch is full without the unit, and holds it all the same.


@dataclass(frozen=True, kw_only=True)
class Sums(Phase):
    """Its losses follow from the two fields here. Those of a `Phase` give their number, and their rough size."""

    members: tuple[Member, ...]
    honest_silos: int


def of_runs(runs: Sequence[Spending]) -> Spending | None:
    """One run that stands for these, which have the same terms. None where the accountant could not follow it."""
    terms, by_silo = runs[0].mechanism.shared, dict[str | None, list[Spending]]()
    for run in runs:
        by_silo.setdefault(run.silo, []).append(run)
    if terms is None or any(phase.noise_multiplier < _LEAST_NOISE for run in runs for phase in run.mechanism.phases):
        return None
    planned = most_sums([sum(run.mechanism.steps for run in own) for own in by_silo.values()], terms)
    if planned > _MOST_SUMS:
        return None
    members = tuple(sorted(_member([run.mechanism for run in own]) for own in by_silo.values()))
    rate = min(sum(member.rate for member in members), 1)
    mean = sum(member.rate * member.shift for member in members) / math.sqrt(max(terms.honest_silos, len(members)))
    sums = Sums(
        batch_size=math.ceil(rate * _POPULATION),
        max_batch_size=None,
        noise_multiplier=min(rate / mean, 10**6),
        steps=planned,
        members=members,
        honest_silos=terms.honest_silos,
    )
    mechanism = Mechanism(
        unit=runs[0].mechanism.unit,
        dataset_size=_POPULATION,
        clip_norm=1,
        delta=max(run.mechanism.delta for run in runs),
        phases=(sums,),
        paddings=tuple(dict.fromkeys(padding for run in runs for padding in run.mechanism.paddings)),
    )
    draws = most_sums([sum(run.draws for run in own) for own in by_silo.values()], terms)
    return dataclasses.replace(runs[0], mechanism=mechanism, draws=draws)


def most_sums(draws: Sequence[int], terms: SharedNoise) -> int:
    """Guarantee: no more sums than this hold a draw of the honest ones among silos that have made so many draws.

    A draw is in one sum, and a sum lacks only so many silos. It is never under any one silo's draws, so a run that a
    server makes up cannot lower it.
    """
    absent, dishonest = terms.silos - terms.least_cohort, terms.least_cohort - terms.honest_silos
    most = sorted(draws, reverse=True)
    honest_counts = range(max(len(most) - dishonest, 1), len(most) + 1)
    return max(most[0], *(sum(most[:honest]) // max(honest - absent, 1) for honest in honest_counts))


def _member(plans: Sequence[Mechanism]) -> Member:
    by_phase = []
    for plan in plans:
        for phase in plan.phases:
            size, rate = plan.dataset_size, phase.batch_size / plan.dataset_size
            is_full = float(stats.binom.sf((phase.max_batch_size or size) - 1, size - 1, rate))
            by_phase.append(Member(rate, 1 / phase.noise_multiplier, is_full * rate))
    return Member(*map(max, zip(*by_phase, strict=True)))


class _Normals(NamedTuple):
    """A mixture of normals of variance 1, to be told from N(0, 1)."""

    shifts: np.ndarray  # Ascending, from 0 or more.
    chances: np.ndarray

    def loss(self, outputs: np.ndarray) -> np.ndarray:
        exponents = np.log(self.chances) + self.shifts * (outputs[:, None] - self.shifts / 2)
        return special.logsumexp(exponents, axis=1)

    def deltas(self, epsilons: np.ndarray) -> np.ndarray:
        """Of the mixture against N(0, 1) at each epsilon, and of N(0, 1) against the mixture at its negative."""
        outputs = self._outputs_with_loss(epsilons)
        apart = self.shifts - outputs[:, None]
        above = special.ndtr(apart) @ self.chances - np.exp(epsilons + special.log_ndtr(-outputs))
        below = special.ndtr(outputs) - np.exp(special.log_ndtr(-apart) - epsilons[:, None]) @ self.chances
        return np.array([above, below])

    def _outputs_with_loss(self, epsilons: np.ndarray) -> np.ndarray:
        """Every output above the result has a greater loss. It is -∞ where all have."""
        moves = self.shifts > 0
        moved, outputs = _Normals(self.shifts[moves], self.chances[moves]), np.full(len(epsilons), -math.inf)
        floor = math.log(self.chances[0]) if not moves[0] else -math.inf
        if not moves.any() or not (reached := epsilons > floor).any():
            return np.where(epsilons > floor, math.inf, outputs)
        # Without the unmoved normal, the loss is convex and has a least slope, so Newton's method converges.
        wanted = epsilons[reached] + np.log(-np.expm1(floor - epsilons[reached]))
        offsets = np.log(moved.chances) - moved.shifts**2 / 2
        ends = [np.min((each - offsets) / moved.shifts) for each in (wanted[0] - math.log(len(offsets)), wanted[-1])]
        table = np.linspace(ends[0], ends[1], _TABLE)
        found = np.interp(wanted, moved.loss(table), table)
        while True:
            exponents = offsets + moved.shifts * found[:, None]
            top = exponents.max(1)
            terms = np.exp(exponents - top[:, None])
            excess = top + np.log(terms.sum(1)) - wanted
            found -= excess * terms.sum(1) / (terms @ moved.shifts)
            if np.all(np.abs(excess) < 1e-9 * (1 + np.abs(wanted))):  # One step more has been made.
                outputs[reached] = found
                return outputs


@losses.of_one_draw.register(Sums)
@functools.lru_cache(maxsize=16)
def _of_one_sum(sums: Sums, _population: int, grid: float, negligible: float) -> tuple[Losses, ...]:
    """Guarantee: in neither direction, and at no epsilon, is their delta under that of any sum of these silos."""
    displaced = np.ones(1)
    for member in sums.members:
        displaced = np.convolve(displaced, [1 - member.displacing, member.displacing])
    known_shifts, known_chances = _likely(displaced, negligible)
    cases = [
        [_Normals((shifts + _LATTICE * known) * unit, chances) for known in known_shifts]
        for unit, (shifts, chances) in _cohorts(sums, negligible)
    ]

    # Any range gives a bound, since what lies beyond it counts as infinite.
    far, mixtures = -special.ndtri(negligible), [normals for case in cases for normals in case]
    ends = np.array([normals.loss(np.array([-far, _highest_output(normals, negligible)])) for normals in mixtures])
    first, last = math.floor(ends[:, 0].min() / grid) - 1, math.ceil(ends[:, 1].max() / grid) + 1
    steps = np.arange(math.asinh(first * _SPACING), math.asinh(last * _SPACING), _SPACING)
    points = np.unique(np.append(np.rint(np.sinh(steps) / _SPACING).astype(int).clip(first, last), [first, last]))
    deltas = (np.tensordot(known_chances, [normals.deltas(points * grid) for normals in case], 1) for case in cases)
    above, below = functools.reduce(np.maximum, deltas)

    directions = (points, above), (-points[::-1], below[::-1])
    both = [losses.with_deltas(_filled(*direction, grid), int(direction[0][0]), grid) for direction in directions]
    return tuple(Losses(pmf._lower_loss, pmf._probs, pmf._infinity_mass + 2 * negligible) for pmf in both)


def _filled(points: np.ndarray, deltas: np.ndarray, grid: float) -> np.ndarray:
    """At every point of the grid between these. Guarantee: delta is convex in e^epsilon, so no chord is under it."""
    every = np.arange(points[0], points[-1] + 1)
    after = np.searchsorted(points, every).clip(1)
    left, right = points[after - 1], points[after]
    part = np.exp((every - right) * grid) * np.expm1((left - every) * grid) / np.expm1((left - right) * grid)
    return (1 - part) * deltas[after - 1] + part * deltas[after]


def _cohorts(sums: Sums, negligible: float) -> Iterator[tuple[float, tuple[np.ndarray, np.ndarray]]]:
    """For each number of the person's silos in a sum, the lattice's unit in deviations, and the shifts on it.

    The highest rates go with the largest shifts, which is worse than any so many of the real silos.
    """
    rates = sorted((member.rate for member in sums.members), reverse=True)
    shifts = sorted((member.shift for member in sums.members), reverse=True)
    chances = np.ones(1)
    for count, (rate, shift) in enumerate(zip(rates, shifts, strict=True), 1):
        coin = np.zeros(math.ceil(_LATTICE * (shift / shifts[0])) + 1)
        coin[0], coin[-1] = 1 - rate, rate
        chances = np.convolve(chances, coin)
        if count >= min(sums.honest_silos, len(rates)):  # Fewer have the same noise, and less shift.
            yield shifts[0] / _LATTICE / math.sqrt(max(sums.honest_silos, count)), _likely(chances, negligible)


def _likely(chances: np.ndarray, negligible: float) -> tuple[np.ndarray, np.ndarray]:
    """A count's values and their chances, given that it is not among the highest, which are `negligible` together."""
    values = np.flatnonzero((np.cumsum(chances[::-1])[::-1] > negligible) & (chances > 1e-300))
    return values, chances[values] / chances[values].sum()


def _highest_output(normals: _Normals, negligible: float) -> float:
    tails = np.minimum(negligible / len(normals.chances) / np.maximum(normals.chances, negligible), 0.5)
    return float(np.max(normals.shifts - special.ndtri(tails)))
