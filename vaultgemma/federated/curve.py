"""A federation's held-out loss by round: metrics.jsonl and loss.png. No round costs more for those before it."""

import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any

from vaultgemma.storage import growing
from vaultgemma.train import plot

ROWS, PICTURE = "metrics.jsonl", "loss.png"
_log = logging.getLogger(__name__)
_PLOT_EVERY = 60  # Seconds, at least. Drawing takes longer than a small model's round.
_SHARE_FOR_PLOTS = 0.005  # Of the time, at most.


class Curve:
    def __init__(self, folder: Path) -> None:
        self._rows, self._picture = folder / ROWS, folder / PICTURE
        self._losses: dict[int, float] = {}
        self._read_through = 0
        self._due = time.monotonic() + _PLOT_EVERY

    def add(self, rows: list[dict[str, Any]], *, at: int) -> int:
        """Write rows in place of all but the first `at` bytes, which a save vouches for. Returns the new size."""
        return growing.append(self._rows, "".join(json.dumps(row) + "\n" for row in rows).encode(), at=at)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def draw(self, size: int, title: str) -> None:
        """Plot the first `size` bytes of the rows, if they have any losses."""
        began = time.monotonic()
        try:
            for line in growing.read(self._rows, self._read_through, size).splitlines():
                with contextlib.suppress(ValueError, TypeError, KeyError):  # It has no loss, or someone has edited it.
                    row = json.loads(line)
                    self._losses[int(row["round"])] = float(row[plot.LOSS])
            self._read_through = size
            if self._losses:
                plot.draw(self._picture, {plot.LOSS: self._losses}, size, title, along="round")
        except Exception as error:  # Whatever is wrong with a picture, it is not worth the federation.
            _log.warning("%s could not be written: %s.", PICTURE, error)
        self._due = began + max(_PLOT_EVERY, (time.monotonic() - began) / _SHARE_FOR_PLOTS)
