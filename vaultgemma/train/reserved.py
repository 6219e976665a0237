"""A run that was planned together with others, as those of a search are, and so is not calibrated at its start."""

from dataclasses import dataclass, field

from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy.ledger import Plan
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options.selection import Search


@dataclass(frozen=True, kw_only=True)
class Reserved:
    mechanism: Mechanism
    data_id: str  # These two are what it was planned for.
    weights_digest: str | None
    commits: dict[str, str] = field(default_factory=dict)  # Where on the hub those weights are.
    search: Search | None = None  # That chose its settings.
    validation: Sequences | None = None  # On which that search scored its trials.
    not_private: tuple[str, ...] = ()  # Because of that search's trials.

    def check(self, plan: Plan) -> None:
        """Guarantee: the run is the one that was planned, on the data and from the weights that the others had."""
        if plan.data_id != self.data_id:
            raise InputError("data.train is not the prepared folder that this search began with. Name that one.")
        if (plan.start.weights_digest if plan.start else None) != self.weights_digest:
            raise InputError(
                "train.init_from no longer holds the weights that this search began from. Put those back, or name "
                "their step as RUN@STEP."
            )
        if (plan.mechanism, plan.search) != (self.mechanism, self.search):
            raise InputError("A folder of this search holds a run that the search did not begin. Move that run away.")
