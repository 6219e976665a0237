"""A lower bound on epsilon that assumes no trade-off curve, by the one-run test of Steinke, Nasr and Jagielski."""

import math
from typing import NamedTuple

import numpy as np
from jax_privacy import auditing

CONFIDENCE = 0.95
# The shares of the canaries to guess "in". A weak signal shows only in the top few, and a strong one in the most.
_SHARES = (0.45, 0.2, 0.1, 0.05, 0.02)


class Bound(NamedTuple):
    epsilon: float
    guesses: int
    correct: int


def lower_bound(scores: np.ndarray, included: np.ndarray, delta: float) -> Bound:
    """The best bound from guessing that the highest scores are those of canaries that were included.

    If each canary was included by a fair coin of its own, and the scores come from a mechanism that is
    (epsilon, delta)-private in each coin, the bound exceeds epsilon with probability at most 1 - CONFIDENCE. The
    scores need not be independent.
    """
    # Ranks fix the number of guesses even where scores tie. A tie goes by position, which says nothing of a coin.
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    auditor = auditing.CanaryScoreAuditor(-ranks[included], -ranks[~included])

    def guessing(guesses: int) -> Bound:
        # The library's own Bonferroni counts only the thresholds that look best once the coins are known.
        significance, threshold = (1 - CONFIDENCE) / len(_SHARES), auditing.Explicit(1 - guesses)
        epsilon = auditor.epsilon_one_run(significance, delta, threshold_strategy=threshold)
        return Bound(math.floor(epsilon * 1000) / 1000, guesses, int(included[ranks < guesses].sum()))

    return max(guessing(math.ceil(share * len(scores))) for share in _SHARES)
