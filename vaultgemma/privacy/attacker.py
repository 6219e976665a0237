"""The most that any test can find of one unit: its true positives, at each rate of false ones.

A release that is (ε, δ)-private holds every test to TPR ≤ e^ε FPR + δ, and the other way round to
1 - FPR ≤ e^ε (1 - TPR) + δ. Those are two lines, and each further pair that is true of the release adds two more.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vaultgemma.privacy import federation
from vaultgemma.privacy.lineage import Lineage, total

_STEEPEST = 30.0  # The ε over which a pair bounds nothing that could be shown. Leaving a pair out only raises a curve.
_DELTAS = (1e-12, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 0.003, 0.01, 0.02, 0.035, *(step / 20 for step in range(1, 20)))


@dataclass(frozen=True)
class Curve:
    pairs: tuple[tuple[float, float], ...]  # Each an ε and a δ. With none, a test may find everything.

    def at(self, false_positives: float) -> float:
        """No test has more true positives, on a release of which all the pairs are true."""
        return min(height + slope * false_positives for height, slope in self._lines())

    def corners(self) -> list[tuple[float, float]]:
        """From left to right. The curve is concave, so a line through any other points of it would pass under it."""
        places = {0.0, 1.0}
        for (height, slope), (other_height, other_slope) in itertools.combinations(self._lines(), 2):
            crossing = (other_height - height) / (slope - other_slope) if slope != other_slope else 0.0
            if 0 < crossing < 1 and height + slope * crossing <= self.at(crossing) + 1e-9:
                places.add(crossing)
        return [(place, self.at(place)) for place in sorted(places)]

    def _lines(self) -> Iterator[tuple[float, float]]:
        yield 1.0, 0.0
        for epsilon, delta in self.pairs:
            if epsilon <= _STEEPEST:
                yield delta, math.exp(epsilon)
                yield 1 - (1 - delta) * math.exp(-epsilon), math.exp(-epsilon)


def of_lineage(lineage: Lineage, planned_epsilon: float, delta: float) -> Curve:
    """The curve of the weights whose report claims this planned ε.

    Plans that were all made at one time have an ε at every δ, counted to their last step. Plans that were chosen in
    turn have only the pair that their owner held them to.
    """
    runs = federation.met_by_all(lineage) if lineage.side_by_side else lineage.composed()
    pairs = [(planned_epsilon, delta)]
    if len(runs) == 1 or _are_together([run.run_id for run in runs], lineage.together):
        whole = [dataclasses.replace(run, draws=run.mechanism.steps) for run in runs]
        for larger in [each for each in _DELTAS if each > delta]:
            if (epsilon := total(whole, larger, lineage.together).planned) is None:
                continue
            if epsilon == pairs[-1][0]:  # It has reached its floor, and the rest would add nothing.
                break
            pairs.append((epsilon, larger))
    return Curve(tuple(pairs))


def _are_together(run_ids: Sequence[str], together: Sequence[tuple[str, ...]]) -> bool:
    return any(set(run_ids) <= set(ids) for ids in together)
