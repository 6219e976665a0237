"""What a `Mechanism` records of two options, neither of which the core's ε reads."""

from dataclasses import dataclass

from vaultgemma.errors import check_range


@dataclass(frozen=True, kw_only=True)
class Curves:
    """What the training curves take of each unit's vector (curves.py)."""

    share: float  # Of the clip norm.
    max_loss: float  # A unit's loss counts as at most this.

    def __post_init__(self) -> None:
        check_range("the curves' share", self.share, above=0, below=1)
        check_range("the curves' max_loss", self.max_loss, at_least=1e-3, at_most=10**6)


@dataclass(frozen=True, kw_only=True)
class SharedNoise:
    """The terms on which a silo's draws go into masked sums. They change neither its noise nor the core's ε."""

    honest_silos: int  # Whose noise each sum holds, unless over `least_cohort - honest_silos` silos are dishonest.
    least_cohort: int  # The fewest silos in a sum.
    silos: int
    id: str  # Runs that differ in it are never in one sum.

    def __post_init__(self) -> None:
        check_range("the silos in a sum", self.least_cohort, at_most=min(self.silos, 10**4))
        check_range("federation.honest_silos", self.honest_silos, at_least=1, at_most=self.least_cohort)
