"""A run's curves: JSON Lines, TensorBoard events and a loss plot. Write only what the ledger has charged for."""

import io
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from vaultgemma.privacy.report import Report
from vaultgemma.storage import files

_PLOT_EVERY = 10  # Seconds, at least. Drawing takes longer than a small model's checkpoint.


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsLog:
    """Holds no timings: people share these files, and a step's duration hints at the size of its batch."""

    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, path.parent
        self.rows: list[dict[str, Any]] = []
        self.losses: dict[int, float] = {}  # Held out, by step, of every release that the weights descend from.
        self._lines = path.read_bytes() if path.exists() else b""
        self._lines = self._lines[: self._lines.rfind(b"\n") + 1]  # Or a torn line would spoil the next one too.
        for line in self._lines.splitlines():
            try:
                self._remember(json.loads(line))
            except (ValueError, KeyError, AttributeError):
                continue
        self._events: SummaryWriter | None = None
        self._opened = self._plotted = time.time()
        self._unplotted: Report | None = None  # The report, while the plot lacks some losses.

    def write(self, rows: list[dict[str, Any]], report: Report) -> None:
        """Append rows, each with a `step`, and redraw the plot under the run's current guarantee."""
        rows = [{name: finite_or_none(value) for name, value in row.items()} for row in rows]
        self._lines += "".join(json.dumps(row) + "\n" for row in rows).encode()
        files.write(self._path, self._lines, replace=True)  # An object in a bucket cannot be appended to.
        for row in rows:
            self._remember(row)
        if files.is_remote(self._folder):
            self._upload_events(rows)
        else:
            self._events = self._events or SummaryWriter(str(self._folder / "tensorboard"))
            self._add_events(self._events, rows)
        self._unplotted = report
        if time.time() - self._plotted >= _PLOT_EVERY:
            self.update_plot()

    def update_plot(self) -> None:
        if self.losses and self._unplotted:
            self._plot(self._unplotted)
        self._unplotted, self._plotted = None, time.time()

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _add_events(self, events: SummaryWriter, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for name, value in row.items():
                if name != "step" and value is not None:
                    events.add_scalar(name, float(value), row["step"], walltime=self._opened)
        events.flush()

    def _upload_events(self, rows: list[dict[str, Any]]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            with SummaryWriter(scratch) as events:
                self._add_events(events, rows)
            name = f"events.out.tfevents.{self._opened:.0f}.{rows[-1]['steps_charged']:08d}"
            files.write(self._folder / "tensorboard" / name, next(Path(scratch).iterdir()).read_bytes(), replace=True)

    def _remember(self, row: dict[str, Any]) -> None:
        if row.get("heldout_loss") is not None:
            # After a rollback, later points belong to weights that the run no longer descends from.
            self.losses = {step: loss for step, loss in self.losses.items() if step < row["step"]}
            self.losses[row["step"]] = row["heldout_loss"]
        self.rows.append(row)

    def _plot(self, report: Report) -> None:
        from matplotlib.figure import Figure  # Late: a run without held-out data draws nothing.
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4))
        axes = figure.add_axes((0.11, 0.12, 0.86, 0.8))
        axes.plot(list(self.losses), list(self.losses.values()), marker="o", markersize=3)
        axes.set(xlabel="step", ylabel="held-out loss (nats per token)")
        axes.set_title(report.claim)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=120)
        files.write(self._folder / "loss.png", picture.getvalue(), replace=True)
