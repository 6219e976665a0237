"""Check a start, new or resumed. Whatever does not fit is refused here, before anything is written."""

import dataclasses
import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from vaultgemma import hosts
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import cache, public
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.privacy.ledger import Ledger, Plan, Start
from vaultgemma.privacy.lineage import Lineage
from vaultgemma.privacy.mechanism import Mechanism
from vaultgemma.privacy.options.terms import SharedNoise
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.storage import files
from vaultgemma.train import (
    clipping,
    memory,
    milestones,
    own_loss,
    public_text,
    steering,
    texts,
    tracker,
    validation,
)
from vaultgemma.train import mesh as meshes
from vaultgemma.train import origin as origins
from vaultgemma.train.mesh import for_mesh
from vaultgemma.train.origin import Origin
from vaultgemma.train.reserved import Reserved
from vaultgemma.train.settings import ResolvedConfig, RunConfig, check_unchanged
from vaultgemma.train.step import Loss

_log = logging.getLogger(__name__)
_TRAIN_ON = "choose another run.dir and name this one as train.init_from, so that ε counts both runs"
_NEARLY_FREE = 1.02  # The cap over the expected batch, up to which steps take constant time by default.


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
    shared: SharedNoise | None = None  # The driver lets its draws out only in masked sums, on these terms.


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
    shared: SharedNoise | None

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
    commits = options.reserved.commits if options.reserved else None
    origin = hosts.together(lambda: origins.find(asked, ledger, data, heldout, commits))
    config = texts.resolve(asked, data, origin.start)
    hosts.check_agreement(_shared_by_hosts(config, data, heldout, sets))
    hosts.check_agreement({validation.KEY: None if aside is None else aside.id})
    first = public_text.find(config, data, heldout, origin.start, ledger, folder, is_steered=options.steered)
    if sets:
        hosts.on_leader(lambda: origins.check_not_protected(origin.start, texts.SETS, *sets.values()))
        hosts.on_leader(lambda: texts.check_sets(sets, data))
    is_scored = heldout is None or options.all_public or hosts.on_leader(lambda: texts.may_score(heldout, data, folder))
    charged = ledger.draws_spent if ledger else 0
    shared = _for_start(options.shared, origin.start)
    if ledger:
        hosts.together(lambda: _check_terms(ledger.plan.mechanism.shared, shared))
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
        shared=shared,
    )


def shared_ledger(folder: RunFolder) -> Ledger | None:
    """A begun run's ledger, on every host. Only the leader reads it."""
    entries = hosts.on_leader(lambda: None if folder.is_new() else [*folder.open_ledger().entries.items()])
    return Ledger.of_entries(folder.ledger, dict(entries)) if entries else None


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


def _for_start(shared: SharedNoise | None, start: Start | None) -> SharedNoise | None:
    """Guarantee: a federation that trains on from another's model has other terms, and so shares no sum with it."""
    return shared and dataclasses.replace(shared, id=files.digest({"id": shared.id, "start": _weights_digest(start)}))


def _check_terms(recorded: SharedNoise | None, asked: SharedNoise | None) -> None:
    """Guarantee: a silo shares its noise on the same terms from its first draw to its last, or not at all."""
    if recorded == asked:
        return
    began = "without federation.honest_silos"
    if recorded:
        began = (
            f"with federation.honest_silos={recorded.honest_silos}, among {recorded.silos} silos with fixed identity "
            f"keys, at least {recorded.least_cohort} of them in each sum"
        )
    raise InputError(f"This run began {began}, and its config now says otherwise. Restore that, or {_TRAIN_ON}.")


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
    requested = privacy_request(config) | {"delta": config.delta or plan.mechanism.delta}  # Unset, it is the run's own.
    check_unchanged("privacy", recorded, requested, advice=_TRAIN_ON)
    defaults = privacy_request(PrivacyConfig(batch_size=1, steps=1, enabled=False))
    for name, value in privacy_request(config).items():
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


def privacy_request(config: PrivacyConfig) -> dict[str, Any]:
    """As the ledger stores it."""
    return json.loads(json.dumps({name: value for name, value in vars(config).items() if name != "dataset_size"}))
