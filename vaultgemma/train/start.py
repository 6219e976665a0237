"""Open a run, new or begun. Whatever does not fit is refused here, before anything is spent."""

import contextlib
import dataclasses
import functools
import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints import about
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import cache, public
from vaultgemma.data.accounts import Accounts
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.model import decoder
from vaultgemma.privacy import band_choice, calibration
from vaultgemma.privacy.ledger import Ledger, Plan, Start
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.settings import MOST_BANDS, PrivacyConfig
from vaultgemma.runtime import signals, watchdog
from vaultgemma.runtime.background import Background
from vaultgemma.storage import files
from vaultgemma.train import (
    budget,
    clipping,
    memory,
    milestones,
    noise_checks,
    own_loss,
    public_text,
    saving,
    steering,
    texts,
    tracker,
    validation,
)
from vaultgemma.train import mesh as meshes
from vaultgemma.train import origin as origins
from vaultgemma.train.mesh import for_mesh
from vaultgemma.train.metrics import MetricsLog
from vaultgemma.train.origin import Origin
from vaultgemma.train.progress import Progress, peak_speed
from vaultgemma.train.reserved import Reserved
from vaultgemma.train.settings import ResolvedConfig, RunConfig, check_unchanged
from vaultgemma.train.state import State
from vaultgemma.train.step import Loss

_log = logging.getLogger(__name__)
_TRAIN_ON = "choose another run.dir and name this one as train.init_from, so that ε counts both runs"
_NEARLY_FREE = 1.02  # The cap over the expected batch, up to which steps take constant time by default.
_MOST_EXPOSED = 10  # The most that delta times the number of units may be.


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a program can ask of a run, beside its config."""

    devices: Sequence[Any] | None = None  # By default, all.
    stop: threading.Event | None = None  # By default, SIGTERM and Ctrl-C ask for a stop.
    loss: Loss | None = None  # Of one unit, in place of the decoder's.
    # The name under which a caller puts in other weights between steps, and lets others see when steps end. The ledger
    # records it, every step does the work of a full batch, and judging the model is left to that caller.
    driver: str | None = None
    all_public: bool = False  # The caller has seen to it that the training and the held-out text are both public.
    paid_by: Sequences | None = None  # The data whose accounts the run is entered in, if data.train is a copy of it.
    steered: bool = False  # The run may go back to a checkpoint or cool down, as under `train`.
    reserved: Reserved | None = None  # Its mechanism, if a search has planned it.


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


@dataclass(frozen=True, kw_only=True)
class Examined:
    """What can be known of a start, and has been checked, before anything is written or any device is used."""

    config: ResolvedConfig
    folder: RunFolder
    data: Sequences
    heldout: Sequences | None
    heldout_sets: dict[str, Sequences]
    validation: Sequences | None
    is_scored: bool  # False where a begun run's held-out text has turned out to share some with the private text.
    origin: Origin
    ledger: Ledger | None  # None for a new run, whose plan comes from `new_plan`.
    course: steering.Course
    public: public_text.PublicPart | None
    loss: Loss | None  # None for the decoder's.

    @property
    def not_private(self) -> list[str]:
        """Why a new run would have no guarantee."""
        return [*public.not_private(self.data.not_private, self.data.sources), *self.config.debug.not_private()]


def examine(asked: RunConfig, options: Options) -> Examined:
    if not (path := asked.run.dir):
        raise InputError("run.dir is not set. Pass run.dir=FOLDER.")
    if not options.steered:
        steering.refuse_unsteered(asked.train, asked.optimizer)
    if asked.train.constant_time is False and (watcher := _watcher(asked, options.driver)):
        raise InputError(
            f"train.constant_time is false, but {watcher} would see how long steps take, which hints at the text. "
            "Set it to auto."
        )
    folder = hosts.together(lambda: RunFolder(path))
    completions_only = asked.train.loss_on == "completions"
    data, heldout = hosts.together(lambda: texts.open_data(asked.data, completions_only=completions_only))
    sets = hosts.together(lambda: texts.open_sets(asked.data, data, completions_only=completions_only))
    aside = hosts.together(lambda: validation.open_data(asked, data))
    if asked.train.eval_every and heldout is None and not sets:
        raise InputError("train.eval_every is set without data.heldout. Set both, or train.eval_every=null.")
    ledger = shared_ledger(folder)
    origin = hosts.together(lambda: origins.find(asked, ledger, data, heldout))
    config = texts.resolve(asked, data, origin.start)
    hosts.check_agreement(_shared_by_hosts(config, data, heldout, sets))
    hosts.check_agreement({validation.KEY: None if aside is None else aside.id})
    first = public_text.find(config, data, heldout, origin.start, ledger, folder, is_steered=options.steered)
    if sets:
        hosts.on_leader(lambda: origins.check_not_protected(origin.start, texts.SETS, *sets.values()))
        hosts.on_leader(lambda: texts.check_sets(sets, data))
    is_scored = heldout is None or options.all_public or hosts.on_leader(lambda: texts.may_score(heldout, data, folder))
    charged = ledger.draws_spent if ledger else 0
    if ledger:
        hosts.together(lambda: _check_resume(ledger.plan, config.privacy, data, origin.start, options.driver))
        hosts.on_leader(lambda: _check_used(config, folder, is_finished=charged == ledger.plan.mechanism.steps))
    if aside is not None:
        validation.check_unseen(origin.start.lineage if origin.start else Lineage(), aside)
        hosts.on_leader(lambda: validation.Entry(config, aside, folder).check(ledger))
    course = steering.Course.from_dict(hosts.on_leader(lambda: steering.course(config, folder, charged).as_dict()))
    course = course._replace(notes=(*origins.overruled(asked.model, config.model), *course.notes))
    if config.tracking.wandb_project:
        hosts.on_leader(tracker.check_installed)
    if config.tracking.benchmarks:
        hosts.on_leader(lambda: milestones.check(config.tracking, folder))
    return Examined(
        config=config,
        folder=folder,
        data=data,
        heldout=heldout,
        heldout_sets=sets,
        validation=aside,
        is_scored=is_scored,
        origin=origin,
        ledger=ledger,
        course=course,
        public=first,
        loss=hosts.together(lambda: own_loss.find(config, texts.row_shape(config.data, data), options.loss)),
    )


def shared_ledger(folder: RunFolder) -> Ledger | None:
    """A begun run's ledger, on every host. Only the leader reads it."""
    entries = hosts.on_leader(lambda: None if folder.is_new() else [*folder.open_ledger().entries.items()])
    return Ledger.of_entries(folder.ledger, dict(entries)) if entries else None


@watchdog.work()
def open_run(asked: RunConfig, options: Options, held: contextlib.ExitStack) -> tuple[Run, State]:
    """The run and the state that it goes on from. Its lock and its handlers of signals last as long as `held`."""
    stop = held.enter_context(signals.stop_requests(options.stop))
    held.enter_context(hosts.explaining_loss())
    found = examine(asked, options)
    config, folder, data, heldout, course = found.config, found.folder, found.data, found.heldout, found.course
    mesh = hosts.together(lambda: fit_devices(config, options.devices))
    signals.take_back()
    noise_checks.before_training(mesh)

    entry = hosts.together(lambda: entry_of(found, options.paid_by) if hosts.is_leader() else None)
    entries = hosts.on_leader(lambda: entry and [*_claim(found, entry, options, mesh, held).entries.items()])
    ledger = Ledger.of_entries(folder.ledger, dict(entries or ()))
    hosts.check_shared(folder.path)
    hosts.check_agreement({"the checkpoints": [path.name for path in folder.saved()]})
    for note in course.notes:
        _log.info(note)

    held.enter_context(memory.explaining_exhaustion())
    rollback = course.rollback
    at = folder.checkpoints / rollback.checkpoint if rollback else None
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
    steady, peak = is_steady(found, ledger.plan.mechanism, options.driver), peak_speed(config.model, mesh)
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


def is_steady(found: Examined, mechanism: Mechanism, driver: str | None) -> bool:
    """What train.constant_time comes to. Guarantee: true wherever a server or a tracker sees when steps end."""
    if _watcher(found.config, driver):
        return True
    if (asked := found.config.train.constant_time) != "auto":
        return asked
    smallest = min(phase.batch_size for phase in mechanism.phases)
    is_nearly_free = found.data.unit == "sequence" and mechanism.max_batch_size <= _NEARLY_FREE * smallest
    return is_nearly_free or files.is_remote(found.folder.path)  # A bucket tells its readers when each object came.


def _watcher(config: RunConfig, driver: str | None) -> str | None:
    if driver:
        return "a federation's server"
    return "the tracker" if config.tracking.wandb_project else None


def fit_devices(config: ResolvedConfig, devices: Sequence[Any] | None) -> Mesh:
    mesh = meshes.fit_mesh(config.mesh, config.model, config.privacy.largest_batch_size, devices)
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise InputError("`devices` leaves out one of the job's hosts. Give every host's devices, or none.")
    memory.check_state_fits(config.model, config.optimizer, mesh)
    for_mesh(config.model, mesh)
    clipping.check(config.train.clipping, config.model, config.mesh.model, mesh.devices.flat[0].platform)
    return mesh


def entry_of(found: Examined, paid_by: Sequences | None = None, *, is_here: bool = True) -> budget.Entry:
    accounts = Accounts(paid_by or found.data, found.config.data.account)
    return budget.Entry(accounts, found.folder, found.ledger, is_here=is_here)


def _claim(found: Examined, entry: budget.Entry, options: Options, mesh: Mesh, held: contextlib.ExitStack) -> Ledger:
    """Take the folder for this job, and begin its ledger if the run is new."""
    reserved = options.reserved
    if found.ledger:
        if reserved:
            reserved.check(found.ledger.plan)
        held.enter_context(found.folder.claim())
        found.ledger.check_current()
        entry.check_resume(found.ledger, found.config.debug.not_private() if found.course.steps else [])
        return found.ledger
    most, reasons = most_bands(found, mesh), found.not_private
    if reserved:
        plan, reasons = _plan_of(found, reserved.mechanism, None), [*reasons, *reserved.not_private]
        reserved.check(plan := dataclasses.replace(plan, search=reserved.search))
    else:
        plan = new_plan(found, options.driver, most)
    check_cap(found, entry, plan, reasons, most)
    held.enter_context(found.folder.claim())
    entry.reserve(plan, reasons)
    return Ledger.create(found.folder.ledger, plan, reasons)


def check_cap(found: Examined, entry: budget.Entry, plan: Plan, not_private: Sequence[str], most_bands: int) -> None:
    def remade(epsilon: float) -> Mechanism:
        asked = dataclasses.replace(found.config.privacy, epsilon=epsilon, total_epsilon=None, noise_multiplier=None)
        return _calibrated(found, most_bands, asked)

    entry.check(plan, not_private, remade)


def _calibrated(found: Examined, most_bands: int, config: PrivacyConfig) -> Mechanism:
    return calibration.plan(config, found.data.units, found.data.unit, found.data.paddings, most_bands)


def most_bands(found: Examined, mesh: Mesh, room: int | None = None) -> int:
    """That privacy.bands=auto may take, on the devices of this mesh or on ones with so many bytes."""
    if found.data.unit != "sequence" and not found.data.group_key:
        return 1
    return memory.most_bands(found.config, texts.row_shape(found.config.data, found.data), mesh, room)


def new_plan(found: Examined, driver: str | None = None, most_bands: int = MOST_BANDS) -> Plan:
    """What a new run commits to. This calibrates, and writes nothing."""
    config, data, start = found.config.privacy, found.data, found.origin.start
    if config.enabled:
        if config.bands not in (1, "auto") and data.unit != "sequence" and not data.group_key:
            raise InputError(
                f"data.train is older than banded noise, and has no key to hide the order of its {data.unit}s. "
                "Prepare it again, or set privacy.bands=1."
            )
        _check_delta(config, data)
        _log.info("Calibrating for %s %ss%s.", f"{data.units:,}", data.unit, _blanks_in_words(data))
    mechanism = budget.within_total(config, functools.partial(_calibrated, found, most_bands), data, start)
    return _plan_of(found, mechanism, driver)


def _plan_of(found: Examined, mechanism: Mechanism, driver: str | None) -> Plan:
    data, settings = found.data, _request(found.config.privacy)
    plan = Plan(mechanism=mechanism, data_id=data.id, settings=settings, start=found.origin.start, silo=driver)
    plan = dataclasses.replace(plan, sources=data.source_ids, assumptions=data.assumptions)
    return public_text.named_in(plan, found.public)


def _blanks_in_words(data: Sequences) -> str:
    return ", blank ones included, which count in privacy.batch_size too" if data.paddings else ""


def _check_delta(config: PrivacyConfig, data: Sequences) -> None:
    """Refuse a delta at which ε says nothing."""
    default = dataclasses.replace(config, delta=None).delta_for(data.units, data.paddings)
    delta, is_fixed = config.delta or default, any(padding.epsilon for padding in data.paddings)
    if config.delta is None and not is_fixed:
        return
    fix = f"Lower it, or set privacy.delta=null for {default:.3g}."
    if is_fixed:  # A δ that followed the padded number would have to hold for every number that it might have been.
        fix = f"Set privacy.delta to a power of ten under one over the most {data.unit}s that such data could have."
    if delta > _MOST_EXPOSED / data.units:
        raise InputError(
            f"privacy.delta is {delta}, which is over {_MOST_EXPOSED}/N: a run could publish about "
            f"{delta * data.units:,.0f} of the {data.units:,} {data.unit}s and keep any ε. {fix}"
        )
    if delta >= sum(size * steps for size, steps in config.schedule()) / data.units:
        raise InputError(
            f"privacy.delta is {delta}, and a {data.unit} is no likelier than that to be sampled at all, so "
            f"any noise would give ε = 0. {fix}"
        )
    if config.delta is None and delta > 1 / data.units:
        _log.warning("The default δ of %g is large for %s %ss. %s", delta, f"{data.units:,}", data.unit, fix)


def _check_resume(plan: Plan, config: PrivacyConfig, data: Sequences, start: Start | None, driver: str | None) -> None:
    """Guarantee: a run goes on only with the data, the privacy settings and the starting weights that it began with."""
    if driver != plan.silo:
        owner = f"the silo {plan.silo}, which only its federation" if plan.silo else "a run that only `train`"
        raise InputError(f"run.dir holds {owner} can resume. Choose another run.dir.")
    if data.id != plan.data_id or data.units != plan.mechanism.dataset_size:
        raise InputError(
            f"data.train ({data.folder}) is not the prepared folder that this run began with, whose id is "
            f"{plan.data_id}. Name that one, or choose another run.dir."
        )
    if _weights_digest(start) != _weights_digest(plan.start):
        raise InputError("train.init_from holds other weights than the ledger names. Run the command again.")
    recorded = plan.settings | {"delta": plan.mechanism.delta}
    requested = _request(config) | {"delta": config.delta or plan.mechanism.delta}  # Unset, it is the run's own.
    check_unchanged("privacy", recorded, requested, advice=_TRAIN_ON)
    defaults = _request(PrivacyConfig(batch_size=1, steps=1, enabled=False))
    for name, value in _request(config).items():
        if name not in plan.settings and value != defaults[name]:
            _log.warning("This run is older than privacy.%s, and keeps the mechanism in its ledger.", name)


def _shared_by_hosts(
    config: ResolvedConfig, data: Sequences, heldout: Sequences | None, sets: dict[str, Sequences]
) -> dict[str, Any]:
    """What all hosts must agree on. They may mount the same folders at different paths."""
    settings: dict[str, Any] = {}
    for name, section in dataclasses.asdict(config).items():
        settings |= {f"{name}.{key}": value for key, value in section.items()}
    settings |= {texts.SETS: [[name, text.id] for name, text in sets.items()], "tracking.benchmark_files": None}
    settings |= dict.fromkeys(["data.account", "data.validation", "data.public", "public.dir"])
    settings["data.local_cache"] = cache.is_on(config.data.local_cache, data)
    return settings | {"run.dir": None, "data.train": data.id, "data.heldout": None if heldout is None else heldout.id}


def _check_used(config: ResolvedConfig, folder: RunFolder, *, is_finished: bool) -> None:
    """Refuse a change to a setting that this start would pass over, since the steps that read it are made."""
    before, now = folder.last_config(), json.loads(json.dumps(dataclasses.asdict(config)))
    unused = {"train": ["seed"]} if folder.saved() else {}
    if is_finished:
        unused = {"optimizer": [*now["optimizer"]], "train": ["seed", "loss_on"], "data": ["sequences_per_unit"]}
        unused["model"] = ["z_loss"]
        unused["train"].append("loss")
    else:
        own_loss.check_kept(config, before)
    for section, names in unused.items():
        recorded = {name: value for name, value in before.get(section, {}).items() if name in names}
        check_unchanged(section, recorded, now[section], advice=_TRAIN_ON)


def _weights_digest(start: Start | None) -> str | None:
    return start.weights_digest if start else None


def _request(config: PrivacyConfig) -> dict[str, Any]:
    """As the ledger stores it."""
    return json.loads(json.dumps({name: value for name, value in vars(config).items() if name != "dataset_size"}))


def notes_on_bands(ledger: Ledger) -> list[str]:
    mechanism, asked, notes = ledger.plan.mechanism, ledger.plan.settings.get("bands", 1), []
    if mechanism.clip_norm and asked == "auto":
        chosen = f"{mechanism.bands} bands" if mechanism.bands > 1 else "independent noise"
        notes.append(f"privacy.bands=auto comes to {chosen}, which the run keeps on any devices.")
    elif mechanism.clip_norm and mechanism.bands < asked:
        notes.append(
            f"There are fewer bands than privacy.bands={asked}: each needs a step, and a batch of units of its own."
        )
    return [*notes, band_choice.resumes_in_words(mechanism)] if mechanism.bands > 1 else notes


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
    for note in notes_on_bands(ledger):
        _log.info(note)
    if start := ledger.plan.start:
        trained = sum(weight.size for weight in state.weights.values())
        _log.info(f"The shape and the starting weights are those of {start.source}; {trained:,} parameters train.")
        if len(ledger.lineage().composed()) > 1 and config.privacy.total_epsilon is None:
            _log.info("The ε that is shown includes the earlier runs. To limit that, set privacy.total_epsilon.")
    if ledger.draws_spent:
        _log.info("Resuming from step %d.", step)
    if ledger.draws_spent > step:
        _log.info("%d charged steps were lost or given up. They stay spent.", ledger.draws_spent - step)
