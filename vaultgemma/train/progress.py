"""The progress display, on standard error: a bar on a terminal, and plain lines in a log."""

import datetime
import logging
import math
import statistics
import time
from typing import Self

from jax.sharding import Mesh
from rich import progress as bars
from rich.console import Console

from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.report import Report
from vaultgemma.privacy.statement import format_epsilon
from vaultgemma.runtime import peaks

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


def peak_speed(model: ModelConfig, mesh: Mesh) -> float | None:
    """Tokens a second if the devices did the matmuls of plain training at their bfloat16 peak, where that is known."""
    peak = peaks.operations_per_second(mesh.devices.flat[0].device_kind)
    return None if peak is None else mesh.size * peak / decoder.operations_per_token(model)


class Progress:
    """Shows only public numbers, timings and what has been released. Throughput counts the expected batch."""

    def __init__(
        self,
        steps: range,
        *,
        budget: int,
        every: int,
        has_bar: bool = True,
        peak: float | None = None,
        is_public: bool = False,
    ) -> None:
        """`steps` are those to be made, with a checkpoint at `every` so many. A terminal has room for one bar.

        `budget` is the step at which the budget ends, and `peak` is in tokens a second. Public steps have no ε.
        """
        self._peak, self._is_public = peak, is_public
        self._step, self._budget, self._end = steps.start, budget, steps.stop
        self.report = Report()  # As of the last charge.
        self._every, self._checkpoints = every, list[float]()  # The seconds that the last few took.
        self._steps = 0
        self._timed_steps, self._timed_tokens, self._timed_seconds = 0, 0, 0.0
        self._latest: list[tuple[int, float]] = []  # Tokens and seconds, since `latest_speed`.
        self._speed: dict[str, float] = {}
        self._last_line = time.monotonic()
        console = Console(stderr=True)
        columns = (bars.BarColumn(bar_width=12), bars.TextColumn("{task.description}"))
        self._bar = bars.Progress(
            *columns, console=console, disable=not (has_bar and console.is_terminal), transient=True
        )
        self._task = self._bar.add_task("starting", total=budget, completed=steps.start)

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
        return self._timed_tokens / self._timed_seconds if self._steps else None

    def latest_speed(self) -> dict[str, float]:
        """Over the steps since the last call. Only a run whose steps take a constant time may write this down."""
        latest, self._latest = self._latest, []
        if latest:  # A row that is written late takes the next row's steps too, and both get their speed.
            tokens, seconds = map(sum, zip(*latest, strict=True))
            self._speed = {"tokens_per_second": tokens / seconds}
            if self._peak:
                self._speed["share_of_peak"] = tokens / seconds / self._peak
        return self._speed

    def stepped(self, tokens: int, seconds: float) -> None:
        if self._steps == 1:
            self._timed_steps, self._timed_tokens, self._timed_seconds = 0, 0, 0.0
        if self._steps:
            self._latest = [*self._latest[-999:], (tokens, seconds)]
        self._steps += 1
        self._timed_steps += 1
        self._timed_tokens += tokens
        self._timed_seconds += seconds
        self._step += 1
        self._bar.update(self._task, completed=self._step, description=self._status())
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._line("")

    def went_back(self, step: int) -> None:
        self._budget -= self._step - step
        self._step, self._end = step, min(self._end, self._budget)
        self._bar.update(self._task, total=self._budget, completed=step)

    def released(
        self, report: Report, loss: float | None, seconds: float, score: dict[str, float] | None = None
    ) -> None:
        self.report = report
        if self._steps:  # One before the first step compiles the evaluation.
            self._checkpoints = [*self._checkpoints[-8:], seconds]
        self._bar.update(self._task, description=self._status())
        words = "" if loss is None else f"  held-out loss {loss:.3f}"
        if score:
            words += "  validation loss {validation_loss:.3f} ({validation_loss_low:.3f} to {validation_loss_high:.3f})"
        self._line(words.format_map(score or {}) or "  saved")

    def _line(self, suffix: str) -> None:
        _log.info("%s%s", self._status(), suffix)
        self._last_line = time.monotonic()

    def _status(self) -> str:
        report, parts = self.report, [f"step {self._step}/{self._budget}"]
        if self._is_public:
            parts[0] = f"public {parts[0]}"
        elif report.private and report.epsilon is None:  # A silo between checkpoints.
            parts.append(f"ε {format_epsilon(report.planned_epsilon)}")
        elif report.private:
            parts.append(f"ε {format_epsilon(report.planned_epsilon)} ({format_epsilon(report.epsilon)} spent)")
        else:
            parts.append("NOT PRIVATE")
        if self._steps > 1:
            speed = self._timed_tokens / self._timed_seconds
            share = f" ({speed / self._peak:.0%} of peak)" if self._peak else ""
            parts += [f"{speed:,.0f} tokens/s{share}", f"{self._time_left()} left"]
        return "  ".join(parts)

    def _time_left(self) -> datetime.timedelta:
        steps = self._end - self._step
        checkpoints = math.ceil(self._end / self._every) - self._step // self._every if steps else 0
        stepping = steps * self._timed_seconds / self._timed_steps
        return datetime.timedelta(seconds=round(stepping + checkpoints * statistics.mean(self._checkpoints or [0])))
