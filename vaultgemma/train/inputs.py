"""Open a run's data and settle its plan, refusing whatever does not fit before anything is written."""

import contextlib
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

from vaultgemma.checkpoints import checkpoint
from vaultgemma.checkpoints.folder import RunFolder
from vaultgemma.data import public
from vaultgemma.data.sequences import Sequences
from vaultgemma.errors import InputError
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy import calibration
from vaultgemma.privacy.ledger import Plan, Start
from vaultgemma.privacy.settings import PrivacyConfig
from vaultgemma.storage import files
from vaultgemma.train.settings import DataConfig, RunConfig

_log = logging.getLogger(__name__)
_TRAIN_ON = "choose another run.dir and name this one as train.init_from, so that ε counts both runs"
_MOST_EXPOSED = 10  # The most that delta times the number of units may be.


class Texts(NamedTuple):
    train: Sequences
    heldout: Sequences | None  # To be scored.
    heldout_id: str | None  # Of the folder that the config names, scored or not.


def open_data(config: DataConfig, *, completions_only: bool = False) -> tuple[Sequences, Sequences | None]:
    """The training data and the held-out data."""
    if not config.train:
        raise InputError("data.train is not set. Pass data.train=FOLDER, with a folder made by `vaultgemma prepare`.")
    train = _open("data.train", config.train, completions_only)
    if completions_only and not train.has_prompts:
        raise InputError(
            f"train.loss_on is completions, but data.train ({config.train}) has no prompts. "
            "Prepare it with --prompt-field, or set train.loss_on=all."
        )
    if config.heldout is None:
        return train, None
    heldout = _open("data.heldout", config.heldout, completions_only)
    if heldout.has_text_of(train):
        raise InputError(
            "data.heldout holds the same text as data.train. Its loss is released without noise, so it must be "
            "other, public text. Prepare some, or set data.heldout=null."
        )
    if (heldout.tokenizer.identity, heldout.sequence_length) != (train.tokenizer.identity, train.sequence_length):
        raise InputError(
            f"data.heldout ({config.heldout}) has another tokenizer or sequence length than data.train. "
            f"Prepare it with the same --tokenizer, and --seq-len {train.sequence_length}."
        )
    if completions_only and not heldout.has_prompts:
        _log.warning("data.heldout has no prompts, so its loss is on all its tokens.")
    return train, heldout


def may_score(heldout: Sequences, data: Sequences, folder: RunFolder) -> bool:
    """Guarantee: a loss is released only on text that is declared public, and is not found in the private text.

    A run that has scored this text before named it as public then, and is never kept from resuming.
    """
    is_known = _has_scored(folder, heldout)
    if not is_known:
        public.check_heldout(heldout)
    if is_shared := public.shares_text(heldout, data):
        refuse_shared_text(heldout, folder.path, is_known=is_known)
    return not is_shared


def refuse_shared_text(heldout: Sequences, folder: Path, *, is_known: bool) -> None:
    """Raise or, for a run that must resume all the same, warn. Its caller then scores nothing."""
    finding = f"data.heldout ({heldout.folder}) shares documents or lines with data.train"
    if not is_known:
        raise InputError(
            f"{finding}. Its loss is released without noise, so it must be other, public text. Prepare some, or set "
            "data.heldout=null."
        )
    _log.warning("%s, so it is scored no more. Keep the losses that %s holds private.", finding, folder)


def _has_scored(folder: RunFolder, heldout: Sequences) -> bool:
    for path in folder.saved():
        with contextlib.suppress(files.DamagedError):
            if "heldout_id" in (record := checkpoint.read_record(path)):
                return bool(record["heldout_id"] == heldout.id)
            named = folder.named_heldout()  # Checkpoints before version 5 do not say.
            return named is not None and files.stored_path(named) == heldout.folder
    return False


def fit_model(config: ModelConfig, data: Sequences, start: Start | None = None) -> ModelConfig:
    fixed = start.model if start else {"vocab_size": data.tokenizer.vocab_size, "bos_id": data.tokenizer.bos_id}
    return dataclasses.replace(config, sequence_length=data.sequence_length, **fixed)


def row_shape(config: DataConfig, data: Sequences) -> tuple[int, int]:
    """The sequences and tokens that a unit has room for in a batch."""
    return 1 if data.unit == "sequence" else config.sequences_per_unit, data.sequence_length


def make_plan(config: PrivacyConfig, data: Sequences, start: Start | None, silo: str | None) -> Plan:
    if config.enabled:
        if config.bands > 1 and data.unit != "sequence" and not data.group_key:
            raise InputError(
                f"data.train is older than banded noise, and has no key to hide the order of its {data.unit}s. "
                "Prepare it again, or set privacy.bands=1."
            )
        if config.delta is not None and config.delta > _MOST_EXPOSED / data.units:
            raise InputError(
                f"privacy.delta is {config.delta}, at which a run could publish about {config.delta * data.units:,.0f} "
                f"of the {data.units:,} {data.unit}s and keep any ε. Set it to {_MOST_EXPOSED}/N or less, or set "
                f"privacy.delta=null for {dataclasses.replace(config, delta=None).delta_for(data.units):.3g}."
            )
        _log.info("Calibrating for %s %ss.", f"{data.units:,}", data.unit)
    mechanism = calibration.plan(config, data.units, data.unit)
    return Plan(mechanism=mechanism, data_id=data.id, settings=_request(config), start=start, silo=silo)


def check_resume(plan: Plan, config: PrivacyConfig, data: Sequences, start: Start | None, silo: str | None) -> None:
    """Guarantee: a run goes on only with the data, the privacy settings and the starting weights that it began with."""
    if silo != plan.silo:
        owner = f"the silo {plan.silo}, which only its federation" if plan.silo else "a run that only `train`"
        raise InputError(f"run.dir holds {owner} can resume. Choose another run.dir.")
    if data.id != plan.data_id or data.units != plan.mechanism.dataset_size:
        raise InputError(
            f"data.train ({data.folder}) is not the prepared folder that this run began with, whose id is "
            f"{plan.data_id}. Name that one, or choose another run.dir."
        )
    if (start and start.weights_digest) != (plan.start and plan.start.weights_digest):
        raise InputError("train.init_from holds other weights than the ledger names. Run the command again.")
    deltas = {"delta": plan.mechanism.delta}, {"delta": config.delta or plan.mechanism.delta}  # Unset, it is the run's.
    check_unchanged("privacy", plan.settings | deltas[0], _request(config) | deltas[1], advice=_TRAIN_ON)
    defaults = _request(PrivacyConfig(batch_size=1, steps=1, enabled=False))
    for name, value in _request(config).items():
        if name not in plan.settings and value != defaults[name]:
            _log.warning("This run is older than privacy.%s, and keeps the mechanism in its ledger.", name)


def shared_by_hosts(config: RunConfig, data: Sequences, heldout: Sequences | None) -> dict[str, Any]:
    """What all hosts must agree on. They may mount the same folders at different paths."""
    settings = {
        f"{name}.{key}": value for name, part in dataclasses.asdict(config).items() for key, value in part.items()
    }
    return settings | {"run.dir": None, "data.train": data.id, "data.heldout": None if heldout is None else heldout.id}


def check_used(config: RunConfig, folder: RunFolder, *, is_finished: bool) -> None:
    """Refuse a change to a setting that this start would pass over, since the steps that read it are made."""
    before, now = folder.last_config(), json.loads(json.dumps(dataclasses.asdict(config)))
    unused = {"train": ["seed"]} if folder.saved() else {}
    if is_finished:
        unused = {"optimizer": [*now["optimizer"]], "train": ["seed", "loss_on"], "data": ["sequences_per_unit"]}
    for section, names in unused.items():
        recorded = {name: value for name, value in before.get(section, {}).items() if name in names}
        check_unchanged(section, recorded, now[section], advice=_TRAIN_ON)


def check_unchanged(
    section: str, recorded: dict[str, Any], requested: dict[str, Any], advice: str = "choose another run.dir"
) -> None:
    if changed := [name for name, value in recorded.items() if requested[name] != value]:
        restore = " ".join(f"{section}.{name}={_as_override(recorded[name])}" for name in changed)
        raise InputError(
            f"{', '.join(f'{section}.{name}' for name in changed)} changed since this run began. "
            f"Resume with {restore}, or {advice}."
        )


def _as_override(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "null"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _request(config: PrivacyConfig) -> dict[str, Any]:
    """As the ledger stores it."""
    return json.loads(json.dumps({name: value for name, value in vars(config).items() if name != "dataset_size"}))


def _open(key: str, folder: str, completions_only: bool) -> Sequences:
    try:
        return Sequences(folder, completions_only=completions_only)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
