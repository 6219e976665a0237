"""The one way out of a run for anything that depends on its data: charge the ledger, then write."""

import logging
from types import TracebackType
from typing import Any, Self

import numpy as np

from vaultgemma import config as configs
from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.errors import DivergedError, RunError
from vaultgemma.privacy import report
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.options import curves
from vaultgemma.storage import files
from vaultgemma.train import metrics, saving
from vaultgemma.train.inputs import Texts
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.step import State

_log = logging.getLogger(__name__)


class Releases:
    """A context that ends only when the last checkpoint is whole. Every host makes the same calls.

    Guarantee: the leader alone charges the ledger, and no host writes anything until that charge is durable.
    """

    def __init__(self, config: RunConfig, folder: RunFolder, ledger: Ledger, texts: Texts) -> None:
        self._config, self._folder, self._ledger, self._data = config, folder, ledger, texts.train
        self._heldout_id = texts.heldout_id
        self._log = metrics.MetricsLog(folder.metrics)
        self._rows: list[dict[str, Any]] = []
        self._curves: list[np.ndarray] = []
        self._save: checkpoint.Save | None = None
        self.guarantee: dict[str, Any] = {}  # The report, as of the last charge.

    def begin(self, *, will_step: bool) -> None:
        """Record what this start is about to do. One that makes no step uses none of its debug switches."""

        def record() -> dict[str, Any]:
            reasons = self._config.debug.not_private() if will_step else []
            self._ledger.spend(through=self._ledger.draws_spent, not_private=reasons)
            if will_step:
                files.write(self._folder.config, configs.dump(self._config).encode(), replace=True)
            self._data.tokenizer.save_in(self._folder.path)
            return self._folder.write_report(self._ledger)

        self.guarantee = hosts.on_leader(record)

    def try_saving(self, state: State) -> None:
        """Save a state that is paid for once more, and delete it. A full disk then fails before any new charge."""
        folder, trial = self._folder, self._folder.checkpoints / "trial"

        def clear() -> None:
            checkpoint.clear_unfinished(folder.checkpoints, through=folder.checkpoint(self._ledger.draws_spent).name)
            files.remove(trial)

        hosts.on_leader(clear)
        saving.save(trial, self._ledger.head, state, self._config, self._data).wait()
        hosts.on_leader(clear)

    @property
    def heldout_losses(self) -> dict[int, float]:
        """By step, of every release that the weights descend from."""
        return self._log.losses

    def note_beside(self, told: Lineage) -> None:
        """Count other runs on this data in the report. The leader alone calls it, between steps."""
        if self._ledger.note_beside(told):
            self.guarantee = self._folder.write_report(self._ledger)

    def hold(self, row: dict[str, Any]) -> None:
        """Keep a row of metrics until it is paid for."""
        self._rows.append(row)

    def hold_curves(self, noisy_sum: np.ndarray) -> None:
        """Keep a step's part of the training curves until it is paid for."""
        self._curves.append(noisy_sum)

    def release(self, state: State, draws: int, heldout_loss: float | None, fault: str | None = None) -> None:
        """Pay for every draw before number `draws`, and save the state that they led to, unless it has a `fault`."""

        def charge() -> tuple[dict[str, Any], str]:
            self._data.check_unchanged()
            report.anticipate(self._ledger, draws)  # Or a kill during those seconds would lose charged steps.
            self._ledger.spend(through=draws)
            return self._folder.write_report(self._ledger), self._ledger.head

        self.settle()  # Or a full disk would cost the charge of a second checkpoint.
        self.guarantee, entry = hosts.on_leader(charge)  # Nothing below may be seen before it is paid for.
        if fault:
            raise DivergedError(
                f"Training diverged by step {int(state.step)}: {fault}. It stops before it spends more, and has kept "
                "its earlier checkpoints. Resume from the last with a lower optimizer.learning_rate."
            )
        notes = {"heldout_id": self._heldout_id, "heldout_sequences": self._config.train.heldout_sequences}
        path = self._folder.checkpoint(draws)
        self._save = saving.save(path, entry, state, self._config, self._data, heldout_loss=heldout_loss, **notes)
        row: dict[str, Any] = {"step": int(state.step), "steps_charged": draws, "heldout_loss": heldout_loss}
        if self._curves and (settings := self._ledger.plan.mechanism.curves):
            row |= curves.read(np.sum(self._curves, axis=0), settings)
            self._curves.clear()
        rows, self._rows = [*self._rows, row | {key: self.guarantee[key] for key in ("epsilon", "private")}], []
        hosts.on_leader(lambda: self._log.write(rows, self.guarantee))

    def check(self) -> None:
        """Raise now if the save in the background has failed, instead of training on until the next one."""
        if self._save and self._save.done():
            self._finish_save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.settle()
                hosts.on_leader(self._log.update_plot)
            elif isinstance(error, Exception) and not hosts.is_lost(error):
                try:
                    self._finish_save()  # Its steps are paid for, whatever went wrong since.
                    self._log.update_plot()
                except (RunError, OSError) as second:
                    _log.warning("%s", second)
        finally:
            self._log.close()

    def settle(self) -> None:
        """Wait until the last checkpoint is whole."""
        # Not inside `together`: a host whose save failed would wait there for hosts that wait for its save.
        self._finish_save()
        hosts.anyone(False)

    def _finish_save(self) -> None:
        save, self._save = self._save, None
        if save:
            save.wait()
            if hosts.is_leader():
                best = None if self._ledger.plan.silo else self._folder.best()
                checkpoint.prune(self._folder.checkpoints, self._config.train.keep_checkpoints, best)
