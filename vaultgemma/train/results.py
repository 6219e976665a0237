"""What a run has reached: its loss on public text, and the record that `train` returns."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vaultgemma import hosts
from vaultgemma.checkpoints import checkpoint
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError, RunError
from vaultgemma.model import decoder
from vaultgemma.privacy.report import Report
from vaultgemma.storage import digests, growing
from vaultgemma.train import heldout, memory
from vaultgemma.train.metrics import finite_or_none, read_rows
from vaultgemma.train.start import Run
from vaultgemma.train.state import State

_MOST_READ_AT_ONCE = 2**18  # Bytes of metrics.jsonl.


class _OnFirstUse:
    """The field `metrics`, which takes the rows or a function that reads them."""

    def __set__(self, result: "Result", rows: Any) -> None:
        vars(result)["metrics"] = rows

    def __get__(self, result: "Result | None", _kind: type) -> Any:
        if result is None:
            return self
        if callable(read := vars(result)["metrics"]):
            self.__set__(result, read())
        return vars(result)["metrics"]


_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Result:
    step: int  # Updates in the weights.
    steps_charged: int
    finished: bool  # The budget is spent, or the cool-down has ended.
    private: bool
    epsilon: float | None  # Spent. None without noise.
    planned_epsilon: float | None
    delta: float
    heldout_loss: float | None
    first_heldout_loss: float | None  # At step 0, and so after any public steps. None if it was scored otherwise.
    public_steps_left: int  # On data.public. Until there are none, run.dir holds no model.
    best_step: int | None  # Of the kept checkpoint with the lowest held-out loss.
    tokens_per_second: float | None  # None if this start made no step.
    weights_digest: str
    run_dir: str
    validation_loss: float | None = None  # The noisy score of these weights on data.validation, if they had one.
    validation_interval: tuple[float, float] | None = None
    validation_epsilon: float | None = None  # Of all the run's scores, for a unit of data.validation.
    # The rows of metrics.jsonl, from every start. Only on host 0. Those of a long run are read on first use.
    metrics: list[dict[str, Any]] = field(default=_OnFirstUse(), repr=False)  # type: ignore[arg-type]

    def summary(self) -> dict[str, Any]:
        """All but the metrics, as `--json` prints it."""
        return {name: value for name, value in vars(self).items() if name != "metrics"}


@contextlib.contextmanager
def finishing(run: Run) -> Iterator[None]:
    """A context that ends only when the last checkpoint is whole. Its steps are paid for, whatever went wrong since."""
    with contextlib.closing(run.between):
        try:
            yield
        except Exception as error:
            if not hosts.is_lost(error):
                try:
                    run.saver.finish()
                    run.between.wait()
                    run.metrics.update_plot()
                except (InputError, RunError, OSError) as second:
                    _log.warning("%s", second)
            raise
        run.saver.wait()
        hosts.on_leader(run.metrics.update_plot)


def of(run: Run, state: State, report: Report, heldout_loss: float | None) -> Result:
    """`heldout_loss` is that of the last release, if this start made one."""

    def best_step() -> int | None:
        best = run.folder.best(run.saver.records())
        return checkpoint.read_record(best)["step"] if best else None

    def last_score() -> dict[str, float]:
        records = [record for record in run.saver.records(newest=1).values() if record["step"] == step]
        return {name: value for record in records for name, value in record.items() if name.startswith("validation_")}

    run.saver.wait()
    step = int(state.step)
    score = hosts.on_leader(last_score)
    cooled_at = run.config.optimizer.cooled_at
    is_cooled = cooled_at is not None and step >= cooled_at
    return Result(
        step=step,
        steps_charged=report.steps_charged,
        finished=report.steps_charged == report.steps_planned or is_cooled,
        private=report.private,
        epsilon=report.epsilon,
        planned_epsilon=report.planned_epsilon,
        delta=run.mechanism.delta,
        heldout_loss=finite_or_none(evaluate(run, state) if heldout_loss is None else heldout_loss),
        first_heldout_loss=hosts.on_leader(run.saver.first_loss),
        public_steps_left=0,
        best_step=hosts.on_leader(best_step),
        tokens_per_second=run.progress.tokens_per_second,
        weights_digest=digests.sha256(state.model),
        run_dir=str(run.folder.path),
        validation_loss=score.get("validation_loss"),
        validation_interval=(score["validation_loss_low"], score["validation_loss_high"]) if score else None,
        validation_epsilon=score.get("validation_epsilon"),
        metrics=_rows(run) if hosts.is_leader() else [],
    )


def before_private_steps(run: Run, state: State, report: Report, public_steps_left: int) -> Result:
    """Of a start that was stopped among its public steps."""
    result = of(run, state, report, None)
    return dataclasses.replace(result, step=0, finished=False, public_steps_left=public_steps_left)


def _rows(run: Run) -> Any:
    """A short run's are read now, since its folder may be a temporary one."""
    size = growing.size(run.folder.metrics)
    read = functools.partial(read_rows, run.folder.metrics, 0, size)
    return read() if size <= _MOST_READ_AT_ONCE else read


def evaluate(run: Run, state: State) -> float | None:
    """The held-out loss, if there is held-out data."""
    return None if run.heldout is None else _loss_on(run, state, run.heldout)


def evaluate_sets(run: Run, state: State) -> dict[str, float]:
    """The losses on data.heldout_sets, under their names in a row of metrics."""
    return {f"heldout_loss/{name}": _loss_on(run, state, text) for name, text in run.heldout_sets.items()}


def _loss_on(run: Run, state: State, text: Sequences) -> float:
    model, settings = run.config.model, run.config.train
    size = memory.largest_microbatch(settings.microbatch_size, model.sequence_length, run.mesh)
    limit = settings.heldout_sequences
    return heldout.heldout_loss(model, state.model, text, run.mesh, microbatch_size=size, limit=limit)


def judged_loss(run: Run, state: State, heldout_loss: float | None) -> float | None:
    """The loss that would show divergence. None where a driver chooses the weights, or another loss trains them."""
    if run.options.driver or run.options.loss not in (None, decoder.unit_loss):
        return None
    return heldout.random_loss(run.config.model, state.model, run.mesh) if heldout_loss is None else heldout_loss
