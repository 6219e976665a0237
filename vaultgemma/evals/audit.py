"""A one-run audit: train on canaries that are each in or blanked by a coin, then guess the coins from the weights."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vaultgemma import sharding, signals
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import RunError
from vaultgemma.evals.auditing import bound, canaries
from vaultgemma.evals.auditing.folder import AuditFolder
from vaultgemma.evals.auditing.settings import AuditConfig
from vaultgemma.model import decoder
from vaultgemma.privacy.report import format_epsilon
from vaultgemma.train import loop
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import OutputConfig, RunConfig
from vaultgemma.train.step import Loss, for_mesh

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Audit:
    epsilon_lower_bound: float
    epsilon: float | None  # The ledger's claim for the steps made. None without noise.
    delta: float
    confidence: float
    refuted: bool
    largest_possible_bound: float  # From scores that tell every coin.
    kind: str
    canaries: int
    guesses: int
    correct: int
    steps: int
    finished: bool
    from_private_data: bool
    audit_dir: str | None

    def __str__(self) -> str:
        claim = f"the claim of ε = {format_epsilon(self.epsilon)}, δ = {self.delta}"
        if self.epsilon is None:
            verdict = "The run has no finite ε, so there is no claim to test."
        elif self.refuted:
            verdict = (
                f"This REFUTES {claim}. A correct run gives such a result at most {1 - self.confidence:.0%} of the "
                "time: audit again, and if it recurs, do not rely on this installation."
            )
        elif self.largest_possible_bound <= self.epsilon:
            verdict = (
                f"This says nothing about {claim}: with these canaries and this δ, no audit can show more than "
                f"{self.largest_possible_bound:.3f}. Set privacy.epsilon well under that, or more audit.canaries."
            )
        else:
            verdict = f"This is consistent with {claim}. An audit can refute a claim, and cannot prove one."
        lines = [
            f"ε ≥ {self.epsilon_lower_bound:.3f} with {self.confidence:.0%} confidence. After {self.steps:,} steps "
            f"with {self.canaries:,} {self.kind} canaries, {self.correct:,} of the {self.guesses:,} that scored "
            "highest were in the data; chance gives half.",
            verdict,
        ]
        if not self.finished:
            resume = "Run the command again to go on." if self.audit_dir else "With audit.dir set, it could resume."
            lines.append(f"The audit stopped before the end of its budget. {resume}")
        if self.from_private_data:
            lines.append(
                "This result is computed from private data. The audit trained on data.train and spent its privacy, "
                f"on top of every other run's: see `vaultgemma report {self.audit_dir}`."
            )
        return "\n".join(lines)


def audit(config: AuditConfig, *, devices: Sequence[Any] | None = None, stop: threading.Event | None = None) -> Audit:
    """Train as the config says, in a folder of the audit's own, and test the epsilon that its ledger claims.

    Guarantee: `run.dir` is never opened, and no text of `data.train` is read unless `audit.mix` asks for it.
    """
    settings, loss = config.audit, _loss(config)
    with signals.stop_requests(stop) as stop, contextlib.ExitStack() as held:
        folder = AuditFolder(settings.dir or held.enter_context(tempfile.TemporaryDirectory(prefix="audit-")))
        included = held.enter_context(folder.opened(config))
        _log.info("Auditing with %s %s canaries in %s.", f"{len(included):,}", settings.kind, folder.path)
        rows = Sequences(folder.canaries).read(np.arange(len(included)))
        if settings.kind == "gradient":
            rows = rows[:, :1]  # The loss is the same for any number of tokens.
        job = held.enter_context(loop.opened(_run_config(config, folder), devices=devices, stop=stop, loss=loss))
        if not job.state.step:
            folder.keep_initial_losses(_losses(loss, job, rows))
        initial = folder.initial_losses()
        job.advance()
        scores, guarantee = initial - _losses(loss, job, rows), job.releases.guarantee

    if not np.isfinite(scores).all():
        raise RunError("The canaries' scores are not finite, so they show nothing. Lower optimizer.learning_rate.")
    # No run behind the starting weights saw the canaries, so the claim to test is this run's own.
    claimed, delta = guarantee["own_epsilon"], guarantee["delta"]
    found = bound.lower_bound(scores, included, delta)
    return Audit(
        epsilon_lower_bound=found.epsilon,
        epsilon=claimed,
        delta=delta,
        confidence=bound.CONFIDENCE,
        refuted=claimed is not None and found.epsilon > claimed,
        largest_possible_bound=bound.lower_bound(included.astype(float), included, delta).epsilon,
        kind=settings.kind,
        canaries=len(included),
        guesses=found.guesses,
        correct=found.correct,
        steps=guarantee["steps_charged"],
        finished=guarantee["steps_charged"] == guarantee["steps_planned"],
        from_private_data=settings.mix,
        audit_dir=settings.dir and str(folder.path),
    )


def _loss(config: AuditConfig) -> Loss:
    if config.audit.kind == "text":
        return decoder.unit_loss
    return functools.partial(canaries.gradient_loss, config.audit.norm * config.privacy.clip_norm)


def _run_config(config: AuditConfig, folder: AuditFolder) -> RunConfig:
    train, optimizer, privacy = config.train, config.optimizer, config.privacy
    if not config.audit.mix:
        train = dataclasses.replace(train, loss_on="all", earlier_data="disjoint")
    if not config.audit.dir:  # Nothing can resume from a temporary folder.
        train = dataclasses.replace(train, checkpoint_every=privacy.steps)
    if config.audit.kind == "gradient":
        # The weights then hold the plain sum of every noisy gradient, in clip norms. Other optimizers blur it.
        rate = privacy.batch_size / privacy.clip_norm
        optimizer = OptimizerConfig(name="sgd", learning_rate=rate, momentum=0, decay="none")
    return RunConfig(
        run=OutputConfig(dir=str(folder.run)),
        data=dataclasses.replace(config.data, train=str(folder.train), heldout=None),
        model=config.model,
        privacy=privacy,
        optimizer=optimizer,
        train=train,
        debug=config.debug,
        mesh=config.mesh,
    )


def _losses(loss: Loss, job: loop.Job, rows: np.ndarray) -> np.ndarray:
    # In float32, like the master weights. GSPMD cannot split a fused attention kernel among the devices.
    model = for_mesh(dataclasses.replace(job.config.model, dtype="float32", attention="plain"), job.mesh)
    weights = job.state.frozen | job.state.weights
    gathered = jax.device_put(weights, sharding.shardings(weights, job.mesh, gathered=True))
    return np.asarray(canaries.losses(loss, model, gathered, rows))
