"""Train to the end, and go on from an earlier checkpoint after a spike."""

from collections.abc import Callable

from vaultgemma.train import releases, results, saving, spikes
from vaultgemma.train.health import UnhealthyError
from vaultgemma.train.releases import Paid
from vaultgemma.train.results import Result
from vaultgemma.train.start import Run


def to_the_end(run: Run, paid: Paid, advance: Callable[[Paid, int | None], Paid]) -> Result:
    while True:
        try:
            paid = advance(paid, None)
            return results.of(run, paid.state, paid.report, paid.heldout_loss)
        except UnhealthyError as error:
            spikes.go_back(run, error)
        # Outside the handler, whose error keeps the diverged state on the devices.
        state = saving.first_state(run.config, run.folder, run.ledger, run.origin, run.mesh)
        paid = releases.gone_back(run, state, paid.first_loss)
