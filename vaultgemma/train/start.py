"""Open a run, new or begun, once `preflight` has checked it and `plans` has settled its ledger."""

import contextlib
import dataclasses
import logging
import threading
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints import about
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import cache
from vaultgemma.data.sequences import Sequences
from vaultgemma.data.tokenizer import Tokenizer
from vaultgemma.model import decoder
from vaultgemma.privacy.ledger import Ledger
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.runtime import signals, watchdog
from vaultgemma.runtime.background import Background
from vaultgemma.train import (
    budget,
    memory,
    noise_checks,
    plans,
    preflight,
    public_text,
    saving,
    steering,
    validation,
)
from vaultgemma.train import mesh as meshes
from vaultgemma.train.metrics import MetricsLog
from vaultgemma.train.origin import Origin, keep, tokenizer_of
from vaultgemma.train.preflight import Options
from vaultgemma.train.progress import Progress, peak_speed
from vaultgemma.train.settings import ResolvedConfig, RunConfig
from vaultgemma.train.state import State

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One start of a run: all that is settled before its first step, and where its results go."""

    config: ResolvedConfig
    options: Options
    stop: threading.Event
    folder: RunFolder
    ledger: Ledger  # Only the leader's is charged, and so only the leader's stays current.
    entry: budget.Entry | None  # In the accounts of its data. Only the leader has it.
    origin: Origin
    data: Sequences
    tokenizer: Tokenizer
    heldout: Sequences | None
    heldout_sets: dict[str, Sequences]
    public: public_text.PublicPart | None
    scores: validation.Scores | None  # On data.validation. None also if this start makes no step.
    mesh: Mesh
    draws: range  # Those that this start may make. They follow the charged ones, whichever step was restored.
    last_step: int  # Where this start ends, if its draws last.
    steady: bool  # Every step does the same work, so that its time shows nothing.
    saver: saving.Saver
    between: Background  # Where the leader pays for and writes the curves between checkpoints.
    metrics: MetricsLog
    progress: Progress

    @property
    def mechanism(self) -> Mechanism:
        return self.ledger.plan.mechanism


@watchdog.work()
def open_run(asked: RunConfig, options: Options, held: contextlib.ExitStack) -> tuple[Run, State]:
    """The run and the state that it goes on from. Its lock and its handlers of signals last as long as `held`."""
    stop = held.enter_context(signals.stop_requests(options.stop))
    held.enter_context(hosts.explaining_loss())
    found = preflight.examine(asked, options)
    config, folder, data, heldout, course = found.config, found.folder, found.data, found.heldout, found.course
    mesh = hosts.together(lambda: preflight.fit_devices(config, options.devices))
    signals.take_back()
    noise_checks.before_training(mesh)

    entry = hosts.together(lambda: plans.entry_of(found, options.paid_by) if hosts.is_leader() else None)
    entries = hosts.on_leader(lambda: entry and [*plans.claim(found, entry, options, mesh, held).entries.items()])
    ledger = Ledger.of_entries(folder.ledger, dict(entries or ()))
    hosts.check_shared(folder.path)
    hosts.check_agreement({"the checkpoints": [path.name for path in folder.saved()]})
    for note in course.notes:
        _log.info(note)

    held.enter_context(memory.explaining_exhaustion())
    rollback = course.rollback
    at = folder.checkpoints / rollback.checkpoint if rollback else None
    keep(found.origin, config.train, folder, ledger)
    state = saving.first_state(config, folder, ledger, found.origin, mesh, at)
    if rollback:  # Only now that its checkpoint has proved whole.
        hosts.on_leader(lambda: folder.roll_back(rollback))
    _announce(config, ledger, state, mesh)
    planned, last_step = ledger.plan.mechanism.steps, steering.last_step(config)
    draws = range(ledger.draws_spent, planned)
    reach = int(state.step) + len(draws)
    expected = range(int(state.step), min(last_step, reach))
    if expected or not ledger.draws_spent:
        judged_on = options.reserved.validation if options.reserved else found.validation
        hosts.on_leader(lambda: about.note(folder, ledger, dataclasses.asdict(config), data, judged_on))
    if expected:
        setting, scored = config.data.local_cache, [*filter(None, [heldout]), *found.heldout_sets.values()]
        held.enter_context(cache.cached(setting, data, scored, mesh, stop, lambda: ledger.draws_spent == planned))
    notes: dict[str, Any] = {"data_id": data.id, "tokenizer": data.tokenizer.identity}
    notes |= {
        "heldout_id": None if heldout is None else heldout.id,
        "heldout_sequences": config.train.heldout_sequences,
    }
    steady, peak = preflight.is_steady(found, ledger.plan.mechanism, options.driver), peak_speed(config.model, mesh)
    if data.unit != "sequence" and not steady:
        peak = None  # Padding counts among the tokens, and is not computed.
    scores = None
    if expected and found.validation is not None:
        scores = validation.Scores(config, found.validation, folder, ledger, mesh, steady=steady)
    every = config.train.checkpoint_every
    progress = Progress(expected, budget=reach, every=every, has_bar=not options.driver, peak=peak)
    run = Run(
        config=config,
        options=dataclasses.replace(options, loss=found.loss),
        stop=stop,
        folder=folder,
        ledger=ledger,
        entry=entry,
        origin=Origin(found.origin.start),
        data=data,
        tokenizer=hosts.together(lambda: tokenizer_of(found.origin, data, folder.path)),
        heldout=heldout if found.is_scored else None,
        heldout_sets=found.heldout_sets,
        public=found.public,
        scores=scores,
        mesh=mesh,
        draws=draws if expected else draws[:0],
        last_step=last_step,
        steady=steady,
        saver=saving.Saver(folder, config, notes, keeps_best=not options.driver),
        between=Background(),
        metrics=MetricsLog(folder.metrics, progress.latest_speed if steady else None),
        progress=progress,
    )
    return run, state


def _announce(config: ResolvedConfig, ledger: Ledger, state: State, mesh: Mesh) -> None:
    model, mechanism, step = config.model, ledger.plan.mechanism, int(state.step)
    sizes = ", then ".join(f"{phase.batch_size:,}" for phase in mechanism.phases)
    phase = mechanism.phases[0]
    banded = f" in {mechanism.bands} bands" if mechanism.bands > 1 else ""
    split = f" ({meshes.as_overrides(mesh.devices.shape)})" if mesh.size > 1 else ""
    _log.info(
        f"{decoder.count_parameters(model):,} parameters, vocabulary {model.vocab_size:,}, sequences of "
        f"{model.sequence_length:,}, on {mesh.size} × {mesh.devices.flat[0].device_kind}{split}. Expected batch "
        f"{sizes}, cap {phase.max_batch_size:,}, noise multiplier {phase.noise_multiplier}{banded}."
    )
    for note in plans.notes_on_bands(ledger):
        _log.info(note)
    if start := ledger.plan.start:
        trained = sum(weight.size for weight in state.weights.values())
        named = f"{start.source}, at commit {start.commit}" if start.commit else start.source
        _log.info(f"The shape and the starting weights are those of {named}; {trained:,} parameters train.")
        if len(ledger.lineage().composed()) > 1 and config.privacy.total_epsilon is None:
            _log.info("The ε that is shown includes the earlier runs. To limit that, set privacy.total_epsilon.")
    if ledger.draws_spent:
        _log.info("Resuming from step %d.", step)
    if ledger.draws_spent > step:
        fate = "were sent to the server or lost" if ledger.plan.silo else "were lost or given up"
        _log.info("%d charged steps %s. They stay spent.", ledger.draws_spent - step, fate)
