"""The progress display, on standard error: a bar on a terminal, and plain lines in a log."""

import datetime
import logging
import statistics
import time
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from vaultgemma.privacy import report

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


class Progress:
    """Shows only public numbers, timings and what has been released. Throughput counts the expected batch."""

    def __init__(self, *, draws: int, budget: int, end: int, every: int, guarantee: dict[str, Any]) -> None:
        self._draws, self._budget, self._end = draws, budget, end
        self._every, self._checkpoints = every, list[float]()  # The seconds that the last few took.
        self._guarantee = guarantee
        self._timed: list[float] = []  # Steps, tokens and seconds.
        self._warm = False
        self._last_line = time.monotonic()
        console = Console(stderr=True)
        columns = (bars.BarColumn(bar_width=12), bars.TextColumn("{task.description}"))
        self._bar = bars.Progress(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._task = self._bar.add_task("starting", total=budget, completed=draws)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def tokens_per_second(self) -> float | None:
        """Over this start's steps; the first, which warms up, counts only while it is alone."""
        return self._timed[1] / self._timed[2] if self._timed else None

    def stepped(self, tokens: int, seconds: float) -> None:
        before = self._timed if self._warm else [0, 0, 0]
        self._warm = bool(self._timed)
        self._timed = [before[0] + 1, before[1] + tokens, before[2] + seconds]
        self._draws += 1
        self._bar.update(self._task, completed=self._draws, description=self._status())
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._line("")

    def released(self, guarantee: dict[str, Any], loss: float | None, seconds: float) -> None:
        self._guarantee = guarantee
        if self._timed:  # One before the first step compiles the evaluation.
            self._checkpoints = [*self._checkpoints[-8:], seconds]
        self._bar.update(self._task, description=self._status())
        self._line("  saved" if loss is None else f"  held-out loss {loss:.3f}")

    def _line(self, suffix: str) -> None:
        _log.info("%s%s", self._status(), suffix)
        self._last_line = time.monotonic()

    def _status(self) -> str:
        epsilons = (report.format_epsilon(self._guarantee[key]) for key in ("planned_epsilon", "epsilon"))
        spent = "ε {} ({} spent)".format(*epsilons)
        parts = [f"step {self._draws}/{self._budget}", spent if self._guarantee["private"] else "NOT PRIVATE"]
        if self._warm:
            steps, tokens, seconds = self._timed
            to_come = -(-self._end // self._every) - self._draws // self._every if self._draws < self._end else 0
            saving = to_come * statistics.mean(self._checkpoints or [0])
            left = datetime.timedelta(seconds=round((self._end - self._draws) * seconds / steps + saving))
            parts += [f"{tokens / seconds:,.0f} tokens/s", f"{left} left"]
        return "  ".join(parts)
