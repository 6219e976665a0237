"""A one-run audit: train on canaries that are each in or blanked by a coin, then guess the coins from the weights."""

import contextlib
import dataclasses
import functools
import logging
import math
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vaultgemma.checkpoints import about
from vaultgemma.data import example
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import RunError
from vaultgemma.evals.auditing import bound, canaries, directions, evidence, results, tradeoff
from vaultgemma.evals.auditing.evidence import Scores, Stretch
from vaultgemma.evals.auditing.folder import AuditFolder
from vaultgemma.evals.auditing.settings import AuditConfig
from vaultgemma.model import decoder
from vaultgemma.privacy.statement import format_epsilon
from vaultgemma.runtime import sharding, signals
from vaultgemma.train import loop
from vaultgemma.train.mesh import for_mesh
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.preflight import Options
from vaultgemma.train.releases import Paid
from vaultgemma.train.settings import OutputConfig, RunConfig
from vaultgemma.train.start import Run
from vaultgemma.train.state import State
from vaultgemma.train.step import Loss

_log = logging.getLogger(__name__)
_Losses = Callable[[State], np.ndarray]  # Of every canary.
_MOST_RELEASES = 64  # Each costs a checkpoint and a score for every canary.


@dataclass(frozen=True, kw_only=True)
class Audit:
    epsilon_lower_bound: float  # Among runs whose trade-off curve is the claimed mechanism's, at any noise.
    bound_for_any_curve: float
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
    mechanism: dict[str, Any]  # These two say what was tested, for a statement that the audit is attached to.
    software: list[str]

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
            "highest were in the data; chance gives half. "
            f"With no assumption about the trade-off curve, ε ≥ {self.bound_for_any_curve:.3f}.",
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

    `run.dir` is never opened, and no text of `data.train` is read unless `audit.mix` asks for it.
    """
    settings = config.audit
    with signals.stop_requests(stop) as stop, contextlib.ExitStack() as held:
        folder = AuditFolder(settings.dir or held.enter_context(tempfile.TemporaryDirectory(prefix="audit-")))
        included = held.enter_context(folder.opened(config))
        config, version = folder.as_begun(config), folder.version
        _log.info("Auditing with %s %s canaries in %s.", f"{len(included):,}", settings.kind, folder.path)
        loss, numbers = _loss(config, version), np.arange(len(included))
        # A gradient canary's loss is the same for any number of tokens.
        if settings.kind == "gradient":
            rows = example.from_tokens(numbers[:, None])
        else:
            rows = Sequences(folder.canaries).read(numbers)
        real = Sequences(config.data.train) if settings.mix and config.data.train else None
        options = Options(devices=devices, stop=stop, loss=loss, paid_by=real)
        run, paid, advance = held.enter_context(loop.opened(_run_config(config, folder), options))
        losses = functools.partial(_losses, settings.kind, loss, run, rows)
        if settings.kind == "gradient" and version > 1:
            paid, scores = _from_every_release(run, paid, advance, folder, losses, config)
        else:
            paid, scores = _from_first_and_last(paid, advance, folder, losses)
        software = about.read(run.folder, run.ledger).software

    # No run behind the starting weights saw the canaries, so the claim to test is this run's own.
    claimed, delta, draws = paid.report.own_epsilon, run.mechanism.delta, paid.draws
    mechanism = run.mechanism
    perfect = included.astype(float)
    for_any_curve = bound.lower_bound(scores.ratios, included, delta)
    if version == 1:  # Another test of the same coins would be a second chance of a false alarm.
        found, largest = for_any_curve, bound.lower_bound(perfect, included, delta)
    else:
        found = tradeoff.lower_bound(scores, included, mechanism, draws)
        largest = tradeoff.lower_bound(Scores.alike(perfect), included, mechanism, draws)
    result = Audit(
        epsilon_lower_bound=found.epsilon,
        bound_for_any_curve=for_any_curve.epsilon,
        epsilon=claimed,
        delta=delta,
        confidence=bound.CONFIDENCE,
        refuted=claimed is not None and found.epsilon > claimed,
        largest_possible_bound=largest.epsilon,
        kind=settings.kind,
        canaries=len(included),
        guesses=found.guesses,
        correct=found.correct,
        steps=draws,
        finished=draws == mechanism.steps,
        from_private_data=settings.mix,
        audit_dir=settings.dir and str(folder.path),
        mechanism=dataclasses.asdict(mechanism),
        software=list(software),
    )
    if settings.dir:
        results.keep(folder.path, dataclasses.asdict(result))
    return result


def _from_every_release(
    run: Run, paid: Paid, advance: loop.Advance, folder: AuditFolder, losses: _Losses, config: AuditConfig
) -> tuple[Paid, Scores]:
    """Train, and score the canaries by each release. `advance` has charged for the weights before they are read."""
    mechanism, clip_norm_fall = run.mechanism, config.audit.norm * config.privacy.clip_norm
    stride, before = math.ceil(mechanism.steps / _MOST_RELEASES), losses(paid.state)
    while True:
        first = paid.draws
        paid = advance(paid, stride - first % stride)
        if paid.draws == first:
            break
        after = losses(paid.state)
        folder.keep_stretch(Stretch(first, paid.draws, (before - after) / clip_norm_fall))
        before = after
    stretches = folder.stretches()
    if lost := paid.draws - sum(stretch.end - stretch.first for stretch in stretches):
        _log.warning("%d of the charged steps left no evidence in %s, which lowers the bound.", lost, folder.path)
    return paid, evidence.scores(stretches, mechanism) if stretches else Scores.alike(np.zeros(len(before)))


def _from_first_and_last(
    paid: Paid, advance: loop.Advance, folder: AuditFolder, losses: _Losses
) -> tuple[Paid, Scores]:
    """Train, and score the canaries by how far their losses fell in all."""
    if not paid.state.step:
        folder.keep_initial_losses(losses(paid.state))
    initial = folder.initial_losses()
    paid = advance(paid, None)
    return paid, Scores.alike(initial - losses(paid.state))


def _loss(config: AuditConfig, version: int) -> Loss:
    if config.audit.kind == "text":
        return decoder.unit_loss
    linear = directions.loss_of_version_1 if version == 1 else directions.loss
    return functools.partial(linear, config.audit.norm * config.privacy.clip_norm)


def _run_config(config: AuditConfig, folder: AuditFolder) -> RunConfig:
    optimizer, privacy = config.optimizer, config.privacy
    train = dataclasses.replace(config.train, eval_every=None)  # It goes with the held-out text.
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
        data=dataclasses.replace(config.data, train=str(folder.train), heldout=None, heldout_sets=()),
        model=config.model,
        privacy=privacy,
        optimizer=optimizer,
        train=train,
        debug=config.debug,
        mesh=config.mesh,
    )


def _losses(kind: str, loss: Loss, run: Run, rows: example.Example, state: State) -> np.ndarray:
    # In float32, like the master weights. GSPMD cannot split a fused attention kernel among the devices.
    model = for_mesh(dataclasses.replace(run.config.model, dtype="float32", attention="plain"), run.mesh)
    weights = state.frozen | state.weights
    gathered = jax.device_put(
        weights, sharding.shardings(weights, decoder.declarations(model), run.mesh, gathered=True)
    )
    at_a_time = directions.at_a_time(model) if kind == "gradient" else None
    losses = np.asarray(canaries.losses(loss, model, gathered, rows, at_a_time))
    if not np.isfinite(losses).all():
        raise RunError("The canaries' scores are not finite, so they show nothing. Lower optimizer.learning_rate.")
    return losses
