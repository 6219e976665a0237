"""What the `debug` switches do. Each has ended the run's guarantee, in its ledger, before it meets any data."""

import contextlib
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vaultgemma.privacy.gradient import RawStatistics
from vaultgemma.privacy.schemes import History
from vaultgemma.privacy.secret import Secret
from vaultgemma.train import memory, texts
from vaultgemma.train.start import Run
from vaultgemma.train.state import State, zeros

_log = logging.getLogger(__name__)


def profiled(run: Run, draw: int) -> contextlib.AbstractContextManager[Any]:
    """Trace the second step of a start, or its only one. The first also loads the program."""
    if run.config.debug.profile and draw == run.draws[:2][-1]:
        return jax.profiler.trace(str(run.folder.path / "tensorboard"))
    return contextlib.nullcontext()


def raw_metrics(state: State, statistics: RawStatistics) -> dict[str, float]:
    """The unnoised statistics of one batch, under names that say so."""
    examples = float(statistics.examples)
    return {
        "step": int(state.step),
        "not_private/batch_size": examples,
        "not_private/train_loss": float(statistics.loss) / max(examples, 1),
        "not_private/clipped_share": float(statistics.clipped) / max(examples, 1),
        "not_private/non_finite_examples": float(statistics.non_finite),
    }


def failed_nan_check(run: Run, state: State, statistics: RawStatistics | None) -> str | None:
    if not (run.config.debug.nan_check and statistics and statistics.non_finite):
        return None
    return (
        f"debug.nan_check: step {int(state.step)} left out {int(statistics.non_finite)} {run.data.unit}s "
        "whose gradients were not finite. The run is saved. Try model.dtype=float32 or a lower rate."
    )


def replayed_history(
    run: Run, step: Any, microbatch_size: int, secret: Secret, state: State, history: History
) -> History:
    """A debug seed promises the weights of a run that never stopped, so its earlier noise is drawn again."""
    if not run.draws.start:
        return history
    _log.info("Drawing the noise of %d steps again from debug.seed.", run.draws.start)
    row = texts.row_shape(run.config.data, run.data)
    empty = zeros(memory.abstract_batch(run.mechanism.max_batch_size, row, microbatch_size, run.mesh))
    scratch = jax.tree.map(jnp.copy, state)
    for draw in range(run.draws.start):
        scratch, history, *_ = jax.block_until_ready(
            step(scratch, empty, secret.noise_key(draw), np.int32(draw), history)
        )
    return history
