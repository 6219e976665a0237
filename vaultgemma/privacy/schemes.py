"""A noise mechanism's three parts, which are sound only together: its sampler, its noise and its accounting events.

`Scheme` is plain DP-SGD. Another mechanism is a subclass in options/, and `of` chooses it.
"""

from typing import Any, NamedTuple

import numpy as np

from vaultgemma.privacy import sampling
from vaultgemma.privacy.mechanism import Mechanism, Phase
from vaultgemma.privacy.secret import Secret


class Event(NamedTuple):
    """So many truncated subsampled Gaussian draws, each from `population` units, as far as one unit can tell."""

    phase: Phase
    population: int
    repeats: int


class History(NamedTuple):
    """The noise of the last few steps. It is as secret as the key: with it, their noise could be taken away."""

    noise: Any  # Shaped like the sum, behind an axis of steps. A step's place on it is its age modulo that length.
    age: Any  # Steps since this history began, with zeros.


class Scheme:
    """Guarantee: what `sample` and `noise` release about one unit is at most what `events` composed do."""

    name = "DP-SGD with truncated Poisson sampling"
    history_length = 0  # The steps of earlier noise that `noise` needs.

    def __init__(self, mechanism: Mechanism, data_key: bytes = b"") -> None:
        """`data_key` is a secret of the prepared data, for choices that must last longer than one start."""
        self.mechanism, self.data_key = mechanism, data_key

    def sample(self, secret: Secret, draw: int) -> np.ndarray:
        """The indices of a draw's units, ascending. They are as secret as the noise."""
        return sampling.sample(self.mechanism.phase(draw), self.mechanism.dataset_size, secret, draw)

    def noise(self, fresh: Any, history: History | None) -> tuple[Any, History | None, Any]:
        """From independent standard normals: this step's noise, the next history, and that noise's variance."""
        return fresh, None, 1

    def events(self, draws: int) -> list[Event]:
        """What the accountant composes for the first `draws` draws."""
        by_phase = self.mechanism.draws_by_phase(draws)
        return [Event(phase, self.mechanism.dataset_size, count) for phase, count in by_phase]


def of(mechanism: Mechanism, data_key: bytes = b"") -> Scheme:
    if mechanism.bands > 1:
        from vaultgemma.privacy.options.bands import Banded  # Late: it builds on this module.

        return Banded(mechanism, data_key)
    return Scheme(mechanism, data_key)
